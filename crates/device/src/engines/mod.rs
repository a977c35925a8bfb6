//! How a QP's requests travel. The local engine and the RoCE engine know nothing of each other.
//!
//! Each end of a connection chooses for its own requests, and answers requests however they come.
//! So a QP gets its RoCE engine when the first packet is to be sent or has arrived.

mod datagram;
mod local;
pub mod roce;
mod unconnected;

pub use {roce::Arrival, roce::unconnected::refuse_strays, unconnected::Identity};

use crate::fabric::Port;
use softhca_abi::*;
use softhca_core::{Buffers, Requester};
use softhca_roce::{FlowShare, Sender};
use softhca_types::{Psn, QpPath, QpType, Result, Stop, Transport, WorkRequest};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// Whether a QP needs another turn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Idle,
    /// It needs a turn only when its timer is due, or its waker is called.
    AwaitingAck,
    Waiting,
    /// It could go on at once.
    Yielded,
}

/// What carries a QP's own requests.
enum Engine {
    Local(local::Engine),
    Datagram(datagram::Engine),
    Roce(Box<Sender>),
    /// It also answers the QP's packets.
    Unconnected(Box<unconnected::Engine>),
}

pub struct Engines {
    requests: Engine,
    roce: Option<Box<roce::Engine>>,
    port: Arc<Port>,
    identity: Option<Arc<Identity>>,
    /// Gives the QP a turn.
    waker: Waker,
}

impl Engine {
    fn new(
        port: &Arc<Port>,
        kind: QpType,
        identity: Option<Arc<Identity>>,
        waker: &Waker,
    ) -> Engine {
        let local = local::Engine::new(port.fabric.clone(), port.device);
        if let Some(identity) = identity {
            let engine = unconnected::Engine::new(port.clone(), identity, waker.clone());
            Engine::Unconnected(Box::new(engine))
        } else if kind.is_datagram() {
            Engine::Datagram(datagram::Engine::new(local, port.clone()))
        } else {
            Engine::Local(local)
        }
    }
}

/// Has `send` carry out one request after another, each to its end.
#[inline(always)]
fn send_in_order(
    requester: &mut Requester,
    mut send: impl FnMut(&mut Requester) -> Result<(), Stop>,
) -> Stop {
    let mut moved = 0;
    while let Some(request) = requester.queue.startable(requester.queue.oldest()) {
        if moved >= local::SHARE {
            return Stop::Yield;
        }
        moved += request.wqe.len;
        match if request.wqe.opcode.is_local() {
            Err(Stop::LocalOperation)
        } else {
            send(requester)
        } {
            Ok(()) => requester.queue.retire(IBV_WC_SUCCESS),
            Err(stop) => return stop,
        };
    }
    Stop::Idle
}

impl Engines {
    /// An unconnected QP has an `identity`.
    pub fn new(
        port: Arc<Port>,
        kind: QpType,
        identity: Option<Arc<Identity>>,
        waker: Waker,
    ) -> Engines {
        let requests = Engine::new(&port, kind, identity.clone(), &waker);
        Engines { requests, roce: None, port, identity, waker }
    }

    /// Takes a new path. A connected QP finds its destination ahead of its first request.
    pub fn connect(&mut self, path: &QpPath) {
        match &mut self.requests {
            Engine::Local(local) if !path.kind.is_xrc() && !path.is_remote() => {
                local.select(path, path.dest_qp)
            }
            Engine::Unconnected(engine) => engine.reconsider(),
            _ => {}
        }
    }

    /// Carries out a request that is not queued, if nothing about it is unusual.
    #[inline(always)]
    pub fn send_fast(&mut self, buffers: &mut Buffers, request: WorkRequest) -> Option<()> {
        match (&mut self.requests, request.address) {
            (Engine::Local(local), None) => local.send_fast(buffers, request),
            (Engine::Unconnected(engine), Some(_)) => engine.send_fast(buffers, request),
            _ => None,
        }
    }

    /// Runs requests until one cannot go on.
    #[inline(never)]
    pub fn advance(&mut self, requester: &mut Requester) -> Stop {
        let stop = match (&mut self.requests, &mut self.roce) {
            (Engine::Local(local), _) => send_in_order(
                requester,
                #[inline(always)]
                |all| local.send_oldest(all),
            ),
            (Engine::Datagram(engine), _) => {
                send_in_order(requester, |all| engine.send_oldest(all))
            }
            (Engine::Roce(sender), Some(roce)) => roce.advance(Some((sender, requester))),
            (Engine::Unconnected(engine), _) => engine.advance(requester),
            (Engine::Roce(_), None) => Stop::NeedsPackets,
        };
        if stop != Stop::NeedsPackets {
            return stop;
        }
        let Some(roce) = Engines::roce(&mut self.roce, &self.port, &requester.path) else {
            return Stop::Wait;
        };
        let share = FlowShare::new(roce.flow(), self.waker.clone());
        let sender =
            Sender::new(roce.connection, requester.path.sq_psn, requester.queue.oldest(), share);
        self.requests = Engine::Roce(Box::new(sender));
        self.advance(requester)
    }

    /// The RoCE engine, made if need be. `None` if there is no link to the destination.
    fn roce<'a>(
        roce: &'a mut Option<Box<roce::Engine>>,
        port: &Arc<Port>,
        path: &QpPath,
    ) -> Option<&'a mut roce::Engine> {
        if roce.is_none() {
            *roce = roce::Engine::new(port, path, &port.fabric.own);
        }
        roce.as_deref_mut()
    }

    /// Takes packets. Says whether their acknowledgement may wait for the QP's next turn.
    pub fn receive(&mut self, arrival: &Arrival, requester: &mut Requester) -> Option<bool> {
        if let Engine::Unconnected(engine) = &mut self.requests {
            return engine.receive(arrival, requester).map(|()| false);
        }
        (arrival.packets.first()?.0.transport != Transport::Unconnected).then_some(())?;
        let roce = Engines::roce(&mut self.roce, &self.port, &requester.path)?;
        let sender =
            if let Engine::Roce(sender) = &mut self.requests { Some(&mut **sender) } else { None };
        roce.receive(arrival, sender.map(|sender| (sender, requester)))
    }

    /// Says whether more is owed to the other side's packets. With `answer`, sends what can go
    /// first.
    pub fn owed(&mut self, answer: bool) -> Status {
        if let Engine::Unconnected(engine) = &mut self.requests {
            return engine.owed();
        }
        self.roce.as_mut().map_or(Status::Idle, |roce| {
            answer.then(|| roce.advance(None));
            roce.owed()
        })
    }

    fn sender(&self) -> Option<&Sender> {
        if let Engine::Roce(sender) = &self.requests { Some(sender) } else { None }
    }

    #[inline]
    pub fn sends_packets(&self) -> bool {
        self.sender().is_some()
    }

    /// The same, and whether an unconnected QP has done so for any peer.
    pub fn has_sent_packets(&self) -> bool {
        self.sends_packets()
            || matches!(&self.requests, Engine::Unconnected(it) if it.has_sent_packets)
    }

    /// When the QP needs a turn, if nothing happens before.
    pub fn due(&self) -> Option<Duration> {
        if let Engine::Unconnected(engine) = &self.requests {
            engine.due()
        } else {
            self.sender()?.due()
        }
    }

    /// The next sequence numbers to send and to receive, as far as packets have been.
    pub fn psns(&self) -> (Option<Psn>, Option<Psn>) {
        (self.sender().map(Sender::psn), self.roce.as_ref().map(|roce| roce.receiver.psn()))
    }

    /// The first request of which nothing has been sent.
    pub fn first_unstarted(&self, oldest: u32) -> u32 {
        match &self.requests {
            Engine::Local(local) | Engine::Datagram(datagram::Engine { local, .. }) => {
                oldest.wrapping_add(local.has_started().into())
            }
            Engine::Roce(sender) => sender.first_unstarted(oldest),
            Engine::Unconnected(_) => oldest,
        }
    }

    /// Lets go of the segments of processes that have exited.
    pub fn forget_the_dead(&mut self) {
        match &mut self.requests {
            Engine::Local(local) | Engine::Datagram(datagram::Engine { local, .. }) => {
                local.forget_the_dead()
            }
            Engine::Unconnected(engine) => engine.forget_the_dead(),
            Engine::Roce(_) => {}
        }
    }

    /// Abandons the requests that are under way. Packets are still answered, along `path`.
    pub fn stop_sending(&mut self, path: &QpPath) {
        if self.identity.is_none() {
            self.requests = Engine::new(&self.port, path.kind, None, &self.waker);
        }
        self.roce.iter_mut().for_each(|roce| roce.follow(path));
    }

    pub fn stop(&mut self, kind: QpType) {
        let mut fresh = Engine::new(&self.port, kind, self.identity.clone(), &self.waker);
        if let (Engine::Unconnected(new), Engine::Unconnected(old)) =
            (&mut fresh, &mut self.requests)
        {
            new.succeed(old);
        }
        (self.roce, self.requests) = (None, fresh);
    }
}
