//! Private memory for queues, from the program's allocator if it gave one.

use crate::mapping::Mapping;
use rustix::io::{Errno, Result};
use std::sync::Arc;

pub const ALIGNMENT: usize = 64;

/// What a buffer is for, as told to the program's allocator.
#[derive(Clone, Copy)]
pub enum Purpose {
    SendQueue = 1,
    CompletionQueue = 2,
}

/// A parent domain's callbacks.
///
/// # Safety
/// A block must have the size that was asked for, and be ours alone until it is freed.
pub unsafe trait Allocator: Send + Sync {
    /// Zeroed, aligned memory, or `None` to have us allocate it.
    fn allocate(&self, size: usize, purpose: Purpose) -> Result<Option<*mut u8>>;
    /// # Safety
    /// `start` must come from `allocate`, and not be used again.
    unsafe fn free(&self, start: *mut u8, purpose: Purpose);
}

/// Zeroed, aligned memory. A large one costs only the pages that are written.
pub struct Buffer {
    start: *mut u8,
    origin: Origin,
}

#[derive(Clone)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "it is reached through `start`")] [u8; ALIGNMENT]);

enum Origin {
    Heap { _lines: Vec<Line> },
    Pages { _mapping: Mapping },
    Program(Arc<dyn Allocator>, Purpose),
}

// SAFETY: the buffer owns its memory and hands out only a raw pointer.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn new(
        size: usize,
        allocator: Option<&Arc<dyn Allocator>>,
        purpose: Purpose,
    ) -> Result<Buffer> {
        if let Some(allocator) = allocator
            && let Some(start) = allocator.allocate(size, purpose)?
        {
            let buffer = Buffer { start, origin: Origin::Program(allocator.clone(), purpose) };
            return start.cast::<u64>().is_aligned().then_some(buffer).ok_or(Errno::INVAL);
        }
        if size >= 128 << 10 {
            let _mapping = Mapping::anonymous(size).or(Err(Errno::NOMEM))?.in_small_pages();
            return Ok(Buffer { start: _mapping.start(), origin: Origin::Pages { _mapping } });
        }
        let mut _lines = vec![Line([0; _]); size.div_ceil(ALIGNMENT)];
        Ok(Buffer { start: _lines.as_mut_ptr().cast(), origin: Origin::Heap { _lines } })
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Origin::Program(allocator, purpose) = &self.origin {
            // SAFETY: the block goes back, once, to where it came from.
            unsafe { allocator.free(self.start, *purpose) };
        }
    }
}
