//! The debugging options, which the command checks and then hands to programs in variables.

pub mod fault;
pub mod log;
mod names;

pub use names::{Verb, errno_name, status_name};

use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags};
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub const LOG_VARIABLE: &str = "SOFTHCA_LOG";
pub const LOG_FILE_VARIABLE: &str = "SOFTHCA_LOG_FILE";
pub const CHECK_VARIABLE: &str = "SOFTHCA_CHECK";
pub const FAULT_VARIABLE: &str = "SOFTHCA_FAULT";
pub const CAPTURE_VARIABLE: &str = "SOFTHCA_CAPTURE";

/// The value of an option's variable. An empty one counts as missing.
pub fn from_variable<T: FromStr<Err = String> + Default>(name: &str) -> Result<T, String> {
    match std::env::var_os(name).unwrap_or_default().to_string_lossy().as_ref() {
        "" => Ok(T::default()),
        text => text.parse().map_err(|problem| format!("{name}: {problem}")),
    }
}

pub fn capture_path() -> Option<PathBuf> {
    std::env::var_os(CAPTURE_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Opens the file of `--capture`, which the command has made.
pub fn open_capture(path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDWR | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NOCTTY;
    rustix::fs::open(path, flags, Mode::empty())
}

/// Finds `word` among `choices`, or says what could stand in its place.
fn choose<'a, T>(
    what: &str,
    word: &str,
    choices: impl Iterator<Item = (&'a str, T)> + Clone,
) -> Result<T, String> {
    let found = choices.clone().find(|choice| choice.0.eq_ignore_ascii_case(word));
    found.map(|choice| choice.1).ok_or_else(|| {
        let names: Vec<_> = choices.map(|choice| choice.0).collect();
        format!("{word:?} is not {what}; use one of {}", names.join(", "))
    })
}

/// What becomes of a use that would break on hardware.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub enum Check {
    #[default]
    Off,
    Warn,
    Fatal,
}

impl FromStr for Check {
    type Err = String;

    fn from_str(word: &str) -> Result<Check, String> {
        let named = [("off", Check::Off), ("warn", Check::Warn), ("fatal", Check::Fatal)];
        let switched = [("0", Check::Off), ("1", Check::Warn)];
        choose("a way to check", word, switched.into_iter())
            .or_else(|_| choose("a way to check", word, named.into_iter()))
    }
}
