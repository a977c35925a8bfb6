//! Connects the state machines to a QP's real queues and memory.

use crate::fabric::Fabric;
use softhca_abi::*;
use softhca_core::{Admitted, IoVec, Peer, Requester, Responder, Side, SqConsumer, copy};
use softhca_os::wait_until;
use softhca_roce::{Header, Payload, Work};
use softhca_shm::AccessGuard;
use softhca_types::{
    Address, Counter, Nak, Origin, Part, QpPath, Qpn, Result, Stop, WorkRequest, Wqe,
};
use std::sync::Arc;
use std::time::Duration;

/// How long a packet waits for another process to do an atomic in an XRC SRQ's memory. If that is
/// not enough, the packet comes again and finds the atomic still there.
const DELEGATION_WAIT: Duration = Duration::from_millis(5);

pub struct SendQueue<'a> {
    requester: &'a mut Requester,
    fabric: &'a Fabric,
    /// In our own process. It keeps our keys valid, from the first copy on.
    guard: Option<AccessGuard<'a>>,
}

impl<'a> SendQueue<'a> {
    pub fn new(requester: &'a mut Requester, fabric: &'a Fabric) -> SendQueue<'a> {
        SendQueue { requester, fabric, guard: None }
    }

    /// Moves a packet's bytes to or from the request that `find` gives.
    pub fn exchange(
        &mut self,
        find: impl Fn(&SqConsumer) -> Option<WorkRequest>,
        offset: u64,
        mut payload: Payload,
    ) -> Result<(), Stop> {
        // What is yet to be sent can wait in its queue.
        let (mut outcome, has_arrived) = (Ok(()), matches!(payload, Payload::In(_)));
        self.fabric.patience.wait(|| {
            outcome = self.copy(&find, offset, &mut payload);
            let is_busy = outcome == Err(Stop::Wait);
            self.guard.take_if(|_| is_busy);
            !(is_busy && has_arrived)
        });
        outcome
    }

    fn copy(
        &mut self,
        find: impl Fn(&SqConsumer) -> Option<WorkRequest>,
        offset: u64,
        payload: &mut Payload,
    ) -> Result<(), Stop> {
        let Requester { queue, buffers, path } = &mut *self.requester;
        if self.guard.is_none() {
            self.guard = self.fabric.own.guard(path.qpn.index().into());
        }
        let guard = self.guard.as_ref().ok_or(Stop::Wait)?;
        let (request, len) = (find(queue).ok_or(IBV_WC_FATAL_ERR)?, payload.size());
        // A bad list moves no byte. That of a READ or an atomic is not looked at until the answer
        // comes.
        if offset == 0 && len < request.wqe.len && !(request.wqe.opcode.is_rd_atomic() && len == 0)
        {
            // SAFETY: the guard is from this QP's fabric.
            unsafe { buffers.locate::<false>(guard, request, Part::whole(request.wqe.len)) }?;
        }
        let part = Part { offset, len, is_last: false };
        // SAFETY: as above.
        let ours = unsafe { buffers.locate::<false>(guard, request, part) }?;
        let copied = match payload {
            Payload::In(data) => copy([ours], [IoVec::source(data).in_packet()]),
            Payload::Out([]) => Ok(()),
            Payload::Out(data) => copy([IoVec::target(data).in_packet()], [ours]),
        };
        copied.or(Err(IBV_WC_LOC_PROT_ERR.into()))
    }
}

impl Work for SendQueue<'_> {
    fn path(&self) -> &QpPath {
        &self.requester.path
    }

    fn oldest(&self) -> u32 {
        self.requester.queue.oldest()
    }

    fn wqe(&self, number: u32) -> Option<Wqe> {
        self.requester.queue.startable(number).map(|request| *request.wqe)
    }

    fn transfer(&mut self, number: u32, offset: u64, payload: Payload) -> Result<(), Stop> {
        self.exchange(|queue| queue.get(number), offset, payload)
    }

    fn retire(&mut self) {
        self.requester.queue.retire(IBV_WC_SUCCESS);
    }
}

/// Has `execute` carry out one packet of `wqe`, and waits for what passes quickly.
#[inline]
pub fn run_packet(
    fabric: &Fabric,
    responder: &mut Responder,
    wqe: &Wqe,
    mut payload: Payload,
    execute: impl for<'a> Fn(&'a mut Admitted, IoVec<'a>) -> Result<(), Stop>,
) -> Result<(), Nak> {
    let mut outcome = Ok(());
    fabric.patience.wait(|| {
        wait_until(DELEGATION_WAIT, || {
            let data = match &mut payload {
                Payload::In(data) => IoVec::source(data),
                Payload::Out(data) => IoVec::target(data),
            };
            outcome = match responder.enter::<false>() {
                Ok(mut visit) => execute(&mut visit, data.in_packet()),
                Err(nak) => Err(nak.into()),
            };
            outcome != Err(Stop::Wait)
        });
        // A full CQ waits for the program, which may be this very thread.
        outcome != Err(Nak::Busy.into()) || wqe.opcode.takes_a_receive() && responder.lacks_room()
    });
    outcome.map_err(|stop| match stop {
        Stop::Nak(nak) => nak,
        Stop::Wait => Nak::Busy,
        // The process of an XRC SRQ has begun to deny copies.
        _ => Nak::AccessViolation,
    })
}

/// One of our own QPs, as the destination of packets.
pub struct Destination {
    responder: Box<Responder>,
    /// That of an XRC SRQ whose request is under way, while a stray packet names another.
    parked: Option<Box<Responder>>,
    /// Who packets are taken to be from. Only datagrams name their sender's QP.
    origin: Origin,
    xrc_qp: Option<(Arc<Peer>, Qpn)>,
    fabric: Arc<Fabric>,
}

impl Destination {
    pub fn new(fabric: Arc<Fabric>, path: &QpPath, home: Arc<Peer>) -> Destination {
        let origin = Origin { qpn: path.dest_qp, ..path.origin() };
        let xrc_qp = path.kind.is_xrc().then_some((home, path.qpn));
        let responder = Responder::new(origin, (fabric.own.clone(), path.qpn), xrc_qp.clone());
        Destination { responder, parked: None, origin, xrc_qp, fabric }
    }

    /// Has the responder stand for XRC SRQ `srq`.
    fn turn_to(&mut self, srq: Qpn) {
        let next = self.parked.take_if(|parked| parked.number() == srq).unwrap_or_else(|| {
            let peer =
                self.fabric.peer(srq.process()).ok().filter(|peer| peer.space.is_reachable_peer());
            Responder::new(
                self.origin,
                (peer.unwrap_or(self.fabric.own.clone()), srq),
                self.xrc_qp.clone(),
            )
        });
        let last = std::mem::replace(&mut self.responder, next);
        if last.holds_receive() || last.has_delegated() {
            self.parked = Some(last);
        }
    }

    fn run(&mut self, request: WorkRequest, part: Part, payload: Payload) -> Result<(), Nak> {
        run_packet(&self.fabric, &mut self.responder, request.wqe, payload, |visit, data| {
            visit.execute::<false>(request, part, |_| Ok(data))
        })
    }

    pub fn receive_datagram(
        &mut self,
        header: &Header,
        address: &Address,
        payload: &[u8],
    ) -> Result<(), Nak> {
        let wqe = &Wqe { len: payload.len() as u64, ..header.wqe().ok_or(Nak::Silent)? };
        self.responder.set_origin(Origin { qpn: header.other, pkey: header.pkey, ..self.origin });
        let request = WorkRequest { wqe, data: &[], address: Some(address) };
        self.run(request, Part::whole(wqe.len), Payload::In(payload))
    }
}

impl softhca_roce::Target for Destination {
    fn admit(&mut self, header: &Header) -> Result<(), Nak> {
        if self.xrc_qp.is_some() && self.responder.number() != header.other {
            self.turn_to(header.other);
        }
        self.responder.set_origin(Origin { pkey: header.pkey, ..self.origin });
        let mut admitted = Ok(());
        self.fabric.patience.wait(|| {
            admitted = self.responder.enter::<false>().map(drop);
            admitted != Err(Nak::Busy)
        });
        self.fabric.notify_holders(self.responder.take_changed_xrc_qp());
        admitted
    }

    fn execute(&mut self, wqe: &Wqe, part: Part, payload: Payload) -> Result<(), Nak> {
        self.run(WorkRequest { wqe, data: &[], address: None }, part, payload)
    }

    fn refuse(&mut self, nak: Nak) -> u8 {
        self.fabric.count(Counter::Dropped, (!self.origin.responder.is_reliable()).into());
        self.responder.refuse(nak, Side::Owner);
        self.fabric.notify_holders(self.responder.take_changed_xrc_qp());
        self.responder.min_rnr_timer()
    }
}
