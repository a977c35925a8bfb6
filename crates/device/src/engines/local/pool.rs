//! Copies for an unconnected QP. It keeps a responder for each process that it sends to, and a few
//! more, and turns those from QP to QP.

use super::SHARE;
use super::tally::Tally;
use crate::fabric::Fabric;
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_core::{Buffers, Responder};
use softhca_types::{
    Envelope, Nak, Part, QpPath, Qpn, Result, Stop, WorkRequest, because, require,
};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// How many responders there may be beyond one for each process.
const SPARES: usize = 16;

pub struct Pool {
    fabric: Arc<Fabric>,
    current: Option<Box<Responder>>,
    /// By process, with the one that was used last at the back.
    others: FxHashMap<u8, VecDeque<Box<Responder>>>,
    /// How many those are.
    resting: usize,
    tally: Tally,
}

/// How far a request has come.
#[derive(Default)]
pub struct Transfer {
    done: u64,
    generation: u32,
    /// While it holds a receive, which no other request may fill.
    responder: Option<Box<Responder>>,
}

#[inline(always)]
fn deliver<const FAST: bool>(
    responder: &mut Responder,
    (done, generation): (&mut u64, &mut u32),
    buffers: &mut Buffers,
    (request, envelope): (WorkRequest, &Envelope),
) -> Result<(), Stop> {
    let mut visit = responder.enter::<FAST>()?;
    if !FAST && std::mem::replace(generation, visit.generation()) != visit.generation() {
        *done = 0;
    }
    let left = request.wqe.len - *done;
    let part = Part { offset: *done, len: left.min(SHARE), is_last: left <= SHARE };
    visit.deliver::<FAST>(
        envelope,
        request.wqe,
        part,
        // SAFETY: the responder is this QP's.
        #[inline(always)]
        |guard| unsafe { buffers.locate::<FAST>(guard, request, part) },
    )?;
    *done = part.end();
    require(part.is_last, Stop::Yield)
}

impl Pool {
    pub fn new(fabric: Arc<Fabric>, device: u32) -> Pool {
        let (current, others, resting) = Default::default();
        Pool { fabric, current, others, resting, tally: Tally::new(device) }
    }

    pub fn forget_the_dead(&mut self) {
        let is_alive = |responder: &Responder| responder.peer().segment().is_alive();
        self.others.values_mut().for_each(|all| all.retain(|responder| is_alive(responder)));
        self.others.retain(|_, all| !all.is_empty());
        self.resting = self.others.values().map(VecDeque::len).sum();
        self.current.take_if(|responder| !is_alive(responder));
    }

    fn rest_current(&mut self) {
        if let Some(responder) = self.current.take() {
            self.others.entry(responder.number().process()).or_default().push_back(responder);
            self.resting += 1;
        }
    }

    /// A responder for `to` that is resting, or can be turned to it.
    fn wake(&mut self, to: Qpn) -> Option<Box<Responder>> {
        let most = self.others.len() + SPARES;
        let all = self.others.get_mut(&to.process())?;
        // More are made while none can be turned, and go again here.
        if self.resting > most && all.len() > 1 && all[0].number() != to && all[0].turn_to(to) {
            all.pop_front();
            self.resting -= 1;
        }
        let at = all.iter().rposition(|responder| responder.number() == to).or_else(|| {
            (self.resting >= most).then(|| all.iter_mut().position(|one| one.turn_to(to)))?
        })?;
        self.resting -= 1;
        all.remove(at).filter(|responder| responder.peer().segment().is_alive())
    }

    fn select(&mut self, path: &QpPath, to: Qpn, transfer: &mut Transfer) -> Result<(), Stop> {
        let is_right = |one: &Responder| one.number() == to && one.peer().segment().is_alive();
        let held = transfer.responder.take().filter(|held| is_right(held));
        if held.is_none() && self.current.as_deref().is_some_and(is_right) {
            return Ok(());
        }
        self.rest_current();
        let responder = match held.or_else(|| self.wake(to)) {
            Some(responder) => responder,
            None => match self.fabric.peer(to.process()) {
                Ok(peer) => Responder::new(path.origin(), (peer, to), None),
                Err(Errno::SRCH) => {
                    return Err(because!(Nak::Silent, "no process has that QP").into());
                }
                Err(errno) => {
                    let why = "the peer's process cannot be mapped";
                    return Err(because!(IBV_WC_GENERAL_ERR, "{why}: {errno}").into());
                }
            },
        };
        self.tally.aim(&self.fabric, path.qpn, &responder);
        self.current = Some(responder);
        Ok(())
    }

    /// The fast path, for a request to the QP that the last one went to.
    #[inline(always)]
    pub fn send_fast(
        &mut self,
        buffers: &mut Buffers,
        (request, envelope): (WorkRequest, &Envelope),
    ) -> Option<()> {
        let responder = self.current.as_mut().filter(|_| request.wqe.len <= SHARE)?;
        responder.prefetch(request.wqe);
        deliver::<true>(responder, (&mut 0, &mut 0), buffers, (request, envelope)).ok()?;
        self.tally.add(request.wqe);
        Some(())
    }

    /// Moves the next part of a request. It gives `Yield` if there is more, and `AwaitAck` while a
    /// port is down.
    pub fn step(
        &mut self,
        (path, to): (&QpPath, Qpn),
        buffers: &mut Buffers,
        (request, envelope): (WorkRequest, &Envelope),
        transfer: &mut Transfer,
    ) -> Result<(), Stop> {
        self.select(path, to, transfer)?;
        let responder = self.current.as_mut().ok_or(Stop::Wait)?;
        responder.set_origin(path.origin());
        let progress = (&mut transfer.done, &mut transfer.generation);
        let mut outcome = match responder.peer().needs_packets.load(Relaxed) {
            true => Err(Stop::NeedsPackets),
            false if self.tally.is_unplugged(&self.fabric) => Err(Stop::AwaitAck),
            false => deliver::<false>(responder, progress, buffers, (request, envelope)),
        };
        // Hardware reads what it sends before it hears from the other side.
        if matches!(outcome, Err(Stop::Nak(_) | Stop::AwaitAck))
            && !request.wqe.opcode.is_rd_atomic()
            && let Err(stop @ Stop::Failed(_)) = buffers.check(request, request.wqe.len.min(SHARE))
        {
            outcome = Err(stop);
        }
        match outcome {
            Ok(()) => self.tally.add(request.wqe),
            Err(Stop::Yield | Stop::Wait | Stop::AwaitAck | Stop::Nak(Nak::Busy)) => {
                transfer.responder = self.current.take_if(|responder| responder.holds_receive());
                return outcome;
            }
            Err(stop) => {
                responder.give_back_receive();
                responder.peer().needs_packets.fetch_or(stop == Stop::NeedsPackets, Relaxed);
            }
        }
        transfer.done = 0;
        outcome
    }
}
