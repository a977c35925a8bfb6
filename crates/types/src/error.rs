//! How things fail. A call gives an `Errno`, a responder a `Nak`, and an engine a `Stop`.

pub use rustix::io::Errno;

use softhca_abi::*;

pub type Result<T, E = Errno> = std::result::Result<T, E>;

/// `Ok` if `condition` holds.
#[inline]
pub fn require<E>(condition: bool, error: E) -> Result<(), E> {
    if condition { Ok(()) } else { Err(error) }
}

/// Why a responder did not carry out a request. Unconnected QPs send these numbers in packets.
#[derive(Clone, Copy, PartialEq, Eq, Debug, strum::FromRepr)]
#[repr(u8)]
pub enum Nak {
    /// There is no such QP, or it does not listen to this sender. Hardware would not answer.
    Silent,
    /// Try again shortly. Hardware has no such state, so it uses up no retry.
    Busy,
    /// No receive is posted.
    Rnr,
    InvalidRequest,
    AccessViolation,
    /// The receive is shorter than the message.
    ReceiveTooShort,
    /// The receive's buffers fail their checks.
    ReceiveFault,
    /// An access violation that has used up a receive.
    ImmediateDenied,
    /// A SEND names a key that it may not invalidate.
    BadInvalidate,
    /// On EFA, the target of a READ or a WRITE has no address handle for its sender.
    UnknownPeer,
}

impl Nak {
    /// What a reliable requester reports when it gives up.
    pub fn status(self) -> ibv_wc_status {
        use Nak::*;
        match self {
            Silent | Busy => IBV_WC_RETRY_EXC_ERR,
            Rnr => IBV_WC_RNR_RETRY_EXC_ERR,
            InvalidRequest | ReceiveTooShort | BadInvalidate => IBV_WC_REM_INV_REQ_ERR,
            AccessViolation | ImmediateDenied => IBV_WC_REM_ACCESS_ERR,
            ReceiveFault | UnknownPeer => IBV_WC_REM_OP_ERR,
        }
    }

    /// The same for an unconnected requester, as `to_ibv_status` in rdma-core's efa provider.
    pub fn unconnected_status(self) -> ibv_wc_status {
        match self {
            Nak::Silent => IBV_WC_REM_INV_RD_REQ_ERR,
            Nak::ReceiveFault => IBV_WC_REM_ABORT_ERR,
            _ => self.status(),
        }
    }

    /// What the receive reports, if it is the one to.
    pub fn receive_status(self) -> Option<ibv_wc_status> {
        match self {
            Nak::ReceiveTooShort => Some(IBV_WC_LOC_LEN_ERR),
            Nak::ReceiveFault => Some(IBV_WC_LOC_PROT_ERR),
            Nak::ImmediateDenied => Some(IBV_WC_LOC_ACCESS_ERR),
            // As RESPST_ERR_INVALIDATE_RKEY in Linux's rxe_resp.c.
            Nak::BadInvalidate => Some(IBV_WC_REM_INV_REQ_ERR),
            _ => None,
        }
    }
}

/// Why work on a send queue has stopped.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Stop {
    /// There is nothing that may be done.
    Idle,
    /// One call has done its share.
    Yield,
    /// Only a packet or a time-out can move it on.
    AwaitAck,
    /// It is waiting for the other side, and should look again soon.
    Wait,
    /// The oldest WQE is a bind or a local invalidate, and is the QP's to carry out.
    LocalOperation,
    /// The destination can only be reached with packets.
    NeedsPackets,
    Nak(Nak),
    /// The oldest WQE has failed.
    Failed(ibv_wc_status),
}

impl From<Nak> for Stop {
    fn from(nak: Nak) -> Stop {
        Stop::Nak(nak)
    }
}

impl From<ibv_wc_status> for Stop {
    fn from(status: ibv_wc_status) -> Stop {
        Stop::Failed(status)
    }
}
