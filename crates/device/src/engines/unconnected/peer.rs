//! The requests for one peer that could not end at once, and the rules by which they end.

use super::route::{Router, Target};
use crate::engines::local::pool::{Pool, Transfer};
use crate::engines::local::{BUSY_WAIT, SHARE};
use crate::engines::roce::unconnected::Outbound;
use crate::fabric::Port;
use softhca_abi::*;
use softhca_core::Requester;
use softhca_roce::unconnected::{Ending, Request, TIMEOUT, UNRESOLVED};
use softhca_types::{Counter, Nak, QpPath, Qpn, Result, RetryPolicy, Stop, efa, ip_of, reason};
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// How long a message waits for a receive: for each `rnr_retry` of SRD, and for RU, which has none.
const RNR_RETRY: Duration = Duration::from_millis(50);
const RU_RNR_WAIT: Duration = Duration::from_secs(1);
/// Packets try again after a quarter of the time that they have waited, within these bounds.
const RNR_PAUSES: (Duration, Duration) = (Duration::from_micros(200), Duration::from_millis(4));

/// One more than the most retries that do not go on for ever.
pub const MOST_STRIKES: u8 = RetryPolicy::FOR_EVER;

/// What all the peers of a QP use.
pub struct Means {
    pub port: Arc<Port>,
    pub router: Router,
    pub local: Pool,
    /// Bytes copied in this call.
    pub moved: u64,
    /// A bit for each status that has been explained.
    pub told: u32,
    pub told_of_drop: bool,
}

#[derive(Clone, Copy)]
pub struct Pending {
    pub lane: usize,
    pub posted_at: Duration,
    /// How many of its first tries `--fault` has find no receive.
    pub strikes: u8,
    /// Whether its peer's name has been looked up again for it.
    pub has_asked_again: bool,
}

#[derive(Default)]
pub struct Lane {
    /// With their tags.
    pub waiting: VecDeque<(usize, Pending)>,
    /// That of the first.
    pub transfer: Transfer,
    in_flight: u32,
    /// Why requests have been turned away, and since when.
    refused: Option<(Stop, Duration)>,
    not_before: Duration,
}

pub struct Peer {
    pub target: Target,
    /// Unless the QP keeps an order, requests that need no receive pass those that wait for one.
    pub lanes: [Lane; 2],
    pub wire: Option<Outbound<Pending>>,
    waker: Waker,
    /// Whether it is among those that are tried on each turn, and its place among the timers.
    pub is_polled: bool,
    pub timer: Option<Duration>,
}

/// How long a message may find no receive. `None` is for ever.
fn rnr_limit(path: &QpPath) -> Option<Duration> {
    match path.retry.rnr_retry {
        _ if path.kind.has_jobs() => Some(RU_RNR_WAIT),
        RetryPolicy::FOR_EVER => None,
        retries => Some(RNR_RETRY * retries.into()),
    }
}

impl Means {
    /// Completes a deferred request, and explains the QP's first failure of each status.
    pub fn finish(
        &mut self,
        Requester { queue, .. }: &mut Requester,
        tag: usize,
        (status, vendor_err): (ibv_wc_status, u8),
        why: impl FnOnce() -> String,
    ) {
        let bit = 1 << (status % u32::BITS);
        if let Some(request) = queue.deferred(tag)
            && status != IBV_WC_SUCCESS
            && self.told & bit == 0
        {
            self.told |= bit;
            self.port.fabric.diag.explain(self.router.identity.name, request.wqe, status, why);
        }
        queue.retire_deferred(tag, status, vendor_err);
    }
}

impl Peer {
    /// `waker` has it served.
    pub fn new(target: Target, waker: Waker) -> Peer {
        let (lanes, wire, is_polled, timer) = Default::default();
        Peer { target, lanes, wire, waker, is_polled, timer }
    }

    pub fn is_idle(&self) -> bool {
        self.lanes.iter().all(|lane| lane.waiting.is_empty())
            && self.wire.as_ref().is_none_or(Outbound::is_idle)
    }

    fn is_local(&self) -> bool {
        self.wire.is_none() && !self.target.is_remote()
    }

    /// When it must be served again, if nothing happens before.
    pub fn due(&self, now: Duration) -> Option<Duration> {
        let pauses = self.lanes.iter().map(|lane| lane.not_before).filter(|&time| time > now);
        pauses.chain(self.wire.as_ref().and_then(|wire| wire.sender.due())).min()
    }

    /// Does what can be done now. Says whether it must be served again soon.
    pub fn serve(&mut self, means: &mut Means, requester: &mut Requester, now: Duration) -> bool {
        loop {
            let ended = self.wire.as_mut().map(|wire| std::mem::take(&mut wire.ended));
            for (request, ending) in ended.into_iter().flatten() {
                self.take_ending(means, requester, request, ending, now);
            }
            let waits = [0, 1].map(|lane| self.run_lane(means, requester, lane, now));
            let Some(wire) = &mut self.wire else { return waits.contains(&true) };
            wire.transmit(&means.port, requester, now);
            if wire.ended.is_empty() {
                return waits.contains(&true) || wire.is_backed_up();
            }
        }
    }

    fn take_ending(
        &mut self,
        means: &mut Means,
        requester: &mut Requester,
        request: (usize, Pending),
        ending: Ending,
        now: Duration,
    ) {
        let lane = &mut self.lanes[request.1.lane];
        lane.in_flight -= 1;
        let outcome = match ending {
            Ending::Done => Ok(()),
            Ending::Stopped(stop) => Err(stop),
            Ending::Moved(qpn) if requester.path.kind.has_jobs() && qpn != UNRESOLVED => {
                means.router.known(&self.target).qpn = qpn;
                return lane.waiting.push_front(request);
            }
            Ending::Moved(_) => Err(IBV_WC_BAD_RESP_ERR.into()),
        };
        self.settle(means, requester, request, outcome, now);
    }

    /// Says whether its first request is waiting for something that gives no sign.
    fn run_lane(
        &mut self,
        means: &mut Means,
        requester: &mut Requester,
        at: usize,
        now: Duration,
    ) -> bool {
        while let Some(&(tag, pending)) = self.lanes[at].waiting.front() {
            let must_yield = means.moved >= SHARE && self.is_local();
            if now < self.lanes[at].not_before || must_yield {
                return must_yield;
            }
            let outcome = match means.router.resolve(&self.target) {
                _ if pending.strikes > 0 => Err(Nak::Rnr.into()),
                Err(nak) => Err(nak.into()),
                Ok(to) => match self.copy(means, requester, (tag, at), to) {
                    Err(Stop::NeedsPackets) => match self.launch(means, requester, at, to) {
                        Ok(true) => continue,
                        Ok(false) => return false,
                        Err(nak) => Err(nak.into()),
                    },
                    outcome => outcome,
                },
            };
            self.lanes[at].waiting.pop_front();
            if !self.settle(means, requester, (tag, pending), outcome, now) {
                return now >= self.lanes[at].not_before;
            }
        }
        false
    }

    fn copy(
        &mut self,
        means: &mut Means,
        Requester { queue, buffers, path }: &mut Requester,
        (tag, lane): (usize, usize),
        to: Qpn,
    ) -> Result<(), Stop> {
        if !self.is_local() {
            return Err(Stop::NeedsPackets);
        }
        let (request, transfer) =
            (queue.deferred(tag).ok_or(Stop::Wait)?, &mut self.lanes[lane].transfer);
        let outcome =
            means.local.step((path, to), buffers, (request, &self.target.envelope), transfer);
        means.moved +=
            if matches!(outcome, Ok(()) | Err(Stop::Yield)) { request.wqe.len } else { 0 };
        outcome
    }

    /// Hands a lane's first request to the wire, if there is room for it.
    fn launch(
        &mut self,
        means: &mut Means,
        Requester { queue, path, .. }: &Requester,
        at: usize,
        to: Qpn,
    ) -> Result<bool, Nak> {
        if self.wire.as_ref().is_some_and(|wire| wire.sender.dest_qp != to && wire.sender.is_idle())
        {
            self.close(means);
        }
        let (Peer { target, lanes, waker, .. }, identity) = (&*self, means.router.identity.clone());
        let goes_alone = identity.is_ordered || lanes[at].refused.is_some() || to == UNRESOLVED;
        if self.wire.is_none() {
            let terms = (means.router.channel(target), path.mtu.min(identity.max_pdu.into()));
            let wire =
                Outbound::new(&means.port, path, (&target.address, to), terms, waker.clone());
            self.wire = Some(wire.ok_or(Nak::Silent)?);
        }
        let (lane, sender) = (&mut self.lanes[at], self.wire.as_mut().map(|wire| &mut wire.sender));
        let sender = sender.filter(|sender| sender.dest_qp == to && sender.has_room());
        if let Some(sender) = sender.filter(|_| !goes_alone || lane.in_flight == 0)
            && let Some((tag, pending)) = lane.waiting.pop_front()
        {
            let wqe = queue.deferred(tag).ok_or(Nak::Silent)?.wqe;
            let request = Request::new(path.kind, path.qpn, &self.target.envelope, wqe);
            sender.start((tag, pending), request, wqe.has(IBV_SEND_SOLICITED), pending.posted_at);
            lane.in_flight += 1;
            return Ok(true);
        }
        Ok(false)
    }

    /// Lets go of an idle wire.
    pub fn close(&mut self, means: &mut Means) {
        if let Some(Outbound { sender, flow, .. }) = self.wire.take() {
            means.router.keep(&self.target, sender.channel, (sender.dest_qp, flow));
        }
    }

    /// Completes a request after an attempt, or has it go first in its lane. Says whether it has ended.
    pub fn settle(
        &mut self,
        means: &mut Means,
        requester: &mut Requester,
        (tag, mut pending): (usize, Pending),
        outcome: Result<(), Stop>,
        now: Duration,
    ) -> bool {
        let (lane, path, fabric) =
            (&mut self.lanes[pending.lane], &requester.path, &means.port.fabric);
        let (is_reliable, strikes) =
            (path.kind.is_reliable(), std::mem::take(&mut pending.strikes));
        let is_struck = strikes > 0;
        let Err(stop) = outcome else {
            lane.refused = None;
            means.finish(requester, tag, (IBV_WC_SUCCESS, 0), String::new);
            return true;
        };
        let earlier = lane.refused.take().filter(|earlier| earlier.0 == stop);
        let since = earlier.map_or(now, |earlier| earlier.1);
        let waited = now.saturating_sub(since.max(pending.posted_at));
        let is_early = |limit: Option<Duration>| limit.is_none_or(|limit| waited < limit);
        let goes_on = match stop {
            Stop::Yield | Stop::Wait | Stop::NeedsPackets => true,
            Stop::Nak(Nak::Busy) => is_reliable || is_early(Some(BUSY_WAIT)),
            Stop::AwaitAck => is_reliable && is_early(Some(TIMEOUT)),
            Stop::Nak(Nak::Rnr) if is_reliable => {
                fabric.count(Counter::RnrNaks, (earlier.is_none() || is_struck).into());
                if self.wire.is_some() || is_struck {
                    lane.not_before = now + (waited / 4).clamp(RNR_PAUSES.0, RNR_PAUSES.1);
                }
                match rnr_limit(path) {
                    Some(_) if is_struck => strikes <= path.retry.rnr_retry.min(MOST_STRIKES - 1),
                    limit => is_early(limit),
                }
            }
            Stop::Nak(Nak::Silent) => {
                means.router.forget(&self.target, self.wire.is_some());
                // The name may have passed to another QP.
                path.kind.has_jobs() && !std::mem::replace(&mut pending.has_asked_again, true)
            }
            _ => false,
        };
        let is_lasting = matches!(stop, Stop::AwaitAck | Stop::Nak(Nak::Rnr | Nak::Busy));
        lane.refused = (is_lasting && !is_struck).then_some((stop, since));
        if goes_on {
            lane.waiting.push_front((tag, pending));
            return false;
        }
        lane.transfer = Transfer::default();
        self.fail(means, requester, tag, stop, is_struck);
        true
    }

    #[cold]
    fn fail(
        &self,
        means: &mut Means,
        requester: &mut Requester,
        tag: usize,
        stop: Stop,
        is_struck: bool,
    ) {
        let (status, given) = match stop {
            Stop::Failed(status) => (status, reason::take(status)),
            Stop::Nak(nak) => (nak.unconnected_status(), reason::take(nak)),
            _ => (IBV_WC_RESP_TIMEOUT_ERR, Some("the port is down".into())),
        };
        let (path, envelope) = (requester.path, self.target.envelope);
        let peer = || format!("{} at {}", envelope.to, ip_of(self.target.address.dgid));
        let is_by_lid = self.target.address.is_global == 0;
        let why = || match (given, status) {
            _ if is_struck => "--fault asked for it".into(),
            (_, IBV_WC_REM_INV_RD_REQ_ERR) if is_by_lid => {
                format!("{} is not there, and an address with no GRH means this host", peer())
            }
            (Some(given), _) => given,
            (_, IBV_WC_RNR_RETRY_EXC_ERR) if path.kind.is_reliable() => {
                format!(
                    "{} had no receive posted for {:?}",
                    peer(),
                    rnr_limit(&path).unwrap_or_default()
                )
            }
            (_, IBV_WC_RNR_RETRY_EXC_ERR) => "no receive is posted".into(),
            (_, IBV_WC_REM_INV_RD_REQ_ERR) if path.kind.has_jobs() => {
                format!(
                    "{} is not there, not in RTS, or takes no requests of {}",
                    peer(),
                    envelope.job
                )
            }
            (_, IBV_WC_REM_INV_RD_REQ_ERR) => {
                format!("{} is not there, not in RTR or RTS, or has another type or Q_Key", peer())
            }
            (_, IBV_WC_RESP_TIMEOUT_ERR) => format!("{} did not answer for {TIMEOUT:?}", peer()),
            (_, IBV_WC_RETRY_EXC_ERR) => "its CQ is not being polled".into(),
            (_, IBV_WC_LOC_PROT_ERR) => "its buffers are unmapped or protected".into(),
            (_, IBV_WC_BAD_RESP_ERR) => {
                format!("the answer of {} does not fit the request", peer())
            }
            _ => format!("{} refused it; its process says why", peer()),
        };
        if !path.kind.is_reliable() && !matches!(stop, Stop::Failed(_)) {
            means.port.fabric.count(Counter::Dropped, 1);
            if !std::mem::replace(&mut means.told_of_drop, true) {
                let log = &means.port.fabric.diag.log;
                log.info(format_args!("a message for {} was dropped: {}", envelope.to, why()));
            }
            return means.finish(requester, tag, (IBV_WC_SUCCESS, 0), String::new);
        }
        let is_unheard = self.wire.as_ref().is_some_and(|wire| !wire.sender.channel.has_answered);
        let is_unreachable = status == IBV_WC_RESP_TIMEOUT_ERR && is_unheard && path.kind.is_efa();
        means.finish(
            requester,
            tag,
            (status, if is_unreachable { efa::UNREACHABLE } else { 0 }),
            why,
        );
    }
}
