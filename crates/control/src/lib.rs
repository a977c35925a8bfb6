//! What the provider, the preload, the command and the service agree on.

pub mod atomic;
pub mod cards;
pub mod client;
pub mod cm;
pub mod command;
pub mod debug;
pub mod descriptor;
pub mod fabric;
pub mod headroom;
pub mod hooks;
pub mod host;
pub mod limits;
pub mod mapping;
pub mod sealed;
pub mod segment;
pub mod setting;
pub mod signals;
pub mod socket;
mod spawn;

/// The version of the control protocol and of shared memory. Raise it when either changes.
pub const VERSION: u32 = 4;
