//! The start of a node's segment, which the service and the node's peers also use.
//!
//! A node is a process that has a device open. Its segment is one sparse memfd, sealed against
//! shrinking, that holds everything it shares.

use crate::atomic::{AtomicU32, AtomicU64};
use crate::mapping::Mapping;
use rustix::fd::AsFd;
use rustix::io::Result;
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const FILE_NAME: &str = "softhca";
/// The size of a segment, unless RLIMIT_FSIZE makes it a smaller power of two.
pub const FULL_SIZE: u64 = 1 << 62;
pub const MIN_SIZE: u64 = 16 << 20;
pub const NODE_IDS: usize = 256;
/// How many threads of one node can be at work in another at once.
pub const MARKS: usize = 16;
/// How many more marks there are, which busy QPs keep for themselves.
pub const LEASES: usize = 16;
/// How many QPs, CQs and SRQs can ask for their owner's attention.
pub const OBJECTS: usize = 1 << 18;

/// The table of QPs and XRC SRQs starts a sixteenth of the way into a segment.
pub const SLOT_SIZE: u64 = 256;
/// The length of the sealed record that a slot starts with.
pub const RECORD_WORDS: usize = 14;
pub const MAX_KEYS: u64 = 1 << 21;
pub const KEY_SIZE: u64 = 64;

/// Where a slot is. Its first eight bytes are zero when it is empty.
pub fn slot_offset(segment_size: u64, index: u16) -> u64 {
    segment_size / 16 + u64::from(index) * SLOT_SIZE
}

/// Where the table of memory keys is.
pub fn key_area(segment_size: u64) -> Range<u64> {
    segment_size / 8..segment_size / 8 + (segment_size / 16).min(MAX_KEYS * KEY_SIZE)
}

/// Equal in processes that have the same PID and user namespaces.
pub fn namespaces() -> u64 {
    let inode = |path| rustix::fs::stat(path).map_or(0, |found| found.st_ino);
    inode(c"/proc/self/ns/pid") << 32 ^ inode(c"/proc/self/ns/user")
}

#[derive(
    Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug, FromBytes, IntoBytes, Immutable,
)]
#[repr(transparent)]
pub struct Qpn(pub u32);

impl Qpn {
    pub const MULTICAST: Qpn = Qpn(0xff_ffff);

    pub fn new(node: u8, index: u16) -> Qpn {
        Qpn(u32::from(node) << 16 | u32::from(index))
    }

    #[inline]
    pub fn node(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline]
    pub fn index(self) -> u16 {
        self.0 as u16
    }
}

impl std::fmt::Display for Qpn {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "QP {:#08x}", self.0)
    }
}

/// Gives a value its own cache line.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Line<T>(pub T);

/// The positions of the set bits of `word`.
#[inline]
pub fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        bit
    })
}

/// A set of node ids. Sequentially consistent: its users publish, then check the other side.
#[derive(FromBytes)]
#[repr(C)]
pub struct NodeSet([AtomicU64; NODE_IDS / 64]);

impl NodeSet {
    pub fn insert(&self, node: u8) {
        self.0[usize::from(node / 64)].fetch_or(1 << (node % 64), SeqCst);
    }

    pub fn remove(&self, node: u8) {
        self.0[usize::from(node / 64)].fetch_and(!(1 << (node % 64)), SeqCst);
    }

    #[inline]
    pub fn contains(&self, node: u8) -> bool {
        self.0[usize::from(node / 64)].load(SeqCst) & 1 << (node % 64) != 0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.iter().fold(0, |any, word| any | word.load(SeqCst)) == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = u8> {
        (self.0.iter().enumerate())
            .flat_map(|(at, word)| ones(word.load(SeqCst)).map(move |bit| (at * 64 + bit) as u8))
    }
}

/// What a sender checks before it touches the node's memory.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Gate {
    /// A robust futex: holds a thread id while the node lives, and the kernel clears it at death.
    pub life: AtomicU32,
    /// Raised by the service when a node joins, or a multicast group or a port changes.
    pub changes: AtomicU32,
    /// Nonzero while senders must keep out.
    barred: AtomicU64,
    pub version: AtomicU32,
    /// Scrambles the node's memory keys.
    pub key_salt: AtomicU64,
    /// Nonzero if the node was asked to use packets with everyone.
    pub wire: AtomicU32,
    /// Nonzero if the node knows that copying to or from it is denied.
    pub sealed_off: AtomicU32,
    /// As its own PID namespace knows it.
    pub pid: AtomicU32,
    /// Nonzero if the node can issue barriers in other processes, and take them from those.
    pub barriers: AtomicU32,
    pub namespaces: AtomicU64,
    /// The program's, padded with zeros.
    pub name: [AtomicU8; 16],
}

impl Gate {
    // The fields of `barred`. Each reason is a pattern, so that damage is not taken for one.
    const PAUSES: u64 = 0xffff;
    const PAUSED: (u64, u64) = (0xff_ffff << 16, 0xb5_a17d << 16);
    const PORT_DOWN: (u64, u64) = (0xff_ffff << 40, 0xd0_96e3 << 40);

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.barred.load(SeqCst) == 0
    }

    /// Whether the gate is open, or will be when the node has swapped some pages.
    pub fn opens_soon(&self) -> bool {
        [0, Gate::PAUSED.1].contains(&(self.barred.load(SeqCst) & !Gate::PAUSES))
    }

    /// Begins or ends one of any number of pauses.
    pub fn pause(&self, begins: bool) {
        let (field, pattern) = Gate::PAUSED;
        let _ = self.barred.fetch_update(SeqCst, SeqCst, |word| {
            let before = if word & field == pattern { word & Gate::PAUSES } else { 0 };
            let pauses = if begins { before + 1 } else { before.saturating_sub(1) } & Gate::PAUSES;
            Some(word & Gate::PORT_DOWN.0 | pauses | if pauses > 0 { pattern } else { 0 })
        });
    }

    /// Whether `softhca port down` is in force.
    #[inline]
    pub fn is_port_down(&self) -> bool {
        self.barred.load(SeqCst) & Gate::PORT_DOWN.0 == Gate::PORT_DOWN.1
    }

    pub fn set_port_down(&self, down: bool) {
        let (field, pattern) = Gate::PORT_DOWN;
        let change = |word| Some(word & !field | if down { pattern } else { 0 });
        let _ = self.barred.fetch_update(SeqCst, SeqCst, change);
    }
}

/// An atomic operation that the node is asked to do on a sender's behalf.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Mailbox {
    pub state: AtomicU32,
    pub words: [AtomicU64; 7],
}

/// The upper half of a mark that is set, which damage is unlikely to make. The lower half counts
/// how often it has been set.
pub const MARK_SET: u64 = 0x9d2c_5681 << 32;

#[inline]
pub fn is_set(mark: u64) -> bool {
    mark >> 32 == MARK_SET >> 32
}

/// The part of a segment that belongs to one sender.
#[derive(FromBytes)]
#[repr(C)]
pub struct Row {
    /// Set while one of the sender's threads may be touching the node's memory.
    pub marks: [Line<AtomicU64>; MARKS + LEASES],
    /// A bit for each of the last `LEASES` marks that is taken.
    pub leases: AtomicU32,
    pub mailboxes: [Mailbox; 16],
    pub pid: AtomicU32,
    /// How many senders with this id have left.
    pub generation: AtomicU32,
}

/// Reasons to wake a node's progress thread, other than one of its objects.
pub mod notice {
    pub const PEER_LEFT: u32 = 1;
    pub const MAIL: u32 = 2;
    pub const XRC_CHANGED: u32 = 4;
    pub const PORT_CHANGED: u32 = 8;
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Counter {
    PkeyViolations,
    QkeyViolations,
    PacketsSent,
    PacketsReceived,
    Retransmits,
    RnrNaks,
    Duplicates,
    OutOfSequence,
    BadIcrc,
    Malformed,
    Misaddressed,
    Dropped,
    Bytes,
}

/// In the order of `Counter`.
pub const COUNTER_NAMES: [&str; 13] = [
    "pkey_violations",
    "qkey_violations",
    "packets_sent",
    "packets_received",
    "retransmits",
    "rnr_naks",
    "duplicates",
    "out_of_sequence",
    "bad_icrc",
    "malformed",
    "misaddressed",
    "dropped",
    "bytes",
];

#[derive(FromBytes)]
#[repr(C)]
pub struct Header {
    pub gate: Gate,
    pub notices: AtomicU32,
    pub counters: [AtomicU64; COUNTER_NAMES.len()],
    /// The nodes whose rows are in use.
    pub senders: NodeSet,
    /// A bit for each word of `attention` that may be nonzero.
    attention_summary: [AtomicU64; OBJECTS / 64 / 64],
    attention: [AtomicU64; OBJECTS / 64],
    pub rows: [Row; NODE_IDS],
}

const _: () = assert!(size_of::<Header>() as u64 <= MIN_SIZE / 16);

impl Header {
    pub fn count(&self, counter: Counter, amount: usize) {
        if amount > 0 {
            self.counters[counter as usize].fetch_add(amount as u64, Relaxed);
        }
    }
    /// Asks the owner to look at one of its objects. The caller then wakes it.
    pub fn call_attention(&self, object: u32) {
        let object = object as usize % OBJECTS;
        // Release: the owner must see what made the object worth a look.
        self.attention[object / 64].fetch_or(1 << (object % 64), Release);
        self.attention_summary[object / 4096].fetch_or(1 << (object / 64 % 64), Release);
    }

    /// Takes the objects that `call_attention` named.
    pub fn take_attention(&self) -> impl Iterator<Item = u32> {
        // Acquire: pairs with `call_attention`.
        let take =
            |word: &AtomicU64| if word.load(Relaxed) == 0 { 0 } else { word.swap(0, Acquire) };
        (self.attention_summary.iter().enumerate())
            .flat_map(move |(at, word)| ones(take(word)).map(move |bit| at * 64 + bit))
            .flat_map(move |at| {
                ones(take(&self.attention[at])).map(move |bit| (at * 64 + bit) as u32)
            })
    }

    /// Lets go of whatever a sender that has left still held.
    pub fn forget_sender(&self, node: u8) {
        let row = &self.rows[usize::from(node)];
        // Release: a waiter that sees these goes on to reuse the memory.
        for mark in &row.marks {
            mark.0.store((mark.0.load(Relaxed) as u32).into(), Release);
        }
        for mailbox in &row.mailboxes {
            mailbox.state.store(0, Release);
        }
        row.leases.store(0, SeqCst);
        row.generation.fetch_add(1, SeqCst);
        self.senders.remove(node);
    }
}

/// A segment's header, mapped.
pub struct MappedHeader(Mapping);

impl MappedHeader {
    pub fn new(segment: impl AsFd) -> Result<MappedHeader> {
        Mapping::shared(segment, 0, size_of::<Header>()).map(MappedHeader)
    }
}

impl std::ops::Deref for MappedHeader {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        // SAFETY: the mapping is large enough and page-aligned, and a header is all atomics.
        unsafe { &*self.0.start().cast() }
    }
}

/// Wakes the progress thread that waits on `eventfd`.
pub fn wake(eventfd: impl AsFd) {
    // It can only fail when the counter is full, and then the thread is awake.
    let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
}
