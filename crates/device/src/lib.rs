//! The device, as a library with no globals. An [`Hca`] is given its [`Config`] and its [`Memory`].
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `objects` | the verbs objects and their rules |
//! | `runtime` | who works when no doorbell does: polls, and the progress thread |
//! | `engines` | how requests travel |
//! | `fabric` | the service, the other processes and the sockets |
//! | `diag`, `memory` | what the device is given |

mod diag;
mod engines;
mod fabric;
mod memory;
mod objects;
mod runtime;

pub use fabric::{JobFacts, RuAddress, Service};
pub use {diag::Diagnostics, memory::*, objects::*, runtime::CATCH_UP_WAIT};
