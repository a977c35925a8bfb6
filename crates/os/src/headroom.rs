//! Whether the heap can still serve code that cannot report a failed allocation.

use rustix::io::{Errno, Result};

/// Below the size that malloc maps by itself, so that what is freed here stays in the heap.
const SIZE: usize = 96 << 10;

pub fn check() -> Result<()> {
    // SAFETY: the block is freed at once.
    unsafe {
        let block = std::hint::black_box(libc::malloc(SIZE));
        libc::free(block);
        if block.is_null() { Err(Errno::NOMEM) } else { Ok(()) }
    }
}
