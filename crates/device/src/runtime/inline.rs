//! Watches the CQs that take inline payloads, and places those that no poll does.

use super::objects::Objects;
use parking_lot::Mutex;
use softhca_core::{CompletionQueue, Inlining};
use softhca_os::now;
use softhca_shm::{GracePeriod, Segment};
use std::collections::BTreeMap;
use std::time::Duration;

const TICK: Duration = Duration::from_millis(2);
/// A CQ is watched until it has had no inline payload for this long.
const LINGER: Duration = Duration::from_millis(100);
/// Senders copy for this long to a program that spins on its buffers, and so waits for our ticks.
const SHUN: Duration = Duration::from_secs(10);
const MAX_WATCHED: usize = 256;
/// About how many payloads are looked back on.
const RECENT: u64 = 256;

struct Watched {
    /// As of the last tick.
    activity: (u32, u32),
    /// How many payloads there have been, and how many ticks had to place some.
    payloads: u64,
    late: u64,
    active_at: Duration,
    /// With when senders may ask again.
    ending: Option<(GracePeriod, Duration)>,
}

/// By object number.
#[derive(Default)]
pub struct InlineWatch(Mutex<BTreeMap<u32, Watched>>);

impl Watched {
    /// Says whether to go on watching.
    fn tick(&mut self, cq: &CompletionQueue, segment: &Segment, now: Duration) -> bool {
        if let Some((grace, ask_after)) = &mut self.ending {
            let has_ended = grace.is_over() & cq.try_catch_up();
            has_ended.then(|| cq.set_inlining(Inlining::Off, ask_after.as_nanos() as u64));
            return !has_ended;
        }
        // Locking the CQ would slow a thread that polls it.
        let before = cq.activity();
        if before.0 == self.activity.0 {
            cq.try_catch_up();
            self.late += u64::from(cq.activity().1 != before.1);
        }
        let fresh = cq.activity().1.wrapping_sub(self.activity.1);
        (self.activity, self.payloads) =
            ((before.0, self.activity.1.wrapping_add(fresh)), self.payloads + u64::from(fresh));
        while self.payloads > RECENT {
            (self.payloads, self.late) = (self.payloads / 2, self.late / 2);
        }
        self.active_at = if fresh > 0 { now } else { self.active_at };
        let is_waiting_for_us = self.late >= 4 && self.late * 4 > self.payloads;
        if is_waiting_for_us || now - self.active_at > LINGER {
            cq.set_inlining(Inlining::Ending, 0);
            self.ending = Some((
                GracePeriod::of_senders(segment),
                if is_waiting_for_us { now + SHUN } else { now },
            ));
        }
        true
    }
}

impl InlineWatch {
    /// For the progress thread, when a sender asks.
    pub fn watch(&self, object: u32, cq: &CompletionQueue) {
        let mut all = self.0.lock();
        if all.len() >= MAX_WATCHED {
            return cq.set_inlining(Inlining::Off, (now() + LINGER).as_nanos() as u64);
        }
        all.insert(
            object,
            Watched {
                activity: cq.activity(),
                payloads: 0,
                late: 0,
                active_at: now(),
                ending: None,
            },
        );
        cq.set_inlining(Inlining::On, 0);
    }

    /// The progress thread's turn. Returns how long it may sleep.
    pub(super) fn tick(
        &self,
        objects: &Objects,
        segment: &Segment,
        due: &mut Duration,
    ) -> Option<Duration> {
        let mut all = Some(self.0.lock()).filter(|all| !all.is_empty())?;
        let now = now();
        if now >= *due {
            all.retain(|&number, watched| {
                objects.get(number).is_some_and(|object| {
                    object.as_cq().is_some_and(|cq| watched.tick(cq, segment, now))
                })
            });
            *due = now + TICK;
        }
        Some(*due - now)
    }

    pub fn place_all(&self, objects: &Objects) {
        let numbers: Vec<_> = self.0.lock().keys().copied().collect();
        for object in numbers.into_iter().filter_map(|number| objects.get(number)) {
            object.as_cq().inspect(|cq| cq.catch_up());
        }
    }
}
