//! The verbs objects and their rules.
//!
//! An object's `close` either refuses with EBUSY and changes nothing, or ends it. It is then
//! dropped on the program's own thread.

mod aliases;
mod census;
mod context;
mod cq;
mod device_memory;
mod domain;
mod hca;
mod job;
mod mr;
mod mw;
mod notify;
mod qp;
mod srq;

pub use {
    context::*, cq::*, device_memory::*, domain::*, hca::*, job::*, mr::*, mw::*, notify::*, qp::*,
    srq::*,
};
