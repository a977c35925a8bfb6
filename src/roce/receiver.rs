//! The responder of a connected QP, as a state machine with no socket and no clock.
//!
//! It keeps packets in sequence and answers them. Whether a request is allowed is for `Memory` to say.

use super::packet::{Header, Kind, Psn, Syndrome};
use super::{Connection, Output};
use crate::debug::reason::demand;
use crate::queue::wqe::Opcode;
use crate::responder::Refusal::{self, InvalidRequest};
use crate::responder::Result;
use softhca_control::limits::{MAX_MESSAGE, MAX_RD_ATOMIC};
use softhca_control::segment::Counter;
use std::collections::VecDeque;

/// How many packets of a READ's response one call sends.
const SHARE: usize = 256;

/// The QP's memory and receives. `request` is the header of a message's first packet.
pub trait Memory {
    /// Checks that the QP takes this packet. The other calls come after it.
    fn admit(&mut self, header: &Header) -> Result<()>;
    /// Places part of a SEND or WRITE. After its `last` packet, completes it.
    fn place(
        &mut self,
        request: &Header,
        offset: u64,
        data: &[u8],
        last: Option<&Header>,
    ) -> Result<()>;
    /// Reads part of a READ, and checks the whole of it.
    fn read(&mut self, request: &Header, offset: u64, data: &mut [u8]) -> Result<()>;
    /// Carries out an atomic operation or a flush, and returns the old value.
    fn operate(&mut self, opcode: Opcode, request: &Header) -> Result<u64>;
    /// Fails the QP if the refusal calls for that. Returns the QP's `min_rnr_timer`.
    fn refuse(&mut self, refusal: Refusal) -> u8;
}

/// A message that is under way, in either direction.
#[derive(Clone, Copy)]
struct Message {
    request: Header,
    offset: u64,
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
    matches!(header.kind, Kind::Request(Opcode::Send | Opcode::SendImm | Opcode::SendInv))
}

impl Receiver {
    pub fn new(connection: Connection, psn: u32) -> Receiver {
        let (incoming, outgoing, due, results) = Default::default();
        Receiver {
            connection,
            expected: Psn::new(psn.into()),
            msn: 0,
            incoming,
            outgoing,
            repeats: VecDeque::new(),
            due,
            complained: false,
            results,
        }
    }

    pub fn psn(&self) -> u32 {
        self.expected.since(Psn::new(0)) as u32 & 0xff_ffff
    }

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
        memory: &mut impl Memory,
        output: &mut impl Output,
    ) {
        let Kind::Request(opcode) = header.kind else { return };
        let admitted = memory.admit(header);
        if admitted == Err(Refusal::Silent) {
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
            return admitted.map_or((), |()| self.repeat(opcode, header, memory, output));
        } else if ahead > 0 || self.outgoing.is_some() {
            // We have nowhere to keep a request while a READ is being answered.
            if !self.complained {
                self.complain(Syndrome::Sequence);
            }
            return;
        }
        match admitted.and_then(|()| self.execute(opcode, header, payload, memory, output)) {
            Ok(()) => self.complained = false,
            Err(refusal) => self.refuse(refusal, header.psn, memory, output),
        }
    }

    fn refuse(
        &mut self,
        refusal: Refusal,
        psn: Psn,
        memory: &mut impl Memory,
        output: &mut impl Output,
    ) {
        let timer = memory.refuse(refusal);
        if refusal == InvalidRequest {
            output.count(Counter::Malformed);
        }
        if !self.connection.transport.is_reliable() {
            (self.incoming, self.expected) = (None, psn.add(1));
            return;
        }
        self.expected = psn;
        self.complain(match refusal {
            Refusal::Silent | Refusal::Busy => Syndrome::Sequence,
            Refusal::NotReady => Syndrome::NotReady(timer),
            InvalidRequest | Refusal::ReceiveTooShort | Refusal::BadInvalidate => {
                Syndrome::InvalidRequest
            }
            Refusal::AccessViolation | Refusal::ImmediateDenied => Syndrome::Access,
            Refusal::ReceiveFault => Syndrome::Operational,
        });
    }

    /// Carries out the packet that is next in sequence. Nothing here changes if it is refused.
    fn execute(
        &mut self,
        opcode: Opcode,
        header: &Header,
        payload: &[u8],
        memory: &mut impl Memory,
        output: &mut impl Output,
    ) -> Result<()> {
        use Opcode::*;
        let (has_begun, len) = (self.incoming.is_some(), payload.len());
        let misplaced = if has_begun { "began before the last had ended" } else { "has no start" };
        demand!(header.first != has_begun, InvalidRequest, "a message {misplaced}")?;
        demand!(header.len <= MAX_MESSAGE, InvalidRequest, "a message of {} bytes", header.len)?;
        if matches!(opcode, Read | CompareSwap | FetchAdd | AtomicWrite | Flush) {
            let wanted = if opcode == AtomicWrite { 8 } else { 0 };
            demand!(len == wanted, InvalidRequest, "a packet has {len} bytes, and not {wanted}")?;
        }
        let mut span = 1;
        match opcode {
            Read => {
                memory.read(header, 0, &mut [])?;
                span = self.connection.packets(header.len.into());
                (self.outgoing, self.due) =
                    (Some((Message { request: *header, offset: 0 }, false)), None);
            }
            CompareSwap | FetchAdd | AtomicWrite | Flush => {
                let mut request = *header;
                if let Ok(value) = payload.try_into() {
                    request.operands[0] = u64::from_ne_bytes(value);
                }
                let old = memory.operate(opcode, &request)?;
                self.results.truncate(MAX_RD_ATOMIC as usize - 1);
                self.results.push_front((header.psn, old));
                self.due = None;
            }
            _ => self.place(header, payload, memory)?,
        }
        self.expected = self.expected.add(span);
        self.msn = self.msn.wrapping_add(header.last.into());
        match opcode {
            Read => self.send_response(memory, output),
            CompareSwap | FetchAdd | AtomicWrite | Flush => {
                self.send_result(opcode, header.psn, output)
            }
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

    fn place(&mut self, header: &Header, payload: &[u8], memory: &mut impl Memory) -> Result<()> {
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
        demand!(sized, InvalidRequest, "a packet has {len} bytes, and the path MTU here is {mtu}")?;
        demand!(continues, InvalidRequest, "a packet is of another kind than its message")?;
        let most = if is_send(header) { MAX_MESSAGE } else { request.len };
        demand!(
            fits,
            InvalidRequest,
            "packets bring {} bytes of a message of {most}",
            offset + len
        )?;
        memory.place(&request, offset, payload, header.last.then_some(header))?;
        self.incoming = (!header.last).then_some(Message { request, offset: offset + len });
        Ok(())
    }

    /// Answers a request that has been carried out before, without carrying it out again.
    fn repeat(
        &mut self,
        opcode: Opcode,
        header: &Header,
        memory: &mut impl Memory,
        output: &mut impl Output,
    ) {
        use Opcode::*;
        let is_later_than = |other: &Header| {
            i64::from(header.psn.since(other.psn))
                >= self.connection.packets(other.len.into()) as i64
        };
        match opcode {
            Read | CompareSwap | FetchAdd | AtomicWrite | Flush
                if self.outgoing.is_some_and(|(message, _)| is_later_than(&message.request)) =>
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
                self.send_response(memory, output);
            }
            Read => {}
            CompareSwap | FetchAdd | AtomicWrite | Flush => {
                self.send_result(opcode, header.psn, output)
            }
            _ => _ = self.due.get_or_insert((self.expected.previous(), Syndrome::Ack)),
        }
    }

    fn answer_repeats(&mut self, memory: &mut impl Memory, output: &mut impl Output) {
        while self.outgoing.is_none()
            && let Some(header @ Header { kind: Kind::Request(opcode), .. }) =
                self.repeats.pop_front()
        {
            self.repeat(opcode, &header, memory, output);
        }
    }

    fn response(&self, kind: Kind, psn: Psn) -> Header {
        Header { msn: self.msn, ..self.connection.header(kind, psn) }
    }

    fn send_result(&mut self, opcode: Opcode, psn: Psn, output: &mut impl Output) {
        let kind = if opcode.fetches() { Kind::AtomicAck } else { Kind::ReadResponse };
        if let Some(&(_, old)) = self.results.iter().find(|result| result.0 == psn) {
            output.send_bare(&Header { operands: [old, 0], ..self.response(kind, psn) });
        }
    }

    fn send_response(&mut self, memory: &mut impl Memory, output: &mut impl Output) {
        for _ in 0..SHARE {
            let Some((Message { request, offset }, is_repeat)) =
                self.outgoing.filter(|_| output.has_room(true))
            else {
                return;
            };
            let (mtu, total) = (self.connection.mtu, u64::from(request.len));
            let (psn, len) = (request.psn.add(offset / mtu), mtu.min(total - offset));
            let header = Header {
                first: offset == 0,
                last: offset + len == total,
                ..self.response(Kind::ReadResponse, psn)
            };
            let sent = memory.admit(&request).and_then(|()| {
                output.send(&header, len as usize, |data| memory.read(&request, offset, data))
            });
            if sent == Err(Refusal::Busy) {
                return;
            }
            self.outgoing = (sent.is_ok() && !header.last)
                .then_some((Message { request, offset: offset + len }, is_repeat));
            // A repeat may be a stray, for memory that has rightly been deregistered since.
            if let (Err(refusal), false) = (sent, is_repeat) {
                self.refuse(refusal, psn, memory, output);
            }
        }
    }

    /// Sends what is due. An acknowledgement must not pass the response to an earlier READ.
    pub fn answer(&mut self, memory: &mut impl Memory, output: &mut impl Output) {
        self.send_response(memory, output);
        self.answer_repeats(memory, output);
        if let Some((psn, syndrome)) = self.due.take_if(|_| self.outgoing.is_none()) {
            output.send_bare(&Header { syndrome, ..self.response(Kind::Ack, psn) });
        }
    }
}
