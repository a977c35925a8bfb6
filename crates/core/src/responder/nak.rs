//! What a NAK does to the responder's QP, and who hears of its reason.

use super::{Admitted, Responder, Target};
use softhca_os::wait_until;
use softhca_shm::{ResponderState, error_detail};
use softhca_types::{Cqe, Nak, because, reason, status_name};
use std::time::Duration;

/// Whose thread a responder is running in.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// The requester's. The QP's owner finds the reason in its segment.
    Sender,
    /// The owner's, for packets. The reason is printed here, and never sent.
    Owner,
}

impl Responder {
    /// Fails the QP if the NAK calls for that. Its owner then flushes it and raises the event.
    #[cold]
    pub fn refuse(&mut self, nak: Nak, side: Side) {
        let is_reliable = self.target.view.origin.responder.is_reliable();
        let state = match nak {
            Nak::ReceiveTooShort | Nak::ReceiveFault => ResponderState::ReceiveFailed,
            _ if !is_reliable => return self.explain_drop(nak),
            Nak::ImmediateDenied | Nak::BadInvalidate => ResponderState::ReceiveFailed,
            Nak::InvalidRequest => ResponderState::InvalidRequest,
            Nak::AccessViolation | Nak::UnknownPeer => ResponderState::AccessViolation,
            Nak::Silent | Nak::Busy | Nak::Rnr => return,
        };
        let (why, mut line) = (reason::take(nak), None);
        let text = why.as_deref().unwrap_or("its packets break the protocol");
        wait_until(Duration::from_secs(1), || {
            self.guard::<false>().map(|mut visit| line = visit.fail(nak, state, text, side)).is_ok()
        });
        // Printing can block, which no holder of a guard may.
        line.into_iter().for_each(|line| self.peer().log.error(line));
        if let Some(why) = why.filter(|_| side == Side::Sender && is_reliable) {
            because!(nak, "{why}");
        }
    }

    /// For a NAK that fails nothing, as an unreliable message is dropped. Only the first is logged.
    fn explain_drop(&mut self, nak: Nak) {
        let why = reason::take(nak);
        let why = why.as_deref().unwrap_or(match nak {
            Nak::Rnr => "no receive is posted",
            Nak::Busy => "its CQ is not being polled",
            _ => "it is not there, not in RTR or RTS, or expects another sender",
        });
        if !std::mem::replace(&mut self.target.told_of_drop, true) {
            self.peer()
                .log
                .info(format_args!("a message for {} was dropped: {why}", self.number()));
        }
    }
}

impl Admitted<'_> {
    /// Returns a line to print, unless the owner is left to print it.
    fn fail(
        &mut self,
        nak: Nak,
        mut state: ResponderState,
        why: &str,
        side: Side,
    ) -> Option<String> {
        let Target { view, receives, has_changed_xrc, .. } = &mut *self.target;
        let (qp, dest) = (view.qp::<false>(), &view.dest);
        (qp.context.is_open() && qp.is_same_generation()).then_some(())?;
        let (from, status) = (qp.record.dest_qp, status_name(nak.status()));
        let text = format!("refused a request of {from} with {status}: {why}");
        let failed_receive = nak.receive_status().filter(|_| dest.is_same_generation());
        match failed_receive {
            Some(_) => error_detail::leave(dest.peer.segment(), qp.number, why),
            None => error_detail::leave(
                qp.peer.segment(),
                qp.number,
                if side == Side::Sender { &text } else { "" },
            ),
        }
        if failed_receive.is_some() && !receives.has_room() {
            // The receive is flushed later instead.
            state = ResponderState::Broken;
        }
        // The state comes first: whoever polls the error must find the QP failed.
        *has_changed_xrc |=
            qp.context.move_state(ResponderState::Open, state) && view.xrc_qp.is_some();
        if let Some(status) = failed_receive {
            let _ = receives.complete(
                &self.guard,
                dest,
                Cqe { qpn: qp.number, ..Cqe::of_failed_receive(status) },
            );
        }
        qp.peer.segment().interrupt(qp.record.object);
        (side == Side::Owner && failed_receive.is_none()).then(|| format!("{}: {text}", qp.number))
    }
}
