//! Which ids hold which ports. Each port space is separate, and none is shared with TCP or UDP.

use crate::exchange::Handle;
use crate::ids::Id;
use softhca_types::{Errno, Result};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

// `rdma_port_space`.
pub const SPACE_IPOIB: u16 = 0x0002;
pub const SPACE_TCP: u16 = 0x0106;
pub const SPACE_UDP: u16 = 0x0111;
pub const SPACE_IB: u16 = 0x013f;

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

pub fn listener_name(space: u16, address: SocketAddr) -> String {
    let space = match space {
        SPACE_TCP => "tcp",
        SPACE_UDP => "udp",
        SPACE_IB => "ib",
        _ => "ipoib",
    };
    format!("{space}:{address}")
}

/// An id's address, with the options that let others have the same port.
#[derive(Clone, Copy)]
pub struct Claim {
    address: SocketAddr,
    pub reuse: bool,
    one_family: bool,
}

impl Claim {
    pub fn new(id: &Id, address: SocketAddr, ipv6_only: bool) -> Claim {
        let one_family = id.one_family.unwrap_or(address.is_ipv4() || ipv6_only);
        Claim { address, reuse: id.reuse_address, one_family }
    }

    /// Whether it takes requests for `ip`.
    pub fn covers(&self, ip: IpAddr) -> bool {
        let (ours, ip) = (self.address.ip().to_canonical(), ip.to_canonical());
        let takes_family = ours.is_ipv4() == ip.is_ipv4() || ours.is_ipv6() && !self.one_family;
        ours == ip || ours.is_unspecified() && takes_family
    }

    /// Linux counts loopback with the wildcards, as neither names a device.
    fn is_any(&self) -> bool {
        self.address.ip().to_canonical().is_unspecified() || self.address.ip().is_loopback()
    }

    fn scope(&self) -> u32 {
        match self.address {
            SocketAddr::V6(address) if address.ip().is_unicast_link_local() => address.scope_id(),
            _ => 0,
        }
    }

    /// Whether the two can have one port, by the rules of Linux's `cma_check_port`.
    pub fn share_with(&self, other: &Claim) -> Result<()> {
        let families_differ = self.address.is_ipv4() != other.address.is_ipv4();
        if self.reuse && other.reuse || self.one_family && other.one_family && families_differ {
            Ok(())
        } else if self.is_any() || other.is_any() {
            Err(Errno::ADDRNOTAVAIL)
        } else if (self.address.ip(), self.scope()) == (other.address.ip(), other.scope()) {
            Err(Errno::ADDRINUSE)
        } else {
            Ok(())
        }
    }
}

#[derive(Default)]
pub struct Ports(HashMap<(u16, u16), Vec<Handle>>);

impl Ports {
    /// A port that nobody holds, looking from a place that `random` picks.
    pub fn free(&self, space: u16, random: u32) -> Result<u16> {
        let start = EPHEMERAL.start() + (random as usize % EPHEMERAL.len()) as u16;
        let mut ports = (start..=*EPHEMERAL.end()).chain(*EPHEMERAL.start()..start);
        ports.find(|&port| !self.0.contains_key(&(space, port))).ok_or(Errno::ADDRNOTAVAIL)
    }

    pub fn hold(&mut self, space: u16, port: u16, id: Handle) {
        self.0.entry((space, port)).or_default().push(id);
    }

    pub fn release(&mut self, space: u16, port: u16, id: Handle) {
        if let Some(holders) = self.0.get_mut(&(space, port)) {
            holders.retain(|&holder| holder != id);
            if holders.is_empty() {
                self.0.remove(&(space, port));
            }
        }
    }

    /// The newest first.
    pub fn holders(&self, space: u16, port: u16) -> impl Iterator<Item = Handle> {
        self.0.get(&(space, port)).into_iter().flatten().rev().copied()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
