//! Takes packets from the sockets, and hands them to their QPs.
//!
//! A thread that polls an empty CQ looks at the sockets that are in use, which is much quicker than
//! a wake-up. While that goes on the progress thread stands back, unless requests are arriving that
//! the program may be waiting for without polling.

use super::Runtime;
use super::scheduler::pause_while_polled;
use crate::engines::{Arrival, refuse_strays};
use crate::fabric::Listener;
use arrayvec::ArrayVec;
use rustix::io::Errno;
use softhca_os::lock::Lock;
use softhca_os::now;
use softhca_roce::{Header, Kind, icrc, unconnected};
use softhca_types::{Counter, Qpn};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

/// Polling stops after this many looks in a row that found nothing.
const MAX_EMPTY_LOOKS: u32 = 100_000;
/// How many batches are taken from one socket in one go.
const SHARE: usize = 16;
/// Enough for a full socket, and yet a flood cannot keep the caller.
const FULL_SOCKET: usize = 16 << 10;
/// How long the progress thread stays when it was needed.
const STAY: Duration = Duration::from_millis(50);
/// How long it expects more after a batch of this length.
const EXPECT_MORE: Duration = Duration::from_micros(40);
const LONG_BATCH: usize = 16 << 10;

struct Reader {
    buffer: Vec<u8>,
    checker: icrc::Checker,
    empty_looks: u32,
}

impl Default for Reader {
    fn default() -> Reader {
        Reader { buffer: vec![0; 1 << 16], checker: Default::default(), empty_looks: 0 }
    }
}

/// Relaxed: the atomics are hints, and the progress thread looks again within a tick.
#[derive(Default)]
pub(super) struct Intake {
    reader: Lock<Reader>,
    polls: AtomicU32,
    thread_needed: AtomicBool,
    standing_back: AtomicBool,
}

/// The progress thread's memory between its turns.
#[derive(Default)]
pub(super) struct SocketWatch {
    polls: u32,
    polled_ticks: u32,
    stay_until: Duration,
    /// Whether a socket could not be watched again, and must be looked at on every tick.
    is_blind: bool,
}

impl Runtime {
    /// Has the progress thread watch the sockets, whether or not the program also polls.
    pub(super) fn need_thread(&self) {
        let Intake { thread_needed, standing_back, .. } = &self.intake;
        thread_needed.store(true, Relaxed);
        if standing_back.load(Relaxed) && standing_back.swap(false, Relaxed) {
            self.fabric.segment.wake();
        }
    }

    /// Takes the packets that have arrived. Hardware would already have acted on them.
    pub(super) fn drain_sockets(&self) {
        let reader = &mut *self.intake.reader.lock();
        for listener in self.fabric.links.listeners().iter() {
            self.drain(listener, reader, FULL_SOCKET, false);
        }
    }

    /// Wakes the QPs whose timers have run out. The packets that they wait for may be in a socket,
    /// if this process has not had the CPU, so those come first.
    pub(super) fn run_timers(&self, polled: bool) {
        let Some(time) = self.scheduler.has_expired() else { return };
        let Some(mut reader) = self.intake.reader.try_lock() else { return };
        for listener in self.fabric.links.listeners().iter() {
            if !polled || listener.link.in_use.load(Relaxed) {
                self.drain(listener, &mut reader, FULL_SOCKET, polled);
            }
        }
        self.fabric.links.drained_at.fetch_max(time.as_nanos() as u64, Relaxed);
        self.scheduler.expire(time);
    }

    /// A polling thread's turn.
    pub(super) fn poll_sockets(&self) {
        let (links, polls) = (&self.fabric.links, &self.intake.polls);
        links.release_due();
        let Some(mut reader) = self.intake.reader.try_lock() else { return };
        polls.store(polls.load(Relaxed).wrapping_add(1), Relaxed);
        // After a pause, the first packet is probably the one that the program is waiting for.
        let (most, listeners) = (if reader.empty_looks > 0 { 1 } else { SHARE }, links.listeners());
        let in_use = listeners.iter().filter(|listener| listener.link.in_use.load(Relaxed));
        let found =
            in_use.filter_map(|listener| self.drain(listener, &mut reader, most, true)).count();
        reader.empty_looks = if found > 0 { 0 } else { reader.empty_looks + 1 };
        if reader.empty_looks >= MAX_EMPTY_LOOKS {
            reader.empty_looks = 0;
            links.note_silence();
            self.need_thread();
        }
    }

    /// The progress thread's turn. Returns how long it may stand back, or `None` if it should watch
    /// the sockets.
    pub(super) fn tend_sockets(&self, watch: &mut SocketWatch, readable: bool) -> Option<Duration> {
        let links = &self.fabric.links;
        links.release_due();
        if readable || watch.is_blind {
            self.take_in();
        }
        if self.intake.thread_needed.swap(false, Relaxed) {
            watch.stay_until = now() + STAY;
        }
        let polls = self.intake.polls.load(Relaxed);
        let watching =
            std::mem::replace(&mut watch.polls, polls) == polls || now() < watch.stay_until;
        self.intake.standing_back.store(!watching, Relaxed);
        watch.is_blind = !links.watch_unless_polled(!watching);
        watch.polled_ticks = if watching { 0 } else { watch.polled_ticks.saturating_add(1) };
        (!watching || watch.is_blind).then(|| pause_while_polled(watch.polled_ticks))
    }

    /// Empties the sockets, and stays for as long as a stream goes on.
    fn take_in(&self) {
        let (mut reader, listeners) = (self.intake.reader.lock(), self.fabric.links.listeners());
        let (started, mut until) = (now(), Duration::ZERO);
        loop {
            let is_worth_a_look =
                |one: &&Listener| until.is_zero() || one.link.in_use.load(Relaxed);
            let drain = |listener| self.drain(listener, &mut reader, SHARE, false);
            let longest = listeners.iter().filter(is_worth_a_look).filter_map(drain).max();
            if longest.is_some() {
                self.scheduler.serve_urgent();
            }
            let now = now();
            if longest >= Some(LONG_BATCH) {
                until = now + EXPECT_MORE;
            }
            // The thread has other duties too.
            if now >= until.min(started + 10 * EXPECT_MORE) {
                return;
            }
        }
    }

    /// Takes up to `most` batches, and returns the length of the longest.
    fn drain(
        &self,
        listener: &Listener,
        reader: &mut Reader,
        most: usize,
        polled: bool,
    ) -> Option<usize> {
        let mut longest = None;
        for _ in 0..most {
            match listener.link.receive(&mut reader.buffer) {
                Ok((route, len, segment)) => {
                    self.fabric.links.note_use(&listener.link);
                    let arrival =
                        Arrival { link: &listener.link, route: &route, packets: &[], polled };
                    self.dispatch(arrival, listener.member, reader, len, segment);
                    longest = longest.max(Some(len));
                }
                Err(Errno::BADMSG) => self.fabric.count_for(&listener.link, Counter::Malformed, 1),
                Err(_) => break,
            }
        }
        longest
    }

    /// Checks a batch's packets, and hands each run of them to its QP, or to a multicast `member`.
    fn dispatch(
        &self,
        arrival: Arrival,
        member: Option<Qpn>,
        reader: &mut Reader,
        len: usize,
        segment: usize,
    ) {
        let (fabric, batch) = (&self.fabric, &reader.buffer[..len]);
        let count = |counter, amount| fabric.count_for(arrival.link, counter, amount);
        let mut run = ArrayVec::<(Header, &[u8]), 16>::new();
        let deliver = |run: &mut ArrayVec<(Header, &[u8]), 16>| {
            let Some(named) = run.first().map(|packet| packet.0.qpn) else { return };
            let qpn =
                member.map_or(Some(named), |member| (named == Qpn::MULTICAST).then_some(member));
            let arrival = Arrival { packets: run, ..arrival };
            let taken = qpn.and_then(|qpn| self.object_of(qpn)?.take_packets(qpn, &arrival));
            if taken.is_none() {
                count(Counter::Misaddressed, run.len());
                refuse_strays(fabric, &arrival);
            }
            run.clear();
        };
        if fabric.segment.header().process.is_port_down(arrival.link.device) {
            return count(Counter::Dropped, len.div_ceil(segment));
        }
        fabric.links.tap.iter().for_each(|tap| tap.note_arrival(arrival.route, batch, segment));
        fabric.count(Counter::PacketsReceived, len.div_ceil(segment).max(1));
        count(Counter::Malformed, batch.is_empty().into());
        for (index, packet) in batch.chunks(segment).enumerate() {
            match Header::decode(packet) {
                None => count(Counter::Malformed, 1),
                Some(_) if !reader.checker.is_valid(arrival.route, index, packet) => {
                    count(Counter::BadIcrc, 1)
                }
                Some((header, payload)) => {
                    if run.is_full() || run.first().is_some_and(|first| first.0.qpn != header.qpn) {
                        deliver(&mut run);
                    }
                    // A request that completes nothing here gives the program no reason to poll.
                    if header.last
                        && matches!(header.kind, Kind::Request(opcode) if !opcode.takes_a_receive())
                        || unconnected::is_rdma(&header, payload)
                    {
                        self.need_thread();
                    }
                    run.push((header, payload));
                }
            }
        }
        deliver(&mut run);
    }
}
