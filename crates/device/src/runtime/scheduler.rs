//! The QPs that have work left over from their doorbell.
//!
//! Any thread that polls a CQ gives them a turn. The progress thread steps in only when nobody
//! does.

use super::objects::Object;
use crate::engines::Status;
use parking_lot::Mutex;
use softhca_os::now;
use softhca_shm::Segment;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// How many QPs one poll gives a turn.
const TURNS: usize = 4;
const POLLS_PER_TIMER_CHECK: u32 = 256;
// How long the progress thread sleeps.
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(4);
const WHILE_POLLED: Duration = Duration::from_millis(1);
/// How often it makes sure that polls have been enough for every QP to check its timer.
const ROUND: Duration = Duration::from_millis(4);
/// It keeps looking for this many ticks after the last wait, so that the next need not wake it.
const LINGER: u32 = 16;

/// How long the progress thread sleeps when the program has polled for `ticks` in a row. Each tick
/// may take the program's CPU, so they grow rarer.
pub fn pause_while_polled(ticks: u32) -> Duration {
    (WHILE_POLLED * (1 + ticks / 32)).min(LONGEST_SLEEP)
}

#[derive(Default)]
struct List {
    /// Object numbers, in the order of their turns. One whose QP has gone is skipped.
    qps: VecDeque<u32>,
    /// By object number: the QP, and whether the number is in `qps`.
    places: Vec<(Option<Arc<dyn Object>>, bool)>,
    /// Whether the progress thread will look again without being woken.
    ticking: bool,
    /// Whether a QP has joined since it last looked.
    joined: bool,
}

impl List {
    fn push(&mut self, object: u32, qp: Arc<dyn Object>) {
        let (place, is_queued) = &mut self.places[object as usize];
        *place = Some(qp);
        if !std::mem::replace(is_queued, true) {
            self.qps.push_back(object);
        }
    }
}

pub struct Scheduler {
    // Relaxed: these are hints, and the list has its own lock.
    any: AtomicBool,
    /// Whether any is waiting for more than a time-out.
    urgent: AtomicBool,
    /// Whether the next poll should give every QP a turn.
    overdue: AtomicBool,
    polls: AtomicU32,
    list: Mutex<List>,
    segment: Arc<Segment>,
}

/// The progress thread's memory between ticks.
#[derive(Default)]
pub struct Pacing {
    polls: u32,
    sleep: Duration,
    idle_ticks: u32,
    polled_ticks: u32,
    /// When this round ends, and the count of polls at its start.
    round: (Duration, u32),
}

impl Scheduler {
    pub fn new(segment: Arc<Segment>) -> Scheduler {
        let (any, urgent, overdue, polls, list) = Default::default();
        Scheduler { any, urgent, overdue, polls, list, segment }
    }

    /// Makes room for an object, so that `add` will not allocate.
    pub fn reserve(&self, object: u32) {
        let List { qps, places, .. } = &mut *self.list.lock();
        places.resize(places.len().max(object as usize + 1), (None, false));
        qps.reserve(places.len() - qps.len());
    }

    /// `sleeper` says that the program may well block now instead of polling.
    #[cold]
    pub fn add(&self, object: u32, qp: Arc<dyn Object>, sleeper: bool) {
        let mut list = self.list.lock();
        list.push(object, qp);
        list.joined = true;
        self.any.store(true, Relaxed);
        if !std::mem::replace(&mut list.ticking, true) || sleeper {
            drop(list);
            self.segment.wake();
        }
    }

    /// Notes that a listed QP needs its turn soon.
    pub fn hurry(&self) {
        self.urgent.store(true, Relaxed);
    }

    pub fn remove(&self, object: u32) {
        self.list.lock().places[object as usize].0 = None;
    }

    /// For the progress thread: attends to an object at the next tick, because it was locked.
    pub fn interrupt_again(&self, object: u32) {
        self.segment.header().interrupt(object);
        let mut list = self.list.lock();
        (list.ticking, list.joined) = (true, true);
    }

    #[inline]
    pub fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    /// Called by a poll that found nothing.
    pub fn help(&self) {
        if self.any.load(Relaxed) {
            let polls = self.polls.load(Relaxed).wrapping_add(1);
            self.polls.store(polls, Relaxed);
            if self.overdue.load(Relaxed) {
                self.overdue.store(false, Relaxed);
                self.take_turns(usize::MAX);
            } else if self.urgent.load(Relaxed) || polls.is_multiple_of(POLLS_PER_TIMER_CHECK) {
                self.take_turns(TURNS);
            }
        }
    }

    /// Called when a CQ is armed: the polling is probably about to stop.
    pub fn hand_over(&self) {
        if self.any() && self.urgent.load(Relaxed) {
            self.segment.wake();
        }
    }

    pub fn serve_urgent(&self) {
        if self.urgent.load(Relaxed) {
            self.take_turns(usize::MAX);
        }
    }

    /// Says whether any QP could go on at once.
    #[inline(never)]
    pub fn take_turns(&self, most: usize) -> bool {
        let (mut list, mut eager) = (self.list.lock(), false);
        if most >= list.qps.len() {
            self.urgent.store(false, Relaxed);
        }
        for _ in 0..most.min(list.qps.len()) {
            let Some(object) = list.qps.pop_front() else { break };
            let (Some(qp), _) = std::mem::take(&mut list.places[object as usize]) else { continue };
            // Others can add QPs meanwhile, and a QP's turn takes its locks.
            let status = parking_lot::MutexGuard::unlocked(&mut list, || qp.take_turn());
            eager |= status == Status::Yielded;
            if status > Status::AwaitingAck {
                self.hurry();
            }
            if status != Status::Idle {
                list.push(object, qp);
                if !std::mem::replace(&mut list.ticking, true) {
                    self.segment.wake();
                }
            }
        }
        self.any.store(!list.qps.is_empty(), Relaxed);
        eager
    }

    /// Whether a round has ended in which the program polled too seldom to reach every QP.
    fn is_neglected(&self, pacing: &mut Pacing) -> bool {
        let now = now();
        if now < pacing.round.0 {
            return false;
        }
        let (_, before) = std::mem::replace(&mut pacing.round, (now + ROUND, pacing.polls));
        let checks = pacing.polls.wrapping_sub(before) / POLLS_PER_TIMER_CHECK;
        (checks as usize) * TURNS < self.list.lock().qps.len()
    }

    /// The progress thread's turn. Returns how long it should sleep.
    pub fn tick(&self, pacing: &mut Pacing, woken: bool) -> Option<Duration> {
        let polls = self.polls.load(Relaxed);
        let polled = std::mem::replace(&mut pacing.polls, polls) != polls;
        pacing.polled_ticks = if polled { pacing.polled_ticks.saturating_add(1) } else { 0 };
        if polled && !woken {
            if self.is_neglected(pacing) {
                self.overdue.store(true, Relaxed);
            }
            pacing.idle_ticks = 0;
            return Some(pause_while_polled(pacing.polled_ticks));
        }
        let eager = self.any.load(Relaxed) && self.take_turns(usize::MAX);
        let mut list = self.list.lock();
        let joined = std::mem::take(&mut list.joined);
        if list.qps.is_empty() {
            pacing.idle_ticks = if joined { 0 } else { pacing.idle_ticks.saturating_add(1) };
            list.ticking &= pacing.idle_ticks < LINGER;
            return list.ticking.then_some(WHILE_POLLED);
        }
        if !self.urgent.load(Relaxed) {
            return Some(WHILE_POLLED);
        }
        pacing.sleep = if joined || eager {
            SHORTEST_SLEEP
        } else {
            (2 * pacing.sleep).clamp(SHORTEST_SLEEP, LONGEST_SLEEP)
        };
        Some(if eager { Duration::ZERO } else { pacing.sleep })
    }
}
