//! The state of a network interface.

use rustix::fd::{AsRawFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketType, netdevice};

pub struct Link {
    pub name: String,
    pub mtu: u32,
    pub has_carrier: bool,
}

fn any_socket() -> Result<OwnedFd> {
    net::socket(AddressFamily::UNIX, SocketType::DGRAM, None)
}

pub fn index(name: &str) -> Option<u32> {
    netdevice::name_to_index(any_socket().ok()?, name).ok()
}

/// `None` only if the interface is gone. An error, as in the middle of a renaming, says nothing.
pub fn link(index: u32) -> Result<Option<Link>> {
    let socket = any_socket()?;
    let name = match netdevice::index_to_name(&socket, index) {
        Err(Errno::NODEV) => return Ok(None),
        name => name?,
    };
    // SAFETY: each request fills in the form of the union that is read after it.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
        let mut ask = |what| {
            let failed = libc::ioctl(socket.as_raw_fd(), what, &mut request) != 0;
            if failed { Err(softhca_os::last_errno()) } else { Ok(request.ifr_ifru) }
        };
        let (mtu, flags) = (
            ask(libc::SIOCGIFMTU)?.ifru_mtu as u32,
            i32::from(ask(libc::SIOCGIFFLAGS)?.ifru_flags),
        );
        let up = libc::IFF_UP | libc::IFF_RUNNING;
        Ok(Some(Link { name, mtu, has_carrier: flags & up == up }))
    }
}
