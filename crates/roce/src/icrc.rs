//! The invariant CRC that ends every packet.
//!
//! It covers the IPv4 ID, which a UDP socket neither sets nor sees. An unconnected socket that
//! forbids fragmentation numbers the packets of each call from 0, so a sender knows it. A receiver
//! solves for it, which leaves 16 of the 32 bits as a check.

use softhca_types::{ROCE_PORT, Route, UDP};

pub const LEN: usize = 4;
const BTH_LEN: usize = 12;
/// CRC-32's polynomial. Throughout, bit 31 is x^0.
const POLYNOMIAL: u32 = 0xedb8_8320;

/// The ICRC of a packet, which starts at its BTH and has room for the ICRC at its end.
fn compute(route: &Route, id: u16, packet: &[u8]) -> u32 {
    // Fields that change in flight count as all ones, as do eight bytes before the IP header.
    let mut prefix = [0xff; 8 + 40 + 8 + BTH_LEN];
    let udp_len = 8 + packet.len() as u16;
    let ip = &mut prefix[8..];
    let ip_len = if let Some([source, destination]) = route.ipv4_ends() {
        ip[0] = 0x45;
        ip[2..4].copy_from_slice(&udp_len.wrapping_add(20).to_be_bytes());
        ip[4..6].copy_from_slice(&id.to_be_bytes());
        ip[6..8].copy_from_slice(&[0x40, 0]);
        ip[9] = UDP;
        ip[12..16].copy_from_slice(&source.octets());
        ip[16..20].copy_from_slice(&destination.octets());
        20
    } else {
        ip[0] = 0x6f;
        ip[4..6].copy_from_slice(&udp_len.to_be_bytes());
        ip[6] = UDP;
        ip[8..24].copy_from_slice(&route.source);
        ip[24..40].copy_from_slice(&route.destination);
        40
    };
    let udp = &mut ip[ip_len..];
    udp[..6].copy_from_slice(
        [route.source_port, ROCE_PORT, udp_len].map(u16::to_be_bytes).as_flattened(),
    );
    udp[8..8 + BTH_LEN].copy_from_slice(&packet[..BTH_LEN]);
    udp[8 + 4] = 0xff;
    let mut crc = crc32fast::Hasher::new();
    crc.update(&prefix[..8 + ip_len + 8 + BTH_LEN]);
    crc.update(&packet[BTH_LEN..packet.len() - LEN]);
    crc.finalize()
}

/// Fills in the ICRC of the packet that is number `index` in its system call.
pub fn seal(route: &Route, index: usize, packet: &mut [u8]) {
    let (crc, end) = (compute(route, index as u16, packet), packet.len() - LEN);
    packet[end..].copy_from_slice(&crc.to_le_bytes());
}

fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= b * (a >> bit & 1);
        b = b >> 1 ^ (POLYNOMIAL * (b & 1));
    }
    product
}

/// x to the power of minus `bits`.
fn rewind(mut bits: usize) -> u32 {
    let (mut power, mut square) = (1 << 31, POLYNOMIAL << 1 | 1);
    while bits > 0 {
        if bits & 1 != 0 {
            power = multiply(power, square);
        }
        (square, bits) = (multiply(square, square), bits >> 1);
    }
    power
}

/// Checks ICRCs. It remembers some work for the last packet length.
#[derive(Default)]
pub struct Checker {
    last: Option<(usize, u32)>,
}

impl Checker {
    /// `index` is the packet's place in the datagram that brought it: a good guess at its ID.
    pub fn is_valid(&mut self, route: &Route, index: usize, packet: &[u8]) -> bool {
        let Some((_, found)) = packet.split_last_chunk().filter(|(body, _)| body.len() >= BTH_LEN)
        else {
            return false;
        };
        let difference = compute(route, index as u16, packet) ^ u32::from_le_bytes(*found);
        if difference == 0 || route.ipv4_ends().is_none() {
            return difference == 0;
        }
        // The CRC is affine: wound back to where the ID is, a difference in the ID alone has 16
        // bits.
        let from_id = 16 + 8 + packet.len() - LEN;
        let known = self.last.filter(|last| last.0 == from_id);
        let (_, factor) =
            *self.last.insert(known.unwrap_or_else(|| (from_id, rewind(8 * from_id))));
        multiply(difference, factor) >> 16 == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv6Addr;

    fn route(source: &str, destination: &str) -> Route {
        let [source, destination] =
            [source, destination].map(|ip| ip.parse::<Ipv6Addr>().unwrap().octets());
        Route { source, destination, source_port: 49152, traffic_class: 3, hop_limit: 9 }
    }

    #[test]
    fn any_ipv4_id_passes_and_any_flipped_bit_fails() {
        let (route, mut checker) =
            (route("::ffff:127.0.0.2", "::ffff:127.0.0.3"), Checker::default());
        for (len, id) in [(16, 0), (20, 1), (100, 0x8000), (284, 0xffff), (284, 777)] {
            let mut packet: Vec<u8> = (0..len).map(|at| (at * 7) as u8).collect();
            seal(&route, id, &mut packet);
            assert!(checker.is_valid(&route, 0, &packet));
            // Byte 4 of the BTH is not covered.
            for bit in (0..8 * len).filter(|bit| bit / 8 != 4) {
                packet[bit / 8] ^= 1 << (bit % 8);
                assert!(!checker.is_valid(&route, 0, &packet), "bit {bit} of {len} bytes");
                packet[bit / 8] ^= 1 << (bit % 8);
            }
        }
    }

    #[test]
    fn addresses_are_covered_and_the_hop_limit_is_not() {
        let (sent, mut checker, mut packet) =
            (route("fd00::1", "fd00::2"), Checker::default(), [5; 32]);
        seal(&sent, 0, &mut packet);
        assert!(checker.is_valid(&Route { hop_limit: 1, traffic_class: 0, ..sent }, 3, &packet));
        assert!(!checker.is_valid(&route("fd00::3", "fd00::2"), 0, &packet));
        assert!(!checker.is_valid(&sent, 0, &packet[..15]));
    }
}
