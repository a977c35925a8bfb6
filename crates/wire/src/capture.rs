//! A pcapng file to which any number of processes append their packets, each with one write.
//!
//! A sender records all that it sends. A receiver records a packet only if its sender does not
//! write to the same file, which senders show by locking a byte that stands for the flow.

use rustix::fd::{AsFd, AsRawFd, OwnedFd};
use rustix::fs::{self, FileType, FlockOperation, Mode, OFlags};
use rustix::io::{self, Errno, IoSlice, Result};
use rustix::time::{ClockId, clock_gettime};
use softhca_types::Route;
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZero;
use std::path::Path;
use zerocopy::IntoBytes;

/// A section header, and one interface of bare IP packets that are timed in nanoseconds.
const HEAD: [&[u32]; 2] = [
    &[0x0a0d_0d0a, 28, 0x1a2b_3c4d, 1, !0, !0, 28],
    &[1, 32, LINKTYPE_RAW, 0, 1 << 16 | OPTION_RESOLUTION, 9, 0, 32],
];
const LINKTYPE_RAW: u32 = 101;
const OPTION_RESOLUTION: u32 = 9;
const PACKET_BLOCK: u32 = 6;
/// Shown for a hop limit that is left to the system.
const USUAL_HOP_LIMIT: u8 = 64;
const MAX_FLOWS: usize = 1 << 16;

/// Empties the file or makes it, unless a running program is writing to it.
pub fn begin(path: &Path) -> Result<()> {
    // It will hold keys and data, so it is private.
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NOCTTY;
    let file = fs::open(path, flags, Mode::RUSR | Mode::WUSR)?;
    check(&file)?;
    if fs::flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
        return Ok(());
    }
    // In this order the file is valid throughout, as a service may still be writing.
    let head: Vec<u8> = HEAD.concat().into_iter().flat_map(u32::to_le_bytes).collect();
    io::pwrite(&file, &head, 0)?;
    fs::ftruncate(&file, head.len() as u64)
}

/// Keeps an open file from being emptied. It is begun here if its variable was set by hand.
pub fn join(file: OwnedFd, path: &Path) -> Result<OwnedFd> {
    check(&file)?;
    let mut start = [0; 4];
    io::pread(&file, &mut start, 0)?;
    if u32::from_le_bytes(start) != HEAD[0][0] {
        begin(path)?;
    }
    // A file system without locks can still be written to.
    let _ = io::retry_on_intr(|| fs::flock(&file, FlockOperation::LockShared));
    Ok(file)
}

/// Writes to a pipe could be mixed up, and could block. Returns what identifies the file.
pub fn check(file: &OwnedFd) -> Result<[u64; 2]> {
    let found = fs::fstat(file)?;
    let is_file = FileType::from_raw_mode(found.st_mode).is_file();
    if is_file { Ok([found.st_dev, found.st_ino]) } else { Err(Errno::SPIPE) }
}

/// The offset that stands for the addresses and the QP numbers of a packet.
fn flow(route: &Route, packet: &[u8]) -> i64 {
    let is_datagram = packet.first().is_some_and(|opcode| opcode & 0xe0 == 0x60);
    let qpns = [packet.get(5..8), packet.get(17..20).filter(|_| is_datagram)];
    let mut hasher = DefaultHasher::new();
    (route.source, route.destination, qpns).hash(&mut hasher);
    (hasher.finish() >> 2) as i64
}

pub struct Capture<F> {
    file: F,
    /// The flows that are known to be recorded by their senders.
    flows: HashSet<i64>,
}

impl<F: AsFd> Capture<F> {
    pub fn new(file: F) -> Self {
        Capture { file, flows: HashSet::new() }
    }

    /// Sets or tests a lock, and returns the kind that the kernel leaves in the request.
    fn lock(&self, command: libc::c_int, kind: libc::c_int, offset: i64) -> Option<libc::c_int> {
        // SAFETY: zeros are a valid request, and the kernel touches nothing else.
        unsafe {
            let mut lock: libc::flock = std::mem::zeroed();
            (lock.l_type, lock.l_start, lock.l_len) = (kind as _, offset, 1);
            let failed = libc::fcntl(self.file.as_fd().as_raw_fd(), command, &mut lock);
            (failed == 0).then_some(lock.l_type.into())
        }
    }

    fn remember(&mut self, flow: i64) -> bool {
        if self.flows.len() >= MAX_FLOWS {
            self.flows.clear();
        }
        self.flows.insert(flow)
    }

    /// Call it before the packet goes, so that no answer comes before it in the file.
    pub fn sending(&mut self, route: &Route, packet: &[u8]) -> Result<()> {
        let flow = flow(route, packet);
        if self.remember(flow) {
            self.lock(libc::F_OFD_SETLK, libc::F_RDLCK, flow);
        }
        self.write(route, 0, packet)
    }

    /// `index` is the packet's place in the datagram that brought it.
    pub fn received(&mut self, route: &Route, index: usize, packet: &[u8]) -> Result<()> {
        let flow = flow(route, packet);
        if self.flows.contains(&flow)
            || self.lock(libc::F_OFD_GETLK, libc::F_WRLCK, flow) == Some(libc::F_RDLCK)
        {
            self.remember(flow);
            return Ok(());
        }
        self.write(route, index as u16, packet)
    }

    fn write(&self, route: &Route, id: u16, packet: &[u8]) -> Result<()> {
        let route = Route {
            hop_limit: NonZero::new(route.hop_limit).map_or(USUAL_HOP_LIMIT, u8::from),
            ..*route
        };
        let (ip, udp) = (route.ip_header(packet.len(), id, 0), route.udp_header(packet));
        let ip = &ip[if route.ipv4_ends().is_some() { 20 } else { 0 }..];
        let len = (ip.len() + udp.len() + packet.len()) as u32;
        let (padded, now) = (len.next_multiple_of(4), clock_gettime(ClockId::Realtime));
        let (total, time) = (32 + padded, now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64);
        let start = [PACKET_BLOCK, total, 0, (time >> 32) as u32, time as u32, len, len];
        let (start, end) = (start.map(u32::to_le), total.to_le_bytes());
        let padding = &[0; 3][..(padded - len) as usize];
        let parts = [start.as_bytes(), ip, &udp, packet, padding, &end].map(IoSlice::new);
        let written = io::retry_on_intr(|| io::writev(&self.file, &parts))?;
        if written == total as usize { Ok(()) } else { Err(Errno::NOSPC) }
    }
}
