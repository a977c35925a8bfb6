//! Stands in for /dev/infiniband/rdma_cm. The service does the work; this side follows the
//! commands' pointers and does the waiting. `softhca_control::cm` describes the arrangement.

pub mod link;

use crate::{errno, fail, next};
use libc::{c_int, c_void};
use rustix::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, FdFlags, Result};
use rustix::pipe::{PipeFlags, pipe_with};
use softhca_control::cm::abi::{self, Query, Resolve, SetOption, Written};
use softhca_control::cm::{Reply, Request};
use softhca_control::{debug, headroom, signals};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub const DEVICE: &[u8] = b"/dev/infiniband/rdma_cm";

/// Marks a pipe as a channel. The mark follows it through `dup` and `fork`.
const CHANNEL_MODE: u32 = libc::S_IFIFO | libc::S_ISVTX | 0o402;

/// Relaxed: a thread that has been given a channel has synchronized with its opener.
static USED: AtomicBool = AtomicBool::new(false);

pub fn say(line: std::fmt::Arguments) {
    use std::io::Write;
    let _uncancellable = signals::defer_cancellation();
    let _ = std::io::stderr().write_all(format!("softhca: {line}\n").as_bytes());
}

fn open_channel(flags: c_int) -> Result<OwnedFd> {
    headroom::check()?;
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fchmod(&reader, Mode::from_raw_mode(CHANNEL_MODE))?;
    if flags & libc::O_NONBLOCK != 0 {
        rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    }
    if flags & libc::O_CLOEXEC == 0 {
        rustix::io::fcntl_setfd(&reader, FdFlags::empty())?;
    }
    let request = Request { action: Request::OPEN, channel: 0, operand: 0 };
    // The provider reports a capture that cannot be opened.
    let capture = debug::capture_path().and_then(|path| debug::open_capture(&path).ok());
    let fds: Vec<_> = capture.iter().chain([&writer]).map(AsFd::as_fd).collect();
    link::with(|link| match link.call(request, &[], &fds) {
        // The link may have been to a service that has since died.
        Err(Errno::NODEV) => link.call(request, &[], &fds),
        result => result,
    })?;
    USED.store(true, Relaxed);
    Ok(reader)
}

pub fn open(flags: c_int) -> c_int {
    let _uncancellable = signals::defer_cancellation();
    open_channel(flags).map_or_else(|error| fail(error.raw_os_error(), -1), OwnedFd::into_raw_fd)
}

pub fn is_channel_mode(mode: u32) -> bool {
    mode == CHANNEL_MODE && USED.load(Relaxed)
}

/// The channel that `fd` is, if it is one.
pub fn channel(fd: c_int) -> Option<u64> {
    if fd < 0 || !USED.load(Relaxed) {
        return None;
    }
    // SAFETY: fstat fails harmlessly on a closed descriptor.
    let found = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok()?;
    (found.st_mode == CHANNEL_MODE).then_some(found.st_ino)
}

/// Takes the channel's byte. As on the real device, this obeys O_NONBLOCK and SA_RESTART and is a
/// cancellation point, so no caller may own anything meanwhile.
fn wait_for_event(fd: c_int) -> Result<()> {
    let mut byte = 0u8;
    // SAFETY: there is room for one byte.
    let got = unsafe {
        let read = next!(read: fn(c_int, *mut u8, usize) -> isize).ok_or(Errno::NOSYS)?;
        read(fd, &mut byte, 1)
    };
    match got {
        1 => Ok(()),
        0 => Err(Errno::NODEV),
        _ => Err(Errno::from_raw_os_error(*errno())),
    }
}

/// Waits for nothing, in the manner of `wait_for_event`.
fn wait_for_signal() -> Errno {
    // SAFETY: the semaphore is initialized before use, and outlives the wait.
    unsafe {
        let mut never = std::mem::zeroed();
        libc::sem_init(&mut never, 0, 0);
        next!(sem_wait: fn(*mut libc::sem_t) -> c_int).map(|wait| wait(&mut never));
    }
    Errno::INTR
}

fn call(request: Request, written: &[u8]) -> Result<Reply> {
    link::with(|link| link.call(request, written, &[]))
}

fn get_event(fd: c_int, request: Request, bytes: &[u8]) -> Result<Reply> {
    loop {
        // First what can fail, or the byte would be lost.
        link::with(|link| link.socket())?;
        let is_open = channel(fd) == Some(request.channel);
        let error = match if is_open { wait_for_event(fd) } else { Err(Errno::BADF) } {
            Ok(()) => match call(request, bytes) {
                Ok(reply) => return Ok(reply),
                // The event went away with its id.
                Err(Errno::AGAIN) => None,
                Err(error) => Some(error),
            },
            Err(error @ (Errno::AGAIN | Errno::INTR)) => return Err(error),
            Err(error) => Some(error),
        };
        // Another thread has closed the channel. The real device would go on waiting, and programs
        // that end this way take an error for a failure.
        if channel(fd) != Some(request.channel) {
            return Err(wait_for_signal());
        }
        error.map_or(Ok(()), Err)?;
    }
}

/// Takes the channel's byte without waiting, whatever the flags of `fd`.
fn try_to_take(fd: c_int) -> bool {
    let mut byte = [0u8];
    let room = libc::iovec { iov_base: byte.as_mut_ptr().cast(), iov_len: 1 };
    // SAFETY: there is room for one byte.
    let taken = unsafe { libc::syscall(libc::SYS_vmsplice, fd, &room, 1, libc::SPLICE_F_NONBLOCK) };
    if taken != -1 || *errno() == libc::EAGAIN {
        return taken == 1;
    }
    // Some containers deny that call. This way needs a free descriptor.
    let (path, flags) = (format!("/proc/thread-self/fd/{fd}"), OFlags::NONBLOCK | OFlags::CLOEXEC);
    rustix::fs::open(path, flags, Mode::empty()).and_then(|pipe| rustix::io::read(pipe, &mut byte))
        == Ok(1)
}

/// Takes back a byte whose event is gone, unless another thread has taken it.
fn silence(fd: c_int, channel: u64) {
    let request = Request { action: Request::SILENCED, channel, operand: 0 };
    // Another thread may have closed it while we waited for the link.
    let is_taken = || self::channel(fd) == Some(channel) && try_to_take(fd);
    link::with(|link| is_taken().then(|| link.call(request, &[], &[])));
}

fn advise_network(written: &Written) {
    static ADVISED: AtomicBool = AtomicBool::new(false);
    if let Ok(Some(address)) = written.read().and_then(|resolve: Resolve| resolve.destination.get())
        && !ADVISED.swap(true, Relaxed)
    {
        say(format_args!(
            "{} is on another host, and the default device has no network port; \
             use `softhca run --netdev INTERFACE`",
            address.ip()
        ));
    }
}

/// # Safety
/// `option.value` is null or points to `option.len` bytes.
unsafe fn option_value(option: SetOption) -> Result<u64> {
    // SAFETY: by the caller's promise.
    Ok(unsafe {
        match option.len {
            _ if option.value == 0 => return Err(Errno::FAULT),
            1 => (option.value as *const u8).read().into(),
            4 => (option.value as *const u32).read_unaligned().into(),
            _ => 0,
        }
    })
}

/// # Safety
/// The pointers in the command are null or valid.
unsafe fn execute(fd: c_int, channel: u64, bytes: &[u8]) -> Result<()> {
    let written = Written::parse(bytes)?;
    let respond = |response: &[u8]| {
        if let Some(to) = written.response {
            // SAFETY: `parse` has checked that the caller offers room for this command's response.
            unsafe { (to as *mut u8).copy_from(response.as_ptr(), response.len()) };
        }
    };
    if let abi::QUERY_ROUTE | abi::INIT_QP_ATTR = written.command
        && let Some((owner, description)) = link::with(|link| link.last)
        && owner == channel
        && let Ok(response) = description.answer(&written)
    {
        respond(response);
        return Ok(());
    }

    let mut request = Request { action: Request::WRITE, channel, operand: 0 };
    // The channel that may be left without its events.
    let mut source = (fd, channel);
    match written.command {
        // SAFETY: by the caller's promise.
        abi::SET_OPTION => request.operand = unsafe { option_value(written.read()?)? },
        abi::MIGRATE_ID => {
            let old = written.read::<Query>()?.value as c_int;
            request.operand = self::channel(old).ok_or(Errno::INVAL)?;
            source = (old, request.operand);
        }
        _ => {}
    }
    let reply = match written.command {
        abi::GET_EVENT => get_event(fd, request, bytes)?,
        _ => call(request, bytes)?,
    };
    respond(reply.response.get(..reply.response_len as usize).ok_or(Errno::PROTO)?);
    if reply.flags & Reply::STALE != 0 {
        silence(source.0, source.1);
    }
    if reply.flags & Reply::NEEDS_NETWORK != 0 {
        advise_network(&written);
    }
    Ok(())
}

/// # Safety
/// As for `write`, and the pointers in the command are null or valid.
pub unsafe fn write(fd: c_int, channel: u64, data: *const c_void, len: usize) -> isize {
    let outcome = match len {
        _ if data.is_null() => Err(Errno::FAULT),
        // SAFETY: by the caller's promise.
        0..=softhca_control::cm::MAX_WRITE_LEN => unsafe {
            execute(fd, channel, std::slice::from_raw_parts(data.cast(), len))
        },
        _ => Err(Errno::INVAL),
    };
    outcome.map_or_else(|error| fail(error.raw_os_error(), -1), |()| len as isize)
}
