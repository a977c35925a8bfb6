//! The device's limits and fixed properties. Counts of objects are per process.

pub const MAX_PROCESSES: u32 = 250;
pub const MAX_QP: u32 = 65_000;
pub const MAX_CQ: u32 = 65_000;
pub const MAX_SRQ: u32 = 65_000;
pub const MAX_PD: u32 = 1_000_000;
pub const MAX_MR: u32 = 1_000_000;
pub const MAX_MW: u32 = 1_000_000;
pub const MAX_AH: u32 = 1_000_000;
pub const MAX_CQE: u32 = 4_000_000;
pub const MAX_WR: u32 = 32_768;
pub const MAX_SGE: u32 = 30;
pub const MAX_INLINE: u32 = 512;
/// As many as Soft-RoCE has: perftest asks its own device for its peer's limit.
pub const MAX_RD_ATOMIC: u32 = 128;
pub const MAX_MESSAGE: u32 = 1 << 31;
/// Chosen rkeys, or the GIDs that EFA's address handles lead to.
pub const MAX_ALIASES: u32 = 16_384;
pub const MAX_JOBS: u32 = 1024;
pub const MAX_JOB_KEYS: u32 = 65_536;
/// Of one job.
pub const MAX_ADDR_ENTRIES: u32 = 1 << 20;
pub const MAX_DEVICE_MEMORY: u64 = 128 << 10;

/// Per fabric.
pub const MAX_MULTICAST_GROUPS: u32 = 1024;
pub const MAX_MULTICAST_MEMBERS: usize = 256;

/// No vendor's: IEEE assigns no OUI with the "local" bit set.
pub const VENDOR_ID: u32 = 0x02_5348;
pub const PART_ID: u32 = 0x5348;

pub const GID_TABLE_LEN: usize = 64;
/// The default partition, as a full and as a limited member.
pub const PKEYS: [u16; 2] = [0xffff, 0x7fff];
pub const PORT: u8 = 1;
pub const LID: u16 = 1;
/// `local_ca_ack_delay`.
pub const ACK_DELAY: u8 = 15;

/// The releases of rdma-core whose private layouts the provider knows.
pub const RELEASES: std::ops::RangeInclusive<u32> = 36..=65;
/// The private ABI numbers under which libibverbs can find the provider.
pub const ABI_NUMBERS: std::ops::RangeInclusive<u32> = 16..=99;

/// The length of a `QpRecord`, which the service writes without knowing what is in it.
pub const RECORD_WORDS: usize = 14;
