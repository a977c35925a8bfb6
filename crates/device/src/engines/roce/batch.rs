//! Gathers one QP's packets into batches, each of which is one system call.

use crate::fabric::{Link, Port};
use rustix::io::Errno;
use softhca_os::lock::Guard;
use softhca_roce::ecn::Ecn;
use softhca_roce::{Connection, Header, MAX_OVERHEAD, Output};
use softhca_shm::SegmentHeader;
use softhca_shm::device_stats::Traffic;
use softhca_types::{Counter, Result, Route, require};
use softhca_wire::{MAX_BATCH_BYTES, MAX_BATCH_PACKETS};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// More batches than this that the socket has no room for are dropped.
const MAX_BACKLOG: usize = 8;

/// Where a QP's packets go.
pub struct TxQueue {
    pub link: Arc<Link>,
    pub route: Route,
    /// Batches that found the socket full, each with its packets' length.
    backlog: VecDeque<(Vec<u8>, usize)>,
    /// Whether the interface has refused a packet as too long.
    pub too_long: bool,
    /// When a batch last left the backlog.
    cleared_at: Duration,
    pub ecn: Ecn,
}

/// Sends what is left in it when dropped.
pub struct Batch<'a> {
    link: &'a Link,
    route: &'a Route,
    backlog: &'a mut VecDeque<(Vec<u8>, usize)>,
    too_long: &'a mut bool,
    cleared_at: Duration,
    drained_at: &'a AtomicU64,
    pub ecn: &'a mut Ecn,
    own: &'a SegmentHeader,
    device: u32,
    mtu: u64,
    now: Duration,
    /// Locked from the first packet on.
    buffer: Option<Guard<'a, Vec<u8>>>,
    /// The batch's length, and that of its packets.
    held: usize,
    segment: usize,
    payload: u64,
}

impl TxQueue {
    pub fn new(link: Arc<Link>, route: Route) -> TxQueue {
        let (backlog, too_long, cleared_at, ecn) = Default::default();
        TxQueue { link, route, backlog, too_long, cleared_at, ecn }
    }

    pub fn is_clear(&self) -> bool {
        self.backlog.is_empty()
    }

    /// Sends what it can of the backlog, and starts a batch.
    pub fn batch<'a>(&'a mut self, port: &'a Port, mtu: u64, now: Duration) -> Batch<'a> {
        let TxQueue { link, route, backlog, too_long, cleared_at, ecn } = self;
        while let Some((mut packets, segment)) = backlog.pop_front() {
            let mut rest = &mut packets[..];
            if link.send(route, &mut rest, segment) == Err(Errno::AGAIN) {
                let unsent = rest.len();
                packets.drain(..packets.len() - unsent);
                backlog.push_front((packets, segment));
                break;
            }
            *cleared_at = now;
        }
        let (buffer, held, segment, payload) = Default::default();
        Batch {
            link,
            route,
            backlog,
            too_long,
            cleared_at: *cleared_at,
            drained_at: &port.fabric.links.drained_at,
            ecn,
            own: port.fabric.segment.header(),
            device: port.device,
            mtu,
            now,
            buffer,
            held,
            segment,
            payload,
        }
    }
}

impl Batch<'_> {
    pub fn send_cnp(&mut self, connection: &Connection) {
        self.count(Counter::CnpsSent);
        self.send_bare(&connection.cnp());
    }

    fn flush(&mut self) {
        let Some(buffer) = self.buffer.as_mut().filter(|_| self.held > 0) else { return };
        let mut batch = &mut buffer[..std::mem::take(&mut self.held)];
        let (bytes, packets) =
            (std::mem::take(&mut self.payload), batch.len().div_ceil(self.segment));
        if self.own.process.is_port_down(Some(self.device)) {
            return self.own.count_on(self.device, Counter::Dropped, packets);
        }
        self.own.count_on(self.device, Counter::PacketsSent, packets);
        self.own.device(self.device).sent.add(Traffic { bytes, packets: packets as u64 });
        let is_clear = require(self.backlog.is_empty(), Errno::AGAIN);
        match is_clear.and_then(|()| self.link.send(self.route, &mut batch, self.segment)) {
            Err(Errno::AGAIN) if self.backlog.len() < MAX_BACKLOG => {
                self.backlog.push_back((batch.to_vec(), self.segment))
            }
            Err(Errno::MSGSIZE) => *self.too_long = true,
            // Any other failure is a lost packet.
            _ => {}
        }
    }
}

impl Output for Batch<'_> {
    fn has_room(&mut self, acknowledged: bool) -> bool {
        self.backlog.is_empty()
            && !self.ecn.must_wait(self.now)
            && (acknowledged || self.link.admits(self.mtu + MAX_OVERHEAD as u64, self.now))
    }

    fn cleared_at(&self) -> Option<Duration> {
        self.backlog.is_empty().then_some(self.cleared_at)
    }

    fn drained_at(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.drained_at.load(Relaxed)))
    }

    fn send<E>(
        &mut self,
        header: &Header,
        payload: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (start, len) = header.encode(payload);
        let held = self.held;
        // Only the last packet of a batch may be shorter than the others.
        if held > 0
            && (len > self.segment
                || !held.is_multiple_of(self.segment)
                || held + len > MAX_BATCH_BYTES.min(MAX_BATCH_PACKETS * self.segment))
        {
            self.flush();
        }
        let packet =
            &mut self.buffer.get_or_insert_with(|| self.link.buffer.lock())[self.held..][..len];
        let (headers, rest) = packet.split_at_mut(start.len());
        headers.copy_from_slice(&start);
        rest[payload..].fill(0);
        fill(&mut rest[..payload])?;
        if self.held == 0 {
            self.segment = len;
        }
        self.held += len;
        let payload = payload - header.prefix();
        self.payload += payload as u64;
        if payload > 0 {
            self.ecn.note_packet(self.now);
        }
        Ok(())
    }

    fn count(&mut self, counter: Counter) {
        self.own.count_on(self.device, counter, 1);
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}
