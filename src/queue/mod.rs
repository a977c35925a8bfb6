//! Work requests and completions, and the rings that hold them.

pub mod completion;
pub mod lane;
pub mod receive;
pub mod send;
pub mod wqe;
