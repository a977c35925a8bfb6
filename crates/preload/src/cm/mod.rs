//! Stands in for /dev/infiniband/rdma_cm. The service does the work; this side follows the
//! commands' pointers and does the waiting. `softhca_control::cm` describes the arrangement.

mod check;
pub mod link;

use crate::{errno, fail, next};
use libc::{c_int, c_void};
use link::Link;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, FdFlags, Result};
use rustix::pipe::{PipeFlags, pipe_with};
use softhca_control::cm::abi::{self, Query, Resolve, SetOption, Written};
use softhca_control::cm::{Reply, Request};
use softhca_control::debug;
use softhca_os::{heap, signals};
use softhca_types::Qpn;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use zerocopy::FromBytes;

pub const DEVICE: &[u8] = b"/dev/infiniband/rdma_cm";

/// Marks a pipe as a channel. The mark follows it through `dup` and `fork`.
const CHANNEL_MODE: u32 = libc::S_IFIFO | libc::S_ISVTX | 0o402;
/// The mark where a pipe's mode cannot change, as under gVisor: the signal for O_ASYNC.
const CHANNEL_SIGNAL: c_int = libc::SIGWINCH;
// From <fcntl.h>.
const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;

/// Relaxed: a thread that has been given a channel has synchronized with its opener.
static USED: AtomicBool = AtomicBool::new(false);
static MARKS_BY_SIGNAL: AtomicBool = AtomicBool::new(false);

pub fn say(line: std::fmt::Arguments) {
    use std::io::Write;
    let _uncancellable = signals::defer_cancellation();
    let _ = std::io::stderr().write_all(format!("softhca: {line}\n").as_bytes());
}

fn mark(pipe: &OwnedFd) -> Result<()> {
    rustix::fs::fchmod(pipe, Mode::from_raw_mode(CHANNEL_MODE)).or_else(|refusal| {
        MARKS_BY_SIGNAL.store(true, Relaxed);
        // SAFETY: the call takes a plain number.
        let failed = unsafe { libc::fcntl(pipe.as_raw_fd(), F_SETSIG, CHANNEL_SIGNAL) };
        if failed == 0 { Ok(()) } else { Err(refusal) }
    })
}

fn open_channel(flags: c_int) -> Result<OwnedFd> {
    heap::check_malloc()?;
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    mark(&reader)?;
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
    check::opened(rustix::fs::fstat(&reader)?.st_ino);
    USED.store(true, Relaxed);
    Ok(reader)
}

pub fn open(flags: c_int) -> c_int {
    let _uncancellable = signals::defer_cancellation();
    open_channel(flags).map_or_else(|error| fail(error.raw_os_error(), -1), OwnedFd::into_raw_fd)
}

/// Whether a file with this mode is a channel. `fd` is its descriptor, or negative.
pub fn is_channel(fd: c_int, mode: u32) -> bool {
    let may_have_signal =
        fd >= 0 && mode & libc::S_IFMT == libc::S_IFIFO && MARKS_BY_SIGNAL.load(Relaxed);
    // SAFETY: the call only reads a number.
    let has_signal = || unsafe { libc::fcntl(fd, F_GETSIG) } == CHANNEL_SIGNAL;
    USED.load(Relaxed) && (mode == CHANNEL_MODE || may_have_signal && has_signal())
}

/// The channel that `fd` is, if it is one.
pub fn channel(fd: c_int) -> Option<u64> {
    if fd < 0 || !USED.load(Relaxed) {
        return None;
    }
    // SAFETY: fstat fails harmlessly on a closed descriptor.
    let found = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok()?;
    is_channel(fd, found.st_mode).then_some(found.st_ino)
}

/// Waits until the pipe has a byte. As on the real device, this obeys O_NONBLOCK and SA_RESTART and
/// is a cancellation point, so no caller may own anything meanwhile. That includes the byte, which
/// would be lost if a signal handler never returned: it stays in the pipe, as the read faults.
fn wait_for_event(fd: c_int) -> Result<()> {
    static READ_ONLY: u8 = 1;
    let saved = *errno();
    // SAFETY: the kernel cannot write there, and says so.
    let got = unsafe {
        let read = next!(read: fn(c_int, *const u8, usize) -> isize).ok_or(Errno::NOSYS)?;
        read(fd, &READ_ONLY, 1)
    };
    match (got, *errno()) {
        (-1, libc::EFAULT) => fail(saved, Ok(())),
        (-1, code) => Err(Errno::from_raw_os_error(code)),
        _ => Err(Errno::NODEV),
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

fn get_event(fd: c_int, request: Request, bytes: &[u8]) -> Result<Reply> {
    loop {
        let is_open = channel(fd) == Some(request.channel);
        let error = match if is_open { wait_for_event(fd) } else { Err(Errno::BADF) } {
            Ok(()) => match link::with(|link| take_and_call(link, fd, request, bytes)) {
                Ok(reply) => return Ok(reply),
                // Another thread has the event, or it went away with its id.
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

/// Takes a byte if there is one, without waiting, whatever the flags of `fd`.
fn try_to_take(fd: c_int) -> Result<bool> {
    let mut byte = [0u8];
    let room = libc::iovec { iov_base: byte.as_mut_ptr().cast(), iov_len: 1 };
    // SAFETY: there is room for one byte.
    let taken = unsafe { libc::syscall(libc::SYS_vmsplice, fd, &room, 1, libc::SPLICE_F_NONBLOCK) };
    if taken != -1 || *errno() == libc::EAGAIN {
        return Ok(taken == 1);
    }
    // Some containers deny that call. This way needs a free descriptor.
    let (path, flags) = (format!("/proc/thread-self/fd/{fd}"), OFlags::NONBLOCK | OFlags::CLOEXEC);
    let pipe = rustix::fs::open(path, flags, Mode::empty())?;
    Ok(rustix::io::read(pipe, &mut byte) == Ok(1))
}

/// Takes a byte and tells the service, with no signal in between. Gives EAGAIN if there is none.
fn take_and_call(link: &mut Link, fd: c_int, request: Request, bytes: &[u8]) -> Result<Reply> {
    // First what can fail, or the byte would be lost.
    link.socket()?;
    // Another thread may have closed the channel while we waited for the link.
    if channel(fd) != Some(request.channel) || !try_to_take(fd)? {
        return Err(Errno::AGAIN);
    }
    link.call(request, bytes, &[])
}

/// Takes back the bytes whose events are gone.
fn silence(link: &mut Link, fd: c_int, channel: u64) {
    let request = Request { action: Request::SILENCED, channel, operand: 0 };
    while take_and_call(link, fd, request, &[]).is_ok_and(|reply| reply.flags & Reply::STALE != 0) {
    }
}

/// On hardware, a message that the peer received before it disconnected has completed by the time
/// that the program hears of the disconnection.
fn catch_up(qpn: Qpn) {
    let _undisturbed = (signals::defer_cancellation(), signals::block());
    crate::PROVIDER.get().inspect(|provider| (provider.catch_up)(qpn));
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
    check::used(channel);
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
        // Our acknowledgements leave before the request to disconnect.
        abi::DISCONNECT | abi::DESTROY_ID => catch_up(Qpn(0)),
        abi::MIGRATE_ID => {
            let old = written.read::<Query>()?.value as c_int;
            request.operand = self::channel(old).ok_or(Errno::INVAL)?;
            source = (old, request.operand);
        }
        _ => {}
    }
    let reply = match written.command {
        abi::GET_EVENT => get_event(fd, request, bytes)?,
        _ => link::with(|link| {
            let reply = link.call(request, bytes, &[])?;
            if reply.flags & Reply::STALE != 0 {
                silence(link, source.0, source.1);
            }
            Ok(reply)
        })?,
    };
    let event = abi::Event::read_from_bytes(&reply.response[..]).ok();
    if written.command == abi::GET_EVENT
        && event.is_some_and(|event| event.event == abi::EventType::Disconnected as u32)
    {
        catch_up(reply.description.qpn);
    }
    respond(reply.response.get(..reply.response_len as usize).ok_or(Errno::PROTO)?);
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
