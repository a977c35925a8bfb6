//! How a QP's requests travel. The local engine and the RoCE engine know nothing of each other.
//!
//! Each end of a connection chooses for its own requests, and answers requests however they come.
//! So a QP gets its RoCE engine when the first packet is to be sent or has arrived.

mod datagram;
mod local;
pub mod roce;

pub use roce::Arrival;

use crate::fabric::Port;
use softhca_abi::*;
use softhca_core::{Buffers, Requester};
use softhca_roce::{FlowShare, Sender};
use softhca_types::{Psn, QpPath, QpType, Result, Stop, WorkRequest};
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
}

pub struct Engines {
    requests: Engine,
    roce: Option<Box<roce::Engine>>,
    port: Arc<Port>,
    /// Gives the QP a turn.
    waker: Waker,
}

impl Engine {
    fn new(port: &Arc<Port>, kind: QpType) -> Engine {
        let local = local::Engine::new(port.fabric.clone(), port.device);
        if kind.is_datagram() {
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
    pub fn new(port: Arc<Port>, kind: QpType, waker: Waker) -> Engines {
        Engines { requests: Engine::new(&port, kind), roce: None, port, waker }
    }

    /// Finds a connected QP's destination ahead of its first request.
    pub fn connect(&mut self, path: &QpPath) {
        if let Engine::Local(local) = &mut self.requests
            && !path.kind.is_xrc()
            && !path.is_remote()
        {
            local.select(path, path.dest_qp);
        }
    }

    /// Carries out a request that is not queued, if nothing about it is unusual.
    #[inline(always)]
    pub fn send_fast(&mut self, buffers: &mut Buffers, request: WorkRequest) -> Option<()> {
        if let Engine::Local(local) = &mut self.requests {
            local.send_fast(buffers, request)
        } else {
            None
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
        let roce = Engines::roce(&mut self.roce, &self.port, &requester.path)?;
        let sender =
            if let Engine::Roce(sender) = &mut self.requests { Some(&mut **sender) } else { None };
        roce.receive(arrival, sender.map(|sender| (sender, requester)))
    }

    /// Says whether more is owed to the other side's packets. With `answer`, sends what can go
    /// first.
    pub fn owed(&mut self, answer: bool) -> Status {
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

    /// When the QP needs a turn, if nothing happens before.
    pub fn due(&self) -> Option<Duration> {
        self.sender()?.due()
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
        }
    }

    /// Lets go of the segments of processes that have exited.
    pub fn forget_the_dead(&mut self) {
        if let Engine::Local(local) | Engine::Datagram(datagram::Engine { local, .. }) =
            &mut self.requests
        {
            local.forget_the_dead();
        }
    }

    /// Abandons the requests that are under way. Packets are still answered, along `path`.
    pub fn stop_sending(&mut self, path: &QpPath) {
        self.requests = Engine::new(&self.port, path.kind);
        self.roce.iter_mut().for_each(|roce| roce.follow(path));
    }

    pub fn stop(&mut self, kind: QpType) {
        (self.roce, self.requests) = (None, Engine::new(&self.port, kind));
    }
}
