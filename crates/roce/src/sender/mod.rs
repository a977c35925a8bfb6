//! The requester of a connected QP, as a state machine with no socket and no clock.
//!
//! It sends what its flow's window allows, and on a loss goes back to the oldest packet that is not
//! acknowledged. `timers.rs` finds the losses that nothing reports.
//! Sequence numbers are counted here without wrapping.

mod split;
mod timers;

use crate::flow::{BURST, Demand, FlowShare};
use crate::packet::{Header, Kind, Syndrome};
use crate::{Connection, Output, Payload};
use arrayvec::ArrayVec;
use softhca_abi::*;
use softhca_types::limits::MAX_RD_ATOMIC;
use softhca_types::{Counter, Opcode, Psn, QpPath, Result, Retries, Stop, Wqe};
use std::time::Duration;

/// No attempt waits less, whatever `timeout` says: the other side may simply not have had the CPU.
pub const MIN_ACK_TIMEOUT: Duration = Duration::from_millis(16);
/// The most packets that one QP has in flight, and so the most that one loss can waste.
const MAX_IN_FLIGHT: u64 = 256;
/// A READ is asked for in parts of this many packets, as nothing else would pace its responses.
const READ_PART: u64 = 30;
/// How many packets one call sends.
const SHARE: u64 = 256;

/// The send queue, and the memory that its requests name.
pub trait Work {
    fn path(&self) -> &QpPath;
    fn oldest(&self) -> u32;
    /// `None` if there is no such WQE, or it must not be started.
    fn wqe(&self, number: u32) -> Option<Wqe>;
    /// Copies a packet's payload to or from a WQE's buffers. It fails, or gives `Wait`.
    fn transfer(&mut self, number: u32, offset: u64, payload: Payload) -> Result<(), Stop>;
    /// Ends the oldest WQE successfully.
    fn retire(&mut self);
}

/// A packet of a WQE.
#[derive(Clone, Copy)]
struct Cursor {
    number: u32,
    /// The sequence numbers of the WQE's first packet and of this one.
    first: u64,
    psn: u64,
}

pub struct Sender {
    connection: Connection,
    /// The oldest packet that is not acknowledged.
    acked: Cursor,
    next: Cursor,
    /// No packet from here on has ever been sent, and no WQE from `started` on.
    sent: u64,
    started: u32,
    /// Where each READ or atomic that awaits its response ends.
    rd_atomics: ArrayVec<u64, { MAX_RD_ATOMIC as usize }>,
    share: FlowShare,
    /// During `transmit`: how many more packets the window has granted, or that it has refused.
    allowance: Option<u64>,
    /// Packets before this one no longer count against the window.
    written_off: u64,
    /// The packet whose round trip is being measured, and when it was sent.
    timed: Option<(u64, Duration)>,
    /// After an RNR NAK or a time-out, the oldest packet goes alone.
    goes_alone: bool,
    /// Whether the last packet asked for no acknowledgement, and whether a call has ended on one.
    /// Then the next goes whatever the window says, and asks: nothing else might.
    is_unasked: bool,
    must_ask: bool,
    /// Whether the last `transmit` sent anything.
    has_sent: bool,
    splitter: split::Splitter,
    retries: Retries,
    timers: timers::Timers,
    /// Where we last went back to. One loss causes many reports.
    rewound_to: Option<u64>,
    failure: Option<ibv_wc_status>,
}

impl Sender {
    pub fn new(connection: Connection, psn: Psn, oldest: u32, share: FlowShare) -> Sender {
        let start = Cursor { number: oldest, first: psn.get().into(), psn: psn.get().into() };
        Sender {
            connection,
            acked: start,
            next: start,
            sent: start.psn,
            started: oldest,
            rd_atomics: ArrayVec::new(),
            share,
            allowance: None,
            written_off: start.psn,
            timed: None,
            goes_alone: false,
            is_unasked: false,
            must_ask: false,
            has_sent: false,
            splitter: Default::default(),
            timers: Default::default(),
            retries: Retries::default(),
            rewound_to: None,
            failure: None,
        }
    }

    /// The first WQE of which nothing has been sent.
    pub fn first_unstarted(&self, oldest: u32) -> u32 {
        if self.has_unacknowledged() || self.acked.psn > self.acked.first {
            self.started
        } else {
            oldest
        }
    }

    pub fn has_unacknowledged(&self) -> bool {
        self.sent > self.acked.psn
    }

    /// The sequence number of the next new packet.
    pub fn psn(&self) -> Psn {
        Psn::new(self.sent)
    }

    fn packets(&self, wqe: &Wqe) -> u64 {
        self.connection.packets(wqe.len)
    }

    /// How much of the window the QP's packets take.
    fn charge(&self) -> u64 {
        self.next.psn.saturating_sub(self.acked.psn.max(self.written_off))
    }

    fn go_back(&mut self) {
        (self.next, self.rewound_to) = (self.acked, Some(self.acked.psn));
        (self.written_off, self.timed, self.timers.in_flight) = (self.acked.psn, None, None);
        self.rd_atomics.clear();
        self.is_unasked = false;
    }

    fn report_loss(&mut self, now: Duration) {
        if self.rewound_to != Some(self.acked.psn) {
            self.share.note_congestion(now);
            self.go_back();
            self.retries.waiting_since = None;
        }
    }

    pub fn note_cnp(&mut self, now: Duration) {
        self.share.note_congestion(now);
    }

    /// The interface has refused a packet since `transmit` as too long, and it will never get
    /// through. The packets go again one by one, so that the WQEs before it can complete.
    pub fn note_too_long(&mut self) -> Option<Stop> {
        (self.has_sent && self.has_unacknowledged()).then_some(())?;
        if self.next.psn == self.acked.psn + 1 {
            return Some(Stop::Failed(IBV_WC_LOC_QP_OP_ERR));
        }
        self.go_back();
        self.goes_alone = true;
        Some(Stop::Yield)
    }

    /// Takes the oldest WQE's packets before `psn` as acknowledged.
    fn move_on(&mut self, psn: u64, wqe: &Wqe, work: &mut impl Work, now: Duration) {
        self.acked.psn = psn;
        if psn == self.acked.first + self.packets(wqe) {
            if self.connection.transport.is_reliable() {
                self.splitter.note_success(wqe);
            }
            work.retire();
            self.acked = Cursor { number: work.oldest(), first: psn, psn };
        }
        if self.next.psn < psn {
            self.next = self.acked;
        }
        self.rd_atomics.retain(|end| *end > psn);
        (self.retries, self.timers, self.goes_alone) = Default::default();
        if self.next.psn > psn {
            self.start_timers(now);
        }
    }

    /// Acknowledges the packets before `psn`. Fails at a request whose response must have been
    /// lost.
    fn acknowledge(&mut self, psn: u64, work: &mut impl Work, now: Duration) -> Option<()> {
        while self.acked.psn < psn {
            let Some(wqe) = work.wqe(self.acked.number).filter(|wqe| !wqe.opcode.is_answered())
            else {
                self.report_loss(now);
                return None;
            };
            self.move_on(psn.min(self.acked.first + self.packets(&wqe)), &wqe, work, now);
        }
        Some(())
    }

    /// Takes a response. Call `transmit` afterwards.
    pub fn receive(
        &mut self,
        header: &Header,
        payload: &[u8],
        work: &mut impl Work,
        output: &mut impl Output,
        now: Duration,
    ) {
        let before = self.acked.psn;
        self.take_response(header, payload, work, output, now);
        let timed = self.timed.take_if(|(psn, _)| *psn < self.acked.psn);
        self.share.note_response(self.acked.psn - before, timed.map(|(_, time)| time), now);
    }

    fn take_response(
        &mut self,
        header: &Header,
        payload: &[u8],
        work: &mut impl Work,
        output: &mut impl Output,
        now: Duration,
    ) {
        // Only what is outstanding can be answered, and that is far less than half of all numbers.
        let ahead = u64::try_from(header.psn.since(Psn::new(self.acked.psn)));
        let Some(psn) =
            ahead.ok().map(|ahead| self.acked.psn + ahead).filter(|&psn| psn < self.sent)
        else {
            return output.count(Counter::Duplicates);
        };
        let is_plain_ack = header.kind == Kind::Ack && header.syndrome == Syndrome::Ack;
        if self.failure.is_some()
            || self.acknowledge(psn + u64::from(is_plain_ack), work, now).is_none()
        {
            return;
        }
        match header.syndrome {
            Syndrome::Ack if is_plain_ack => {}
            Syndrome::Ack => match self.take_answer(header, payload, work, now) {
                Err(Stop::Failed(status)) => self.failure = Some(status),
                Err(_) => self.report_loss(now),
                Ok(()) => {}
            },
            Syndrome::Rnr(_) if self.retries.not_before > Some(now) => {}
            Syndrome::Rnr(timer) => {
                output.count(Counter::RnrNaks);
                self.failure = self.retries.count_rnr(&work.path().retry, timer, now).err();
                (self.timers, self.goes_alone) = (Default::default(), true);
                self.go_back();
            }
            Syndrome::Sequence => self.report_loss(now),
            Syndrome::InvalidRequest => self.failure = Some(IBV_WC_REM_INV_REQ_ERR),
            Syndrome::Access => self.failure = Some(IBV_WC_REM_ACCESS_ERR),
            Syndrome::Operational => self.failure = Some(IBV_WC_REM_OP_ERR),
        }
    }

    fn take_answer(
        &mut self,
        header: &Header,
        payload: &[u8],
        work: &mut impl Work,
        now: Duration,
    ) -> Result<(), Stop> {
        let wqe = work.wqe(self.acked.number).ok_or(IBV_WC_BAD_RESP_ERR)?;
        let offset = (self.acked.psn - self.acked.first) * self.connection.mtu;
        match (header.kind, wqe.opcode) {
            (Kind::ReadResponse, Opcode::Read)
                if payload.len() as u64 == self.connection.mtu.min(wqe.len - offset) =>
            {
                work.transfer(self.acked.number, offset, Payload::In(payload))?
            }
            (Kind::ReadResponse, Opcode::Flush | Opcode::AtomicWrite) if payload.is_empty() => {}
            (Kind::AtomicAck, Opcode::CompareSwap | Opcode::FetchAdd) => {
                work.transfer(self.acked.number, 0, Payload::In(&header.operands[0].to_ne_bytes()))?
            }
            _ => return Err(IBV_WC_BAD_RESP_ERR.into()),
        }
        self.move_on(self.acked.psn + 1, &wqe, work, now);
        Ok(())
    }

    /// How many sequence numbers the packet at the cursor takes, of the `left` that its WQE has.
    fn span(&self, wqe: &Wqe, left: u64) -> u64 {
        // Parts keep their ends when asked for again, as the responder has counted them.
        let rest_of_part = || READ_PART - (self.next.psn - self.next.first) % READ_PART;
        if wqe.opcode == Opcode::Read { left.min(rest_of_part()) } else { 1 }
    }

    /// The packet at the cursor, and the length of its payload.
    fn packet(&self, wqe: &Wqe, span: u64, last: bool) -> (Header, u64) {
        let offset = (self.next.psn - self.next.first) * self.connection.mtu;
        let len = (wqe.len - offset).min(span * self.connection.mtu);
        let mut header = self.connection.request(wqe, Psn::new(self.next.psn));
        header.solicited &= last;
        if wqe.opcode == Opcode::Read || self.splitter.splits(self.next.number) {
            (header.addr, header.len) = (wqe.remote_addr.wrapping_add(offset), len as u32);
        } else {
            (header.first, header.last) = (offset == 0, last);
        }
        (header, if wqe.opcode.is_rd_atomic() || wqe.opcode == Opcode::Flush { 0 } else { len })
    }

    /// Takes room in the window for the packet at the cursor. Says whether that was the last.
    fn take_room(
        &mut self,
        span: u64,
        burst: u64,
        max_window: u64,
        now: Duration,
    ) -> Result<bool, Stop> {
        if self.timers.is_overdue || self.must_ask {
            return Ok(true);
        }
        if self.allowance < Some(span) {
            let demand = Demand { least: span, wanted: burst };
            self.allowance = self.share.ask(self.charge(), demand, max_window, now);
        }
        self.allowance = Some(self.allowance.ok_or(Stop::AwaitAck)? - span);
        Ok(self.allowance == Some(0))
    }

    /// Sends the packet at the cursor, if it may go now.
    fn send_next(
        &mut self,
        wqe: &Wqe,
        max_window: u64,
        work: &mut impl Work,
        output: &mut impl Output,
        now: Duration,
    ) -> Result<(), Stop> {
        let (reliable, in_flight) =
            (self.connection.transport.is_reliable(), self.next.psn - self.acked.psn);
        if wqe.opcode.is_local() {
            return Err(Stop::LocalOperation);
        }
        wqe.check().map_err(Stop::Failed)?;
        let (number, index) = (self.next.number, self.next.psn - self.next.first);
        let left = self.packets(wqe) - index;
        let span = self.span(wqe, left);
        let window = if self.goes_alone { 1 } else { MAX_IN_FLIGHT };
        let fenced = wqe.has(IBV_SEND_FENCE) && index == 0 && !self.rd_atomics.is_empty();
        let at_max_rd_atomic = wqe.opcode.is_answered()
            && self.rd_atomics.len() >= work.path().max_rd_atomic.max(1).into();
        let burst = left.min(BURST - index % BURST).min(window);
        let is_full = !self.must_ask && in_flight > 0 && in_flight + span.max(burst) > window;
        if fenced || at_max_rd_atomic || is_full {
            return Err(Stop::AwaitAck);
        }
        if !output.has_room(reliable) {
            return Err(Stop::Wait);
        }
        // Whatever may be the last packet for a while asks for an acknowledgement.
        let is_followed = || {
            let is_plain = |next: Wqe| next.opcode.is_send() || next.opcode.is_write();
            let is_ready = |next: Wqe| is_plain(next) && !next.has(IBV_SEND_FENCE);
            in_flight + 1 + BURST <= window
                && (left > 1 || work.wqe(number.wrapping_add(1)).is_some_and(is_ready))
        };
        let wants_ack = reliable
            && (self.take_room(span, burst, max_window, now)?
                || wqe.opcode.is_answered()
                || burst == 1 && !is_followed());
        if index == 0 && self.next.psn == self.sent {
            self.splitter.choose(number, wqe);
        }
        let (mut header, payload) = self.packet(wqe, span, left == 1);
        header.wants_ack = wants_ack;
        let offset = index * self.connection.mtu;
        output.send(&header, payload as usize, |data| {
            work.transfer(number, offset, Payload::Out(data))
        })?;

        self.is_unasked = reliable && !wants_ack;
        (self.must_ask, self.has_sent) = (false, true);
        if self.next.psn < self.sent {
            output.count(Counter::Retransmits);
        } else if wants_ack {
            self.timed.get_or_insert((self.next.psn, now));
        }
        self.next.psn += span;
        if self.next.psn > self.sent {
            (self.sent, self.started) = (self.next.psn, number.wrapping_add(1));
        }
        if wqe.opcode.is_answered() {
            self.rd_atomics.push(self.next.psn);
        }
        if span == left {
            self.next =
                Cursor { number: number.wrapping_add(1), first: self.next.psn, psn: self.next.psn };
        }
        Ok(())
    }

    /// Sends what may be sent, with at most `max_window` packets of the whole flow in flight. After
    /// `AwaitAck`, call it again on a response, when the waker says so, and when it is `due`.
    pub fn transmit(
        &mut self,
        max_window: u64,
        work: &mut impl Work,
        output: &mut impl Output,
        now: Duration,
    ) -> Stop {
        if self.acked.number != work.oldest() {
            // The QP has carried out a local WQE itself.
            self.acked.number = work.oldest();
            (self.next, self.started) = (self.acked, work.oldest());
        }
        self.check_timers(&work.path().retry, output, now);
        (self.allowance, self.must_ask, self.has_sent) = (Some(0), self.is_unasked, false);
        let stop = self.send_some(max_window, work, output, now);
        if self.connection.transport.is_reliable() {
            let is_queued = self.allowance.is_none();
            self.share.settle(self.charge(), is_queued);
            let is_blocked =
                is_queued || stop == Stop::Wait && self.retries.not_before <= Some(now);
            self.set_timers(&work.path().retry, is_blocked, output, now);
        }
        stop
    }

    fn send_some(
        &mut self,
        max_window: u64,
        work: &mut impl Work,
        output: &mut impl Output,
        now: Duration,
    ) -> Stop {
        if let Some(status) = self.failure {
            return Stop::Failed(status);
        }
        if self.retries.not_before > Some(now) {
            return Stop::Wait;
        }
        let mut stop = Stop::Yield;
        for _ in 0..SHARE {
            let sent = work
                .wqe(self.next.number)
                .ok_or(Stop::Idle)
                .and_then(|wqe| self.send_next(&wqe, max_window, work, output, now).map(|()| wqe));
            match sent {
                Ok(wqe) if !self.connection.transport.is_reliable() => {
                    self.move_on(self.next.psn, &wqe, work, now)
                }
                Ok(_) => self.start_timers(now),
                Err(reason) => {
                    stop = reason;
                    break;
                }
            }
        }
        let has_ended = matches!(stop, Stop::Idle | Stop::LocalOperation | Stop::Failed(_));
        if has_ended && self.is_unasked && self.next.number != self.acked.number {
            // The packet that was to ask has not followed after all, so a probe must.
            self.go_back();
            self.goes_alone = true;
            return Stop::Yield;
        }
        match stop {
            Stop::Idle if self.has_unacknowledged() => Stop::AwaitAck,
            // These wait until the WQEs before them have completed.
            Stop::LocalOperation | Stop::Failed(_) if self.next.number != self.acked.number => {
                Stop::AwaitAck
            }
            stop => stop,
        }
    }
}
