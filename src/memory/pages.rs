//! Our own side of registration: checks a range, and finds or makes shared memory behind it.

use super::adopt::{Adopter, Adoption, OWN_THREAD, Verdict};
use super::page_file::{PageFile, check_commit};
use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_core::{Backed, Backing, BackingRecord};
use softhca_device::Memory;
use softhca_os::mapping::Mapping;
use softhca_os::maps;
use softhca_os::maps::Area;
use softhca_os::page_size;
use softhca_shm::stats::AccessMode;
use softhca_shm::{Block, Heap, Heaps, Segment};
use softhca_types::{Access, Result, because, require};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// Our pages in the segment, which are freed or given back when this is dropped.
struct OwnPages {
    offset: u64,
    origin: Result<Adoption, Mapping>,
    pages: Arc<Pages>,
}

/// The ways to back a part of a range.
enum Choice {
    Share(Arc<Backing>),
    Describe(Box<BackingRecord>),
    Adopt(Area),
}

struct Pages {
    segment: Arc<Segment>,
    heap: Arc<Heap>,
    file: PageFile,
    adopter: Verdict<Adopter>,
    state: Mutex<State>,
}

struct State {
    /// File offsets are never used twice.
    unused: Range<u64>,
    /// What lies in the segment, by file offset.
    backings: BTreeMap<u64, Weak<Backing>>,
}

pub struct HostMemory(Arc<Pages>);

impl HostMemory {
    pub fn new(heaps: &Heaps, adopt: bool) -> Result<HostMemory> {
        let (segment, heap) = (heaps.segment.clone(), heaps.main.clone());
        let state = Mutex::new(State { unused: segment.page_area(), backings: BTreeMap::new() });
        let (file, adopter) = (PageFile::of(&segment)?, Adopter::new(adopt));
        Ok(HostMemory(Arc::new(Pages { segment, heap, file, adopter, state })))
    }
}

// SAFETY: only C's calls register memory, and they vouch for it as they would to a NIC.
unsafe impl Memory for HostMemory {
    fn register(&self, range: Range<usize>, access: Access) -> Result<Backed> {
        match access.contains(Access::ON_DEMAND) {
            true => Ok(Err(AccessMode::ON_DEMAND)),
            false => self.0.prepare(range, access.intersects(Access::WRITES | Access::MW_BIND)),
        }
    }

    fn allocate(&self, len: usize) -> Result<Arc<Backing>> {
        self.0.allocate(len)
    }

    fn adopts(&self) -> bool {
        self.0.adopter.is_ok()
    }

    fn while_awake(&self, work: &mut dyn FnMut()) {
        let _awake = OWN_THREAD.lock();
        work()
    }
}

impl Pages {
    fn take_offset(&self, len: u64) -> Result<u64> {
        let unused = &mut self.state.lock().unused;
        require(len <= unused.end - unused.start, Errno::NOMEM)?;
        unused.start += len;
        Ok(unused.start - len)
    }

    fn publish(
        self: &Arc<Self>,
        range: Range<usize>,
        offset: u64,
        block: Block,
        origin: Result<Adoption, Mapping>,
    ) -> Arc<Backing> {
        let mode = if origin.is_ok() { AccessMode::ADOPTED } else { AccessMode::ALLOCATED };
        let record = BackingRecord::in_segment(range.start, range.len(), offset);
        let backing = Backing::publish(
            &self.segment,
            (record, block),
            mode,
            OwnPages { offset, origin, pages: self.clone() },
        );
        self.state.lock().backings.insert(offset, Arc::downgrade(&backing));
        backing
    }

    /// Zeroed pages that peers can always map.
    fn allocate(self: &Arc<Self>, size: usize) -> Result<Arc<Backing>> {
        require(size > 0, Errno::INVAL)?;
        let len = size.checked_next_multiple_of(page_size()).ok_or(Errno::NOMEM)?;
        // The kernel charges nothing for a sparse file, so ask whether it would grant as much.
        check_commit(len)?;
        let block = Backing::reserve(&self.heap)?;
        // The gap keeps two allocations from becoming one mapping.
        let offset = self.take_offset((len + page_size()) as u64)?;
        let mapping = self.file.map_new(offset, len)?;
        let start = mapping.start().addr();
        self.file.add_user();
        Ok(self.publish(start..start + len, offset, block, Err(mapping)))
    }

    /// The backing that `area` is a mapping of, if it is still in place wherever it meets `range`.
    fn existing(&self, area: &Area, range: &Range<usize>) -> Option<Arc<Backing>> {
        let part = area.within(range)?;
        let last = self
            .state
            .lock()
            .backings
            .range(..=part.offset)
            .next_back()
            .map(|(&offset, found)| (offset, found.clone()));
        let (offset, backing) =
            last.and_then(|(offset, found)| Some((offset, found.upgrade()?)))?;
        let met = range.start.max(backing.range.start)..range.end.min(backing.range.end);
        (met == (part.start..part.end)
            && offset + (part.start - backing.range.start) as u64 == part.offset)
            .then_some(backing)
    }

    /// How many bytes of `range` can be backed through `area`, and how.
    fn consider(&self, area: Area, name: &[u8], range: &Range<usize>) -> Verdict<(usize, Choice)> {
        let page = page_size();
        let overlap = area.within(range).ok_or(AccessMode::NO_WHOLE_PAGE)?.len();
        if self.file.backs(&area) {
            Ok((overlap, Choice::Share(self.existing(&area, range).ok_or(AccessMode::MOVED)?)))
        } else if area.shared {
            // Huge pages can only be mapped whole, so a file is described by its entire mapping.
            let record = BackingRecord::foreign(&area, name).ok_or(AccessMode::NAMELESS)?;
            Ok((overlap, Choice::Describe(Box::new(record))))
        } else {
            self.adopter()?.may_adopt(&area, name)?;
            let whole_pages = range.start.next_multiple_of(page)..range.end / page * page;
            let inner = area.within(&whole_pages).ok_or(AccessMode::NO_WHOLE_PAGE)?;
            Ok((inner.len(), Choice::Adopt(inner)))
        }
    }

    fn adopter(&self) -> Verdict<&Adopter> {
        self.adopter.as_ref().map_err(|&mode| mode)
    }

    /// Checks a range that is being registered, and backs the largest part of it that can be.
    fn prepare(self: &Arc<Self>, range: Range<usize>, writing: bool) -> Result<Backed> {
        let mut best: Verdict<(usize, Choice)> = Err(AccessMode::NO_WHOLE_PAGE);
        let mut has_files = false;
        let gap = maps::survey(&range, writing, |area, name| {
            has_files |= area.file.inode != 0 && !self.file.backs(&area);
            let found = self.consider(area, name, &range);
            let [old, new] = [&best, &found].map(|one| one.as_ref().ok().map(|choice| choice.0));
            if new >= old {
                best = found;
            }
        })?;
        if let Some(gap) = gap {
            let lack = if writing { "mapped for writing" } else { "mapped" };
            return Err(because!(Errno::FAULT, "the page at {gap:#x} is not {lack}"));
        }
        if has_files {
            // A page that its file cannot supply must fail here, and not as SIGBUS later.
            maps::fault_in(range, writing)?;
        }
        let block = || Backing::reserve(&self.heap).or(Err(AccessMode::NO_RESOURCES));
        Ok(best.and_then(|(_, choice)| match choice {
            Choice::Share(backing) => Ok(backing),
            Choice::Describe(record) => {
                Ok(Backing::publish(&self.segment, (*record, block()?), AccessMode::SHARED, ()))
            }
            Choice::Adopt(area) => {
                let block = block()?;
                let place = |len| self.take_offset(len).ok();
                let adoption = self.adopter()?.adopt(&self.segment, self.file, area, place)?;
                Ok(self.publish(area.start..area.end, adoption.offsets.start, block, Ok(adoption)))
            }
        }))
    }
}

impl Drop for OwnPages {
    fn drop(&mut self) {
        let Pages { segment, file, adopter, state, .. } = &*self.pages;
        state.lock().backings.remove(&self.offset);
        match (&self.origin, adopter) {
            (Ok(adoption), Ok(adopter)) => adopter.give_back(segment, *file, adoption),
            (Ok(_), Err(_)) => {}
            (Err(mapping), _) => {
                file.punch(self.offset..self.offset + mapping.size() as u64);
                file.remove_user();
            }
        }
    }
}
