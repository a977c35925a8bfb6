//! The RoCE engine: gives one QP's state machines their link, their clock and their memory.

mod batch;
mod memory;
pub mod unconnected;

use super::Status;
use crate::fabric::{Link, Port};
use batch::TxQueue;
use memory::{Destination, SendQueue};
use softhca_abi::*;
use softhca_core::{Buffers, IoVec, Peer, Requester, copy};
use softhca_os::now;
use softhca_roce::{Connection, Flow, Header, Kind, Output, Receiver, Sender, Target, ecn};
use softhca_types::{
    Address, Counter, Nak, Opcode, Part, Psn, QpPath, Qpn, ROCE_PORT, Result, Route, Stop,
    WorkRequest, require,
};
use std::sync::Arc;
use std::time::Duration;
use zerocopy::FromZeros;

/// A program that has answered this many messages in a row, each `PROMPTLY`, has its
/// acknowledgements held back to travel with its answers. After twice as many, one late answer is
/// forgiven, as a tick of the scheduler causes those.
const STREAK: u32 = 64;
const PROMPTLY: Duration = Duration::from_micros(50);

/// Packets for one QP that came in one batch.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub link: &'a Arc<Link>,
    pub route: &'a Route,
    pub packets: &'a [(Header, &'a [u8])],
    /// Whether a thread of the program took them in while polling.
    pub polled: bool,
}

pub struct Engine {
    port: Arc<Port>,
    path: QpPath,
    pub connection: Connection,
    tx: TxQueue,
    /// The fabric's count of changes when the link was chosen.
    linked_at: u32,
    pub receiver: Receiver,
    destination: Destination,
    /// When the last message came, unless it has been answered.
    message_at: Option<Duration>,
    prompt_answers: u32,
    /// Whether its answer has already been counted as late.
    is_late: bool,
}

impl Arrival<'_> {
    /// Counts the packets, unless they have come by another port than that of `device`, or `port` is
    /// down.
    fn reaches(&self, device: Option<u32>, port: &Port) -> Option<()> {
        (self.link.device.is_none() || self.link.device == device).then_some(())?;
        // A Unix socket serves all ports, so its packets have come this far.
        (!port.fabric.segment.header().process.is_port_down(Some(port.device))).then_some(())?;
        port.count_received(self.packets.iter().map(|packet| packet.1.len() - packet.0.prefix()));
        Some(())
    }
}

fn route_of(address: &Address) -> Route {
    let route = address.route();
    Route { traffic_class: ecn::unmarked(route.traffic_class), ..route }
}

impl Engine {
    /// `home` is the process that has the QP's context. `None` if there is no link to its
    /// destination.
    pub fn new(port: &Arc<Port>, path: &QpPath, home: &Arc<Peer>) -> Option<Box<Engine>> {
        let (linked_at, connection) = (port.fabric.changes(), Connection::of(path));
        let link = match path.kind.is_datagram() {
            true => port.fabric.links.inbox.clone(),
            false => port.link_to(path.kind, &path.address, path.dest_qp)?,
        };
        Some(Box::new(Engine {
            port: port.clone(),
            path: *path,
            connection,
            tx: TxQueue::new(link, route_of(&path.address)),
            linked_at,
            receiver: Receiver::new(connection, path.rq_psn),
            destination: Destination::new(port.fabric.clone(), path, home.clone()),
            message_at: None,
            prompt_answers: 0,
            is_late: false,
        }))
    }

    /// Takes a path that may have changed. A message may be half received.
    pub fn follow(&mut self, path: &QpPath) {
        (self.path, self.linked_at) = (*path, self.port.fabric.changes());
        (self.connection.pkey, self.receiver.connection.pkey) = (path.pkey, path.pkey);
        self.tx.route = route_of(&path.address);
        let link = (!path.kind.is_datagram())
            .then(|| self.port.link_to(path.kind, &path.address, path.dest_qp));
        link.flatten().into_iter().for_each(|link| self.tx.link = link);
    }

    pub fn flow(&self) -> Arc<Flow> {
        self.tx.link.flow_to(self.tx.route.destination, self.path.dest_qp)
    }

    /// Whether the responder has something left to send.
    pub fn owed(&self) -> Status {
        match (self.receiver.is_answering(), self.tx.is_clear()) {
            (true, true) if !self.tx.ecn.must_wait(now()) => Status::Yielded,
            (false, true) if !self.receiver.owes_only_an_ack() => Status::Idle,
            _ => Status::Waiting,
        }
    }

    fn receive_datagrams(&mut self, Arrival { link, route, packets, .. }: &Arrival) {
        let (sgid, dgid) = (route.source, softhca_wire::group_off_the_wire(route.destination));
        let Route { traffic_class, hop_limit, .. } = **route;
        // No UDP packet comes from port 0. On a Unix socket it marks a datagram without a GRH.
        let is_global = (route.source_port != 0).into();
        let address =
            Address { sgid, dgid, traffic_class, hop_limit, is_global, ..Address::new_zeroed() };
        for (header, payload) in *packets {
            if header.kind == Kind::Cnp {
                self.port.fabric.count(Counter::CnpsReceived, 1);
                link.pause(now());
                continue;
            }
            let is_unicast = header.qpn != Qpn::MULTICAST && link.device.is_some();
            if is_unicast && ecn::is_marked(traffic_class) && self.tx.ecn.notifies(now()) {
                let connection = Connection { dest_qp: header.other, ..self.connection };
                let mut tx = TxQueue::new(Arc::clone(link), route.back());
                tx.batch(&self.port, 0, now()).send_cnp(&connection);
            }
            let fits = header.transport == self.connection.transport
                && payload.len() as u64 <= self.port.mtu();
            if let Err(nak) = require(fits, Nak::Silent)
                .and_then(|()| self.destination.receive_datagram(header, &address, payload))
            {
                self.port.fabric.count(Counter::Misaddressed, (nak == Nak::Silent).into());
                self.destination.refuse(nak);
            }
        }
    }

    /// Takes packets, unless they came by another port than the QP's. Returns true if their
    /// acknowledgement may wait for the QP's next turn; otherwise call `advance`.
    pub fn receive(
        &mut self,
        arrival: &Arrival,
        mut sending: Option<(&mut Sender, &mut Requester)>,
    ) -> Option<bool> {
        let is_datagram = self.path.kind.is_datagram();
        let port = if is_datagram { Some(self.port.device) } else { self.tx.link.device };
        arrival.reaches(port, &self.port)?;
        if is_datagram {
            self.receive_datagrams(arrival);
            return Some(false);
        }
        // Only this user's processes can reach the Unix socket, and a LID stands for any address.
        let Route { source, destination, .. } = self.tx.route;
        let is_expected = arrival.link.device.is_none()
            || (arrival.route.source, arrival.route.destination) == (destination, source);
        let (now, fabric) = (now(), &self.port.fabric);
        let mut batch = self.tx.batch(&self.port, self.connection.mtu, now);
        let is_marked = is_expected && ecn::is_marked(arrival.route.traffic_class);
        let is_cnp = |packet: &(Header, _)| packet.0.kind == Kind::Cnp;
        if is_marked && !arrival.packets.iter().all(is_cnp) && batch.ecn.notifies(now) {
            batch.send_cnp(&self.connection);
        }
        for (header, payload) in arrival.packets {
            match (header.kind, &mut sending) {
                (Kind::Cnp, sending) if is_expected => {
                    batch.count(Counter::CnpsReceived);
                    batch.ecn.note_cnp(now);
                    sending.iter_mut().for_each(|(sender, _)| sender.note_cnp(now));
                }
                _ if !is_expected || header.transport != self.connection.transport => {
                    batch.count(Counter::Misaddressed)
                }
                (Kind::Request(_), ..) => {
                    self.receiver.receive(header, payload, &mut self.destination, &mut batch);
                    (self.message_at, self.is_late) = (header.last.then_some(now), false);
                }
                (_, Some((sender, requester))) => {
                    let work = &mut SendQueue::new(requester, fabric);
                    sender.receive(header, payload, work, &mut batch, now)
                }
                _ => batch.count(Counter::Misaddressed),
            }
        }
        let will_answer = self.prompt_answers >= STREAK && self.message_at.is_some();
        // The progress thread acknowledges a stream of WRITEs when it has emptied the socket.
        let is_write = |packet: &(Header, _)| packet.0.kind == Kind::Request(Opcode::Write);
        let is_stream = || arrival.packets.len() > 1 && arrival.packets.iter().all(is_write);
        Some(
            self.receiver.owes_only_an_ack()
                && if arrival.polled { will_answer } else { is_stream() },
        )
    }

    /// Sends the requests that may go, and then what the responder owes.
    pub fn advance(&mut self, mut sending: Option<(&mut Sender, &mut Requester)>) -> Stop {
        // Another holder may have come to answer for an XRC receive QP.
        if sending.is_some()
            && self.path.kind.is_xrc()
            && self.linked_at != self.port.fabric.changes()
        {
            self.follow(&{ self.path });
        }
        let (now, fabric, mtu) = (now(), &self.port.fabric, self.connection.mtu);
        let held_back = self.prompt_answers >= STREAK && self.receiver.owes_only_an_ack();
        let (mut stop, mut answered, window) = (Stop::Idle, false, self.tx.link.window(mtu));
        sending.is_some().then(|| fabric.links.note_use(&self.tx.link));
        let mut batch = self.tx.batch(&self.port, mtu, now);
        if let Some((sender, requester)) = &mut sending {
            let before = sender.psn();
            stop = sender.transmit(window, &mut SendQueue::new(requester, fabric), &mut batch, now);
            answered = sender.psn() != before;
        }
        self.receiver.answer(&mut self.destination, &mut batch);
        drop(batch);

        if (answered || held_back) && !std::mem::replace(&mut self.is_late, !answered) {
            let prompt =
                answered && self.message_at.take().is_some_and(|time| now - time < PROMPTLY);
            self.prompt_answers = match prompt {
                true => (self.prompt_answers + 1).min(2 * STREAK),
                false if self.prompt_answers == 2 * STREAK => STREAK,
                false => 0,
            };
        }
        let sending = sending.filter(|_| self.tx.too_long);
        self.tx.too_long = false;
        sending.and_then(|(sender, _)| sender.note_too_long()).unwrap_or(stop)
    }
}

impl Drop for Engine {
    /// What has arrived is acknowledged, however soon the program then ends the QP. The NAK of a
    /// request that fails the QP also leaves here, so its sender finds the QP in the error state.
    fn drop(&mut self) {
        self.advance(None);
    }
}

/// Sends a datagram to QP `to`. One that has no link to take is lost.
pub fn send_datagram(
    port: &Port,
    path: &QpPath,
    buffers: &mut Buffers,
    request: WorkRequest,
    to: Qpn,
    psn: Psn,
) -> Result<(), Stop> {
    let (wqe, address, fabric) =
        (request.wqe, request.address.ok_or(IBV_WC_LOC_QP_OP_ERR)?, &port.fabric);
    let Some(link) = port.link_to(path.kind, address, to) else { return Ok(()) };
    fabric.links.note_use(&link);
    let connection = Connection { dest_qp: to, ..Connection::of(path) };
    let header = Header { other: path.qpn, ..connection.request(wqe, psn) };
    let source_port = if address.is_global != 0 || link.device.is_some() { ROCE_PORT } else { 0 };
    let destination = softhca_wire::group_on_the_wire(address.dgid);
    let mut tx = TxQueue::new(link, Route { source_port, destination, ..address.route() });
    let guard = fabric.own.guard(path.qpn.index().into()).ok_or(Stop::Wait)?;
    // SAFETY: the guard is from this QP's fabric.
    let payload = unsafe { buffers.locate::<false>(&guard, request, Part::whole(wqe.len)) }?;
    let mut batch = tx.batch(port, wqe.len, now());
    require(batch.has_room(false), Stop::Wait)?;
    let fill = |data: &mut [u8]| copy([IoVec::target(data).in_packet()], [payload]);
    batch.send(&header, wqe.len as usize, fill).or(Err(IBV_WC_LOC_PROT_ERR))?;
    drop(batch);
    require(!tx.too_long, IBV_WC_LOC_LEN_ERR)?;
    require(tx.is_clear(), Stop::Wait)
}
