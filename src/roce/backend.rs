//! Connects the state machines to a QP's real queues and memory, through the same checks that the
//! local engine makes.

use super::packet::{Header, Kind};
use super::receiver::Memory;
use super::sender::Work;
use crate::local::Directory;
use crate::local::mailbox::Errand;
use crate::memory::copy::{Pieces, copy_payload};
use crate::queue::completion::Completion;
use crate::queue::wqe::{Address, Notify, Opcode, QpType, Wqe};
use crate::requester::Requester;
use crate::responder::datagram::{GRH_LEN, grh};
use crate::responder::peer::Peer;
use crate::responder::{Origin, Refusal, Responder, Result, Side, apply_atomic};
use crate::shm::Qpn;
use crate::sys::lock::Backoff;
use crate::sys::now;
use softhca_abi::*;
use softhca_control::segment::Counter;
use std::sync::Arc;

/// How long a packet waits for another process to do an atomic in an XRC SRQ's memory.
const ERRAND_PATIENCE: u64 = 5_000_000;

fn source(data: &[u8]) -> Pieces {
    let mut pieces = Pieces::default();
    pieces.push_source(data);
    pieces
}

fn target(data: &mut [u8]) -> Pieces {
    let mut pieces = Pieces::default();
    pieces.push_target(data);
    pieces
}

impl Requester {
    /// The places of one packet's part of a request's buffers.
    #[inline(always)]
    fn locate_part(
        &mut self,
        number: u32,
        offset: u64,
        len: usize,
    ) -> std::result::Result<Pieces, ibv_wc_status> {
        let (request, len) = (self.queue.get(number).ok_or(IBV_WC_FATAL_ERR)?, len as u64);
        // A bad list moves no byte. That of a READ or an atomic is not looked at until the answer comes.
        let is_asking = request.wqe.opcode.fetches() && len == 0;
        if offset == 0 && len < request.wqe.len && !is_asking {
            self.buffers.locate(request, 0..request.wqe.len, &mut Pieces::default())?;
        }
        let mut pieces = Pieces::default();
        self.buffers.locate(request, offset..offset + len, &mut pieces).map(|()| pieces)
    }
}

/// Use it only while holding a mark in our own node.
impl Work for Requester {
    fn oldest(&self) -> u32 {
        self.queue.oldest()
    }

    fn wqe(&self, number: u32) -> Option<Wqe> {
        self.queue.get(number).filter(|_| self.hold_at != Some(number)).map(|request| *request.wqe)
    }

    fn read(
        &mut self,
        number: u32,
        offset: u64,
        data: &mut [u8],
    ) -> std::result::Result<(), ibv_wc_status> {
        let ours = self.locate_part(number, offset, data.len())?;
        copy_payload(&target(data), &ours, 0).or(Err(IBV_WC_LOC_PROT_ERR))
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> std::result::Result<(), ibv_wc_status> {
        let ours = self.locate_part(self.oldest(), offset, data.len())?;
        copy_payload(&ours, &source(data), 0).or(Err(IBV_WC_LOC_PROT_ERR))
    }

    fn retire(&mut self) {
        self.queue.retire(IBV_WC_SUCCESS);
    }
}

/// One of our own QPs, as the destination of packets.
pub struct Destination {
    responder: Responder,
    /// That of an XRC SRQ whose message is under way, while a stray packet names another.
    parked: Option<Box<Responder>>,
    /// Who packets are taken to be from. They do not name their sender's QP.
    origin: Origin,
    qpn: Qpn,
    own: Arc<Peer>,
    /// The node that has the QP's slot.
    home: Arc<Peer>,
    directory: Arc<dyn Directory>,
    errand: Option<Errand>,
    /// Whether the message under way has invalidated its key, and is yet to be completed.
    has_invalidated: bool,
}

impl Destination {
    pub fn new(
        [own, home]: [Arc<Peer>; 2],
        directory: Arc<dyn Directory>,
        qpn: Qpn,
        kind: QpType,
        partner: Qpn,
    ) -> Destination {
        let (responder, origin) =
            (Responder::new(own.clone(), qpn), Origin { qpn: partner, kind, pkey: 0 });
        let (parked, errand, has_invalidated) = Default::default();
        Destination {
            responder,
            parked,
            origin,
            qpn,
            own,
            home,
            directory,
            errand,
            has_invalidated,
        }
    }

    /// Has the responder stand for XRC SRQ `srq`.
    fn turn_to(&mut self, srq: Qpn) {
        self.leave();
        let parked = self.parked.take_if(|parked| parked.number() == srq);
        let next = parked.map(|parked| *parked).unwrap_or_else(|| {
            let peer = self.directory.peer(srq.node()).filter(|peer| peer.space.pid != 0);
            Responder::new(peer.unwrap_or(self.own.clone()), srq)
                .through(self.home.clone(), self.qpn)
        });
        let last = std::mem::replace(&mut self.responder, next);
        if last.holds_receive() {
            self.parked = Some(Box::new(last));
        }
    }

    pub fn port_mtu(&self) -> u64 {
        self.directory.mtu()
    }

    pub fn leave(&mut self) {
        self.responder.leave();
    }

    fn copy(&self, to: &Pieces, from: &Pieces, fault: Refusal) -> Result<()> {
        copy_payload(to, from, self.responder.peer().space.pid).or(Err(fault))
    }

    /// Receives a datagram that came by `address`.
    pub fn receive_datagram(
        &mut self,
        header: &Header,
        address: &Address,
        payload: &[u8],
    ) -> Result<()> {
        let Kind::Request(opcode) = header.kind else { return Err(Refusal::Silent) };
        self.admit(header)?;
        let len = payload.len() as u64;
        let prefix = grh(address, len, opcode == Opcode::SendImm);
        let (mut ours, skipped) = (Pieces::default(), address.skipped_grh());
        ours.push_source(&prefix[skipped as usize..]);
        ours.push_source(payload);
        let mut theirs = Pieces::default();
        self.responder.locate_datagram(header.qkey, address, len, &mut theirs)?;
        self.copy(&theirs, &ours, Refusal::ReceiveFault)?;
        self.responder.deliver(
            Completion::of_message(
                opcode,
                GRH_LEN + len,
                header.imm,
                header.solicited,
                header.other,
            )
            .with_path(address),
        )
    }

    /// Waits a little for the process that owns an XRC SRQ's memory. If that is not enough, the
    /// packet comes again and finds the errand still here.
    fn await_errand(&mut self) -> Result<u64> {
        self.leave();
        let (deadline, mut backoff) = (now() + ERRAND_PATIENCE, Backoff::default());
        loop {
            if let Some(answer) = self.errand.as_ref().and_then(Errand::answer) {
                self.errand = None;
                return answer;
            }
            if now() > deadline {
                return Err(Refusal::Busy);
            }
            backoff.wait();
        }
    }
}

impl Memory for Destination {
    fn admit(&mut self, header: &Header) -> Result<()> {
        if self.origin.kind == QpType::XrcReceive
            && (self.responder.number() != header.other || !self.responder.is_xrc())
        {
            self.turn_to(header.other);
        }
        if self.origin.pkey != header.pkey {
            self.leave();
            self.origin.pkey = header.pkey;
        }
        self.responder.enter(&self.origin)
    }

    fn place(
        &mut self,
        request: &Header,
        offset: u64,
        data: &[u8],
        last: Option<&Header>,
    ) -> Result<()> {
        let Kind::Request(opcode) = last.unwrap_or(request).kind else {
            return Err(Refusal::InvalidRequest);
        };
        let (imm, part) = (last.unwrap_or(request).imm, offset..offset + data.len() as u64);
        let (mut ours, mut theirs, responder) =
            (source(data), Pieces::default(), &mut self.responder);
        let (notify, is_send) = (
            Notify(imm).value(),
            matches!(opcode, Opcode::Send | Opcode::SendImm | Opcode::SendInv),
        );
        let invalidates = opcode == Opcode::SendInv && !self.has_invalidated;
        let remote = (request.rkey, request.addr, request.len.into());
        if opcode == Opcode::WriteImm {
            responder.locate_with_immediate(remote, part.clone(), &mut theirs)?;
        } else if !is_send {
            responder.locate_remote(IBV_ACCESS_REMOTE_WRITE, remote, part.clone(), &mut theirs)?;
        }
        if opcode == Opcode::WriteNotify {
            responder.locate_notify(Notify(imm), last.is_some().then_some(&mut theirs))?;
            ours.push_source(&notify[..if last.is_some() { 4 } else { 0 }]);
        }
        let uses_receive = is_send || opcode == Opcode::WriteImm;
        if is_send {
            responder.take_receive()?;
            responder.locate_receive(part.end, part.clone(), &mut theirs)?;
        }
        if invalidates {
            responder.check_invalidate(imm)?;
        }
        self.copy(
            &theirs,
            &ours,
            if is_send { Refusal::ReceiveFault } else { Refusal::AccessViolation },
        )?;
        let Some(last) = last.filter(|_| uses_receive) else { return Ok(()) };
        if invalidates {
            self.responder.invalidate(imm);
            self.has_invalidated = true;
        }
        let completion =
            Completion::of_message(opcode, part.end, imm, last.solicited, self.origin.qpn);
        self.responder.deliver(completion).map(|()| self.has_invalidated = false)
    }

    fn read(&mut self, request: &Header, offset: u64, data: &mut [u8]) -> Result<()> {
        let (remote, mut theirs) =
            ((request.rkey, request.addr, request.len.into()), Pieces::default());
        self.responder.locate_remote(
            IBV_ACCESS_REMOTE_READ,
            remote,
            offset..offset + data.len() as u64,
            &mut theirs,
        )?;
        self.copy(&target(data), &theirs, Refusal::AccessViolation)
    }

    fn operate(&mut self, opcode: Opcode, request: &Header) -> Result<u64> {
        if opcode == Opcode::Flush {
            let range = (request.imm & 0x30 == 0).then_some((request.addr, request.len.into()));
            return self.responder.flush(request.imm & 0xf, request.rkey, range).map(|()| 0);
        }
        if self.errand.is_none() {
            let mut theirs = Pieces::default();
            self.responder.locate_atomic(opcode, request.rkey, request.addr, &mut theirs)?;
            if let Some(word) = theirs.word() {
                return Ok(apply_atomic(opcode, word, request.operands));
            }
            let wqe =
                Wqe { rkey: request.rkey, remote_addr: request.addr, ..Wqe::new(opcode, 0, 0) };
            self.errand = Some(Errand::send(&self.responder, self.qpn, &wqe, request.operands)?);
        }
        self.await_errand()
    }

    fn refuse(&mut self, refusal: Refusal) -> u8 {
        self.own
            .segment()
            .header()
            .count(Counter::Dropped, (!self.origin.kind.is_reliable()).into());
        if self.responder.refuse(refusal, self.origin.kind, Side::Owner)
            && self.origin.kind == QpType::XrcReceive
        {
            self.leave();
            self.directory.notify_holders(self.qpn);
        }
        // The next packet must find out whether the QP has failed.
        self.leave();
        self.responder.min_rnr_timer()
    }
}
