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
    /// Ultra Ethernet's reliable unconnected QP.
    Ru = 11,
    /// EFA's UD, whose messages may be longer than a packet.
    #[strum(serialize = "UD")]
    EfaUd = 0xfe,
    Srd = IBV_QPT_DRIVER as u8,
}

/// The top three bits of a packet's opcode, which apart from XRC's are in Linux's ib_pack.h.
#[derive(Clone, Copy, PartialEq, Eq, Debug, strum::FromRepr)]
#[repr(u8)]
pub enum Transport {
    Rc = 0x00,
    Uc = 0x20,
    Ud = 0x60,
    Xrc = 0xa0,
    /// Our own, among the opcodes that are left to manufacturers.
    Unconnected = 0xe0,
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
    /// With a handle that names a QP, or an entry of a job's table.
    Job,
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
        matches!(self, Transport::Rc | Transport::Xrc | Transport::Unconnected)
    }

    /// A bit for each opcode that it carries, from the table in ibv_wr_post(3), with ATOMIC_WRITE
    /// and our WRITE with notify.
    pub const fn opcodes(self) -> u32 {
        let ud = bits(&[Send, SendImm]);
        let uc = ud | bits(&[Write, WriteImm, SendInv, LocalInv, Bind]);
        let xrc = uc | bits(&[Read, CompareSwap, FetchAdd, Flush, AtomicWrite]);
        match self {
            Transport::Ud => ud,
            Transport::Unconnected => ud | bits(&[Write, WriteImm, Read]),
            Transport::Uc => uc,
            Transport::Xrc => xrc,
            Transport::Rc => xrc | WriteNotify.bit(),
        }
    }
}

impl QpType {
    /// The type that `ibv_create_qp` and the connection manager mean by `number`.
    pub fn standard(number: u8) -> Option<QpType> {
        QpType::from_repr(number).filter(|kind| !kind.is_unconnected())
    }

    #[inline]
    pub const fn traits(self) -> QpTraits {
        use Addressing::*;
        let (transport, addressing, responder, sends, receives, ignores) = match self {
            QpType::Rc => (Transport::Rc, Connection, self, true, true, 0),
            QpType::Uc => (Transport::Uc, Connection, self, true, true, 0),
            QpType::Ud => (Transport::Ud, Datagram, self, true, true, 0),
            QpType::XrcSend => (Transport::Xrc, XrcSrq, QpType::XrcRecv, true, false, RESPONDER),
            QpType::XrcRecv => (Transport::Xrc, XrcSrq, self, false, false, REQUESTER),
            QpType::Srd | QpType::EfaUd => (Transport::Unconnected, Datagram, self, true, true, 0),
            QpType::Ru => (Transport::Unconnected, Job, self, true, true, 0),
        };
        QpTraits { transport, addressing, responder, sends, receives, ignores }
    }

    #[inline]
    pub fn is_reliable(self) -> bool {
        self.traits().transport.is_reliable() && self != QpType::EfaUd
    }

    /// What `qp_type` reads.
    pub fn shown(self) -> ibv_qp_type {
        match self {
            QpType::EfaUd => IBV_QPT_UD,
            QpType::Ru => IBV_QPT_DRIVER,
            _ => self as u32,
        }
    }

    /// A bit for each opcode that it can post.
    pub fn opcodes(self) -> u32 {
        if self == QpType::EfaUd { Transport::Ud } else { self.traits().transport }.opcodes()
    }

    /// Whether each request names its own destination, and any QP may send to it.
    #[inline]
    pub fn has_many_peers(self) -> bool {
        matches!(self.traits().addressing, Addressing::Datagram | Addressing::Job)
    }

    /// Whether its requests end in any order, and fail one by one.
    #[inline]
    pub fn is_unconnected(self) -> bool {
        self.traits().transport == Transport::Unconnected
    }

    #[inline]
    pub fn is_efa(self) -> bool {
        matches!(self, QpType::Srd | QpType::EfaUd)
    }

    #[inline]
    pub fn has_jobs(self) -> bool {
        self.traits().addressing == Addressing::Job
    }

    #[inline]
    pub fn is_datagram(self) -> bool {
        self.traits().transport == Transport::Ud
    }

    #[inline]
    pub fn is_xrc(self) -> bool {
        self.traits().addressing == Addressing::XrcSrq
    }
}
