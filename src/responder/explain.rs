//! Hands the reason for a refusal to those who will report it.

use super::{Refusal, Responder};
use crate::debug::reason::{self, Failure, because};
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
    /// The requester's. The QP's owner finds the reason in a note.
    Sender,
    /// The owner's, for packets. The reason is printed here, and never sent.
    Owner,
}

impl Responder {
    /// Call it before the refusal fails the QP. Returns a line to print, in which case the note is empty.
    pub(super) fn explain_failure(
        &self,
        refusal: Refusal,
        why: Option<&str>,
        side: Side,
    ) -> Option<String> {
        let qp = Some(self.qp()).filter(|qp| qp.slot.is_open())?;
        let why = why.unwrap_or("its packets break the protocol");
        if refusal.receive_status().is_some() {
            notes::leave(self.peer().segment(), qp.number, why);
            return None;
        }
        let (from, status) = (qp.record.partner, status_name(refusal.status()));
        let text = format!("refused a request of {from} with {status}: {why}");
        notes::leave(qp.peer.segment(), qp.number, if side == Side::Sender { &text } else { "" });
        (side == Side::Owner).then(|| format!("{}: {text}", qp.number))
    }

    /// For a refusal that fails nothing, as an unreliable message is dropped. Returns a line the first time.
    pub(super) fn explain_drop(&mut self, refusal: Refusal) -> Option<String> {
        let why = reason::take(refusal);
        (log::is_on(Level::Info) && !std::mem::replace(&mut self.told_of_drop, true)).then(|| {
            let why = why.as_deref().unwrap_or(match refusal {
                Refusal::NotReady => "no receive is posted",
                Refusal::Busy => "its CQ is not being polled",
                _ => "it is not there, not in RTR or RTS, or expects another sender",
            });
            format!("a message for {} was dropped: {why}", self.qp().number)
        })
    }
}
