//! A running command and its result. Dropping it ends the command and all that it forked.

use std::fmt;
use std::fs::{self, File};
use std::marker::PhantomData;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::sandbox::next_id;
use super::{Sandbox, holds_within, skip};

/// The exit status of a test program that cannot run here, and has said why on stderr.
const SKIPPED: i32 = 77;

pub struct Process<'a> {
    child: Child,
    reaped: bool,
    line: String,
    /// Output goes to files with this stem, which unlike pipes never fill up.
    log: PathBuf,
    deadline: Instant,
    sandbox: PhantomData<&'a Sandbox>,
}

impl<'a> Process<'a> {
    #[track_caller]
    pub(super) fn start(
        sandbox: &'a Sandbox,
        mut command: Command,
        line: String,
        timeout: Duration,
    ) -> Self {
        let log = sandbox.dir().join(format!("log-{}", next_id()));
        command
            .stdin(Stdio::null())
            .stdout(File::create(log.with_extension("out")).unwrap())
            .stderr(File::create(log.with_extension("err")).unwrap())
            .process_group(0);
        // SAFETY: these are safe to call between fork and exec.
        unsafe {
            command.pre_exec(|| {
                // Also end the command if the test is interrupted and drops nothing.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                // A run under `nohup` or in a script's background would hand these down ignored.
                for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                Ok(())
            });
        }
        let child = match command.spawn() {
            Ok(child) => child,
            Err(error) => panic!("cannot start `{line}`: {error}"),
        };
        Self {
            child,
            reaped: false,
            line,
            log,
            deadline: Instant::now() + timeout,
            sandbox: PhantomData,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&self) -> bool {
        is_alive(self.pid())
    }

    pub fn signal(&self, signal: i32) {
        send_signal(self.pid() as i32, signal);
    }

    /// What the command has written to its standard output so far.
    pub fn stdout(&self) -> String {
        self.read_log("out")
    }

    pub fn stderr(&self) -> String {
        self.read_log("err")
    }

    /// Waits for `condition`, and fails the test if the command ends or runs out of time first.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        holds_within(self.time_left(), || condition(self) || !self.is_running());
        assert!(condition(self), "waited in vain until {what}");
    }

    /// Waits for the end, and fails the test if the time-out comes first.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        let ended = holds_within(self.time_left(), || !self.is_running());
        let output = self.finish();
        assert!(ended, "timed out: {output}");
        output
    }

    pub(super) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Kills the group before its leader is reaped, while the id can name no other group.
    fn finish(&mut self) -> Output {
        send_signal(-(self.pid() as i32), libc::SIGKILL);
        self.reaped = true;
        Output {
            status: self.child.wait().unwrap(),
            stdout: self.stdout(),
            stderr: self.read_log("err"),
            line: self.line.clone(),
        }
    }

    fn read_log(&self, extension: &str) -> String {
        let bytes = fs::read(self.log.with_extension(extension)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        if !self.reaped {
            let output = self.finish();
            if std::thread::panicking() {
                eprintln!("also started: {output}");
            }
        }
    }
}

/// A finished command. Displaying it gives the command line, the status and both streams.
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    line: String,
}

impl Output {
    #[track_caller]
    pub fn success(self) -> Self {
        self.exits_with(0)
    }

    #[track_caller]
    pub fn success_or_skip(self) -> Self {
        if self.status.code() != Some(SKIPPED) {
            return self.success();
        }
        skip(self.stderr.trim());
        self
    }

    #[track_caller]
    pub fn exits_with(self, code: i32) -> Self {
        assert!(self.status.code() == Some(code), "wanted {code}: {self}");
        self
    }

    #[track_caller]
    pub fn stdout_has(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} on stdout: {self}");
        self
    }

    #[track_caller]
    pub fn stderr_has(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} on stderr: {self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "`{}`, {}", self.line, self.status)?;
        write!(f, "--- stdout\n{}--- stderr\n{}", self.stdout, self.stderr)
    }
}

/// Whether a process exists and is not a zombie.
pub fn is_alive(pid: u32) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    stat.rsplit_once(") ").is_some_and(|(_, fields)| !fields.starts_with(['Z', 'X']))
}

/// Signals a process, or a group if `id` is negative.
pub(super) fn send_signal(id: i32, signal: i32) {
    // SAFETY: kill touches no memory.
    unsafe { libc::kill(id, signal) };
}
