//! The vhost-user back end. One guest becomes one member of a fabric, which carries out what the
//! guest puts in its virtqueues.
//!
//! The guest is not trusted: each entry is copied out before it is checked, and all of its memory
//! is reached through `vm-memory` or through checked page lists. The front end is trusted not to
//! shrink the files that it gives.
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `serve` | when to poll and when to sleep |
//! | `protocol` | the front end's messages |
//! | `device` | the queues together: their order, failure and reset |
//! | `commands`, `work` | the control queue, and the others |
//! | `guest`, `regions` | the objects that the guest has made |
//! | `ring`, `memory` | one virtqueue, and the guest's memory |
//! | `map` | quick access to that memory |

#![deny(unsafe_code)]

mod commands;
mod device;
mod guest;
mod map;
mod memory;
mod protocol;
#[expect(unsafe_code, reason = "it tells the device where a region's bytes are")]
mod regions;
mod ring;
mod serve;
mod work;

pub use serve::serve;
