//! Sends the requests of one channel, and repeats what is lost.

use super::{Answer, LONGEST_READ, Request, TIMEOUT, Verdict, WINDOW, packets, part, send};
use crate::flow::{Demand, FlowShare};
use crate::{Header, Kind, Output, Payload};
use softhca_abi::*;
use softhca_types::{Counter, Opcode, Psn, QpType, Qpn, Result, Stop, Transport};
use std::collections::VecDeque;
use std::time::Duration;
use zerocopy::IntoBytes;

/// How long it waits for a receiver that is busy, or for room in a socket.
const PAUSE: Duration = Duration::from_micros(100);

/// What a channel keeps while it is idle.
#[derive(Clone, Copy)]
pub struct Channel {
    pub id: u64,
    pub next: u32,
    pub has_answered: bool,
}

/// How a request has left its sender.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Ending {
    Done,
    /// With a NAK or a status.
    Stopped(Stop),
    Moved(Qpn),
}

/// The requests' buffers and completions. `T` says which request is meant.
pub trait Requests<T> {
    fn transfer(&mut self, request: &T, offset: u64, payload: Payload) -> Result<(), Stop>;
    fn end(&mut self, request: T, ending: Ending);
}

struct Flight<T> {
    token: T,
    request: Request,
    solicited: bool,
    // In packets.
    total: u32,
    acked: u32,
    sent: u32,
    ever_sent: u32,
    /// When it was posted, and then when its first packet left.
    began_at: Duration,
    /// When it last got anywhere, or had packets in flight again.
    active_at: Duration,
    not_before: Duration,
    /// The count of packets whose answer gives a round trip, and when the last of them left.
    timed: Option<(u32, Duration)>,
    /// Whether a READ has gone back for the packet that it now waits for.
    has_gone_back: bool,
}

impl<T> Flight<T> {
    fn is_read(&self) -> bool {
        self.request.opcode == Opcode::Read as u8
    }

    fn go_back(&mut self) {
        (self.sent, self.timed, self.has_gone_back) = (self.acked, None, true);
    }

    fn unsent(&self, now: Duration) -> u32 {
        if now < self.not_before { 0 } else { self.total - self.sent }
    }
}

pub struct Sender<T> {
    pub channel: Channel,
    pub dest_qp: Qpn,
    pkey: u16,
    stride: u64,
    share: FlowShare,
    /// Oldest first.
    flights: VecDeque<Flight<T>>,
    heard_at: Duration,
    due: Option<Duration>,
}

impl<T> Sender<T> {
    /// `stride` is the most payload that a packet can have.
    pub fn new(
        channel: Channel,
        dest_qp: Qpn,
        pkey: u16,
        stride: u64,
        share: FlowShare,
        now: Duration,
    ) -> Self {
        let (flights, due) = Default::default();
        Sender { channel, dest_qp, pkey, stride, share, flights, heard_at: now, due }
    }

    pub fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    /// When `transmit` must be called again, though nothing has happened.
    pub fn due(&self) -> Option<Duration> {
        self.due
    }

    fn floor(&self) -> u32 {
        self.flights.front().map_or(self.channel.next, |oldest| oldest.request.number.get())
    }

    pub fn has_room(&self) -> bool {
        self.channel.next.wrapping_sub(self.floor()) < WINDOW
    }

    /// Takes a request, for which it must have room.
    pub fn start(&mut self, token: T, request: Request, solicited: bool, posted_at: Duration) {
        let Channel { id, next, .. } = self.channel;
        self.channel.next = next.wrapping_add(1);
        // Packets of one length can share a system call, even those of several requests.
        let (len, most) = (request.len.get().into(), self.stride);
        let stride =
            u64::div_ceil(len, packets(len, most).into()).next_multiple_of(8).clamp(8, most);
        let (acked, sent, ever_sent, active_at, not_before, timed, has_gone_back) =
            Default::default();
        self.flights.push_back(Flight {
            token,
            request: Request {
                channel: id.into(),
                number: next.into(),
                stride: (stride as u16).into(),
                ..request
            },
            solicited,
            total: packets(len, stride),
            acked,
            sent,
            ever_sent,
            began_at: posted_at,
            active_at,
            not_before,
            timed,
            has_gone_back,
        });
    }

    fn in_flight(&self) -> u64 {
        self.flights.iter().map(|flight| u64::from(flight.sent - flight.acked)).sum()
    }

    fn end(&mut self, at: usize, ending: Ending, requests: &mut impl Requests<T>) {
        self.flights.remove(at).into_iter().for_each(|flight| requests.end(flight.token, ending));
    }

    /// Ends every request in the same way.
    pub fn end_all(&mut self, ending: Ending, requests: &mut impl Requests<T>) {
        self.flights.drain(..).for_each(|flight| requests.end(flight.token, ending));
    }

    /// Waiting for the window costs nothing while the destination answers other channels.
    fn gives_up_at(&self, flight: &Flight<T>, flow_heard_at: Duration) -> Duration {
        let excused = if flight.ever_sent == 0 { flow_heard_at } else { Duration::ZERO };
        flight.began_at.max(self.heard_at).max(excused) + TIMEOUT
    }

    fn check_timers(&mut self, requests: &mut impl Requests<T>, heard: Duration, now: Duration) {
        let (timing, mut lost_since) = (self.share.timing(now), None);
        for at in (0..self.flights.len()).rev() {
            if self.gives_up_at(&self.flights[at], timing.silent_since) <= heard {
                self.end(at, Ending::Stopped(IBV_WC_RESP_TIMEOUT_ERR.into()), requests);
                continue;
            }
            let flight = &mut self.flights[at];
            if flight.sent > flight.acked && flight.active_at + timing.probe_timeout <= heard {
                lost_since = Some(flight.active_at);
                flight.go_back();
            }
        }
        lost_since.inspect(|&since| self.share.note_timeout(since, now));
    }

    /// Sends what may go now. No more than `limit` packets are ever in flight on its flow.
    pub fn transmit(
        &mut self,
        limit: u64,
        requests: &mut impl Requests<T>,
        output: &mut impl Output,
        now: Duration,
    ) {
        self.check_timers(requests, output.drained_at().unwrap_or(now), now);
        let (mut is_queued, mut is_paused) = (false, false);
        while let Some(next) = self.flights.iter().find(|flight| flight.unsent(now) > 0) {
            let is_reliable = next.request.kind().is_some_and(QpType::is_reliable);
            if !output.has_room(is_reliable) {
                is_paused = true;
                break;
            }
            let wanted = self.flights.iter().map(|flight| u64::from(flight.unsent(now))).sum();
            let (in_flight, demand) = (self.in_flight(), Demand { least: 1, wanted });
            match if is_reliable { self.share.ask(in_flight, demand, limit, now) } else { Some(1) }
            {
                Some(granted) => self.send_burst(granted as u32, requests, output, now),
                None => is_queued = true,
            }
            if is_queued {
                break;
            }
        }
        self.share.settle(self.in_flight(), is_queued);
        let timing = self.share.timing(now);
        let deadlines = self.flights.iter().flat_map(|flight| {
            [
                Some(self.gives_up_at(flight, timing.silent_since)),
                (flight.sent > flight.acked).then(|| flight.active_at + timing.probe_timeout),
                Some(flight.not_before).filter(|&time| time > now),
            ]
        });
        self.due =
            deadlines.chain([timing.turn_at, is_paused.then(|| now + PAUSE)]).flatten().min();
    }

    fn send_burst(
        &mut self,
        mut granted: u32,
        requests: &mut impl Requests<T>,
        output: &mut impl Output,
        now: Duration,
    ) {
        let mut at = 0;
        while granted > 0 && at < self.flights.len() {
            let count = self.flights[at].unsent(now).min(granted).min(LONGEST_READ);
            granted -= count;
            let outcome = self.send_packets(at, count, requests, output, now);
            let flight = &mut self.flights[at];
            let is_reliable = flight.request.kind().is_some_and(QpType::is_reliable);
            flight.acked = if is_reliable { flight.acked } else { flight.sent };
            match outcome {
                Ok(()) if flight.acked == flight.total => self.end(at, Ending::Done, requests),
                Ok(()) => at += 1,
                Err(Stop::Wait) => flight.not_before = now + PAUSE,
                Err(stop) => self.end(at, Ending::Stopped(stop), requests),
            }
        }
    }

    /// Sends the next `count` packets of a request, or asks for them.
    fn send_packets(
        &mut self,
        at: usize,
        count: u32,
        requests: &mut impl Requests<T>,
        output: &mut impl Output,
        now: Duration,
    ) -> Result<(), Stop> {
        let (floor, flight) = (self.floor(), &mut self.flights[at]);
        let (mut request, end) = (flight.request, flight.sent + count);
        let (number, len) = (request.number.get(), request.len.get().into());
        request.behind = number.wrapping_sub(floor) as u8;
        let bare = Header::new(
            Transport::Unconnected,
            Kind::Unconnected,
            self.pkey,
            self.dest_qp,
            Psn::new(number),
        );
        while flight.sent < end {
            let (index, is_read) = (flight.sent, flight.is_read());
            let (next, part) =
                (if is_read { end } else { index + 1 }, part(len, request.stride(), index));
            (request.index, request.count) = (index.into(), ((next - index) as u16).into());
            let header = Header { solicited: flight.solicited, wants_ack: next == end, ..bare };
            let fill =
                |data: &mut [u8]| requests.transfer(&flight.token, part.offset, Payload::Out(data));
            send(output, &header, request.as_bytes(), if is_read { 0 } else { part.len }, fill)?;
            if flight.ever_sent == 0 {
                flight.began_at = now;
            }
            if index == flight.acked {
                flight.active_at = now;
            }
            if index < flight.ever_sent {
                output.count(Counter::Retransmits);
            } else if next == end {
                flight.timed.get_or_insert((end, now));
            }
            (flight.sent, flight.ever_sent) = (next, flight.ever_sent.max(next));
        }
        Ok(())
    }

    /// Takes an answer on its channel. Call `transmit` afterwards.
    pub fn receive(
        &mut self,
        (answer, verdict, data): (Answer, Verdict, &[u8]),
        requests: &mut impl Requests<T>,
        now: Duration,
    ) {
        let is_meant = |flight: &Flight<T>| flight.request.number == answer.number;
        let Some(at) = self.flights.iter().position(is_meant) else { return };
        (self.heard_at, self.channel.has_answered) = (now, true);
        let flight = &mut self.flights[at];
        let (before, is_read, mut ending) = (flight.acked, flight.is_read(), None);
        let mut is_congested = answer.is_marked != 0;
        match verdict {
            Verdict::Done if !is_read && flight.ever_sent == flight.total => {
                (flight.acked, ending) = (flight.total, Some(Ending::Done))
            }
            Verdict::Refused(nak) => ending = Some(Ending::Stopped(nak.into())),
            Verdict::Moved(qpn) => ending = Some(Ending::Moved(qpn)),
            Verdict::Placed(count)
                if !is_read && count <= flight.ever_sent.min(flight.total - 1) =>
            {
                flight.acked = before.max(count)
            }
            // It lies before `acked` if the answer is late, or the QP has been replaced.
            Verdict::Gap(index) | Verdict::Busy(index) if index < flight.ever_sent => {
                flight.acked = if is_read { before } else { index };
                flight.go_back();
                is_congested |= verdict == Verdict::Gap(index);
                flight.not_before = if verdict == Verdict::Gap(index) { now } else { now + PAUSE };
            }
            Verdict::Data(index) if is_read && index == before => {
                let part = part(flight.request.len.get().into(), flight.request.stride(), index);
                let placed = match data.len() as u64 == part.len {
                    true => requests.transfer(&flight.token, part.offset, Payload::In(data)),
                    false => Err(IBV_WC_BAD_RESP_ERR.into()),
                };
                match placed {
                    Ok(()) => {
                        (flight.acked, ending) = (index + 1, part.is_last.then_some(Ending::Done))
                    }
                    Err(Stop::Wait) => flight.go_back(),
                    Err(stop) => ending = Some(Ending::Stopped(stop)),
                }
            }
            Verdict::Data(index) if is_read && index > before && !flight.has_gone_back => {
                flight.go_back();
                is_congested = true;
            }
            _ => {}
        }
        let gained = flight.acked.saturating_sub(before);
        if gained > 0 {
            (flight.active_at, flight.has_gone_back) = (now, false);
            flight.sent = flight.sent.max(flight.acked);
        }
        let timed = flight.timed.take_if(|timed| timed.0 <= flight.acked).map(|timed| timed.1);
        self.share.note_response(gained.into(), timed, now);
        if is_congested {
            self.share.note_congestion(now);
        }
        ending.into_iter().for_each(|ending| self.end(at, ending, requests));
    }
}
