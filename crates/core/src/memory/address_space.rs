//! Turns a process's keys into places that this process can read and write.

use super::backing::Attachment;
use super::iovec::{IoVec, Place, Places};
use super::keys::{KeyRecord, Keys, Salt};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softhca_os::maps;
use softhca_shm::{AccessGuard, Checksum, KeyEntry, Segment, Shared};
use softhca_types::{Access, Key, Part, Qpn, Quota, Sge};
use std::sync::Arc;
use zerocopy::FromZeros;

/// The part of a transfer that is worth mapping, when its edges need a system call anyway.
const WORTH_SPLITTING: u64 = 16 << 10;

/// The registered memory of one process: a peer's, or our own.
pub struct AddressSpace {
    pub segment: Arc<Segment>,
    reach: Reach,
    attachments: Mutex<Attachments>,
}

enum Reach {
    Own(Arc<Keys>),
    /// With the thread by which the kernel finds its memory, or 0. Its main thread may have exited.
    /// The budget of mappings is shared among peers.
    Peer(i32, Quota),
}

#[derive(Default)]
struct Attachments {
    /// By the offset of their backing record.
    all: FxHashMap<u64, Arc<Attachment>>,
    /// How many there must be before the stale ones are dropped.
    sweep_at: usize,
}

/// What a request asks of a key.
#[derive(Clone, Copy)]
pub struct KeyUse {
    pub key: Key,
    pub pd: u32,
    pub rights: Access,
    pub iova: u64,
    pub len: u64,
    /// The QP that a remote access comes through.
    pub through: Option<Qpn>,
}

impl AddressSpace {
    pub fn of_peer(segment: Arc<Segment>, thread: i32, mappings: Quota) -> AddressSpace {
        AddressSpace {
            segment,
            reach: Reach::Peer(thread, mappings),
            attachments: Mutex::default(),
        }
    }

    pub fn own(keys: Arc<Keys>) -> AddressSpace {
        AddressSpace {
            segment: keys.segment.clone(),
            reach: Reach::Own(keys),
            attachments: Mutex::default(),
        }
    }

    /// Whether it is another process, which we may copy to and from.
    pub fn is_reachable_peer(&self) -> bool {
        matches!(self.reach, Reach::Peer(1.., _))
    }

    fn attach(&self, record: &KeyRecord, mappings: &Quota) -> Option<Arc<Attachment>> {
        let (offset, checksum) = (record.backing, Checksum(record.backing_checksum));
        let mut attachments = (offset != 0).then(|| self.attachments.lock())?;
        if let Some(known) = attachments.all.get(&offset).filter(|known| known.checksum == checksum)
        {
            return Some(known.clone());
        }
        if attachments.all.len() >= attachments.sweep_at {
            attachments.all.retain(|_, attachment| attachment.is_current());
            attachments.sweep_at = 2 * attachments.all.len() + 4;
        }
        let attachment = Arc::new(Attachment::new(&self.segment, offset, checksum, mappings)?);
        attachments.all.insert(offset, attachment.clone());
        Some(attachment)
    }

    pub(super) fn look_up(&self, key: Key) -> Option<Region> {
        let own = if let Reach::Own(keys) = &self.reach { Some(keys) } else { None };
        let index = own.map_or_else(|| Salt::of(&self.segment), |keys| keys.salt).index(key);
        let entry = self.segment.keys.element(index)?;
        let (checksum, record) =
            own.map_or(&*entry, |keys| &keys.private[index]).read::<KeyRecord>().ok()?;
        (record.key == key && entry.checksum() == checksum).then_some(())?;
        let mut region = Region { record, checksum, entry, ..Region::none() };
        if let Reach::Peer(_, mappings) = &self.reach {
            region.attachment = self.attach(&record, mappings);
            region.mapped = region.attachment.as_ref().map_or(region.mapped, |found| found.span);
        } else if !record.access.intersects(Access::NULL | Access::ON_DEMAND) {
            region.mapped.len = u64::MAX;
        }
        let allowed = region.mapped.within(record.addr, record.len);
        region.direct =
            Span { start: (allowed.start - record.addr).wrapping_add(record.iova), ..allowed };
        Some(region)
    }

    /// Appends the places of a checked range. Fails if on-demand pages of our own are not there.
    fn push_places(
        &self,
        region: &Region,
        addr: u64,
        len: u64,
        rights: Access,
        places: &mut Vec<(Place, usize)>,
    ) -> Option<()> {
        let (end, middle) = (addr.checked_add(len)?, region.mapped.within(addr, len));
        let mut push = |place, len: u64| places.extend((len > 0).then_some((place, len as usize)));
        match self.reach {
            _ if middle.len == len => push(Place::Here(middle.here as usize), len),
            _ if region.record.access.contains(Access::NULL) => push(Place::Nowhere, len),
            Reach::Own(_) => {
                maps::fault_in(addr as usize..end as usize, rights.intersects(Access::WRITES))
                    .ok()?;
                push(Place::Here(addr as usize), len);
            }
            Reach::Peer(thread, _) if middle.len >= WORTH_SPLITTING => {
                let after = middle.start + middle.len;
                push(Place::There(thread, addr), middle.start - addr);
                push(Place::Here(middle.here as usize), middle.len);
                push(Place::There(thread, after), end - after);
            }
            Reach::Peer(thread, _) => push(Place::There(thread, addr), len),
        }
        Some(())
    }
}

/// A copy of a key's record, and the way to its memory.
pub struct Region {
    pub record: KeyRecord,
    checksum: Checksum,
    /// Its entry in the shared table.
    entry: Shared<KeyEntry>,
    /// The owner's addresses that are mapped here.
    mapped: Span,
    /// The same for the addresses in requests, cut down to what the key allows.
    direct: Span,
    attachment: Option<Arc<Attachment>>,
}

/// A range of someone's addresses that is mapped here.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub start: u64,
    pub len: u64,
    /// Our address of `start`.
    pub here: u64,
}

impl Span {
    #[inline(always)]
    fn locate(&self, start: u64, len: u64) -> Option<*mut u8> {
        let offset = start.wrapping_sub(self.start);
        (offset < self.len && len <= self.len - offset)
            .then(|| self.here.wrapping_add(offset) as *mut u8)
    }

    /// The part that lies in `len` bytes from `start`.
    fn within(&self, start: u64, len: u64) -> Span {
        let (from, to) = (
            start.max(self.start),
            start.saturating_add(len).min(self.start.saturating_add(self.len)),
        );
        Span {
            start: from,
            len: to.saturating_sub(from),
            here: self.here.wrapping_add(from - self.start),
        }
    }
}

impl Region {
    fn none() -> Region {
        static NO_ENTRY: KeyEntry = KeyEntry::empty();
        let (record, (mapped, direct, attachment)) = (KeyRecord::new_zeroed(), Default::default());
        Region {
            record,
            checksum: Checksum::NEVER,
            entry: Shared::from(&NO_ENTRY),
            mapped,
            direct,
            attachment,
        }
    }

    /// Invalidates a window for its owner.
    pub(crate) fn invalidate(&self) {
        self.entry.clear_if(self.checksum);
    }

    /// Whether a type 2 window would keep out a request through this QP.
    #[inline(always)]
    pub(super) fn is_tied_elsewhere(&self, through: Option<Qpn>) -> bool {
        through
            .is_some_and(|qpn| self.record.access.contains(Access::TYPE_2) && self.record.qp != qpn)
    }

    #[inline(always)]
    fn allows(&self, KeyUse { pd, rights, through, .. }: KeyUse) -> bool {
        self.record.pd == pd
            && self.record.access.contains(rights)
            && !self.is_tied_elsewhere(through)
    }

    /// The owner's address, if the domain, every right and the range are as the key allows.
    pub(crate) fn check(&self, key_use: KeyUse) -> Option<u64> {
        self.record.address_of(key_use.iova, key_use.len).filter(|_| self.allows(key_use))
    }
}

/// The regions of one address space that one queue used last.
pub struct RegionCache<const N: usize = 4> {
    regions: [Region; N],
    /// The one to replace next.
    victim: usize,
    /// The last `IoVec` that was not one mapped run, and the mappings that only it may still need.
    places: Vec<(Place, usize)>,
    evicted: Vec<Arc<Attachment>>,
}

impl<const N: usize> Default for RegionCache<N> {
    fn default() -> Self {
        let (victim, places, evicted) = Default::default();
        RegionCache { regions: std::array::from_fn(|_| Region::none()), victim, places, evicted }
    }
}

impl<const N: usize> RegionCache<N> {
    /// Where the region is, if it is here and still current.
    #[inline(always)]
    fn known(&self, key: Key) -> Option<&Region> {
        let region = self.regions.iter().find(|region| region.record.key == key)?;
        (region.entry.checksum() == region.checksum).then_some(region)
    }

    /// Returns the attachment of the region that had to go.
    fn load(&mut self, space: &AddressSpace, key: Key) -> Option<Arc<Attachment>> {
        let region = self.known(key).is_none().then(|| space.look_up(key))??;
        let stale = self.regions.iter().position(|region| region.record.key == key);
        self.victim = (self.victim + 1) % N;
        std::mem::replace(&mut self.regions[stale.unwrap_or(self.victim)], region).attachment
    }

    pub(crate) fn get(&mut self, space: &AddressSpace, key: Key) -> Option<&Region> {
        self.load(space, key);
        self.known(key)
    }

    /// One part of a range that is known to be allowed and wholly mapped.
    #[inline(always)]
    fn mapped(&self, key_use: KeyUse, part: Part) -> Option<Places<'static>> {
        let region = self.known(key_use.key).filter(|region| region.allows(key_use))?;
        let start = region
            .direct
            .locate(key_use.iova, key_use.len)
            .filter(|_| part.end() <= key_use.len)?;
        Some(Places::Mapped(start.wrapping_add(part.offset as usize), part.len as usize))
    }

    /// Checks each range, and gathers its part.
    #[inline(never)]
    fn gather(
        &mut self,
        space: &AddressSpace,
        parts: impl Iterator<Item = (KeyUse, Part)>,
    ) -> Option<Places<'_>> {
        self.evicted.clear();
        let mut places = std::mem::take(&mut self.places);
        places.clear();
        for (key_use, part) in parts {
            let evicted = self.load(space, key_use.key);
            self.evicted.extend(evicted.filter(|_| !places.is_empty()));
            let region = self.known(key_use.key).filter(|_| part.end() <= key_use.len)?;
            let addr = region.check(key_use)?.wrapping_add(part.offset);
            space.push_places(region, addr, part.len, key_use.rights, &mut places)?;
        }
        self.places = places;
        Some(match self.places[..] {
            [(Place::Here(start), len)] => Places::Mapped(start as *mut u8, len),
            _ => Places::Scattered(&self.places),
        })
    }

    /// Checks a whole range, and finds one part of it.
    #[inline(always)]
    pub(crate) fn locate<'a, const FAST: bool>(
        &'a mut self,
        guard: &'a AccessGuard,
        space: &AddressSpace,
        key_use: KeyUse,
        part: Part,
    ) -> Option<IoVec<'a>> {
        let places = match self.mapped(key_use, part) {
            None if !FAST => self.gather(space, std::iter::once((key_use, part))),
            mapped => mapped,
        };
        Some(guarded(guard, places?, key_use.rights))
    }

    /// Checks and finds one part of a scatter/gather list.
    #[inline(always)]
    pub(crate) fn locate_list<'a, const FAST: bool>(
        &'a mut self,
        guard: &'a AccessGuard,
        space: &AddressSpace,
        list: &[Sge],
        (pd, rights): (u32, Access),
        part: Part,
    ) -> Option<IoVec<'a>> {
        let use_of = |sge: &Sge, skip: u64, len| {
            let iova = sge.addr.saturating_add(skip);
            (KeyUse { key: sge.lkey, pd, rights, iova, len, through: None }, Part::whole(len))
        };
        let first = list.first().filter(|first| part.end() <= first.length.into());
        let mapped = first
            .map(|first| use_of(first, part.offset, part.len))
            .and_then(|(key_use, all)| self.mapped(key_use, all));
        if FAST || mapped.is_some() {
            return Some(guarded(guard, mapped?, rights));
        }
        let (mut skip, mut left) = (part.offset, part.len);
        let parts = list.iter().filter_map(|sge| {
            let skipped = skip.min(sge.length.into());
            let taken = left.min(u64::from(sge.length) - skipped);
            (skip, left) = (skip - skipped, left - taken);
            (taken > 0).then(|| use_of(sge, skipped, taken))
        });
        let places = self.gather(space, parts)?;
        (left == 0).then(|| guarded(guard, places, rights))
    }
}

/// For places that a cache has found under `guard`, while it stays borrowed.
#[inline(always)]
fn guarded<'a>(_: &'a AccessGuard, places: Places<'a>, rights: Access) -> IoVec<'a> {
    // SAFETY: a key allows the access. The cache keeps a peer's mappings, and our own memory stays
    // registered until the guard is dropped.
    unsafe { IoVec::new(places, rights.intersects(Access::WRITES)) }
}
