//! The processes of a fabric: their ids and segments.

use anyhow::ensure;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fd::OwnedFd;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, getrlimit};
use softhca_control::VERSION;
use softhca_control::limits::MAX_PROCESSES;
use softhca_control::segment::{self, MappedHeader, Qpn, notice};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

pub struct Node {
    pub pid: i32,
    pub segment: Rc<OwnedFd>,
    pub wake: Rc<OwnedFd>,
    header: MappedHeader,
    left: bool,
}

impl Node {
    pub fn notify(&self, notices: u32) {
        // Release: the node must see the change that it is told about.
        self.header.notices.fetch_or(notices, Release);
        segment::wake(&self.wake);
    }
}

/// Packets dropped for a bad P_Key or Q_Key.
#[derive(Clone, Copy, Default)]
pub struct Violations {
    pub pkey: u32,
    pub qkey: u32,
}

impl Violations {
    fn plus(self, node: &Node) -> Violations {
        Violations {
            pkey: self.pkey.saturating_add(node.header.pkey_violations.load(Relaxed)),
            qkey: self.qkey.saturating_add(node.header.qkey_violations.load(Relaxed)),
        }
    }
}

pub struct Nodes {
    nodes: BTreeMap<u8, Node>,
    last_id: u32,
    segment_size: u64,
    past_violations: Violations,
}

impl Nodes {
    pub fn new() -> anyhow::Result<Nodes> {
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        ensure!(
            limit >= segment::MIN_SIZE,
            "the file size limit (ulimit -f) also limits shared memory, and must be at least {} MiB",
            segment::MIN_SIZE >> 20
        );
        let segment_size = segment::FULL_SIZE.min(1 << limit.ilog2());
        Ok(Nodes {
            nodes: BTreeMap::new(),
            last_id: 0,
            segment_size,
            past_violations: Violations::default(),
        })
    }

    pub fn get(&self, id: u32) -> Option<&Node> {
        self.nodes.get(&id.try_into().ok()?)
    }

    pub fn join(&mut self, pid: i32) -> Result<u8> {
        // In rotation, so that a dead process's QP numbers stay unused for as long as they can.
        let id = (0..MAX_PROCESSES)
            .map(|step| ((self.last_id + step) % MAX_PROCESSES + 1) as u8)
            .find(|id| !self.nodes.contains_key(id))
            .ok_or(Errno::USERS)?;
        let file = fs::memfd_create(segment::FILE_NAME, MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, self.segment_size)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let header = MappedHeader::new(&file)?;
        header.gate.version.store(VERSION, Relaxed);
        let wake = Rc::new(eventfd(0, EventfdFlags::NONBLOCK)?);
        self.nodes.insert(id, Node { pid, segment: Rc::new(file), wake, header, left: false });
        self.last_id = id.into();
        Ok(id)
    }

    /// Tells the peers of a node whose threads have all stopped using the device.
    pub fn leave(&mut self, id: u8) {
        let Some(gone) = self.nodes.get_mut(&id) else { return };
        gone.left = true;
        gone.header.gate.life.store(0, SeqCst);
        let gone = &self.nodes[&id];
        for (&other_id, other) in &self.nodes {
            if other.header.senders.contains(id) || gone.header.senders.contains(other_id) {
                other.header.forget_sender(id);
                other.notify(notice::PEER_LEFT);
            }
        }
    }

    /// Takes a QP out of its node's table.
    pub fn clear_slot(&self, qpn: Qpn) {
        if let Some(node) = self.nodes.get(&qpn.node()) {
            let offset = segment::slot_offset(self.segment_size, qpn.index());
            let _ = rustix::io::pwrite(&node.segment, &[0; 8], offset);
        }
    }

    /// Drops the nodes that have left, unless `needed` says otherwise.
    pub fn reap(&mut self, needed: impl Fn(u8) -> bool) {
        self.nodes.retain(|&id, node| {
            let keep = !node.left || needed(id);
            if !keep {
                self.past_violations = self.past_violations.plus(node);
            }
            keep
        });
    }

    pub fn announce_groups(&self) {
        for node in self.nodes.values() {
            // Relaxed: the members themselves are fetched by a command.
            node.header.gate.groups.fetch_add(1, Relaxed);
        }
    }

    pub fn violations(&self) -> Violations {
        self.nodes.values().fold(self.past_violations, Violations::plus)
    }
}
