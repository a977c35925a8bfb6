//! A context's view of the fabric: its addresses, its port's events, and the way to each destination.

use super::context::Context;
use crate::debug::reason::because;
use crate::local::Directory;
use crate::queue::send::Request;
use crate::queue::wqe::{Address, QpType};
use crate::requester::{Buffers, Path, Stop};
use crate::responder::peer::Peer;
use crate::roce::engine::send_datagram;
use crate::roce::link::Link;
use crate::shm::Qpn;
use crate::sys::{Errno, Result};
use softhca_abi::*;
use softhca_control::command::{FindResponder, Gid, History, NotifyHolders, OpenPort, QueryGids};
use softhca_control::limits::{GID_TABLE_LEN, PORT};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

pub type GidTable = [Gid; GID_TABLE_LEN];

impl Context {
    /// Takes up the device's UDP port, if it has one.
    pub(super) fn open_port(&self) -> Result<()> {
        *self.history.lock() = self.port(PORT)?.history;
        if self.node.is_networked && self.node.links.port(self.device).is_none() {
            let (port, mut fds) =
                self.node.peers.service.call_with_fds(&OpenPort { device: self.device }, &[])?;
            let (links, socket) = (&self.node.links, fds.pop().ok_or(Errno::PROTO)?);
            links
                .listen(Link::udp(socket, self.device, port.interface, links.tap.clone())?, None)?;
        }
        Ok(())
    }

    /// The GID table of each of the fabric's devices.
    pub fn gid_tables(&self) -> Result<Arc<[GidTable]>> {
        let node = &self.node;
        // Acquire: the service changes the tables first.
        let (version, mut known) =
            (node.segment.header().gate.changes.load(Acquire), node.gid_tables.lock());
        if let Some((_, tables)) = known.as_ref().filter(|known| known.0 == version) {
            return Ok(tables.clone());
        }
        let ask = |device| node.peers.service.call(&QueryGids { device }).map(|table| table.gids);
        Ok(known.insert((version, (0..node.devices).map(ask).collect::<Result<_>>()?)).1.clone())
    }

    /// One of the device's addresses. An empty entry gives EINVAL.
    pub fn gid(&self, index: u8) -> Result<Gid> {
        let tables = self.gid_tables()?;
        let gid = tables.get(self.device as usize).and_then(|table| table.get(usize::from(index)));
        gid.copied()
            .filter(|gid| *gid != [0; 16])
            .ok_or_else(|| because!(Errno::INVAL, "the port has no GID at index {index}"))
    }

    /// Raises an event for each change that the port has been through since the last call.
    pub fn report_port_changes(&self) {
        let Ok(History { link_changes, gid_changes, removed }) =
            self.port(PORT).map(|port| port.history)
        else {
            return;
        };
        let seen = std::mem::replace(
            &mut *self.history.lock(),
            History { link_changes, gid_changes, removed },
        );
        for count in seen.link_changes..link_changes {
            self.raise(
                if count % 2 == 0 { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR },
                PORT,
            );
        }
        if gid_changes != seen.gid_changes {
            self.raise(IBV_EVENT_GID_CHANGE, PORT);
        }
        if removed != seen.removed {
            self.raise(IBV_EVENT_DEVICE_FATAL, 0);
        }
    }

    /// The node that answers the packets of an XRC receive QP in this fabric.
    pub fn responder_of(&self, qpn: Qpn) -> u8 {
        let found = self.node.peers.service.call(&FindResponder { qpn: qpn.0 });
        found.map_or(qpn.node(), |found| found.node as u8)
    }

    /// The link that the packets of a QP of type `kind` take to QP `to`.
    pub fn link_to(&self, kind: QpType, address: &Address, to: Qpn) -> Option<Arc<Link>> {
        let (node, port) = (&self.node, || self.node.links.port(self.device));
        if address.is_remote != 0 {
            return port();
        }
        let responder = if kind == QpType::XrcSend { self.responder_of(to) } else { to.node() };
        let peer = node.peers.peer(responder)?;
        let asked_for = [peer.segment(), &node.segment]
            .into_iter()
            .any(|one| one.header().gate.wire.load(Relaxed) != 0);
        asked_for.then(port).flatten().or_else(|| Some(node.links.to_node(peer.segment())))
    }
}

impl Directory for Context {
    fn peer(&self, node: u8) -> Option<Arc<Peer>> {
        self.node.peers.peer(node)
    }

    fn members(&self, group: &Gid) -> Arc<[Qpn]> {
        self.node.peers.members(group)
    }

    fn mtu(&self) -> u64 {
        self.mtu.load(Relaxed).into()
    }

    fn notify_holders(&self, qpn: Qpn) {
        let _ = self.node.peers.service.call(&NotifyHolders { qpn: qpn.0 });
    }

    fn send_packet(
        &self,
        path: &Path,
        buffers: &mut Buffers,
        request: Request,
        to: Qpn,
    ) -> std::result::Result<(), Stop> {
        let Some(link) = request.address().and_then(|address| self.link_to(path.kind, address, to))
        else {
            return Ok(());
        };
        self.node.links.note_use(&link);
        send_datagram(&link, path, buffers, request, to, self.node.serial())
    }
}
