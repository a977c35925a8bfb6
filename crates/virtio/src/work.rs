//! The entries of the send, receive and completion queues, to and from the device's own.

use softhca_abi::*;
use softhca_types::limits::MAX_INLINE;
use softhca_types::{Addressing, Cqe, Key, Opcode, Qpn, Wqe, plain};
use zerocopy::{FromZeros, transmute};

/// The longest send or receive entry: inline data can be longer than any list.
pub const MAX_ENTRY: usize = size_of::<SendEntry>() + MAX_INLINE as usize;
/// The example's five, and the atomics. They have libibverbs' numbers.
pub const OPCODES: u32 = 2 * Opcode::FetchAdd.bit() - 1;
const FLAGS: u32 = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;

/// libibverbs' values, in the order of the ABI's. Any other status counts as the last.
const STATUSES: [ibv_wc_status; 16] = [
    IBV_WC_SUCCESS,
    IBV_WC_LOC_LEN_ERR,
    IBV_WC_LOC_QP_OP_ERR,
    IBV_WC_LOC_PROT_ERR,
    IBV_WC_WR_FLUSH_ERR,
    IBV_WC_BAD_RESP_ERR,
    IBV_WC_LOC_ACCESS_ERR,
    IBV_WC_REM_INV_REQ_ERR,
    IBV_WC_REM_ACCESS_ERR,
    IBV_WC_REM_OP_ERR,
    IBV_WC_RETRY_EXC_ERR,
    IBV_WC_RNR_RETRY_EXC_ERR,
    IBV_WC_REM_ABORT_ERR,
    IBV_WC_FATAL_ERR,
    IBV_WC_RESP_TIMEOUT_ERR,
    IBV_WC_GENERAL_ERR,
];
const COMPLETION_OPCODES: [ibv_wc_opcode; 7] = [
    IBV_WC_SEND,
    IBV_WC_RDMA_WRITE,
    IBV_WC_RDMA_READ,
    IBV_WC_RECV,
    IBV_WC_RECV_RDMA_WITH_IMM,
    IBV_WC_COMP_SWAP,
    IBV_WC_FETCH_ADD,
];

plain! {
    /// Its elements or its inline bytes follow.
    struct SendEntry {
        /// Of elements, or in its low half of inline bytes.
        count: u32,
        /// `ibv_send_flags`.
        flags: u8,
        padding: [u8; 3],
        opcode: u32,
        more_padding: u32,
        wr_id: u64,
        imm_data: [u32; 2],
        /// A union: see `SendEntry::new`.
        target: [u64; 4],
        reserved: [u64; 2],
    }

    /// Its elements follow.
    struct ReceiveEntry { qpn: u32, num_sge: u32, wr_id: u64 }

    struct Completion {
        wr_id: u64,
        status: u8,
        opcode: u8,
        padding: u16,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        /// The QP's handle.
        qp_num: u32,
        src_qp: u32,
        /// `IBV_WC_GRH` and `IBV_WC_WITH_IMM`.
        flags: u32,
        /// From here on, the example's reserved bytes. First, the number by which peers know the QP.
        number: u32,
        slid: u16,
        sl: u8,
        is_solicited: u8,
        reserved: u32,
    }
}

const _: () = assert!(size_of::<SendEntry>() == 80 && size_of::<Completion>() == 48);

impl SendEntry {
    /// `ahn` is a datagram's address handle.
    #[inline]
    pub fn new(wqe: &Wqe, wr_id: u64, ahn: u32) -> SendEntry {
        let (&Wqe { remote_addr, operands, is_inline, .. }, rkey) = (wqe, wqe.rkey.0.into());
        let target = match wqe.addressing {
            Addressing::Datagram => transmute!([wqe.destination.0, wqe.qkey, ahn, 0, 0, 0, 0, 0]),
            _ if wqe.opcode.is_atomic() => [remote_addr, operands[0], operands[1], rkey],
            _ => [remote_addr, rkey, 0, 0],
        };
        SendEntry {
            count: if is_inline { wqe.len as u32 } else { wqe.sges.into() },
            flags: wqe.flags & FLAGS as u8 | if is_inline { IBV_SEND_INLINE as u8 } else { 0 },
            opcode: wqe.opcode as u32,
            wr_id,
            imm_data: [wqe.imm; 2],
            target,
            ..SendEntry::new_zeroed()
        }
    }

    /// The request without its data, and a datagram's address handle. `None` if there is no such
    /// opcode.
    #[inline]
    pub fn read(&self, addressing: Addressing) -> Option<(Wqe, u32)> {
        let opcode = Opcode::from_repr(self.opcode.try_into().ok()?)?;
        (opcode.bit() & OPCODES != 0).then_some(())?;
        let mut wqe = Wqe::new(opcode, self.wr_id, u32::from(self.flags) & FLAGS);
        (wqe.imm, wqe.addressing) = (self.imm_data[0], addressing);
        let words: [u32; 8] = transmute!(self.target);
        match self.target {
            _ if addressing == Addressing::Datagram => {
                (wqe.destination, wqe.qkey) = (Qpn::truncate(words[0]), words[1])
            }
            [addr, compare_add, swap, rkey] if opcode.is_atomic() => {
                (wqe.remote_addr, wqe.operands, wqe.rkey) =
                    (addr, [compare_add, swap], Key(rkey as u32))
            }
            [addr, rkey, ..] => (wqe.remote_addr, wqe.rkey) = (addr, Key(rkey as u32)),
        }
        Some((wqe, words[2]))
    }

    /// How many inline bytes follow, unless elements do.
    #[inline]
    pub fn inline_len(&self) -> Option<usize> {
        (u32::from(self.flags) & IBV_SEND_INLINE != 0).then_some((self.count as u16).into())
    }
}

fn code_of(table: &[u32], value: u8) -> u8 {
    table.iter().position(|&known| known == u32::from(value)).unwrap_or(table.len() - 1) as u8
}

fn value_of(table: &[u32], code: u8) -> u8 {
    table[usize::from(code).min(table.len() - 1)] as u8
}

impl Completion {
    #[inline]
    pub fn new(cqe: &Cqe, handle: u32) -> Completion {
        Completion {
            wr_id: cqe.wr_id,
            status: code_of(&STATUSES, cqe.status),
            opcode: code_of(&COMPLETION_OPCODES, cqe.opcode),
            vendor_err: cqe.vendor_err.into(),
            byte_len: cqe.byte_len,
            imm_data: cqe.imm,
            qp_num: handle,
            src_qp: cqe.source_qpn.0,
            flags: cqe.wc_flags() & (IBV_WC_GRH | IBV_WC_WITH_IMM),
            number: cqe.qpn.0,
            slid: cqe.slid,
            sl: cqe.sl,
            is_solicited: cqe.is_solicited().into(),
            ..Completion::new_zeroed()
        }
    }

    #[inline]
    pub fn read(&self) -> Cqe {
        let cqe = Cqe {
            wr_id: self.wr_id,
            status: value_of(&STATUSES, self.status),
            opcode: value_of(&COMPLETION_OPCODES, self.opcode),
            vendor_err: self.vendor_err as u8,
            byte_len: self.byte_len,
            imm: self.imm_data,
            qpn: Qpn(self.number),
            source_qpn: Qpn(self.src_qp),
            flags: (self.flags & (IBV_WC_GRH | IBV_WC_WITH_IMM)) as u8,
            slid: self.slid,
            sl: self.sl,
            ..Cqe::default()
        };
        if self.is_solicited == 0 { cqe } else { cqe.solicited() }
    }
}
