//! How an owner learns that no sender is still using what it has withdrawn.
//!
//! A sender sets a mark in the target's segment, then checks the QP and keys, then moves bytes, then
//! clears the mark. An owner withdraws a QP or key, then waits for the marks that are set. Both do
//! their two steps in sequentially consistent order, so one always sees the other.

use super::segment::Segment;
use crate::sys::lock::Backoff;
use crate::sys::{Errno, now};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};
use softhca_control::segment::{MARKS, Row};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

/// A mark that is set. Its holder must wait for nothing that may itself wait for marks.
pub struct Mark {
    word: NonNull<AtomicU32>,
    cleared: u32,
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
            let clear = word.load(Relaxed) & !1;
            word.compare_exchange(clear, clear + 1, SeqCst, Relaxed).ok()?;
            Some(Mark { word: word.into(), cleared: clear.wrapping_add(2) })
        };
        attempt(hint).or_else(|| (hint + 1..hint + MARKS).find_map(attempt))
    }
}

impl Drop for Mark {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the promise made to `set`. Release: our accesses end before the owner goes on.
        unsafe { self.word.as_ref() }.store(self.cleared, Release);
    }
}

struct Seen {
    segment: Arc<Segment>,
    sender: u8,
    at: usize,
    value: u32,
}

/// The marks that were set at one moment.
#[derive(Default)]
pub struct Grace {
    seen: Vec<Seen>,
    /// When to ask next whether their holders still exist.
    ask_at: Option<u64>,
}

impl Grace {
    /// Adds the marks of one sender in one segment.
    pub fn include(&mut self, segment: &Arc<Segment>, sender: u8) {
        for (at, mark) in segment.header().rows[usize::from(sender)].marks.iter().enumerate() {
            let value = mark.0.load(SeqCst);
            if value & 1 != 0 {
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
        segment.header().gate.paused.fetch_add(1, SeqCst);
        (Pause(segment), Grace::of_senders(segment))
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.header().gate.paused.fetch_sub(1, SeqCst);
    }
}
