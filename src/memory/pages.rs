//! Our own side of registration: checks a range, and finds or makes shared memory behind it.

use super::adopt::{Adopter, Adoption, Verdict};
use super::backing::{BackingEntry, BackingRecord};
use super::page_file::{PageFile, check_commit};
use crate::debug::reason::demand;
use crate::shm::heap::{Block, Heap};
use crate::shm::segment::Segment;
use crate::sys::maps::{self, Area};
use crate::sys::{Errno, Result, page_size, random, require};
use parking_lot::Mutex;
use rustix::mm::{Advice, ProtFlags};
use softhca_control::cards::Way;
use softhca_control::mapping::Mapping;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// Calls `visit` with the mappings of `range`, and fails unless they cover it and allow the access.
fn survey(range: &Range<usize>, writing: bool, mut visit: impl FnMut(Area, &[u8])) -> Result<()> {
    let needed = if writing { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
    let mut covered = range.start;
    maps::each_area_in(range.clone(), |area, name| {
        if area.start <= covered && area.protection.contains(needed) {
            covered = area.end;
            visit(area, name);
        }
    })?;
    let lack = if writing { "mapped for writing" } else { "mapped" };
    demand!(covered >= range.end, Errno::FAULT, "the page at {covered:#x} is not {lack}")
}

/// Makes pages present, or fails where touching them would raise a signal.
pub fn fault_in(range: Range<usize>, writing: bool) -> Result<()> {
    let start = range.start / page_size() * page_size();
    let advice = if writing { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no data.
    match unsafe { rustix::mm::madvise(start as *mut _, range.end - start, advice) } {
        Ok(()) => Ok(()),
        // Either the access is not allowed, or Linux is older than 5.14.
        Err(Errno::INVAL) => check(&range, writing),
        Err(_) => Err(Errno::FAULT),
    }
}

pub fn check(range: &Range<usize>, writing: bool) -> Result<()> {
    survey(range, writing, |_, _| {})
}

/// Shared memory that regions may rest on. Drop it on the program's thread, after a grace period.
pub struct Backing {
    pub start: usize,
    len: usize,
    /// Where peers find its record, and the record's seal.
    pub reference: (u64, u64),
    _record: Block,
    origin: Origin,
    pages: Arc<Pages>,
}

/// A region's backing, or why it has none.
pub type Backed = Verdict<Arc<Backing>>;

enum Origin {
    Adopted(Adoption),
    Allocated {
        offset: u64,
    },
    /// The program's own shared memory.
    Foreign,
}

/// The ways to back a part of a range.
enum Choice {
    Share(Arc<Backing>),
    Describe(Box<BackingRecord>),
    Adopt(Area),
}

pub struct Pages {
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

impl Pages {
    pub fn new(segment: Arc<Segment>, heap: Arc<Heap>, adopt: bool) -> Result<Arc<Pages>> {
        let state = Mutex::new(State { unused: segment.page_area(), backings: BTreeMap::new() });
        let (file, adopter) = (PageFile::of(&segment)?, Adopter::new(adopt));
        Ok(Arc::new(Pages { segment, heap, file, adopter, state }))
    }

    pub fn adopts(&self) -> bool {
        self.adopter.is_ok()
    }

    fn take_offset(&self, len: u64) -> Result<u64> {
        let unused = &mut self.state.lock().unused;
        require(len <= unused.end - unused.start, Errno::NOMEM)?;
        unused.start += len;
        Ok(unused.start - len)
    }

    fn publish(
        self: &Arc<Self>,
        record: BackingRecord,
        block: Block,
        origin: Origin,
    ) -> Arc<Backing> {
        let entry = self.segment.one::<BackingEntry>(block.offset);
        let seal = entry.map(|entry| entry.write(&BackingRecord { serial: random(), ..record }));
        let backing = Arc::new(Backing {
            start: record.start as usize,
            len: record.len as usize,
            reference: seal.map_or((0, 0), |seal| (block.offset, seal.0)),
            _record: block,
            origin,
            pages: self.clone(),
        });
        if let Some(offset) = backing.offset() {
            self.state.lock().backings.insert(offset, Arc::downgrade(&backing));
        }
        backing
    }

    /// Zeroed pages that peers can always map.
    pub fn allocate(self: &Arc<Self>, size: usize) -> Result<Arc<Backing>> {
        require(size > 0, Errno::INVAL)?;
        let len = size.checked_next_multiple_of(page_size()).ok_or(Errno::NOMEM)?;
        // The kernel charges nothing for a sparse file, so ask whether it would grant as much.
        check_commit(len)?;
        let block = self.heap.allocate(size_of::<BackingEntry>())?;
        // The gap keeps two allocations from becoming one mapping.
        let offset = self.take_offset((len + page_size()) as u64)?;
        let mapping = self.file.map_new(offset, len)?;
        let record = BackingRecord::in_segment(mapping.start().addr(), len, offset);
        std::mem::forget::<Mapping>(mapping);
        self.file.add_user();
        Ok(self.publish(record, block, Origin::Allocated { offset }))
    }

    /// The backing that `area` is a mapping of, if it is still in place wherever it meets `range`.
    fn existing(&self, area: &Area, range: &Range<usize>) -> Option<Arc<Backing>> {
        let part = area.within(range)?;
        let backing = self.state.lock().backings.range(..=part.offset).next_back()?.1.upgrade()?;
        let met = range.start.max(backing.start)..range.end.min(backing.start + backing.len);
        (met == (part.start..part.end)
            && backing.offset()? + (part.start - backing.start) as u64 == part.offset)
            .then_some(backing)
    }

    /// How many bytes of `range` can be backed through `area`, and how.
    fn consider(&self, area: Area, name: &[u8], range: &Range<usize>) -> Verdict<(usize, Choice)> {
        let page = page_size();
        let overlap = area.within(range).ok_or(Way::NO_WHOLE_PAGE)?.len();
        if self.file.backs(&area) {
            Ok((overlap, Choice::Share(self.existing(&area, range).ok_or(Way::MOVED)?)))
        } else if area.shared {
            // Huge pages can only be mapped whole, so a file is described by its entire mapping.
            let record = BackingRecord::foreign(&area, name).ok_or(Way::NAMELESS)?;
            Ok((overlap, Choice::Describe(Box::new(record))))
        } else {
            self.adopter()?.may_adopt(&area, name)?;
            let whole_pages = range.start.next_multiple_of(page)..range.end / page * page;
            let inner = area.within(&whole_pages).ok_or(Way::NO_WHOLE_PAGE)?;
            Ok((inner.len(), Choice::Adopt(inner)))
        }
    }

    fn adopter(&self) -> Verdict<&Adopter> {
        self.adopter.as_ref().map_err(|&way| way)
    }

    /// Checks a range that is being registered, and backs the largest part of it that can be.
    pub fn prepare(self: &Arc<Self>, range: Range<usize>, writing: bool) -> Result<Backed> {
        let mut best: Verdict<(usize, Choice)> = Err(Way::NO_WHOLE_PAGE);
        let mut has_files = false;
        survey(&range, writing, |area, name| {
            has_files |= area.file.inode != 0 && !self.file.backs(&area);
            let found = self.consider(area, name, &range);
            let [old, new] = [&best, &found].map(|one| one.as_ref().ok().map(|choice| choice.0));
            if new >= old {
                best = found;
            }
        })?;
        if has_files {
            // A page that its file cannot supply must fail here, and not as SIGBUS later.
            fault_in(range, writing)?;
        }
        let block = || self.heap.allocate(size_of::<BackingEntry>()).or(Err(Way::NO_RESOURCES));
        Ok(best.and_then(|(_, choice)| match choice {
            Choice::Share(backing) => Ok(backing),
            Choice::Describe(record) => Ok(self.publish(*record, block()?, Origin::Foreign)),
            Choice::Adopt(area) => {
                let block = block()?;
                let place = |len| self.take_offset(len).ok();
                let adoption = self.adopter()?.adopt(&self.segment, self.file, area, place)?;
                let record =
                    BackingRecord::in_segment(area.start, area.len(), adoption.offsets.start);
                Ok(self.publish(record, block, Origin::Adopted(adoption)))
            }
        }))
    }
}

impl Backing {
    pub fn way(&self) -> Way {
        match self.origin {
            Origin::Adopted(_) => Way::ADOPTED,
            Origin::Allocated { .. } => Way::ALLOCATED,
            Origin::Foreign => Way::SHARED,
        }
    }

    /// How many of `len` bytes from `addr` it holds.
    pub fn overlap(&self, addr: u64, len: u64) -> u64 {
        let (start, end) = (self.start as u64, (self.start + self.len) as u64);
        end.min(addr + len).saturating_sub(start.max(addr))
    }

    fn offset(&self) -> Option<u64> {
        match &self.origin {
            Origin::Adopted(adoption) => Some(adoption.offsets.start),
            Origin::Allocated { offset } => Some(*offset),
            Origin::Foreign => None,
        }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        let Pages { segment, file, adopter, state, .. } = &*self.pages;
        let Some(offset) = self.offset() else { return };
        state.lock().backings.remove(&offset);
        if let (Origin::Adopted(adoption), Ok(adopter)) = (&self.origin, adopter) {
            return adopter.give_back(segment, *file, adoption);
        }
        // SAFETY: `allocate` mapped the range, and the program has freed it.
        drop(unsafe { Mapping::own(self.start as *mut u8, self.len) });
        file.punch(offset..offset + self.len as u64);
        file.remove_user();
    }
}
