//! The port of an open device: its addresses, its events, and the link to each destination.

use super::Fabric;
use super::link::Link;
use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::command::{History, OpenPort, PortReply, QueryPort};
use softhca_core::push_async;
use softhca_os::event_pipe::EventPipe;
use softhca_shm::Segment;
use softhca_shm::device_stats::Traffic;
use softhca_types::Counter;
use softhca_types::limits::PORT;
use softhca_types::reason::in_range;
use softhca_types::{Address, Gid, QpType, Qpn, Result, because, demand, is_multicast, mtu_bytes};
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::FromZeros;

pub struct Port {
    pub fabric: Arc<Fabric>,
    /// Which of the fabric's devices it belongs to.
    pub device: u32,
    pub async_pipe: EventPipe,
    /// The active MTU in bytes, as last heard. Relaxed: it stands alone.
    mtu: AtomicU32,
    /// How much of its history has been reported.
    history: Mutex<History>,
}

impl Port {
    /// Takes up the device's UDP port too, if it has one.
    pub fn open(fabric: &Arc<Fabric>, device: u32, async_pipe: EventPipe) -> Result<Arc<Port>> {
        let (mut ports, links) = (fabric.ports.lock(), &fabric.links);
        let (mtu, history) = (0.into(), Mutex::new(History::new_zeroed()));
        let port = Arc::new(Port { fabric: fabric.clone(), device, async_pipe, mtu, history });
        *port.history.lock() = port.query(PORT)?.history;
        if fabric.is_networked && links.port(device).is_none() {
            let (found, mut fds) = fabric.service.call_with_fds(&OpenPort { device }, &[])?;
            let socket = fds.pop().ok_or(Errno::PROTO)?;
            links.listen(Link::udp(socket, device, found.interface, links.tap.clone())?, None)?;
        }
        ports.push(Arc::downgrade(&port));
        Ok(port)
    }

    pub fn close(&self) {
        self.fabric.ports.lock().retain(|port| !std::ptr::eq(port.as_ptr(), self));
    }

    pub fn query(&self, port: u8) -> Result<PortReply> {
        in_range("port_num", port, PORT..=PORT)?;
        let reply =
            self.fabric.service.call(&QueryPort { device: self.device, port: port.into() })?;
        self.mtu.store(mtu_bytes(reply.config.active_mtu), Relaxed);
        Ok(reply)
    }

    pub fn mtu(&self) -> u64 {
        self.mtu.load(Relaxed).into()
    }

    /// Counts packets that have reached one of its QPs, given the lengths of their payloads.
    pub fn count_received(&self, payloads: impl ExactSizeIterator<Item = usize>) {
        let (packets, bytes) = (payloads.len() as u64, payloads.sum::<usize>() as u64);
        let stats = self.fabric.segment.header().device(self.device);
        stats.received.add(Traffic { bytes, packets });
        stats.counters[Counter::PacketsReceived as usize].fetch_add(packets, Relaxed);
    }

    /// One of the device's addresses. An empty entry gives EINVAL.
    pub fn gid(&self, index: u8) -> Result<Gid> {
        let tables = self.fabric.gid_tables()?;
        let gid = tables.get(self.device as usize).and_then(|table| table.get(usize::from(index)));
        let gid = gid.copied().filter(|gid| *gid != [0; 16]);
        gid.ok_or_else(|| because!(Errno::INVAL, "the port has no GID at index {index}"))
    }

    /// Raises an event that concerns the port, or the whole device.
    pub fn raise(&self, event: ibv_event_type) {
        let port = if event == IBV_EVENT_DEVICE_FATAL { 0 } else { PORT };
        let _ = push_async(&self.async_pipe, port.into(), event);
    }

    /// Raises an event for each change that the port has been through since the last call.
    pub fn report_changes(&self) {
        let Ok(PortReply { history, .. }) = self.query(PORT) else { return };
        let seen = std::mem::replace(&mut *self.history.lock(), history);
        for count in seen.link_changes..history.link_changes {
            self.raise(if count % 2 == 0 { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR });
        }
        if history.gid_changes != seen.gid_changes {
            self.raise(IBV_EVENT_GID_CHANGE);
        }
        if history.removed != seen.removed {
            self.raise(IBV_EVENT_DEVICE_FATAL);
        }
    }

    /// The link that the packets of a QP of type `kind` take to QP `to`.
    pub fn link_to(&self, kind: QpType, address: &Address, to: Qpn) -> Option<Arc<Link>> {
        let (fabric, port) = (&self.fabric, || self.fabric.links.port(self.device));
        if address.is_remote != 0 {
            return port();
        }
        let is_shared = kind.is_xrc() && kind.traits().sends;
        let peer =
            fabric.peer(if is_shared { fabric.responder_of(to) } else { to.process() }).ok()?;
        let asks = |one: &&Arc<Segment>| one.header().process.wire.load(Relaxed) != 0;
        // Linux drops what comes back to another of its interfaces.
        let is_on_our_device = || {
            let theirs = peer.segment().qp_context(to);
            theirs.is_none_or(|it| u32::from(it.stats.facts().device) == self.device)
        };
        let by_port = [peer.segment(), &fabric.segment].iter().any(asks) && is_on_our_device();
        let port = by_port.then(port).flatten();
        port.or_else(|| Some(fabric.links.to_process(peer.segment())))
    }

    /// Whether traffic from `sgid` to `dgid` leaves by the network.
    fn is_remote(&self, sgid: Gid, dgid: Gid) -> Result<bool> {
        let [from, to] = [sgid, dgid].map(|gid| Ipv6Addr::from(gid).to_canonical());
        let (networked, same_family) = (self.fabric.is_networked, from.is_ipv4() == to.is_ipv4());
        if to.is_multicast() {
            if networked && !same_family {
                let why = format_args!("sgid {from} is of the other IP version");
                self.fabric
                    .diag
                    .log
                    .info(format_args!("datagrams for {to} stay on this host, as {why}"));
            }
            return Ok(networked && same_family);
        }
        let is_valid = same_family && !to.is_unspecified();
        demand!(is_valid, Errno::INVAL, "dgid {to} cannot be reached from sgid {from}")?;
        let is_ours = !networked && to.is_loopback()
            || self.fabric.gid_tables()?.as_flattened().contains(&dgid);
        let advice = "which needs --netdev or --addr";
        demand!(is_ours || networked, Errno::NETUNREACH, "{to} is another host, {advice}")?;
        Ok(!is_ours)
    }

    pub fn resolve(&self, attr: &ibv_ah_attr) -> Result<Address> {
        let ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num } = *attr;
        let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = grh;
        in_range("the address's port_num", port_num, PORT..=PORT)?;
        let is_efa = self.fabric.model.is_efa();
        let is_group = is_global != 0 && is_multicast(&dgid.bytes());
        demand!(!(is_efa && is_group), Errno::INVAL, "EFA has no multicast")?;
        let (sgid, dgid, is_remote) = if is_global == 0 {
            // RoCE and EFA have no such addresses, but many programs use them unless told otherwise.
            let why = format_args!("dlid {dlid} is not the port's LID");
            demand!(
                dlid == self.fabric.model.limits().lid,
                Errno::INVAL,
                "the address has no GRH, and {why}"
            )?;
            (self.gid(0)?, self.gid(0)?, false)
        } else {
            let sgid = self.gid(sgid_index)?;
            (sgid, dgid.bytes(), self.is_remote(sgid, dgid.bytes())?)
        };
        let (is_global, is_remote) = ((is_global != 0).into(), is_remote.into());
        Ok(Address {
            dgid,
            sgid,
            flow_label,
            dlid,
            sgid_index,
            hop_limit,
            traffic_class,
            is_global,
            sl,
            static_rate,
            src_path_bits,
            port_num,
            is_remote,
            padding: 0,
        })
    }
}
