//! Sees glibc's allocator unmap memory, which it does without calling any function that can be
//! hooked.
//!
//! Other allocators call `munmap` as programs do.

use crate::mappings::around;
use crate::next::{self, hooks, next};
use crate::{PROVIDER, errno, fail};
use libc::{c_int, c_void};
use softhca_control::hooks::Change;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Freeing less than this is not worth telling the provider of beforehand.
const LARGE: usize = 64 << 10;

static IS_GLIBCS: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn look() {
        IS_GLIBCS.store([c"malloc", c"free", c"realloc"].into_iter().all(next::is_glibcs), Relaxed);
    }
    look
};

unsafe extern "C" {
    /// The end of the heap, as glibc knows it.
    safe static __curbrk: AtomicUsize;
}

/// The two words before a block: what precedes it in its mapping, and its size with three flags.
#[derive(Clone, Copy)]
struct Chunk(*mut [usize; 2], [usize; 2]);

impl Chunk {
    /// `None` unless there may be regions in it.
    ///
    /// # Safety
    /// `block` must be null or from malloc.
    #[inline]
    unsafe fn of(block: *mut c_void) -> Option<Chunk> {
        let header = block.cast::<[usize; 2]>().wrapping_sub(1);
        // SAFETY: the caller's promise. The first word is only used if the chunk is mapped.
        (!block.is_null() && PROVIDER.get().is_some() && IS_GLIBCS.load(Relaxed))
            .then(|| Chunk(header, unsafe { header.read_volatile() }))
    }

    /// Whether it has a mapping of its own.
    fn is_mapped(self) -> bool {
        self.1[1] & 2 != 0
    }

    fn range(self) -> Range<usize> {
        let Chunk(header, [before, size]) = self;
        header.addr().wrapping_sub(if self.is_mapped() { before } else { 0 })
            ..header.addr().wrapping_add(size & !7)
    }

    /// Wraps a call that may free a chunk of the heap.
    #[inline]
    fn releasing<T: Default>(self, call: impl FnOnce() -> T) -> T {
        watching_heap(|| {
            if self.range().len() < LARGE {
                call()
            } else {
                around(Change::MayUnmap, self.range(), call, |_| true)
            }
        })
    }
}

/// Tells the provider afterwards if `call` has shortened the heap.
#[inline]
fn watching_heap<T>(call: impl FnOnce() -> T) -> T {
    let (before, result) = (__curbrk.load(Relaxed), call());
    let after = __curbrk.load(Relaxed);
    if after < before {
        around(Change::MayUnmap, after..before, || (), |_| true);
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn free(block: *mut c_void) {
    // SAFETY: the block is the caller's to free.
    unsafe {
        let Some(real) = next!(free: fn(*mut c_void) -> ()) else { return };
        match Chunk::of(block) {
            None => real(block),
            Some(chunk @ Chunk(header, words)) if chunk.is_mapped() => {
                // The provider may take the page that has the header.
                let unmap = || (header.write(words), real(block)).1;
                around(Change::Unmap, chunk.range(), unmap, |_| true)
            }
            Some(chunk) => chunk.releasing(|| real(block)),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the block is the caller's to replace, and a mapped one runs to its chunk's end.
    unsafe {
        let Some(real) = next!(realloc: fn(*mut c_void, usize) -> *mut c_void) else {
            return fail(libc::ENOMEM, null_mut());
        };
        let (Some(chunk), Some(provider)) = (Chunk::of(block), PROVIDER.get()) else {
            return real(block, size);
        };
        if !chunk.is_mapped() {
            return chunk.releasing(|| real(block, size));
        }
        let (range, saved) = (chunk.range(), *errno());
        if !fail(saved, (provider.is_registered)(range.start, range.len())) {
            return real(block, size);
        }
        // glibc would use an `mremap` that we do not see.
        let old_size = range.end - block.addr();
        let new = match size {
            0 => null_mut(),
            _ if size <= old_size => return block,
            _ => match real(null_mut(), size) {
                new if new.is_null() => return new,
                new => (new.copy_from_nonoverlapping(block, old_size), new).1,
            },
        };
        free(block);
        new
    }
}

hooks! {
    [brk] (end: usize) -> c_int = |real| watching_heap(|| real(end));
    [sbrk] (change: isize) -> isize = |real| watching_heap(|| real(change));
    [malloc_trim] (spare: usize) -> c_int = |real| watching_heap(|| real(spare));
}
