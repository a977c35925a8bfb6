//! When a reliable requester tries again, and when it gives up. There is no clock here.

use crate::error::{Nak, Result, require};
use softhca_abi::*;
use std::time::Duration;

/// The attributes of these names in ibv_modify_qp(3).
#[derive(Clone, Copy)]
pub struct RetryPolicy {
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
}

impl RetryPolicy {
    /// The `rnr_retry` that never gives up.
    pub const FOR_EVER: u8 = 7;

    /// How long one attempt waits for an answer. `None` is for ever.
    pub fn ack_timeout(&self) -> Option<Duration> {
        (self.timeout != 0).then(|| Duration::from_nanos(4096 << self.timeout))
    }
}

/// What a `min_rnr_timer` code stands for: 10, 20, 30, 40, 60, 80, 120 us and so on, as
/// `ib_rnr_timeout` in Linux's ib_verbs.h has it.
fn rnr_delay(code: u8) -> Duration {
    Duration::from_micros(match u64::from(code % 32) {
        0 => 655_360,
        1 => 10,
        code => (20 + 10 * (code % 2)) << (code / 2 - 1),
    })
}

/// The attempts at the oldest request. Start afresh whenever the responder accepts something.
#[derive(Clone, Copy, Default)]
pub struct Retries {
    timeouts: u8,
    rnr_naks: u8,
    /// When the attempt that has had no answer began.
    pub waiting_since: Option<Duration>,
    /// After an RNR NAK: when to try again.
    pub not_before: Option<Duration>,
}

impl Retries {
    /// When the attempt timed out, if it has by `now`.
    pub fn expired(&self, timeout: Option<Duration>, now: Duration) -> Option<Duration> {
        Some(self.waiting_since? + timeout?).filter(|&due| due <= now)
    }

    pub fn count_timeout(&mut self, policy: &RetryPolicy) -> Result<(), ibv_wc_status> {
        (self.timeouts, self.waiting_since) = (self.timeouts.saturating_add(1), None);
        require(self.timeouts <= policy.retry_cnt, IBV_WC_RETRY_EXC_ERR)
    }

    /// Counts an RNR NAK that came at `time`, with the responder's `min_rnr_timer`.
    pub fn count_rnr(
        &mut self,
        policy: &RetryPolicy,
        timer: u8,
        time: Duration,
    ) -> Result<(), ibv_wc_status> {
        let (rnr_naks, not_before) =
            (self.rnr_naks.saturating_add(1), Some(time + rnr_delay(timer)));
        *self = Retries { rnr_naks, not_before, ..Retries::default() };
        let goes_on = policy.rnr_retry == RetryPolicy::FOR_EVER || rnr_naks <= policy.rnr_retry;
        require(goes_on, Nak::Rnr.status())
    }
}

#[test]
fn rnr_codes_follow_the_kernels_table() {
    let microseconds = [0, 1, 2, 3, 4, 5, 12, 14, 31].map(|code| rnr_delay(code).as_micros());
    assert_eq!(microseconds, [655_360, 10, 20, 30, 40, 60, 640, 1280, 491_520]);
}
