//! What is special about receiving a datagram: its Q_Key, and the 40 bytes before its payload.

use super::{Refusal, Responder, Result};
use crate::debug::reason::because;
use crate::memory::copy::Pieces;
use crate::queue::completion::Completion;
use crate::queue::wqe::Address;
use softhca_abi::IBV_WC_GRH;
use softhca_control::limits::LID;
use softhca_control::segment::Counter;

pub const GRH_LEN: u64 = 40;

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

/// The IP header of a RoCEv2 datagram with `len` bytes of payload. IPv4's comes after 20 zeros.
pub fn grh(address: &Address, len: u64, has_immediate: bool) -> [u8; GRH_LEN as usize] {
    // The BTH and DETH come before the padded payload, and the ICRC after it.
    let len = 12 + 8 + 4 * usize::from(has_immediate) + (len as usize).next_multiple_of(4) + 4;
    address.route().ip_header(len, 0, address.flow_label)
}

impl Completion {
    /// Adds what the receiver of a datagram learns of its path.
    pub fn with_path(self, address: &Address) -> Completion {
        if address.is_global == 0 {
            return Completion { slid: LID, sl: address.sl, ..self };
        }
        // On RoCE, hardware reports the packet's type here, and UCX depends on it.
        let sl = if address.route().ipv4_ends().is_some() { 2 } else { 1 };
        Completion { flags: self.flags | IBV_WC_GRH as u8, sl, ..self }
    }
}
