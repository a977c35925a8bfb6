//! The QP state table: which moves exist, and which attributes each needs and allows.

use crate::debug::reason::{because, bit_names, demand};
use crate::queue::wqe::QpType::{self, *};
use crate::sys::{Errno, Result};
use softhca_abi::*;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(u8)]
pub enum State {
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Error,
}

impl State {
    /// States are numbered as `ibv_qp_state`.
    #[inline]
    pub fn from_verbs(state: u32) -> Option<State> {
        use State::*;
        [Reset, Init, Rtr, Rts, Sqd, Sqe, Error].get(state as usize).copied()
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

fn attribute_names(mask: u32) -> String {
    #[rustfmt::skip]
    const NAMES: [&str; 21] = [
        "STATE", "CUR_STATE", "EN_SQD_ASYNC_NOTIFY", "ACCESS_FLAGS", "PKEY_INDEX", "PORT", "QKEY",
        "AV", "PATH_MTU", "TIMEOUT", "RETRY_CNT", "RNR_RETRY", "RQ_PSN", "MAX_QP_RD_ATOMIC",
        "ALT_PATH", "MIN_RNR_TIMER", "SQ_PSN", "MAX_DEST_RD_ATOMIC", "PATH_MIG_STATE", "CAP",
        "DEST_QPN",
    ];
    bit_names("IBV_QP_", &NAMES, mask)
}

const ACCESS: u32 = IBV_QP_ACCESS_FLAGS;
const PKEY: u32 = IBV_QP_PKEY_INDEX;
const PATH: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
const MIGRATION: u32 = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
/// What only the two ends of a reliable connection have.
const REQUESTER: u32 = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
const RESPONDER: u32 = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;

/// The required and the optional attributes of a move, for an RC, a UC and a UD QP.
fn table(from: State, to: State) -> Option<[(u32, u32); 3]> {
    use State::*;
    let (connected, datagram) = (PKEY | IBV_QP_PORT | ACCESS, PKEY | IBV_QP_PORT | IBV_QP_QKEY);
    let running = IBV_QP_CUR_STATE | ACCESS | MIGRATION;
    let [rc, uc, ud] = [running | IBV_QP_MIN_RNR_TIMER, running, IBV_QP_CUR_STATE | IBV_QP_QKEY];
    let drained = IBV_QP_AV | ACCESS | PKEY | MIGRATION;
    Some(match (from, to) {
        (_, Reset) | (Init | Rtr | Rts | Sqd | Sqe | Error, Error) => [(0, 0); 3],
        (Reset, Init) => [(connected, 0), (connected, 0), (datagram, 0)],
        (Init, Init) => [(0, connected), (0, connected), (0, datagram)],
        (Init, Rtr) => {
            let optional = IBV_QP_ALT_PATH | ACCESS | PKEY;
            [(PATH | RESPONDER, optional), (PATH, optional), (0, PKEY | IBV_QP_QKEY)]
        }
        (Rtr, Rts) => [
            (IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | REQUESTER, rc),
            (IBV_QP_SQ_PSN, uc),
            (IBV_QP_SQ_PSN, ud),
        ],
        (Rts | Sqd, Rts) => [(0, rc), (0, uc), (0, ud)],
        (Rts, Sqd) => [(0, IBV_QP_EN_SQD_ASYNC_NOTIFY); 3],
        (Sqd, Sqd) => [
            (0, drained | IBV_QP_PORT | IBV_QP_TIMEOUT | REQUESTER | RESPONDER),
            (0, drained),
            (0, PKEY | IBV_QP_QKEY),
        ],
        (Sqe, Rts) => [(0, 0), (0, IBV_QP_CUR_STATE | ACCESS), (0, ud)],
        _ => return None,
    })
}

/// The attributes of `mask` that apply, if the move is allowed. Each half of an XRC connection
/// follows RC and ignores what belongs to the other.
pub fn check(kind: QpType, from: State, to: State, mask: u32) -> Result<u32> {
    let (column, ignored) = match kind {
        Rc => (0, 0),
        XrcSend => (0, RESPONDER),
        XrcReceive => (0, REQUESTER),
        Uc => (1, 0),
        Ud => (2, 0),
    };
    let row = table(from, to)
        .ok_or_else(|| because!(Errno::INVAL, "a QP cannot move from {from} to {to}"))?;
    let ((required, optional), mask) = (row[column], mask & !ignored);
    let (missing, excess) =
        (required & !ignored & !mask, mask & !(required | optional | IBV_QP_STATE));
    for (bits, complaint) in [(missing, "also needs"), (excess, "does not take")] {
        demand!(
            bits == 0,
            Errno::INVAL,
            "for {kind}, the move from {from} to {to} {complaint} {}",
            attribute_names(bits)
        )?;
    }
    Ok(mask)
}
