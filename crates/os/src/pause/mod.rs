//! Holds the process's other threads still for a moment, in a way that they cannot notice.
//!
//! A thread cannot trace its own process. So a *tracer* process is cloned, which shares our memory,
//! stops the threads with ptrace, does the work and lets them go. If it is killed, the work stops
//! before any thread runs again.

mod calls;
mod marks;
#[cfg(target_arch = "x86_64")]
mod tracer;

pub use marks::Marks;

use crate::{maps, now, require, signals};
use rustc_hash::FxHashMap;
use rustix::fd::OwnedFd;
use rustix::fs::{RawDir, SeekFrom};
use std::ffi::CString;
use std::mem::MaybeUninit;
use std::time::Duration;

pub static MARKS: Marks = Marks::new();

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Refusal {
    /// By seccomp or Yama, or for want of support on this architecture.
    Denied,
    /// A debugger or strace has one of the threads.
    Traced,
    /// A thread is in a system call that would show it, or did not stop in time.
    Busy,
    Failed,
}

/// It must neither allocate nor take a lock, as a paused thread may hold any.
pub trait Work {
    fn run(&self);

    /// Called if `run` was killed, while the threads are still held.
    fn rescue(&self) {}
}

/// A thread's wait with a time-out, which starts again from its beginning after each pause.
#[derive(Clone, Copy)]
struct Restarts {
    first: Duration,
    last: Duration,
    /// How often the thread had slept by the last.
    sleeps: u64,
}

/// There must be one in the process.
#[derive(Default)]
pub struct Pauser {
    restarts: FxHashMap<i32, Restarts>,
    /// What to answer, and until when.
    refusal: Option<(Refusal, Duration)>,
}

/// Calls `visit` with each of the process's threads, and does not allocate. The kernel's list may
/// skip some while another exits, so this returns how many there were before it was read.
fn each_thread(
    tasks: &OwnedFd,
    mut visit: impl FnMut(i32) -> Result<(), Refusal>,
) -> Result<usize, Refusal> {
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let links = rustix::fs::fstat(tasks).or(Err(Refusal::Failed))?.st_nlink;
    rustix::fs::seek(tasks, SeekFrom::Start(0)).or(Err(Refusal::Failed))?;
    let mut entries = RawDir::new(tasks, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry.or(Err(Refusal::Failed))?;
        entry
            .file_name()
            .to_str()
            .ok()
            .and_then(|name| name.parse().ok())
            .map_or(Ok(()), &mut visit)?;
    }
    Ok((links as usize).saturating_sub(2))
}

/// The process's threads, if they can be listed between the exits of some.
fn list_threads(tasks: &OwnedFd) -> Result<Vec<i32>, Refusal> {
    for _ in 0..16 {
        let mut listed = Vec::new();
        let count = each_thread(tasks, |thread| {
            listed.push(thread);
            Ok(())
        })?;
        if listed.len() >= count {
            return Ok(listed);
        }
    }
    Err(Refusal::Busy)
}

fn each_line_of(thread: i32, file: &str, mut visit: impl FnMut(&str)) {
    let path = CString::new(format!("/proc/self/task/{thread}/{file}")).unwrap_or_default();
    let _ =
        maps::each_line(&path, |line| str::from_utf8(line).map(&mut visit).map_or(true, |()| true));
}

#[derive(Default)]
struct Status {
    is_alive: bool,
    is_traced: bool,
    /// It waits for a disk or a `vfork`, and the others would wait with it.
    cannot_stop: bool,
    sleeps: u64,
}

impl Status {
    fn of(thread: i32) -> Status {
        let mut status = Status::default();
        each_line_of(thread, "status", |line| match line.split_once(":\t") {
            Some(("State", state)) => {
                status.is_alive = !state.starts_with(['Z', 'X']);
                status.cannot_stop = state.starts_with('D');
            }
            Some(("TracerPid", tracer)) => status.is_traced = tracer != "0",
            Some(("voluntary_ctxt_switches", count)) => status.sleeps = count.parse().unwrap_or(0),
            _ => {}
        });
        status
    }
}

impl Pauser {
    /// Checks that a thread can be stopped now. Says what that would do to its time-out.
    fn inspect(
        &self,
        thread: i32,
        status: &Status,
        call: &calls::Call,
    ) -> Result<Option<Restarts>, Refusal> {
        require(!status.is_traced, Refusal::Traced)?;
        require(!status.cannot_stop, Refusal::Busy)?;
        require(!call.waits_for_all() || MARKS.is_finishing(thread), Refusal::Busy)?;
        let timeout = match call.wait() {
            calls::Wait::Resumes => return Ok(None),
            calls::Wait::StartsAgain(timeout) => timeout,
            calls::Wait::WouldShow => return Err(Refusal::Busy),
        };
        // It slept once for the last pause, and once more in the same call.
        let (now, sleeps) = (now(), status.sleeps);
        let is_same = |old: &&Restarts| sleeps <= old.sleeps + 2 && now - old.last < timeout;
        let first = self.restarts.get(&thread).filter(is_same).map_or(now, |old| old.first);
        // From then on the time-out is left to run out.
        require(now - first <= timeout / 4, Refusal::Busy)?;
        Ok(Some(Restarts { first, last: now, sleeps }))
    }

    /// Runs `work` while no other thread does, but for `spared`, which the caller answers for.
    /// `Failed` leaves it open how much of the work was done.
    pub fn run(&mut self, spared: i32, work: &impl Work) -> Result<(), Refusal> {
        let _undisturbed = (signals::block(), signals::defer_cancellation());
        let spared = [spared, rustix::thread::gettid().as_raw_nonzero().get()];
        let tasks = maps::open(c"/proc/self/task").or(Err(Refusal::Failed))?;
        let mut listed = list_threads(&tasks)?;
        // Otherwise /proc is of another PID namespace.
        require(listed.contains(&spared[1]), Refusal::Denied)?;
        listed.retain(|thread| !spared.contains(thread));
        if listed.is_empty() {
            work.run();
            return Ok(());
        }
        if let Some((refusal, _)) = self.refusal.filter(|&(_, until)| now() < until) {
            return Err(refusal);
        }
        let (mut threads, mut spared, mut restarts) =
            (Vec::new(), spared.to_vec(), FxHashMap::default());
        for thread in listed {
            let (status, mut call) = (Status::of(thread), calls::Call::default());
            if status.is_alive {
                each_line_of(thread, "syscall", |line| call = calls::Call::parse(line));
                restarts.extend(self.inspect(thread, &status, &call)?.map(|found| (thread, found)));
            }
            if status.is_alive { &mut threads } else { &mut spared }.push(thread);
        }
        self.restarts = restarts;
        MARKS.prepare().or(Err(Refusal::Failed))?;
        #[cfg(target_arch = "x86_64")]
        let outcome = tracer::run(&tasks, &threads, &spared, work);
        #[cfg(not(target_arch = "x86_64"))]
        let outcome = Err(Refusal::Denied);
        self.refusal = match outcome {
            Err(Refusal::Denied) => Some((Refusal::Denied, now() + Duration::from_secs(10))),
            // The threads need the marks to stay as they are.
            _ if MARKS.was_aborted() => Some((Refusal::Busy, now() + Duration::from_millis(250))),
            _ => None,
        };
        outcome
    }
}
