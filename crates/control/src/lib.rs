//! What the provider, the preload, the command and the service agree on.

pub mod client;
pub mod cm;
pub mod command;
pub mod debug;
pub mod fabric;
pub mod hooks;
pub mod host;
pub mod setting;
pub mod socket;
mod spawn;
