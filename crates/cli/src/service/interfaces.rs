//! The machine's network interfaces. rtnetlink only says that something has changed; what, is asked anew.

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

fn any_socket() -> Option<OwnedFd> {
    net::socket(AddressFamily::UNIX, SocketType::DGRAM, None).ok()
}

pub fn index(name: &str) -> Option<u32> {
    netdevice::name_to_index(any_socket()?, name).ok()
}

pub fn link(index: u32) -> Option<Link> {
    let socket = any_socket()?;
    let name = netdevice::index_to_name(&socket, index).ok()?;
    // SAFETY: each request fills in the form of the union that is read after it.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
        let mut ask = |what| {
            (libc::ioctl(socket.as_raw_fd(), what, &mut request) == 0).then_some(request.ifr_ifru)
        };
        let (mtu, flags) = (
            ask(libc::SIOCGIFMTU)?.ifru_mtu as u32,
            i32::from(ask(libc::SIOCGIFFLAGS)?.ifru_flags),
        );
        let up = libc::IFF_UP | libc::IFF_RUNNING;
        Some(Link { name, mtu, has_carrier: flags & up == up })
    }
}
