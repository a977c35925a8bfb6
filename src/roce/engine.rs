//! One QP's share of the RoCE engine: its state machines, its link and the clock.

use super::backend::Destination;
use super::link::Link;
use super::outbox::{Leftovers, Outbox};
use super::packet::{Header, Kind, Psn, Transport};
use super::receiver::{Memory, Receiver};
use super::sender::Sender;
use super::{Connection, Output};
use crate::local::Directory;
use crate::memory::copy::{Pieces, copy_payload};
use crate::queue::send::Request;
use crate::queue::wqe::{Address, Opcode, QpType};
use crate::requester::{Buffers, Path, Requester, Stop};
use crate::responder::Refusal;
use crate::responder::peer::Peer;
use crate::shm::Qpn;
use crate::shm::marks::Mark;
use crate::sys::now;
use softhca_abi::*;
use softhca_control::segment::Counter;
use softhca_wire::Route;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A program that has answered this many messages in a row, each within `PROMPTLY` nanoseconds,
/// has its acknowledgements held back to travel with its answers.
const STREAK: u32 = 64;
const PROMPTLY: u64 = 50_000;

impl Address {
    pub fn route(&self) -> Route {
        let Address { sgid: source, dgid: destination, traffic_class, hop_limit, .. } = *self;
        Route { source, destination, source_port: softhca_wire::PORT, traffic_class, hop_limit }
    }

    /// The address of a datagram that came by `route`.
    pub fn of_route(route: &Route) -> Address {
        let Route { source: sgid, destination: dgid, traffic_class, hop_limit, source_port } =
            *route;
        // No UDP packet comes from port 0. On a Unix socket it marks a datagram without a GRH.
        Address {
            sgid,
            dgid: softhca_wire::group_off_the_wire(dgid),
            traffic_class,
            hop_limit,
            is_global: (source_port != 0).into(),
            ..zerocopy::FromZeros::new_zeroed()
        }
    }
}

/// Keeps our own keys valid while packets are filled from them or placed in them.
fn mark(own: &Peer, qpn: Qpn) -> Option<Mark> {
    // SAFETY: callers keep `own` for longer than the mark.
    unsafe { Mark::set(own.row(), qpn.index().into()) }
}

/// Packets for one QP that came in one batch.
pub struct Arrival<'a> {
    pub link: &'a Arc<Link>,
    pub route: &'a Route,
    pub packets: &'a [(Header, &'a [u8])],
    /// Whether a thread of the program took them in while polling.
    pub polled: bool,
}

/// What a QP is connected to.
pub struct Settings {
    pub kind: QpType,
    pub qpn: Qpn,
    /// The node that has the QP's slot.
    pub home: Arc<Peer>,
    pub connection: Connection,
    pub address: Address,
    pub receive_psn: u32,
}

pub struct Engine {
    kind: QpType,
    qpn: Qpn,
    pub connection: Connection,
    pub route: Route,
    pub link: Arc<Link>,
    /// The fabric's count of changes when the link was chosen.
    pub linked_at: u32,
    own: Arc<Peer>,
    leftovers: Leftovers,
    sender: Option<Sender>,
    /// Whether we are counted among the link's senders.
    sharing: bool,
    receiver: Receiver,
    destination: Destination,
    /// When the last message came, unless it has been answered.
    message_at: Option<u64>,
    prompt_answers: u32,
}

impl Engine {
    pub fn new(
        settings: Settings,
        link: Arc<Link>,
        own: Arc<Peer>,
        directory: Arc<dyn Directory>,
    ) -> Box<Engine> {
        let Settings { kind, qpn, home, connection, address, receive_psn } = settings;
        Box::new(Engine {
            kind,
            qpn,
            connection,
            route: address.route(),
            link,
            linked_at: 0,
            leftovers: Leftovers::default(),
            sender: None,
            sharing: false,
            receiver: Receiver::new(connection, receive_psn),
            destination: Destination::new(
                [own.clone(), home],
                directory,
                qpn,
                kind,
                connection.partner,
            ),
            own,
            message_at: None,
            prompt_answers: 0,
        })
    }

    /// Takes a new path, for a QP whose requests have drained. A message may be half received.
    pub fn redirect(&mut self, pkey: u16, address: &Address, link: Option<Arc<Link>>) {
        self.stop_sending();
        (self.connection.pkey, self.route) = (pkey, address.route());
        self.receiver.connection = self.connection;
        self.relink(link);
    }

    pub fn relink(&mut self, link: Option<Arc<Link>>) {
        self.share_link(false);
        link.into_iter().for_each(|link| self.link = link);
    }

    /// Whether part of a message has been received.
    pub fn is_in_a_message(&self) -> bool {
        self.receiver.is_in_a_message()
    }

    /// Has the QP's requests go as packets from now on.
    pub fn start_sending(&mut self, psn: u32, oldest: u32) {
        self.sender.get_or_insert_with(|| Sender::new(self.connection, psn, oldest));
    }

    pub fn stop_sending(&mut self) -> Option<Sender> {
        self.share_link(false);
        self.sender.take()
    }

    pub fn sender(&self) -> Option<&Sender> {
        self.sender.as_ref()
    }

    pub fn receive_psn(&self) -> u32 {
        self.receiver.psn()
    }

    fn share_link(&mut self, sharing: bool) {
        match (std::mem::replace(&mut self.sharing, sharing), sharing) {
            (false, true) => _ = self.link.senders.fetch_add(1, Relaxed),
            (true, false) => _ = self.link.senders.fetch_sub(1, Relaxed),
            _ => {}
        }
    }

    /// Whether the responder has something left to send.
    pub fn owes(&self) -> bool {
        self.receiver.is_answering()
            || self.receiver.owes_only_an_ack()
            || !self.leftovers.is_empty()
    }

    /// Whether a READ's response could go on at once.
    pub fn is_answering(&self) -> bool {
        self.receiver.is_answering() && self.leftovers.is_empty()
    }

    fn receive_datagrams(&mut self, arrival: &Arrival) {
        let (address, mtu) = (Address::of_route(arrival.route), self.destination.port_mtu());
        for (header, payload) in arrival.packets {
            let fits = header.transport == Transport::Ud && payload.len() as u64 <= mtu;
            if let Err(refusal) = if fits {
                self.destination.receive_datagram(header, &address, payload)
            } else {
                Err(Refusal::Silent)
            } {
                self.own
                    .segment()
                    .header()
                    .count(Counter::Misaddressed, (refusal == Refusal::Silent).into());
                self.destination.refuse(refusal);
            }
        }
        self.destination.leave();
    }

    /// Takes packets. Returns true if the acknowledgement may wait for the QP's next turn;
    /// otherwise call `advance`.
    pub fn receive(&mut self, arrival: &Arrival, mut requester: Option<&mut Requester>) -> bool {
        if self.kind == QpType::Ud {
            self.receive_datagrams(arrival);
            return false;
        }
        let (now, _mark) = (now(), mark(&self.own, self.qpn));
        let mut outbox = Outbox::new(
            &self.link,
            &self.route,
            &mut self.leftovers,
            self.own.segment(),
            self.connection.mtu,
            now,
        );
        // Only this user's processes can reach the Unix socket, and a LID stands for any address.
        let (from, to) = (arrival.route.source, arrival.route.destination);
        let expected = arrival.link.device.is_none()
            || (from, to) == (self.route.destination, self.route.source);
        for (header, payload) in arrival.packets {
            match (header.kind, &mut self.sender, &mut requester) {
                _ if !expected || header.transport != self.connection.transport => {
                    outbox.count(Counter::Misaddressed)
                }
                (Kind::Request(_), ..) => {
                    self.receiver.receive(header, payload, &mut self.destination, &mut outbox);
                    self.message_at = header.last.then_some(now);
                }
                (_, Some(sender), Some(requester)) if _mark.is_some() => {
                    let path = requester.path;
                    sender.receive(header, payload, &path, *requester, &mut outbox, now);
                }
                _ => outbox.count(Counter::Misaddressed),
            }
        }
        self.destination.leave();
        let will_answer = self.prompt_answers >= STREAK && self.message_at.is_some();
        // The progress thread acknowledges a stream of WRITEs when it has emptied the socket.
        let is_stream = || {
            arrival.packets.len() > 1
                && arrival
                    .packets
                    .iter()
                    .all(|packet| packet.0.kind == Kind::Request(Opcode::Write))
        };
        self.receiver.owes_only_an_ack() && if arrival.polled { will_answer } else { is_stream() }
    }

    /// Sends the requests that may go, and then what the responder owes.
    pub fn advance(&mut self, requester: Option<&mut Requester>) -> Stop {
        let Some(_mark) = mark(&self.own, self.qpn) else { return Stop::Wait };
        let (now, held_back) =
            (now(), self.prompt_answers >= STREAK && self.receiver.owes_only_an_ack());
        let mut outbox = Outbox::new(
            &self.link,
            &self.route,
            &mut self.leftovers,
            self.own.segment(),
            self.connection.mtu,
            now,
        );
        let (mut stop, mut answered) = (Stop::Idle, false);
        if let (Some(sender), Some(requester)) = (&mut self.sender, requester) {
            let (path, before) = (requester.path, sender.psn());
            stop = sender.transmit(
                &path,
                self.link.window(self.connection.mtu),
                requester,
                &mut outbox,
                now,
            );
            answered = sender.psn() != before;
        }
        self.receiver.answer(&mut self.destination, &mut outbox);
        drop(outbox);
        self.destination.leave();

        if answered || held_back {
            let prompt =
                answered && self.message_at.take().is_some_and(|time| now - time < PROMPTLY);
            self.prompt_answers = if prompt { self.prompt_answers.saturating_add(1) } else { 0 };
        }
        self.share_link(self.sender.as_ref().is_some_and(Sender::has_unacknowledged));
        // A packet that is too long for the interface will never get through.
        let too_long = std::mem::take(&mut self.leftovers.too_long) && self.sharing && answered;
        if too_long { Stop::Failed(IBV_WC_LOC_QP_OP_ERR) } else { stop }
    }
}

impl Drop for Engine {
    /// What has arrived is acknowledged, however soon the program then ends the QP. The NAK of a
    /// request that fails the QP also leaves here, so its sender finds the QP in the error state.
    fn drop(&mut self) {
        self.stop_sending();
        self.advance(None);
    }
}

/// Sends a UD QP's oldest request to QP `to`.
pub fn send_datagram(
    link: &Link,
    path: &Path,
    buffers: &mut Buffers,
    request: Request,
    to: Qpn,
    psn: u32,
) -> Result<(), Stop> {
    let (wqe, address) =
        (request.wqe, request.address().ok_or(Stop::Failed(IBV_WC_LOC_QP_OP_ERR))?);
    let header = Header {
        solicited: wqe.has(IBV_SEND_SOLICITED),
        other: path.origin.qpn,
        qkey: path.qkey_for(wqe),
        imm: wqe.imm,
        ..Header::new(
            Transport::Ud,
            Kind::Request(wqe.opcode),
            path.origin.pkey,
            to,
            Psn::new(psn.into()),
        )
    };
    let has_grh = address.is_global != 0 || link.device.is_some();
    let source_port = if has_grh { softhca_wire::PORT } else { 0 };
    let destination = softhca_wire::group_on_the_wire(address.dgid);
    let route = Route { source_port, destination, ..address.route() };
    let (own, mut leftovers) = (buffers.node.clone(), Leftovers::default());
    let _mark = mark(&own, path.origin.qpn).ok_or(Stop::Wait)?;
    let (mut ours, mut packet) = (Pieces::default(), Pieces::default());
    buffers.locate(request, 0..wqe.len, &mut ours).map_err(Stop::Failed)?;
    let mut outbox = Outbox::new(link, &route, &mut leftovers, own.segment(), wqe.len, now());
    crate::sys::require(outbox.has_room(false), Stop::Wait)?;
    let filled = outbox.send(&header, wqe.len as usize, |data| {
        packet.push_target(data);
        copy_payload(&packet, &ours, 0)
    });
    drop(outbox);
    match filled {
        Err(_) => Err(Stop::Failed(IBV_WC_LOC_PROT_ERR)),
        Ok(()) if leftovers.too_long => Err(Stop::Failed(IBV_WC_LOC_LEN_ERR)),
        Ok(()) => crate::sys::require(leftovers.is_empty(), Stop::Wait),
    }
}
