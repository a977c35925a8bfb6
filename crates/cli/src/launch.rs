//! Starts a user's command, and reports as `env` does if it cannot.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process::Command;

pub fn command(words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// Says why the command did not start, and returns the exit code for that.
pub fn refuse(mut stderr: impl Write, words: &[OsString], error: &io::Error) -> u8 {
    let _ = writeln!(stderr, "softhca: cannot run {}: {error}", words[0].display());
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}
