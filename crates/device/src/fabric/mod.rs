//! A process's place in its fabric, and what it has learnt from the service about the others.

pub mod faults;
mod job;
mod link;
mod links;
mod patience;
mod port;
mod reach;
mod service;
mod tap;

pub use {job::*, link::*, links::*, port::*, service::*};

use crate::diag::Diagnostics;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::io::Errno;
use softhca_control::command::{
    FindProcess, FindResponder, Join, NotifyHolders, QueryGids, QueryGroup,
};
use softhca_core::{AddressSpace, Keys, Peer};
use softhca_os::{descriptor, signals};
use softhca_shm::{GracePeriod, Segment, enable_reader_slots};
use softhca_types::limits::{GID_TABLE_LEN, MAX_PROCESSES};
use softhca_types::{Counter, Gid, Model, Qpn, Quota, Result, require};
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub type GidTables = Arc<[[Gid; GID_TABLE_LEN]]>;

/// What we know of the fabric, as of one value of the count of its changes.
#[derive(Default)]
struct Known {
    changes: u32,
    gid_tables: Option<GidTables>,
    groups: FxHashMap<Gid, Arc<[Qpn]>>,
    absent: FxHashSet<u8>,
}

pub struct Fabric {
    pub service: Service,
    pub segment: Arc<Segment>,
    pub keys: Arc<Keys>,
    pub own: Arc<Peer>,
    pub links: Links,
    pub patience: patience::Patience,
    pub diag: Arc<Diagnostics>,
    /// Whether the devices have UDP ports.
    pub is_networked: bool,
    pub model: Model,
    pub job_keys: JobKeys,
    /// One for each open context.
    pub ports: Mutex<Vec<Weak<Port>>>,
    pub devices: u32,
    peers: Mutex<FxHashMap<u8, Arc<Peer>>>,
    /// Of our peers' regions.
    mappings: Quota,
    known: Mutex<Known>,
}

impl Fabric {
    /// `wire` asks for packets with everyone.
    pub fn join(service: Service, wire: bool, diag: Arc<Diagnostics>) -> Result<Arc<Fabric>> {
        let (joined, mut fds) = service.call_with_fds(&Join {}, &[]).inspect_err(|&errno| {
            if errno == Errno::USERS {
                diag.log
                    .print(format_args!("the fabric already has its {MAX_PROCESSES} processes"));
            }
        })?;
        let inbox = fds.pop().ok_or(Errno::PROTO)?;
        let segment = Arc::new(Segment::open(joined.process as u8, fds)?);
        let keys = Arc::new(Keys::new(segment.clone())?);
        enable_reader_slots(&segment);
        reach::describe_self(&segment, wire);
        // SAFETY: `grace_period` covers every sender in our own segment.
        let own =
            unsafe { Peer::new(AddressSpace::own(keys.clone()), &segment, wire, diag.log.clone()) };
        let (links, is_networked) = (Links::new(inbox, &diag)?, joined.networked != 0);
        let (devices, (ports, peers, mappings, known)) = (joined.devices, Default::default());
        Ok(Arc::new(Fabric {
            service,
            segment,
            keys,
            own,
            links,
            patience: Default::default(),
            diag,
            is_networked,
            model: if joined.efa != 0 { Model::Efa } else { Model::Softhca },
            job_keys: JobKeys::default(),
            ports,
            devices,
            peers,
            mappings,
            known,
        }))
    }

    pub fn count(&self, counter: Counter, amount: usize) {
        self.segment.header().count(counter, amount);
    }

    /// As `count`, and for the device that `link` belongs to, if any.
    pub fn count_for(&self, link: &Link, counter: Counter, amount: usize) {
        match link.device.filter(|_| amount > 0) {
            Some(device) => self.segment.header().count_on(device, counter, amount),
            None => self.count(counter, amount),
        }
    }

    pub fn each_port(&self, visit: impl Fn(&Port)) {
        self.ports.lock().iter().filter_map(Weak::upgrade).for_each(|port| visit(&port));
    }

    /// A peer stays while one of our threads is inside it, for `own_visits` to find.
    pub fn forget_the_dead(&self) {
        const VISIT_WAIT: Duration = Duration::from_millis(10);
        self.peers.lock().retain(|_, peer| {
            let mut inside = GracePeriod::default();
            inside.include(peer.segment(), self.own.sender);
            peer.segment().is_alive() || !inside.wait_for(VISIT_WAIT)
        });
        self.links.forget_the_dead();
    }

    /// Covers everyone who may be using our memory: senders that are in our process, and our own
    /// threads that are in others.
    pub fn grace_period(&self) -> GracePeriod {
        self.own_visits(GracePeriod::of_senders(&self.segment))
    }

    /// Adds our own threads that are in other processes.
    pub fn own_visits(&self, mut grace: GracePeriod) -> GracePeriod {
        self.peers.lock().values().for_each(|peer| grace.include(peer.segment(), self.own.sender));
        grace
    }

    /// Acquire: the service makes a change before it counts it.
    pub fn changes(&self) -> u32 {
        self.segment.header().process.changes.load(Acquire)
    }

    fn known(&self) -> parking_lot::MutexGuard<'_, Known> {
        let (changes, mut known) = (self.changes(), self.known.lock());
        if known.changes != changes || known.groups.len() > 4096 {
            *known = Known { changes, ..Known::default() };
        }
        known
    }

    /// The GID table of each of the fabric's devices.
    pub fn gid_tables(&self) -> Result<GidTables> {
        let ask = |device| self.service.call(&QueryGids { device }).map(|table| table.gids);
        Ok(match &mut self.known().gid_tables {
            Some(tables) => tables.clone(),
            unknown => unknown.insert((0..self.devices).map(ask).collect::<Result<_>>()?).clone(),
        })
    }

    /// Gives ESRCH if there is no such process.
    pub fn peer(&self, process: u8) -> Result<Arc<Peer>> {
        // Nobody would wait for the guards of a process that has left, or is about to.
        require(self.segment.is_alive() && descriptor::is_open(self.service.socket()), Errno::IO)?;
        let mapped =
            || self.peers.lock().get(&process).filter(|peer| peer.segment().is_alive()).cloned();
        if let Some(peer) = (process == self.own.sender).then(|| self.own.clone()).or_else(mapped) {
            return Ok(peer);
        }
        let _uncancellable = signals::defer_cancellation();
        // This lock also keeps two threads from making a peer each.
        let mut known = self.known();
        if let Some(peer) = mapped() {
            return Ok(peer);
        }
        require(!known.absent.contains(&process), Errno::SRCH)?;
        let found = self.service.call_with_fds(&FindProcess { process: process.into() }, &[]);
        known.absent.extend(matches!(found, Err(Errno::SRCH | Errno::IO)).then_some(process));
        let segment = Arc::new(Segment::open(process, found?.1)?);
        let (thread, needs_packets) = reach::probe(&self.segment, &segment);
        let space = AddressSpace::of_peer(segment, thread, self.mappings.clone());
        // SAFETY: `own_visits` finds it in `peers`. One that has died admits nobody.
        let peer = unsafe { Peer::new(space, &self.segment, needs_packets, self.diag.log.clone()) };
        if peer.segment().is_alive() {
            self.peers.lock().insert(process, peer.clone());
        }
        Ok(peer)
    }

    pub fn members(&self, group: &Gid) -> Arc<[Qpn]> {
        let ask = || match self.service.call(&QueryGroup { group: *group }) {
            Ok(found) => found.qpns.iter().take(found.len as usize).copied().collect(),
            Err(_) => Arc::default(),
        };
        self.known().groups.entry(*group).or_insert_with(ask).clone()
    }

    /// The process that answers the packets of an XRC receive QP in this fabric.
    pub fn responder_of(&self, qpn: Qpn) -> u8 {
        let found = self.service.call(&FindResponder { qpn });
        found.map_or(qpn.process(), |found| found.process as u8)
    }

    /// Has the holders of an XRC receive QP look at its state.
    pub fn notify_holders(&self, qpn: Option<Qpn>) {
        qpn.map(|qpn| self.service.call(&NotifyHolders { qpn }));
    }
}
