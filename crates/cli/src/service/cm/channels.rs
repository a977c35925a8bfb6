//! Event channels: the events that wait in each, and when its pipe needs a byte.

use super::ids::Handle;
use rustix::io::{Errno, Result};
use softhca_control::cm::abi::{self, EventType};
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
    /// From when we decide to put a byte in the pipe until we hear that it was taken.
    rung: bool,
}

#[derive(Default)]
pub struct Channels {
    open: HashMap<u64, Channel>,
    /// The channels whose pipes need a byte.
    pub to_ring: Vec<u64>,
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

    fn ring(&mut self, name: u64) {
        if let Ok(channel) = self.get(name)
            && !channel.events.is_empty()
            && !std::mem::replace(&mut channel.rung, true)
        {
            self.to_ring.push(name);
        }
    }

    pub fn push(&mut self, name: u64, event: Event) {
        if let Ok(channel) = self.get(name) {
            channel.events.push_back(event);
            self.ring(name);
        }
    }

    /// The program has taken the byte.
    pub fn silenced(&mut self, name: u64) -> Result<()> {
        self.get(name)?.rung = false;
        self.ring(name);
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
        taken
    }

    /// Whether the pipe says that there are events when there are none.
    pub fn is_stale(&mut self, name: u64) -> bool {
        self.get(name).is_ok_and(|channel| channel.rung && channel.events.is_empty())
    }
}
