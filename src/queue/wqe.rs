//! The send work queue entry, which both posting APIs build and every engine reads.

use crate::debug::count;
use crate::debug::reason::demand;
use crate::shm::Qpn;
use std::fmt;

use softhca_abi::*;
use softhca_control::command::Gid;
use softhca_control::limits::MAX_MESSAGE;
use softhca_control::plain;
use std::net::Ipv6Addr;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(u8)]
pub enum QpType {
    Rc = IBV_QPT_RC as u8,
    Uc = IBV_QPT_UC as u8,
    Ud = IBV_QPT_UD as u8,
    XrcSend = IBV_QPT_XRC_SEND as u8,
    XrcReceive = IBV_QPT_XRC_RECV as u8,
}

impl QpType {
    pub fn from_verbs(kind: ibv_qp_type) -> Option<QpType> {
        use QpType::*;
        [Rc, Uc, Ud, XrcSend, XrcReceive].into_iter().find(|&known| known as u32 == kind)
    }

    #[inline]
    pub fn is_reliable(self) -> bool {
        !matches!(self, QpType::Uc | QpType::Ud)
    }

    /// The type of QP that it sends to.
    pub fn responder(self) -> QpType {
        if self == QpType::XrcSend { QpType::XrcReceive } else { self }
    }

    /// The opcodes that it may post, as a bit for each.
    pub fn opcodes(self) -> u32 {
        use Opcode::*;
        let bits = |opcodes: &[Opcode]| opcodes.iter().fold(0, |bits, opcode| bits | opcode.bit());
        let ud = bits(&[Send, SendImm]);
        let uc = ud | bits(&[Write, WriteImm, SendInv, LocalInv, Bind]);
        let xrc = uc | bits(&[Read, CompareSwap, FetchAdd, Flush, AtomicWrite]);
        match self {
            QpType::Rc => xrc | WriteNotify.bit(),
            QpType::XrcSend => xrc,
            QpType::Uc => uc,
            QpType::Ud => ud,
            QpType::XrcReceive => 0,
        }
    }
}

/// Numbered as the bits of `send_ops_flags`, which is also as `ibv_wr_opcode` up to `SendInv`.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(u8)]
pub enum Opcode {
    Write = 0,
    WriteImm = 1,
    Send = 2,
    SendImm = 3,
    Read = 4,
    CompareSwap = 5,
    FetchAdd = 6,
    LocalInv = 7,
    Bind = 8,
    SendInv = 9,
    Flush = 11,
    AtomicWrite = 12,
    WriteNotify = 0x16,
}

impl Opcode {
    #[inline]
    pub fn bit(self) -> u32 {
        1 << self as u8
    }

    #[inline]
    pub fn completes_as(self) -> ibv_wc_opcode {
        match self {
            Opcode::Write | Opcode::WriteImm | Opcode::WriteNotify => IBV_WC_RDMA_WRITE,
            Opcode::Send | Opcode::SendImm | Opcode::SendInv => IBV_WC_SEND,
            Opcode::Read => IBV_WC_RDMA_READ,
            Opcode::CompareSwap => IBV_WC_COMP_SWAP,
            Opcode::FetchAdd => IBV_WC_FETCH_ADD,
            Opcode::LocalInv => IBV_WC_LOCAL_INV,
            Opcode::Bind => IBV_WC_BIND_MW,
            Opcode::Flush => IBV_WC_FLUSH,
            Opcode::AtomicWrite => IBV_WC_ATOMIC_WRITE,
        }
    }

    /// Whether its local buffers are written.
    #[inline]
    pub fn fetches(self) -> bool {
        matches!(self, Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd)
    }

    /// Whether it is a WRITE of any kind.
    pub fn writes(self) -> bool {
        matches!(self, Opcode::Write | Opcode::WriteImm | Opcode::WriteNotify)
    }

    /// Whether it never leaves its own node.
    #[inline]
    pub fn is_local(self) -> bool {
        matches!(self, Opcode::LocalInv | Opcode::Bind)
    }

    /// Whether the program supplies buffers for it.
    #[inline]
    pub fn has_buffers(self) -> bool {
        !matches!(self, Opcode::LocalInv | Opcode::Bind | Opcode::Flush)
    }
}

/// A WQE's first part. Its scatter/gather list, inline bytes or binding follow.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Wqe {
    pub wr_id: u64,
    pub remote_addr: u64,
    /// Compare or add, then swap. For a flush: its length, then whether it covers the whole region.
    pub operands: [u64; 2],
    pub len: u64,
    pub rkey: u32,
    /// Immediate data, the key to invalidate, a flush's placement types or a notify word.
    pub imm: u32,
    /// A datagram's QP, or an XRC request's SRQ.
    pub destination: Qpn,
    pub qkey: u32,
    pub opcode: Opcode,
    /// `ibv_send_flags`.
    pub flags: u8,
    pub sges: u8,
    pub is_inline: bool,
    /// The status that `--fault` has it fail with, or 0.
    pub fault: u8,
}

impl Wqe {
    #[inline]
    pub fn new(opcode: Opcode, wr_id: u64, flags: u32) -> Wqe {
        let flags = flags as u8;
        let destination = Qpn(0);
        Wqe {
            wr_id,
            remote_addr: 0,
            operands: [0; 2],
            len: 0,
            rkey: 0,
            imm: 0,
            destination,
            qkey: 0,
            opcode,
            flags,
            sges: 0,
            is_inline: false,
            fault: 0,
        }
    }

    /// What an engine checks before it looks at any memory.
    pub fn check(&self) -> Result<(), ibv_wc_status> {
        const WRONG: ibv_wc_status = IBV_WC_LOC_LEN_ERR;
        match self.opcode {
            _ if self.fault != 0 => Err(self.fault.into()),
            Opcode::CompareSwap | Opcode::FetchAdd | Opcode::AtomicWrite => {
                demand!(self.len == 8, WRONG, "an atomic takes exactly 8 bytes")
            }
            _ => demand!(
                self.len <= MAX_MESSAGE.into(),
                WRONG,
                "a message can have at most {MAX_MESSAGE} bytes"
            ),
        }
    }

    #[inline]
    pub fn has(&self, flag: ibv_send_flags) -> bool {
        u32::from(self.flags) & flag != 0
    }
}

impl fmt::Display for QpType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            QpType::Rc => "RC",
            QpType::Uc => "UC",
            QpType::Ud => "UD",
            QpType::XrcSend => "XRC_SEND",
            QpType::XrcReceive => "XRC_RECV",
        })
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Opcode::Write => "RDMA_WRITE",
            Opcode::WriteImm => "RDMA_WRITE_WITH_IMM",
            Opcode::Send => "SEND",
            Opcode::SendImm => "SEND_WITH_IMM",
            Opcode::Read => "RDMA_READ",
            Opcode::CompareSwap => "ATOMIC_CMP_AND_SWP",
            Opcode::FetchAdd => "ATOMIC_FETCH_AND_ADD",
            Opcode::LocalInv => "LOCAL_INV",
            Opcode::Bind => "BIND_MW",
            Opcode::SendInv => "SEND_WITH_INV",
            Opcode::Flush => "FLUSH",
            Opcode::AtomicWrite => "ATOMIC_WRITE",
            Opcode::WriteNotify => "WRITE_NOTIFY",
        })
    }
}

impl fmt::Display for Wqe {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} (wr_id {:#x}", self.opcode, self.wr_id)?;
        if self.opcode.has_buffers() {
            write!(f, ", {}", count(self.len, "byte"))?;
        }
        if !self.opcode.is_local() && self.opcode.completes_as() != IBV_WC_SEND {
            write!(f, " at {:#x}", self.remote_addr)?;
        }
        f.write_str(")")
    }
}

/// The word that a WRITE with notify carries.
#[derive(Clone, Copy)]
pub struct Notify(pub u32);

impl Notify {
    pub const OFFSET_BITS: u32 = 0xff_fffc;

    pub fn new(offset: u32, value: u8) -> Notify {
        Notify(u32::from(value) << 24 | offset & Notify::OFFSET_BITS)
    }

    /// The bytes that are stored.
    pub fn value(self) -> [u8; 4] {
        (self.0 >> 24).to_ne_bytes()
    }
}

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
