//! The ABI of the virtio RDMA device, which the back end and the driver share. Its layouts are those
//! of DPDK's vhost_user_rdma example, and `docs/vhost-user.md` marks what is added to them.

#![forbid(unsafe_code)]

pub mod control;
mod qp_attributes;
pub mod work;

pub use qp_attributes::*;

const _: () = assert!(cfg!(target_endian = "little"), "the structs are used as they lie in memory");

/// What page lists count in, whatever the size of either side's pages.
pub const PAGE: u64 = 4096;

pub const MAX_CQ: u32 = 64;
pub const MAX_QP: u32 = 64;
/// The handle of the GSI QP. Those of other QPs are above it.
pub const GSI_QP: u32 = 1;

pub const CONTROL_QUEUE: usize = 0;
pub const QUEUES: usize = send_queue(MAX_QP);

pub const fn completion_queue(cqn: u32) -> usize {
    1 + cqn as usize
}

pub const fn send_queue(qpn: u32) -> usize {
    completion_queue(MAX_CQ) + 2 * qpn as usize
}

pub const fn receive_queue(qpn: u32) -> usize {
    send_queue(qpn) + 1
}

// From the virtio specification.
pub const F_INDIRECT_DESC: u64 = 1 << 28;
pub const F_VERSION_1: u64 = 1 << 32;
pub const AVAIL_NO_INTERRUPT: u16 = 1;
pub const USED_NO_NOTIFY: u16 = 1;

/// How many pages the `len` bytes from `start` touch.
pub fn pages_in(start: u64, len: u64) -> u64 {
    (start % PAGE).saturating_add(len).div_ceil(PAGE)
}
