//! `softhca doctor`: checks, in order, each thing that a program depends on, and names the cure
//! for what is wrong. Whatever needs libibverbs runs in child processes; see [`probe`].

mod finding;
pub mod probe;
mod verbs;

use crate::options::Options;
use crate::{environment, libraries};
use clap::ValueEnum;
use finding::{Failure, Finding};
use probe::Probe;
use softhca_control::fabric::{self, ADOPT_VARIABLE};
use softhca_control::setting::Adopt;
use softhca_types::Result;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitCode, Stdio};
use std::{env, io};

const OTHER_RUNTIME_DIR: &str =
    "set SOFTHCA_RUNTIME_DIR to a new folder with a short path, somewhere that you may write";

pub fn run(options: &Options) -> ExitCode {
    match check_all(options) {
        Some(()) => ExitCode::SUCCESS,
        None => ExitCode::FAILURE,
    }
}

/// Stops at a failure that the later checks would only repeat.
fn check_all(options: &Options) -> Option<()> {
    let runtime_dir = fabric::runtime_dir().map_err(|error| Failure::new(error, OTHER_RUNTIME_DIR));
    let runtime_dir = report("runtime folder", runtime_dir, |dir| dir.display().to_string())?;

    // The message says how to get the libraries.
    let libraries = libraries::find(&runtime_dir).map_err(|error| Failure::new(error, ""));
    let libraries = report("libraries", libraries, |found| found.provider.display().to_string())?;

    let variables =
        environment::prepare(options).map_err(|error| Failure::new(error, OTHER_RUNTIME_DIR));
    let variables = report("service", variables, |_| format!("serves fabric {}", options.fabric))?;

    let variables = environment::with_record(variables.into_iter());
    let prober = Prober { variables, provider: libraries.provider.into() };
    let check = |name, probe| report(name, prober.ask(probe), String::clone);
    check("libibverbs", Probe::Libibverbs)?;
    check("device", Probe::Device)?;

    let mut ways = vec![check("mapped way", Probe::Mapped)];
    if options.adopt != Adopt::Never {
        ways.push(check("adoption", Probe::Adopted));
    }
    ways.push(check("copied way", Probe::Copied));
    ways.iter().all(Option::is_some).then_some(())
}

/// Prints the result of one check, and passes on its value.
fn report<T>(name: &str, result: Result<T, Failure>, describe: impl Fn(&T) -> String) -> Option<T> {
    let (verdict, text) = match &result {
        Ok(value) => ("ok", describe(value)),
        Err(failure) => ("FAILED", failure.to_string()),
    };
    let label = format!("{verdict:7}{name:16}");
    let indent = format!("\n{}", " ".repeat(label.len()));
    println!("{label}{}", text.replace('\n', &indent));
    result.ok()
}

/// Starts probes as `softhca run` would start a program.
struct Prober {
    variables: BTreeMap<OsString, OsString>,
    provider: OsString,
}

impl Prober {
    fn ask(&self, probe: Probe) -> Finding {
        let findings = self.run(probe).map_err(|error| {
            Failure::new(error, "raise the limit on processes or open files (see ulimit -a)")
        })?;
        // When one of two fails, the other only loses its peer.
        let most_telling = findings.into_iter().max_by_key(|finding| match finding {
            Ok(_) => 0,
            Err(failure) if failure.is_lost_peer() => 1,
            Err(_) => 2,
        });
        most_telling.expect("every probe has a process")
    }

    /// The two ends of a transfer are siblings: Yama would let a parent reach its child anyway.
    fn run(&self, probe: Probe) -> io::Result<Vec<Finding>> {
        let inputs = if probe.needs_peer() {
            let (left, right) = UnixStream::pair()?;
            vec![OwnedFd::from(left).into(), OwnedFd::from(right).into()]
        } else {
            vec![Stdio::null()]
        };
        let children: Vec<_> = inputs.into_iter().map(|input| self.start(probe, input)).collect();
        children
            .into_iter()
            .map(|child| Ok(finding::receive(&child?.wait_with_output()?)))
            .collect()
    }

    fn start(&self, probe: Probe, input: Stdio) -> io::Result<Child> {
        let name = probe.to_possible_value().expect("no probe is skipped");
        let mut command = Command::new(env::current_exe()?);
        command.args(["probe", name.get_name()]).arg(&self.provider).envs(self.variables.clone());
        let adopt = if probe == Probe::Copied { Adopt::Never } else { Adopt::Always };
        command.env(ADOPT_VARIABLE, adopt.name());
        command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    }
}
