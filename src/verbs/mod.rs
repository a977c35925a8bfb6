//! The verbs objects and their rules.
//!
//! An object's `close` either refuses with EBUSY and changes nothing, or ends it. It is then dropped
//! on the program's own thread.

pub mod address;
mod audit;
pub mod context;
pub mod cq;
pub mod domain;
pub mod events;
mod links;
pub mod mr;
pub mod node;
pub mod notify;
mod peers;
mod port;
mod progress;
pub mod qp;
pub mod srq;
mod table;
mod waiting;
pub mod xrc;
