//! Sends and receives batches of packets, with their IP fields, in one system call each.
//!
//! A batch is packets of one length laid end to end, of which the last may be shorter.

use crate::socket::Place;
use libc::{SOL_IP, SOL_IPV6, SOL_UDP, c_int, in_addr, in6_addr, msghdr};
use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::io::{Errno, Result};
use softhca_os::last_errno;
use softhca_types::{ROCE_PORT, Route, ipv4};
use std::mem::zeroed;
use std::net::Ipv4Addr;

const UDP_SEGMENT: c_int = 103;
const UDP_GRO: c_int = 104;

#[repr(C)]
union SocketAddress {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

/// Room for control messages.
#[derive(Default)]
struct Control {
    words: [u64; 32],
    len: usize,
}

impl Control {
    fn push<T>(&mut self, level: c_int, kind: c_int, value: T) {
        // SAFETY: the assertion keeps the header and the value inside `words`.
        unsafe {
            let space = libc::CMSG_SPACE(size_of::<T>() as u32) as usize;
            assert!(self.len + space <= size_of_val(&self.words));
            let header = self.words.as_mut_ptr().byte_add(self.len).cast::<libc::cmsghdr>();
            ((*header).cmsg_level, (*header).cmsg_type) = (level, kind);
            (*header).cmsg_len = libc::CMSG_LEN(size_of::<T>() as u32) as _;
            libc::CMSG_DATA(header).cast::<T>().write_unaligned(value);
            self.len += space;
        }
    }
}

fn in_addr(ip: Ipv4Addr) -> in_addr {
    in_addr { s_addr: ip.to_bits().to_be() }
}

/// Makes the raw system call, which is no cancellation point and enters nobody's hooks.
///
/// # Safety
/// `data` must be valid for the call.
unsafe fn transfer(
    call: libc::c_long,
    socket: BorrowedFd,
    address: &mut SocketAddress,
    mut data: libc::iovec,
    control: &mut Control,
) -> Result<(usize, msghdr)> {
    // SAFETY: the message points at live memory of the lengths that it gives.
    unsafe {
        let mut message: msghdr = zeroed();
        (message.msg_name, message.msg_namelen) =
            ((&raw mut *address).cast(), size_of::<SocketAddress>() as _);
        (message.msg_iov, message.msg_iovlen) = (&mut data, 1);
        (message.msg_control, message.msg_controllen) =
            (control.words.as_mut_ptr().cast(), control.len as _);
        let saved = *libc::__errno_location();
        let len = libc::syscall(call, socket.as_raw_fd(), &raw mut message, libc::MSG_DONTWAIT);
        let outcome = usize::try_from(len).map_err(|_| last_errno());
        // An empty socket is no failure of the program's call.
        *libc::__errno_location() = saved;
        Ok((outcome?, message))
    }
}

/// Sends packets of `segment` bytes each, whose ICRCs are filled in.
pub fn send(
    socket: BorrowedFd,
    place: &Place,
    route: &Route,
    packets: &[u8],
    segment: usize,
) -> Result<()> {
    // SAFETY: zeros are a valid address.
    let (mut address, mut control): (SocketAddress, _) = (unsafe { zeroed() }, Control::default());
    let (class, hops) = (c_int::from(route.traffic_class), c_int::from(route.hop_limit));
    // Each control message costs time, and a socket that is bound to the source needs none for it.
    let (interface, names_source) = (place.interface, place.address != Some(route.source));
    // An IPv6 socket that takes IPv4 traffic also takes an IPv4 address.
    let (level, class_option, hop_option) = if let Some([source, destination]) = route.ipv4_ends() {
        let sin_family = libc::AF_INET as _;
        address.v4 = libc::sockaddr_in {
            sin_family,
            sin_port: ROCE_PORT.to_be(),
            sin_addr: in_addr(destination),
            sin_zero: [0; 8],
        };
        let ipi_ifindex = if destination.is_multicast() { interface as c_int } else { 0 };
        if names_source || ipi_ifindex != 0 {
            control.push(
                SOL_IP,
                libc::IP_PKTINFO,
                libc::in_pktinfo {
                    ipi_ifindex,
                    ipi_spec_dst: in_addr(source),
                    ipi_addr: in_addr(source),
                },
            );
        }
        (SOL_IP, libc::IP_TOS, libc::IP_TTL)
    } else {
        let (sin6_family, sin6_addr) =
            (libc::AF_INET6 as _, in6_addr { s6_addr: route.destination });
        address.v6 = libc::sockaddr_in6 {
            sin6_family,
            sin6_port: ROCE_PORT.to_be(),
            sin6_flowinfo: 0,
            sin6_addr,
            sin6_scope_id: interface,
        };
        let ipi6_ifindex =
            if route.destination[0] >= 0xfe || route.source[0] == 0xfe { interface } else { 0 };
        if names_source || ipi6_ifindex != 0 {
            control.push(
                SOL_IPV6,
                libc::IPV6_PKTINFO,
                libc::in6_pktinfo { ipi6_addr: in6_addr { s6_addr: route.source }, ipi6_ifindex },
            );
        }
        (SOL_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT)
    };
    // Many programs leave the hop limit at 0, which a socket refuses. They get the system's
    // default.
    for (option, value) in [(hop_option, hops), (class_option, class)] {
        if value != 0 {
            control.push(level, option, value);
        }
    }
    if packets.len() > segment {
        control.push(SOL_UDP, UDP_SEGMENT, segment as u16);
    }
    let data = libc::iovec { iov_base: packets.as_ptr().cast_mut().cast(), iov_len: packets.len() };
    // SAFETY: the kernel only reads `packets`.
    unsafe { transfer(libc::SYS_sendmsg, socket, &mut address, data, &mut control) }.map(drop)
}

/// Receives one batch. Returns its route, its length and the length of its packets.
pub fn receive(
    socket: BorrowedFd,
    place: &Place,
    buffer: &mut [u8],
) -> Result<(Route, usize, usize)> {
    let data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let mut control = Control { len: size_of::<[u64; 32]>(), ..Control::default() };
    let mapped =
        |ip: in_addr| Ipv4Addr::from_bits(u32::from_be(ip.s_addr)).to_ipv6_mapped().octets();
    // SAFETY: the kernel fills in the address and the control messages, each of the type that it
    // names.
    unsafe {
        let (mut address, mut route): (SocketAddress, Route) = zeroed();
        let (len, message) = transfer(libc::SYS_recvmsg, socket, &mut address, data, &mut control)?;
        let is_ipv4 = address.v4.sin_family == libc::AF_INET as _;
        route.source =
            if is_ipv4 { mapped(address.v4.sin_addr) } else { address.v6.sin6_addr.s6_addr };
        route.destination = place.address.unwrap_or_default();
        route.source_port = u16::from_be(address.v4.sin_port);
        let (mut segment, mut header) = (len, libc::CMSG_FIRSTHDR(&message));
        while !header.is_null() {
            let value = libc::CMSG_DATA(header);
            let int = || value.cast::<c_int>().read_unaligned();
            match ((*header).cmsg_level, (*header).cmsg_type) {
                (SOL_IP, libc::IP_PKTINFO) => {
                    route.destination =
                        mapped(value.cast::<libc::in_pktinfo>().read_unaligned().ipi_addr)
                }
                (SOL_IPV6, libc::IPV6_PKTINFO) => {
                    route.destination = value.cast::<[u8; 16]>().read()
                }
                (SOL_IP, libc::IP_TOS) => route.traffic_class = value.read(),
                (SOL_IPV6, libc::IPV6_TCLASS) => route.traffic_class = int() as u8,
                (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                    route.hop_limit = int() as u8
                }
                (SOL_UDP, UDP_GRO) => segment = int() as usize,
                _ => {}
            }
            header = libc::CMSG_NXTHDR(&message, header);
        }
        if ipv4(&route.source).is_some() != ipv4(&route.destination).is_some() {
            return Err(Errno::BADMSG);
        }
        Ok((route, len, segment.max(1)))
    }
}
