//! The tracer, and its parent the *keeper*.
//!
//! A tracer's threads are let go when it exits. The keeper traces the tracer, so that one that is
//! killed stops just before that, and its work can be rescued.
//!
//! Both share the memory and the thread-local storage of the caller, which sleeps meanwhile. They
//! allocate nothing, and the keeper leaves errno alone.

use super::{MARKS, Refusal, Work, calls, each_thread};
use crate::mapping::Mapping;
use crate::{now, require, wait_until};
use libc::*;
use rustix::fd::OwnedFd;
use rustix::io::Errno;
use rustix::thread::futex;
use std::cell::Cell;
use std::io::{Cursor, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

const STACK: usize = 128 << 10;
/// How long the threads have to stop, and the whole pause to end.
const STOP_WAIT: Duration = Duration::from_millis(200);
const PAUSE_LIMIT: futex::Timespec = futex::Timespec { tv_sec: 30, tv_nsec: 0 };
/// Makes the kernel repeat a call, unless a signal handler runs. From Linux's errno.h.
const ERESTARTNOHAND: i64 = 514;

/// Returns a negative errno on failure.
///
/// # Safety
/// The arguments must be valid for the call.
unsafe fn raw(call: c_long, [a, b, c, d]: [usize; 4]) -> isize {
    let result;
    // SAFETY: the caller's promise.
    unsafe {
        std::arch::asm!("syscall", inlateout("rax") call as isize => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") 0, out("rcx") _, out("r11") _, options(nostack));
    }
    result
}

/// A request whose data is a number.
fn trace(request: c_uint, task: i32, data: c_int) -> isize {
    // SAFETY: no memory is involved.
    unsafe { raw(SYS_ptrace, [request as usize, task as usize, 0, data as usize]) }
}

/// The `si_code` and `si_status` of a task that has stopped or ended.
fn wait(task: i32, flags: c_int) -> Option<(c_int, c_int)> {
    // SAFETY: the kernel fills in plain data.
    unsafe {
        let (mut info, flags): (siginfo_t, _) = (std::mem::zeroed(), flags | WEXITED | __WALL);
        match raw(
            SYS_waitid,
            [P_PID as usize, task as usize, &raw mut info as usize, flags as usize],
        ) {
            0 => (info.si_pid() != 0).then(|| (info.si_code, info.si_status())),
            _ => Some((CLD_EXITED, 0)),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// With whether it had been marked before.
    Interrupted(bool),
    /// With the signal that it was about to take, or 0.
    Stopped(c_int),
    Gone,
}

struct Job<'a> {
    tasks: &'a OwnedFd,
    threads: &'a [i32],
    spared: &'a [i32],
    work: &'a dyn Work,
    stacks: Mapping,
    /// It has room for all that it will hold.
    held: Cell<Vec<(i32, State)>>,
    outcome: Cell<Result<(), Refusal>>,
    /// As `Marks::tracer`.
    keeper: AtomicU32,
    is_kept: AtomicBool,
    is_working: AtomicBool,
}

/// Undoes the EINTR of a thread that has stopped. Says whether its call may have moved too little.
fn repair(thread: i32) -> bool {
    // SAFETY: these requests take a `user_regs_struct`.
    unsafe {
        let mut registers: user_regs_struct = std::mem::zeroed();
        let access = |request: c_uint, at: *mut user_regs_struct| {
            raw(SYS_ptrace, [request as usize, thread as usize, 0, at as usize])
        };
        access(PTRACE_GETREGS, &mut registers);
        let (call, result) = (registers.orig_rax as c_long, registers.rax as i64);
        if result == -i64::from(EINTR) && calls::can_restart(call) {
            registers.rax = -ERESTARTNOHAND as u64;
            access(PTRACE_SETREGS, &mut registers);
        }
        result > 0 && calls::can_fall_short(call)
    }
}

/// Notes the threads that have stopped since the last look, and says whether all have.
fn have_stopped(held: &mut [(i32, State)]) -> bool {
    for (thread, state) in &mut *held {
        let State::Interrupted(was_marked) = *state else { continue };
        // The stop is left uncollected: its signal would be lost if we were killed.
        match wait(*thread, WNOHANG | WNOWAIT) {
            None => {}
            Some((CLD_TRAPPED, status)) => {
                MARKS.set(*thread, repair(*thread) || was_marked);
                *state = State::Stopped(if status >> 8 == 0 { status } else { 0 });
            }
            Some(_) => *state = (wait(*thread, WNOHANG), State::Gone).1,
        }
    }
    !held.iter().any(|thread| matches!(thread.1, State::Interrupted(_)))
}

impl Job<'_> {
    /// Such a thread has let go of its memory, and so has no executable.
    fn is_exiting(&self, thread: i32) -> bool {
        let mut path = Cursor::new([0; 16]);
        let _ = write!(path, "{thread}/exe");
        let path = &path.get_ref()[..path.position() as usize];
        let found = rustix::fs::readlinkat_raw(self.tasks, path, &mut [0u8; 1]);
        matches!(found, Err(Errno::NOENT | Errno::SRCH))
    }

    fn seize(&self, held: &mut Vec<(i32, State)>, thread: i32) -> Result<(), Refusal> {
        require(held.len() < held.capacity(), Refusal::Busy)?;
        match -trace(PTRACE_SEIZE, thread, 0) as c_int {
            0 => {}
            ESRCH => return Ok(()),
            _ if self.is_exiting(thread) => {
                held.push((thread, State::Gone));
                return Ok(());
            }
            _ if held.iter().all(|old| old.1 == State::Gone) => return Err(Refusal::Denied),
            _ => return Err(Refusal::Busy),
        }
        MARKS.is_unrepaired.store(true, SeqCst);
        held.push((thread, State::Interrupted(MARKS.set(thread, true))));
        trace(PTRACE_INTERRUPT, thread, 0);
        Ok(())
    }

    /// The main thread is traced for the least time: while it is, signals that the process ignores
    /// are queued, and would wake another thread.
    fn stop_all(&self, held: &mut Vec<(i32, State)>) -> Result<(), Refusal> {
        self.threads.iter().rev().try_for_each(|&thread| self.seize(held, thread))?;
        let deadline = now() + STOP_WAIT;
        loop {
            require(wait_until(STOP_WAIT, || have_stopped(held)), Refusal::Busy)?;
            // Any of them may have started a thread, and that one another before it exited.
            let mut still = 0;
            let count = each_thread(self.tasks, |thread| {
                if !self.spared.contains(&thread) && held.iter().all(|old| old.0 != thread) {
                    return self.seize(held, thread);
                }
                still += 1;
                Ok(())
            })?;
            if still == count {
                return Ok(());
            }
            require(now() < deadline, Refusal::Busy)?;
        }
    }

    fn be_tracer(&self) {
        wait_until(Duration::MAX, || self.is_kept.load(SeqCst) || self.keeper.load(SeqCst) == 0);
        // Only the caller may free it.
        let mut held = std::mem::ManuallyDrop::new(self.held.take());
        let outcome = self.stop_all(&mut held);
        let is_repaired = wait_until(STOP_WAIT, || have_stopped(&mut held));
        MARKS.is_unrepaired.store(!is_repaired, SeqCst);
        if outcome.is_ok() {
            self.is_working.store(true, SeqCst);
            if catch_unwind(AssertUnwindSafe(|| self.work.run())).is_err() {
                return;
            }
            self.is_working.store(false, SeqCst);
        }
        self.outcome.set(outcome);
        for &(thread, state) in held.iter().rev() {
            if let State::Stopped(signal) = state {
                trace(PTRACE_DETACH, thread, signal);
            }
        }
        self.held.set(std::mem::ManuallyDrop::into_inner(held));
    }

    fn be_keeper(&self) {
        // A seccomp filter may kill for ptrace. Before Linux 5.16 a core dump would end the program
        // too.
        let no_core = rustix::process::Rlimit { current: Some(1), maximum: Some(1) };
        let _ = rustix::process::setrlimit(rustix::process::Resource::Core, no_core);
        trace(PTRACE_CONT, 0, 0);
        let Some(tracer) = self.spawn(1, &MARKS.tracer) else { return };
        if trace(PTRACE_SEIZE, tracer, PTRACE_O_TRACEEXIT) != 0 {
            self.outcome.set(Err(Refusal::Denied));
            // SAFETY: it is our child.
            unsafe { raw(SYS_kill, [tracer as usize, SIGKILL as usize, 0, 0]) };
        } else {
            self.is_kept.store(true, SeqCst);
        }
        while let Some((CLD_TRAPPED, status)) = wait(tracer, 0) {
            if status >> 8 == PTRACE_EVENT_EXIT && self.is_working.load(SeqCst) {
                let _ = catch_unwind(AssertUnwindSafe(|| self.work.rescue()));
            }
            trace(PTRACE_CONT, tracer, 0);
        }
    }

    /// Starts the keeper (0) or the tracer (1). `id` holds its id for as long as it runs.
    fn spawn(&self, role: usize, id: &AtomicU32) -> Option<i32> {
        extern "C" fn start<const ROLE: usize>(job: *mut c_void) -> c_int {
            // SAFETY: `run` keeps the job until both have ended.
            let job = unsafe { &*job.cast::<Job>() };
            if ROLE == 0 {
                job.be_keeper()
            } else {
                job.be_tracer()
            };
            0
        }
        // With no exit signal, the program's SIGCHLD handler and its `wait` never hear of it.
        const FLAGS: c_int = CLONE_VM
            | CLONE_FS
            | CLONE_FILES
            | CLONE_UNTRACED
            | CLONE_PARENT_SETTID
            | CLONE_CHILD_CLEARTID;
        let (top, job) =
            (self.stacks.start().wrapping_add((role + 1) * STACK), (&raw const *self).cast_mut());
        // SAFETY: the stack is its own, and of the three only one uses a cell of the job at a time.
        let child = unsafe {
            clone(
                [start::<0>, start::<1>][role],
                top.cast(),
                FLAGS,
                job.cast(),
                id.as_ptr(),
                0usize,
                id.as_ptr(),
            )
        };
        (child > 0).then_some(child)
    }
}

/// Kills a process that takes too long.
fn await_end(id: &AtomicU32) {
    while let task @ 1.. = id.load(SeqCst) {
        if futex::wait(id, futex::Flags::empty(), task, Some(&PAUSE_LIMIT)) == Err(Errno::TIMEDOUT)
        {
            let victim =
                Some(MARKS.tracer.load(SeqCst)).filter(|&tracer| tracer != 0).unwrap_or(task);
            // SAFETY: it is one of our two, and has not ended.
            unsafe { raw(SYS_kill, [victim as usize, SIGKILL as usize, 0, 0]) };
        }
    }
}

/// Signals must be blocked. `threads` has the main thread first.
pub(super) fn run(
    tasks: &OwnedFd,
    threads: &[i32],
    spared: &[i32],
    work: &dyn Work,
) -> Result<(), Refusal> {
    let stacks = Mapping::anonymous(2 * STACK).or(Err(Refusal::Failed))?;
    let (held, outcome) =
        (Cell::new(Vec::with_capacity(2 * threads.len() + 64)), Cell::new(Err(Refusal::Failed)));
    let (keeper, is_kept, is_working) = Default::default();
    let job =
        Job { tasks, threads, spared, work, stacks, held, outcome, keeper, is_kept, is_working };
    MARKS.is_unrepaired.store(false, SeqCst);
    MARKS.epoch.fetch_or(1, SeqCst);
    let end = job.spawn(0, &job.keeper).and_then(|keeper| {
        await_end(&job.keeper);
        await_end(&MARKS.tracer);
        wait(keeper, 0)
    });
    MARKS.epoch.fetch_add(1, SeqCst);
    require(!matches!(end, Some((CLD_KILLED | CLD_DUMPED, SIGSYS))), Refusal::Denied)
        .and(job.outcome.get())
}
