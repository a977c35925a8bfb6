//! The C boundary. Pointers from C stop here, and so do panics.
//!
//! Every entry point trusts its caller as any provider must: a pointer is null or valid, and an
//! object is one of ours that has not been destroyed. `// SAFETY: C's pointers` refers to this.

mod builders;
mod calls;
mod cq;
mod device;
mod domain;
mod driver;
mod dv;
mod efadv;
mod guard;
mod hooks;
mod library;
mod memory;
mod object;
mod ops;
mod post;
mod qp;
mod srq;
mod virtio;
