//! This host's devices and addresses, and which of them leads to a destination.

use softhca_types::limits::GID_TABLE_LEN;
use softhca_types::{Errno, Gid, Result, gid_of, ip_of};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub fn loopback_like(address: SocketAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

pub struct Port {
    pub guid: [u8; 8],
    pub gids: [Option<Gid>; GID_TABLE_LEN],
    /// An `ibv_mtu`.
    pub mtu: u8,
    pub networked: bool,
    pub active: bool,
    pub removed: bool,
}

/// An address of one of our devices.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct Local {
    pub device: usize,
    pub gid: Gid,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct Path {
    pub local: Local,
    pub remote: Gid,
    /// Whether the other end is outside this fabric.
    pub wired: bool,
}

/// Gives the source address that packets to a destination would have.
pub type Router = fn(from: Option<SocketAddr>, to: SocketAddr) -> Result<IpAddr>;

pub struct Host {
    pub ports: Vec<Port>,
    pub router: Router,
    /// `net.ipv6.bindv6only`.
    pub ipv6_only: bool,
    /// Whether the ports below 1024 may be bound.
    pub is_root: bool,
}

impl Host {
    fn addresses(&self) -> impl Iterator<Item = Local> {
        self.ports.iter().enumerate().flat_map(|(device, port)| {
            port.gids.iter().flatten().map(move |&gid| Local { device, gid })
        })
    }

    fn addresses_like(&self, ip: IpAddr) -> impl Iterator<Item = Local> {
        let ipv4 = ip.to_canonical().is_ipv4();
        self.addresses().filter(move |local| ip_of(local.gid).is_ipv4() == ipv4)
    }

    pub fn is_networked(&self) -> bool {
        self.ports.iter().any(|port| port.networked)
    }

    pub fn gid_index(&self, local: Local) -> Option<u8> {
        let index = self.ports[local.device].gids.iter().position(|&gid| gid == Some(local.gid))?;
        Some(index as u8)
    }

    /// Where `ip` is, if it is ours. Loopback that is in no GID table stands for the first device,
    /// except that on a network the rest of 127/8 may be other fabrics.
    pub fn find(&self, ip: IpAddr) -> Option<Local> {
        let (ip, gid) = (ip.to_canonical(), gid_of(ip));
        self.addresses().find(|local| local.gid == gid).or_else(|| {
            let ours = ip.is_ipv6() || ip == Ipv4Addr::LOCALHOST || !self.is_networked();
            let mut choices = self.addresses_like(ip).chain(self.addresses());
            choices.next().filter(|_| ip.is_loopback() && ours)
        })
    }

    /// The path to `to`, starting at `from` if the id is bound there.
    pub fn path(&self, from: Option<Local>, to: SocketAddr) -> Result<Path> {
        let ip = to.ip().to_canonical();
        if let Some(there) = self.find(ip) {
            let alike = |from: &Local| ip_of(from.gid).is_ipv4() == ip_of(there.gid).is_ipv4();
            let remote = from.filter(|from| !alike(from)).unwrap_or(there).gid;
            return Ok(Path { local: from.unwrap_or(there), remote, wired: false });
        }
        let remote = gid_of(ip);
        if ip.is_multicast() {
            let routed = || self.find((self.router)(None, to).ok()?);
            let local = from.or_else(routed).or_else(|| self.addresses_like(ip).next());
            return Ok(Path { local: local.ok_or(Errno::NODEV)?, remote, wired: false });
        }
        if !self.is_networked() {
            return Err(Errno::NODEV);
        }
        let to = if ip.is_ipv4() { SocketAddr::new(ip, to.port()) } else { to };
        let preferred = gid_of((self.router)(None, to)?);
        let reaches = |local: &Local| {
            // Keeps the scope, which a link-local address needs.
            let mut source = to;
            source.set_ip(ip_of(local.gid));
            source.set_port(0);
            (self.router)(Some(source), to).is_ok()
        };
        let local = from
            .or_else(|| self.addresses().find(|local| local.gid == preferred))
            .or_else(|| self.addresses_like(ip).find(reaches))
            .ok_or(Errno::NODEV)?;
        // A bound loopback address may stand for a GID of the other family.
        if ip_of(local.gid).is_ipv4() != ip.is_ipv4() || !self.ports[local.device].active {
            return Err(Errno::NETUNREACH);
        }
        Ok(Path { local, remote, wired: true })
    }
}
