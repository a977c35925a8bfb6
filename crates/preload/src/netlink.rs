//! Stands in for NETLINK_RDMA, which `rdma` speaks. The socket is one of a pair whose other end the
//! service has, so only the calls that carry an address need help.

use crate::next::{self, hooks};
use crate::{cm, errno, fail, paths};
use libc::{AF_NETLINK, c_int, c_void, sockaddr_nl, socklen_t};
use rustix::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, FdFlags, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use softhca_control::client::Client;
use softhca_control::command::ServeNetlink;
use softhca_control::fabric;
use softhca_os::signals;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Marks a socket as ours. The mark follows it through `dup` and `fork`.
const MODE: u32 = libc::S_IFSOCK | libc::S_ISVTX | 0o602;

/// Relaxed: a thread that has been given a socket has synchronized with its maker.
static USED: AtomicBool = AtomicBool::new(false);

fn open(dir: &std::path::Path, kind: c_int) -> Result<OwnedFd> {
    let _uncancellable = signals::defer_cancellation();
    let (ours, theirs) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    rustix::fs::fchmod(&ours, Mode::from_raw_mode(MODE))?;
    if kind & libc::SOCK_NONBLOCK != 0 {
        rustix::fs::fcntl_setfl(&ours, OFlags::NONBLOCK)?;
    }
    if kind & libc::SOCK_CLOEXEC == 0 {
        rustix::io::fcntl_setfd(&ours, FdFlags::empty())?;
    }
    let mut service = Client::connect(dir, &fabric::command()).map_err(|error| {
        cm::say(format_args!("{error}"));
        Errno::PROTONOSUPPORT
    })?;
    let port = rustix::fs::fstat(&ours)?.st_ino as u32;
    service.call_with_fds(&ServeNetlink { port }, &[theirs.as_fd()])?;
    USED.store(true, Relaxed);
    Ok(ours)
}

/// The netlink address of `fd`, if it is one of ours.
#[inline]
fn port_of(fd: c_int) -> Option<u32> {
    (fd >= 0 && USED.load(Relaxed)).then_some(())?;
    // SAFETY: fstat fails harmlessly on a closed descriptor.
    let found = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok()?;
    (found.st_mode == MODE).then_some(found.st_ino as u32)
}

/// Where a call is to leave an address.
pub struct Room {
    address: *mut c_void,
    len: *mut socklen_t,
    size: usize,
}

impl Room {
    /// `None` unless `fd` is ours and an address is wanted.
    ///
    /// # Safety
    /// `place` gives the program's pointers, each of which is null or valid.
    #[inline]
    pub unsafe fn of(fd: c_int, place: impl Fn() -> (*mut c_void, *mut socklen_t)) -> Option<Room> {
        let (address, len) = port_of(fd).map(|_| place()).filter(|place| !place.0.is_null())?;
        // SAFETY: the caller's promise.
        Some(Room { address, len, size: *unsafe { len.as_ref() }? as usize })
    }

    fn fill(&self, port: u32) {
        // SAFETY: zeros are an address, and `of` was promised that the pointers are valid.
        unsafe {
            let mut address: sockaddr_nl = std::mem::zeroed();
            (address.nl_family, address.nl_pid) = (AF_NETLINK as u16, port);
            self.address
                .copy_from((&raw const address).cast(), self.size.min(size_of_val(&address)));
            self.len.write(size_of_val(&address) as socklen_t);
        }
    }
}

/// Makes a call that receives, and names the kernel as the sender in `room`.
#[inline]
pub fn from_kernel(room: Option<Room>, receive: impl FnOnce() -> isize) -> isize {
    let result = receive();
    room.iter().filter(|_| result >= 0).for_each(|room| room.fill(0));
    result
}

/// # Safety
/// `address` is null or has `len` bytes.
unsafe fn is_netlink(fd: c_int, address: *const sockaddr_nl, len: socklen_t) -> bool {
    // SAFETY: the caller's promise.
    let family = || unsafe { address.as_ref() }.map(|address| c_int::from(address.nl_family));
    port_of(fd).is_some()
        && len as usize >= size_of::<sockaddr_nl>()
        && family() == Some(AF_NETLINK)
}

hooks! {
    [socket] (domain: c_int, kind: c_int, protocol: c_int) -> c_int = |real| {
        let is_rdma = (domain, protocol) == (AF_NETLINK, libc::NETLINK_RDMA);
        match is_rdma.then(paths::fabric_dir).flatten() {
            None => real(domain, kind, protocol),
            // libibverbs reads SYSFS_PATH only when it cannot ask over netlink.
            Some(_) if next::is_loaded(c"ibverbs") => fail(libc::EPROTONOSUPPORT, -1),
            Some(dir) => match (*errno(), open(dir, kind)) {
                (saved, Ok(socket)) => fail(saved, socket.into_raw_fd()),
                (_, Err(error)) => fail(error.raw_os_error(), -1),
            },
        }
    };
    [bind, connect] (fd: c_int, address: *const sockaddr_nl, len: socklen_t) -> c_int = |real| {
        match is_netlink(fd, address, len) {
            // There are no notifications to subscribe to.
            true if (*address).nl_groups != 0 => fail(libc::EOPNOTSUPP, -1),
            true => 0,
            false => real(fd, address, len),
        }
    };
    [getsockname] (fd: c_int, address: *mut c_void, len: *mut socklen_t) -> c_int =
        |real| match Room::of(fd, || (address, len)).zip(port_of(fd)) {
            Some((room, port)) => { room.fill(port); 0 }
            None => real(fd, address, len),
        };
}
