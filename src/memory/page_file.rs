//! The part of our segment that holds pages of the program's own.

use rustix::fd::{AsRawFd, BorrowedFd, RawFd};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags};
use softhca_os::lock::StaticLock;
use softhca_os::mapping::{Mapping, READ_WRITE};
use softhca_os::maps::{Area, FileId};
use softhca_shm::Segment;
use softhca_types::{Result, require};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// Passed by value, because the heap cannot be trusted during a swap.
#[derive(Clone, Copy)]
pub struct PageFile {
    fd: RawFd,
    id: FileId,
    first_offset: u64,
}

/// Keeps swaps and the `madvise` hook apart. Nothing may allocate while it is held.
pub static SWAPPING: StaticLock = StaticLock::new();

// The page file, while any of the program's memory is mapped from it. Relaxed: these change under
// `SWAPPING`, and nobody can rely on the order of a registration and another thread's call.
static USERS: AtomicUsize = AtomicUsize::new(0);
static IN_USE: [AtomicU64; 4] = [const { AtomicU64::new(0) }; 4];

impl PageFile {
    pub fn of(segment: &Segment) -> Result<PageFile> {
        let file = segment.file();
        Ok(PageFile {
            fd: file.as_raw_fd(),
            id: FileId::of(file)?,
            first_offset: segment.page_area().start,
        })
    }

    pub fn in_use() -> Option<PageFile> {
        let [fd, device, inode, first_offset] = IN_USE.each_ref().map(|word| word.load(Relaxed));
        (USERS.load(Relaxed) != 0).then_some(PageFile {
            fd: fd as RawFd,
            id: FileId { device, inode },
            first_offset,
        })
    }

    pub fn add_user(self) {
        let _swapping = SWAPPING.lock();
        for (word, value) in
            IN_USE.iter().zip([self.fd as u64, self.id.device, self.id.inode, self.first_offset])
        {
            word.store(value, Relaxed);
        }
        USERS.fetch_add(1, Relaxed);
    }

    pub fn remove_user(self) {
        let _swapping = SWAPPING.lock();
        USERS.fetch_sub(1, Relaxed);
    }

    /// For a forked child, in which none of the file is mapped.
    pub fn forget() {
        USERS.store(0, Relaxed);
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
