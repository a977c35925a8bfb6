//! Makes UDP sockets fit for RoCEv2.

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP, c_int};
use rustix::fd::{AsFd, AsRawFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use softhca_os::last_errno;
use softhca_types::{Gid, ROCE_PORT, ipv4};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

/// Asked for each way. The kernel grants no more than net.core.rmem_max and wmem_max allow.
pub const BUFFER_SIZE: usize = 4 << 20;
const UDP_NO_CHECK6_RX: c_int = 102;
const UDP_GRO: c_int = 104;

/// Sets a socket option that rustix has no call for.
pub fn set<T>(socket: impl AsFd, level: c_int, name: c_int, value: &T) -> Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of `value`.
    let failed = unsafe { libc::setsockopt(fd, level, name, (&raw const *value).cast(), len) };
    if failed == 0 { Ok(()) } else { Err(last_errno()) }
}

/// What a socket listens on.
#[derive(Clone, Copy)]
pub struct Place {
    /// `None` for all of the interface's addresses, of both families.
    pub address: Option<Gid>,
    pub interface: u32,
}

impl Place {
    pub fn of(socket: impl AsFd, interface: u32) -> Result<Place> {
        let ip = match SocketAddr::try_from(net::getsockname(socket)?)?.ip() {
            ip if ip.is_unspecified() => None,
            IpAddr::V4(ip) => Some(ip.to_ipv6_mapped()),
            IpAddr::V6(ip) => Some(ip),
        };
        Ok(Place { address: ip.map(|ip| ip.octets()), interface })
    }
}

/// Has a socket report the hop limit of packets. It is 0 otherwise.
pub fn read_whole_headers(socket: impl AsFd) {
    for (level, name) in [(SOL_IP, libc::IP_RECVTTL), (SOL_IPV6, libc::IPV6_RECVHOPLIMIT)] {
        // An IPv4 socket refuses the second.
        let _ = set(&socket, level, name, &1);
    }
}

fn unbound(is_ipv6: bool, is_wildcard: bool) -> Result<OwnedFd> {
    let family = if is_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = net::socket_with(
        family,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    // An IPv6 socket takes the IPv4 options too, for the IPv4 traffic that it carries.
    let mut options = vec![
        (SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO),
        (SOL_IP, libc::IP_PKTINFO, is_wildcard.into()),
        (SOL_IP, libc::IP_MULTICAST_ALL, 0),
        // For the marks of congestion.
        (SOL_IP, libc::IP_RECVTOS, 1),
    ];
    if is_ipv6 {
        options.extend([
            (SOL_IPV6, libc::IPV6_V6ONLY, 0),
            (SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO),
            (SOL_IPV6, libc::IPV6_RECVPKTINFO, is_wildcard.into()),
            (SOL_IPV6, libc::IPV6_MULTICAST_ALL, 0),
            (SOL_IPV6, libc::IPV6_RECVTCLASS, 1),
            // RoCE senders leave the UDP checksum at zero.
            (SOL_UDP, UDP_NO_CHECK6_RX, 1),
        ]);
    }
    options.into_iter().try_for_each(|(level, name, value)| set(&socket, level, name, &value))?;
    // These only add speed.
    let _ = set(&socket, SOL_UDP, UDP_GRO, &1);
    let _ = sockopt::set_socket_recv_buffer_size(&socket, BUFFER_SIZE);
    let _ = sockopt::set_socket_send_buffer_size(&socket, BUFFER_SIZE);
    Ok(socket)
}

/// Binds the RoCEv2 port. Unless `shared`, that fails if anyone else has it.
pub fn bind(place: Place, shared: bool) -> Result<OwnedFd> {
    let is_wildcard = place.address.is_none();
    let v4 = |ip: Ipv4Addr| {
        Ok::<_, Errno>((unbound(false, is_wildcard)?, SocketAddr::from((ip, ROCE_PORT))))
    };
    let v6 = |ip| {
        Ok((
            unbound(true, is_wildcard)?,
            SocketAddrV6::new(ip, ROCE_PORT, 0, place.interface).into(),
        ))
    };
    let (socket, address) = match place.address {
        Some(gid) => ipv4(&gid).map_or_else(|| v6(gid.into()), v4)?,
        None => v6(Ipv6Addr::UNSPECIFIED).or_else(|_| v4(Ipv4Addr::UNSPECIFIED))?,
    };
    if is_wildcard || address.ip().is_multicast() {
        set(&socket, SOL_SOCKET, libc::SO_BINDTOIFINDEX, &place.interface)?;
    }
    sockopt::set_socket_reuseport(&socket, shared)?;
    net::bind(&socket, &address)?;
    Ok(socket)
}

/// A socket that receives one multicast group on one interface.
pub fn join(group: Gid, interface: u32) -> Result<OwnedFd> {
    let socket = bind(Place { address: Some(group), interface }, true)?;
    match ipv4(&group) {
        Some(ip) => sockopt::set_ip_add_membership_with_ifindex(
            &socket,
            &ip,
            &Ipv4Addr::UNSPECIFIED,
            interface,
        )?,
        None => sockopt::set_ipv6_add_membership(&socket, &group.into(), interface)?,
    }
    Ok(socket)
}
