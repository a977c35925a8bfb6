//! The local engine: the posting thread itself moves the bytes into the other process.
//!
//! Requests run one at a time and to the end, which gives every order that a QP promises.

pub mod pool;
mod relaxed;
mod tally;

use crate::fabric::Fabric;
use rustc_hash::FxHashMap;
use softhca_core::{Buffers, Requester, Responder, Side};
use softhca_os::now;
use softhca_types::{Counter, Nak, Part, QpPath, Qpn, Result, Retries, Stop, WorkRequest, require};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// About how many bytes one call moves.
pub const SHARE: u64 = 1 << 20;
/// How many destinations a UD or XRC QP remembers.
const MAX_DESTINATIONS: usize = 4096;
/// How long an unreliable message waits for a busy receiver before it is dropped.
pub const BUSY_WAIT: Duration = Duration::from_secs(1);

pub struct Engine {
    fabric: Arc<Fabric>,
    current: Option<Box<Responder>>,
    others: FxHashMap<Qpn, Box<Responder>>,
    /// Whether `current` is the QP's one destination, and no request is half done or meddled with.
    is_fast: bool,
    /// The last destination that had no process.
    told_of_absence: Option<Qpn>,
    /// For `--fault relaxed`: the requests that have been carried out ahead of their turn.
    ahead: VecDeque<u32>,
    /// How far the oldest request has come, and why it is being refused.
    transfer: Transfer,
    refused: Option<(Nak, Retries)>,
    tally: tally::Tally,
}

#[derive(Default)]
struct Transfer {
    /// Bytes moved so far, and in which generation of the responder.
    done: u64,
    generation: u32,
    /// Bytes at the end that were moved first.
    early: u64,
}

impl Transfer {
    /// Moves the next part, and gives `Yield` if there is more.
    fn step(
        &mut self,
        responder: &mut Responder,
        buffers: &mut Buffers,
        request: WorkRequest,
    ) -> Result<(), Stop> {
        let mut visit = responder.enter::<false>()?;
        if self.generation != visit.generation() {
            *self = Transfer { generation: visit.generation(), ..Transfer::default() };
        }
        let left = request.wqe.len - self.early - self.done;
        let part = Part { offset: self.done, len: left.min(SHARE), is_last: left <= SHARE };
        visit.execute::<false>(request, part, |guard| {
            // SAFETY: the responder is this QP's.
            unsafe { buffers.locate::<false>(guard, request, part) }
        })?;
        (self.done, self.early) = if part.is_last { (0, 0) } else { (part.end(), self.early) };
        require(part.is_last, Stop::Yield)
    }
}

impl Engine {
    pub fn new(fabric: Arc<Fabric>, device: u32) -> Engine {
        let (current, others, is_fast, told_of_absence, ahead, transfer, refused) =
            Default::default();
        let tally = tally::Tally::new(device);
        Engine {
            fabric,
            current,
            others,
            is_fast,
            told_of_absence,
            ahead,
            transfer,
            refused,
            tally,
        }
    }

    fn is_half_done(&self) -> bool {
        self.transfer.done + self.transfer.early > 0
            || self.current.as_ref().is_some_and(|one| one.has_delegated())
    }

    /// Whether the oldest request has been tried.
    pub fn has_started(&self) -> bool {
        self.is_half_done() || self.refused.is_some()
    }

    pub fn forget_the_dead(&mut self) {
        self.others.retain(|_, responder| responder.peer().segment().is_alive());
        self.current.take_if(|responder| !responder.peer().segment().is_alive());
    }

    /// Makes `to` the current responder, or leaves none if its process is not there.
    #[inline]
    pub fn select(&mut self, path: &QpPath, to: Qpn) {
        if self.current.as_ref().is_some_and(|current| current.number() == to) {
            return;
        }
        // A new responder holds no receive with the start of the message in it.
        self.transfer.done = 0;
        if self.others.len() >= MAX_DESTINATIONS {
            self.others.clear();
        }
        self.others.extend(self.current.take().map(|old| (old.number(), old)));
        let known = self.others.remove(&to).filter(|known| known.peer().segment().is_alive());
        self.current = known.or_else(|| {
            let find = |qpn: Qpn| self.fabric.peer(qpn.process()).ok();
            let xrc_qp =
                if path.kind.is_xrc() { Some((find(path.dest_qp)?, path.dest_qp)) } else { None };
            // With no process for an XRC SRQ, it is still the QP that refuses the request.
            let peer = find(to).or_else(|| Some(xrc_qp.as_ref()?.0.clone()))?;
            Some(Responder::new(path.origin(), (peer, to), xrc_qp))
        });
        self.current.iter().for_each(|current| self.tally.aim(&self.fabric, path.qpn, current));
    }

    /// The fast path, for a connected QP's usual request. `send` does whatever this gives up on.
    #[inline(always)]
    pub fn send_fast(&mut self, buffers: &mut Buffers, request: WorkRequest) -> Option<()> {
        let responder =
            self.current.as_mut().filter(|_| self.is_fast && request.wqe.len <= SHARE)?;
        responder.prefetch(request.wqe);
        let (mut visit, part) = (responder.enter::<true>().ok()?, Part::whole(request.wqe.len));
        visit
            .execute::<true>(
                request,
                part,
                // SAFETY: the responder is this QP's.
                #[inline(always)]
                |guard| unsafe { buffers.locate::<true>(guard, request, part) },
            )
            .ok()?;
        self.tally.add(request.wqe);
        Some(())
    }

    #[inline(always)]
    pub fn send_oldest(&mut self, requester: &mut Requester) -> Result<(), Stop> {
        let request = requester.queue.current().ok_or(Stop::Idle)?;
        self.send_fast(&mut requester.buffers, request)
            .map_or_else(|| self.send_slowly(requester), Ok)
    }

    #[inline(never)]
    fn send_slowly(&mut self, requester: &mut Requester) -> Result<(), Stop> {
        require(!requester.path.is_remote(), Stop::NeedsPackets)?;
        let faults = &self.fabric.diag.faults;
        let (is_relaxed, fails_some) = (faults.relaxed, !faults.requests.is_empty());
        if is_relaxed && self.relax(requester) {
            return Ok(());
        }
        let Requester { queue, buffers, path } = requester;
        let request = queue.current().ok_or(Stop::Idle)?;
        request.wqe.check()?;
        let outcome = self.send(path, buffers, request, path.destination(request.wqe));
        self.is_fast = !(path.kind.is_xrc() || is_relaxed || fails_some || self.has_started())
            && self.current.as_ref().is_some_and(|one| !one.peer().needs_packets.load(Relaxed));
        outcome
    }

    /// Sends to one destination. An unreliable request also succeeds by being dropped.
    pub fn send(
        &mut self,
        path: &QpPath,
        buffers: &mut Buffers,
        request: WorkRequest,
        to: Qpn,
    ) -> Result<(), Stop> {
        self.select(path, to);
        let (is_half_done, is_unplugged) =
            (self.is_half_done(), self.tally.is_unplugged(&self.fabric));
        let Some(responder) = &mut self.current else {
            if !path.kind.is_reliable() && self.told_of_absence.replace(to) != Some(to) {
                self.fabric
                    .diag
                    .log
                    .info(format_args!("a message for {to} was dropped: no process has that QP"));
            }
            return self.retry(Nak::Silent, 0, path, buffers, request);
        };
        // What has begun goes on here if it can: an atomic must not happen twice.
        let outcome = match responder.peer().needs_packets.load(Relaxed) && !is_half_done {
            true => Err(Stop::NeedsPackets),
            false if is_unplugged => Err(Nak::Silent.into()),
            false => self.transfer.step(responder, buffers, request),
        };
        let nak = match outcome {
            Err(Stop::Nak(nak)) => Some(nak),
            Err(Stop::NeedsPackets) => {
                responder.give_back_receive();
                responder.peer().needs_packets.store(true, Relaxed);
                self.transfer = Transfer::default();
                (!responder.peer().segment().is_alive()).then_some(Nak::Silent)
            }
            _ => None,
        };
        nak.inspect(|&nak| responder.refuse(nak, Side::Sender));
        self.fabric.notify_holders(responder.take_changed_xrc_qp());
        let Some(nak) = nak else {
            self.refused = None;
            return outcome.inspect(|()| self.tally.add(request.wqe));
        };
        // Its id may come back as another process, and for XRC so may that of the QP's.
        let (timer, may_be_stale) =
            (responder.min_rnr_timer(), path.kind.is_xrc() && !responder.has_delegated());
        self.current.take_if(|one| {
            nak == Nak::Silent && (may_be_stale || !one.peer().segment().is_alive())
        });
        self.retry(nak, timer, path, buffers, request)
    }

    /// Gives `Wait` while a refused request is to be tried again.
    #[cold]
    fn retry(
        &mut self,
        nak: Nak,
        rnr_timer: u8,
        path: &QpPath,
        buffers: &mut Buffers,
        request: WorkRequest,
    ) -> Result<(), Stop> {
        // Hardware reads what it sends before it hears from the other side.
        if self.refused.is_none()
            && request.wqe.opcode.has_buffers()
            && !request.wqe.opcode.is_rd_atomic()
            && let Err(stop @ Stop::Failed(_)) = buffers.check(request, request.wqe.len.min(SHARE))
        {
            return Err(stop);
        }
        let (earlier, now) = (self.refused.take().filter(|earlier| earlier.0 == nak), now());
        let (mut retries, policy) =
            (earlier.map_or_else(Retries::default, |earlier| earlier.1), &path.retry);
        retries.waiting_since.get_or_insert(now);
        // We try more often than a NIC would, and count the attempts that it would have made by
        // now.
        let mut count_attempt = || match (nak, path.kind.is_reliable()) {
            (Nak::Busy, true) => Ok(()),
            (Nak::Busy, false) => {
                require(retries.expired(Some(BUSY_WAIT), now).is_none(), nak.status())
            }
            (Nak::Silent, true) => {
                retries.expired(policy.ack_timeout(), now).map_or(Ok(()), |due| {
                    retries.count_timeout(policy).map(|()| retries.waiting_since = Some(due))
                })
            }
            (Nak::Rnr, true) => match retries.not_before.unwrap_or(now) {
                due if due <= now => retries.count_rnr(policy, rnr_timer, due),
                _ => Ok(()),
            },
            _ => Err(nak.status()),
        };
        let (outcome, is_reliable) =
            ((0..8).try_for_each(|_| count_attempt()), path.kind.is_reliable());
        self.fabric
            .count(Counter::RnrNaks, (nak == Nak::Rnr && is_reliable && earlier.is_none()).into());
        let Err(status) = outcome else {
            self.refused = Some((nak, retries));
            return Err(Stop::Wait);
        };
        self.transfer = Transfer::default();
        self.fabric.count(Counter::Dropped, (!is_reliable).into());
        self.current
            .iter_mut()
            .filter(|_| nak == Nak::Busy)
            .for_each(|one| one.stop_waiting_for_room());
        require(!is_reliable, Stop::Failed(status))
    }
}
