//! The receiving side of a QP: every check that a request must pass, and its receives.
//!
//! This code runs in whichever process has the request in hand. It sees the QP only through what
//! the owner has published, so the owner need not run at all.

mod access;
pub mod datagram;
mod explain;
pub mod peer;
mod published;
mod receive;

pub use access::apply_atomic;
pub use explain::Side;
pub use published::pkey_clash;

use crate::debug::reason::{self, because};
use crate::debug::tell;
use crate::memory::space::Regions;
use crate::queue::lane::Writer;
use crate::queue::receive::{Receive, Ring, Ticket};
use crate::queue::wqe::QpType;
use crate::shm::Qpn;
use crate::shm::marks::{Lease, Mark};
use crate::shm::sealed::Seal;
use crate::shm::slot::{Door, XRC_SRQ};
use crate::sys::{life, require};
use peer::Peer;
use published::Published;
use softhca_abi::*;
use softhca_control::debug::log::Level;
use std::sync::Arc;

pub type Result<T> = std::result::Result<T, Refusal>;

/// Why a request was not carried out.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Refusal {
    /// There is no such QP, or it does not listen to this sender. Hardware would not answer.
    Silent,
    /// Try again shortly. Hardware has no such state, so it uses up no retry.
    Busy,
    /// No receive is posted.
    NotReady,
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
}

impl Refusal {
    /// What a reliable requester reports when it gives up.
    pub fn status(self) -> ibv_wc_status {
        match self {
            Refusal::Silent | Refusal::Busy => IBV_WC_RETRY_EXC_ERR,
            Refusal::NotReady => IBV_WC_RNR_RETRY_EXC_ERR,
            Refusal::InvalidRequest | Refusal::ReceiveTooShort | Refusal::BadInvalidate => {
                IBV_WC_REM_INV_REQ_ERR
            }
            Refusal::AccessViolation | Refusal::ImmediateDenied => IBV_WC_REM_ACCESS_ERR,
            Refusal::ReceiveFault => IBV_WC_REM_OP_ERR,
        }
    }

    /// What the receive reports, if it is the one to.
    fn receive_status(self) -> Option<ibv_wc_status> {
        match self {
            Refusal::ReceiveTooShort => Some(IBV_WC_LOC_LEN_ERR),
            Refusal::ReceiveFault => Some(IBV_WC_LOC_PROT_ERR),
            Refusal::ImmediateDenied => Some(IBV_WC_LOC_ACCESS_ERR),
            // As in `do_complete` of Linux's rxe_resp.c.
            Refusal::BadInvalidate => Some(IBV_WC_REM_INV_REQ_ERR),
            _ => None,
        }
    }
}

/// Who a request is from, and what it expects to find.
#[derive(Clone, Copy)]
pub struct Origin {
    pub qpn: Qpn,
    /// The type of the QP that it is meant for.
    pub kind: QpType,
    pub pkey: u16,
}

/// One destination. Everything but `enter` is for use between `enter` and `leave`.
pub struct Responder {
    /// First, so that it is dropped before the segment that it is in.
    mark: Option<Mark>,
    /// A second, in the node of an XRC QP, for whoever closes that.
    xrc_mark: Option<Mark>,
    lease: Option<Lease>,
    /// The record under which we were last admitted.
    admitted: Seal,
    /// How often a mark has been set without a lease.
    visits: u32,
    /// What has the receives and the memory: the QP, or an XRC SRQ.
    inbox: Published,
    /// For XRC, the QP. It may belong to another node, even one that has exited.
    xrc_qp: Option<Published>,
    regions: Regions,
    /// Mapped when the first message needs them.
    queues: Option<(Ring, Arc<Writer>)>,
    receive: Receive,
    holds_receive: bool,
    /// Whether an unreliable sender has given up waiting for room in its lane.
    pub is_clogged: bool,
    /// Whether we were the first to reach the XRC QP, which its holders are yet to be told.
    pub has_opened_xrc: bool,
    told_of_drop: bool,
}

impl Responder {
    pub fn new(peer: Arc<Peer>, number: Qpn) -> Responder {
        Responder {
            mark: None,
            xrc_mark: None,
            lease: None,
            admitted: Seal::NEVER,
            visits: 0,
            inbox: Published::new(peer, number),
            xrc_qp: None,
            regions: Regions::default(),
            queues: None,
            receive: Receive { ticket: Ticket(0), list: Default::default() },
            holds_receive: false,
            is_clogged: false,
            has_opened_xrc: false,
            told_of_drop: false,
        }
    }

    /// Makes this the responder of an XRC SRQ that is reached through QP `qpn`.
    pub fn through(mut self, peer: Arc<Peer>, qpn: Qpn) -> Responder {
        self.xrc_qp = Some(Published::new(peer, qpn));
        self
    }

    #[inline]
    pub fn peer(&self) -> &Arc<Peer> {
        &self.inbox.peer
    }

    /// The number of the QP, or of the XRC SRQ.
    #[inline]
    pub fn number(&self) -> Qpn {
        self.inbox.number
    }

    /// Changes when the QP is reset or replaced, which ends any message that was under way.
    #[inline]
    pub fn life(&self) -> u32 {
        self.inbox.record.life
    }

    #[inline]
    fn qp(&self) -> &Published {
        self.xrc_qp.as_ref().unwrap_or(&self.inbox)
    }

    pub fn is_xrc(&self) -> bool {
        self.xrc_qp.is_some()
    }

    pub fn min_rnr_timer(&self) -> u8 {
        self.qp().record.min_rnr_timer
    }

    /// Whether a message of `len` bytes would be a single packet.
    pub fn is_one_packet(&self, len: u64) -> bool {
        len <= 128 << (self.qp().record.path_mtu % 8)
    }

    /// Sets our mark, and brings our copy of the inbox up to date.
    #[inline(always)]
    fn set_mark(&mut self, hint: Qpn) -> Result<()> {
        let mark = match &mut self.lease {
            // SAFETY: callers hold no mark, and the field is dropped before the lease.
            Some(lease) => unsafe { lease.set() },
            None => self.shared_mark(hint)?,
        };
        let gate = &self.inbox.peer.segment().header().gate;
        require(life::is_alive(&gate.life), Refusal::Silent)?;
        if !gate.is_open() {
            return Err(if gate.opens_soon() { Refusal::Busy } else { Refusal::Silent });
        }
        if !self.inbox.is_current() {
            self.refresh()?;
        }
        // Not an assignment, which would look for an old mark to clear.
        std::mem::forget(self.mark.replace(mark));
        Ok(())
    }

    #[inline(never)]
    fn shared_mark(&mut self, hint: Qpn) -> Result<Mark> {
        const VISITS_FOR_A_LEASE: u32 = 1024;
        let peer = &self.inbox.peer;
        self.visits = (self.visits + 1) % VISITS_FOR_A_LEASE;
        if self.visits == 0 && peer.may_lease {
            self.lease = Lease::take(peer.segment(), peer.sender);
        }
        // SAFETY: we keep the peer for as long as the mark.
        unsafe { Mark::set(peer.row(), hint.index().into()) }.ok_or(Refusal::Busy)
    }

    #[cold]
    fn refresh(&mut self) -> Result<()> {
        let life = self.life();
        self.admitted = Seal::NEVER;
        self.inbox.refresh()?;
        if self.life() != life {
            (self.queues, self.holds_receive) = (None, false);
        }
        Ok(())
    }

    /// Gains the right to touch the destination's memory, for any number of requests.
    #[inline(never)]
    pub fn enter(&mut self, origin: &Origin) -> Result<()> {
        if self.mark.is_some() {
            return Ok(());
        }
        if self.xrc_qp.is_some() {
            return self.enter_xrc(origin);
        }
        self.set_mark(origin.qpn)?;
        self.inbox
            .admit(origin)
            .inspect_err(|_| self.leave())
            .map(|()| self.admitted = self.inbox.seal)
    }

    /// Enters for one request of a connected QP, until the mark is dropped. A sender that has a
    /// lease and finds nothing changed is not checked again.
    ///
    /// # Safety
    /// The mark must be dropped before `self` is entered or dropped.
    #[inline(always)]
    pub unsafe fn visit(&mut self, origin: &Origin) -> Option<Mark> {
        if let Some(lease) = &mut self.lease {
            // SAFETY: the caller's promise, and engines leave before they return or visit.
            let (mark, gate) = (unsafe { lease.set() }, lease.gate());
            let open = life::is_alive(&gate.life) && gate.is_open() && self.inbox.slot.is_open();
            if open && self.inbox.slot.record.seal() == self.admitted {
                return Some(mark);
            }
        }
        self.enter(origin).ok()?;
        self.mark.take()
    }

    #[inline(never)]
    fn enter_xrc(&mut self, origin: &Origin) -> Result<()> {
        let qp = self.xrc_qp.as_mut().ok_or(Refusal::Silent)?;
        // SAFETY: we keep the peer for as long as the mark.
        let mark = unsafe { Mark::set(qp.peer.row(), usize::from(origin.qpn.index()) + 1) };
        require(mark.is_some(), Refusal::Busy)?;
        if !qp.is_current() {
            qp.refresh()?;
        }
        let was_open = qp.slot.is_open();
        qp.admit(origin)?;
        self.has_opened_xrc |= !was_open;
        let (domain, entered) = (qp.record.xrcd, self.set_mark(origin.qpn));
        self.xrc_mark = mark;
        let node = self.peer().segment();
        let outcome = match entered {
            Err(Refusal::Busy) => Err(Refusal::Busy),
            // If the QP has died with the SRQ, the service may be yet to withdraw it.
            Err(_) if !node.is_alive() || !node.header().gate.opens_soon() => Err(Refusal::Silent),
            Ok(()) if self.inbox.record.kind == XRC_SRQ && self.inbox.record.xrcd == domain => {
                Ok(())
            }
            _ => Err(because!(
                Refusal::InvalidRequest,
                "the XRC domain has no SRQ {:#x}",
                self.number().0
            )),
        };
        outcome.inspect_err(|_| self.leave())
    }

    /// Enters for a request that was admitted earlier, in the inbox's life `life`.
    pub fn resume(&mut self, life: u32) -> Result<()> {
        self.leave();
        self.set_mark(self.number())?;
        let open = self.inbox.slot.is_open() && self.life() == life;
        require(open, Refusal::Silent).inspect_err(|_| self.leave())
    }

    #[inline]
    pub fn leave(&mut self) {
        (self.mark, self.xrc_mark) = (None, None);
    }

    /// Does to the QP what a refusal calls for, and says whether that failed it. Its owner then
    /// flushes it and raises the event.
    #[cold]
    pub fn refuse(&mut self, refusal: Refusal, kind: QpType, side: Side) -> bool {
        let status = refusal.receive_status();
        let mut door = match refusal {
            Refusal::ReceiveTooShort | Refusal::ReceiveFault => Door::ReceiveFailed,
            _ if status.is_some() && kind.is_reliable() => Door::ReceiveFailed,
            Refusal::InvalidRequest if kind.is_reliable() => Door::InvalidRequest,
            Refusal::AccessViolation if kind.is_reliable() => Door::AccessViolation,
            _ if kind.is_reliable() => return false,
            _ => {
                self.leave();
                self.explain_drop(refusal).into_iter().for_each(|line| tell(Level::Info, line));
                return false;
            }
        };
        let why = reason::take(refusal);
        let line = self.explain_failure(refusal, why.as_deref(), side);
        if status.is_some() && !self.has_room() {
            door = Door::Broken;
        }
        // The door comes first: whoever polls the error must find the QP failed.
        let failed = self.qp().slot.move_door(Door::Open, door);
        if let Some(status) = status {
            self.fail_receive(status);
        }
        self.qp().peer.segment().call_attention(self.qp().record.object);
        // Printing can block, which no holder of a mark may.
        self.leave();
        line.into_iter().for_each(|line| tell(Level::Error, line));
        if let Some(why) = why.filter(|_| side == Side::Sender && kind.is_reliable()) {
            because!(refusal, "{why}");
        }
        failed
    }
}
