//! Memory mappings that unmap themselves.

use rustix::fd::AsFd;
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use std::ffi::c_void;
use std::ptr::null_mut;

pub const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Made with raw system calls, so that a program's mmap hooks never run under our locks.
pub struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and only a raw pointer to it is handed out.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Part of a file. Forked children and core dumps leave it out.
    pub fn shared(file: impl AsFd, offset: u64, len: usize) -> Result<Mapping> {
        let (none, flags) = (ProtFlags::empty(), MapFlags::SHARED);
        // SAFETY: the kernel picks the address, so no existing memory changes.
        unsafe {
            Mapping::unlocked(len, |len| mm::mmap(null_mut(), len, none, flags, &file, offset))
        }?
        .hidden()
    }

    /// Private zeroed pages that cost nothing until they are written.
    pub fn anonymous(len: usize) -> Result<Mapping> {
        let (none, flags) = (ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: as above.
        unsafe { Mapping::unlocked(len, |len| mm::mmap_anonymous(null_mut(), len, none, flags)) }
    }

    /// After `mlockall(MCL_FUTURE)` the kernel fills each new mapping that can be accessed, and
    /// refuses one that is over RLIMIT_MEMLOCK. It does neither for an unlocked one that grows.
    ///
    /// # Safety
    /// `map` must make a new mapping of the length that it is given.
    unsafe fn unlocked(len: usize, map: impl Fn(usize) -> Result<*mut c_void>) -> Result<Mapping> {
        // SAFETY: the caller's promise, and nobody has the address yet.
        unsafe {
            let own = |len| map(len).map(|start| Mapping::own(start.cast(), len));
            // Huge pages cannot grow, so the whole is tried first.
            let mut mapping = match own(len) {
                Err(Errno::AGAIN) => own(rustix::param::page_size())?,
                whole => whole?,
            };
            let _ = mm::munlock(mapping.start.cast(), mapping.len);
            if mapping.len < len {
                let grown =
                    mm::mremap(mapping.start.cast(), mapping.len, len, MremapFlags::MAYMOVE)?;
                (mapping.start, mapping.len) = (grown.cast(), len);
            }
            mm::mprotect(mapping.start.cast(), len, MprotectFlags::READ | MprotectFlags::WRITE)?;
            Ok(mapping)
        }
    }

    /// # Safety
    /// The range must be mapped, and nothing else may unmap it.
    pub unsafe fn own(start: *mut u8, len: usize) -> Mapping {
        Mapping { start, len }
    }

    /// For a sparse table, where one write could bring a huge page: 32 MiB with pages of 16 KiB.
    pub fn in_small_pages(self) -> Mapping {
        // SAFETY: the range is ours, and this advice changes no data.
        let _ = unsafe { mm::madvise(self.start.cast(), self.len, Advice::LinuxNoHugepage) };
        self
    }

    /// Leaves the mapping out of forked children and core dumps.
    pub fn hidden(self) -> Result<Mapping> {
        for advice in [Advice::LinuxDontFork, Advice::LinuxDontDump] {
            // SAFETY: the range is ours, and this advice changes no data.
            unsafe { mm::madvise(self.start.cast(), self.len, advice)? };
        }
        Ok(self)
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and its users borrow from or share ownership of `self`.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
