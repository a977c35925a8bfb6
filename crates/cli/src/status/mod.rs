//! `softhca status`: what is going on in a fabric.

mod nodes;
mod report;
mod segment;
mod text;

use crate::options::Options;
use crate::running;
use anyhow::Result;
use clap::Args;
use report::Report;
pub use report::bytes_moved;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::time::Duration;

const PAUSE: Duration = Duration::from_secs(1);
/// Longer than an idle service waits, which every look would otherwise keep alive.
const PAUSE_WHEN_EMPTY: Duration = Duration::from_millis(2500);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,

    /// In a cluster, show every node, and the faults between them
    #[arg(long)]
    all: bool,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    /// Print it again every second, until interrupted
    #[arg(long)]
    watch: bool,
}

/// The text, and how long to wait before the next.
fn look(arguments: &Arguments) -> Result<(String, Duration)> {
    if arguments.all {
        return Ok((if arguments.json { nodes::json()? } else { nodes::text()? }, PAUSE));
    }
    let report = Report::gather(&arguments.options)?;
    let body = match (arguments.json, report.running) {
        (true, _) => serde_json::to_string(&report)? + "\n",
        (false, true) => report.to_string(),
        (false, false) => running::absence(&arguments.options)? + "\n",
    };
    let is_idle = report.running && report.processes.is_empty();
    Ok((body, if is_idle { PAUSE_WHEN_EMPTY } else { PAUSE }))
}

pub fn print(arguments: &Arguments) -> Result<()> {
    loop {
        let (body, pause) = look(arguments)?;
        let page = match (arguments.watch && !arguments.json, io::stdout().is_terminal()) {
            (false, _) => body,
            (true, true) => format!("{CLEAR_SCREEN}{body}"),
            (true, false) => body + "\n",
        };
        match io::stdout().write_all(page.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            outcome => outcome?,
        }
        if !arguments.watch {
            return Ok(());
        }
        std::thread::sleep(pause);
    }
}
