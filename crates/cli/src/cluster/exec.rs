//! `softhca exec`: runs a command on a node. The command gets the caller's own streams.

use super::layout::Node;
use super::protocol::{self, Channel, Mismatch, Request, Start};
use crate::signals::{self, Caught, Signals};
use anyhow::{Context, Result, bail};
use clap::Args;
use rustix::fd::{AsFd, BorrowedFd};
use rustix::stdio::{stderr, stdin, stdout};
use softhca_control::setting::variable;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

/// As ssh exits when it cannot reach the host.
const UNREACHABLE: u8 = 255;

#[derive(Args)]
pub struct Arguments {
    /// The node, such as node1
    node: String,

    /// A program and its arguments, or one line for the shell. Without any, a shell
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

/// The command's status, or `None` if its node has died.
fn ending(session: &Channel) -> Result<Option<ExitStatus>> {
    match session.receive() {
        Ok(status) => Ok(Some(ExitStatus::from_raw(status))),
        Err(error) if error.is::<Mismatch>() => Err(error),
        Err(_) => Ok(None),
    }
}

/// Starts a session's command, and passes signals on until it has ended.
pub fn relay(
    session: &Channel,
    start: &Start,
    streams: &[BorrowedFd],
    passes: impl Fn(&Caught) -> bool,
) -> Result<Option<ExitStatus>> {
    let signals = Signals::catch_all()?;
    // If a message cannot be sent, the answer says why.
    let _ = session.send_with_fds(start, streams);
    while let Some(signal) = signals.next_or(session)? {
        if signal.number != libc::SIGCHLD && passes(&signal) {
            let _ = session.send(&signal.number);
        }
    }
    ending(session)
}

fn connect(node: Node) -> Result<Channel> {
    protocol::check_inside()?;
    UnixStream::connect(node.socket()).map(Channel).or_else(|error| {
        protocol::ask_switch(&Request::Describe)?.shape.check(node)?;
        if error.kind() == ErrorKind::ConnectionRefused {
            bail!("{node} has been killed");
        }
        Err(error).with_context(|| format!("cannot reach {node}"))
    })
}

/// The words that give `line` to the user's shell, or start that shell.
pub fn in_shell(line: Option<OsString>) -> Vec<OsString> {
    let shell = variable("SHELL").unwrap_or("/bin/sh".into());
    [shell].into_iter().chain(line.into_iter().flat_map(|line| ["-c".into(), line])).collect()
}

fn run_on(host: &str, words: Vec<OsString>, input: BorrowedFd) -> Result<ExitStatus> {
    let node: Node = host.parse().map_err(|advice| anyhow::anyhow!("{host:?}: {advice}"))?;
    let start = Start { words, dir: std::env::current_dir().ok().map(Into::into) };
    let status = relay(&connect(node)?, &start, &[input, stdout(), stderr()], |_| true)?;
    status.with_context(|| format!("{node} was killed"))
}

/// Ends as the command does.
pub fn run(host: &str, words: Vec<OsString>, input: BorrowedFd) -> ExitCode {
    run_on(host, words, input).map_or_else(
        |error| {
            eprintln!("softhca: {error:#}");
            ExitCode::from(UNREACHABLE)
        },
        signals::end_like,
    )
}

pub fn main(Arguments { node, mut command }: Arguments) -> ExitCode {
    let words = if command.len() > 1 { command } else { in_shell(command.pop()) };
    run(&node, words, stdin())
}

/// Runs one of our own commands on `node`, and returns what it prints.
pub fn ask(node: Node, arguments: &[&str]) -> Result<String> {
    let own = std::env::current_exe()?.into();
    let words = [own].into_iter().chain(arguments.iter().map(Into::into)).collect();
    let (session, (reader, writer)) = (connect(node)?, io::pipe()?);
    let streams = [stdin(), writer.as_fd(), writer.as_fd()];
    session.send_with_fds(&Start { words, dir: None }, &streams)?;
    drop(writer);
    let printed = io::read_to_string(reader)?;
    match ending(&session)? {
        Some(status) if status.success() => Ok(printed),
        Some(_) => bail!("{node}: {}", printed.trim().trim_start_matches("softhca: ")),
        None => bail!("{node} was killed"),
    }
}
