//! What a requester does about silence.
//!
//! After a few round trips it probes: it sends the oldest packet again, which costs no retry and
//! draws an answer whatever was lost. An attempt lasts for the QP's `timeout`, from when its packet
//! left. Waiting for the window or the socket costs nothing while the destination answers any QP.
//! If it answers none, the QP fails when all of its attempts would have been over.

use super::{MIN_ACK_TIMEOUT, Sender};
use crate::Output;
use crate::flow::{MIN_PROBE_TIMEOUT, Timing};
use softhca_abi::IBV_WC_RETRY_EXC_ERR;
use softhca_types::RetryPolicy;
use std::time::Duration;

/// Of 2^32, for a multiplicative hash.
const GOLDEN_RATIO: u32 = 0x9e37_79b9;

/// They start afresh whenever the QP gets anywhere.
#[derive(Default)]
pub(super) struct Timers {
    /// Since when packets have been in flight.
    pub in_flight: Option<Duration>,
    /// How many time-outs the whole flow has been silent for, and when the next began.
    silence: Option<(u8, Duration)>,
    /// Whether the oldest packet goes whatever the window says. Dead QPs may be what fills that.
    pub is_overdue: bool,
    due: Option<Duration>,
}

/// When each timer that is running runs out.
struct Deadlines {
    attempt: Option<Duration>,
    silence: Option<Duration>,
    probe: Option<Duration>,
    /// The packets in flight stop counting against the window, which other QPs need.
    write_off: Option<Duration>,
}

impl Sender {
    /// When `transmit` must be called again, though nothing has happened.
    pub fn due(&self) -> Option<Duration> {
        self.timers.due
    }

    pub(super) fn start_timers(&mut self, now: Duration) {
        self.retries.waiting_since.get_or_insert(now);
        self.timers.in_flight.get_or_insert(now);
    }

    fn deadlines(
        &mut self,
        policy: &RetryPolicy,
        timing: &Timing,
        output: &impl Output,
    ) -> Deadlines {
        if self.timers.silence.is_some_and(|(_, since)| since < timing.silent_since) {
            (self.timers.silence, self.timers.is_overdue) = (Some((0, timing.silent_since)), false);
        }
        let left_at = |since: Option<Duration>| Some(since?.max(output.cleared_at()?));
        // A QP with no time-out never sends again unasked.
        let timeout = policy.ack_timeout().map(|timeout| timeout.max(MIN_ACK_TIMEOUT));
        let in_flight = left_at(self.timers.in_flight);
        // Each attempt has room for a probe. That comes at a random time, as the senders to one
        // receiver lose their packets together, and would otherwise try again together.
        let probe = in_flight.zip(timeout).map(|(since, timeout)| {
            let wait = timing.probe_timeout.min(timeout / 2).max(timing.loss_timeout);
            let random =
                (since.subsec_nanos() ^ self.connection.dest_qp.0).wrapping_mul(GOLDEN_RATIO);
            since + wait + (wait - MIN_PROBE_TIMEOUT) * (random >> 24) / 256
        });
        Deadlines {
            attempt: left_at(self.retries.waiting_since).and_then(|since| Some(since + timeout?)),
            silence: self.timers.silence.and_then(|(_, since)| Some(since + timeout?)),
            probe,
            write_off: (in_flight.filter(|_| self.charge() > 0))
                .map(|since| since + 2 * timing.loss_timeout),
        }
    }

    /// `is_blocked` says that a packet is waiting to be sent.
    pub(super) fn set_timers(
        &mut self,
        policy: &RetryPolicy,
        is_blocked: bool,
        output: &impl Output,
        now: Duration,
    ) {
        if !is_blocked && self.retries.waiting_since.is_none() {
            return self.timers = Timers::default();
        }
        self.timers.silence.get_or_insert((0, now));
        let timing = self.share.timing(now);
        let Deadlines { attempt, silence, probe, write_off } =
            self.deadlines(policy, &timing, output);
        self.timers.due =
            [attempt, silence, probe, write_off, timing.turn_at].into_iter().flatten().min();
    }

    pub(super) fn check_timers(
        &mut self,
        policy: &RetryPolicy,
        output: &impl Output,
        now: Duration,
    ) {
        let heard = output.drained_at().unwrap_or(now);
        let has_passed = |time: Option<Duration>| time.is_some_and(|time| time <= heard);
        if !has_passed(self.timers.due) {
            return;
        }
        let Deadlines { attempt, silence, probe, write_off } =
            self.deadlines(policy, &self.share.timing(now), output);
        if let Some((count, since)) = self.timers.silence.as_mut().filter(|_| has_passed(silence)) {
            // The second half of the time gives every QP a chance of its own.
            let most = policy.retry_cnt.max(1) + 1;
            (*count, *since) = (count.saturating_add(1), now);
            self.failure = self.failure.or((*count >= most).then_some(IBV_WC_RETRY_EXC_ERR));
            self.timers.is_overdue = *count >= most / 2;
            self.goes_alone |= self.timers.is_overdue;
        }
        if has_passed(attempt) {
            self.failure = self.failure.or(self.retries.count_timeout(policy).err());
        }
        if has_passed(attempt) || has_passed(probe) {
            self.timers.in_flight.inspect(|&since| self.share.note_timeout(since, now));
            self.go_back();
            self.goes_alone = true;
        } else if has_passed(write_off) {
            (self.written_off, self.goes_alone) = (self.next.psn, true);
        }
    }
}
