//! Turns a node's keys into places that this process can read and write.

use super::backing::Attachment;
use super::copy::{Pieces, Place};
use super::keys::{KeyRecord, Keys, Salt, kind};
use super::pages;
use crate::shm::Qpn;
use crate::shm::sealed::Seal;
use crate::shm::segment::{KeyEntry, One, Segment};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softhca_abi::*;
use std::sync::Arc;
use zerocopy::FromZeros;

/// The part of a transfer that is worth mapping, when its edges need a system call anyway.
const WORTH_SPLITTING: u64 = 16 << 10;

/// The memory of one node: a peer's, or our own.
pub struct Space {
    pub segment: Arc<Segment>,
    /// The thread by which the kernel finds a peer's memory. Its main thread may have exited.
    pub pid: i32,
    own_keys: Option<Arc<Keys>>,
    attachments: Mutex<Attachments>,
}

#[derive(Default)]
struct Attachments {
    /// By the offset of their backing record.
    all: FxHashMap<u64, Arc<Attachment>>,
    /// How many there must be before the stale ones are dropped.
    sweep_at: usize,
}

impl Space {
    pub fn of_peer(segment: Arc<Segment>, pid: i32) -> Space {
        Space { segment, pid, own_keys: None, attachments: Mutex::default() }
    }

    pub fn own(keys: Arc<Keys>) -> Space {
        Space {
            segment: keys.segment.clone(),
            pid: 0,
            own_keys: Some(keys),
            attachments: Mutex::default(),
        }
    }

    fn attach(&self, record: &KeyRecord) -> Option<Arc<Attachment>> {
        let (offset, seal) = (record.backing, Seal(record.backing_seal));
        let mut attachments = (offset != 0).then(|| self.attachments.lock())?;
        if let Some(known) = attachments.all.get(&offset).filter(|known| known.seal == seal) {
            return Some(known.clone());
        }
        if attachments.all.len() >= attachments.sweep_at {
            attachments.all.retain(|_, attachment| attachment.is_current());
            attachments.sweep_at = 2 * attachments.all.len() + 4;
        }
        let attachment = Arc::new(Attachment::new(&self.segment, offset, seal)?);
        attachments.all.insert(offset, attachment.clone());
        Some(attachment)
    }

    pub(super) fn look_up(&self, key: u32) -> Option<Region> {
        let index = self
            .own_keys
            .as_ref()
            .map_or_else(|| Salt::of(&self.segment), |keys| keys.salt)
            .index(key);
        let shared = self.segment.keys.one(index)?;
        let entry = self.own_keys.as_ref().map_or(&*shared, |keys| &keys.private[index]);
        let (seal, record) = entry.read::<KeyRecord>().ok()?;
        if record.key != key || shared.seal() != seal {
            return None;
        }
        let mut region =
            Region { record, seal, entry: shared, own: self.own_keys.is_some(), ..Region::none() };
        if region.own {
            if record.access & (kind::NULL | IBV_ACCESS_ON_DEMAND) == 0 {
                region.mapped.len = u64::MAX;
            }
        } else if let Some(attachment) = self.attach(&record) {
            region.mapped = attachment.span;
            region._attachment = Some(attachment);
        }
        let allowed = region.mapped.within(record.addr, record.len);
        region.direct =
            Span { start: (allowed.start - record.addr).wrapping_add(record.iova), ..allowed };
        Some(region)
    }
}

/// A copy of a key's record, and the way to its memory.
pub struct Region {
    pub record: KeyRecord,
    seal: Seal,
    /// Its entry in the shared table.
    entry: One<KeyEntry>,
    own: bool,
    /// The owner's addresses that are mapped here.
    mapped: Span,
    /// The same for the addresses in requests, cut down to what the key allows.
    direct: Span,
    _attachment: Option<Arc<Attachment>>,
}

/// A range of someone's addresses that is mapped here.
#[derive(Clone, Copy, Default)]
pub struct Span {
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
        Region {
            record: KeyRecord::new_zeroed(),
            seal: Seal::NEVER,
            entry: One::from(&NO_ENTRY),
            own: false,
            mapped: Span::default(),
            direct: Span::default(),
            _attachment: None,
        }
    }

    /// Whether requests may come through QP `qpn`.
    #[inline(always)]
    pub fn serves(&self, qpn: Qpn) -> bool {
        self.record.access & kind::TIED == 0 || self.record.qp == qpn
    }

    /// Invalidates a window for its owner.
    pub fn invalidate(&self) {
        self.entry.clear_if(self.seal);
    }

    #[inline(always)]
    fn allows(&self, pd: u32, rights: u32) -> bool {
        self.record.pd == pd && self.record.access & rights == rights
    }

    /// The owner's address of `iova`, if the domain, every right and the range are as the key allows.
    #[inline]
    pub fn check(&self, pd: u32, rights: u32, iova: u64, len: u64) -> Option<u64> {
        self.record.address_of(iova, len).filter(|_| self.allows(pd, rights))
    }

    /// Our address of `iova`, if `check` would pass and all of the range is mapped.
    #[inline(always)]
    pub fn direct(&self, pd: u32, rights: u32, iova: u64, len: u64) -> Option<*mut u8> {
        if self.allows(pd, rights) { self.direct.locate(iova, len) } else { None }
    }

    /// Appends the places of a checked range. Fails if on-demand pages of our own are not there.
    #[inline]
    pub fn locate(&self, addr: u64, len: u64, writing: bool, pieces: &mut Pieces) -> Option<()> {
        match self.mapped.locate(addr, len) {
            Some(start) => pieces.push(Place::Here(start), len),
            None => self.locate_unmapped(addr, len, writing, pieces)?,
        }
        Some(())
    }

    #[inline(never)]
    fn locate_unmapped(
        &self,
        addr: u64,
        len: u64,
        writing: bool,
        pieces: &mut Pieces,
    ) -> Option<()> {
        let end = addr.checked_add(len)?;
        let middle = self.mapped.within(addr, len);
        if self.record.access & kind::NULL != 0 {
            pieces.push(Place::Nowhere, len);
        } else if self.own {
            pages::fault_in(addr as usize..end as usize, writing).ok()?;
            pieces.push(Place::Here(addr as *mut u8), len);
        } else if middle.len >= WORTH_SPLITTING {
            let after = middle.start + middle.len;
            pieces.push(Place::There(addr), middle.start - addr);
            pieces.push(Place::Here(middle.here as *mut u8), middle.len);
            pieces.push(Place::There(after), end - after);
        } else {
            pieces.push(Place::There(addr), len);
        }
        Some(())
    }
}

/// The regions of one space that one queue used last. Use it only while holding a mark.
pub struct Regions {
    regions: [Region; 4],
    /// The one to replace next.
    victim: usize,
}

impl Default for Regions {
    fn default() -> Regions {
        Regions { regions: std::array::from_fn(|_| Region::none()), victim: 0 }
    }
}

impl Regions {
    /// The region, if it is here and still current.
    #[inline(always)]
    pub fn known(&self, key: u32) -> Option<&Region> {
        self.regions
            .iter()
            .find(|region| region.record.key == key)
            .filter(|region| region.entry.seal() == region.seal)
    }

    pub fn get(&mut self, space: &Space, key: u32) -> Option<&Region> {
        if self.known(key).is_none() {
            let stale = self.regions.iter().position(|region| region.record.key == key);
            self.regions[stale.unwrap_or(self.victim)] = space.look_up(key)?;
            self.victim = (self.victim + 1) % self.regions.len();
        }
        self.known(key)
    }

    /// The first `len` bytes of an element, if they are known to be valid and mapped.
    #[inline(always)]
    pub fn mapped(&self, sge: &ibv_sge, (pd, rights): (u32, u32), len: u64) -> Option<*mut u8> {
        self.known(sge.lkey)?.direct(pd, rights, sge.addr, len)
    }

    /// Appends the places of `len` bytes that start `skip` bytes into a scatter/gather list.
    #[inline]
    pub fn locate_list(
        &mut self,
        space: &Space,
        list: &[ibv_sge],
        (pd, rights): (u32, u32),
        (mut skip, mut len): (u64, u64),
        pieces: &mut Pieces,
    ) -> Option<()> {
        for sge in list {
            let skipped = skip.min(sge.length.into());
            let taken = len.min(u64::from(sge.length) - skipped);
            if taken > 0 {
                let region = self.get(space, sge.lkey)?;
                let addr = region.check(pd, rights, sge.addr.checked_add(skipped)?, taken)?;
                region.locate(addr, taken, rights & IBV_ACCESS_LOCAL_WRITE != 0, pieces)?;
            }
            skip -= skipped;
            len -= taken;
        }
        (len == 0).then_some(())
    }
}
