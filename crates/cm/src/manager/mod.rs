//! The connection manager's tables, and the life of ids and of their events. Like everything that
//! it calls, it has no sockets and no clock.

mod addressing;
mod commands;
mod connect;
mod requests;

use crate::channels::{Channels, Event, Subject};
use crate::exchange::Exchange;
use crate::exchange::Handle;
use crate::host::{Host, Local, Path, Port};
use crate::ids::{Id, Stage};
use crate::mad::{Bytes, Message};
use crate::ports::{Ports, listener_name};
use requests::Arrival;
use slab::Slab;
use softhca_control::cm::abi::{self, EventType};
use softhca_types::{Errno, Gid, Result, ip_of};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

pub const MAX_IDS: usize = 1 << 20;
/// The channel of a new connection's id until its request has been read. No pipe has this inode.
pub const UNREAD: u64 = 0;

/// An id's membership of a multicast group.
pub struct Group {
    pub id: Handle,
    pub uid: u64,
    pub gid: Gid,
    pub events_reported: u32,
}

pub struct Manager {
    pub host: Host,
    pub channels: Channels,
    pub exchange: Exchange,
    pub ids: Slab<Id>,
    pub groups: Slab<Group>,
    pub ports: Ports,
    /// The channels that have never had an id, and when each was opened.
    pub unused: BTreeMap<u64, Instant>,
    /// The ids that have no port yet, by port space and by when they were made.
    pub unbound: BTreeSet<(u16, Instant, Handle)>,
    /// Requests whose listener may be about to appear, oldest first.
    pub held: Vec<Arrival>,
    /// Listeners that have come (true) or gone, by name.
    pub listener_changes: Vec<(String, bool)>,
}

impl Manager {
    pub fn new(host: Host, now: Instant) -> Manager {
        let (channels, ids, groups, ports, unused, unbound, held, listener_changes) =
            Default::default();
        Manager {
            host,
            channels,
            exchange: Exchange::new(now),
            ids,
            groups,
            ports,
            unused,
            unbound,
            held,
            listener_changes,
        }
    }

    /// Takes on the devices' present state, and tells the ids of one that has gone.
    pub fn set_ports(&mut self, ports: Vec<Port>) {
        let before = std::mem::replace(&mut self.host.ports, ports);
        for (device, was) in before.iter().enumerate() {
            if self.host.ports[device].removed && !was.removed {
                let on_it = |id: &Id| id.local.is_some_and(|local| local.device == device);
                let ids = self.ids.iter().filter(|(_, id)| on_it(id));
                for handle in ids.map(|(handle, _)| handle).collect::<Vec<_>>() {
                    self.post(Event::new(handle, EventType::DeviceRemoval, 0));
                }
            }
        }
    }

    /// Checks that a program's number names an id of its channel.
    pub fn handle(&self, channel: u64, id: u32) -> Result<Handle> {
        match self.ids.get(id as Handle) {
            None => Err(Errno::NOENT),
            Some(found) if found.channel != channel => Err(Errno::INVAL),
            Some(_) => Ok(id as Handle),
        }
    }

    pub fn add(&mut self, id: Id) -> Result<Handle> {
        if self.ids.len() >= MAX_IDS {
            return Err(Errno::NOMEM);
        }
        if id.channel != UNREAD {
            self.channels.get(id.channel)?.ids.insert(self.ids.vacant_key());
            self.unused.remove(&id.channel);
        }
        Ok(self.ids.insert(id))
    }

    /// Returns how many events the program has been given for the id.
    pub fn destroy(&mut self, handle: Handle) -> u32 {
        for event in self.withdraw(handle, |_| true) {
            if let Subject::Child(child) = event.subject {
                self.destroy(child);
            }
        }
        let id = self.ids.remove(handle);
        if let Stage::Idle(made) = id.stage {
            self.unbound.remove(&(id.space, made, handle));
        }
        if let Ok(channel) = self.channels.get(id.channel) {
            channel.ids.remove(&handle);
        }
        for &group in &id.groups {
            self.groups.remove(group);
        }
        if let Some(source) = id.source {
            self.ports.release(id.space, source.port(), handle);
            if let Stage::Listening(_) = id.stage {
                self.listener_changes.push((listener_name(id.space, source), false));
            }
        }
        if let (Stage::Connecting(name), Some(local)) = (id.stage, id.local) {
            let name = self.exchange.current(name, handle);
            self.exchange.abandon(name, self.host.ports[local.device].guid);
        }
        id.events_reported
    }

    pub fn open_channel(&mut self, channel: u64) {
        self.channels.open(channel);
        self.unused.insert(channel, self.exchange.now);
    }

    pub fn close_channel(&mut self, channel: u64) {
        self.unused.remove(&channel);
        for handle in self.channels.close(channel) {
            self.destroy(handle);
        }
    }

    /// Moves an id, with its waiting events, to `channel`.
    pub fn migrate(&mut self, handle: Handle, channel: u64) -> Result<()> {
        self.channels.get(channel)?;
        let events = self.withdraw(handle, |_| true);
        let old = std::mem::replace(&mut self.ids[handle].channel, channel);
        self.channels.get(old)?.ids.remove(&handle);
        self.channels.get(channel)?.ids.insert(handle);
        self.unused.remove(&channel);
        events.into_iter().for_each(|event| self.post(event));
        Ok(())
    }

    /// As in Linux, a new connection gets no events until it is accepted: accepting fails instead.
    pub fn post(&mut self, event: Event) {
        let id = &mut self.ids[event.owner];
        if id.uid != 0 || event.subject != Subject::Owner {
            id.events_waiting += 1;
            self.channels.push(id.channel, event);
        }
    }

    /// Takes back some of an id's waiting events.
    pub fn withdraw(&mut self, owner: Handle, which: impl Fn(Subject) -> bool) -> VecDeque<Event> {
        let id = &mut self.ids[owner];
        if id.events_waiting == 0 {
            return VecDeque::new();
        }
        let events =
            self.channels.extract(id.channel, |event| event.owner == owner && which(event.subject));
        id.events_waiting -= events.len() as u32;
        events
    }

    /// librdmacm waits for as many acknowledgements as we count here.
    pub fn next_event(&mut self, channel: u64) -> Result<abi::Event> {
        let Event { owner, subject, body } = self.channels.pop(channel)?;
        let id = &mut self.ids[owner];
        id.events_waiting -= 1;
        id.events_reported = id.events_reported.wrapping_add(1);
        let mut event = abi::Event { uid: id.uid, id: owner as u32, ..*body };
        match subject {
            Subject::Owner => {}
            Subject::Child(child) => {
                if let Stage::Listening(room) = &mut id.stage {
                    *room += 1;
                }
                event.id = child as u32;
                self.ids[child].channel = channel;
                self.channels.get(channel)?.ids.insert(child);
            }
            Subject::Group(group) => {
                self.groups[group].events_reported += 1;
                event.uid = self.groups[group].uid;
            }
        }
        Ok(event)
    }

    /// Serves the timers, shows `send` every message, and delivers those that are not `wired`.
    pub fn advance(&mut self, now: Instant, mut send: impl FnMut(Path, &Bytes)) {
        self.exchange.now = now;
        while let Some((owner, outcome)) = self.exchange.expire() {
            self.report(owner, outcome, None);
        }
        for arrival in std::mem::take(&mut self.held) {
            self.consider(arrival);
        }
        while let Some((path, message)) = self.exchange.outbox.pop_front() {
            send(path, &message.bytes);
            if !path.wired
                && let Some(local) = self.local_peer(path)
            {
                self.receive(Path { local, remote: path.local.gid, wired: false }, &message);
            }
        }
    }

    /// When `advance` must next be called.
    pub fn next_deadline(&self) -> Option<Instant> {
        let held = self.held.first().map(|arrival| arrival.deadline);
        held.into_iter().chain(self.exchange.next_deadline()).min()
    }

    /// The other end of a path inside the fabric. Its address may have gone since.
    fn local_peer(&self, path: Path) -> Option<Local> {
        let found = self.host.find(ip_of(path.remote));
        let device = found.map_or(path.local.device, |local| local.device);
        (!ip_of(path.remote).is_multicast()).then_some(Local { device, gid: path.remote })
    }

    /// Takes a datagram from the network, and says whether it was a CM message.
    pub fn receive_bytes(&mut self, local: Local, remote: Gid, bytes: &Bytes) -> bool {
        let path = Path { local, remote, wired: true };
        Message::parse(bytes).map(|message| self.receive(path, &message)).is_some()
    }
}
