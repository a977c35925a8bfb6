//! The descriptors from which libibverbs reads events.
//!
//! The program has the reading end of a pipe, which like the kernel's descriptor is never writable.
//! Our end is open for reading too, so that writing to it can never raise SIGPIPE.

use crate::descriptor::{Descriptor, off_stdio};
use crate::fork::PerProcess;
use crate::maps::FileId;
use crate::{descriptor, require};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::io::{ioctl_fionread, read, write};
use rustix::pipe::{PipeFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};
use std::sync::{Arc, Weak};

/// The pipes that we have an end of, by the program's descriptor.
static OPEN: PerProcess<Mutex<FxHashMap<RawFd, Weak<Pipe>>>> = PerProcess::new();

/// The program's end, and a writing end. The first reads as ended whenever there is none.
pub fn create() -> Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    // The process may be another user's by the time that it opens its own end.
    let _ = rustix::fs::fchmod(&reader, Mode::from_raw_mode(0o666));
    Ok((off_stdio(reader)?, writer))
}

fn reopen(fd: RawFd) -> Result<OwnedFd> {
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(format!("/proc/thread-self/fd/{fd}"), flags, Mode::empty())
}

struct Pipe {
    theirs: RawFd,
    id: FileId,
    /// Locked so that a purge keeps the order of events.
    ours: Mutex<Descriptor>,
}

/// A pipe from `create` that libibverbs now owns. Its records start with an object's address.
#[derive(Clone)]
pub struct EventPipe(Arc<Pipe>);

fn identify(fd: RawFd) -> Result<FileId> {
    require(fd >= 0, Errno::BADF)?;
    // SAFETY: the call reports a descriptor that is not open, and changes nothing.
    FileId::of(unsafe { BorrowedFd::borrow_raw(fd) })
}

impl EventPipe {
    pub fn open(theirs: RawFd) -> Result<EventPipe> {
        let (id, mut open) = (identify(theirs)?, OPEN.get().lock());
        if let Some(pipe) = open.get(&theirs).and_then(Weak::upgrade).filter(|pipe| pipe.id == id) {
            return Ok(EventPipe(pipe));
        }
        let ours = Mutex::new(Descriptor::new(reopen(theirs)?)?);
        let pipe = Arc::new(Pipe { theirs, id, ours });
        open.insert(theirs, Arc::downgrade(&pipe));
        Ok(EventPipe(pipe))
    }

    /// False if the program has closed its end.
    pub fn is_open(&self) -> bool {
        identify(self.0.theirs) == Ok(self.0.id)
    }

    /// A program that has closed our end must still hear that this has failed the device.
    fn with_our_end<T>(&self, act: impl FnOnce(BorrowedFd) -> Result<T>) -> Result<T> {
        let ours = self.0.ours.lock();
        match ours.as_fd() {
            fd if descriptor::is_open(fd) => act(fd),
            _ if self.is_open() => act(reopen(self.0.theirs)?.as_fd()),
            _ => Err(Errno::BADF),
        }
    }

    /// Writes a record without blocking. Fails when the pipe is full and can grow no more.
    pub fn push(&self, record: &[u8]) -> Result<()> {
        self.with_our_end(|pipe| match write(pipe, record) {
            Err(Errno::AGAIN) => {
                fcntl_setpipe_size(pipe, 2 * fcntl_getpipe_size(pipe)?)?;
                write(pipe, record).map(drop)
            }
            written => written.map(drop),
        })
    }

    /// Removes an object's unread records, and counts them. Gives EBADF unless `is_open`.
    pub fn purge(&self, object: u64, record_len: usize) -> Result<u32> {
        require(self.is_open(), Errno::BADF)?;
        self.with_our_end(|pipe| {
            // The program may be reading too.
            let mut unread = vec![0; ioctl_fionread(pipe)? as usize];
            let len = read(pipe, &mut unread).unwrap_or(0);
            let kept: Vec<_> = unread[..len]
                .chunks(record_len)
                .filter(|record| !record.starts_with(&object.to_ne_bytes()))
                .collect();
            write(pipe, &kept.concat())?;
            Ok((len / record_len - kept.len()) as u32)
        })
    }
}
