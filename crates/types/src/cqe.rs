//! The completion queue entry, behind both polling APIs.

use crate::address::{Address, GRH_LEN};
use crate::envelope::Note;
use crate::ids::{JobId, Qpn};
use crate::limits::LID;
use crate::opcode::Opcode;
use crate::plain;
use crate::wqe::Wqe;
use softhca_abi::*;

/// A bit of `Cqe::flags`, beside the `ibv_wc_flags`.
const SOLICITED: u8 = 0x80;
/// Another: a `Note` goes with it.
const HAS_NOTE: u8 = 0x20;
/// And another: it has used no receive, and has its `Note` in fields that it does not need.
const HOLDS_NOTE: u8 = 0x40;

plain! {
    #[derive(Default)]
    struct Cqe {
        /// In shared memory this is the receive's ticket, because only the owner knows its `wr_id`.
        wr_id: u64,
        /// On the device's clock; 0 if nobody needs it.
        stamp: u64,
        /// Which of the CQ's queues it came from.
        source: u32,
        /// How many places in that queue polling it frees. In shared memory this is the length of
        /// its inline payload.
        credits: u32,
        qpn: Qpn,
        source_qpn: Qpn,
        byte_len: u32,
        /// Immediate data, or the key that was invalidated.
        imm: u32,
        status: u8,
        opcode: u8,
        flags: u8,
        sl: u8,
        slid: u16,
        pkey_index: u8,
        vendor_err: u8,
    }
}

impl Cqe {
    /// The completion of the receive that a message from QP `from` has used.
    #[inline(always)]
    pub fn of_message(wqe: &Wqe, from: Qpn) -> Cqe {
        let (opcode, flags) = match wqe.opcode {
            Opcode::WriteImm => (IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM),
            Opcode::SendImm => (IBV_WC_RECV, IBV_WC_WITH_IMM),
            Opcode::SendInv => (IBV_WC_RECV, IBV_WC_WITH_INV),
            _ => (IBV_WC_RECV, 0),
        };
        Cqe {
            opcode: opcode as u8,
            flags: flags as u8 | if wqe.has(IBV_SEND_SOLICITED) { SOLICITED } else { 0 },
            byte_len: wqe.len as u32,
            imm: if flags == 0 { 0 } else { wqe.imm },
            source_qpn: from,
            ..Cqe::default()
        }
    }

    pub fn of_failed_receive(status: ibv_wc_status) -> Cqe {
        Cqe { status: status as u8, opcode: IBV_WC_RECV as u8, ..Cqe::default() }
    }

    /// Adds what the receiver of a datagram learns of its path.
    pub fn of_datagram(self, address: &Address) -> Cqe {
        let byte_len = self.byte_len + GRH_LEN as u32;
        if address.is_global == 0 {
            return Cqe { byte_len, slid: LID, sl: address.sl, ..self };
        }
        // On RoCE, hardware reports the packet's type here, and UCX depends on it.
        let sl = if address.route().ipv4_ends().is_some() { 2 } else { 1 };
        Cqe { byte_len, flags: self.flags | IBV_WC_GRH as u8, sl, ..self }
    }

    pub fn solicited(self) -> Cqe {
        Cqe { flags: self.flags | SOLICITED, ..self }
    }

    pub fn wc_flags(&self) -> u32 {
        (self.flags & !(SOLICITED | HAS_NOTE)).into()
    }

    /// A port has one LID, so this is 0, as `pkey_index` is unless it is poisoned.
    #[inline]
    pub fn path_bits(&self) -> u8 {
        self.pkey_index
    }

    #[inline]
    pub fn has_note(&self) -> bool {
        self.flags & HAS_NOTE != 0
    }

    #[inline]
    pub fn with_note(self) -> Cqe {
        Cqe { flags: self.flags | HAS_NOTE, ..self }
    }

    /// For a message that has used no receive.
    pub fn holding(self, Note { imm_high, src_id, job, .. }: Note) -> Cqe {
        let (wr_id, [sl, pkey_index, slid @ ..]) =
            (zerocopy::transmute!([imm_high, src_id]), job.0.to_ne_bytes());
        let (slid, flags) = (u16::from_ne_bytes(slid), self.flags | HAS_NOTE | HOLDS_NOTE);
        Cqe { wr_id, sl, pkey_index, slid, flags, ..self }
    }

    /// Undoes `holding`, if that made it.
    pub fn split(self) -> Option<(Cqe, Note)> {
        let ([imm_high, src_id], [low, high]) =
            (zerocopy::transmute!(self.wr_id), self.slid.to_ne_bytes());
        let job = JobId(u32::from_ne_bytes([self.sl, self.pkey_index, low, high]));
        let flags = self.flags & !HOLDS_NOTE;
        let cqe = Cqe { wr_id: 0, sl: 0, pkey_index: 0, slid: 0, flags, ..self };
        (flags != self.flags).then_some((cqe, Note { imm_high, src_id, job, padding: 0 }))
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        u32::from(self.status) != IBV_WC_SUCCESS
    }

    /// Leaves only the fields that ibv_poll_cq(3) promises for a failure. The opcode then seems to
    /// be of the other queue, which is what programs most often ask of it.
    #[cold]
    pub fn poisoned(&self) -> Cqe {
        let rubbish: Cqe = zerocopy::transmute!([0x5au8; size_of::<Cqe>()]);
        let Cqe { wr_id, status, qpn, opcode, .. } = *self;
        let opcode = rubbish.opcode | !opcode & IBV_WC_RECV as u8;
        Cqe { wr_id, status, qpn, opcode, vendor_err: 0, ..rubbish }
    }

    /// Whether it wakes a CQ that is armed for solicited completions only: see
    /// ibv_req_notify_cq(3).
    #[inline]
    pub fn is_solicited(&self) -> bool {
        self.flags & SOLICITED != 0 || self.has_failed()
    }
}

/// The `ibv_wc_status`es that a send can end in, without their `IBV_WC_`.
pub const STATUSES: &[(&str, u8)] = &[
    ("LOC_LEN_ERR", 1),
    ("LOC_QP_OP_ERR", 2),
    ("LOC_PROT_ERR", 4),
    ("WR_FLUSH_ERR", 5),
    ("MW_BIND_ERR", 6),
    ("BAD_RESP_ERR", 7),
    ("LOC_ACCESS_ERR", 8),
    ("REM_INV_REQ_ERR", 9),
    ("REM_ACCESS_ERR", 10),
    ("REM_OP_ERR", 11),
    ("RETRY_EXC_ERR", 12),
    ("RNR_RETRY_EXC_ERR", 13),
    ("REM_INV_RD_REQ_ERR", 15),
    ("REM_ABORT_ERR", 16),
    ("FATAL_ERR", 19),
    ("RESP_TIMEOUT_ERR", 20),
    ("GENERAL_ERR", 21),
];

pub fn status_name(status: u32) -> String {
    let known = STATUSES.iter().find(|known| u32::from(known.1) == status);
    known.map_or_else(|| format!("status {status}"), |known| format!("IBV_WC_{}", known.0))
}
