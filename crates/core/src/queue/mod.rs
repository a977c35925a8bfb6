//! Work queues and completion queues.

mod cq;
pub(crate) mod cqe_ring;
mod events;
pub(crate) mod inline;
pub(crate) mod receive;
mod send;

pub use {
    cq::*, events::*, inline::Inlining, receive::ReceiveQueue, receive::refuse_receive, send::*,
};
