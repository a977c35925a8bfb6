//! The kinds of device that a fabric can have, and the limits in which they differ.

use crate::efa;
use crate::limits::*;

#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub enum Model {
    #[default]
    Softhca,
    Efa,
}

pub struct Limits {
    pub vendor_id: u32,
    pub part_id: u32,
    pub max_qp: u32,
    pub max_ah: u32,
    pub max_send_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_sge_rd: u32,
    pub max_inline: u32,
    pub max_rd_atomic: u32,
    pub max_message: u32,
    pub gids: usize,
    pub pkeys: usize,
    pub lid: u16,
}

impl Model {
    pub fn is_efa(self) -> bool {
        self == Model::Efa
    }

    pub const fn limits(self) -> Limits {
        match self {
            Model::Softhca => Limits {
                vendor_id: VENDOR_ID,
                part_id: PART_ID,
                max_qp: MAX_QP,
                max_ah: MAX_AH,
                max_send_wr: MAX_WR,
                max_send_sge: MAX_SGE,
                max_recv_sge: MAX_SGE,
                max_sge_rd: MAX_SGE,
                max_inline: MAX_INLINE,
                max_rd_atomic: MAX_RD_ATOMIC,
                max_message: MAX_MESSAGE,
                gids: GID_TABLE_LEN,
                pkeys: PKEYS.len(),
                lid: LID,
            },
            Model::Efa => Limits {
                vendor_id: efa::VENDOR_ID,
                part_id: efa::PART_ID,
                max_qp: 256,
                max_ah: MAX_ALIASES,
                max_send_wr: 4096,
                max_send_sge: 2,
                max_recv_sge: 3,
                max_sge_rd: efa::MAX_RDMA_SGE,
                max_inline: 32,
                max_rd_atomic: 0,
                max_message: efa::MAX_MESSAGE,
                gids: 1,
                pkeys: 1,
                lid: 0,
            },
        }
    }
}
