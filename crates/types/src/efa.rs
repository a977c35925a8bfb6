//! What a device shows when it stands for Amazon's EFA. The limits are those of the mock in UCX's
//! contrib/ibmock, and the error codes those of rdma-core's efa_io_defs.h.

use crate::ids::Qpn;
use softhca_abi::*;

pub const VENDOR_ID: u32 = 0x1d0f;
pub const PART_ID: u32 = 0xefa1;
/// The longest SEND.
pub const MAX_MESSAGE: u32 = 8928;
pub const MAX_RDMA: u32 = 1 << 30;
pub const MAX_RDMA_SGE: u32 = 1;
/// A receive's `slid`, when there is no address handle for its sender.
pub const NO_HANDLE: u16 = 0xffff;
/// The `vendor_err` of a time-out, if the peer has never answered.
pub const UNREACHABLE: u8 = 15;

/// EFA's QP numbers have 16 bits, and libfabric needs a process's to differ in the low eight.
pub fn name_of(qpn: Qpn) -> Qpn {
    Qpn(u32::from(qpn.process()) << 8 | qpn.0 & 0xff)
}

#[inline]
pub fn qpn_of(name: Qpn) -> Qpn {
    Qpn::new((name.0 >> 8) as u8, (name.0 as u8).into())
}

pub fn vendor_err(status: ibv_wc_status) -> u8 {
    match status {
        IBV_WC_WR_FLUSH_ERR => 1,
        IBV_WC_LOC_QP_OP_ERR => 4,
        IBV_WC_LOC_PROT_ERR => 5,
        IBV_WC_LOC_LEN_ERR => 6,
        IBV_WC_REM_ACCESS_ERR => 7,
        IBV_WC_REM_ABORT_ERR => 8,
        IBV_WC_REM_INV_RD_REQ_ERR => 9,
        IBV_WC_RNR_RETRY_EXC_ERR => 10,
        IBV_WC_REM_INV_REQ_ERR => 11,
        IBV_WC_BAD_RESP_ERR => 12,
        IBV_WC_RESP_TIMEOUT_ERR => 13,
        IBV_WC_REM_OP_ERR => 14,
        // An internal error of the QP.
        _ => 2,
    }
}
