//! The part of our segment that holds pages of the program's own.

use super::advice::Flags;
use super::overlap;
use rangemap::{RangeMap, RangeSet};
use rustix::fd::{AsRawFd, BorrowedFd, RawFd};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags};
use softhca_core::Backing;
use softhca_os::mapping::{Mapping, READ_WRITE};
use softhca_os::maps::{Area, FileId};
use softhca_shm::Segment;
use softhca_types::{Result, require};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

#[derive(Clone, Copy)]
pub struct PageFile {
    fd: RawFd,
    id: FileId,
    first_offset: u64,
}

impl PageFile {
    pub fn of(segment: &Segment) -> Result<PageFile> {
        let file = segment.file();
        Ok(PageFile {
            fd: file.as_raw_fd(),
            id: FileId::of(file)?,
            first_offset: segment.page_area().start,
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is only used after `is_open` has vouched for it.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    /// False if the program has closed the descriptor.
    pub fn is_open(self) -> bool {
        FileId::of(self.fd()) == Ok(self.id)
    }

    pub fn backs(self, area: &Area) -> bool {
        area.shared && area.file == self.id && area.offset >= self.first_offset
    }

    /// Maps new pages for the program, which `mlockall` covers like any others of its own.
    pub fn map_new(self, offset: u64, len: usize) -> Result<Mapping> {
        require(self.is_open(), Errno::BADF)?;
        // SAFETY: the kernel picks the address, and this advice changes no data.
        unsafe {
            let flags = MapFlags::SHARED;
            let start = mm::mmap(std::ptr::null_mut(), len, READ_WRITE, flags, self.fd(), offset)?;
            let mapping = Mapping::own(start.cast(), len);
            mm::madvise(start, len, Advice::LinuxDontFork).map(|()| mapping)
        }
    }

    /// Maps pages to replace unlocked ones. Forked children inherit neither kind, but core dumps
    /// have them.
    pub fn map(self, offset: u64, len: usize) -> Result<Mapping> {
        require(self.is_open(), Errno::BADF)?;
        let mapping = Mapping::shared(self.fd(), offset, len)?;
        // SAFETY: the range is ours, and this advice changes no data.
        unsafe { mm::madvise(mapping.start().cast(), len, Advice::LinuxDoDump)? };
        Ok(mapping)
    }

    pub fn punch(self, offsets: Range<u64>) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if self.is_open() {
            let _ =
                rustix::fs::fallocate(self.fd(), flags, offsets.start, offsets.end - offsets.start);
        }
    }

    /// Calls `visit` with the offset into `area` and the length of each run of pages that hold
    /// data.
    pub fn each_run(
        self,
        area: Area,
        mut visit: impl FnMut(usize, usize) -> Result<()>,
    ) -> Result<()> {
        let Range { start: mut next, end } = area.offsets();
        while next < end
            && let Some(run) = softhca_os::first_data(self.fd(), next..end)?
        {
            next = run.end;
            visit((run.start - area.offset) as usize, (next - run.start) as usize)?;
        }
        Ok(())
    }

    /// Reads the contents of `area`.
    ///
    /// # Safety
    /// `to` must be zeroed, writable and as long as `area`.
    pub unsafe fn read_into(self, area: Area, to: *mut u8) -> Result<()> {
        self.each_run(area, |mut at, len| {
            let end = at + len;
            while at < end {
                // SAFETY: the caller's promise.
                let part = unsafe { std::slice::from_raw_parts_mut(to.add(at), end - at) };
                let got = rustix::io::pread(self.fd(), part, area.offset + at as u64)?;
                require(got > 0, Errno::IO)?;
                at += got;
            }
            Ok(())
        })
    }
}

/// Adopted pages. Their backing stands for a wider range of addresses, into which they may grow.
pub struct Adoption {
    pub backing: Weak<Backing>,
    /// All the offsets that are set aside for it, and those that have been adopted.
    pub room: Range<u64>,
    pub span: Range<u64>,
    pub can_grow: bool,
}

/// What lies where in the file.
pub struct Extents {
    /// Offsets are never used twice.
    fresh: Range<u64>,
    allocations: BTreeMap<u64, Weak<Backing>>,
    /// How many of those there must be before the freed ones are dropped.
    sweep_at: usize,
    pub adoptions: BTreeMap<u64, Adoption>,
    /// Adopted pages that no region needs, and that are yet to be given back.
    pub unused: RangeSet<u64>,
    /// The advice that the program has given. The kernel's "don't fork" is ours.
    pub flags: RangeMap<u64, Flags>,
}

impl Extents {
    pub fn new(segment: &Segment) -> Extents {
        let (allocations, sweep_at, adoptions, unused, flags) = Default::default();
        Extents { fresh: segment.page_area(), allocations, sweep_at, adoptions, unused, flags }
    }

    pub fn reserve(&mut self, len: u64) -> Option<u64> {
        (len <= self.fresh.end - self.fresh.start).then(|| {
            self.fresh.start += len;
            self.fresh.start - len
        })
    }

    /// Takes back the last reservation, if this is that and nothing has used it.
    pub fn unreserve(&mut self, offset: u64, len: u64) {
        if offset + len == self.fresh.start && !self.adoptions.contains_key(&offset) {
            self.fresh.start = offset;
        }
    }

    pub fn has_allocations(&self) -> bool {
        !self.allocations.is_empty()
    }

    pub fn add_allocation(&mut self, backing: &Arc<Backing>) {
        if self.allocations.len() >= self.sweep_at {
            self.allocations.retain(|_, old| old.strong_count() > 0);
            self.sweep_at = 2 * self.allocations.len() + 4;
        }
        self.allocations.insert(backing.record.offset, Arc::downgrade(backing));
    }

    /// The part of one of our mappings that has a backing.
    pub fn backing_of(&self, area: &Area) -> Option<(Area, Arc<Backing>)> {
        let last = ..area.offsets().end;
        let adopted = self.adoptions.range(last).next_back().and_then(|(_, adoption)| {
            Some((overlap(&adoption.span, &area.offsets())?, adoption.backing.upgrade()?))
        });
        let allocated = || {
            let (&offset, backing) = self.allocations.range(last).next_back()?;
            let backing = backing.upgrade()?;
            Some((overlap(&(offset..offset + backing.record.len), &area.offsets())?, backing))
        };
        adopted.or_else(allocated).map(|(offsets, backing)| (area.at_offsets(offsets), backing))
    }

    /// The parts of one of our mappings that differ in their flags. It does not allocate.
    pub fn by_flags(&self, area: Area) -> impl Iterator<Item = (Area, Flags)> {
        let Range { start: mut next, end } = area.offsets();
        std::iter::from_fn(move || {
            let rest = Some(next..end).filter(|rest| !rest.is_empty())?;
            let (part, flags) = match self.flags.overlapping(&rest).next() {
                Some((run, &flags)) if run.start <= next => (next..run.end.min(end), flags),
                later => (next..later.map_or(end, |(run, _)| run.start), Flags::default()),
            };
            next = part.end;
            Some((area.at_offsets(part), flags))
        })
    }
}

/// Fails if the kernel would refuse `len` bytes of ordinary memory.
pub fn check_commit(len: usize) -> Result<()> {
    // SAFETY: the kernel picks the address, and the mapping is ours to remove.
    unsafe {
        let start = mm::mmap_anonymous(std::ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE);
        drop(Mapping::own(start.or(Err(Errno::NOMEM))?.cast(), len));
    }
    Ok(())
}
