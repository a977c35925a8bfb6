//! What is special about receiving a datagram: its Q_Key, and the 40 bytes before its payload.

use super::{Refusal, Responder, Result};
use crate::debug::reason::because;
use crate::memory::copy::Pieces;
use crate::queue::completion::Completion;
use crate::queue::wqe::Address;
use softhca_abi::IBV_WC_GRH;
use softhca_control::limits::LID;
use softhca_control::segment::Counter;
use std::net::Ipv6Addr;

pub const GRH_LEN: u64 = 40;
const UDP: u8 = 17;

impl Address {
    /// Without a GRH, its room in the receive is left as it is.
    pub fn skipped_grh(&self) -> u64 {
        if self.is_global == 0 { GRH_LEN } else { 0 }
    }
}

impl Responder {
    /// Takes a receive for a datagram of `len` bytes, and appends the places of its GRH and payload.
    pub fn locate_datagram(
        &mut self,
        qkey: u32,
        address: &Address,
        len: u64,
        pieces: &mut Pieces,
    ) -> Result<()> {
        if qkey != self.inbox.record.qkey {
            self.peer().segment().header().count(Counter::QkeyViolations, 1);
            return Err(because!(
                Refusal::Silent,
                "its Q_Key is {qkey:#x}, not {:#x}",
                self.inbox.record.qkey
            ));
        }
        self.take_receive()?;
        self.locate_receive(GRH_LEN + len, address.skipped_grh()..GRH_LEN + len, pieces)
    }
}

fn ipv4_ends(address: &Address) -> Option<[[u8; 4]; 2]> {
    let octets = |gid| Ipv6Addr::from(gid).to_ipv4_mapped().map(|ip| ip.octets());
    Some([octets(address.sgid)?, octets(address.dgid)?])
}

/// The IP header of a RoCEv2 datagram with `len` bytes of payload. IPv4's comes after 20 zeros.
pub fn grh(address: &Address, len: u64, has_immediate: bool) -> [u8; GRH_LEN as usize] {
    // The UDP header, BTH and DETH come before the padded payload, and the ICRC after it.
    let udp_len = 8 + 12 + 8 + 4 * u16::from(has_immediate) + (len as u16).next_multiple_of(4) + 4;
    let mut grh = [0; GRH_LEN as usize];
    if let Some([source, destination]) = ipv4_ends(address) {
        let [high, low] = (20 + udp_len).to_be_bytes();
        let header = &mut grh[20..];
        header[..10].copy_from_slice(&[
            0x45,
            address.traffic_class,
            high,
            low,
            0,
            0,
            0x40,
            0,
            address.hop_limit,
            UDP,
        ]);
        header[12..16].copy_from_slice(&source);
        header[16..].copy_from_slice(&destination);
        let sum: u32 =
            header.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
        let sum = (sum & 0xffff) + (sum >> 16);
        header[10..12].copy_from_slice(&(!((sum + (sum >> 16)) as u16)).to_be_bytes());
    } else {
        let first =
            6 << 28 | u32::from(address.traffic_class) << 20 | address.flow_label & 0xf_ffff;
        grh[..4].copy_from_slice(&first.to_be_bytes());
        grh[4..6].copy_from_slice(&udp_len.to_be_bytes());
        grh[6..8].copy_from_slice(&[UDP, address.hop_limit]);
        grh[8..24].copy_from_slice(&address.sgid);
        grh[24..].copy_from_slice(&address.dgid);
    }
    grh
}

impl Completion {
    /// Adds what the receiver of a datagram learns of its path.
    pub fn with_path(self, address: &Address) -> Completion {
        if address.is_global == 0 {
            return Completion { slid: LID, sl: address.sl, ..self };
        }
        // On RoCE, hardware reports the packet's type here, and UCX depends on it.
        let sl = if ipv4_ends(address).is_some() { 2 } else { 1 };
        Completion { flags: self.flags | IBV_WC_GRH as u8, sl, ..self }
    }
}
