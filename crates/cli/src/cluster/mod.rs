//! `softhca cluster`: nodes made of namespaces, and the commands that reach and break them.
//!
//! ```text
//! softhca cluster         passes signals in, and the status out
//!   the switch            first process of the cluster: owns the bridge and the faults
//!     a node's init       first process of the node: holds its service
//!       a session         one for each command: passes signals on, and the status back
//! ```
//!
//! A PID namespace ends with its first process, and the switch dies with its parent. The cluster's
//! files are on a tmpfs that only it has. So nothing can be left behind.
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `switch` | builds the cluster, and answers for it |
//! | `node`, `session`, `files` | a node's init, its commands, and what they see |
//! | `ssh`, `exec`, `faults` | the commands that are used inside |
//! | `network`, `filter`, `netlink` | the links, and the packets that they drop |
//! | `protocol`, `layout`, `namespaces` | messages; names and addresses; system calls |

pub mod exec;
pub mod faults;
mod files;
mod filter;
pub mod layout;
#[expect(unsafe_code, reason = "it forks, and enters namespaces")]
mod namespaces;
mod netlink;
mod network;
mod node;
pub mod protocol;
mod session;
pub mod ssh;
mod switch;

use crate::{RunOptions, signals};
use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use layout::{MAX_NICS, MAX_NODES, MAX_PORTS, Shape};
use protocol::{Channel, Outcome, Start};
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

#[derive(Args)]
#[command(mut_args(hide_device_flag))]
pub struct Arguments {
    /// How many nodes to make: node0, node1 and so on
    #[arg(long, value_name = "N", default_value = "2", value_parser = count::<MAX_NODES>)]
    nodes: u8,

    /// How many devices each node has: softhca0 on eth0, softhca1 on eth1 and so on
    #[arg(long, value_name = "M", default_value = "1", value_parser = count::<MAX_NICS>)]
    nics: u8,

    /// Fail if the command moves no data through any node's devices
    #[arg(long)]
    expect_traffic: bool,

    #[command(flatten)]
    options: RunOptions,

    /// The command to run on node0, and its arguments
    #[arg(required = true, trailing_var_arg = true, help_heading = None)]
    command: Vec<OsString>,
}

/// The cluster chooses the devices.
fn hide_device_flag(flag: clap::Arg) -> clap::Arg {
    let is_ours = ["fabric", "netdev", "addr"].contains(&flag.get_id().as_str());
    if is_ours { flag.hide(true).env(None) } else { flag }
}

fn count<const MOST: u8>(text: &str) -> Result<u8, String> {
    let number = text.trim().parse().ok().filter(|number| (1..=MOST).contains(number));
    number.ok_or_else(|| format!("use a number from 1 to {MOST}"))
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { nodes, nics, expect_traffic, mut options, mut command } = arguments;
    let ports = usize::from(nodes) * usize::from(nics);
    ensure!(
        ports <= MAX_PORTS,
        "{nodes} nodes with {nics} devices each make {ports}, and a cluster has at most {MAX_PORTS}"
    );
    ensure!(
        options.fabric.networked_devices().is_empty(),
        "a cluster makes its own devices; use --nics in place of --netdev and --addr"
    );
    options.fabric.netdev = (0..nics).map(layout::interface).collect();
    if expect_traffic {
        let own = std::env::current_exe()?.into();
        command.splice(..0, [own, "run".into(), "--expect-traffic".into(), "--".into()]);
    }

    namespaces::gain_privileges()?;
    let (console, far_end) = Channel::pair()?;
    let Some(switch) = namespaces::fork_init()? else {
        drop(console);
        switch::main(Shape { nodes, nics }, &options, far_end);
    };
    drop(far_end);
    let foreground = signals::Foreground::find();
    let status = attend(&console, command);
    namespaces::end(switch);
    foreground.into_iter().for_each(signals::Foreground::reclaim);
    Ok(signals::end_like(status?))
}

/// Starts the command once the cluster is ready, and waits for it.
fn attend(console: &Channel, words: Vec<OsString>) -> Result<ExitStatus> {
    let ready: Outcome<()> = console.receive().context("the cluster ended as it was starting")?;
    ready.map_err(|problem| anyhow!(problem))?;
    let start = Start { words, dir: None };
    // The command has our terminal, and so has had the signals from there.
    let status = exec::relay(console, &start, &[], |signal| !signal.is_from_terminal)?;
    Ok(status.unwrap_or(ExitStatus::from_raw(libc::SIGKILL)))
}
