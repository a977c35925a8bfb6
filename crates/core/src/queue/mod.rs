//! Work queues and completion queues.

mod cq;
pub(crate) mod cqe_ring;
mod events;
pub(crate) mod receive;
mod send;

pub use {cq::*, events::*, receive::ReceiveQueue, send::*};
