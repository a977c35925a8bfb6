//! The lines that softhca prints from inside a program.

use crate::signals;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{Mode, OFlags};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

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

#[derive(Clone, Default)]
pub struct Log {
    pub level: Level,
    /// Where the lines go, if not to stderr.
    pub file: Option<Arc<Path>>,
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

impl Log {
    pub fn is_on(&self, level: Level) -> bool {
        self.level >= level
    }

    /// Prints a line, whatever the level. One write keeps it apart from those of other processes,
    /// and the file is opened each time, as the program may close any descriptor.
    pub fn print(&self, message: impl Display) {
        let _uncancellable = signals::defer_cancellation();
        let file = self.file.as_deref().and_then(|path| open(path).ok());
        let output = file.as_ref().map_or(rustix::stdio::stderr(), AsFd::as_fd);
        if !is_broken(output) {
            let line = format!("softhca: {message}\n");
            let _ = rustix::io::retry_on_intr(|| rustix::io::write(output, line.as_bytes()));
        }
    }

    /// Prints a line that names this process, if `level` is on.
    pub fn at(&self, level: Level, message: impl Display) {
        if self.is_on(level) {
            self.print(format_args!("[{}] {message}", std::process::id()));
        }
    }

    pub fn error(&self, message: impl Display) {
        self.at(Level::Error, message);
    }

    pub fn info(&self, message: impl Display) {
        self.at(Level::Info, message);
    }

    pub fn debug(&self, message: impl Display) {
        self.at(Level::Debug, message);
    }
}
