//! This process's one connection to the connection manager. It holds no state in the service, so a
//! forked child, or a program that has closed every descriptor, just makes another.

use rustix::fd::{BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use rustix::io::{Errno, Result};
use softhca_control::client::Client;
use softhca_control::cm::{self, Description, Reply, Request};
use softhca_control::fabric::{self, DIR_VARIABLE};
use softhca_control::{guest, setting, socket};
use softhca_os::{descriptor, heap, signals};
use softhca_types::VERSION;
use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use zerocopy::{FromBytes, IntoBytes};

pub struct Link {
    /// With its inode, since the program may close the descriptor and reuse its number.
    socket: Option<(RawFd, u64)>,
    /// From the last reply, with its channel.
    pub last: Option<(u64, Description)>,
    /// With `--check`, the channels that this process has opened or been told about. A child
    /// does not free them, as a thread may have been changing them.
    pub channels: ManuallyDrop<BTreeSet<u64>>,
}

const UNCONNECTED: Link =
    Link { socket: None, last: None, channels: ManuallyDrop::new(BTreeSet::new()) };

struct Shared(UnsafeCell<Mutex<Link>>);
// SAFETY: the mutex is only replaced while the process has one thread.
unsafe impl Sync for Shared {}
static LINK: Shared = Shared(UnsafeCell::new(Mutex::new(UNCONNECTED)));

/// Runs `work` as the kernel would a system call: a signal handler, which may use librdmacm itself
/// or never return, runs only afterwards.
pub fn with<T>(work: impl FnOnce(&mut Link) -> T) -> T {
    let _undisturbed = (signals::defer_cancellation(), signals::block());
    // SAFETY: see `Shared`.
    let link = unsafe { &*LINK.0.get() };
    work(&mut link.lock().unwrap_or_else(PoisonError::into_inner))
}

/// The lock is not held across a fork, which would then wait for the service, and for a thread that
/// needs the allocator's locks.
///
/// # Safety
/// Call it only in a new child.
pub unsafe fn start_afresh() {
    // SAFETY: no other thread exists. If one was halfway through a change, `close` sees that.
    let inherited = unsafe { LINK.0.get().replace(Mutex::new(UNCONNECTED)) };
    inherited.into_inner().unwrap_or_else(PoisonError::into_inner).close();
}

fn connect() -> io::Result<OwnedFd> {
    heap::check_malloc()?;
    let dir = PathBuf::from(setting::variable(DIR_VARIABLE).ok_or(Errno::NODEV)?);
    // Starts the service if need be, checks its version, and keeps it from leaving meanwhile.
    let _client = Client::connect(&dir, &fabric::command())?;
    let socket = guest::connect(&dir, cm::FOLDER)?;
    Ok(descriptor::put_away(socket)?)
}

impl Link {
    fn current(&self) -> Option<BorrowedFd<'static>> {
        let (fd, inode) = self.socket?;
        // SAFETY: the descriptor is only used further if it is still our socket.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        let found = rustix::fs::fstat(fd).ok()?;
        (found.st_ino == inode && found.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(fd)
    }

    pub fn socket(&mut self) -> Result<BorrowedFd<'static>> {
        if let Some(socket) = self.current() {
            return Ok(socket);
        }
        let socket = connect().map_err(|error| {
            Errno::from_io_error(&error).unwrap_or_else(|| {
                super::say(format_args!("{error}"));
                Errno::NODEV
            })
        })?;
        let inode = rustix::fs::fstat(&socket)?.st_ino;
        self.socket = Some((socket.into_raw_fd(), inode));
        self.current().ok_or(Errno::BADF)
    }

    fn close(&mut self) {
        if let (Some(_), Some((fd, _))) = (self.current(), self.socket.take()) {
            // SAFETY: the descriptor is ours, and has been forgotten.
            unsafe { rustix::io::close(fd) };
        }
        self.last = None;
    }

    /// Gives ENODEV if the service has died. The next call then starts another.
    pub fn call(&mut self, request: Request, written: &[u8], fds: &[BorrowedFd]) -> Result<Reply> {
        const HEAD: usize = size_of::<Request>();
        let mut buffer = [0; HEAD + cm::MAX_WRITE_LEN];
        let body = buffer.get_mut(..HEAD + written.len()).ok_or(Errno::INVAL)?;
        body[..HEAD].copy_from_slice(request.as_bytes());
        body[HEAD..].copy_from_slice(written);

        self.last = None;
        let socket = self.socket()?;
        let sent = socket::send(socket, VERSION, body, fds);
        let Ok(message) = sent.and_then(|()| socket::receive(socket, &mut buffer)) else {
            self.close();
            return Err(Errno::NODEV);
        };
        let reply = match message.word {
            0 => Reply::read_from_bytes(message.body).map_err(|_| Errno::PROTO)?,
            errno @ 1..4096 => return Err(Errno::from_raw_os_error(errno as i32)),
            _ => return Err(Errno::PROTO),
        };
        self.last = Some((request.channel, reply.description));
        Ok(reply)
    }
}
