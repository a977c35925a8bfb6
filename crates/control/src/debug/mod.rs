//! The debugging options, which the command checks and then hands to programs in variables.

pub mod fault;
pub mod log;
mod names;

pub use crate::setting::from_variable;
pub use names::{Verb, errno_name, status_name};

use crate::setting::{choose, switch, variable};
use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub const LOG_VARIABLE: &str = "SOFTHCA_LOG";
pub const LOG_FILE_VARIABLE: &str = "SOFTHCA_LOG_FILE";
pub const CHECK_VARIABLE: &str = "SOFTHCA_CHECK";
pub const FAULT_VARIABLE: &str = "SOFTHCA_FAULT";
pub const CAPTURE_VARIABLE: &str = "SOFTHCA_CAPTURE";

pub fn capture_path() -> Option<PathBuf> {
    variable(CAPTURE_VARIABLE).map(PathBuf::from)
}

/// Opens the file of `--capture`. It will hold keys and data, so a new one is private.
pub fn open_capture(path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDWR | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NOCTTY;
    rustix::fs::open(path, flags | OFlags::CREATE, Mode::RUSR | Mode::WUSR)
}

/// What becomes of a use that would break on hardware.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub enum Check {
    #[default]
    Off,
    Warn,
    Fatal,
}

impl Check {
    /// The exit status of a program that `Fatal` ends.
    const FAILED: i32 = 70;

    /// Reports a use that hardware would not forgive, unless checking is off.
    pub fn report(self, message: impl Display) {
        if self != Check::Off {
            log::print(format_args!("[{}] check: {message}", std::process::id()));
        }
        if self == Check::Fatal {
            // SAFETY: it has no preconditions. The program's exit handlers could wait for our locks.
            unsafe { libc::_exit(Check::FAILED) };
        }
    }
}

impl FromStr for Check {
    type Err = String;

    fn from_str(word: &str) -> Result<Check, String> {
        let named = [("off", Check::Off), ("warn", Check::Warn), ("fatal", Check::Fatal)];
        match switch(word) {
            Some(on) => Ok(if on { Check::Warn } else { Check::Off }),
            None => choose("a way to check", word, named.into_iter()),
        }
    }
}
