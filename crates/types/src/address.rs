//! Where a QP's requests go, and on what terms.

use crate::ids::{Gid, Psn, Qpn};
use crate::plain;
use crate::qp_type::{Addressing, QpType};
use crate::retry::RetryPolicy;
use crate::route::{ROCE_PORT, Route};
use crate::wqe::Wqe;
use softhca_abi::*;
use std::net::Ipv6Addr;

/// The room that a UD receive has before the payload: see ibv_post_recv(3).
pub const GRH_LEN: u64 = 40;

plain! {
    /// An `ibv_ah_attr` that has been checked, with its source GID looked up.
    struct Address {
        dgid: Gid,
        sgid: Gid,
        flow_label: u32,
        dlid: u16,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        is_global: u8,
        sl: u8,
        static_rate: u8,
        src_path_bits: u8,
        port_num: u8,
        /// Nonzero if it leads out of the fabric.
        is_remote: u8,
        padding: u8,
    }
}

pub fn is_multicast(gid: &Gid) -> bool {
    Ipv6Addr::from(*gid).to_canonical().is_multicast()
}

pub fn mtu_bytes(code: ibv_mtu) -> u32 {
    128 << (code % 8)
}

impl Address {
    pub fn route(&self) -> Route {
        let Address { sgid: source, dgid: destination, traffic_class, hop_limit, .. } = *self;
        Route { source, destination, source_port: ROCE_PORT, traffic_class, hop_limit }
    }

    /// The IP header of a datagram with `len` bytes of payload. IPv4's comes after 20 zeros.
    pub fn grh(&self, len: u64, has_immediate: bool) -> [u8; GRH_LEN as usize] {
        // The BTH and DETH come before the padded payload, and the ICRC after it.
        let len = 12 + 8 + 4 * usize::from(has_immediate) + (len as usize).next_multiple_of(4) + 4;
        self.route().ip_header(len, 0, self.flow_label)
    }

    pub fn describe(&self) -> ibv_ah_attr {
        let Address { flow_label, dlid, sgid_index, hop_limit, traffic_class, sl, .. } = *self;
        let Address { is_global, static_rate, src_path_bits, port_num, .. } = *self;
        let dgid = ibv_gid { raw: if is_global == 0 { [0; 16] } else { self.dgid } };
        let grh = ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class };
        ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
    }
}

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
