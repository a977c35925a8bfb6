//! The flags of `run` and `env` that help to debug a program.

use anyhow::{Context, Result, ensure};
use clap::Args;
use softhca_control::debug::fault::Faults;
use softhca_control::debug::{
    CAPTURE_VARIABLE, CHECK_VARIABLE, Check, FAULT_VARIABLE, LOG_FILE_VARIABLE, LOG_VARIABLE,
    LogLevel,
};
use softhca_control::fabric::WIRE_VARIABLE;
use softhca_os::log;
use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;

#[derive(Args)]
#[command(next_help_heading = "Debugging")]
pub struct Debugging {
    /// What to explain: off, error (failed work), info (also refused calls) or debug (also states)
    #[arg(long, env = LOG_VARIABLE, value_name = "LEVEL", default_value = "error", value_parser = valid::<LogLevel>)]
    log: String,

    /// Append softhca's lines to this file instead of stderr
    #[arg(long, env = LOG_FILE_VARIABLE, value_name = "FILE")]
    log_file: Option<OsString>,

    /// Report what works here but breaks on hardware: off, warn, or fatal to end the program
    #[arg(long, env = CHECK_VARIABLE, value_name = "HOW", default_value = "off", value_parser = valid::<Check>)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "warn")]
    check: String,

    /// Inject faults, such as drop=0.05,seed=1 (repeatable)
    ///
    /// drop, duplicate, reorder, corrupt=SHARE   strike that share of packets
    /// delay=[SHARE:]TIME                        hold packets back
    /// wr=N[:STATUS]                             fail the Nth send request
    /// call=VERB:N[:ERRNO]                       fail the Nth call of a verb
    /// relaxed                                   keep only the order that is promised
    /// seed=NUMBER                               choose other packets
    #[arg(long, env = FAULT_VARIABLE, value_name = "SPEC", value_parser = valid::<Faults>, verbatim_doc_comment)]
    fault: Vec<String>,

    /// Write every packet to this pcapng file; implies --wire
    #[arg(long, env = CAPTURE_VARIABLE, value_name = "FILE")]
    capture: Option<OsString>,
}

/// Keeps the text, which programs parse for themselves. An empty one stands for the default.
fn valid<T: FromStr<Err = String>>(text: &str) -> Result<String, String> {
    if text.trim().is_empty() { Ok(String::new()) } else { text.parse::<T>().map(|_| text.into()) }
}

/// A file's name, in a form that still holds after the program has changed its folder.
fn absolute(name: &Option<OsString>) -> Result<Option<PathBuf>> {
    Ok(name.as_ref().filter(|name| !name.is_empty()).map(std::path::absolute).transpose()?)
}

impl Debugging {
    /// Whether it asks for something that only the carrier of requests can do.
    pub fn concerns_traffic(&self) -> bool {
        let faults: Faults = self.fault.join(",").parse().unwrap_or_default();
        let strikes = faults.need_packets() || faults.relaxed || !faults.requests.is_empty();
        strikes || self.capture.as_ref().is_some_and(|name| !name.is_empty())
    }

    /// Creates the files, and returns the variables for programs. They go after all others.
    pub fn prepare(&self) -> Result<Vec<(&'static str, OsString)>> {
        let (log_file, capture) = (absolute(&self.log_file)?, absolute(&self.capture)?);
        if let Some(path) = &log_file {
            log::open(path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        if let Some(path) = &capture {
            let problem = || format!("cannot capture to {}", path.display());
            ensure!(path.is_file() || !path.exists(), "{}: it is not a regular file", problem());
            softhca_wire::capture::begin(path).with_context(problem)?;
        }
        let spec = self.fault.join(",");
        let faults: Faults = spec.parse().map_err(anyhow::Error::msg)?;
        let wire =
            (faults.need_packets() || capture.is_some()).then(|| (WIRE_VARIABLE, "1".into()));
        let variables = [
            (LOG_VARIABLE, self.log.clone().into()),
            (LOG_FILE_VARIABLE, log_file.unwrap_or_default().into()),
            (CHECK_VARIABLE, self.check.clone().into()),
            (FAULT_VARIABLE, spec.into()),
            (CAPTURE_VARIABLE, capture.unwrap_or_default().into()),
        ];
        Ok(variables.into_iter().chain(wire).collect())
    }
}
