//! The descriptors from which libibverbs reads events.
//!
//! Each is a pipe opened for both reading and writing. With only one descriptor, writing can never
//! raise SIGPIPE, and libibverbs' plain `close` leaves nothing behind.

use super::fork::PerProcess;
use super::maps::FileId;
use super::{Errno, Result, page_size, require};
use parking_lot::Mutex;
use rustix::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::{ioctl_fionread, read, retry_on_intr, write};
use rustix::pipe::{PipeFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};
use softhca_control::descriptor::off_stdio;

/// Held by writers, so that a purge keeps the order of events.
static WRITING: PerProcess<Mutex<()>> = PerProcess::new();

fn reopen(fd: RawFd, flags: OFlags) -> Result<OwnedFd> {
    let path = format!("/proc/thread-self/fd/{fd}");
    rustix::fs::open(path, flags | OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
}

pub fn create() -> Result<OwnedFd> {
    let (reader, _writer) = pipe_with(PipeFlags::CLOEXEC)?;
    reopen(reader.as_raw_fd(), OFlags::empty()).and_then(off_stdio)
}

/// A pipe from `create` that libibverbs now owns. Its records start with an object's address.
#[derive(Clone, Copy)]
pub struct EventPipe(BorrowedFd<'static>, Result<FileId>);

impl EventPipe {
    /// # Safety
    /// `fd` must not be -1.
    pub unsafe fn borrow(fd: RawFd) -> EventPipe {
        // SAFETY: the caller's promise, and `is_open` vouches for each use.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        EventPipe(fd, FileId::of(fd))
    }

    /// False if the program has closed it, and then the other calls give EBADF.
    pub fn is_open(self) -> bool {
        self.1.is_ok() && FileId::of(self.0) == self.1
    }

    /// Writes a record without blocking. Fails when the pipe is full and can grow no more.
    pub fn push(self, record: &[u8]) -> Result<()> {
        let _writing = WRITING.get().lock();
        require(self.is_open(), Errno::BADF)?;
        let unread = ioctl_fionread(self.0)? as usize;
        if unread > 0 {
            // The first page may be partly read and so partly wasted.
            let size = fcntl_getpipe_size(self.0)?;
            if unread + record.len() + page_size() > size {
                fcntl_setpipe_size(self.0, 2 * size)?;
            }
        }
        retry_on_intr(|| write(self.0, record)).map(drop)
    }

    /// Removes an object's unread records, and counts them.
    pub fn purge(self, object: u64, record_len: usize) -> Result<u32> {
        let _writing = WRITING.get().lock();
        require(self.is_open(), Errno::BADF)?;
        let mut unread = vec![0; ioctl_fionread(self.0)? as usize];
        if unread.is_empty() {
            return Ok(0);
        }
        // The program may be reading too, and it decides whether its descriptor blocks.
        let len = match reopen(self.0.as_raw_fd(), OFlags::NONBLOCK) {
            Ok(pipe) => read(&pipe, &mut unread),
            // Out of descriptors. A destroy must not fail for that.
            Err(_) => {
                let flags = rustix::fs::fcntl_getfl(self.0)?;
                rustix::fs::fcntl_setfl(self.0, flags | OFlags::NONBLOCK)?;
                let len = read(self.0, &mut unread);
                rustix::fs::fcntl_setfl(self.0, flags).and(len)
            }
        };
        let len = len.unwrap_or(0);
        let kept: Vec<_> = unread[..len]
            .chunks(record_len)
            .filter(|record| !record.starts_with(&object.to_ne_bytes()))
            .collect();
        retry_on_intr(|| write(self.0, &kept.concat()))?;
        Ok((len / record_len - kept.len()) as u32)
    }
}
