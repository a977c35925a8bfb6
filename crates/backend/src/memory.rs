//! The guest's memory, as the front end has given it.

use crate::map::Map;
use rustix::fd::AsRawFd;
use softhca_core::{Backing, BackingRecord};
use softhca_os::maps;
use softhca_shm::Heaps;
use softhca_shm::stats::AccessMode;
use softhca_virtio::PAGE;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Error, Result};
use std::ops::Range;
use std::sync::Arc;
use vhost::vhost_user::message::VhostUserMemoryRegion;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap};

pub const MAX_SLOTS: usize = 4096;
/// Physical addresses lie below this.
pub const LIMIT: u64 = 1 << 62;

/// One range of guest-physical addresses. A region keeps the slots that its pages lie in.
pub struct Slot {
    pub range: Range<u64>,
    /// Where the front end has it.
    user_addr: u64,
    mapping: Arc<GuestRegionMmap>,
    /// How peers map it, if they can.
    pub backing: Option<Arc<Backing>>,
}

impl Slot {
    /// Our address of its first byte.
    pub fn here(&self) -> u64 {
        self.mapping.as_ptr() as u64
    }
}

pub struct GuestMemory {
    heaps: Heaps,
    slots: BTreeMap<u64, Arc<Slot>>,
    map: GuestMemoryMmap,
}

impl GuestMemory {
    pub fn new(heaps: Heaps) -> GuestMemory {
        GuestMemory { heaps, slots: BTreeMap::new(), map: GuestMemoryMmap::new() }
    }

    pub fn map(&self) -> Map<'_> {
        Map::new(&self.map)
    }

    pub fn clear(&mut self) {
        *self = GuestMemory::new(self.heaps.clone());
    }

    pub fn add(&mut self, region: &VhostUserMemoryRegion, file: File) -> Result<()> {
        let VhostUserMemoryRegion { guest_phys_addr, memory_size, user_addr, mmap_offset } =
            *region;
        let (range, found) =
            (guest_phys_addr..guest_phys_addr.saturating_add(memory_size), file.metadata()?);
        let refuse = |why: &str| Error::other(format!("the memory at {guest_phys_addr:#x} {why}"));
        if found.is_file() && mmap_offset.saturating_add(memory_size) > found.len() {
            return Err(refuse("ends after its file does"));
        } else if range.end > LIMIT || !(range.start | range.end).is_multiple_of(PAGE) {
            return Err(refuse("is not whole pages below 2^62"));
        } else if self.slots.len() == MAX_SLOTS {
            return Err(refuse("is one region too many"));
        }
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        let mapped = region.mmap_region(file).map_err(Error::other)?;
        let mapping = GuestRegionMmap::new(mapped, GuestAddress(range.start));
        let mapping = Arc::new(mapping.ok_or_else(|| refuse("is too long"))?);
        self.map = self.map.insert_region(mapping.clone()).map_err(Error::other)?;
        let backing = self.share(&mapping, &path);
        self.slots.insert(range.start, Arc::new(Slot { range, user_addr, mapping, backing }));
        Ok(())
    }

    fn share(&self, mapping: &Arc<GuestRegionMmap>, path: &str) -> Option<Arc<Backing>> {
        let start = mapping.as_ptr().addr();
        let area = maps::area_at(start)?.within(&(start..start + mapping.len() as usize))?;
        let record = BackingRecord::foreign(&area, path.as_bytes())?;
        Backing::publish(&self.heaps, start, record, AccessMode::GUEST, mapping.clone()).ok()
    }

    pub fn remove(&mut self, start: u64, len: u64) -> Result<()> {
        self.map = self.map.remove_region(GuestAddress(start), len).map_err(Error::other)?.0;
        self.slots.remove(&start);
        Ok(())
    }

    /// In the order of their addresses.
    pub fn slots(&self) -> impl DoubleEndedIterator<Item = &Arc<Slot>> {
        self.slots.values()
    }

    pub fn slot_at(&self, address: u64) -> Option<&Arc<Slot>> {
        let (_, slot) = self.slots.range(..=address).next_back()?;
        slot.range.contains(&address).then_some(slot)
    }

    /// The guest's address for one of the front end's own.
    pub fn translate(&self, user_addr: u64) -> Option<GuestAddress> {
        self.slots().find_map(|slot| {
            let address = slot.range.start.checked_add(user_addr.checked_sub(slot.user_addr)?)?;
            slot.range.contains(&address).then_some(GuestAddress(address))
        })
    }
}
