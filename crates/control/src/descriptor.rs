//! Where we keep descriptors inside someone else's process.

use rustix::fd::{AsRawFd, OwnedFd, RawFd};
use rustix::io::{Result, fcntl_dupfd_cloexec};

/// A program that has closed our descriptors is slow to reach these numbers with its own.
const FAR: RawFd = 256;
const AFTER_STDIO: RawFd = 3;

/// Moves a descriptor off 0, 1 and 2, which programs use and replace whether or not they opened them.
pub fn off_stdio(fd: OwnedFd) -> Result<OwnedFd> {
    if fd.as_raw_fd() < AFTER_STDIO { fcntl_dupfd_cloexec(fd, AFTER_STDIO) } else { Ok(fd) }
}

/// Moves a descriptor that the program will never see out of its way.
pub fn put_away(fd: OwnedFd) -> Result<OwnedFd> {
    if fd.as_raw_fd() >= FAR {
        return Ok(fd);
    }
    fcntl_dupfd_cloexec(&fd, FAR).or_else(|_| off_stdio(fd))
}
