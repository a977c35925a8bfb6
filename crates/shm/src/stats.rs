//! What a process writes in its segment about its QPs and regions, for `softhca status`.
//!
//! The command reads the stats from the segment's file, so the process need not run. Nothing else
//! depends on them, and one that is read while it changes is only wrong until the next look.
//! So every access is relaxed.

use crate::device_stats::CopyStats;
use crate::shareable;
use softhca_os::atomic::{AtomicU32, AtomicU64};
use softhca_types::plain;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::FromBytes;

/// The first word of a receive ring's entry is this and its number, until a sender takes it.
pub const POSTED: u64 = 1 << 32;

plain! {
    /// How to count the receives that wait. The offsets and the stride are in bytes.
    struct RingFacts {
        /// Where the number of the oldest is; 0 if there is no ring.
        head: u64,
        first_entry: u64,
        stride: u32,
        entries: u32,
        depth: u32,
        is_srq: u32,
    }

    struct QpFacts {
        ring: RingFacts,
        peer_gid: [u8; 16],
        /// For an unconnected QP it is its own name.
        peer: u32,
        send_depth: u32,
        sq_psn: u32,
        device: u8,
        /// 0 if there is no QP.
        kind: u8,
        /// An `ibv_qp_state`.
        state: u8,
        /// Nonzero if the peer is outside the fabric.
        is_remote: u8,
    }

    struct RegionFacts {
        addr: u64,
        len: u64,
        /// How many of its bytes peers can map.
        mapped: u64,
        /// 0 if there is no region.
        key: u32,
        mode: AccessMode,
    }
}

shareable! {
    #[repr(align(64))]
    pub struct QpStats {
        /// Moved by the requests of every QP that has had the context, and by those before this
        /// one.
        pub(crate) bytes: AtomicU64,
        earlier_bytes: AtomicU64,
        /// Requests that have been posted and have not finished.
        pending: AtomicU32,
        sends_packets: AtomicU32,
        pub copies: CopyStats,
        facts: [AtomicU64; size_of::<QpFacts>() / 8],
    }

    pub struct RegionStats {
        facts: [AtomicU64; size_of::<RegionFacts>() / 8],
    }
}

fn store<const N: usize>(stats: &[AtomicU64; N], words: [u64; N]) {
    stats.iter().zip(words).for_each(|(shared, word)| shared.store(word, Relaxed));
}

impl QpStats {
    pub const fn empty() -> QpStats {
        QpStats {
            bytes: AtomicU64::new(0),
            earlier_bytes: AtomicU64::new(0),
            pending: AtomicU32::new(0),
            sends_packets: AtomicU32::new(0),
            copies: CopyStats::empty(),
            facts: [const { AtomicU64::new(0) }; _],
        }
    }

    pub fn set_facts(&self, facts: QpFacts) {
        store(&self.facts, zerocopy::transmute!(facts));
    }

    pub fn facts(&self) -> QpFacts {
        zerocopy::transmute!(self.facts.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Leaves them ready for the context's next QP.
    pub fn clear(&self) {
        store(&self.facts, Default::default());
        self.set_work(0, false);
        self.earlier_bytes.store(self.bytes.load(Relaxed), Relaxed);
    }

    /// A plain add: the QP is locked.
    #[inline(always)]
    pub fn add_bytes(&self, len: u64) {
        self.bytes.store(self.bytes.load(Relaxed).wrapping_add(len), Relaxed);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed).saturating_sub(self.earlier_bytes.load(Relaxed))
    }

    pub fn set_work(&self, pending: u32, sends_packets: bool) {
        self.pending.store(pending, Relaxed);
        self.sends_packets.store(sends_packets.into(), Relaxed);
    }

    pub fn work(&self) -> (u32, bool) {
        (self.pending.load(Relaxed), self.sends_packets.load(Relaxed) != 0)
    }
}

/// How peers reach the region.
impl fmt::Display for RegionFacts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.mapped > 0 { f.write_str("mapped") } else { write!(f, "copied: {}", self.mode) }
    }
}

impl RegionStats {
    pub fn facts(&self) -> RegionFacts {
        zerocopy::transmute!(self.facts.each_ref().map(|word| word.load(Relaxed)))
    }

    pub fn set(&self, facts: RegionFacts) {
        store(&self.facts, zerocopy::transmute!(facts));
    }

    pub fn clear(&self) {
        store(&self.facts, Default::default());
    }
}

/// Why peers can map a region, or why they must copy.
#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    FromBytes,
    zerocopy::IntoBytes,
    zerocopy::Immutable,
    zerocopy::KnownLayout,
)]
#[repr(C)]
pub struct AccessMode(u32);

macro_rules! access_modes {
    ($($code:literal $name:ident: $text:literal,)*) => {
        impl AccessMode {
            $(pub const $name: AccessMode = AccessMode($code);)*
        }

        impl fmt::Display for AccessMode {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(match self.0 {
                    $($code => $text,)*
                    _ => "unknown",
                })
            }
        }
    };
}

access_modes! {
    1 ALLOCATED: "the device allocated it",
    2 ADOPTED: "its pages were adopted",
    3 SHARED: "the program shares it",
    4 ON_DEMAND: "it is registered on demand",
    5 NULL: "the null region has no memory",
    6 ADOPTION_OFF: "--adopt=never",
    7 NO_PRELOAD: "the preload is missing",
    8 CHECKER: "valgrind or a sanitizer is in use",
    9 COLD: "it has not been copied enough to be worth adopting",
    10 NOT_ANONYMOUS: "it is not anonymous memory",
    11 PROTECTED: "it is not plain read-write memory",
    12 STACK: "it is the caller's stack or thread data",
    13 LOCKED: "its pages are locked",
    14 PINNED_IO: "AIO, io_uring, VFIO, a GPU or a real RDMA device is in use",
    15 ADVISED: "it is marked MADV_WIPEONFORK or MADV_MERGEABLE",
    16 TOO_MANY: "too many regions are adopted",
    17 WATCHED: "userfaultfd watches it",
    18 NAMELESS: "it is shared memory that peers cannot open",
    19 MOVED: "the program has unmapped, moved or protected its pages",
    20 PEER_STOPPED: "a peer was stopped inside a copy",
    21 NO_RESOURCES: "the system refused a step of adoption",
    22 PTRACE_DENIED: "ptrace is denied, so the program's threads cannot be paused",
    23 TRACED: "a debugger or strace is attached, so the program's threads cannot be paused",
    24 THREAD_BUSY: "a thread is in a system call that a pause would disturb",
    25 HOOKS_BYPASSED: "another library, such as UCX in reloc mode, takes madvise past the preload",
    26 GUEST: "it is a guest's memory",
}
