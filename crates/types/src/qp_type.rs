//! What each type of QP may do. Code asks this table, and does not name the types.

use crate::opcode::Opcode;
use Opcode::*;
use softhca_abi::*;

#[derive(Clone, Copy, PartialEq, Eq, Debug, strum::FromRepr, strum::Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum QpType {
    Rc = IBV_QPT_RC as u8,
    Uc = IBV_QPT_UC as u8,
    Ud = IBV_QPT_UD as u8,
    XrcSend = IBV_QPT_XRC_SEND as u8,
    XrcRecv = IBV_QPT_XRC_RECV as u8,
}

/// The top three bits of a packet's opcode, which apart from XRC's are in Linux's ib_pack.h.
#[derive(Clone, Copy, PartialEq, Eq, Debug, strum::FromRepr)]
#[repr(u8)]
pub enum Transport {
    Rc = 0x00,
    Uc = 0x20,
    Ud = 0x60,
    Xrc = 0xa0,
}

/// How a request names where it goes.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Addressing {
    /// It does not: the QP is connected.
    Connection,
    /// With an address handle and a QP number.
    Datagram,
    /// With the number of an SRQ behind the connected QP.
    XrcSrq,
}

/// The attributes that only the two ends of a reliable connection have.
pub(crate) const REQUESTER: u32 = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
pub(crate) const RESPONDER: u32 = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;

pub struct QpTraits {
    pub transport: Transport,
    pub addressing: Addressing,
    /// The type of QP that it sends to.
    pub responder: QpType,
    pub sends: bool,
    /// Whether it has a receive queue, or takes from a plain SRQ.
    pub receives: bool,
    /// The attributes that it ignores, as they belong to the other half of an XRC connection.
    pub ignores: u32,
}

const fn bits(opcodes: &[Opcode]) -> u32 {
    if let [first, rest @ ..] = opcodes { first.bit() | bits(rest) } else { 0 }
}

impl Transport {
    #[inline]
    pub fn is_reliable(self) -> bool {
        matches!(self, Transport::Rc | Transport::Xrc)
    }

    /// A bit for each opcode that it carries, from the table in ibv_wr_post(3), with ATOMIC_WRITE
    /// and our WRITE with notify.
    pub const fn opcodes(self) -> u32 {
        let ud = bits(&[Send, SendImm]);
        let uc = ud | bits(&[Write, WriteImm, SendInv, LocalInv, Bind]);
        let xrc = uc | bits(&[Read, CompareSwap, FetchAdd, Flush, AtomicWrite]);
        match self {
            Transport::Ud => ud,
            Transport::Uc => uc,
            Transport::Xrc => xrc,
            Transport::Rc => xrc | WriteNotify.bit(),
        }
    }
}

impl QpType {
    #[inline]
    pub const fn traits(self) -> QpTraits {
        use Addressing::*;
        let (transport, addressing, responder, sends, receives, ignores) = match self {
            QpType::Rc => (Transport::Rc, Connection, self, true, true, 0),
            QpType::Uc => (Transport::Uc, Connection, self, true, true, 0),
            QpType::Ud => (Transport::Ud, Datagram, self, true, true, 0),
            QpType::XrcSend => (Transport::Xrc, XrcSrq, QpType::XrcRecv, true, false, RESPONDER),
            QpType::XrcRecv => (Transport::Xrc, XrcSrq, self, false, false, REQUESTER),
        };
        QpTraits { transport, addressing, responder, sends, receives, ignores }
    }

    #[inline]
    pub fn is_reliable(self) -> bool {
        self.traits().transport.is_reliable()
    }

    #[inline]
    pub fn is_datagram(self) -> bool {
        self.traits().addressing == Addressing::Datagram
    }

    #[inline]
    pub fn is_xrc(self) -> bool {
        self.traits().addressing == Addressing::XrcSrq
    }
}
