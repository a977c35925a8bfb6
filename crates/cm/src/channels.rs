//! Event channels: the events that wait in each, and how many bytes its pipe needs.

use crate::exchange::Handle;
use softhca_control::cm::abi::{self, EventType};
use softhca_types::{Errno, Result};
use std::collections::{BTreeSet, HashMap, VecDeque};
use zerocopy::{FromZeros, Immutable, IntoBytes};

/// Whom an event is about, other than the id that it is counted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Owner,
    /// The new id of a connection request.
    Child(Handle),
    Group(Handle),
}

pub struct Event {
    pub owner: Handle,
    pub subject: Subject,
    pub body: Box<abi::Event>,
}

impl Event {
    pub fn new(owner: Handle, kind: EventType, status: i32) -> Event {
        let body = abi::Event { event: kind as u32, status, ..abi::Event::new_zeroed() };
        Event { owner, subject: Subject::Owner, body: Box::new(body) }
    }

    pub fn failure(owner: Handle, kind: EventType, errno: Errno) -> Event {
        Event::new(owner, kind, -errno.raw_os_error())
    }

    pub fn with(mut self, parameters: impl IntoBytes + Immutable) -> Event {
        let bytes = parameters.as_bytes();
        self.body.parameters[..bytes.len()].copy_from_slice(bytes);
        self
    }
}

#[derive(Default)]
pub struct Channel {
    pub ids: BTreeSet<Handle>,
    events: VecDeque<Event>,
    /// Bytes that we have put in the pipe, until we hear that they were taken.
    rung: usize,
    /// Bytes still to put there. A new event gets one even if the pipe has one to spare, as that
    /// is what makes an edge for epoll.
    owed: usize,
}

#[derive(Default)]
pub struct Channels {
    open: HashMap<u64, Channel>,
    /// The channels whose pipes may need bytes.
    to_ring: Vec<u64>,
}

impl Channels {
    pub fn open(&mut self, channel: u64) {
        self.open.entry(channel).or_default();
    }

    /// Returns the channel's ids, and those of its unread requests.
    pub fn close(&mut self, channel: u64) -> BTreeSet<Handle> {
        let Channel { mut ids, events, .. } = self.open.remove(&channel).unwrap_or_default();
        for event in events {
            if let Subject::Child(child) = event.subject {
                ids.insert(child);
            }
        }
        ids
    }

    /// A channel that we do not know belongs to a service that has died.
    pub fn get(&mut self, channel: u64) -> Result<&mut Channel> {
        self.open.get_mut(&channel).ok_or(Errno::NODEV)
    }

    /// Has `write` put bytes in the pipes. It returns how many fitted, and the rest wait until the
    /// program has taken one.
    pub fn ring(&mut self, write: impl Fn(u64, usize) -> usize) {
        for name in self.to_ring.drain(..) {
            if let Some(channel) = self.open.get_mut(&name).filter(|channel| channel.owed > 0) {
                let written = write(name, channel.owed);
                (channel.rung, channel.owed) = (channel.rung + written, channel.owed - written);
            }
        }
    }

    pub fn push(&mut self, name: u64, event: Event) {
        if let Ok(channel) = self.get(name) {
            channel.events.push_back(event);
            channel.owed += 1;
            self.to_ring.push(name);
        }
    }

    /// The program has taken a byte.
    pub fn silenced(&mut self, name: u64) -> Result<()> {
        let channel = self.get(name)?;
        channel.rung = channel.rung.saturating_sub(1);
        channel.owed = channel.events.len().saturating_sub(channel.rung);
        self.to_ring.push(name);
        Ok(())
    }

    pub fn pop(&mut self, name: u64) -> Result<Event> {
        let event = self.get(name)?.events.pop_front();
        self.silenced(name)?;
        event.ok_or(Errno::AGAIN)
    }

    pub fn extract(&mut self, name: u64, wanted: impl Fn(&Event) -> bool) -> VecDeque<Event> {
        let Ok(channel) = self.get(name) else { return VecDeque::new() };
        let (taken, kept) = channel.events.drain(..).partition(wanted);
        channel.events = kept;
        channel.owed = channel.events.len().saturating_sub(channel.rung);
        taken
    }

    /// Whether the pipe has bytes whose events are gone.
    pub fn is_stale(&mut self, name: u64) -> bool {
        self.get(name).is_ok_and(|channel| channel.rung + channel.owed > channel.events.len())
    }
}
