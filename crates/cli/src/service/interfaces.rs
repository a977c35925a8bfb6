//! The machine's network interfaces. rtnetlink only says that something has changed; what, is asked
//! anew.

use super::device::GidEntry;
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, netdevice};

pub struct Link {
    pub name: String,
    pub mtu: u32,
    pub has_carrier: bool,
}

/// A socket that becomes readable when a link or an address changes.
pub fn watch() -> Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::NONBLOCK, None)?;
    let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
    net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32)).map(|()| socket)
}

pub fn drain(watcher: &OwnedFd) {
    while let Ok(_) | Err(Errno::NOBUFS) = net::recv(watcher, &mut [0; 1], RecvFlags::DONTWAIT) {}
}

/// Every address, IPv4 first.
pub fn addresses() -> std::io::Result<Vec<GidEntry>> {
    let mut found = if_addrs::get_if_addrs()?;
    found.sort_by_key(|interface| interface.ip().is_ipv6());
    Ok(found.iter().map(|interface| GidEntry::new(interface.ip(), &interface.name)).collect())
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
            if failed { Err(softhca_wire::socket::last_errno()) } else { Ok(request.ifr_ifru) }
        };
        let (mtu, flags) = (
            ask(libc::SIOCGIFMTU)?.ifru_mtu as u32,
            i32::from(ask(libc::SIOCGIFFLAGS)?.ifru_flags),
        );
        let up = libc::IFF_UP | libc::IFF_RUNNING;
        Ok(Some(Link { name, mtu, has_carrier: flags & up == up }))
    }
}
