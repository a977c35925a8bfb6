//! Signals, for the commands that stay in front of another and pass them on.

use libc::{c_int, sigset_t};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    DumpableBehavior, Signal, getpgrp, set_dumpable_behavior, set_parent_process_death_signal,
    test_kill_process_group,
};
use rustix::termios::{tcgetpgrp, tcsetpgrp};
use std::io;
use std::mem::{offset_of, zeroed};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::ptr::{null, null_mut};

/// Job control, faults and our own writes act on us as usual.
const LEFT_ALONE: [c_int; 9] = [
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGCONT,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGPIPE,
];

pub struct Caught {
    pub number: c_int,
    /// Then the whole foreground process group has had it.
    pub is_from_terminal: bool,
}

/// Signals as a descriptor. After a fork, each process reads its own.
pub struct Signals {
    fd: OwnedFd,
    old_mask: sigset_t,
    old_sigchld: libc::sighandler_t,
}

fn set_of(numbers: impl IntoIterator<Item = c_int>) -> sigset_t {
    // SAFETY: a zeroed set is empty, and `sigaddset` refuses a bad number.
    unsafe {
        let mut set = zeroed();
        numbers.into_iter().for_each(|number| _ = libc::sigaddset(&mut set, number));
        set
    }
}

fn is_ignored(number: c_int) -> bool {
    // SAFETY: it only fills in `action`, which is plain data.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(number, null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Signals {
    /// Catches all that could be passed on, and SIGCHLD.
    pub fn catch_all() -> io::Result<Signals> {
        Signals::catch((1..=libc::SIGRTMAX()).filter(|number| !LEFT_ALONE.contains(number)))
    }

    /// One that our caller has us ignore, as `nohup` does, stays ignored.
    pub fn catch(numbers: impl IntoIterator<Item = c_int>) -> io::Result<Signals> {
        // SAFETY: no handler is involved, the sets are plain data, and the descriptor is new.
        unsafe {
            // If it is ignored, the kernel throws our children's statuses away.
            let old_sigchld = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            let set = set_of(numbers.into_iter().filter(|&number| !is_ignored(number)));
            let mut old_mask = zeroed();
            libc::sigprocmask(libc::SIG_BLOCK, &set, &mut old_mask);
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Signals { fd: OwnedFd::from_raw_fd(fd), old_mask, old_sigchld }),
            }
        }
    }

    pub fn next(&self) -> io::Result<Caught> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        retry_on_intr(|| rustix::io::read(&self.fd, &mut info))?;
        let field = |at: usize| c_int::from_ne_bytes(std::array::from_fn(|byte| info[at + byte]));
        let number = field(offset_of!(libc::signalfd_siginfo, ssi_signo));
        let is_from_terminal = [libc::SIGINT, libc::SIGQUIT, libc::SIGWINCH].contains(&number)
            && field(offset_of!(libc::signalfd_siginfo, ssi_code)) == libc::SI_KERNEL;
        Ok(Caught { number, is_from_terminal })
    }

    /// Waits for a signal, or gives `None` once `other` can be read.
    pub fn next_or(&self, other: impl AsFd) -> io::Result<Option<Caught>> {
        let mut fds =
            [self.fd.as_fd(), other.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        retry_on_intr(|| poll(&mut fds, None))?;
        if fds[0].revents().is_empty() { Ok(None) } else { self.next().map(Some) }
    }

    /// Gives `command` the mask and the dispositions that we were given.
    pub fn restore_for(&self, command: &mut Command) {
        let (mask, sigchld) = (self.old_mask, self.old_sigchld);
        crate::sigpipe::pass_on(command);
        // SAFETY: both calls are async-signal-safe, and a disposition that survived exec is no
        // handler.
        unsafe {
            command.pre_exec(move || {
                libc::signal(libc::SIGCHLD, sigchld);
                libc::sigprocmask(libc::SIG_SETMASK, &mask, null_mut());
                Ok(())
            })
        };
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Starts `command` as a login would: in its own session, with no signal blocked or ignored.
pub fn start_afresh(command: &mut Command) {
    let (none, last) = (set_of([]), libc::SIGRTMAX());
    // SAFETY: the calls are async-signal-safe.
    unsafe {
        command.pre_exec(move || {
            (1..=last).for_each(|number| _ = libc::signal(number, libc::SIG_DFL));
            libc::sigprocmask(libc::SIG_SETMASK, &none, null_mut());
            Ok(rustix::process::setsid().map(drop)?)
        })
    };
}

/// SIGKILL cannot be passed on, so the kernel is asked to.
pub fn die_with_us(command: &mut Command) {
    // SAFETY: it only makes a system call.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// Signals a process, or a group if `id` is negative. Unlike rustix's, it takes real-time signals.
pub fn send(id: i32, number: c_int) {
    // SAFETY: it touches no memory.
    unsafe { libc::kill(id, number) };
}

/// Our terminal, if we are in its foreground.
pub struct Foreground(OwnedFd);

impl Foreground {
    pub fn find() -> Option<Foreground> {
        let terminal: OwnedFd = std::fs::File::open("/dev/tty").ok()?.into();
        (tcgetpgrp(&terminal) == Ok(getpgrp())).then_some(Foreground(terminal))
    }

    /// Takes it back from a group that has gone. A shell in another PID namespace cannot name ours.
    pub fn reclaim(self) {
        if tcgetpgrp(&self.0).and_then(test_kill_process_group) == Err(Errno::SRCH) {
            // SAFETY: no handler is involved.
            unsafe { libc::sigprocmask(libc::SIG_BLOCK, &set_of([libc::SIGTTOU]), null_mut()) };
            let _ = tcsetpgrp(&self.0, getpgrp());
        }
    }
}

/// Ends as a command did: by the same signal, or with its exit code.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // The core that matters is the command's.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    // SAFETY: no handler is involved.
    unsafe {
        libc::signal(number, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set_of([number]), null_mut());
        libc::raise(number);
    }
    // The first process of a container survives that.
    ExitCode::from(128 + number as u8)
}
