//! The processes of a fabric: their ids and segments.

use crate::usage::{self, Usage};
use anyhow::ensure;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair, sockopt};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use softhca_shm::FILE_NAME;
use softhca_shm::{
    FULL_SIZE, MIN_SIZE, QpContext, SegmentHeader, Shared, notice, qp_context_offset, scan,
    wake_thread,
};
use softhca_types::limits::{MAX_PROCESSES, RECORD_WORDS};
use softhca_types::{COUNTER_NAMES, Counter, Qpn, VERSION};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

pub struct Process {
    /// What a peer needs: the segment, the wake-up eventfd and the way into the inbox.
    pub fds: [Rc<OwnedFd>; 3],
    pub header: Shared<SegmentHeader>,
    segment_size: u64,
    pub left: bool,
}

impl Process {
    /// Whether its progress thread still runs in process `pid`, which is 0 if we cannot name it.
    pub fn is_alive_in(&self, pid: i32) -> bool {
        let thread = self.header.process.liveness.load(SeqCst) & libc::FUTEX_TID_MASK;
        let same_namespace = self.header.process.pid.load(Relaxed) == pid as u32;
        // This tells a damaged word from a real thread.
        let exists = |thread| softhca_os::liveness::thread_exists(pid, thread);
        thread != 0 && (pid == 0 || exists(if same_namespace { thread } else { pid as u32 }))
    }

    pub fn qp_contexts(&self) -> impl Iterator<Item = (u16, QpContext)> {
        scan::qp_contexts(self.fds[0].as_fd(), self.segment_size)
    }

    pub fn notify(&self, notices: u32) {
        // Release: the process must see the change that it is told about.
        self.header.notices.fetch_or(notices, Release);
        wake_thread(&self.fds[1]);
    }
}

pub type Counters = [u64; COUNTER_NAMES.len()];

fn plus(sum: Counters, process: &Process) -> Counters {
    std::array::from_fn(|at| sum[at].saturating_add(process.header.counters[at].load(Relaxed)))
}

pub struct Processes {
    processes: BTreeMap<u8, Process>,
    last_id: u32,
    segment_size: u64,
    /// Those of the service itself, and of the processes that have left.
    pub counters: Counters,
    /// The same for each device.
    pub past_usage: Vec<Usage>,
}

impl Processes {
    pub fn new(devices: usize) -> anyhow::Result<Processes> {
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        ensure!(
            limit >= MIN_SIZE,
            "the file size limit (ulimit -f) also limits shared memory, and must be at least {} MiB",
            MIN_SIZE >> 20
        );
        let segment_size = FULL_SIZE.min(1 << limit.ilog2());
        // On a network the ids are part of numbers that should be hard to guess.
        let last_id = RandomState::new().hash_one(0) as u32 % MAX_PROCESSES;
        let (processes, counters) = Default::default();
        let past_usage = vec![Usage::default(); devices];
        Ok(Processes { processes, last_id, segment_size, counters, past_usage })
    }

    pub fn iter(&self) -> impl Iterator<Item = (u8, &Process)> {
        self.processes.iter().map(|(&id, process)| (id, process))
    }

    pub fn get(&self, id: u32) -> Option<&Process> {
        self.processes.get(&id.try_into().ok()?)
    }

    /// Returns the new process's id and its inbox.
    pub fn join(&mut self) -> Result<(u8, OwnedFd)> {
        // In rotation, so that a dead process's QP numbers stay unused for as long as they can.
        let id = (0..MAX_PROCESSES)
            .map(|step| ((self.last_id + step) % MAX_PROCESSES + 1) as u8)
            .find(|id| !self.processes.contains_key(id))
            .ok_or(Errno::USERS)?;
        let file = fs::memfd_create(FILE_NAME, MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, self.segment_size)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let header = SegmentHeader::map(&file)?;
        header.process.version.store(VERSION, Relaxed);
        let (inbox, way_in) =
            socketpair(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::NONBLOCK, None)?;
        let _ = sockopt::set_socket_send_buffer_size(&way_in, softhca_wire::socket::BUFFER_SIZE);
        let fds = [file, eventfd(0, EventfdFlags::NONBLOCK)?, way_in].map(Rc::new);
        self.processes
            .insert(id, Process { fds, header, segment_size: self.segment_size, left: false });
        self.last_id = id.into();
        self.announce_change(0);
        Ok((id, inbox))
    }

    /// Tells the peers of a process whose threads have all stopped using the device.
    pub fn leave(&mut self, id: u8) {
        let Some(gone) = self.processes.get_mut(&id) else { return };
        gone.left = true;
        gone.header.process.liveness.store(0, SeqCst);
        let gone = &self.processes[&id];
        for (&other_id, other) in &self.processes {
            if other.header.senders.contains(id) || gone.header.senders.contains(other_id) {
                other.header.forget_sender(id);
                other.notify(notice::PEER_LEFT);
            }
        }
    }

    pub fn write_qp_record(&self, qpn: Qpn, record: &[u8; 8 * RECORD_WORDS]) -> Result<()> {
        let process = self.processes.get(&qpn.process()).ok_or(Errno::INVAL)?;
        let (offset, page) = (qp_context_offset(self.segment_size, qpn.index()), page_size());
        let skip = offset as usize % page;
        let page = offset - skip as u64..offset - skip as u64 + page as u64;
        Shared::<[QpContext]>::of_file(&process.fds[0], page)?[skip / size_of::<QpContext>()]
            .record
            .write(record);
        Ok(())
    }

    /// Takes a QP out of its process's table.
    pub fn clear_qp_record(&self, qpn: Qpn) {
        if let Some(process) = self.processes.get(&qpn.process()) {
            let offset = qp_context_offset(self.segment_size, qpn.index());
            let _ = rustix::io::pwrite(&process.fds[0], &[0; 8], offset);
        }
    }

    /// Drops the processes that have left, unless `needed` says otherwise.
    pub fn reap(&mut self, needed: impl Fn(u8) -> bool) {
        self.processes.retain(|&id, process| {
            let keep = !process.left || needed(id);
            if !keep {
                self.counters = plus(self.counters, process);
                usage::add_process(&mut self.past_usage, process);
                let bytes = &mut self.counters[Counter::Bytes as usize];
                *bytes = bytes
                    .saturating_add(scan::bytes_moved(process.fds[0].as_fd(), self.segment_size));
            }
            keep
        });
    }

    /// Makes every process forget what it has learnt of the fabric, and wakes it for any `notices`.
    pub fn announce_change(&self, notices: u32) {
        for process in self.processes.values() {
            // Release: the change has been made.
            process.header.process.changes.fetch_add(1, Release);
            if notices != 0 {
                process.notify(notices);
            }
        }
    }

    pub fn set_ports_down(&self, down: &[bool]) {
        self.processes.values().for_each(|process| process.header.process.set_ports_down(down));
    }

    /// Whether it has moved bytes, or been the target of a process that has, or of packets.
    pub fn has_traffic(&self, id: u8) -> bool {
        let has_moved = |id| {
            let file = self.processes.get(&id).map(|process| process.fds[0].as_fd());
            file.is_some_and(|file| scan::bytes_moved(file, self.segment_size) > 0)
        };
        self.processes.get(&id).is_some_and(|Process { header, .. }| {
            header.counters[Counter::PacketsReceived as usize].load(Relaxed) > 0
                || header.senders.iter().chain([id]).any(has_moved)
        })
    }

    pub fn count(&self) -> u32 {
        self.processes.values().filter(|process| !process.left).count() as u32
    }

    pub fn total_counters(&self) -> Counters {
        self.processes.values().fold(self.counters, plus)
    }
}
