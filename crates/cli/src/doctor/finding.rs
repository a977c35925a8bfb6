//! The result of a check, and how a probe's process hands it to the doctor.

use softhca_types::Result;
use std::fmt::{self, Display};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, Output};

const LOST_PEER: &str = "the other process went away";
const CURE: &str = "\nTo fix this: ";

/// The cure for a failure with no known cause.
pub const REPORT_IT: &str = "check that the command and its libraries are from one build, and that \
                             memory and open files have not run out; if so, please report a bug";

/// A few words on what was found, or what is wrong.
pub type Finding = Result<String, Failure>;

/// What is wrong, and then its cure.
pub struct Failure(String);

impl Failure {
    /// `cure` is empty if `problem` already names one.
    pub fn new(problem: impl Display, cure: &str) -> Self {
        let separator = if cure.is_empty() { "" } else { CURE };
        Self(format!("{problem:#}{separator}{cure}"))
    }

    pub fn lost_peer() -> Self {
        Self::new(LOST_PEER, REPORT_IT)
    }

    pub fn is_lost_peer(&self) -> bool {
        self.0.contains(LOST_PEER)
    }
}

impl Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Ends a probe.
pub fn send(finding: Finding) -> ExitCode {
    let (text, status) = match finding {
        Ok(text) => (text, ExitCode::SUCCESS),
        Err(Failure(text)) => (text, ExitCode::FAILURE),
    };
    println!("{text}");
    status
}

/// What a probe sent. A failure starts with whatever the libraries had to say.
pub fn receive(output: &Output) -> Finding {
    let sent = String::from_utf8_lossy(&output.stdout).trim_end().to_owned();
    let said = String::from_utf8_lossy(&output.stderr);
    match (output.status.code(), output.status.signal()) {
        (Some(0), _) => Ok(sent),
        (Some(1), _) => Err(Failure(format!("{said}{sent}"))),
        (_, Some(libc::SIGALRM)) => Err(Failure::new(format!("{said}the check hung"), REPORT_IT)),
        (_, Some(libc::SIGSYS)) => Err(Failure::new(
            format!("{said}a seccomp filter killed the check"),
            "allow memfd_create, pidfd_open, process_vm_readv and process_vm_writev",
        )),
        _ => Err(Failure::new(format!("{said}the check ended with {}", output.status), REPORT_IT)),
    }
}
