//! Messages with descriptors over a fabric's Unix socket.

use rustix::fd::{AsRawFd, BorrowedFd, OwnedFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, IoSlice, IoSliceMut, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, ReturnFlags, SendFlags, SocketAddrUnix};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SocketFlags, SocketType};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};
use std::mem::MaybeUninit;
use std::path::Path;

pub const FILE_NAME: &str = "socket";
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(4));

fn new_socket(flags: SocketFlags) -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags | SocketFlags::CLOEXEC, None)
}

/// Calls `with` on the socket's address. A folder too deep for `sun_path` is reached through /proc.
fn address(dir: &Path, with: impl FnOnce(&SocketAddrUnix) -> Result<()>) -> Result<()> {
    if let Ok(address) = SocketAddrUnix::new(dir.join(FILE_NAME)) {
        return with(&address);
    }
    let dir = rustix::fs::open(dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    with(&SocketAddrUnix::new(format!("/proc/self/fd/{}/{FILE_NAME}", dir.as_raw_fd()))?)
}

pub fn connect(dir: &Path) -> Result<OwnedFd> {
    let socket = new_socket(SocketFlags::empty())?;
    address(dir, |address| retry_on_intr(|| net::connect(&socket, address)))?;
    Ok(socket)
}

pub fn listen(dir: &Path) -> Result<OwnedFd> {
    let socket = new_socket(SocketFlags::NONBLOCK)?;
    address(dir, |address| net::bind(&socket, address))?;
    net::listen(&socket, 1024)?;
    Ok(socket)
}

/// Who the other end is. Its process id is 0 if it has none in our namespace.
pub fn peer(socket: BorrowedFd) -> Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, value) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `peer` has room for `len` bytes. rustix's wrapper cannot return a pid of 0.
    let failed =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) };
    if failed == 0 { Ok(peer) } else { Err(Errno::ACCESS) }
}

pub fn send(socket: BorrowedFd, word: u32, body: &[u8], fds: &[BorrowedFd]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::INVAL);
    }
    let word = word.to_ne_bytes();
    let parts = [IoSlice::new(&word), IoSlice::new(body)];
    retry_on_intr(|| net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL)).map(drop)
}

pub struct Message<'a> {
    /// The command number or the errno.
    pub word: u32,
    pub body: &'a [u8],
    pub fds: Vec<OwnedFd>,
}

/// Gives EPIPE at the end of the stream, and EMFILE if descriptors could not be received.
pub fn receive<'a>(socket: BorrowedFd, buffer: &'a mut [u8]) -> Result<Message<'a>> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got = retry_on_intr(|| {
        net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    if got.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE);
    }
    let (word, body) = buffer[..got.bytes].split_first_chunk().ok_or(Errno::PIPE)?;
    Ok(Message { word: u32::from_ne_bytes(*word), body, fds })
}

/// Sends a reply that is only an errno. EMFILE would blame the client for our own lack.
pub fn refuse(socket: BorrowedFd, errno: Errno) -> Result<()> {
    let errno = if errno == Errno::MFILE { Errno::NFILE } else { errno };
    send(socket, errno.raw_os_error() as u32, &[], &[])
}
