//! The connection manager: what Linux does behind /dev/infiniband/rdma_cm. It has no I/O and no
//! clock: a [`Manager`] is given commands, datagrams and the time.
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `manager` | librdmacm's commands, and the life of ids and events |
//! | `ports`, `channels` | who holds which port, and the events that wait |
//! | `ids` | one id, its route and its QP's attributes |
//! | `exchange` | the protocol's state machine |
//! | `mad`, `host` | its messages, and this host's addresses |

#![forbid(unsafe_code)]

mod channels;
mod exchange;
mod host;
mod ids;
mod mad;
mod manager;
mod ports;
mod summary;
#[cfg(test)]
mod tests;

pub use host::{Host, Local, Port};
pub use manager::Manager;
pub use summary::{IdState, Summary};
