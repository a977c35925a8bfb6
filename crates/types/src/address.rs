//! Address vectors.

use crate::ids::Gid;
use crate::plain;
use crate::route::{ROCE_PORT, Route};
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
