//! The responder of a connected QP, as a state machine with no socket and no clock.
//!
//! It keeps packets in sequence and answers them. Whether a request is allowed is for `Target` to
//! say.

use crate::packet::{Header, Kind, Syndrome};
use crate::{Connection, Output, Payload};
use softhca_types::limits::{MAX_MESSAGE, MAX_RD_ATOMIC};
use softhca_types::{Counter, Nak, Opcode, Part, Psn, Result, Wqe, demand};
use std::collections::VecDeque;

/// How many packets of a READ's response one call sends.
const SHARE: usize = 256;

/// The QP's memory and receives.
pub trait Target {
    /// Checks that the QP takes this packet. The other calls come after it.
    fn admit(&mut self, header: &Header) -> Result<(), Nak>;
    /// Carries out one part of a request. A SEND's `len` is what has come so far.
    fn execute(&mut self, wqe: &Wqe, part: Part, payload: Payload) -> Result<(), Nak>;
    /// Fails the QP if the refusal calls for that. Returns the QP's `min_rnr_timer`.
    fn refuse(&mut self, nak: Nak) -> u8;
}

/// A message that is under way, in either direction.
#[derive(Clone, Copy)]
struct Message {
    request: Header,
    offset: u64,
}

/// Reads the part of a READ at `offset`, and checks the whole of it.
fn read(
    target: &mut impl Target,
    request: &Header,
    offset: u64,
    data: &mut [u8],
) -> Result<(), Nak> {
    let part = Part { offset, len: data.len() as u64, is_last: false };
    target.execute(&request.wqe().ok_or(Nak::InvalidRequest)?, part, Payload::Out(data))
}

pub struct Receiver {
    pub connection: Connection,
    expected: Psn,
    msn: u32,
    incoming: Option<Message>,
    /// The READ that is being answered, and whether it was asked for before.
    outgoing: Option<(Message, bool)>,
    /// Later READs and atomics that have been asked for again meanwhile, in order.
    repeats: VecDeque<Header>,
    /// The acknowledgement that is due. A later one takes the place of an earlier one.
    due: Option<(Psn, Syndrome)>,
    /// Whether the requester has been told to go back to `expected`.
    complained: bool,
    /// The results of the last atomics, for when they are asked for again. Newest first, as an old
    /// one may have the same number from before the numbers wrapped.
    results: VecDeque<(Psn, u64)>,
}

fn is_send(header: &Header) -> bool {
    matches!(header.kind, Kind::Request(opcode) if opcode.is_send())
}

impl Receiver {
    pub fn new(connection: Connection, expected: Psn) -> Receiver {
        let (msn, incoming, outgoing, repeats, due, complained, results) = Default::default();
        Receiver {
            connection,
            expected,
            msn,
            incoming,
            outgoing,
            repeats,
            due,
            complained,
            results,
        }
    }

    pub fn psn(&self) -> Psn {
        self.expected
    }

    /// Whether part of a message has been received.
    pub fn is_in_a_message(&self) -> bool {
        self.incoming.is_some()
    }

    /// Whether a READ's response has yet to be finished.
    pub fn is_answering(&self) -> bool {
        self.outgoing.is_some()
    }

    /// Whether a plain acknowledgement is all that is due.
    pub fn owes_only_an_ack(&self) -> bool {
        self.outgoing.is_none() && matches!(self.due, Some((_, Syndrome::Ack)))
    }

    fn complain(&mut self, syndrome: Syndrome) {
        (self.due, self.complained) = (Some((self.expected, syndrome)), true);
    }

    /// Takes a request packet. Call `answer` afterwards.
    pub fn receive(
        &mut self,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
        output: &mut impl Output,
    ) {
        let Kind::Request(opcode) = header.kind else { return };
        let admitted = target.admit(header);
        if admitted == Err(Nak::Silent) {
            return output.count(Counter::Misaddressed);
        }
        let (reliable, ahead) =
            (self.connection.transport.is_reliable(), header.psn.since(self.expected));
        if ahead != 0 {
            output.count(if ahead < 0 && reliable {
                Counter::Duplicates
            } else {
                Counter::OutOfSequence
            });
        }
        if !reliable {
            // UC takes any message from its start, and drops the rest of one that has a gap.
            if ahead != 0 || header.first {
                self.incoming = None;
            }
            self.expected = header.psn;
        } else if ahead < 0 {
            return admitted.map_or((), |()| self.repeat(opcode, header, target, output));
        } else if ahead > 0 || self.outgoing.is_some() {
            // We have nowhere to keep a request while a READ is being answered.
            if !self.complained {
                self.complain(Syndrome::Sequence);
            }
            return;
        }
        match admitted.and_then(|()| self.execute(opcode, header, payload, target, output)) {
            Ok(()) => self.complained = false,
            Err(nak) => self.refuse(nak, header.psn, target, output),
        }
    }

    fn refuse(&mut self, nak: Nak, psn: Psn, target: &mut impl Target, output: &mut impl Output) {
        let timer = target.refuse(nak);
        if nak == Nak::InvalidRequest {
            output.count(Counter::Malformed);
        }
        if !self.connection.transport.is_reliable() {
            (self.incoming, self.expected) = (None, psn.plus(1));
            return;
        }
        self.expected = psn;
        self.complain(match nak {
            Nak::Silent | Nak::Busy => Syndrome::Sequence,
            Nak::Rnr => Syndrome::Rnr(timer),
            Nak::InvalidRequest | Nak::ReceiveTooShort | Nak::BadInvalidate => {
                Syndrome::InvalidRequest
            }
            Nak::AccessViolation | Nak::ImmediateDenied => Syndrome::Access,
            Nak::ReceiveFault => Syndrome::Operational,
        });
    }

    /// Carries out the packet that is next in sequence. Nothing here changes if it is refused.
    fn execute(
        &mut self,
        opcode: Opcode,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
        output: &mut impl Output,
    ) -> Result<(), Nak> {
        use Opcode::*;
        let (has_begun, len) = (self.incoming.is_some(), payload.len());
        let misplaced = if has_begun { "began before the last had ended" } else { "has no start" };
        demand!(header.first != has_begun, Nak::InvalidRequest, "a message {misplaced}")?;
        demand!(
            header.len <= MAX_MESSAGE,
            Nak::InvalidRequest,
            "a message of {} bytes",
            header.len
        )?;
        if opcode.is_answered() {
            let wanted = if opcode == AtomicWrite { 8 } else { 0 };
            demand!(
                len == wanted,
                Nak::InvalidRequest,
                "a packet has {len} bytes, and not {wanted}"
            )?;
        }
        let mut span = 1;
        match opcode {
            Read => {
                read(target, header, 0, &mut [])?;
                span = self.connection.packets(header.len.into());
                (self.outgoing, self.due) =
                    (Some((Message { request: *header, offset: 0 }, false)), None);
            }
            _ if opcode.is_answered() => {
                let (wqe, mut old) = (header.wqe().ok_or(Nak::InvalidRequest)?, [0; 8]);
                let payload = if opcode.is_rd_atomic() {
                    Payload::Out(&mut old)
                } else {
                    Payload::In(payload)
                };
                target.execute(&wqe, Part::whole(wqe.len), payload)?;
                let old = u64::from_ne_bytes(old);
                self.results.truncate(MAX_RD_ATOMIC as usize - 1);
                self.results.push_front((header.psn, old));
                self.due = None;
            }
            _ => self.place(header, payload, target)?,
        }
        self.expected = self.expected.plus(span);
        self.msn = self.msn.wrapping_add(header.last.into());
        match opcode {
            Read => self.send_response(target, output),
            _ if opcode.is_answered() => self.send_result(opcode, header.psn, output),
            // A NAK that has not gone out yet is out of date.
            _ if header.wants_ack && self.connection.transport.is_reliable()
                || self.due.is_some() =>
            {
                self.due = Some((header.psn, Syndrome::Ack))
            }
            _ => {}
        }
        Ok(())
    }

    fn place(
        &mut self,
        header: &Header,
        payload: &[u8],
        target: &mut impl Target,
    ) -> Result<(), Nak> {
        let Message { request, offset } =
            self.incoming.unwrap_or(Message { request: *header, offset: 0 });
        let (len, mtu) = (payload.len() as u64, self.connection.mtu);
        let sized = if header.last { len <= mtu && (len > 0 || header.first) } else { len == mtu };
        let fits = match (is_send(header), header.last) {
            (true, _) => offset + len <= MAX_MESSAGE.into(),
            (false, true) => offset + len == request.len.into(),
            (false, false) => offset + len < request.len.into(),
        };
        let notifies = |header: &Header| {
            (header.kind == Kind::Request(Opcode::WriteNotify)).then_some(header.imm)
        };
        let continues = is_send(header) == is_send(&request)
            && header.other == request.other
            && (!header.last || notifies(header) == notifies(&request));
        demand!(
            sized,
            Nak::InvalidRequest,
            "a packet has {len} bytes, and the path MTU here is {mtu}"
        )?;
        demand!(continues, Nak::InvalidRequest, "a packet is of another kind than its message")?;
        let most = if is_send(header) { MAX_MESSAGE } else { request.len };
        demand!(
            fits,
            Nak::InvalidRequest,
            "packets bring {} bytes of a message of {most}",
            offset + len
        )?;
        // The last packet shows the message's variety.
        let Header { kind, imm, solicited, .. } = if header.last { *header } else { request };
        let wqe = Header { kind, imm, solicited, ..request }.wqe().ok_or(Nak::InvalidRequest)?;
        let wqe = Wqe { len: if is_send(header) { offset + len } else { wqe.len }, ..wqe };
        target.execute(&wqe, Part { offset, len, is_last: header.last }, Payload::In(payload))?;
        self.incoming = (!header.last).then_some(Message { request, offset: offset + len });
        Ok(())
    }

    /// Answers a request that has been carried out before, without carrying it out again.
    fn repeat(
        &mut self,
        opcode: Opcode,
        header: &Header,
        target: &mut impl Target,
        output: &mut impl Output,
    ) {
        use Opcode::*;
        let is_later_than = |other: &Header| {
            i64::from(header.psn.since(other.psn))
                >= self.connection.packets(other.len.into()) as i64
        };
        match opcode {
            _ if opcode.is_answered()
                && self.outgoing.is_some_and(|(message, _)| is_later_than(&message.request)) =>
            {
                let is_new = self.repeats.back().is_none_or(|last| header.psn.since(last.psn) > 0);
                if is_new && self.repeats.len() < MAX_RD_ATOMIC as usize {
                    self.repeats.push_back(*header);
                }
            }
            Read if self.connection.packets(header.len.into())
                <= self.expected.since(header.psn) as u64 =>
            {
                self.outgoing = Some((Message { request: *header, offset: 0 }, true));
                self.send_response(target, output);
            }
            Read => {}
            _ if opcode.is_answered() => self.send_result(opcode, header.psn, output),
            _ => _ = self.due.get_or_insert((self.expected.previous(), Syndrome::Ack)),
        }
    }

    fn answer_repeats(&mut self, target: &mut impl Target, output: &mut impl Output) {
        while self.outgoing.is_none()
            && let Some(header @ Header { kind: Kind::Request(opcode), .. }) =
                self.repeats.pop_front()
        {
            self.repeat(opcode, &header, target, output);
        }
    }

    fn response(&self, kind: Kind, psn: Psn) -> Header {
        Header { msn: self.msn, ..self.connection.header(kind, psn) }
    }

    fn send_result(&mut self, opcode: Opcode, psn: Psn, output: &mut impl Output) {
        let kind = if opcode.is_rd_atomic() { Kind::AtomicAck } else { Kind::ReadResponse };
        if let Some(&(_, old)) = self.results.iter().find(|result| result.0 == psn) {
            output.send_bare(&Header { operands: [old, 0], ..self.response(kind, psn) });
        }
    }

    fn send_response(&mut self, target: &mut impl Target, output: &mut impl Output) {
        for _ in 0..SHARE {
            let Some((Message { request, offset }, is_repeat)) =
                self.outgoing.filter(|_| output.has_room(true))
            else {
                return;
            };
            let (mtu, total) = (self.connection.mtu, u64::from(request.len));
            let (psn, len) = (request.psn.plus(offset / mtu), mtu.min(total - offset));
            let header = Header {
                first: offset == 0,
                last: offset + len == total,
                ..self.response(Kind::ReadResponse, psn)
            };
            let sent = target.admit(&request).and_then(|()| {
                output.send(&header, len as usize, |data| read(target, &request, offset, data))
            });
            if sent == Err(Nak::Busy) {
                return;
            }
            self.outgoing = (sent.is_ok() && !header.last)
                .then_some((Message { request, offset: offset + len }, is_repeat));
            // A repeat may be a stray, for memory that has rightly been deregistered since.
            if let (Err(nak), false) = (sent, is_repeat) {
                self.refuse(nak, psn, target, output);
            }
        }
    }

    /// Sends what is due. An acknowledgement must not pass the response to an earlier READ.
    pub fn answer(&mut self, target: &mut impl Target, output: &mut impl Output) {
        self.send_response(target, output);
        self.answer_repeats(target, output);
        if let Some((psn, syndrome)) = self.due.take_if(|_| self.outgoing.is_none()) {
            output.send_bare(&Header { syndrome, ..self.response(Kind::Ack, psn) });
        }
    }
}
