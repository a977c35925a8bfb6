//! The lines that softhca prints from inside a program.

use super::{LOG_FILE_VARIABLE, LOG_VARIABLE, choose, from_variable, variable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{Mode, OFlags};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::OnceLock;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug, Default)]
pub enum Level {
    Off,
    /// Why work failed.
    #[default]
    Error,
    /// Why a call was refused, or a message dropped.
    Info,
    /// The lives of QPs and regions.
    Debug,
}

impl FromStr for Level {
    type Err = String;

    fn from_str(word: &str) -> Result<Level, String> {
        use Level::*;
        let named = [("off", Off), ("error", Error), ("info", Info), ("debug", Debug)];
        choose("a log level", word, named.into_iter())
    }
}

/// A wrong level is reported when a device is opened.
fn settings() -> &'static (Level, Option<PathBuf>) {
    static SETTINGS: OnceLock<(Level, Option<PathBuf>)> = OnceLock::new();
    SETTINGS.get_or_init(|| {
        let file = variable(LOG_FILE_VARIABLE);
        (from_variable(LOG_VARIABLE).unwrap_or_default(), file.map(PathBuf::from))
    })
}

pub fn is_on(level: Level) -> bool {
    settings().0 >= level
}

pub fn open(path: &Path) -> rustix::io::Result<OwnedFd> {
    // A FIFO with no reader must not hold the program up.
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::NONBLOCK;
    rustix::fs::open(path, flags | OFlags::CLOEXEC | OFlags::NOCTTY, Mode::from_raw_mode(0o666))
}

/// Writing to a pipe that nobody reads would raise SIGPIPE.
fn is_broken(output: BorrowedFd) -> bool {
    let mut entry = [PollFd::from_borrowed_fd(output, PollFlags::empty())];
    poll(&mut entry, Some(&Timespec::default())) == Ok(1)
}

/// Prints a line, whatever the level. One write keeps it apart from those of other processes, and
/// the file is opened each time, as the program may close any descriptor.
pub fn print(message: impl Display) {
    let _uncancellable = crate::signals::defer_cancellation();
    let file = settings().1.as_deref().and_then(|path| open(path).ok());
    let output = file.as_ref().map_or(rustix::stdio::stderr(), AsFd::as_fd);
    if !is_broken(output) {
        let line = format!("softhca: {message}\n");
        let _ = rustix::io::retry_on_intr(|| rustix::io::write(output, line.as_bytes()));
    }
}

pub fn at(level: Level, message: impl Display) {
    if is_on(level) {
        print(message);
    }
}
