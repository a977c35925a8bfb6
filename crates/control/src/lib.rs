//! What the provider, the preload, the command and the service agree on.

pub mod client;
pub mod cm;
pub mod command;
pub mod debug;
pub mod efadv;
pub mod fabric;
pub mod guest;
pub mod hooks;
pub mod host;
mod owner;
pub mod setting;
pub mod socket;
mod spawn;
pub mod view;
