//! The IP and UDP headers that a socket adds and strips, for those who must show them.

use crate::ids::Gid;
use crate::plain;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub const ROCE_PORT: u16 = 4791;
pub const UDP: u8 = 17;

plain! {
    /// The IP and UDP fields of a packet. An IPv4 address is held as a mapped IPv6 one.
    #[derive(PartialEq, Debug)]
    struct Route {
        source: Gid,
        destination: Gid,
        source_port: u16,
        traffic_class: u8,
        hop_limit: u8,
    }
}

pub fn gid_of(ip: IpAddr) -> Gid {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

pub fn ip_of(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

pub fn ipv4(gid: &Gid) -> Option<Ipv4Addr> {
    Ipv6Addr::from(*gid).to_ipv4_mapped()
}

impl Route {
    /// The route of an answer.
    pub fn back(&self) -> Route {
        let (source, destination) = (self.destination, self.source);
        Route { source, destination, source_port: ROCE_PORT, traffic_class: 0, hop_limit: 0 }
    }

    pub fn ipv4_ends(&self) -> Option<[Ipv4Addr; 2]> {
        Some([ipv4(&self.source)?, ipv4(&self.destination)?])
    }
}

/// The Internet checksum. Only the last part may have an odd length.
fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | pair.get(1).map_or(0, |&low| low.into());
    let sum: u32 = parts.iter().flat_map(|part| part.chunks(2)).map(word).sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    (!((sum + (sum >> 16)) as u16)).to_be_bytes()
}

impl Route {
    /// For a packet of `len` bytes. As in a GRH, an IPv4 header comes after 20 zeros.
    #[inline]
    pub fn ip_header(&self, len: usize, id: u16, flow_label: u32) -> [u8; 40] {
        let (mut bytes, udp_len) = ([0; 40], (8 + len) as u16);
        if let Some([source, destination]) = self.ipv4_ends() {
            let header = &mut bytes[20..];
            let words = [
                [0x45, self.traffic_class],
                udp_len.wrapping_add(20).to_be_bytes(),
                id.to_be_bytes(),
                [0x40, 0],
                [self.hop_limit, UDP],
            ];
            header[..10].copy_from_slice(words.as_flattened());
            header[12..].copy_from_slice([source.octets(), destination.octets()].as_flattened());
            let sum = checksum(&[header]);
            header[10..12].copy_from_slice(&sum);
        } else {
            let first = 6 << 28 | u32::from(self.traffic_class) << 20 | flow_label & 0xf_ffff;
            bytes[..4].copy_from_slice(&first.to_be_bytes());
            bytes[4..8]
                .copy_from_slice([udp_len.to_be_bytes(), [UDP, self.hop_limit]].as_flattened());
            bytes[8..].copy_from_slice([self.source, self.destination].as_flattened());
        }
        bytes
    }

    /// IPv4 addresses in their mapped form add up to the same checksum.
    pub fn udp_header(&self, packet: &[u8]) -> [u8; 8] {
        let len = (8 + packet.len()) as u16;
        let [from, to, len] = [self.source_port, ROCE_PORT, len].map(u16::to_be_bytes);
        let pseudo = [[0, UDP], len, from, to, len];
        let sum = checksum(&[&self.source, &self.destination, pseudo.as_flattened(), packet]);
        zerocopy::transmute!([from, to, len, if sum == [0; 2] { [0xff; 2] } else { sum }])
    }
}
