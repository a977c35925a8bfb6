//! What the debugging options ask of this process.

pub mod calls;
pub mod reason;

use crate::sys::{Errno, Result};
use softhca_control::debug::capture_path;
use softhca_control::debug::fault::Faults;
use softhca_control::debug::log::{self, Level};
use softhca_control::debug::{CHECK_VARIABLE, Check, FAULT_VARIABLE, LOG_VARIABLE, from_variable};
use softhca_control::fabric::{ADDR_VARIABLE, FABRIC_VARIABLE, NETDEV_VARIABLE};
use softhca_control::fabric::{ADOPT_VARIABLE, RUNTIME_DIR_VARIABLE, WIRE_VARIABLE};
use softhca_control::host::{self, Choices};
use softhca_control::setting::{self, Adopt};
use std::fmt::Display;
use std::sync::LazyLock;

/// With what was wrong in the variables, if anything.
static SETTINGS: LazyLock<(Check, Faults, Option<String>)> = LazyLock::new(|| {
    mention_late_variables();
    let read = || {
        from_variable::<Level>(LOG_VARIABLE)?;
        Ok((from_variable(CHECK_VARIABLE)?, from_variable(FAULT_VARIABLE)?, None))
    };
    read().unwrap_or_else(|problem| (Check::Off, Faults::default(), Some(problem)))
});

/// The variables that choose a fabric are read by the command alone.
fn mention_late_variables() {
    let here = host::name();
    let Some(chosen) = Choices::all().find(|choices| choices.host == here) else { return };
    for name in [FABRIC_VARIABLE, NETDEV_VARIABLE, ADDR_VARIABLE, RUNTIME_DIR_VARIABLE] {
        if let Some(value) = setting::variable(name)
            && !chosen.include(name.as_ref(), &value)
        {
            let value = value.display();
            let advice = "set it before `softhca run` or `softhca env`";
            log::at(Level::Error, format_args!("{name}={value} has no effect here; {advice}"));
        }
    }
}

/// Call it before a device is opened.
pub fn start() -> Result<()> {
    if let Some(problem) = &SETTINGS.2 {
        log::print(problem);
        return Err(Errno::INVAL);
    }
    calls::start();
    Ok(())
}

pub fn wants_adoption() -> Result<bool> {
    let adopt = from_variable::<Adopt>(ADOPT_VARIABLE).inspect_err(|problem| log::print(problem));
    Ok(adopt.or(Err(Errno::INVAL))? == Adopt::Auto)
}

/// Whether `--wire` is on, or an option that implies it.
pub fn wants_packets() -> bool {
    let word = setting::variable(WIRE_VARIABLE).unwrap_or_default();
    setting::wire(&word.to_string_lossy()) || faults().need_packets() || capture_path().is_some()
}

pub fn is_checking() -> bool {
    SETTINGS.0 != Check::Off
}

pub fn faults() -> &'static Faults {
    &SETTINGS.1
}

/// Prints a line that names this process, if `level` is on.
pub fn tell(level: Level, message: impl Display) {
    if log::is_on(level) {
        log::print(format_args!("[{}] {message}", std::process::id()));
    }
}

/// Reports a use that hardware would not forgive, if `--check` is on.
pub fn hazard(message: impl Display) {
    SETTINGS.0.report(message);
}

/// "1 byte" or "2 bytes".
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    match number.into() {
        1 => format!("1 {noun}"),
        number if noun.ends_with("ry") => format!("{number} {}ies", &noun[..noun.len() - 1]),
        number => format!("{number} {noun}s"),
    }
}

/// A time in nanoseconds.
pub fn duration(nanoseconds: u64) -> String {
    format!("{:.1?}", std::time::Duration::from_nanos(nanoseconds))
}
