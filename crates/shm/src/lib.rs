//! The memory that the processes of a fabric share.
//!
//! Other processes may write any byte of it at any time. So it is only seen as atomics, records are
//! copied out and checked before use, and every offset read from it is bounds-checked.

mod aliases;
pub mod device_stats;
pub mod error_detail;
mod guard;
mod header;
mod heap;
mod key_context;
mod qp_context;
pub mod scan;
mod segment;
mod seqlock;
mod shared;
pub mod stats;

pub use {
    aliases::*, guard::*, header::*, heap::*, key_context::*, qp_context::*, segment::*,
    seqlock::*, shared::*,
};
