//! Where a QP's requests go, and on what terms.

use crate::address::Address;
use crate::ids::{Psn, Qpn};
use crate::qp_type::{Addressing, QpType};
use crate::retry::RetryPolicy;
use crate::wqe::Wqe;

/// Who a request is from, and what it expects to find.
#[derive(Clone, Copy, PartialEq)]
pub struct Origin {
    pub qpn: Qpn,
    /// The type of the QP that it is meant for.
    pub responder: QpType,
    pub pkey: u16,
}

/// The attributes of a QP that govern what it sends and takes.
#[derive(Clone, Copy)]
pub struct QpPath {
    pub kind: QpType,
    pub qpn: Qpn,
    pub dest_qp: Qpn,
    pub address: Address,
    pub pkey: u16,
    pub qkey: u32,
    /// In bytes.
    pub mtu: u64,
    pub retry: RetryPolicy,
    pub max_rd_atomic: u8,
    pub sq_psn: Psn,
    pub rq_psn: Psn,
    pub skips_own_multicast: bool,
}

impl QpPath {
    pub fn origin(&self) -> Origin {
        Origin { qpn: self.qpn, responder: self.kind.traits().responder, pkey: self.pkey }
    }

    /// Whether the destination QP is outside the fabric.
    pub fn is_remote(&self) -> bool {
        self.address.is_remote != 0
    }

    /// The QP or the XRC SRQ that a request is for.
    pub fn destination(&self, wqe: &Wqe) -> Qpn {
        if wqe.addressing == Addressing::Connection { self.dest_qp } else { wqe.destination }
    }
}
