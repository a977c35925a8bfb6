//! Gathers one QP's packets into batches, each of which is one system call.

use super::Output;
use super::link::Link;
use super::packet::{Header, MAX_OVERHEAD};
use crate::shm::segment::Segment;
use crate::sys::Errno;
use crate::sys::lock::Guard;
use softhca_control::segment::Counter;
use softhca_wire::{MAX_BATCH_BYTES, MAX_BATCH_PACKETS, Route};
use std::collections::VecDeque;

/// More batches than this that the socket has no room for are dropped.
const MAX_BACKLOG: usize = 8;

/// What an `Outbox` leaves for the next one.
#[derive(Default)]
pub struct Leftovers {
    /// Batches that found the socket full, each with its packets' length.
    backlog: VecDeque<(Vec<u8>, usize)>,
    /// Whether the interface has refused a packet as too long.
    pub too_long: bool,
}

impl Leftovers {
    pub fn is_empty(&self) -> bool {
        self.backlog.is_empty()
    }
}

/// Sends what is left in it when dropped.
pub struct Outbox<'a> {
    link: &'a Link,
    route: &'a Route,
    leftovers: &'a mut Leftovers,
    node: &'a Segment,
    mtu: u64,
    now: u64,
    /// Locked from the first packet on.
    buffer: Option<Guard<'a, Vec<u8>>>,
    /// The batch's length, and that of its packets.
    held: usize,
    segment: usize,
}

impl<'a> Outbox<'a> {
    pub fn new(
        link: &'a Link,
        route: &'a Route,
        leftovers: &'a mut Leftovers,
        node: &'a Segment,
        mtu: u64,
        now: u64,
    ) -> Outbox<'a> {
        while let Some((mut packets, segment)) = leftovers.backlog.pop_front() {
            let mut rest = &mut packets[..];
            if link.send(route, &mut rest, segment) == Err(Errno::AGAIN) {
                let unsent = rest.len();
                packets.drain(..packets.len() - unsent);
                leftovers.backlog.push_front((packets, segment));
                break;
            }
        }
        Outbox { link, route, leftovers, node, mtu, now, buffer: None, held: 0, segment: 0 }
    }

    fn flush(&mut self) {
        let Some(buffer) = self.buffer.as_mut().filter(|_| self.held > 0) else { return };
        let mut batch = &mut buffer[..std::mem::take(&mut self.held)];
        if self.node.header().gate.is_port_down() {
            return self.node.header().count(Counter::Dropped, batch.len().div_ceil(self.segment));
        }
        self.node.header().count(Counter::PacketsSent, batch.len().div_ceil(self.segment));
        let backlog = &mut self.leftovers.backlog;
        match if backlog.is_empty() {
            self.link.send(self.route, &mut batch, self.segment)
        } else {
            Err(Errno::AGAIN)
        } {
            Err(Errno::AGAIN) if backlog.len() < MAX_BACKLOG => {
                backlog.push_back((batch.to_vec(), self.segment))
            }
            Err(Errno::MSGSIZE) => self.leftovers.too_long = true,
            // Any other failure is a lost packet.
            _ => {}
        }
    }
}

impl Output for Outbox<'_> {
    fn has_room(&mut self, acknowledged: bool) -> bool {
        self.leftovers.is_empty()
            && (acknowledged || self.link.admits(self.mtu + MAX_OVERHEAD as u64, self.now))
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
        Ok(())
    }

    fn count(&mut self, counter: Counter) {
        self.node.header().count(counter, 1);
    }
}

impl Drop for Outbox<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}
