//! Gives the core away while polls stay empty, if another task wants it.
//!
//! A thread with a core of its own makes no system call here. Yielding starts when a run of empty
//! polls has been preempted, and stops when nobody takes the core.

use rustix::time::Timespec;
use softhca_os::{preemptions, timestamp};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

/// How many empty polls lie between two looks at the clock: with a core of our own, and without.
const SELDOM: u32 = 1024;
const OFTEN: u32 = 4;
// Times are in nanoseconds.
/// A program that takes longer for each poll has other work.
const SPINNING: u64 = 2000;
/// Losing the core for this long means that a task kept it for a time slice.
const SLICE: u64 = 500_000;
/// Yielding to such a task costs a slice, so we first spin for this long.
const BEFORE_A_SLICE: u64 = 100_000;
/// Being held up for this long may be a preemption. A peer that yields takes no more than the above.
const HELD_UP: u64 = BEFORE_A_SLICE / 2;
/// How many yields lie between two checks that they are taken up.
const ROUND: u32 = 32;

/// One CQ's polls. Relaxed: these are hints, and threads that share a CQ only blur them.
#[derive(Default)]
pub struct Spin {
    /// How many in a row have been empty.
    empty: AtomicU32,
    /// How many more yields there will be, unless a task takes the core. 0 if it is our own.
    yields: AtomicU32,
    /// Whether the last round of them was taken up.
    is_shared: AtomicBool,
    looked_at: AtomicU64,
    /// How long the last `SELDOM` polls took.
    pace: AtomicU64,
    /// When this run of empty polls may yield, and how long the next must spin.
    yield_at: AtomicU64,
    delay: AtomicU64,
    preemptions: AtomicU64,
}

impl Spin {
    #[inline(always)]
    pub fn note_poll(&self, found: usize) {
        let empty = self.empty.load(Relaxed);
        if found > 0 {
            if empty >= SELDOM {
                self.look_for_preemption();
            }
            return self.empty.store(0, Relaxed);
        }
        self.empty.store(empty.wrapping_add(1), Relaxed);
        if empty % OFTEN == OFTEN - 1
            && (self.yields.load(Relaxed) > 0 || empty % SELDOM == SELDOM - 1)
        {
            self.pause(empty + 1);
        }
    }

    /// The time, and how much has passed since the last look.
    fn look(&self) -> (u64, u64) {
        let now = timestamp();
        (now, now.saturating_sub(self.looked_at.swap(now, Relaxed)))
    }

    /// Returns the time since the last look.
    #[cold]
    fn look_for_preemption(&self) -> u64 {
        let passed = self.look().1;
        let is_late = passed > SLICE.min(self.pace.load(Relaxed) + HELD_UP);
        if is_late && self.yields.load(Relaxed) == 0 && self.was_preempted() {
            self.yields.store(ROUND, Relaxed);
        }
        passed
    }

    fn was_preempted(&self) -> bool {
        let count = preemptions();
        self.preemptions.swap(count, Relaxed) != count
    }

    #[cold]
    fn pause(&self, empty: u32) {
        let Some(yields) = self.yields.load(Relaxed).checked_sub(1) else {
            return match empty {
                SELDOM => _ = self.look(),
                _ => self.pace.store(self.look_for_preemption(), Relaxed),
            };
        };
        let ((now, passed), delay) = (self.look(), self.delay.load(Relaxed));
        if empty == OFTEN || passed > u64::from(OFTEN) * SPINNING {
            return self.yield_at.store(now + delay, Relaxed);
        }
        if now < self.yield_at.load(Relaxed) {
            return;
        }
        rustix::thread::sched_yield();
        let (now, away) = self.look();
        let was_taken = (delay > 0 || yields == 0) && self.was_preempted();
        let delay = if away > SLICE {
            BEFORE_A_SLICE
        } else if was_taken {
            0
        } else {
            delay
        };
        self.delay.store(delay, Relaxed);
        self.yield_at.store(now + delay, Relaxed);
        // Between cgroups or sessions, the kernel ignores yields for a slice at a time. It cannot
        // ignore a sleep.
        let naps = yields == 0 && self.is_shared.swap(was_taken, Relaxed) && !was_taken;
        if naps {
            let _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: 1 });
            self.look();
        }
        self.yields.store(if was_taken || naps { ROUND } else { yields }, Relaxed);
    }
}
