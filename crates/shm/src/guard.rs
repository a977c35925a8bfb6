//! How an owner learns that no sender is still using what it has withdrawn.
//!
//! A sender sets an access guard in the target's segment, then checks the QP and keys, then moves
//! bytes, then drops the guard. An owner withdraws a QP or key, then waits out a grace period for
//! the guards that are set. Both do their two steps in sequentially consistent order, so one always
//! sees the other.
//!
//! That costs the sender an atomic instruction. A busy QP takes a reader slot instead, and sets its
//! guard with a plain store. An owner that finds one makes up for the missing fence with a
//! `membarrier`.

use crate::header::SenderState;
use crate::header::{GUARDS, READER_SLOTS};
use crate::segment::Segment;
use crate::shared::Shared;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags};
use rustix::thread::MembarrierCommand;
use softhca_os::atomic::{AtomicU32, AtomicU64, heavy_barrier, light_barrier};
use softhca_os::{now, signals, wait_until};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

/// Its holder must wait for nothing that may itself wait for a grace period.
pub struct AccessGuard<'a> {
    word: &'a AtomicU64,
    count: u32,
}

impl SenderState {
    /// Sets one of the sender's guards, trying `hint` first. Fails if all are taken.
    ///
    /// # Safety
    /// The grace periods of this process, and of the segment's, must cover this sender state.
    #[inline]
    pub unsafe fn guard(&self, hint: usize) -> Option<AccessGuard<'_>> {
        let attempt = |at: usize| {
            let word = &self.guards[at % GUARDS].word;
            let clear = Some(word.load(Relaxed)).filter(|&value| !is_set(value))?;
            let count = (clear as u32).wrapping_add(1);
            word.compare_exchange(clear, GUARD_SET | u64::from(count), SeqCst, Relaxed).ok()?;
            Some(AccessGuard { word, count })
        };
        attempt(hint).or_else(|| (hint + 1..hint + GUARDS).find_map(attempt))
    }
}

impl Drop for AccessGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        // Release: our accesses end before the owner goes on.
        self.word.store(self.count.into(), Release);
    }
}

/// The upper half of a guard that is set, which damage is unlikely to make. The lower half counts
/// how often it has been set.
const GUARD_SET: u64 = 0x9d2c_5681 << 32;

#[inline]
fn is_set(word: u64) -> bool {
    word >> 32 == GUARD_SET >> 32
}

/// Lets this process take reader slots, and lets others take them in it.
pub fn enable_reader_slots(own: &Segment) {
    let works = rustix::thread::membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok();
    own.header().process.barriers.store(works.into(), Relaxed);
}

/// A guard that one user keeps for itself.
pub struct ReaderSlot {
    word: Shared<AtomicU64>,
    count: u32,
    bit: u32,
    taken: Shared<AtomicU32>,
}

impl ReaderSlot {
    /// Both processes must have enabled reader slots.
    ///
    /// # Safety
    /// As for `SenderState::guard`.
    pub unsafe fn take(sender: &Shared<SenderState>) -> Option<ReaderSlot> {
        let free =
            |taken: u32| Some(taken.trailing_ones()).filter(|&bit| bit < READER_SLOTS as u32);
        let taken = sender.project(|sender| &sender.reader_slots);
        let before = taken.fetch_update(SeqCst, SeqCst, |taken| Some(taken | 1 << free(taken)?));
        let bit = free(before.ok()?)?;
        let word = sender.project(|sender| &sender.guards[GUARDS + bit as usize].word);
        Some(ReaderSlot { count: word.load(Relaxed) as u32, word, bit, taken })
    }

    #[inline(always)]
    pub fn guard(&mut self) -> AccessGuard<'_> {
        self.count = self.count.wrapping_add(1);
        let (word, count) = (&*self.word, self.count);
        word.store(GUARD_SET | u64::from(count), Relaxed);
        // Pairs with the barrier in `GracePeriod::include`.
        light_barrier();
        AccessGuard { word, count }
    }
}

impl Drop for ReaderSlot {
    fn drop(&mut self) {
        self.taken.fetch_and(!(1 << self.bit), SeqCst);
    }
}

/// The guards that were set at one moment.
#[derive(Default)]
pub struct GracePeriod {
    /// Each one's sender, its place there and its value.
    seen: Vec<(Shared<SenderState>, usize, u64)>,
    /// When to ask next whether their holders still exist.
    ask_at: Option<Duration>,
    fenced: bool,
}

impl GracePeriod {
    /// Adds the guards of one sender in one segment.
    pub fn include(&mut self, segment: &Segment, sender: u8) {
        let state = &segment.header().sender_states[usize::from(sender)];
        let has_slots = state.reader_slots.load(SeqCst) != 0;
        if has_slots && !std::mem::replace(&mut self.fenced, true) {
            heavy_barrier(MembarrierCommand::GlobalExpedited);
        }
        let used = if has_slots { GUARDS + READER_SLOTS } else { GUARDS };
        let values = state.guards[..used].iter().map(|guard| guard.word.load(SeqCst));
        for (at, value) in values.enumerate().filter(|seen| is_set(seen.1)) {
            self.seen.push((segment.sender_state(sender), at, value));
        }
    }

    /// The guards of everyone who is at work in `segment`.
    pub fn of_senders(segment: &Segment) -> GracePeriod {
        let mut grace = GracePeriod::default();
        segment.header().senders.iter().for_each(|sender| grace.include(segment, sender));
        grace
    }

    pub fn is_over(&mut self) -> bool {
        const ASK_EVERY: Duration = Duration::from_secs(1);
        self.seen.retain(|(sender, at, value)| sender.guards[*at].word.load(SeqCst) == *value);
        // The service clears a dead sender's guards, unless it has died too.
        if !self.seen.is_empty() && now() > *self.ask_at.get_or_insert_with(|| now() + ASK_EVERY) {
            self.ask_at = None;
            self.seen.retain(|(sender, ..)| !has_exited(sender.pid.load(Relaxed)));
        }
        self.seen.is_empty()
    }

    /// Gives up after `limit`, and says whether it is over.
    pub fn wait_for(&mut self, limit: Duration) -> bool {
        wait_until(limit, || self.is_over())
    }

    /// Waits for as long as a sender is stopped inside a copy.
    pub fn wait(mut self) {
        self.wait_for(Duration::MAX);
    }
}

fn has_exited(pid: u32) -> bool {
    let _uncancellable = signals::defer_cancellation();
    let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) else { return false };
    match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => {
            rustix::event::poll(
                &mut [PollFd::new(&process, PollFlags::IN)],
                Some(&Timespec::default()),
            ) == Ok(1)
        }
        Err(errno) => errno == Errno::SRCH,
    }
}

/// Keeps senders out of a process until it is dropped.
pub struct Pause<'a>(&'a Segment);

impl Pause<'_> {
    /// Senders that are already inside must still be waited for.
    pub fn begin(segment: &Segment) -> (Pause<'_>, GracePeriod) {
        segment.header().process.pause(true);
        (Pause(segment), GracePeriod::of_senders(segment))
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.header().process.pause(false);
    }
}
