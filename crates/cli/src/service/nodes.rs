//! The processes of a fabric: their ids and segments.

use anyhow::ensure;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair, sockopt};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use softhca_control::limits::MAX_PROCESSES;
use softhca_control::mapping::Mapping;
use softhca_control::sealed::Sealed;
use softhca_control::segment::{
    self, COUNTER_NAMES, Counter, MappedHeader, Qpn, RECORD_WORDS, notice,
};
use softhca_control::{VERSION, cards};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

pub struct Node {
    /// What a peer needs: the segment, the wake-up eventfd and the way into the inbox.
    pub fds: [Rc<OwnedFd>; 3],
    header: MappedHeader,
    left: bool,
}

impl Node {
    /// Whether its progress thread still runs in process `pid`, which is 0 if we cannot name it.
    pub fn is_alive_in(&self, pid: i32) -> bool {
        let thread = self.header.gate.life.load(SeqCst) & libc::FUTEX_TID_MASK;
        let same_namespace = self.header.gate.pid.load(Relaxed) == pid as u32;
        // SAFETY: signal 0 sends nothing. It tells a damaged word from a real thread.
        let exists = |thread: u32| unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, 0) } == 0;
        thread != 0 && (pid == 0 || exists(if same_namespace { thread } else { pid as u32 }))
    }

    pub fn notify(&self, notices: u32) {
        // Release: the node must see the change that it is told about.
        self.header.notices.fetch_or(notices, Release);
        segment::wake(&self.fds[1]);
    }
}

pub type Counters = [u64; COUNTER_NAMES.len()];

fn plus(sum: Counters, node: &Node) -> Counters {
    std::array::from_fn(|at| sum[at].saturating_add(node.header.counters[at].load(Relaxed)))
}

pub struct Nodes {
    nodes: BTreeMap<u8, Node>,
    last_id: u32,
    segment_size: u64,
    /// Those of the service itself, and of the nodes that have left.
    pub counters: Counters,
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
        // On a network the ids are part of numbers that should be hard to guess.
        let last_id = RandomState::new().hash_one(0) as u32 % MAX_PROCESSES;
        let (nodes, counters) = Default::default();
        Ok(Nodes { nodes, last_id, segment_size, counters })
    }

    pub fn get(&self, id: u32) -> Option<&Node> {
        self.nodes.get(&id.try_into().ok()?)
    }

    /// Returns the new node's id and its inbox.
    pub fn join(&mut self) -> Result<(u8, OwnedFd)> {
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
        let (inbox, way_in) =
            socketpair(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::NONBLOCK, None)?;
        let _ = sockopt::set_socket_send_buffer_size(&way_in, softhca_wire::socket::BUFFER_SIZE);
        let fds = [file, eventfd(0, EventfdFlags::NONBLOCK)?, way_in].map(Rc::new);
        self.nodes.insert(id, Node { fds, header, left: false });
        self.last_id = id.into();
        self.announce_change(0);
        Ok((id, inbox))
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

    pub fn write_slot(&self, qpn: Qpn, record: &[u8; 8 * RECORD_WORDS]) -> Result<()> {
        let node = self.nodes.get(&qpn.node()).ok_or(Errno::INVAL)?;
        let (offset, page) = (segment::slot_offset(self.segment_size, qpn.index()), page_size());
        let skip = offset as usize % page;
        let mapping = Mapping::shared(&node.fds[0], offset - skip as u64, page)?;
        // SAFETY: a slot lies inside one page of the segment, and starts with its record.
        unsafe { &*mapping.start().add(skip).cast::<Sealed<RECORD_WORDS>>() }.write(record);
        Ok(())
    }

    /// Takes a QP out of its node's table.
    pub fn clear_slot(&self, qpn: Qpn) {
        if let Some(node) = self.nodes.get(&qpn.node()) {
            let offset = segment::slot_offset(self.segment_size, qpn.index());
            let _ = rustix::io::pwrite(&node.fds[0], &[0; 8], offset);
        }
    }

    /// Drops the nodes that have left, unless `needed` says otherwise.
    pub fn reap(&mut self, needed: impl Fn(u8) -> bool) {
        self.nodes.retain(|&id, node| {
            let keep = !node.left || needed(id);
            if !keep {
                self.counters = plus(self.counters, node);
                let bytes = &mut self.counters[Counter::Bytes as usize];
                *bytes = bytes
                    .saturating_add(cards::bytes_moved(node.fds[0].as_fd(), self.segment_size));
            }
            keep
        });
    }

    /// Makes every node forget what it has learnt of the fabric, and wakes it for any `notices`.
    pub fn announce_change(&self, notices: u32) {
        for node in self.nodes.values() {
            // Release: the change has been made.
            node.header.gate.changes.fetch_add(1, Release);
            if notices != 0 {
                node.notify(notices);
            }
        }
    }

    pub fn set_port_down(&self, down: bool) {
        self.nodes.values().for_each(|node| node.header.gate.set_port_down(down));
    }

    pub fn count(&self) -> u32 {
        self.nodes.values().filter(|node| !node.left).count() as u32
    }

    pub fn total_counters(&self) -> Counters {
        self.nodes.values().fold(self.counters, plus)
    }
}
