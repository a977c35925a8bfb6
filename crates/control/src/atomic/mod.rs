//! The atomics that shared memory is made of. They are the standard ones, except in the provider's
//! unit tests, where loom can stand behind them.

#[cfg(feature = "model")]
pub mod model;

#[cfg(feature = "model")]
pub use model::{AtomicU32, AtomicU64, compiler_fence, fence};
#[cfg(not(feature = "model"))]
pub use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};
