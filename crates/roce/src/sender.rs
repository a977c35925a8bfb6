//! The requester of a connected QP, as a state machine with no socket and no clock.
//!
//! It sends a window of packets, and on a loss goes back to the oldest that is not acknowledged.
//! Sequence numbers are counted here without wrapping.

use crate::packet::{Header, Kind, Syndrome};
use crate::{Connection, Output, Payload};
use arrayvec::ArrayVec;
use softhca_abi::*;
use softhca_types::limits::MAX_RD_ATOMIC;
use softhca_types::{Counter, Opcode, Psn, QpPath, Result, Retries, RetryPolicy, Stop, Wqe};
use std::time::Duration;

/// No attempt waits less, whatever `timeout` says: the other side may simply not have had the CPU.
pub const MIN_ACK_TIMEOUT: Duration = Duration::from_millis(16);
/// Windows, in packets.
const FIRST_WINDOW: u64 = 32;
const MIN_WINDOW: u64 = 4;
/// A READ is asked for in parts of this many packets, as nothing else would pace its responses.
const READ_PART: u64 = 30;
/// The last packet of each burst asks for an acknowledgement.
const BURST: u64 = 16;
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
    window: u64,
    /// After an RNR NAK, the refused packet goes alone.
    retries: Retries,
    /// Where we last went back to. One loss causes many reports.
    rewound_to: Option<u64>,
    failure: Option<ibv_wc_status>,
}

impl Sender {
    pub fn new(connection: Connection, psn: Psn, oldest: u32) -> Sender {
        let start = Cursor { number: oldest, first: psn.get().into(), psn: psn.get().into() };
        Sender {
            connection,
            acked: start,
            next: start,
            sent: start.psn,
            started: oldest,
            rd_atomics: ArrayVec::new(),
            window: FIRST_WINDOW,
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

    fn go_back(&mut self) {
        (self.next, self.rewound_to, self.retries.waiting_since) =
            (self.acked, Some(self.acked.psn), None);
        self.rd_atomics.clear();
    }

    fn report_loss(&mut self) {
        if self.rewound_to != Some(self.acked.psn) {
            self.window = MIN_WINDOW.max(self.window.min(self.sent - self.acked.psn) / 2);
            self.go_back();
        }
    }

    /// Takes the oldest WQE's packets before `psn` as acknowledged.
    fn move_on(&mut self, psn: u64, wqe: &Wqe, work: &mut impl Work, now: Duration) {
        self.acked.psn = psn;
        if psn == self.acked.first + self.packets(wqe) {
            work.retire();
            self.acked = Cursor { number: work.oldest(), first: psn, psn };
        }
        if self.next.psn < psn {
            self.next = self.acked;
        }
        self.rd_atomics.retain(|end| *end > psn);
        self.retries = Retries::default();
        self.retries.waiting_since = self.has_unacknowledged().then_some(now);
    }

    /// Acknowledges the packets before `psn`. Fails at a request whose response must have been
    /// lost.
    fn acknowledge(&mut self, psn: u64, work: &mut impl Work, now: Duration) -> Option<()> {
        while self.acked.psn < psn {
            let Some(wqe) = work.wqe(self.acked.number).filter(|wqe| !wqe.opcode.is_answered())
            else {
                self.report_loss();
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
        // Only what is outstanding can be answered, and that is far less than half of all numbers.
        let ahead = u64::try_from(header.psn.since(Psn::new(self.acked.psn)));
        let Some(psn) =
            ahead.ok().map(|ahead| self.acked.psn + ahead).filter(|&psn| psn < self.sent)
        else {
            return output.count(Counter::Duplicates);
        };
        let is_plain_ack = header.kind == Kind::Ack && header.syndrome == Syndrome::Ack;
        let before = self.acked.psn;
        if self.failure.is_some()
            || self.acknowledge(psn + u64::from(is_plain_ack), work, now).is_none()
        {
            return;
        }
        match header.syndrome {
            Syndrome::Ack if is_plain_ack => {}
            Syndrome::Ack => match self.take_answer(header, payload, work, now) {
                Err(Stop::Failed(status)) => self.failure = Some(status),
                Err(_) => self.report_loss(),
                Ok(()) => {}
            },
            Syndrome::Rnr(_) if self.retries.not_before > Some(now) => {}
            Syndrome::Rnr(timer) => {
                output.count(Counter::RnrNaks);
                self.failure = self.retries.count_rnr(&work.path().retry, timer, now).err();
                self.go_back();
            }
            Syndrome::Sequence => self.report_loss(),
            Syndrome::InvalidRequest => self.failure = Some(IBV_WC_REM_INV_REQ_ERR),
            Syndrome::Access => self.failure = Some(IBV_WC_REM_ACCESS_ERR),
            Syndrome::Operational => self.failure = Some(IBV_WC_REM_OP_ERR),
        }
        self.window += self.acked.psn / 8 - before / 8;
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

    fn check_timer(&mut self, policy: &RetryPolicy, now: Duration) {
        let timeout = policy.ack_timeout().map(|timeout| timeout.max(MIN_ACK_TIMEOUT));
        if self.retries.expired(timeout, now).is_some() {
            (self.failure, self.rewound_to) =
                (self.failure.or(self.retries.count_timeout(policy).err()), None);
            self.report_loss();
        }
    }

    /// The packet at the cursor, the length of its payload, and how many sequence numbers it takes.
    fn packet(&self, wqe: &Wqe) -> (Header, u64, u64) {
        let (index, mtu) = (self.next.psn - self.next.first, self.connection.mtu);
        let (offset, last) = (index * mtu, index + 1 == self.packets(wqe));
        let whole = self.connection.request(wqe, Psn::new(self.next.psn));
        let header =
            Header { first: index == 0, last, solicited: last && whole.solicited, ..whole };
        match wqe.opcode {
            Opcode::Read => {
                // Parts keep their ends when asked for again, as the responder has counted them.
                let len = (wqe.len - offset).min((READ_PART - index % READ_PART) * mtu);
                let addr = wqe.remote_addr.wrapping_add(offset);
                (
                    Header { first: true, last: true, addr, len: len as u32, ..header },
                    0,
                    self.connection.packets(len),
                )
            }
            Opcode::CompareSwap | Opcode::FetchAdd | Opcode::Flush => (header, 0, 1),
            _ => (header, mtu.min(wqe.len - offset), 1),
        }
    }

    /// Sends the packet at the cursor, if it may go now.
    fn send_next(
        &mut self,
        wqe: &Wqe,
        work: &mut impl Work,
        output: &mut impl Output,
    ) -> Result<(), Stop> {
        let (reliable, in_flight) =
            (self.connection.transport.is_reliable(), self.next.psn - self.acked.psn);
        if wqe.opcode.is_local() {
            return Err(Stop::LocalOperation);
        }
        wqe.check().map_err(Stop::Failed)?;
        let (header, payload, span) = self.packet(wqe);
        let window = if self.retries.not_before.is_some() { 1 } else { self.window };
        let fenced = wqe.has(IBV_SEND_FENCE)
            && self.next.psn == self.next.first
            && !self.rd_atomics.is_empty();
        let at_max_rd_atomic = wqe.opcode.is_answered()
            && self.rd_atomics.len() >= work.path().max_rd_atomic.max(1).into();
        // A few packets at a time would each cost a system call, so wait for room for a burst.
        let index = self.next.psn - self.next.first;
        let burst = if index.is_multiple_of(BURST) {
            (self.packets(wqe) - index).min(BURST).min(window / 2)
        } else {
            1
        };
        if fenced || at_max_rd_atomic || in_flight > 0 && in_flight + span.max(burst) > window {
            return Err(Stop::AwaitAck);
        }
        if !output.has_room(reliable) {
            return Err(Stop::Wait);
        }
        let pauses = header.last || in_flight + 1 >= window || (index + 1).is_multiple_of(BURST);
        let (number, offset) = (self.next.number, index * self.connection.mtu);
        let header = Header { wants_ack: reliable && pauses, ..header };
        output.send(&header, payload as usize, |data| {
            work.transfer(number, offset, Payload::Out(data))
        })?;

        if self.next.psn < self.sent {
            output.count(Counter::Retransmits);
        }
        self.next.psn += span;
        if self.next.psn > self.sent {
            (self.sent, self.started) = (self.next.psn, number.wrapping_add(1));
        }
        if wqe.opcode.is_answered() {
            self.rd_atomics.push(self.next.psn);
        }
        if self.next.psn == self.next.first + self.packets(wqe) {
            self.next =
                Cursor { number: number.wrapping_add(1), first: self.next.psn, psn: self.next.psn };
        }
        Ok(())
    }

    /// Sends what may be sent, with at most `max_window` packets unacknowledged.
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
        self.check_timer(&work.path().retry, now);
        if let Some(status) = self.failure {
            return Stop::Failed(status);
        }
        if self.retries.not_before > Some(now) {
            return Stop::Wait;
        }
        self.window = self.window.min(max_window).max(MIN_WINDOW);
        let mut stop = Stop::Yield;
        for _ in 0..SHARE {
            let sent = work
                .wqe(self.next.number)
                .ok_or(Stop::Idle)
                .and_then(|wqe| self.send_next(&wqe, work, output).map(|()| wqe));
            match sent {
                Ok(wqe) if !self.connection.transport.is_reliable() => {
                    self.move_on(self.next.psn, &wqe, work, now)
                }
                Ok(_) => _ = self.retries.waiting_since.get_or_insert(now),
                Err(reason) => {
                    stop = reason;
                    break;
                }
            }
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
