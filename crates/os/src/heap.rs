//! A heap of our own, with a reserve for when the kernel refuses more memory.
//!
//! The program's allocator cannot serve. Our hooks run inside it, under its locks, and other
//! libraries' hooks would call verbs from inside it, under ours. Only a memory checker gets to see
//! our blocks.
//!
//! Rust ends the process if an allocation fails. So a call that has begun is served from the
//! reserve, and calls that make objects are refused from then until there is memory again.

use crate::fork::ForkSafe;
use crate::mapping::Mapping;
use crate::{page_size, require, under_checker};
use dlmalloc::Dlmalloc;
use rustix::io::{Errno, Result};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Twice what the largest queue takes. It is only address space until it is used.
const RESERVE: usize = 32 << 20;
/// The least by which the heap grows.
const STEP: usize = 256 << 10;

static HEAP: ForkSafe<Dlmalloc<Pages>> =
    ForkSafe::new(Dlmalloc::new_with_allocator(Pages { reserve: Cell::new((0, 0)) }));
/// Whether the reserve has been needed since the last check, or has yet to be mapped. Relaxed: a
/// hint.
static SHORT: AtomicBool = AtomicBool::new(true);

struct Pages {
    /// The start and the length of what is left of it.
    reserve: Cell<(usize, usize)>,
}

// SAFETY: each range is fresh and zeroed, and is handed out once.
unsafe impl dlmalloc::Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let (size, (start, left)) = (size.next_multiple_of(STEP), self.reserve.get());
        if let Ok(mapping) = Mapping::anonymous(size) {
            // So large a block is a table, and mostly stays empty.
            let mapping = if size >= 2 << 20 { mapping.in_small_pages() } else { mapping };
            return (ManuallyDrop::new(mapping).start(), size, 0);
        }
        SHORT.store(true, Relaxed);
        let Some(left) = left.checked_sub(size) else { return (null_mut(), 0, 0) };
        self.reserve.set((start + size, left));
        (start as *mut u8, size, 0)
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        null_mut()
    }

    fn free_part(&self, start: *mut u8, size: usize, kept: usize) -> bool {
        self.free(start.wrapping_add(kept), size - kept)
    }

    fn free(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: the heap has finished with the range.
        unsafe { rustix::mm::munmap(start.cast(), size) }.is_ok()
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        page_size()
    }
}

/// The addresses of what is left of the reserve.
pub fn reserve() -> Range<usize> {
    let (start, len) = HEAP.with(|heap| heap.allocator().reserve.get());
    start..start + len
}

/// Whether malloc works. glibc ends the process if it cannot allocate for a thread.
pub fn check_malloc() -> Result<()> {
    /// Below the size that malloc maps by itself, so that what is freed here stays in its heap.
    const SIZE: usize = 96 << 10;
    // SAFETY: the block is freed at once.
    unsafe {
        let block = std::hint::black_box(libc::malloc(SIZE));
        libc::free(block);
        require(!block.is_null(), Errno::NOMEM)
    }
}

/// Call it before making an object.
#[inline]
pub fn require_memory() -> Result<()> {
    if SHORT.load(Relaxed) { recover() } else { Ok(()) }
}

#[cold]
fn recover() -> Result<()> {
    let is_low = reserve().len() < RESERVE / 2;
    let fresh = Mapping::anonymous(if is_low { RESERVE } else { STEP }).or(Err(Errno::NOMEM))?;
    if is_low {
        let fresh = (ManuallyDrop::new(fresh).start().expose_provenance(), RESERVE);
        let (start, len) = HEAP.with(|heap| heap.allocator().reserve.replace(fresh));
        // SAFETY: nobody has been given that part.
        drop((len > 0).then(|| unsafe { Mapping::own(start as *mut u8, len) }));
    }
    SHORT.store(false, Relaxed);
    Ok(())
}

/// For `#[global_allocator]`.
pub struct Heap;

// SAFETY: the answer of `under_checker` never changes, so each block goes back to where it came
// from. The callers' promises are passed on.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            match under_checker() {
                true => System.alloc(layout),
                false => HEAP.with(|heap| heap.malloc(layout.size(), layout.align())),
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            match under_checker() {
                true => System.dealloc(block, layout),
                false => HEAP.with(|heap| heap.free(block, layout.size(), layout.align())),
            }
        }
    }
}
