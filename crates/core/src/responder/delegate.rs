//! Atomics on words that the sender has not mapped.
//!
//! They must be atomic against the owner's own instructions and against senders that do have the
//! word mapped, so the owner's progress thread does them with a CPU atomic.

use super::execute::apply_atomic;
use super::view::QpView;
use super::{Admitted, Responder, View};
use crate::peer::Peer;
use softhca_os::maps;
use softhca_shm::Mailbox;
use softhca_shm::{QpRecord, Shared, notice};
use softhca_types::{Key, Nak, Opcode, Origin, QpType, Qpn, Result, Wqe, plain, require};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

// The states of a mailbox. Each move hands its words to the other side, so it releases and
// acquires.
const FREE: u32 = 0;
const FILLING: u32 = 1;
const POSTED: u32 = 2;
const RUNNING: u32 = 3;
/// The sender has lost interest while it was running.
const ABANDONED: u32 = 4;
const DONE: u32 = 5;
const FAULTED: u32 = 6;
/// The owner could not enter the QP. The sender starts again and so finds out why.
const RETURNED: u32 = 7;

const WORDS: usize = 6;
const ANSWER: usize = WORDS;

plain! {
    struct Request { iova: u64, operands: [u64; 2], dest: Qpn, qpn: Qpn, generation: u32, rkey: Key, opcode: u64 }
}

fn shift(mailbox: &Mailbox, from: u32, to: u32) -> bool {
    mailbox.state.compare_exchange(from, to, AcqRel, Acquire).is_ok()
}

/// A request in a mailbox. Dropping it withdraws the request or frees the mailbox.
pub(super) struct DelegatedAtomic(Shared<Mailbox>);

impl DelegatedAtomic {
    pub fn send(
        view: &View,
        &Wqe { remote_addr: iova, operands, rkey, opcode, .. }: &Wqe,
    ) -> Result<DelegatedAtomic, Nak> {
        let QpView { peer, number: dest, record: QpRecord { generation, .. }, .. } = &view.dest;
        let free =
            peer.sender_state.mailboxes.iter().position(|mailbox| shift(mailbox, FREE, FILLING));
        let mailbox =
            free.map(|at| peer.sender_state.project(|all| &all.mailboxes[at])).ok_or(Nak::Busy)?;
        let (dest, generation, qpn) = (*dest, *generation, view.qp::<false>().number);
        let request =
            Request { iova, operands, dest, qpn, generation, rkey, opcode: opcode as u64 };
        let words: [u64; WORDS] = zerocopy::transmute!(request);
        mailbox.words.iter().zip(words).for_each(|(shared, word)| shared.store(word, Relaxed));
        mailbox.state.store(POSTED, Release);
        peer.segment().notify(notice::MAIL);
        Ok(DelegatedAtomic(mailbox))
    }

    /// The word's old value, once the owner has answered.
    pub fn answer(&self) -> Option<Result<u64, Nak>> {
        match self.0.state.load(Acquire) {
            POSTED | RUNNING => None,
            DONE => Some(Ok(self.0.words[ANSWER].load(Relaxed))),
            RETURNED => Some(Err(Nak::Busy)),
            _ => Some(Err(Nak::AccessViolation)),
        }
    }
}

impl Drop for DelegatedAtomic {
    fn drop(&mut self) {
        let next = |state| Some(if state == RUNNING { ABANDONED } else { FREE });
        let _ = self.0.state.fetch_update(AcqRel, Acquire, next);
    }
}

fn carry_out(own: &Arc<Peer>, request: Request) -> Result<u64, Nak> {
    let Request { iova: remote_addr, operands, dest, qpn, generation, rkey, opcode } = request;
    let opcode = Opcode::from_repr(opcode as u8).filter(|opcode| opcode.is_atomic());
    let wqe = Wqe { remote_addr, rkey, ..Wqe::new(opcode.ok_or(Nak::InvalidRequest)?, 0, 0) };
    // The sender has been admitted, so it does not matter who it is.
    let origin = Origin { qpn, responder: QpType::Rc, pkey: 0 };
    let mut responder = Responder::new(origin, (own.clone(), dest), None);
    let Admitted { guard, target, .. } = responder.guard::<false>()?;
    target.refresh_dest()?;
    let QpView { context, record, .. } = &target.view.dest;
    require(context.is_open() && record.generation == generation, Nak::Silent)?;
    let word = target.view.locate_word(&guard, &mut target.regions, qpn, &wqe)?.word();
    // The program may have unmapped the region unseen, which must not crash our thread.
    let word = word.filter(|word| {
        maps::fault_in(word.as_ptr().addr()..word.as_ptr().addr() + 8, true).is_ok()
    });
    Ok(apply_atomic(wqe.opcode, word.ok_or(Nak::AccessViolation)?, operands))
}

/// Answers every request that waits in our own process.
pub fn answer_delegated(own: &Arc<Peer>) {
    let header = own.segment().header();
    for mailbox in header
        .senders
        .iter()
        .flat_map(|sender| &header.sender_states[usize::from(sender)].mailboxes)
    {
        if mailbox.state.load(Relaxed) != POSTED || !shift(mailbox, POSTED, RUNNING) {
            continue;
        }
        let words: [u64; WORDS] = std::array::from_fn(|at| mailbox.words[at].load(Relaxed));
        let outcome = carry_out(own, zerocopy::transmute!(words));
        mailbox.words[ANSWER].store(outcome.unwrap_or(0), Relaxed);
        let state = match outcome {
            Ok(_) => DONE,
            Err(Nak::Busy | Nak::Silent) => RETURNED,
            Err(_) => FAULTED,
        };
        if !shift(mailbox, RUNNING, state) {
            shift(mailbox, ABANDONED, FREE);
        }
    }
}
