//! What a process publishes about each of its memory keys.

use crate::header::KEY_SIZE;
use crate::seqlock::SeqLock;
use crate::shareable;
use crate::stats::RegionStats;
use softhca_os::atomic::AtomicU64;

shareable! {
    /// All that the fast path reads.
    pub struct KeyEntry {
        pub record: SeqLock<6>,
        /// Of a region's translation: 0 if it has none, `SUSPENDED`, or the checksum of its table.
        pub version: AtomicU64,
    }

    pub struct KeyContext {
        pub entry: KeyEntry,
        /// Where the translation's table is, and how many pieces it has.
        pub table: AtomicU64,
        pub pieces: AtomicU64,
        /// About how many nanoseconds senders have spent on copies that a mapping would spare.
        pub heat: AtomicU64,
        /// Where in the region the last of those was.
        pub hot_address: AtomicU64,
        pub stats: RegionStats,
    }
}

/// The region's pages are being moved, and requests for it must wait.
pub const SUSPENDED: u64 = 0x6465_646e_6570_7372;

pub static NO_KEY: KeyEntry = KeyEntry { record: SeqLock::empty(), version: AtomicU64::new(0) };

const _: () = assert!(size_of::<KeyContext>() as u64 == KEY_SIZE);
