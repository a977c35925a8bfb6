//! The atomics that shared memory is made of, and the barriers that go with them. They are the
//! standard ones, except in loom's models.

#[cfg(feature = "model")]
pub mod model;

#[cfg(feature = "model")]
pub use model::{AtomicU32, AtomicU64, fence};
#[cfg(not(feature = "model"))]
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use crate::signals;
use rustix::thread::{MembarrierCommand, membarrier};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Costs nothing, and acts as a full fence against a `heavy_barrier`.
#[inline(always)]
pub fn light_barrier() {
    #[cfg(feature = "model")]
    model::meet_at_barrier();
    std::sync::atomic::compiler_fence(SeqCst);
}

/// Returns false if a seccomp filter has come to deny `membarrier`. It has then given the stores of
/// other cores ample time to land.
pub fn heavy_barrier(scope: MembarrierCommand) -> bool {
    #[cfg(feature = "model")]
    model::meet_at_barrier();
    let _uncancellable = signals::defer_cancellation();
    membarrier(scope).inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).is_ok()
}
