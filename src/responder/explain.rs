//! Hands the reason for a refusal to those who will report it.

use super::{Refusal, Responder};
use crate::debug::reason::{self, Failure, because};
use crate::debug::tell;
use crate::shm::notes;
use softhca_control::debug::log::{self, Level};
use softhca_control::debug::status_name;

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Failure {
        Failure::Work(refusal.status())
    }
}

impl Refusal {
    #[cold]
    pub fn for_missing_pages(self) -> Refusal {
        because!(self, "the key is good, but its pages are unmapped or protected")
    }
}

/// Whose thread a responder is running in.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// The requester's, which learns the reason. The QP's owner finds it in a note.
    Sender,
    /// The owner's, for packets. The reason is printed here, and never sent.
    Owner,
}

impl Responder {
    /// Call it before the refusal fails the QP. An empty note means that it has been told.
    pub(super) fn explain_failure(&self, refusal: Refusal, fails_receive: bool, side: Side) {
        let (qp, why) = (self.qp(), reason::take(refusal));
        if let (Some(why), Side::Sender) = (&why, side) {
            reason::give(refusal.into(), format_args!("{why}"));
        }
        if !qp.slot.is_open() {
            return;
        }
        let why = why.unwrap_or_else(|| "its packets break the protocol".into());
        if fails_receive {
            return notes::leave(self.peer().segment(), qp.number, &why);
        }
        let (from, status) = (qp.record.partner, status_name(refusal.status()));
        let mut text = format!("refused a request of {from} with {status}: {why}");
        if side == Side::Owner {
            tell(Level::Error, format_args!("{}: {}", qp.number, std::mem::take(&mut text)));
        }
        notes::leave(qp.peer.segment(), qp.number, &text);
    }

    /// For a refusal that fails nothing: an unreliable message is dropped. It is told once.
    pub fn explain_drop(&mut self, refusal: Refusal) {
        let why = reason::take(refusal);
        if log::is_on(Level::Info) && !std::mem::replace(&mut self.told_of_drop, true) {
            let why = why.unwrap_or_else(|| match refusal {
                Refusal::NotReady => "no receive is posted".into(),
                Refusal::Busy => "its CQ is not being polled".into(),
                _ => "it is not there, not in RTR or RTS, or expects another sender".into(),
            });
            tell(
                Level::Info,
                format_args!("a message for {} was dropped: {why}", self.qp().number),
            );
        }
    }
}
