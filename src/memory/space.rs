//! Turns a node's keys into places that this process can read and write.

use super::backing::Attachment;
use super::copy::{Pieces, Place};
use super::keys::{KeyRecord, Keys, Salt, kind};
use super::pages;
use crate::shm::sealed::Seal;
use crate::shm::segment::Segment;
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

    fn look_up(&self, key: u32) -> Option<Region> {
        let index = self
            .own_keys
            .as_ref()
            .map_or_else(|| Salt::of(&self.segment), |keys| keys.salt)
            .index(key);
        let shared = self.segment.keys.get(index)?;
        let entry = self.own_keys.as_ref().map_or(shared, |keys| &keys.private[index]);
        let (seal, record) = entry.read::<KeyRecord>().ok()?;
        if record.key != key || shared.seal() != seal {
            return None;
        }
        let mut region =
            Region { record, seal, index, own: self.own_keys.is_some(), ..Region::none() };
        if region.own {
            if record.access & (kind::NULL | IBV_ACCESS_ON_DEMAND) == 0 {
                region.mapped_len = u64::MAX;
            }
        } else if let Some(attachment) = self.attach(&record) {
            (region.mapped_start, region.mapped_len, region.mapped_at) = attachment.span();
            region._attachment = Some(attachment);
        }
        Some(region)
    }

    /// Invalidates a window for its owner.
    pub fn invalidate(&self, region: &Region) {
        self.segment.keys[region.index].clear_if(region.seal);
    }
}

/// A copy of a key's record, and the way to its memory.
pub struct Region {
    pub record: KeyRecord,
    seal: Seal,
    index: usize,
    own: bool,
    /// The owner's addresses that are mapped here, and where.
    mapped_start: u64,
    mapped_len: u64,
    mapped_at: u64,
    _attachment: Option<Arc<Attachment>>,
}

impl Region {
    fn none() -> Region {
        Region {
            record: KeyRecord::new_zeroed(),
            seal: Seal::NEVER,
            index: 0,
            own: false,
            mapped_start: 0,
            mapped_len: 0,
            mapped_at: 0,
            _attachment: None,
        }
    }

    /// The owner's address of `iova`, if the domain, every right and the range are as the key allows.
    #[inline(always)]
    pub fn check(&self, pd: u32, rights: u32, iova: u64, len: u64) -> Option<u64> {
        let record = &self.record;
        record.address_of(iova, len).filter(|_| record.pd == pd && record.access & rights == rights)
    }

    /// Where a checked range is in this process, if all of it is mapped.
    #[inline]
    pub fn mapped(&self, addr: u64, len: u64) -> Option<*mut u8> {
        let offset = addr.wrapping_sub(self.mapped_start);
        (offset < self.mapped_len && len <= self.mapped_len - offset)
            .then(|| self.mapped_at.wrapping_add(offset) as *mut u8)
    }

    /// Appends the places of a checked range. Fails if on-demand pages of our own are not there.
    #[inline]
    pub fn locate(&self, addr: u64, len: u64, writing: bool, pieces: &mut Pieces) -> Option<()> {
        match self.mapped(addr, len) {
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
        let (from, to) =
            (addr.max(self.mapped_start), end.min(self.mapped_start + self.mapped_len));
        if self.record.access & kind::NULL != 0 {
            pieces.push(Place::Nowhere, len);
        } else if self.own {
            pages::fault_in(addr as usize..end as usize, writing).ok()?;
            pieces.push(Place::Here(addr as *mut u8), len);
        } else if to.saturating_sub(from) >= WORTH_SPLITTING {
            pieces.push(Place::There(addr), from - addr);
            pieces.push(Place::Here(self.mapped(from, to - from)?), to - from);
            pieces.push(Place::There(to), end - to);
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
    #[inline(always)]
    pub fn get(&mut self, space: &Space, key: u32) -> Option<&Region> {
        let is_current = |region: &Region| {
            region.record.key == key
                && space
                    .segment
                    .keys
                    .get(region.index)
                    .is_some_and(|entry| entry.seal() == region.seal)
        };
        match self.regions.iter().position(is_current) {
            Some(at) => Some(&self.regions[at]),
            None => self.fetch(space, key),
        }
    }

    #[cold]
    fn fetch(&mut self, space: &Space, key: u32) -> Option<&Region> {
        let region = &mut self.regions[self.victim];
        *region = space.look_up(key)?;
        self.victim = (self.victim + 1) % 4;
        Some(region)
    }

    /// The first `len` bytes of an element, if they are valid and mapped.
    #[inline(always)]
    pub fn mapped(
        &mut self,
        space: &Space,
        sge: &ibv_sge,
        (pd, rights): (u32, u32),
        len: u64,
    ) -> Option<*mut u8> {
        let region = self.get(space, sge.lkey)?;
        region.mapped(region.check(pd, rights, sge.addr, len)?, len)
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
