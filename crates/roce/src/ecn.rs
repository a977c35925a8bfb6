//! A QP's two parts in explicit congestion notification: it answers marked packets with CNPs, and
//! spaces out its own packets after it gets one.

use std::time::Duration;

/// The two low bits of a traffic class, when a switch has met congestion.
const CE: u8 = 3;
/// CNPs are sent, and heeded, no more often than this.
const CNP_INTERVAL: Duration = Duration::from_micros(50);
/// The time between packets starts at the first, and doubles with each CNP up to the second.
const MIN_GAP: Duration = Duration::from_micros(4);
const MAX_GAP: Duration = Duration::from_micros(256);
/// It halves whenever this passes without a CNP.
const RECOVERY: Duration = Duration::from_millis(4);
/// A sender that comes late may catch up by this much.
const SLACK: Duration = Duration::from_micros(250);

pub fn is_marked(traffic_class: u8) -> bool {
    traffic_class & CE == CE
}

/// The traffic class to send with: one that looks marked already becomes ECT(0).
pub fn unmarked(traffic_class: u8) -> u8 {
    traffic_class - u8::from(is_marked(traffic_class))
}

#[derive(Default)]
pub struct Ecn {
    next_cnp_at: Duration,
    /// When the last CNP was heeded, and the gap that it left.
    slowed: Option<(Duration, Duration)>,
    next_packet_at: Duration,
}

impl Ecn {
    /// Whether a marked packet that has come `now` gets a CNP.
    pub fn notifies(&mut self, now: Duration) -> bool {
        (now >= self.next_cnp_at).then(|| self.next_cnp_at = now + CNP_INTERVAL).is_some()
    }

    fn gap(&self, now: Duration) -> Option<Duration> {
        let (since, gap) = self.slowed?;
        let halvings = now.saturating_sub(since).as_micros() / RECOVERY.as_micros();
        Some(gap / (1 << halvings.min(31))).filter(|&gap| gap >= MIN_GAP)
    }

    pub fn note_cnp(&mut self, now: Duration) {
        if self.slowed.is_none_or(|(since, _)| now >= since + CNP_INTERVAL) {
            self.slowed = Some((now, self.gap(now).map_or(MIN_GAP, |gap| MAX_GAP.min(2 * gap))));
        }
    }

    pub fn must_wait(&self, now: Duration) -> bool {
        now < self.next_packet_at
    }

    pub fn note_packet(&mut self, now: Duration) {
        match self.gap(now) {
            Some(gap) => {
                self.next_packet_at = self.next_packet_at.max(now.saturating_sub(SLACK)) + gap
            }
            None => self.slowed = None,
        }
    }
}

#[test]
fn cnps_slow_a_sender_until_they_stop() {
    let mut ecn = Ecn::default();
    // Offers a packet each microsecond, and counts those that may go.
    let mut sent_in = |milliseconds: std::ops::Range<u64>, is_congested: bool| {
        let times = (1000 * milliseconds.start..1000 * milliseconds.end).map(Duration::from_micros);
        let goes = |&now: &Duration| {
            is_congested.then(|| ecn.note_cnp(now));
            (!ecn.must_wait(now)).then(|| ecn.note_packet(now)).is_some()
        };
        times.filter(goes).count()
    };
    assert_eq!(sent_in(0..1, false), 1000);
    assert!(sent_in(1..2, true) < 200);
    assert!(sent_in(2..3, true) <= 4);
    assert!(sent_in(3..19, false) < 400);
    assert_eq!(sent_in(32..33, false), 1000);
}
