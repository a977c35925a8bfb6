//! The verbs objects and their rules.
//!
//! An object's `close` either refuses with EBUSY and changes nothing, or ends it. It is then
//! dropped on the program's own thread.

mod census;
mod context;
mod cq;
mod domain;
mod hca;
mod mr;
mod notify;
mod qp;
mod srq;

pub use {context::*, cq::*, domain::*, hca::*, mr::*, notify::*, qp::*, srq::*};
