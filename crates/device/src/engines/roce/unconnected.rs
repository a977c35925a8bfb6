//! Gives the state machines of an unconnected QP their links, their clock and their memory.

use super::batch::TxQueue;
use super::memory::{SendQueue, run_packet};
use super::{Arrival, route_of};
use crate::fabric::{Fabric, Link, Port};
use softhca_abi::*;
use softhca_core::{Requester, Responder};
use softhca_os::now;
use softhca_roce::unconnected::{
    Answer, Channel, EXTRA_HEADERS, Ending, Incoming, Memory, Receiver, Request, Requests, Sender,
    Verdict, answer_stray,
};
use softhca_roce::{Flow, FlowShare, Kind, Output, Payload, ecn};
use softhca_types::{
    Address, Counter, Envelope, Nak, Origin, Part, QpPath, Qpn, Result, Stop, Wqe, because, reason,
    status_name,
};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// The requests that are on their way to one QP. Each is a deferred request's tag, with a `T`.
pub struct Outbound<T> {
    pub sender: Sender<(usize, T)>,
    /// Those that have left the sender, and are for the caller to take.
    pub ended: Vec<((usize, T), Ending)>,
    pub flow: Arc<Flow>,
    tx: TxQueue,
    mtu: u64,
}

struct Work<'a, T>(SendQueue<'a>, &'a mut Vec<((usize, T), Ending)>);

impl<T> Requests<(usize, T)> for Work<'_, T> {
    fn transfer(&mut self, request: &(usize, T), offset: u64, data: Payload) -> Result<(), Stop> {
        self.0.exchange(|queue| queue.deferred(request.0), offset, data)
    }

    fn end(&mut self, request: (usize, T), ending: Ending) {
        self.1.push((request, ending));
    }
}

impl<T> Outbound<T> {
    /// `None` if there is no link to `to`. `waker` is called when its flow has room.
    pub fn new(
        port: &Port,
        path: &QpPath,
        (address, to): (&Address, Qpn),
        (channel, mtu): (Channel, u64),
        waker: Waker,
    ) -> Option<Outbound<T>> {
        let link = port.link_to(path.kind, address, to)?;
        let (flow, mtu) = (link.flow_to(address.dgid, to), mtu.min(port.mtu()));
        let share = FlowShare::new(flow.clone(), waker);
        let sender = Sender::new(channel, to, path.pkey, mtu - EXTRA_HEADERS, share, now());
        Some(Outbound {
            sender,
            ended: Vec::new(),
            flow,
            tx: TxQueue::new(link, route_of(address)),
            mtu,
        })
    }

    pub fn is_idle(&self) -> bool {
        self.sender.is_idle() && self.tx.is_clear()
    }

    /// Whether packets are waiting for room in a socket.
    pub fn is_backed_up(&self) -> bool {
        !self.tx.is_clear()
    }

    pub fn transmit(&mut self, port: &Port, requester: &mut Requester, now: Duration) {
        let Outbound { sender, ended, tx, mtu, .. } = self;
        let (work, window) =
            (&mut Work(SendQueue::new(requester, &port.fabric), ended), tx.link.window(*mtu));
        if tx.link.is_dead() {
            sender.end_all(Ending::Stopped(Nak::Silent.into()), work);
        }
        port.fabric.links.note_use(&tx.link);
        sender.transmit(window, work, &mut tx.batch(port, *mtu, now), now);
        if std::mem::take(&mut tx.too_long) {
            let why = "its packets are too long for the interface's MTU";
            let status = because!(IBV_WC_LOC_LEN_ERR, "{why}");
            sender.end_all(Ending::Stopped(status.into()), work);
        }
    }

    /// Takes an answer on its channel. Call `transmit` afterwards.
    pub fn receive(
        &mut self,
        fabric: &Fabric,
        requester: &mut Requester,
        arrival: &Arrival,
        answer: (Answer, Verdict, &[u8]),
    ) -> Option<()> {
        (arrival.route.source == self.tx.route.destination).then_some(())?;
        let work = &mut Work(SendQueue::new(requester, fabric), &mut self.ended);
        self.sender.receive(answer, work, now());
        Some(())
    }
}

/// A message that is half there has a responder of its own, which holds its receive.
type Hold = Option<Box<Responder>>;

/// The requests that come to one QP.
#[derive(Default)]
pub struct Inbound {
    pub receiver: Receiver<Hold>,
    spare: Hold,
    /// A bit for each kind of NAK that has been explained.
    told: u32,
}

struct Destination<'a> {
    fabric: &'a Fabric,
    qpn: Qpn,
    origin: Origin,
    spare: &'a mut Hold,
    told: &'a mut u32,
}

impl Destination<'_> {
    /// The reason is printed here, and never sent. The CQ explains a receive that has failed.
    #[cold]
    fn explain(&mut self, nak: Nak, envelope: &Envelope) {
        let (log, Envelope { from, to, .. }) = (&self.fabric.diag.log, envelope);
        let is_reliable = self.origin.responder.is_reliable();
        self.fabric.count(Counter::Dropped, (!is_reliable).into());
        let why = reason::take(nak).filter(|_| nak.receive_status().is_none());
        if let Some(why) = why.filter(|_| *self.told & 1 << nak as u8 == 0) {
            *self.told |= 1 << nak as u8;
            let status = status_name(nak.unconnected_status());
            match is_reliable {
                true => log
                    .error(format_args!("{to}: refused a request of {from} with {status}: {why}")),
                false => log.info(format_args!("a message for {to} was dropped: {why}")),
            }
        }
    }
}

impl Memory for Destination<'_> {
    type Hold = Hold;

    fn execute(
        &mut self,
        hold: &mut Hold,
        (envelope, wqe): (&Envelope, &Wqe),
        part: Part,
        payload: Payload,
    ) -> Result<(), Nak> {
        let new = || Responder::new(self.origin, (self.fabric.own.clone(), self.qpn), None);
        let mut responder = hold.take().or_else(|| self.spare.take()).unwrap_or_else(new);
        responder.set_origin(self.origin);
        let outcome = run_packet(self.fabric, &mut responder, wqe, payload, |visit, data| {
            visit.deliver::<false>(envelope, wqe, part, |_| Ok(data))
        });
        let place = if responder.holds_receive() { hold } else { &mut *self.spare };
        *place = Some(responder);
        outcome.err().filter(|&nak| nak != Nak::Busy).inspect(|&nak| self.explain(nak, envelope));
        outcome
    }
}

/// The link on which a request that has arrived is answered.
fn link_back(fabric: &Fabric, arrival: &Arrival, request: &Request) -> Option<Arc<Link>> {
    if arrival.link.device.is_some() {
        return Some(arrival.link.clone());
    }
    Some(fabric.links.to_process(fabric.peer(Qpn(request.source.get()).process()).ok()?.segment()))
}

/// The first request among packets, which all have one sender.
fn first_request(arrival: &Arrival) -> Option<Request> {
    arrival.packets.iter().find_map(|(header, payload)| Some(Request::parse(header, payload)?.0))
}

/// Tells unconnected senders that their packets have found no QP.
#[cold]
pub fn refuse_strays(fabric: &Fabric, arrival: &Arrival) -> Option<()> {
    let link = link_back(fabric, arrival, &first_request(arrival)?)?;
    for (header, payload) in arrival.packets {
        if let Some(mut packet) = answer_stray(header, payload, |_| None) {
            let len = packet.len();
            let _ = link.send(&arrival.route.back(), &mut &mut packet[..], len);
        }
    }
    Some(())
}

impl Inbound {
    /// Carries out the requests among packets. Says whether the QP may act on the others, and gives
    /// `None` if they are for no QP of this type on this port.
    pub fn receive(&mut self, port: &Port, path: &QpPath, arrival: &Arrival) -> Option<bool> {
        let (fabric, first) = (&*port.fabric, first_request(arrival));
        first.is_none_or(|first| first.kind() == Some(path.kind)).then_some(())?;
        if arrival.reaches(Some(port.device), port).is_none() {
            return fabric
                .segment
                .header()
                .process
                .is_port_down(Some(port.device))
                .then_some(false);
        }
        let requests =
            || arrival.packets.iter().filter(|packet| packet.0.kind == Kind::Unconnected);
        let Some(link) = first.and_then(|first| link_back(fabric, arrival, &first)) else {
            fabric.count(Counter::Malformed, requests().count() * usize::from(first.is_none()));
            return Some(true);
        };
        let Inbound { receiver, spare, told } = self;
        let (mut tx, now) = (TxQueue::new(link, arrival.route.back()), now());
        let mut batch = tx.batch(port, port.mtu(), now);
        let (sgid, is_marked) = (arrival.route.source, ecn::is_marked(arrival.route.traffic_class));
        for (header, payload) in requests() {
            if Request::parse(header, payload).is_some_and(|it| it.0.kind() != Some(path.kind)) {
                batch.count(Counter::Misaddressed);
                continue;
            }
            let origin = Origin { pkey: header.pkey, ..path.origin() };
            let memory = &mut Destination { fabric, qpn: path.qpn, origin, spare, told };
            receiver.receive(Incoming { header, payload, sgid, is_marked }, memory, &mut batch);
        }
        receiver.sweep(now);
        Some(true)
    }
}
