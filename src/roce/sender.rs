//! The requester of a connected QP, as a state machine with no socket and no clock.
//!
//! It sends a window of packets, and on a loss goes back to the oldest that is not acknowledged.
//! Sequence numbers are counted here without wrapping.

use super::packet::{Header, Kind, Psn, Syndrome};
use super::{Connection, Output};
use crate::queue::wqe::{Opcode, Wqe};
use crate::requester::{Path, Stop, rnr_delay};
use arrayvec::ArrayVec;
use softhca_abi::*;
use softhca_control::limits::MAX_RD_ATOMIC;
use softhca_control::segment::Counter;

/// No attempt waits less, whatever `timeout` says: the other side may simply not have had the CPU.
pub const MIN_ACK_TIMEOUT: u64 = 16_000_000;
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
    fn oldest(&self) -> u32;
    /// `None` if there is no such WQE, or it must not be started.
    fn wqe(&self, number: u32) -> Option<Wqe>;
    fn read(&mut self, number: u32, offset: u64, data: &mut [u8]) -> Result<(), ibv_wc_status>;
    /// Writes to the oldest WQE's buffers.
    fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), ibv_wc_status>;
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
    fetches: ArrayVec<u64, { MAX_RD_ATOMIC as usize }>,
    window: u64,
    /// When the oldest packet was sent, or last became the oldest.
    waiting_since: Option<u64>,
    /// After an RNR NAK: when to send the refused packet, which goes alone.
    not_before: Option<u64>,
    retries: u8,
    rnr_retries: u8,
    /// Where we last went back to. One loss causes many reports.
    rewound_to: Option<u64>,
    failure: Option<ibv_wc_status>,
}

/// Whether a request is acknowledged only by a response of its own.
fn is_answered(opcode: Opcode) -> bool {
    opcode.fetches() || matches!(opcode, Opcode::Flush | Opcode::AtomicWrite)
}

impl Sender {
    pub fn new(connection: Connection, psn: u32, oldest: u32) -> Sender {
        let start = Cursor { number: oldest, first: psn.into(), psn: psn.into() };
        Sender {
            connection,
            acked: start,
            next: start,
            sent: start.psn,
            started: oldest,
            fetches: ArrayVec::new(),
            window: FIRST_WINDOW,
            waiting_since: None,
            not_before: None,
            retries: 0,
            rnr_retries: 0,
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
    pub fn psn(&self) -> u32 {
        self.sent as u32 & 0xff_ffff
    }

    fn packets(&self, wqe: &Wqe) -> u64 {
        self.connection.packets(wqe.len)
    }

    fn go_back(&mut self) {
        (self.next, self.rewound_to, self.waiting_since) = (self.acked, Some(self.acked.psn), None);
        self.fetches.clear();
    }

    fn report_loss(&mut self) {
        if self.rewound_to != Some(self.acked.psn) {
            self.window = MIN_WINDOW.max(self.window.min(self.sent - self.acked.psn) / 2);
            self.go_back();
        }
    }

    /// Takes the oldest WQE's packets before `psn` as acknowledged.
    fn move_on(&mut self, psn: u64, wqe: &Wqe, work: &mut impl Work, now: u64) {
        self.acked.psn = psn;
        if psn == self.acked.first + self.packets(wqe) {
            work.retire();
            self.acked = Cursor { number: work.oldest(), first: psn, psn };
        }
        if self.next.psn < psn {
            self.next = self.acked;
        }
        self.fetches.retain(|end| *end > psn);
        (self.retries, self.rnr_retries, self.not_before) = (0, 0, None);
        self.waiting_since = self.has_unacknowledged().then_some(now);
    }

    /// Acknowledges the packets before `psn`. Fails at a request whose response must have been lost.
    fn acknowledge(&mut self, psn: u64, work: &mut impl Work, now: u64) -> Option<()> {
        while self.acked.psn < psn {
            let Some(wqe) = work.wqe(self.acked.number).filter(|wqe| !is_answered(wqe.opcode))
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
        path: &Path,
        work: &mut impl Work,
        output: &mut impl Output,
        now: u64,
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
            Syndrome::Ack => self.failure = self.take_answer(header, payload, work, now).err(),
            Syndrome::NotReady(_) if self.not_before.is_some_and(|time| now < time) => {}
            Syndrome::NotReady(timer) => {
                output.count(Counter::RnrNaks);
                if path.rnr_retries().is_some_and(|most| self.rnr_retries >= most) {
                    self.failure = Some(IBV_WC_RNR_RETRY_EXC_ERR);
                }
                (self.retries, self.rnr_retries) = (0, self.rnr_retries.saturating_add(1));
                self.not_before = Some(now + rnr_delay(timer));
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
        now: u64,
    ) -> Result<(), ibv_wc_status> {
        let wqe = work.wqe(self.acked.number).ok_or(IBV_WC_BAD_RESP_ERR)?;
        let offset = (self.acked.psn - self.acked.first) * self.connection.mtu;
        match (header.kind, wqe.opcode) {
            (Kind::ReadResponse, Opcode::Read)
                if payload.len() as u64 == self.connection.mtu.min(wqe.len - offset) =>
            {
                work.write(offset, payload)?
            }
            (Kind::ReadResponse, Opcode::Flush | Opcode::AtomicWrite) if payload.is_empty() => {}
            (Kind::AtomicAck, Opcode::CompareSwap | Opcode::FetchAdd) => {
                work.write(0, &header.operands[0].to_ne_bytes())?
            }
            _ => return Err(IBV_WC_BAD_RESP_ERR),
        }
        self.move_on(self.acked.psn + 1, &wqe, work, now);
        Ok(())
    }

    fn check_timer(&mut self, path: &Path, now: u64) {
        let timeout = path.ack_timeout().map(|timeout| timeout.max(MIN_ACK_TIMEOUT));
        if self
            .waiting_since
            .zip(timeout)
            .is_some_and(|(since, timeout)| now.saturating_sub(since) >= timeout)
        {
            if self.retries >= path.retry_count {
                self.failure = self.failure.or(Some(IBV_WC_RETRY_EXC_ERR));
            }
            (self.retries, self.rewound_to) = (self.retries.saturating_add(1), None);
            self.report_loss();
        }
    }

    /// The packet at the cursor, the length of its payload, and how many sequence numbers it takes.
    fn packet(&self, wqe: &Wqe) -> (Header, u64, u64) {
        let (index, mtu) = (self.next.psn - self.next.first, self.connection.mtu);
        let (offset, last) = (index * mtu, index + 1 == self.packets(wqe));
        let header = Header {
            first: index == 0,
            last,
            solicited: last && wqe.has(IBV_SEND_SOLICITED),
            other: wqe.destination,
            addr: wqe.remote_addr,
            rkey: wqe.rkey,
            len: wqe.len as u32,
            imm: wqe.imm,
            operands: wqe.operands,
            ..self.connection.header(Kind::Request(wqe.opcode), Psn::new(self.next.psn))
        };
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
            Opcode::Flush => (
                Header {
                    len: wqe.operands[0] as u32,
                    imm: wqe.imm | (wqe.operands[1] as u32) << 4,
                    ..header
                },
                0,
                1,
            ),
            Opcode::CompareSwap | Opcode::FetchAdd => (header, 0, 1),
            _ => (header, mtu.min(wqe.len - offset), 1),
        }
    }

    /// Sends the packet at the cursor, if it may go now.
    fn send_next(
        &mut self,
        wqe: &Wqe,
        path: &Path,
        work: &mut impl Work,
        output: &mut impl Output,
    ) -> Result<(), Stop> {
        let (reliable, in_flight) =
            (self.connection.transport.is_reliable(), self.next.psn - self.acked.psn);
        if wqe.opcode.is_local() {
            return Err(Stop::Local);
        }
        wqe.check().map_err(Stop::Failed)?;
        let (header, payload, span) = self.packet(wqe);
        let window = if self.not_before.is_some() { 1 } else { self.window };
        let fenced =
            wqe.has(IBV_SEND_FENCE) && self.next.psn == self.next.first && !self.fetches.is_empty();
        let crowded =
            is_answered(wqe.opcode) && self.fetches.len() >= path.max_fetches.max(1).into();
        // A few packets at a time would each cost a system call, so wait for room for a burst.
        let index = self.next.psn - self.next.first;
        let burst = if index.is_multiple_of(BURST) {
            (self.packets(wqe) - index).min(BURST).min(window / 2)
        } else {
            1
        };
        if fenced || crowded || in_flight > 0 && in_flight + span.max(burst) > window {
            return Err(Stop::Listen);
        }
        if !output.has_room(reliable) {
            return Err(Stop::Wait);
        }
        let pauses = header.last || in_flight + 1 >= window || (index + 1).is_multiple_of(BURST);
        let (number, offset) = (self.next.number, index * self.connection.mtu);
        let header = Header { wants_ack: reliable && pauses, ..header };
        output
            .send(&header, payload as usize, |data| work.read(number, offset, data))
            .map_err(Stop::Failed)?;

        if self.next.psn < self.sent {
            output.count(Counter::Retransmits);
        }
        self.next.psn += span;
        if self.next.psn > self.sent {
            (self.sent, self.started) = (self.next.psn, number.wrapping_add(1));
        }
        if is_answered(wqe.opcode) {
            self.fetches.push(self.next.psn);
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
        path: &Path,
        max_window: u64,
        work: &mut impl Work,
        output: &mut impl Output,
        now: u64,
    ) -> Stop {
        if self.acked.number != work.oldest() {
            // The QP has carried out a local WQE itself.
            self.acked.number = work.oldest();
            (self.next, self.started) = (self.acked, work.oldest());
        }
        self.check_timer(path, now);
        if let Some(status) = self.failure {
            return Stop::Failed(status);
        }
        if self.not_before.is_some_and(|time| now < time) {
            return Stop::Wait;
        }
        self.window = self.window.min(max_window).max(MIN_WINDOW);
        let mut stop = Stop::Yield;
        for _ in 0..SHARE {
            let sent = work
                .wqe(self.next.number)
                .ok_or(Stop::Idle)
                .and_then(|wqe| self.send_next(&wqe, path, work, output).map(|()| wqe));
            match sent {
                Ok(wqe) if !self.connection.transport.is_reliable() => {
                    self.move_on(self.next.psn, &wqe, work, now)
                }
                Ok(_) => _ = self.waiting_since.get_or_insert(now),
                Err(reason) => {
                    stop = reason;
                    break;
                }
            }
        }
        match stop {
            Stop::Idle if self.has_unacknowledged() => Stop::Listen,
            // These wait until the WQEs before them have completed.
            Stop::Local | Stop::Failed(_) if self.next.number != self.acked.number => Stop::Listen,
            stop => stop,
        }
    }
}
