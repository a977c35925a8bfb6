//! The QPs that have work left over from their doorbell.
//!
//! Any thread that polls a CQ gives them a turn. The progress thread steps in only when nobody
//! does. A QP that waits for packets or for its flow's window costs nothing until its timer runs
//! out or its waker is called.

use super::objects::Objects;
use crate::engines::Status;
use parking_lot::{Mutex, MutexGuard};
use softhca_os::{now, timestamp};
use softhca_shm::Segment;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::task::{Wake, Waker};
use std::time::Duration;

/// How many waiting QPs one poll gives a turn, and how many that have been woken.
const TURNS: usize = 4;
const WOKEN_TURNS: usize = 256;
// How long the progress thread sleeps.
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
pub const LONGEST_SLEEP: Duration = Duration::from_millis(4);
const WHILE_POLLED: Duration = Duration::from_millis(1);
/// How often it makes sure that polls have been enough for every waiting QP to have a turn.
const ROUND: Duration = Duration::from_millis(4);
/// It keeps looking for this many ticks after the last wait, so that the next need not wake it.
const LINGER: u32 = 16;
/// A timer that is no longer needed keeps it ticking for no longer than this.
const LONGEST_TIMER: Duration = Duration::from_millis(250);

/// How long the progress thread sleeps when the program has polled for `ticks` in a row. Each tick
/// may take the program's CPU, so they grow rarer.
pub fn pause_while_polled(ticks: u32) -> Duration {
    (WHILE_POLLED * (1 + ticks / 32)).min(LONGEST_SLEEP)
}

/// Object numbers, each at most once, in the order of their turns.
#[derive(Default)]
struct Queue {
    objects: VecDeque<u32>,
    is_queued: Vec<bool>,
}

impl Queue {
    fn reserve(&mut self, count: usize) {
        self.is_queued.resize(count, false);
        self.objects.reserve(count - self.objects.len());
    }

    fn push(&mut self, object: u32) {
        if !std::mem::replace(&mut self.is_queued[object as usize], true) {
            self.objects.push_back(object);
        }
    }

    fn pop(&mut self) -> Option<u32> {
        self.objects.pop_front().inspect(|&object| self.is_queued[object as usize] = false)
    }

    fn len(&self) -> usize {
        self.objects.len()
    }
}

/// A number may outlast its QP. The next object to have it then gets a turn that it does not need.
#[derive(Default)]
struct Lists {
    /// Those that must look again and again.
    waiting: Queue,
    /// Those that have been woken for one turn.
    woken: Queue,
    timers: BTreeSet<(Duration, u32)>,
    /// By object number: its place in `timers`.
    due: Vec<Option<Duration>>,
    /// Whether the progress thread will look again without being woken.
    ticking: bool,
    /// Whether a QP has joined since it last looked.
    joined: bool,
}

pub struct Scheduler {
    // Relaxed: these are hints, and the lists have their own lock.
    any: AtomicBool,
    /// Whether any is waiting for more than a timer.
    urgent: AtomicBool,
    any_woken: AtomicBool,
    /// The `timestamp` of the first timer.
    first_due: AtomicU64,
    /// Whether the next poll should give every waiting QP a turn.
    overdue: AtomicBool,
    polls: AtomicU32,
    /// No other lock is taken under it.
    lists: Mutex<Lists>,
    objects: Arc<Objects>,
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

struct QpWaker(Arc<Scheduler>, u32);

impl Wake for QpWaker {
    fn wake(self: Arc<Self>) {
        self.0.join(false, |lists| lists.woken.push(self.1));
    }
}

impl Scheduler {
    pub fn new(segment: Arc<Segment>, objects: Arc<Objects>) -> Arc<Scheduler> {
        let (any, urgent, any_woken, overdue, polls, lists) = Default::default();
        let first_due = u64::MAX.into();
        Arc::new(Scheduler {
            any,
            urgent,
            any_woken,
            first_due,
            overdue,
            polls,
            lists,
            objects,
            segment,
        })
    }

    /// Makes room for an object, so that `add` will not allocate.
    pub fn reserve(&self, object: u32) {
        let Lists { waiting, woken, due, .. } = &mut *self.lists.lock();
        due.resize(due.len().max(object as usize + 1), None);
        [waiting, woken].into_iter().for_each(|queue| queue.reserve(due.len()));
    }

    /// What gives an object one turn.
    pub fn waker(self: &Arc<Self>, object: u32) -> Waker {
        Arc::new(QpWaker(self.clone(), object)).into()
    }

    fn publish(&self, Lists { waiting, woken, timers, .. }: &Lists) {
        let urgent = waiting.len() + woken.len() > 0;
        self.urgent.store(urgent, Relaxed);
        self.any_woken.store(woken.len() > 0, Relaxed);
        self.any.store(urgent || !timers.is_empty(), Relaxed);
        self.first_due
            .store(timers.first().map_or(u64::MAX, |first| first.0.as_nanos() as u64), Relaxed);
    }

    fn join(&self, sleeper: bool, enter: impl FnOnce(&mut Lists)) {
        let mut lists = self.lists.lock();
        enter(&mut lists);
        lists.joined = true;
        self.publish(&lists);
        if !std::mem::replace(&mut lists.ticking, true) || sleeper {
            drop(lists);
            self.segment.wake();
        }
    }

    /// `sleeper` says that the program may well block now instead of polling.
    #[cold]
    pub fn add(&self, object: u32, sleeper: bool) {
        self.join(sleeper, |lists| lists.waiting.push(object));
    }

    /// Gives an object a turn at `time` or earlier.
    pub fn set_timer(&self, object: u32, time: Duration) {
        let time = time.min(now() + LONGEST_TIMER);
        self.join(false, |Lists { timers, due, .. }| {
            let due = &mut due[object as usize];
            if due.is_none_or(|due| time < due) {
                due.replace(time).map(|later| timers.remove(&(later, object)));
                timers.insert((time, object));
            }
        });
    }

    /// For the progress thread: attends to an object at the next tick, because it was locked.
    pub fn interrupt_again(&self, object: u32) {
        self.segment.header().interrupt(object);
        let mut lists = self.lists.lock();
        (lists.ticking, lists.joined) = (true, true);
    }

    #[inline]
    pub fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    /// Called by a poll that found nothing.
    pub fn help(&self) {
        if self.any.load(Relaxed) {
            self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
            if self.overdue.load(Relaxed) {
                self.overdue.store(false, Relaxed);
                self.take_turns(usize::MAX);
            } else if self.urgent.load(Relaxed) {
                self.take_turns(TURNS);
            }
        }
    }

    /// Called when a CQ is armed: the polling is probably about to stop.
    pub fn hand_over(&self) {
        if self.urgent.load(Relaxed) {
            self.segment.wake();
        }
    }

    pub fn is_urgent(&self) -> bool {
        self.urgent.load(Relaxed)
    }

    pub fn serve_urgent(&self) {
        if self.is_urgent() {
            self.take_turns(usize::MAX);
        }
    }

    pub fn serve_woken(&self) {
        if self.any_woken.load(Relaxed) {
            self.take_turns(0);
        }
    }

    /// The time, if a timer has run out.
    pub fn has_expired(&self) -> Option<Duration> {
        let first = Some(self.first_due.load(Relaxed)).filter(|&first| first != u64::MAX)?;
        Some(timestamp()).filter(|&now| first <= now).map(Duration::from_nanos)
    }

    /// Wakes the QPs whose timers had run out by `time`.
    pub fn expire(&self, time: Duration) {
        let lists = &mut *self.lists.lock();
        while let Some(&(_, object)) = lists.timers.first().filter(|first| first.0 <= time) {
            lists.timers.pop_first();
            lists.due[object as usize] = None;
            lists.woken.push(object);
        }
        self.publish(lists);
    }

    /// Says whether the QP could go on at once.
    fn give_turn(&self, lists: &mut MutexGuard<Lists>, object: u32) -> bool {
        // Others can add QPs meanwhile, and a QP's turn takes its locks.
        let status = MutexGuard::unlocked(lists, || {
            self.objects.get(object).map_or(Status::Idle, |qp| qp.take_turn())
        });
        if status > Status::AwaitingAck {
            lists.waiting.push(object);
            if !std::mem::replace(&mut lists.ticking, true) {
                self.segment.wake();
            }
        }
        status == Status::Yielded
    }

    /// Serves up to `most` of the waiting QPs, and the woken ones. Says whether any could go on.
    #[inline(never)]
    pub fn take_turns(&self, most: usize) -> bool {
        let (mut lists, mut eager) = (self.lists.lock(), false);
        for _ in 0..most.min(lists.waiting.len()) {
            let Some(object) = lists.waiting.pop() else { break };
            eager |= self.give_turn(&mut lists, object);
        }
        for _ in 0..WOKEN_TURNS {
            let Some(object) = lists.woken.pop() else { break };
            eager |= self.give_turn(&mut lists, object);
        }
        self.publish(&lists);
        eager || lists.woken.len() > 0
    }

    /// Whether a round has ended in which the program polled too seldom to reach every QP.
    fn is_neglected(&self, pacing: &mut Pacing) -> bool {
        let now = now();
        if now < pacing.round.0 {
            return false;
        }
        let (_, before) = std::mem::replace(&mut pacing.round, (now + ROUND, pacing.polls));
        (pacing.polls.wrapping_sub(before) as usize) * TURNS < self.lists.lock().waiting.len()
    }

    /// Whether the program has polled since the last tick.
    pub fn is_polled(&self, pacing: &Pacing) -> bool {
        self.polls.load(Relaxed) != pacing.polls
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
        let eager = self.urgent.load(Relaxed) && self.take_turns(usize::MAX);
        let mut lists = self.lists.lock();
        let joined = std::mem::take(&mut lists.joined);
        if !self.any() {
            pacing.idle_ticks = if joined { 0 } else { pacing.idle_ticks.saturating_add(1) };
            lists.ticking &= pacing.idle_ticks < LINGER;
            return lists.ticking.then_some(WHILE_POLLED);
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
