//! The operations that a send queue takes.

use softhca_abi::*;

/// Numbered as the bits of `send_ops_flags`, which is also as `ibv_wr_opcode` up to `SendInv`.
#[derive(Clone, Copy, PartialEq, Eq, Debug, strum::FromRepr, strum::Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum Opcode {
    #[strum(serialize = "RDMA_WRITE")]
    Write = 0,
    #[strum(serialize = "RDMA_WRITE_WITH_IMM")]
    WriteImm = 1,
    Send = 2,
    #[strum(serialize = "SEND_WITH_IMM")]
    SendImm = 3,
    #[strum(serialize = "RDMA_READ")]
    Read = 4,
    #[strum(serialize = "ATOMIC_CMP_AND_SWP")]
    CompareSwap = 5,
    #[strum(serialize = "ATOMIC_FETCH_AND_ADD")]
    FetchAdd = 6,
    LocalInv = 7,
    #[strum(serialize = "BIND_MW")]
    Bind = 8,
    #[strum(serialize = "SEND_WITH_INV")]
    SendInv = 9,
    Flush = 11,
    AtomicWrite = 12,
    WriteNotify = 0x16,
}

impl Opcode {
    #[inline]
    pub const fn bit(self) -> u32 {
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

    #[inline]
    pub fn is_send(self) -> bool {
        self.completes_as() == IBV_WC_SEND
    }

    #[inline]
    pub fn is_write(self) -> bool {
        self.completes_as() == IBV_WC_RDMA_WRITE
    }

    #[inline]
    pub fn is_atomic(self) -> bool {
        matches!(self, Opcode::CompareSwap | Opcode::FetchAdd | Opcode::AtomicWrite)
    }

    /// Whether its local buffers are written.
    #[inline]
    pub fn is_rd_atomic(self) -> bool {
        matches!(self, Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd)
    }

    /// Whether only a response of its own acknowledges it.
    pub fn is_answered(self) -> bool {
        self.is_rd_atomic() || matches!(self, Opcode::Flush | Opcode::AtomicWrite)
    }

    #[inline]
    pub fn takes_a_receive(self) -> bool {
        self.is_send() || self == Opcode::WriteImm
    }

    /// Whether it never leaves its own process.
    #[inline]
    pub fn is_local(self) -> bool {
        matches!(self, Opcode::LocalInv | Opcode::Bind)
    }

    /// Whether the program supplies buffers for it.
    #[inline]
    pub fn has_buffers(self) -> bool {
        !self.is_local() && self != Opcode::Flush
    }
}
