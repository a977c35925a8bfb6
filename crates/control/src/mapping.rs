//! Memory mappings that unmap themselves.

use rustix::fd::AsFd;
use rustix::io::Result;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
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
        // SAFETY: the kernel picks the address, so no existing memory changes.
        unsafe {
            let start = mm::mmap(null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset)?;
            Mapping::own(start.cast(), len).hidden()
        }
    }

    /// Private zeroed pages that cost nothing until they are written.
    pub fn anonymous(len: usize) -> Result<Mapping> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so no existing memory changes.
        unsafe {
            Ok(Mapping::own(mm::mmap_anonymous(null_mut(), len, READ_WRITE, flags)?.cast(), len))
        }
    }

    /// # Safety
    /// The range must be mapped, and nothing else may unmap it.
    pub unsafe fn own(start: *mut u8, len: usize) -> Mapping {
        Mapping { start, len }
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
