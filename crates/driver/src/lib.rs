//! The driver of the virtio RDMA device, over a vhost-user socket or over PCI.
//!
//! The process still has an HCA of its own, on a fabric that carries no traffic. That lends it the
//! rules of posting, CQs with their events, and the care of registered memory. The driver moves
//! requests out of those send queues, and completions into those CQs.
//!
//! Locks are taken in this order: a producer, `Device::control`, a CQ's ring, a place in the table
//! of QPs, a QP's queues. Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `qp`, `objects` | the verbs objects |
//! | `device` | commands, completions, events and failure |
//! | `queues` | what a QP has outstanding |
//! | `control` | the control queue |
//! | `transport`, `socket`, `pci` | the two ways to the device |
//! | `ring`, `arena` | one virtqueue, and the memory of all |

mod arena;
mod control;
mod device;
mod objects;
mod pci;
mod qp;
mod queues;
mod ring;
mod socket;
mod transport;

pub use transport::{Pages, Place, Shared};
pub use {device::Device, objects::*, qp::*};
