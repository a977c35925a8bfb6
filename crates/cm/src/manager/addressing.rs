//! Binding, listening, and resolving addresses and routes.

use super::Manager;
use crate::channels::Event;
use crate::exchange::Handle;
use crate::host::loopback_like;
use crate::ids::Stage;
use crate::ports::{Claim, listener_name};
use softhca_control::cm::abi::EventType;
use softhca_types::{Errno, Result, gid_of, ip_of, require};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

const MAX_BACKLOG: u32 = 1024;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

fn wildcard_like(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

impl Manager {
    /// The ids that hold a port, with their addresses and options as they are now.
    pub fn claims(&self, space: u16, port: u16) -> impl Iterator<Item = (Handle, Claim)> {
        self.ports.holders(space, port).filter_map(|handle| {
            let id = &self.ids[handle];
            Some((handle, Claim::new(id, id.source?, self.host.ipv6_only)))
        })
    }

    fn check_port(&self, handle: Handle, address: SocketAddr, reuse: bool) -> Result<()> {
        let id = &self.ids[handle];
        let mut ours = Claim::new(id, address, self.host.ipv6_only);
        ours.reuse &= reuse;
        let mut others = self.claims(id.space, address.port()).filter(|other| other.0 != handle);
        others.try_for_each(|(_, theirs)| ours.share_with(&theirs))
    }

    pub fn bind(&mut self, handle: Handle, mut address: SocketAddr) -> Result<()> {
        let Stage::Idle(made) = self.ids[handle].stage else { return Err(Errno::INVAL) };
        let local = self.host.find(address.ip());
        let wildcard = address.ip().to_canonical().is_unspecified();
        require(local.is_some() || wildcard, Errno::ADDRNOTAVAIL)?;
        let privileged = (1..FIRST_UNPRIVILEGED_PORT).contains(&address.port());
        require(!privileged || self.host.is_root, Errno::ACCESS)?;
        let space = self.ids[handle].space;
        if address.port() == 0 {
            address.set_port(self.ports.free(space, self.exchange.random())?);
        }
        self.check_port(handle, address, true)?;
        self.ports.hold(space, address.port(), handle);
        // As in Linux, loopback names no device, unless it is in a GID table. libfabric would
        // otherwise give its peers that address.
        let local = local.filter(|local| local.gid == gid_of(address.ip()));
        let id = &mut self.ids[handle];
        self.unbound.remove(&(id.space, made, handle));
        (id.stage, id.source, id.local) = (Stage::Bound(self.exchange.now), Some(address), local);
        Ok(())
    }

    pub fn listen(&mut self, handle: Handle, backlog: u32) -> Result<()> {
        if let Stage::Idle(_) = self.ids[handle].stage {
            self.bind(handle, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let (Stage::Bound(_), Some(address)) = (self.ids[handle].stage, self.ids[handle].source)
        else {
            return Err(Errno::INVAL);
        };
        // A listener shares its address with nobody.
        if self.ids[handle].reuse_address {
            self.check_port(handle, address, false)?;
            self.ids[handle].reuse_address = false;
        }
        let backlog = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        self.ids[handle].stage = Stage::Listening(backlog);
        self.listener_changes.push((listener_name(self.ids[handle].space, address), true));
        Ok(())
    }

    /// Returns whether there is a path. The program hears that from an event.
    pub fn resolve_address(
        &mut self,
        handle: Handle,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
    ) -> Result<bool> {
        if let Stage::Idle(_) = self.ids[handle].stage {
            let source = source.unwrap_or(wildcard_like(destination));
            require(source.is_ipv4() == destination.is_ipv4(), Errno::INVAL)?;
            self.bind(handle, source)?;
        }
        let id = &mut self.ids[handle];
        let (Stage::Bound(_), Some(mut source)) = (id.stage, id.source) else {
            return Err(Errno::INVAL);
        };
        require(source.is_ipv4() == destination.is_ipv4(), Errno::INVAL)?;
        if destination.ip().is_unspecified() {
            destination.set_ip(id.local.map_or(loopback_like(destination), |_| source.ip()));
        }
        let path = match self.host.path(id.local, destination) {
            Ok(path) => path,
            Err(errno) => {
                self.post(Event::failure(handle, EventType::AddrError, errno));
                return Ok(false);
            }
        };
        if id.local.is_none() || path.wired {
            let port = source.port();
            source = destination;
            source.set_port(port);
            if path.wired || destination.ip().to_canonical().is_multicast() {
                source.set_ip(match ip_of(path.local.gid) {
                    _ if destination.is_ipv6() => Ipv6Addr::from(path.local.gid).into(),
                    ip => ip,
                });
            }
        }
        (id.source, id.destination) = (Some(source), Some(destination));
        (id.stage, id.local, id.path) = (Stage::AddressResolved, Some(path.local), Some(path));
        self.post(Event::new(handle, EventType::AddrResolved, 0));
        Ok(true)
    }

    pub fn resolve_route(&mut self, handle: Handle) -> Result<()> {
        let id = &mut self.ids[handle];
        let (Stage::AddressResolved, Some(path)) = (id.stage, id.path) else {
            return Err(Errno::INVAL);
        };
        let port = &self.host.ports[path.local.device];
        let event = if port.active && self.host.gid_index(path.local).is_some() {
            (id.stage, id.terms.mtu) = (Stage::RouteResolved, port.mtu);
            Event::new(handle, EventType::RouteResolved, 0)
        } else {
            Event::failure(handle, EventType::RouteError, Errno::NETUNREACH)
        };
        self.post(event);
        Ok(())
    }
}
