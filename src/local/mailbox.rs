//! Atomics on words that the sender has not mapped.
//!
//! They must be atomic against the owner's own instructions and against senders that do have the
//! word mapped, so the owner's progress thread does them with a CPU atomic.

use crate::memory::copy::Pieces;
use crate::memory::pages::fault_in;
use crate::queue::wqe::{Opcode, Wqe};
use crate::responder::peer::Peer;
use crate::responder::{Refusal, Responder, Result, apply_atomic};
use crate::shm::Qpn;
use softhca_control::plain;
use softhca_control::segment::{Mailbox, notice};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

// The states of a mailbox. Each move hands its words to the other side, so it releases and acquires.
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
    struct Letter {
        iova: u64,
        operands: [u64; 2],
        inbox: Qpn,
        qpn: Qpn,
        life: u32,
        rkey: u32,
        opcode: u64,
    }
}

fn shift(mailbox: &Mailbox, from: u32, to: u32) -> bool {
    mailbox.state.compare_exchange(from, to, AcqRel, Acquire).is_ok()
}

/// A request in a mailbox. Dropping it withdraws the request or frees the mailbox.
pub struct Errand {
    peer: Arc<Peer>,
    index: usize,
}

impl Errand {
    pub fn send(responder: &Responder, qpn: Qpn, wqe: &Wqe, operands: [u64; 2]) -> Result<Errand> {
        let peer = responder.peer().clone();
        let index = peer
            .row()
            .mailboxes
            .iter()
            .position(|mailbox| shift(mailbox, FREE, FILLING))
            .ok_or(Refusal::Busy)?;
        let (inbox, life, opcode) = (responder.number(), responder.life(), wqe.opcode as u64);
        let letter =
            Letter { iova: wqe.remote_addr, operands, inbox, qpn, life, rkey: wqe.rkey, opcode };
        let (mailbox, words): (_, [u64; WORDS]) =
            (&peer.row().mailboxes[index], zerocopy::transmute!(letter));
        mailbox.words.iter().zip(words).for_each(|(shared, word)| shared.store(word, Relaxed));
        mailbox.state.store(POSTED, Release);
        peer.segment().notify(notice::MAIL);
        Ok(Errand { peer, index })
    }

    fn mailbox(&self) -> &Mailbox {
        &self.peer.row().mailboxes[self.index]
    }

    /// The word's old value, once the owner has answered.
    pub fn answer(&self) -> Option<Result<u64>> {
        match self.mailbox().state.load(Acquire) {
            POSTED | RUNNING => None,
            DONE => Some(Ok(self.mailbox().words[ANSWER].load(Relaxed))),
            RETURNED => Some(Err(Refusal::Busy)),
            _ => Some(Err(Refusal::AccessViolation)),
        }
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        let next = |state| Some(if state == RUNNING { ABANDONED } else { FREE });
        let _ = self.mailbox().state.fetch_update(AcqRel, Acquire, next);
    }
}

fn carry_out(own: &Arc<Peer>, letter: Letter) -> Result<u64> {
    let known = [Opcode::CompareSwap, Opcode::FetchAdd, Opcode::AtomicWrite];
    let opcode = known
        .into_iter()
        .find(|&opcode| opcode as u64 == letter.opcode)
        .ok_or(Refusal::InvalidRequest)?;
    let (mut responder, mut pieces) =
        (Responder::new(own.clone(), letter.inbox), Pieces::default());
    responder.resume(letter.life)?;
    let addr =
        responder.locate_word(letter.qpn, opcode, letter.rkey, letter.iova, &mut pieces)? as usize;
    // The program may have unmapped the region, which must not crash our thread.
    fault_in(addr..addr + 8, true).or(Err(Refusal::AccessViolation))?;
    Ok(apply_atomic(opcode, pieces.word().ok_or(Refusal::AccessViolation)?, letter.operands))
}

/// Answers every request that waits in our own node.
pub fn answer_all(own: &Arc<Peer>) {
    let header = own.segment().header();
    for mailbox in
        header.senders.iter().flat_map(|sender| &header.rows[usize::from(sender)].mailboxes)
    {
        if mailbox.state.load(Relaxed) != POSTED || !shift(mailbox, POSTED, RUNNING) {
            continue;
        }
        let words: [u64; WORDS] = std::array::from_fn(|at| mailbox.words[at].load(Relaxed));
        let outcome = carry_out(own, zerocopy::transmute!(words));
        mailbox.words[ANSWER].store(outcome.unwrap_or(0), Relaxed);
        let state = match outcome {
            Ok(_) => DONE,
            Err(Refusal::Busy | Refusal::Silent) => RETURNED,
            Err(_) => FAULTED,
        };
        if !shift(mailbox, RUNNING, state) {
            shift(mailbox, ABANDONED, FREE);
        }
    }
}
