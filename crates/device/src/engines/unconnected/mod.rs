//! Routes the requests of an SRD or RU QP, each of which may take either engine.
//!
//! A request that cannot end at once leaves the send queue's ring and waits with its peer, so it holds
//! up no other peer's.

mod peer;
mod route;

pub use route::Identity;

use super::local::SHARE;
use super::local::pool::{Pool, Transfer};
use super::roce::unconnected::Inbound;
use super::{Arrival, Status};
use crate::fabric::Port;
use crate::fabric::faults::{mix, strikes};
use parking_lot::Mutex;
use peer::{MOST_STRIKES, Means, Peer, Pending};
use route::{PeerKey, Router, Target};
use rustc_hash::{FxBuildHasher, FxHashMap};
use slab::Slab;
use softhca_abi::*;
use softhca_core::{Buffers, Requester};
use softhca_os::now;
use softhca_roce::Kind;
use softhca_roce::unconnected::Answer;
use softhca_types::{Counter, Result, Stop, WorkRequest, reason};
use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};
use std::time::Duration;

/// How many of the peers that wait on this host are tried in one turn.
const TRIES: usize = 8;
/// The tables of peers shrink to this when all are idle.
const KEPT: usize = 16;

/// Has one peer served in the QP's next turn.
struct PeerWaker {
    at: usize,
    woken: Arc<Mutex<Vec<usize>>>,
    qp: Waker,
}

impl Wake for PeerWaker {
    fn wake(self: Arc<Self>) {
        self.woken.lock().push(self.at);
        self.qp.wake_by_ref();
    }
}

/// A peer's place may outlast it in a list. The next to have it is then served without need.
pub struct Engine {
    means: Means,
    inbound: Inbound,
    /// The peer of the last request, if the next may take the fast path to it.
    last: Option<PeerKey>,
    peers: Slab<Box<Peer>>,
    by_key: FxHashMap<PeerKey, usize>,
    by_channel: FxHashMap<u64, usize>,
    /// Those that have new requests or answers.
    touched: Vec<usize>,
    /// No other lock is taken under it.
    woken: Arc<Mutex<Vec<usize>>>,
    polled: VecDeque<usize>,
    timers: BTreeSet<(Duration, usize)>,
    waker: Waker,
    /// For `--fault`.
    rolls: u64,
    pub has_sent_packets: bool,
}

impl Engine {
    pub fn new(port: Arc<Port>, identity: Arc<Identity>, waker: Waker) -> Engine {
        let (fabric, (moved, told, told_of_drop)) = (port.fabric.clone(), Default::default());
        let (rolls, local) = (mix(fabric.diag.faults.seed), Pool::new(fabric.clone(), port.device));
        let means =
            Means { router: Router::new(identity, fabric), port, local, moved, told, told_of_drop };
        let (inbound, last, peers, by_key, by_channel, touched, woken, polled, timers) =
            Default::default();
        Engine {
            means,
            inbound,
            last,
            peers,
            by_key,
            by_channel,
            touched,
            woken,
            polled,
            timers,
            waker,
            rolls,
            has_sent_packets: false,
        }
    }

    /// Takes over what a QP's earlier engine knows of requests that may be sent again.
    pub fn succeed(&mut self, earlier: &mut Engine) {
        self.inbound.receiver = std::mem::take(&mut earlier.inbound.receiver);
        self.inbound.receiver.abandon_all();
    }

    /// Call it when the QP's attributes have changed.
    pub fn reconsider(&mut self) {
        self.last = None;
    }

    pub fn forget_the_dead(&mut self) {
        self.means.local.forget_the_dead();
    }

    pub fn due(&self) -> Option<Duration> {
        self.timers
            .first()
            .map(|first| first.0)
            .into_iter()
            .chain(self.inbound.receiver.due())
            .min()
    }

    /// Whether messages that are half there need a timer.
    pub fn owed(&mut self) -> Status {
        let receiver = &mut self.inbound.receiver;
        receiver.due().inspect(|_| receiver.sweep(now()));
        receiver.due().map_or(Status::Idle, |_| Status::AwaitingAck)
    }

    /// Carries out a request that is not queued, if it is for the same peer as the last.
    #[inline(always)]
    pub fn send_fast(&mut self, buffers: &mut Buffers, request: WorkRequest) -> Option<()> {
        let last = self.last.as_ref().filter(|_| !request.wqe.has(IBV_SEND_FENCE))?;
        let target =
            self.means.router.target(request).ok().filter(|target| target.key() == *last)?;
        self.means.local.send_fast(buffers, (request, &target.envelope))
    }

    /// Runs requests until none can go on.
    pub fn advance(&mut self, requester: &mut Requester) -> Stop {
        self.means.moved = 0;
        if !self.peers.is_empty() {
            self.tend(requester);
        }
        // New requests have a share of their own, which no backlog can use up.
        let has_more = std::mem::take(&mut self.means.moved) >= SHARE;
        loop {
            self.take_requests(requester);
            if self.touched.is_empty() {
                break;
            }
            self.serve_touched(requester);
        }
        if self.means.moved >= SHARE || has_more {
            Stop::Yield
        } else if self.peers.is_empty() {
            Stop::Idle
        } else if self.polled.is_empty() {
            Stop::AwaitAck
        } else {
            Stop::Wait
        }
    }

    /// Serves the peers whose time has come, and some of those that wait.
    fn tend(&mut self, requester: &mut Requester) {
        let heard = Duration::from_nanos(self.means.port.fabric.links.drained_at.load(Relaxed));
        self.touched.append(&mut self.woken.lock());
        self.touched.extend(self.timers.range(..=(heard, usize::MAX)).map(|timer| timer.1));
        for at in self.polled.drain(..TRIES.min(self.polled.len())) {
            self.peers.get_mut(at).into_iter().for_each(|peer| peer.is_polled = false);
            self.touched.push(at);
        }
        self.serve_touched(requester);
    }

    fn touch(&mut self, at: usize) {
        if self.touched.last() != Some(&at) {
            self.touched.push(at);
        }
    }

    fn serve_touched(&mut self, requester: &mut Requester) {
        let (mut touched, now) = (std::mem::take(&mut self.touched), now());
        touched.drain(..).for_each(|at| _ = self.serve(at, requester, now));
        self.touched = touched;
        if self.peers.is_empty() {
            self.polled.clear();
            if self.peers.capacity() > KEPT {
                (self.peers, self.by_key, self.by_channel) = Default::default();
                (self.touched, self.polled, *self.woken.lock()) = Default::default();
            }
        }
    }

    fn serve(&mut self, at: usize, requester: &mut Requester, now: Duration) -> Option<()> {
        let peer = self.peers.get_mut(at)?;
        let channel = |peer: &Peer| peer.wire.as_ref().map(|wire| wire.sender.channel.id);
        let (before, is_passed_over) = (channel(peer), self.means.moved >= SHARE);
        let (waits, is_idle) = (peer.serve(&mut self.means, requester, now), peer.is_idle());
        (self.last, self.has_sent_packets) = (None, self.has_sent_packets || peer.wire.is_some());
        if is_idle {
            peer.close(&mut self.means);
        }
        if channel(peer) != before {
            before.and_then(|id| self.by_channel.remove(&id));
            self.by_channel.extend(channel(peer).map(|id| (id, at)));
        }
        let due = peer.due(now).filter(|_| !is_idle);
        if due != peer.timer {
            std::mem::replace(&mut peer.timer, due).map(|old| self.timers.remove(&(old, at)));
            self.timers.extend(due.map(|due| (due, at)));
        }
        if is_idle {
            self.by_key.remove(&self.peers.remove(at).target.key());
        } else if waits && !std::mem::replace(&mut peer.is_polled, true) {
            if is_passed_over { self.polled.push_front(at) } else { self.polled.push_back(at) }
        }
        Some(())
    }

    fn roll(&mut self) -> u64 {
        self.rolls = mix(self.rolls);
        self.rolls
    }

    /// Takes requests from the ring, as far as fences allow.
    fn take_requests(&mut self, requester: &mut Requester) {
        let faults = &self.means.port.fabric.diag.faults;
        let (is_relaxed, is_plain) = (faults.relaxed, !faults.relaxed && faults.rnr == 0.0);
        let mut batch = Vec::new();
        while let Some(request) = requester.queue.startable(requester.queue.oldest())
            && self.means.moved < SHARE
            && !(request.wqe.has(IBV_SEND_FENCE) && requester.queue.deferrals() > 0)
        {
            let (target, mut transfer) = (self.means.router.target(request), Transfer::default());
            let tried = target.as_ref().ok().filter(|_| is_plain);
            let tried = tried.and_then(|target| self.try_oldest(requester, target, &mut transfer));
            if tried == Some(Ok(())) {
                requester.queue.retire(IBV_WC_SUCCESS);
                continue;
            }
            let Some(tag) = requester.queue.defer() else { break };
            match target {
                Ok(target) if is_relaxed => batch.push((tag, target)),
                Ok(target) => {
                    self.enlist(requester, (tag, target), tried.map(|tried| (tried, transfer)))
                }
                Err(status) => {
                    let why = reason::take(status).unwrap_or_default();
                    self.means.finish(requester, tag, (status, 0), || why)
                }
            }
        }
        if !batch.is_empty() {
            self.shuffle(requester, batch);
        }
    }

    /// Copies the oldest request, unless it needs packets or others are waiting for its peer.
    fn try_oldest(
        &mut self,
        Requester { queue, buffers, path }: &mut Requester,
        target: &Target,
        transfer: &mut Transfer,
    ) -> Option<Result<(), Stop>> {
        let (key, Means { router, local, moved, .. }) = (target.key(), &mut self.means);
        let request = (queue.current()?, &target.envelope);
        if self.last != Some(key) || local.send_fast(buffers, request).is_none() {
            self.last = None;
            (!target.is_remote() && !self.by_key.contains_key(&key)).then_some(())?;
            match local.step((path, router.resolve(target).ok()?), buffers, request, transfer) {
                Ok(()) => self.last = Some(key),
                Err(Stop::NeedsPackets) => return None,
                stopped => return Some(stopped),
            }
        }
        *moved += request.0.wqe.len;
        Some(Ok(()))
    }

    /// Has a deferred request wait with its peer. It may have been tried once.
    fn enlist(
        &mut self,
        requester: &mut Requester,
        (tag, target): (usize, Target),
        tried: Option<(Result<(), Stop>, Transfer)>,
    ) {
        let is_message =
            requester.queue.deferred(tag).is_some_and(|it| it.wqe.opcode.takes_a_receive());
        let share = self.means.port.fabric.diag.faults.rnr;
        let may_strike = share > 0.0 && is_message && requester.path.kind.is_reliable();
        let tries = (0..MOST_STRIKES).take_while(|_| may_strike && strikes(self.roll(), share));
        let strikes = tries.count() as u8;
        let (lane, now) =
            (usize::from(!is_message && !self.means.router.identity.is_ordered), now());
        let request = (tag, Pending { lane, posted_at: now, strikes, has_asked_again: false });
        let at = *self.by_key.entry(target.key()).or_insert_with(|| {
            let (at, woken, qp) = (self.peers.vacant_key(), self.woken.clone(), self.waker.clone());
            self.peers
                .insert(Box::new(Peer::new(target, Arc::new(PeerWaker { at, woken, qp }).into())))
        });
        let peer = &mut self.peers[at];
        match tried {
            Some((outcome, transfer)) => {
                peer.lanes[lane].transfer = transfer;
                peer.settle(&mut self.means, requester, request, outcome, now);
            }
            None => peer.lanes[lane].waiting.push_back(request),
        }
        self.touch(at);
    }

    /// For `--fault relaxed`: starts requests in any order that the QP allows.
    #[cold]
    fn shuffle(&mut self, requester: &mut Requester, mut batch: Vec<(usize, Target)>) {
        let (round, is_ordered) = (self.roll(), self.means.router.identity.is_ordered);
        // The sort is stable.
        batch.sort_by_cached_key(|(_, target)| match is_ordered {
            true => mix(round ^ FxBuildHasher.hash_one(target.key())),
            false => self.roll(),
        });
        for request in batch {
            self.enlist(requester, request, None);
            self.serve_touched(requester);
        }
        // A fence may have been waiting for these.
        self.touched.push(usize::MAX);
    }

    /// Takes packets. Call `advance` afterwards.
    pub fn receive(&mut self, arrival: &Arrival, requester: &mut Requester) -> Option<()> {
        if !self.inbound.receive(&self.means.port, &requester.path, arrival)? {
            return Some(());
        }
        for (header, payload) in arrival.packets.iter().filter(|it| it.0.kind != Kind::Unconnected)
        {
            let fabric = &self.means.port.fabric;
            let Some(answer) = Answer::parse(payload).filter(|_| header.kind == Kind::Answer)
            else {
                fabric.count(Counter::Misaddressed, 1);
                continue;
            };
            let at = self.by_channel.get(&answer.0.channel.get()).copied();
            let wire = at.and_then(|at| self.peers[at].wire.as_mut());
            match at.zip(wire.and_then(|wire| wire.receive(fabric, requester, arrival, answer))) {
                Some((at, ())) => self.touch(at),
                None => fabric.count(Counter::Duplicates, 1),
            }
        }
        Some(())
    }
}
