//! Reads a process's part of the report from its segment. The process takes no part, and nothing
//! that it has written is trusted.

use super::report::{Peer, Process, Qp, Queue, Region, address_of};
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::{Errno, Result, pread};
use softhca_abi::*;
use softhca_control::fabric::DEVICE_PREFIX;
use softhca_shm::ProcessHeader;
use softhca_shm::stats::{POSTED, RegionFacts, RingFacts};
use softhca_shm::{Checksum, QpContext, XRC_SRQ, namespaces, scan};
use softhca_types::limits::MAX_WR;
use softhca_types::{QpType, Qpn};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::FromBytes;

const STATES: [&str; 7] = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];

pub struct Segment {
    id: u8,
    file: OwnedFd,
    size: u64,
    process: ProcessHeader,
}

fn read<T: FromBytes>(file: &OwnedFd, offset: u64) -> Option<T> {
    let mut bytes = vec![0; size_of::<T>()];
    pread(file, &mut bytes, offset).ok()?;
    T::read_from_bytes(&bytes).ok()
}

impl Segment {
    /// Takes the descriptors that the service sends for a process.
    pub fn open(id: u8, fds: Vec<OwnedFd>) -> Result<Segment> {
        let file = fds.into_iter().next().ok_or(Errno::PROTO)?;
        let size = rustix::fs::fstat(&file)?.st_size as u64;
        Ok(Segment { id, process: read(&file, 0).ok_or(Errno::PROTO)?, file, size })
    }

    /// `None` while it is still joining.
    pub fn process(&self) -> Option<Process> {
        let pid = Some(self.process.pid.load(Relaxed)).filter(|&pid| pid != 0)?;
        let name: Vec<u8> = self.process.name.iter().map(|byte| byte.load(Relaxed)).collect();
        let (file, mut rings) = (self.file.as_fd(), BTreeMap::new());
        let contexts = scan::qp_contexts(file, self.size);
        Some(Process {
            pid,
            name: name.split(|&byte| byte == 0).next()?.escape_ascii().to_string(),
            state: self.state(pid),
            bytes: scan::bytes_moved(file, self.size),
            qps: contexts
                .filter_map(|(index, context)| self.qp(index, &context, &mut rings))
                .collect(),
            regions: scan::regions(file, self.size).map(|facts| self.region(facts)).collect(),
        })
    }

    fn state(&self, pid: u32) -> &'static str {
        // The same number in another PID namespace is someone else.
        let is_ours = self.process.namespaces.load(Relaxed) == namespaces();
        let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        match stat.rsplit(|&byte| byte == b')').next() {
            _ if !self.process.is_alive() => "gone",
            Some([b' ', b'T' | b't', ..]) if is_ours => "stopped",
            _ => "running",
        }
    }

    fn waiting_receives(&self, ring: &RingFacts) -> u32 {
        let word = |offset| read::<u64>(&self.file, offset).unwrap_or(0);
        let head = word(ring.head) as u32;
        let is_posted = |number: &u32| {
            let index = number & ring.entries.wrapping_sub(1);
            let offset = ring.first_entry.wrapping_add(u64::from(index) * u64::from(ring.stride));
            word(offset) == POSTED | u64::from(*number)
        };
        let numbers = (0..ring.depth.min(MAX_WR)).map(|step| head.wrapping_add(step));
        numbers.take_while(is_posted).count() as u32
    }

    /// `rings` remembers the counts, as thousands of QPs may share a ring.
    fn qp(&self, index: u16, context: &QpContext, rings: &mut BTreeMap<u64, u32>) -> Option<Qp> {
        let (facts, (pending, sends_packets)) = (context.stats.facts(), context.stats.work());
        let (kind, sends, is_connected) = match facts.kind.into() {
            IBV_QPT_RC => ("RC", true, true),
            IBV_QPT_UC => ("UC", true, true),
            IBV_QPT_UD => ("UD", true, false),
            _ if facts.kind == QpType::EfaUd as u8 => ("UD", true, false),
            _ if facts.kind == QpType::Srd as u8 => ("SRD", true, false),
            _ if facts.kind == QpType::Ru as u8 => ("RU", true, false),
            IBV_QPT_XRC_SEND => ("XRC_SEND", true, true),
            // These two end with their record, which the service may be the one to clear.
            _ if context.record.checksum() == Checksum::EMPTY => return None,
            IBV_QPT_XRC_RECV => ("XRC_RECV", false, true),
            _ if facts.kind == XRC_SRQ => ("XRC_SRQ", false, false),
            _ => return None,
        };
        let ring = facts.ring;
        Some(Qp {
            qpn: match QpType::from_repr(facts.kind) {
                Some(kind) if kind.is_unconnected() => facts.peer,
                _ => Qpn::new(self.id, index).0,
            },
            device: format!("{DEVICE_PREFIX}{}", facts.device),
            kind,
            state: match facts.kind {
                XRC_SRQ => None,
                // Its owner may not have run since.
                _ if context.state().has_failed() => Some("ERR"),
                _ => STATES.get(usize::from(facts.state)).copied(),
            },
            peer: (is_connected && facts.peer != 0).then(|| Peer {
                qpn: facts.peer,
                address: (facts.is_remote != 0).then(|| address_of(facts.peer_gid)),
                pid: None,
            }),
            sends_packets,
            sends: sends.then_some(Queue { waiting: pending, depth: facts.send_depth }),
            receives: (ring.head != 0).then(|| Queue {
                waiting: *rings.entry(ring.head).or_insert_with(|| self.waiting_receives(&ring)),
                depth: ring.depth,
            }),
            srq: ring.is_srq != 0,
            bytes: context.stats.bytes(),
        })
    }

    fn region(&self, facts: RegionFacts) -> Region {
        let (way, reason, mapped_bytes) = if self.process.wire.load(Relaxed) != 0 {
            ("packets", "--wire".into(), 0)
        } else if self.process.denies_copies.load(Relaxed) != 0 {
            ("packets", "copying to and from the process is denied".into(), 0)
        } else {
            let way = if facts.mapped > 0 { "mapped" } else { "copied" };
            (way, facts.mode.to_string(), facts.mapped)
        };
        Region { key: facts.key, address: facts.addr, length: facts.len, way, reason, mapped_bytes }
    }
}
