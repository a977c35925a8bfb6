//! A process that runs one command on a node, for a caller that may be on another.

use super::protocol::{Channel, Start};
use crate::signals::{self, Signals};
use crate::{FAILED, launch};
use anyhow::{Context, Result};
use rustix::fd::OwnedFd;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, Child, Command};

/// Passes the caller's signals to `target`, and returns the child's wait status.
fn attend(mut child: Child, target: i32, caller: &Channel, signals: &Signals) -> Result<i32> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status.into_raw());
        }
        if signals.next_or(caller)?.is_none() {
            let number = caller.receive().inspect_err(|_| signals::send(target, libc::SIGHUP))?;
            signals::send(target, number);
        }
    }
}

fn wait_status(code: u8) -> i32 {
    i32::from(code) << 8
}

fn finish(caller: &Channel, status: Result<i32>) -> ! {
    // If this fails, the caller has gone.
    let _ = caller.send(&status.unwrap_or(wait_status(FAILED)));
    process::exit(0)
}

/// The cluster's own command, which inherits all that `softhca run` would give it.
pub fn serve_console(console: &Channel, signals: &Signals) -> ! {
    let run = || {
        let Start { words, .. } = console.receive()?;
        let mut command = launch::command(&words);
        signals.restore_for(&mut command);
        match command.spawn() {
            Ok(child) => {
                let pid = child.id() as i32;
                attend(child, pid, console, signals)
            }
            Err(error) => Ok(wait_status(launch::refuse(io::stderr(), &words, &error))),
        }
    };
    finish(console, run())
}

fn spawn(mut command: Command, start: &Start, streams: &[OwnedFd; 3]) -> io::Result<Child> {
    let [stdin, stdout, stderr] = streams.each_ref().map(OwnedFd::try_clone);
    command.stdin(stdin?).stdout(stdout?).stderr(stderr?);
    // The caller's folder may be one that only its own node has.
    if let Some(dir) = start.dir.as_ref().filter(|dir| Path::new(dir).is_dir()) {
        command.current_dir(dir).env("PWD", dir);
    }
    signals::start_afresh(&mut command);
    command.spawn()
}

/// A command of `softhca exec`. Signals go to its whole process group, as a terminal's do.
pub fn serve_caller(caller: &Channel, signals: &Signals) -> ! {
    let run = || {
        // Out of reach of the terminal's job control.
        rustix::process::setsid()?;
        let (start, fds): (Start, _) = caller.receive_with_fds()?;
        let streams: [OwnedFd; 3] = fds.try_into().ok().context("a stream is missing")?;
        let spawned = spawn(launch::command(&start.words), &start, &streams);
        // A shell knows `exit` and `ulimit` too. The words stay as they are.
        let spawned = spawned.or_else(|error| {
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", r#""$@""#, "softhca"]).args(&start.words);
            if error.kind() == ErrorKind::NotFound {
                spawn(shell, &start, &streams)
            } else {
                Err(error)
            }
        });
        let [stdin, stdout, stderr] = streams;
        match spawned {
            Ok(child) => {
                drop((stdin, stdout, stderr));
                let group = -(child.id() as i32);
                attend(child, group, caller, signals)
            }
            Err(error) => Ok(wait_status(launch::refuse(File::from(stderr), &start.words, &error))),
        }
    };
    finish(caller, run())
}
