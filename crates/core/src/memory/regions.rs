//! Remembers the regions that a queue has used, and turns its requests' keys into `IoVec`s.

use super::address_space::{AddressSpace, KeyUse, Miss, Region};
use super::iovec::{IoVec, Place, Places, copy};
use super::keys::Keys;
use super::translation::{Pieces, Reached};
use softhca_shm::AccessGuard;
use softhca_types::{Access, Key, Part, Result, Sge, require};
use std::sync::Arc;

/// The regions of one address space that one queue used last.
pub struct RegionCache<const N: usize = 4> {
    regions: [Region; N],
    /// The one to replace next.
    victim: usize,
    /// The last `IoVec` that was not one mapped run, and the mappings that only it may still need.
    places: Vec<(Place, usize)>,
    evicted: Vec<Pieces>,
}

impl<const N: usize> Default for RegionCache<N> {
    fn default() -> Self {
        let (victim, places, evicted) = Default::default();
        RegionCache { regions: std::array::from_fn(|_| Region::none()), victim, places, evicted }
    }
}

impl<const N: usize> RegionCache<N> {
    #[inline(always)]
    #[expect(clippy::manual_find, reason = "the iterator is not inlined into the fast path")]
    fn find(&self, key: Key) -> Option<&Region> {
        for region in &self.regions {
            if region.record.key == key {
                return Some(region);
            }
        }
        None
    }

    /// Where the region is, if it is here and still current.
    #[inline(always)]
    fn known(&self, key: Key) -> Option<&Region> {
        let region = self.find(key)?;
        region.is_current().then_some(region)
    }

    #[inline(always)]
    pub(crate) fn prefetch_for_write(&self, key: Key, iova: u64) {
        if let Some(start) = self.find(key).and_then(|region| region.direct.locate(iova, 0)) {
            softhca_os::prefetch_for_write(start);
        }
    }

    /// Also returns the pieces of the region that had to go.
    #[inline]
    fn load(
        &mut self,
        space: &AddressSpace,
        key: Key,
    ) -> Result<(&mut Region, Option<Pieces>), Miss> {
        let at = self.regions.iter().position(|region| region.record.key == key);
        if let Some(at) = at.filter(|&at| self.regions[at].is_current()) {
            return Ok((&mut self.regions[at], None));
        }
        let region = &mut self.regions[at.unwrap_or(self.victim)];
        self.victim = (self.victim + 1) % N;
        let evicted = std::mem::replace(region, space.look_up(key)?).pieces;
        Ok((region, evicted))
    }

    pub(crate) fn get(&mut self, space: &AddressSpace, key: Key) -> Result<&Region, Miss> {
        self.load(space, key).map(|(region, _)| &*region)
    }

    /// Whether a range is allowed, and is ordinary memory that we have not mapped.
    #[inline]
    pub(crate) fn is_unmapped(&mut self, space: &AddressSpace, key_use: KeyUse) -> bool {
        self.get(space, key_use.key).is_ok_and(|region| {
            let is_plain = |(Reached { piece, here, .. }, _, len): (&Reached, u64, u64)| {
                here.is_none() && piece.addr != 0 && piece.is_protected == 0 && len == key_use.len
            };
            !region.record.access.intersects(Access::NULL | Access::ON_DEMAND)
                && region
                    .check(key_use)
                    .is_some_and(|addr| region.spans(addr, key_use.len).any(is_plain))
        })
    }

    /// One part of a range that is known to be allowed and wholly mapped.
    #[inline(always)]
    fn mapped(&self, key_use: KeyUse, part: Part) -> Option<Places<'static>> {
        let region = self.known(key_use.key)?;
        region.allows(key_use).then_some(())?;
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
    ) -> Result<Places<'_>, Miss> {
        self.evicted.clear();
        let mut places = std::mem::take(&mut self.places);
        places.clear();
        for (key_use, part) in parts {
            let (region, evicted) = self.load(space, key_use.key)?;
            let addr =
                region.check(key_use).filter(|_| part.end() <= key_use.len).ok_or(Miss::Refused)?;
            let (addr, is_first) = (addr.wrapping_add(part.offset), places.is_empty());
            space
                .push_places(region, addr, part.len, key_use.rights, &mut places)
                .ok_or(Miss::Refused)?;
            let used = region.spans(addr, 1).find_map(|(reached, ..)| region.span_of(reached));
            region.direct = used.unwrap_or(region.direct);
            self.evicted.extend(evicted.filter(|_| !is_first));
        }
        self.places = places;
        Ok(match self.places[..] {
            [(Place::Here(start), len)] => Places::Mapped(start as *mut u8, len),
            _ => Places::Scattered(&self.places),
        })
    }

    #[inline(always)]
    fn places<const FAST: bool>(
        &mut self,
        space: &AddressSpace,
        key_use: KeyUse,
        part: Part,
    ) -> Result<Places<'_>, Miss> {
        match self.mapped(key_use, part) {
            None if !FAST => self.gather(space, std::iter::once((key_use, part))),
            mapped => mapped.ok_or(Miss::Busy),
        }
    }

    /// Checks a whole range, and finds one part of it.
    #[inline(always)]
    pub(crate) fn locate<'a, const FAST: bool>(
        &'a mut self,
        guard: &'a AccessGuard,
        space: &AddressSpace,
        key_use: KeyUse,
        part: Part,
    ) -> Result<IoVec<'a>, Miss> {
        Ok(guarded(guard, self.places::<FAST>(space, key_use, part)?, key_use.rights))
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
    ) -> Result<IoVec<'a>, Miss> {
        let use_of = |sge: &Sge, skip: u64, len| {
            let iova = sge.addr.saturating_add(skip);
            (KeyUse { key: sge.lkey, pd, rights, iova, len, through: None }, Part::whole(len))
        };
        let mapped = match list.first() {
            Some(first) if part.end() <= first.length.into() => {
                let (key_use, all) = use_of(first, part.offset, part.len);
                self.mapped(key_use, all)
            }
            _ => None,
        };
        if FAST || mapped.is_some() {
            return Ok(guarded(guard, mapped.ok_or(Miss::Busy)?, rights));
        }
        let (mut skip, mut left) = (part.offset, part.len);
        let parts = list.iter().filter_map(|sge| {
            let skipped = skip.min(sge.length.into());
            let taken = left.min(u64::from(sge.length) - skipped);
            (skip, left) = (skip - skipped, left - taken);
            (taken > 0).then(|| use_of(sge, skipped, taken))
        });
        let places = self.gather(space, parts)?;
        require(left == 0, Miss::Refused).map(|()| guarded(guard, places, rights))
    }
}

/// For places that a cache has found under `guard`, while it stays borrowed.
#[inline(always)]
fn guarded<'a>(_: &'a AccessGuard, places: Places<'a>, rights: Access) -> IoVec<'a> {
    // SAFETY: a key allows the access. The cache keeps a peer's mappings, and our own memory stays
    // registered until the guard is dropped.
    unsafe { IoVec::new(places, rights.intersects(Access::WRITES)) }
}

/// Puts inline payloads into our own receive buffers.
pub(crate) struct Scatter {
    space: AddressSpace,
    regions: RegionCache<2>,
}

impl Scatter {
    pub fn new(keys: Arc<Keys>) -> Scatter {
        Scatter { space: AddressSpace::for_inline(keys), regions: RegionCache::default() }
    }

    /// # Safety
    /// A CQ that takes inline payloads must be locked.
    #[inline]
    pub unsafe fn place(&mut self, key_use: KeyUse, payload: IoVec) -> Option<()> {
        let places =
            self.regions.places::<false>(&self.space, key_use, Part::whole(key_use.len)).ok()?;
        // SAFETY: a key allows the access, and whoever withdraws it goes on to lock the CQ.
        copy([unsafe { IoVec::new(places, true) }], [payload]).ok()
    }
}
