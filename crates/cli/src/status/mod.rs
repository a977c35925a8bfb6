//! `softhca status`: what is going on in a fabric.

mod report;
mod segment;
mod text;

use crate::options::Options;
use crate::running;
use anyhow::Result;
use clap::Args;
use report::Report;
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

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    /// Print it again every second, until interrupted
    #[arg(long)]
    watch: bool,
}

fn render(arguments: &Arguments, report: &Report) -> Result<String> {
    if arguments.json {
        return Ok(serde_json::to_string(report)? + "\n");
    }
    let body = if report.running {
        report.to_string()
    } else {
        running::absence(&arguments.options)? + "\n"
    };
    Ok(match (arguments.watch, io::stdout().is_terminal()) {
        (false, _) => body,
        (true, true) => format!("{CLEAR_SCREEN}{body}"),
        (true, false) => body + "\n",
    })
}

pub fn print(arguments: &Arguments) -> Result<()> {
    loop {
        let report = Report::gather(&arguments.options)?;
        match io::stdout().write_all(render(arguments, &report)?.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            outcome => outcome?,
        }
        if !arguments.watch {
            return Ok(());
        }
        let is_idle = report.running && report.processes.is_empty();
        std::thread::sleep(if is_idle { PAUSE_WHEN_EMPTY } else { PAUSE });
    }
}
