//! The QP state table: which moves exist, and which attributes each needs and allows. It follows
//! ibv_modify_qp(3), and `qp_state_table` in Linux's drivers/infiniband/core/verbs.c. Linux refuses
//! the attributes of the other half of an XRC connection, and we ignore them.

use crate::error::Result;
use crate::qp_type::{QpType, REQUESTER, RESPONDER};
use crate::{because, demand};
use rustix::io::Errno;
use softhca_abi::*;

/// Numbered as `ibv_qp_state`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Debug, strum::FromRepr, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
#[repr(u8)]
pub enum QpState {
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    #[strum(serialize = "ERR")]
    Error,
}

impl QpState {
    /// Sends are taken from RTS on, and receives from INIT. After an error they are flushed.
    #[inline]
    pub fn require(self, needed: QpState, qpn: crate::Qpn) -> crate::Result<()> {
        let errno = crate::Errno::INVAL;
        crate::demand!(self >= needed, errno, "{qpn} is in {self}, and must reach {needed} first")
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
    let name =
        |bit| NAMES.get(bit).map_or(format!("{:#x}", 1u32 << bit), |name| format!("IBV_QP_{name}"));
    (0..32).filter(|bit| mask & 1 << bit != 0).map(name).collect::<Vec<_>>().join(" | ")
}

const ACCESS: u32 = IBV_QP_ACCESS_FLAGS;
const PKEY: u32 = IBV_QP_PKEY_INDEX;
const PATH: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
const MIGRATION: u32 = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;

/// The required and the optional attributes of a move, for an RC, a UC and a UD QP.
fn table(from: QpState, to: QpState) -> Option<[(u32, u32); 3]> {
    use QpState::*;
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

/// The required and the optional attributes of a move, if it exists.
pub fn move_attributes(kind: QpType, from: QpState, to: QpState) -> Option<(u32, u32)> {
    use QpState::*;
    if kind.has_jobs() && !matches!(to, Reset | Error) {
        let settings = PKEY | IBV_QP_PORT | ACCESS | IBV_QP_PATH_MTU;
        return matches!((from, to), (Reset | Rts, Rts)).then_some((0, settings));
    }
    let [reliable, connected, datagram] = table(from, to)?;
    let (required, optional) = match (kind.has_many_peers(), kind.is_reliable()) {
        // As `srd_qp_state_table` in Linux's efa_verbs.c.
        (true, true) if (from, to) == (Rtr, Rts) => (datagram.0, datagram.1 | IBV_QP_RNR_RETRY),
        (true, _) => datagram,
        (false, true) => reliable,
        (false, false) => connected,
    };
    Some((required & !kind.traits().ignores, optional))
}

/// The attributes of `mask` that apply, if the move is allowed.
pub fn check_move(kind: QpType, from: QpState, to: QpState, mask: u32) -> Result<u32> {
    let (required, optional) = move_attributes(kind, from, to)
        .ok_or_else(|| because!(Errno::INVAL, "a QP cannot move from {from} to {to}"))?;
    let mask = mask & !kind.traits().ignores;
    let (missing, excess) = (required & !mask, mask & !(required | optional | IBV_QP_STATE));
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
