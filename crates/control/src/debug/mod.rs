//! The debugging options, which the command checks and then hands to programs in variables.

pub mod fault;
mod names;

pub use crate::setting::from_variable;
pub use names::{Verb, errno_name};

use crate::setting::{choose, switch, variable};
use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags};
use softhca_os::log::{Level, Log};
use softhca_types::Result;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::LazyLock;

pub const LOG_VARIABLE: &str = "SOFTHCA_LOG";
pub const LOG_FILE_VARIABLE: &str = "SOFTHCA_LOG_FILE";
pub const CHECK_VARIABLE: &str = "SOFTHCA_CHECK";
pub const FAULT_VARIABLE: &str = "SOFTHCA_FAULT";
pub const CAPTURE_VARIABLE: &str = "SOFTHCA_CAPTURE";

/// A `Level`, as options and variables spell it.
#[derive(Clone, Copy, Default)]
pub struct LogLevel(pub Level);

impl FromStr for LogLevel {
    type Err = String;

    fn from_str(word: &str) -> Result<LogLevel, String> {
        use Level::*;
        let named = [("off", Off), ("error", Error), ("info", Info), ("debug", Debug)];
        choose("a log level", word, named.into_iter()).map(LogLevel)
    }
}

/// The log that this process's variables ask for. A wrong level is reported when a device is
/// opened.
pub fn process_log() -> &'static Log {
    static LOG: LazyLock<Log> = LazyLock::new(|| Log {
        level: from_variable::<LogLevel>(LOG_VARIABLE).unwrap_or_default().0,
        file: variable(LOG_FILE_VARIABLE).map(|path| Path::new(&path).into()),
    });
    &LOG
}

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
    pub fn report(self, log: &Log, message: impl Display) {
        if self != Check::Off {
            log.at(Level::Off, format_args!("check: {message}"));
        }
        if self == Check::Fatal {
            // SAFETY: it has no preconditions. The program's exit handlers could wait for our
            // locks.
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
