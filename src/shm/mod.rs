//! Typed views of shared memory.
//!
//! Other processes may write any byte of it at any time. So it is only seen as atomics, records are
//! copied out and checked before use, and every offset read from it is bounds-checked.

pub mod heap;
pub mod marks;
pub mod notes;
pub mod segment;
pub mod slot;

pub use softhca_control::sealed;
pub use softhca_control::segment::Qpn;
