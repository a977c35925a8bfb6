//! The allocator: malloc, with a reserve for when that fails.
//!
//! Rust ends the process if an allocation fails. So a call that has begun is served from the
//! reserve, and calls that make objects are refused from then until malloc works again.

use crate::fork::ForkSafe;
use crate::mapping::Mapping;
use crate::{headroom, thread_key};
use linked_list_allocator::Heap;
use rustix::io::{Errno, Result};
use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Twice what the largest queue takes. It is only address space until it is used.
const SIZE: usize = 32 << 20;

static RESERVE: ForkSafe<Heap> = ForkSafe::new(Heap::empty());
/// Relaxed: it is set under the lock, before any block is handed out. At first it covers no
/// address.
static START: AtomicUsize = AtomicUsize::new(UNMAPPED);
const UNMAPPED: usize = usize::MAX - SIZE;
/// Whether the reserve has been needed since the last check, or has yet to be mapped. Relaxed: a
/// hint.
static SHORT: AtomicBool = AtomicBool::new(true);

/// Not a `thread_local!`: glibc allocates for a thread's first use, and ends the process if it
/// cannot.
static IN_ALLOCATOR: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| thread_key(None));

/// Wraps each call to malloc and its kin, inside which another library's hooks may call us.
#[inline]
pub fn in_allocator<T>(call: impl FnOnce() -> T) -> T {
    let Some(key) = *IN_ALLOCATOR else { return call() };
    // SAFETY: the key is ours, and its value is never followed.
    unsafe {
        let outer = libc::pthread_getspecific(key);
        libc::pthread_setspecific(key, std::ptr::dangling());
        let result = call();
        libc::pthread_setspecific(key, outer);
        result
    }
}

/// Whether our caller is such a hook.
pub fn is_in_allocator() -> bool {
    // SAFETY: the key is ours.
    IN_ALLOCATOR.is_some_and(|key| !unsafe { libc::pthread_getspecific(key) }.is_null())
}

/// The reserve's addresses, once it has been mapped.
pub fn range() -> Range<usize> {
    match START.load(Relaxed) {
        UNMAPPED => 0..0,
        start => start..start + SIZE,
    }
}

/// Call it before making an object.
#[inline]
pub fn require_memory() -> Result<()> {
    if SHORT.load(Relaxed) { recover() } else { Ok(()) }
}

#[cold]
fn recover() -> Result<()> {
    headroom::check()?;
    if START.load(Relaxed) == UNMAPPED {
        let mapping = Mapping::anonymous(SIZE).or(Err(Errno::NOMEM))?;
        RESERVE.with(|heap| {
            if heap.size() == 0 {
                START.store(mapping.start().addr(), Relaxed);
                // SAFETY: the mapping is fresh, and is never unmapped.
                unsafe { heap.init(mapping.start(), SIZE) };
                std::mem::forget(mapping);
            }
        });
    }
    SHORT.store(false, Relaxed);
    Ok(())
}

#[cold]
fn take(layout: Layout) -> *mut u8 {
    SHORT.store(true, Relaxed);
    RESERVE.with(|heap| heap.allocate_first_fit(layout)).map_or(null_mut(), NonNull::as_ptr)
}

fn is_reserved(block: *mut u8) -> bool {
    block.addr().wrapping_sub(START.load(Relaxed)) < SIZE
}

/// For `#[global_allocator]`.
pub struct Reserving;

// SAFETY: each block goes back to the allocator that it came from, which its address shows.
unsafe impl GlobalAlloc for Reserving {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        NonNull::new(in_allocator(|| unsafe { System.alloc(layout) }))
            .map_or_else(|| take(layout), NonNull::as_ptr)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise, and a block has its layout's size.
        unsafe {
            NonNull::new(in_allocator(|| System.alloc_zeroed(layout)))
                .or_else(|| {
                    NonNull::new(take(layout)).inspect(|new| new.write_bytes(0, layout.size()))
                })
                .map_or(null_mut(), NonNull::as_ptr)
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            if is_reserved(block) {
                RESERVE.with(|heap| heap.deallocate(NonNull::new_unchecked(block), layout));
            } else {
                in_allocator(|| System.dealloc(block, layout));
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise. A `realloc` that fails leaves the block as it was.
        unsafe {
            let mut new = if is_reserved(block) {
                null_mut()
            } else {
                in_allocator(|| System.realloc(block, layout, size))
            };
            if new.is_null() {
                new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !new.is_null() {
                    new.copy_from_nonoverlapping(block, layout.size().min(size));
                    self.dealloc(block, layout);
                }
            }
            new
        }
    }
}
