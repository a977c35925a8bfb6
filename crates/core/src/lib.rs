//! What every engine shares: keys, queues, and the one executor of each opcode.
//!
//! Each module uses only those before it: `memory`, `queue`, `peer`, `requester`, `responder`.

mod memory;
#[cfg(test)]
mod models;
mod peer;
mod queue;
mod requester;
mod responder;

pub use {memory::*, peer::*, queue::*, requester::*, responder::*};
