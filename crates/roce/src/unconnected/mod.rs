//! The packets of unconnected QPs. They are neither Amazon's SRD nor Ultra Ethernet's.
//!
//! A sender has a *channel* to each destination QP, on which it numbers its requests. Each request
//! is answered by itself, and only its own packets keep an order. A receiver remembers which of a
//! channel's last `WINDOW` requests have ended and how, so that none happens twice.

mod receiver;
mod sender;
#[cfg(test)]
mod tests;

pub use {receiver::*, sender::*};

use crate::{Header, Kind, Output};
use softhca_abi::IBV_SEND_SOLICITED;
use softhca_types::{
    Envelope, Gid, JobId, Key, Nak, Opcode, Part, Psn, QpType, Qpn, Result, Transport, Wqe, plain,
};
use std::time::Duration;
use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

/// How far a channel's requests may run ahead of the oldest that has not ended.
const WINDOW: u32 = u64::BITS;
/// A request fails when its destination has been silent for this long.
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// By how much a request's headers exceed those for which an MTU leaves room.
pub const EXTRA_HEADERS: u64 = 40;
/// The most packets that one READ packet may ask for.
const LONGEST_READ: u32 = 64;
const LONGEST_STRIDE: u64 = 4096;
/// Packets for this QP go to the service, which answers with the number of the one that they name.
pub const UNRESOLVED: Qpn = Qpn(0);

plain! {
    /// It follows the BTH of each packet of a request, which has the destination's own number.
    struct Request {
        /// Random.
        channel: U64,
        number: U32,
        /// All requests before the one that lies this far back have ended.
        behind: u8,
        opcode: u8,
        /// A `QpType`.
        kind: u8,
        padding: u8,
        /// Where answers go.
        source: U32,
        /// These two are names.
        from: U32,
        to: U32,
        /// For RU it is the job.
        qkey: U32,
        src_id: U32,
        len: U32,
        /// Which packet of the message this is, or is the first to be read.
        index: U32,
        /// How many to read.
        count: U16,
        /// The payload of each but the last.
        stride: U16,
        addr: U64,
        rkey: U64,
        imm: [u8; 8],
    }

    struct Answer {
        channel: U64,
        number: U32,
        /// These two are a `Verdict`.
        value: U32,
        code: u8,
        /// Nonzero if the request has met congestion.
        is_marked: u8,
        padding: [u8; 2],
    }
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Verdict {
    Done,
    Refused(Nak),
    /// From the service: the QP has this number.
    Moved(Qpn),
    /// So many packets have been placed.
    Placed(u32),
    /// This packet is missing.
    Gap(u32),
    /// This packet must come again shortly.
    Busy(u32),
    /// This packet of a READ follows.
    Data(u32),
}

/// How many packets a message takes.
fn packets(len: u64, stride: u64) -> u32 {
    len.div_ceil(stride).max(1) as u32
}

fn part(len: u64, stride: u64, index: u32) -> Part {
    let offset = u64::from(index) * stride;
    Part { offset, len: stride.min(len - offset), is_last: len - offset <= stride }
}

impl Request {
    /// All but where it stands in its channel. `source` is the sender's own number.
    pub fn new(kind: QpType, source: Qpn, envelope: &Envelope, wqe: &Wqe) -> Request {
        Request {
            opcode: wqe.opcode as u8,
            kind: kind as u8,
            source: source.0.into(),
            from: envelope.from.0.into(),
            to: envelope.to.0.into(),
            qkey: if kind.has_jobs() { envelope.job.0 } else { wqe.qkey }.into(),
            src_id: envelope.src_id.into(),
            len: (wqe.len as u32).into(),
            addr: wqe.remote_addr.into(),
            rkey: wqe.rkey64().into(),
            imm: zerocopy::transmute!([wqe.operands[1] as u32, wqe.imm]),
            ..zerocopy::FromZeros::new_zeroed()
        }
    }

    /// Splits a packet's payload. `None` if its fields disagree.
    pub fn parse<'a>(header: &Header, payload: &'a [u8]) -> Option<(Request, Wqe, &'a [u8])> {
        let (request, data) = Request::read_from_prefix(payload).ok()?;
        let (kind, opcode) = (request.kind()?, Opcode::from_repr(request.opcode)?);
        let (len, stride, index) =
            (request.len.get().into(), request.stride(), request.index.get());
        let is_valid = header.kind == Kind::Unconnected
            && kind.opcodes() & opcode.bit() != 0
            && u32::from(request.behind) < WINDOW
            && u32::from(request.count.get()) <= LONGEST_READ
            && (1..=LONGEST_STRIDE).contains(&stride)
            && index < packets(len, stride)
            && data.len() as u64
                == if opcode == Opcode::Read { 0 } else { part(len, stride, index).len };
        let ([imm_high, imm], rkey): ([u32; 2], _) =
            (zerocopy::transmute!(request.imm), request.rkey.get());
        let wqe = Wqe {
            remote_addr: request.addr.get(),
            operands: [rkey >> 32, imm_high.into()],
            len,
            rkey: Key(rkey as u32),
            imm,
            qkey: request.qkey.get(),
            ..Wqe::new(opcode, 0, if header.solicited { IBV_SEND_SOLICITED } else { 0 })
        };
        is_valid.then_some((request, wqe, data))
    }

    pub fn kind(&self) -> Option<QpType> {
        QpType::from_repr(self.kind).filter(|kind| kind.is_unconnected())
    }

    fn stride(&self) -> u64 {
        self.stride.get().into()
    }

    pub fn envelope(&self, sgid: Gid) -> Envelope {
        let has_job = self.kind().is_some_and(QpType::has_jobs);
        Envelope {
            sgid,
            from: Qpn(self.from.get()),
            to: Qpn(self.to.get()),
            job: if has_job { JobId(self.qkey.get()) } else { JobId::NONE },
            src_id: self.src_id.get(),
        }
    }

    /// `None` for EFA's UD, which gets no answers.
    pub fn answer(&self, verdict: Verdict, is_marked: bool) -> Option<(Header, Answer)> {
        let (code, value) = match verdict {
            Verdict::Done => (0, 0),
            Verdict::Refused(nak) => (1, nak as u32),
            Verdict::Moved(qpn) => (2, qpn.0),
            Verdict::Placed(index) => (3, index),
            Verdict::Gap(index) => (4, index),
            Verdict::Busy(index) => (5, index),
            Verdict::Data(index) => (6, index),
        };
        let (Request { channel, number, .. }, to) = (*self, Qpn::truncate(self.source.get()));
        let (value, is_marked) = (value.into(), is_marked.into());
        let answer = Answer { channel, number, value, code, is_marked, padding: [0; 2] };
        let header =
            Header::new(Transport::Unconnected, Kind::Answer, u16::MAX, to, Psn::default());
        self.kind()?.is_reliable().then_some((header, answer))
    }

    /// Sends an answer that has no data.
    pub fn reply(&self, verdict: Verdict, is_marked: bool, output: &mut impl Output) {
        if let Some((header, answer)) = self.answer(verdict, is_marked) {
            let _ = send(output, &header, answer.as_bytes(), 0, |_| Ok::<(), ()>(()));
        }
    }
}

/// Whether a packet is of a request that completes nothing at its destination.
pub fn is_rdma(header: &Header, payload: &[u8]) -> bool {
    let opcode = || Opcode::from_repr(Request::read_from_prefix(payload).ok()?.0.opcode);
    header.kind == Kind::Unconnected && opcode().is_some_and(|opcode| !opcode.takes_a_receive())
}

/// Answers a packet that no QP takes, unless it asks for no answer. `find` gives the number of the QP
/// that it names. The ICRC is left to fill in.
pub fn answer_stray(
    header: &Header,
    payload: &[u8],
    find: impl FnOnce(&Envelope) -> Option<Qpn>,
) -> Option<Vec<u8>> {
    let (request, ..) = Request::parse(header, payload).filter(|_| header.wants_ack)?;
    let found = find(&request.envelope([0; 16])).filter(|&qpn| qpn != header.qpn);
    let verdict = found.map_or(Verdict::Refused(Nak::Silent), Verdict::Moved);
    let (header, answer) = request.answer(verdict, false)?;
    let (start, len) = header.encode(size_of::<Answer>());
    let mut packet = [&start, answer.as_bytes()].concat();
    packet.resize(len, 0);
    Some(packet)
}

impl Answer {
    pub fn parse(payload: &[u8]) -> Option<(Answer, Verdict, &[u8])> {
        let (answer, data) = Answer::read_from_prefix(payload).ok()?;
        let value = answer.value.get();
        let verdict = match answer.code {
            0 => Verdict::Done,
            1 => Verdict::Refused(Nak::from_repr(value.try_into().ok()?)?),
            2 => Verdict::Moved(Qpn::truncate(value)),
            3 => Verdict::Placed(value),
            4 => Verdict::Gap(value),
            5 => Verdict::Busy(value),
            6 => Verdict::Data(value),
            _ => return None,
        };
        Some((answer, verdict, data))
    }
}

/// Sends `prefix` and then `len` bytes that `fill` supplies.
fn send<E>(
    output: &mut impl Output,
    header: &Header,
    prefix: &[u8],
    len: u64,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    output.send(header, prefix.len() + len as usize, |payload| {
        let (start, data) = payload.split_at_mut(prefix.len());
        start.copy_from_slice(prefix);
        fill(data)
    })
}
