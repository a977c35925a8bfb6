//! The machine's network interfaces. rtnetlink only says that something has changed; what, is asked
//! anew.

use rustix::fd::OwnedFd;
use rustix::io::{Errno, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};
use softhca_types::{Gid, ROCE_PORT, gid_of};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

#[derive(Clone, PartialEq)]
pub struct GidEntry {
    pub gid: Gid,
    pub interface: String,
}

impl GidEntry {
    pub fn new(address: IpAddr, interface: &str) -> GidEntry {
        // An IPv4 alias is labelled "eth0:1".
        let interface = interface.split(':').next().unwrap_or(interface);
        GidEntry { gid: gid_of(address), interface: interface.into() }
    }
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

/// Asks the kernel's routing table. Connecting a UDP socket sends nothing.
pub fn route(from: Option<SocketAddr>, mut to: SocketAddr) -> Result<IpAddr> {
    let any: IpAddr =
        if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    to.set_port(ROCE_PORT);
    let socket = UdpSocket::bind(from.unwrap_or((any, 0).into()));
    let source = socket.and_then(|socket| socket.connect(to).and_then(|()| socket.local_addr()));
    source.map(|source| source.ip()).map_err(|e| Errno::from_io_error(&e).unwrap_or(Errno::INVAL))
}
