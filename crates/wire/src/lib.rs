//! RoCEv2 datagrams over ordinary UDP sockets, for the provider and the service.

pub mod capture;
pub mod frame;
pub mod interface;
pub mod socket;
pub mod udp;

use softhca_types::Gid;

/// The most bytes, and the most packets, that one system call sends.
pub const MAX_BATCH_BYTES: usize = 65_000;
pub const MAX_BATCH_PACKETS: usize = 64;

// Linux keeps the IPv6 groups of scopes 0 and 1 off the link, but a NIC sends them like any other.
// They travel with scopes 2 and 3, marked by the reserved flag bit.
const DISGUISED: u8 = 0x80;

/// The address under which a multicast group's packets travel.
pub fn group_on_the_wire(mut group: Gid) -> Gid {
    if let [0xff, byte @ 0..DISGUISED, ..] = &mut group
        && *byte & 0xe == 0
    {
        *byte += DISGUISED + 2;
    }
    group
}

/// Undoes `group_on_the_wire`.
pub fn group_off_the_wire(mut group: Gid) -> Gid {
    if let [0xff, byte @ DISGUISED..=0xff, ..] = &mut group
        && *byte & 0xe == 2
    {
        *byte -= DISGUISED + 2;
    }
    group
}
