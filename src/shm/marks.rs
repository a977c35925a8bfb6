//! How an owner learns that no sender is still using what it has withdrawn.
//!
//! A sender sets a mark in the target's segment, then checks the QP and keys, then moves bytes, then
//! clears the mark. An owner withdraws a QP or key, then waits for the marks that are set. Both do
//! their two steps in sequentially consistent order, so one always sees the other.
//!
//! That costs the sender an atomic instruction. A busy QP leases a mark instead and sets it with a
//! plain store, and an owner that finds a lease makes up for the missing fence with a `membarrier`.

use super::segment::Segment;
use crate::sys::lock::{Backoff, wait_instead_of_barrier};
use crate::sys::{Errno, now};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};
use rustix::thread::{MembarrierCommand, membarrier};
use softhca_control::atomic::{AtomicU64, compiler_fence};
use softhca_control::segment::{Gate, LEASES, MARK_SET, MARKS, Row, is_set};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

/// A mark that is set. Its holder must wait for nothing that may itself wait for marks.
pub struct Mark {
    word: NonNull<AtomicU64>,
    count: u32,
}

// SAFETY: it is a reference to an atomic.
unsafe impl Send for Mark {}

impl Mark {
    /// Sets one of the row's marks, trying `hint` first. Fails if all are taken.
    ///
    /// # Safety
    /// The row must stay mapped until the mark is dropped.
    #[inline]
    pub unsafe fn set(row: &Row, hint: usize) -> Option<Mark> {
        let attempt = |at: usize| {
            let word = &row.marks[at % MARKS].0;
            let clear = Some(word.load(Relaxed)).filter(|&value| !is_set(value))?;
            let count = (clear as u32).wrapping_add(1);
            word.compare_exchange(clear, MARK_SET | u64::from(count), SeqCst, Relaxed).ok()?;
            Some(Mark { word: word.into(), count })
        };
        attempt(hint).or_else(|| (hint + 1..hint + MARKS).find_map(attempt))
    }
}

impl Drop for Mark {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the promise made to `set`. Release: our accesses end before the owner goes on.
        unsafe { self.word.as_ref() }.store(self.count.into(), Release);
    }
}

/// Lets this node lease marks, and lets others lease marks in it.
pub fn enable_leases(own: &Segment) {
    let works = membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok();
    own.header().gate.barriers.store(works.into(), Relaxed);
}

/// A mark that one user keeps for itself.
pub struct Lease {
    word: NonNull<AtomicU64>,
    gate: NonNull<Gate>,
    count: u32,
    bit: u32,
    sender: u8,
    segment: Arc<Segment>,
}

// SAFETY: it is a reference to an atomic in a segment that it keeps.
unsafe impl Send for Lease {}

impl Lease {
    /// Both nodes must have enabled leases.
    pub fn take(segment: &Arc<Segment>, sender: u8) -> Option<Lease> {
        let row = &segment.header().rows[usize::from(sender)];
        let free = |taken: u32| Some(taken.trailing_ones()).filter(|&bit| bit < LEASES as u32);
        let bit = free(
            row.leases
                .fetch_update(SeqCst, SeqCst, |taken| Some(taken | 1 << free(taken)?))
                .ok()?,
        )?;
        let word = &row.marks[MARKS + bit as usize].0;
        Some(Lease {
            word: word.into(),
            gate: (&segment.header().gate).into(),
            count: word.load(Relaxed) as u32,
            bit,
            sender,
            segment: segment.clone(),
        })
    }

    #[inline(always)]
    pub fn gate(&self) -> &Gate {
        // SAFETY: we keep the segment.
        unsafe { self.gate.as_ref() }
    }

    /// # Safety
    /// The mark must be dropped before the lease, and before this is called again.
    #[inline(always)]
    pub unsafe fn set(&mut self) -> Mark {
        self.count = self.count.wrapping_add(1);
        // SAFETY: we keep the segment.
        unsafe { self.word.as_ref() }.store(MARK_SET | u64::from(self.count), Relaxed);
        // `Grace::include` makes this a full fence when it matters.
        compiler_fence(SeqCst);
        Mark { word: self.word, count: self.count }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.segment.header().rows[usize::from(self.sender)]
            .leases
            .fetch_and(!(1 << self.bit), SeqCst);
    }
}

struct Seen {
    segment: Arc<Segment>,
    sender: u8,
    at: usize,
    value: u64,
}

/// The marks that were set at one moment.
#[derive(Default)]
pub struct Grace {
    seen: Vec<Seen>,
    /// When to ask next whether their holders still exist.
    ask_at: Option<u64>,
    fenced: bool,
}

impl Grace {
    /// Adds the marks of one sender in one segment.
    pub fn include(&mut self, segment: &Arc<Segment>, sender: u8) {
        let row = &segment.header().rows[usize::from(sender)];
        let leased = row.leases.load(SeqCst) != 0;
        if leased
            && !std::mem::replace(&mut self.fenced, true)
            && membarrier(MembarrierCommand::GlobalExpedited).is_err()
        {
            wait_instead_of_barrier();
        }
        for (at, mark) in
            row.marks.iter().enumerate().take(if leased { MARKS + LEASES } else { MARKS })
        {
            let value = mark.0.load(SeqCst);
            if is_set(value) {
                self.seen.push(Seen { segment: segment.clone(), sender, at, value });
            }
        }
    }

    /// The marks of everyone who is at work in `segment`.
    pub fn of_senders(segment: &Arc<Segment>) -> Grace {
        let mut grace = Grace::default();
        for sender in segment.header().senders.iter() {
            grace.include(segment, sender);
        }
        grace
    }

    pub fn is_over(&mut self) -> bool {
        self.seen.retain(|seen| seen.row().marks[seen.at].0.load(SeqCst) == seen.value);
        // The service clears a dead sender's marks, unless it has died too.
        if !self.seen.is_empty()
            && now() > *self.ask_at.get_or_insert_with(|| now() + 1_000_000_000)
        {
            self.ask_at = None;
            self.seen.retain(|seen| !has_exited(seen.row().pid.load(Relaxed)));
        }
        self.seen.is_empty()
    }

    /// Gives up at `deadline`, and says whether it is over.
    pub fn wait_until(&mut self, deadline: u64) -> bool {
        let mut backoff = Backoff::default();
        while !self.is_over() {
            if now() >= deadline {
                return false;
            }
            backoff.wait();
        }
        true
    }

    /// Waits for as long as a sender is stopped inside a copy.
    pub fn wait(mut self) {
        self.wait_until(u64::MAX);
    }
}

impl Seen {
    fn row(&self) -> &Row {
        &self.segment.header().rows[usize::from(self.sender)]
    }
}

fn has_exited(pid: u32) -> bool {
    let _uncancellable = softhca_control::signals::defer_cancellation();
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

/// Keeps senders out of a node until it is dropped.
pub struct Pause<'a>(&'a Segment);

impl Pause<'_> {
    /// Senders that are already inside must still be waited for.
    pub fn begin(segment: &Arc<Segment>) -> (Pause<'_>, Grace) {
        segment.header().gate.pause(true);
        (Pause(segment), Grace::of_senders(segment))
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.header().gate.pause(false);
    }
}
