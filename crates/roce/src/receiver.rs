//! The responder of a connected QP, as a state machine with no socket and no clock.
//!
//! It keeps packets in sequence and answers them. Whether a request is allowed is for `Target` to
//! say.

use crate::packet::{Header, Kind, Syndrome};
use crate::{Connection, Output, Payload};
use softhca_types::limits::{MAX_MESSAGE, MAX_RD_ATOMIC};
use softhca_types::{Counter, Nak, Opcode, Part, Psn, Result, Wqe, demand};
use std::collections::VecDeque;

/// How many packets of responses one call sends.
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

/// What is owed to a READ, or to an atomic or the like that came behind one.
#[derive(Clone, Copy)]
struct Response {
    message: Message,
    /// Whether it was asked for before.
    is_repeat: bool,
    /// No later message has completed, as far as this response may tell.
    msn: u32,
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
    /// In the order of their sequence numbers.
    responses: VecDeque<Response>,
    /// A refusal that will fail the QP, and so waits for the responses before it.
    refusal: Option<(Nak, Header)>,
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
        let (msn, incoming, responses, refusal, due, complained, results) = Default::default();
        Receiver {
            connection,
            expected,
            msn,
            incoming,
            responses,
            refusal,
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
        !self.responses.is_empty()
    }

    /// Whether a plain acknowledgement is all that is due.
    pub fn owes_only_an_ack(&self) -> bool {
        !self.is_answering() && matches!(self.due, Some((_, Syndrome::Ack)))
    }

    fn complain(&mut self, psn: Psn, syndrome: Syndrome) {
        (self.due, self.complained) = (Some((psn, syndrome)), true);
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
        } else if self.refusal.is_some() {
            return;
        } else if ahead > 0 || opcode.is_answered() && self.is_full() {
            if !self.complained {
                self.complain(self.expected, Syndrome::Sequence);
            }
            return;
        }
        match admitted.and_then(|()| self.execute(opcode, header, payload, target, output)) {
            Ok(()) => {}
            Err(nak) if self.is_answering() && !matches!(nak, Nak::Rnr | Nak::Busy) => {
                self.refusal = Some((nak, *header))
            }
            Err(nak) => self.refuse(nak, header.psn, target, output),
        }
    }

    fn is_full(&self) -> bool {
        self.responses.len() >= MAX_RD_ATOMIC as usize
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
        let syndrome = match nak {
            Nak::Silent | Nak::Busy => Syndrome::Sequence,
            Nak::Rnr => Syndrome::Rnr(timer),
            Nak::InvalidRequest | Nak::ReceiveTooShort | Nak::BadInvalidate => {
                Syndrome::InvalidRequest
            }
            Nak::AccessViolation | Nak::ImmediateDenied | Nak::UnknownPeer => Syndrome::Access,
            Nak::ReceiveFault => Syndrome::Operational,
        };
        self.complain(psn, syndrome);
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
            }
            _ => self.place(header, payload, target)?,
        }
        (self.expected, self.complained) = (self.expected.plus(span), false);
        self.msn = self.msn.wrapping_add(header.last.into());
        if opcode.is_answered() {
            self.due = None;
            self.respond(header, false, target, output);
        } else if header.wants_ack && self.connection.transport.is_reliable() || self.due.is_some()
        {
            // A NAK that has not gone out yet is out of date.
            self.due = Some((header.psn, Syndrome::Ack));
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
        if !opcode.is_answered() {
            self.due.get_or_insert((self.expected.previous(), Syndrome::Ack));
            return;
        }
        let connection = self.connection;
        let ends_by = |request: &Header, psn: Psn| {
            let is_read = request.kind == Kind::Request(Opcode::Read);
            let span = if is_read { connection.packets(request.len.into()) } else { 1 };
            i64::from(psn.since(request.psn)) >= span as i64
        };
        if ends_by(header, self.expected) {
            // The requester has gone back, and will ask for the later ones again too.
            self.responses.retain(|earlier| ends_by(&earlier.message.request, header.psn));
            if !self.is_full() {
                self.respond(header, true, target, output);
            }
        }
    }

    fn respond(
        &mut self,
        request: &Header,
        is_repeat: bool,
        target: &mut impl Target,
        output: &mut impl Output,
    ) {
        let message = Message { request: *request, offset: 0 };
        self.responses.push_back(Response { message, is_repeat, msn: self.msn });
        if self.responses.len() == 1 {
            self.send_responses(target, output);
        }
    }

    fn response(&self, kind: Kind, psn: Psn, msn: u32) -> Header {
        Header { msn, ..self.connection.header(kind, psn) }
    }

    fn send_result(&self, opcode: Opcode, psn: Psn, msn: u32, output: &mut impl Output) {
        let kind = if opcode.is_rd_atomic() { Kind::AtomicAck } else { Kind::ReadResponse };
        if let Some(&(_, old)) = self.results.iter().find(|result| result.0 == psn) {
            output.send_bare(&Header { operands: [old, 0], ..self.response(kind, psn, msn) });
        }
    }

    fn send_responses(&mut self, target: &mut impl Target, output: &mut impl Output) {
        for _ in 0..SHARE {
            let Some(&Response { message: Message { request, offset }, is_repeat, msn }) =
                self.responses.front()
            else {
                return;
            };
            if let Kind::Request(opcode) = request.kind
                && opcode != Opcode::Read
            {
                self.responses.pop_front();
                self.send_result(opcode, request.psn, msn, output);
                continue;
            }
            if !output.has_room(true) {
                return;
            }
            let (mtu, total) = (self.connection.mtu, u64::from(request.len));
            let (psn, len) = (request.psn.plus(offset / mtu), mtu.min(total - offset));
            let header = Header {
                first: offset == 0,
                last: offset + len == total,
                ..self.response(Kind::ReadResponse, psn, msn)
            };
            let sent = target.admit(&request).and_then(|()| {
                output.send(&header, len as usize, |data| read(target, &request, offset, data))
            });
            match sent {
                Err(Nak::Busy) => return,
                Ok(()) if !header.last => self.responses[0].message.offset += len,
                Err(nak) if !is_repeat => {
                    (self.responses, self.refusal) = Default::default();
                    self.refuse(nak, psn, target, output);
                }
                // A repeat may be a stray, for memory that has rightly been deregistered since.
                _ => _ = self.responses.pop_front(),
            }
        }
    }

    /// Sends what is due. An acknowledgement must not pass the response to an earlier READ.
    pub fn answer(&mut self, target: &mut impl Target, output: &mut impl Output) {
        self.send_responses(target, output);
        if self.is_answering() {
            return;
        }
        if let Some((nak, request)) = self.refusal.take() {
            let nak = target.admit(&request).err().unwrap_or(nak);
            self.refuse(nak, request.psn, target, output);
        }
        if let Some((psn, syndrome)) = self.due.take() {
            output.send_bare(&Header { syndrome, ..self.response(Kind::Ack, psn, self.msn) });
        }
    }
}
