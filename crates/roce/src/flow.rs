//! Congestion control for all the QPs that send to one destination.
//!
//! They share one window of packets. When it is full they queue, and take a burst each in turn.
//! It grows and shrinks as TCP's does, and also shrinks before a queue on the path can get long
//! enough to look like silence. Where even one packet at a time is too much, as when many hosts
//! send to one, the flow pauses after each.

use crate::MIN_ACK_TIMEOUT;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// How many packets a QP gets in one turn. Each turn draws one acknowledgement, so it grows to a
/// quarter of a large window, and up to four full system calls.
pub const BURST: u64 = 16;
const LONGEST_TURN: u64 = 60;
const FIRST_WINDOW: u64 = 32;
const MIN_WINDOW: u64 = 2;
/// After slow start, the window grows by one for each window of packets, or for this many.
const SLOWEST_GROWTH: u64 = 64;
/// A round trip that is this much longer than the shortest is a sign of congestion.
const MAX_QUEUEING: Duration = Duration::from_millis(8);
pub const MIN_PROBE_TIMEOUT: Duration = Duration::from_millis(1);
const MAX_PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_BACKOFF: u32 = 10;
const MAX_PAUSE: Duration = Duration::from_millis(32);

/// What a QP asks of the window: it cannot do with fewer packets than `least`.
#[derive(Clone, Copy)]
pub struct Demand {
    pub least: u64,
    pub wanted: u64,
}

/// Smoothed as in RFC 6298.
#[derive(Clone, Copy)]
struct RoundTrip {
    mean: Duration,
    deviation: Duration,
    shortest: Duration,
}

#[derive(Default)]
struct State {
    window: u64,
    /// Where slow start ends.
    threshold: u64,
    /// Packets acknowledged since the window last grew.
    credit: u64,
    in_flight: u64,
    /// By ticket.
    queue: BTreeMap<u64, (Demand, Waker)>,
    next_ticket: u64,
    round_trip: Option<RoundTrip>,
    /// It stays until a round trip has been measured, as that may have become longer.
    backoff: u32,
    backed_off_at: Duration,
    heard_at: Duration,
    reduced_at: Option<Duration>,
    /// How long it waits after each packet that gets through, and when the last such wait ends.
    pause: Duration,
    resumes_at: Duration,
}

/// What a QP's timers go by.
pub struct Timing {
    /// Since when no QP has had a response that it could have had.
    pub silent_since: Duration,
    /// When the QP's turn comes, if it is first in the queue and the flow has paused.
    pub turn_at: Option<Duration>,
    /// How long a packet can take to be answered, and the same with the QP's own back-off.
    pub loss_timeout: Duration,
    pub probe_timeout: Duration,
}

impl State {
    fn grant(&self, Demand { least, wanted }: Demand) -> Option<u64> {
        // A few packets at a time would each cost a system call, so wait for room for several.
        let needed = wanted.min(self.window / 2).max(least);
        match self.window.saturating_sub(self.in_flight) {
            room if room >= BURST.max(needed) && self.window >= 2 * BURST => {
                Some((self.window / 4).clamp(BURST, LONGEST_TURN).min(room).max(needed))
            }
            room => (room >= needed || self.in_flight == 0).then_some(needed),
        }
    }

    fn wake_first(&self) {
        let first = self.queue.values().next().filter(|first| self.grant(first.0).is_some());
        first.inspect(|(_, waker)| waker.wake_by_ref());
    }

    fn mean_round_trip(&self) -> Duration {
        self.round_trip.map_or(MIN_PROBE_TIMEOUT, |round_trip| round_trip.mean)
    }

    /// One spell of congestion shows many times, until a round trip after the reduction.
    fn reduce(&mut self, floor: u64, now: Duration) {
        if self
            .reduced_at
            .is_some_and(|time| now < time + self.mean_round_trip() || self.heard_at < time)
        {
            return;
        }
        if self.window <= floor && floor == MIN_WINDOW {
            self.pause = (2 * self.pause).max(self.mean_round_trip()).min(MAX_PAUSE);
            self.window = 1;
        }
        self.threshold = (self.window * 7 / 10).max(floor);
        (self.window, self.credit) = (self.window.min(self.threshold), 0);
        self.reduced_at = Some(now);
    }

    fn is_in_use(&self) -> bool {
        2 * self.in_flight >= self.window
    }

    fn grow(&mut self, packets: u64, now: Duration) {
        if self.pause > self.mean_round_trip() / 4 {
            (self.resumes_at, self.pause) = (now + self.pause, self.pause * 7 / 8);
            return;
        }
        self.pause = Duration::ZERO;
        if self.window >= BURST && !self.is_in_use() {
            // Nothing shows that the path would take more.
        } else if self.window < self.threshold {
            self.window = self.threshold.min(self.window + packets);
        } else {
            let (credit, step) = (self.credit + packets, self.window.min(SLOWEST_GROWTH));
            (self.window, self.credit) = (self.window + credit / step, credit % step);
        }
    }

    fn measure(&mut self, sent_at: Duration, now: Duration) {
        let sample = now.saturating_sub(sent_at);
        let first = RoundTrip { mean: sample, deviation: sample / 2, shortest: sample };
        let RoundTrip { mean, deviation, shortest } = self.round_trip.unwrap_or(first);
        let is_current = self.reduced_at < Some(sent_at);
        // With so small a window the delay is not of our making: the path may have changed.
        let shortest =
            if is_current && self.window <= BURST { sample } else { shortest.min(sample) };
        let deviation = (3 * deviation + mean.abs_diff(sample)) / 4;
        self.round_trip = Some(RoundTrip { mean: (7 * mean + sample) / 8, deviation, shortest });
        self.backoff = 0;
        if is_current && sample > shortest + MAX_QUEUEING {
            self.reduce(BURST, now);
        }
    }
}

/// Wakers are called under its lock.
pub struct Flow(Mutex<State>);

impl Default for Flow {
    fn default() -> Flow {
        Flow(Mutex::new(State { window: FIRST_WINDOW, threshold: u64::MAX, ..State::default() }))
    }
}

/// One QP's part in a flow.
pub struct FlowShare {
    flow: Arc<Flow>,
    /// Called when the QP's turn has come.
    waker: Waker,
    /// How much of the window it holds.
    held: u64,
    ticket: Option<u64>,
    /// How often it has timed out since it last got anywhere.
    backoff: u32,
}

impl FlowShare {
    pub fn new(flow: Arc<Flow>, waker: Waker) -> FlowShare {
        FlowShare { flow, waker, held: 0, ticket: None, backoff: 0 }
    }

    /// How many packets the QP may add to its `in_flight`. With `None` it has a place in the queue.
    /// The window never exceeds `limit`.
    pub(crate) fn ask(
        &mut self,
        in_flight: u64,
        demand: Demand,
        limit: u64,
        now: Duration,
    ) -> Option<u64> {
        let state = &mut *self.flow.0.lock();
        state.window = state.window.min(limit.max(MIN_WINDOW));
        state.in_flight = state.in_flight - self.held + in_flight;
        let is_first = state.queue.keys().next().copied() == self.ticket;
        let granted = state.grant(demand).filter(|_| is_first && now >= state.resumes_at);
        self.held = in_flight + granted.unwrap_or(0);
        if let Some(granted) = granted {
            state.in_flight += granted;
            self.ticket.take().and_then(|ticket| state.queue.remove(&ticket));
        } else {
            state.next_ticket += 1;
            let ticket = *self.ticket.get_or_insert(state.next_ticket);
            state.queue.entry(ticket).or_insert_with(|| (demand, self.waker.clone())).0 = demand;
        }
        granted
    }

    /// Gives back all but `in_flight`, and the place in the queue unless the QP still `waits`.
    pub(crate) fn settle(&mut self, in_flight: u64, waits: bool) {
        let state = &mut *self.flow.0.lock();
        let has_shrunk = in_flight < self.held;
        state.in_flight =
            state.in_flight - std::mem::replace(&mut self.held, in_flight) + in_flight;
        self.ticket.take_if(|_| !waits).and_then(|ticket| state.queue.remove(&ticket));
        if state.queue.keys().next().copied() != self.ticket || has_shrunk {
            state.wake_first();
        }
    }

    /// Notes a response that acknowledges `packets`, one of which may have been timed.
    pub(crate) fn note_response(&mut self, packets: u64, sent_at: Option<Duration>, now: Duration) {
        let state = &mut *self.flow.0.lock();
        state.heard_at = state.heard_at.max(now);
        if packets > 0 {
            self.backoff = 0;
            state.grow(packets, now);
        }
        sent_at.inspect(|&sent_at| state.measure(sent_at, now));
    }

    /// Notes a loss or a CNP.
    pub(crate) fn note_congestion(&self, now: Duration) {
        self.flow.0.lock().reduce(MIN_WINDOW, now);
    }

    /// Notes that the QP has had no response `since` then.
    pub(crate) fn note_timeout(&mut self, since: Duration, now: Duration) {
        let state = &mut *self.flow.0.lock();
        // Further time-outs say little about the path: the other QP may be gone.
        let is_news = self.backoff == 0;
        self.backoff = MAX_BACKOFF.min(self.backoff.max(state.backoff) + 1);
        if is_news && (state.window < BURST || state.is_in_use()) {
            state.reduce(MIN_WINDOW, now);
        }
        if is_news && state.heard_at <= since {
            state.window = 1;
            // QPs whose packets were in flight together count once.
            if state.backed_off_at <= since {
                (state.backoff, state.backed_off_at) = (self.backoff, now);
            }
        }
    }

    pub(crate) fn timing(&self, now: Duration) -> Timing {
        let state = &*self.flow.0.lock();
        let timeout = |backoff: u32| {
            let trip = state.round_trip;
            let plain = trip.map_or(MIN_ACK_TIMEOUT, |trip| 2 * trip.mean + 4 * trip.deviation);
            (plain.max(MIN_PROBE_TIMEOUT) * (1 << backoff)).min(MAX_PROBE_TIMEOUT.max(plain))
        };
        let is_first = self.ticket.is_some() && state.queue.keys().next().copied() == self.ticket;
        Timing {
            silent_since: state.heard_at.max(state.resumes_at),
            turn_at: (is_first && now < state.resumes_at).then_some(state.resumes_at),
            loss_timeout: timeout(state.backoff),
            probe_timeout: timeout(state.backoff.max(self.backoff)),
        }
    }
}

impl Drop for FlowShare {
    fn drop(&mut self) {
        self.settle(0, false);
    }
}
