//! `softhca run --expect-traffic`: stays in front of the command, and checks that it used the device.

use crate::cluster::layout;
use crate::cluster::protocol::{Request, ask_switch};
use crate::signals::{self, Signals};
use crate::{RunOptions, environment, launch};
use anyhow::{Context, Result};
use softhca_control::client::Client;
use softhca_control::command::QueryTraffic;
use softhca_control::fabric::{TAGS_VARIABLE, runtime_dir};
use softhca_control::setting::variable;
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::process::{Child, Command, ExitCode, ExitStatus};

const NO_TRAFFIC: u8 = 1;

enum Witness {
    /// The fabric may have other users. The connection keeps its service until we have asked.
    Service { client: Client, tag: u64 },
    /// A launcher's processes may be on any node, so all of a cluster's traffic counts.
    Switch { bytes: u64 },
}

impl Witness {
    fn call(options: &RunOptions, command: &mut Command) -> Result<Witness> {
        let runtime = runtime_dir()?;
        if runtime.starts_with(layout::DIR) {
            return Ok(Witness::Switch { bytes: ask_switch(&Request::Count)?.bytes });
        }
        let (_, _, client) = environment::connect(&options.fabric, &runtime)?;
        let tag = RandomState::new().hash_one(0);
        let mut tags = variable(TAGS_VARIABLE).unwrap_or_default();
        tags.push(format!("{}{tag}", if tags.is_empty() { "" } else { "," }));
        command.env(TAGS_VARIABLE, tags);
        Ok(Witness::Service { client, tag })
    }

    fn has_seen_traffic(self) -> Result<bool> {
        match self {
            Witness::Switch { bytes } => Ok(ask_switch(&Request::Count)?.bytes > bytes),
            Witness::Service { mut client, tag } => {
                let traffic = client.call(&QueryTraffic { tag });
                Ok(traffic.context("the service has gone, so the traffic is unknown")?.has_moved
                    != 0)
            }
        }
    }
}

fn attend(mut child: Child, signals: &Signals) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let signal = signals.next()?;
        if signal.number != libc::SIGCHLD && !signal.is_from_terminal {
            signals::send(child.id() as i32, signal.number);
        }
    }
}

pub fn run(options: &RunOptions, mut command: Command, words: &[OsString]) -> Result<ExitCode> {
    let witness = Witness::call(options, &mut command)?;
    let signals = Signals::catch_all()?;
    signals.restore_for(&mut command);
    signals::die_with_us(&mut command);
    let status = match command.spawn() {
        Ok(child) => attend(child, &signals)?,
        Err(error) => return Ok(launch::refuse(io::stderr(), words, &error).into()),
    };
    if status.success() && !witness.has_seen_traffic()? {
        eprintln!(
            "softhca: --expect-traffic: {} succeeded, but moved no data through the device.\n  \
             It may have fallen back to TCP or to shared memory. If it makes a fabric or a \
             cluster of its own, give the flag there.",
            words[0].display()
        );
        return Ok(NO_TRAFFIC.into());
    }
    Ok(signals::end_like(status))
}
