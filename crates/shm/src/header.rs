//! The start of a process's segment, which the service and the process's peers also use.
//!
//! Each process that has a device open has one segment: a sparse memfd, sealed against
//! shrinking, that holds everything it shares.

use crate::device_stats::{DeviceStats, MAX_DEVICES};
use crate::shareable;
use crate::shared::Shared;
use rustix::fd::AsFd;
use rustix::io::Errno;
use softhca_os::atomic::{AtomicU32, AtomicU64};
use softhca_os::{liveness, namespace};
use softhca_types::{COUNTER_NAMES, Counter, Result};
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

pub const FILE_NAME: &str = "softhca";
/// The size of a segment, unless RLIMIT_FSIZE makes it a smaller power of two.
pub const FULL_SIZE: u64 = 1 << 62;
pub const MIN_SIZE: u64 = 16 << 20;
pub const PROCESS_IDS: usize = 256;
/// How many threads of one process can be at work in another at once.
pub const GUARDS: usize = 16;
/// How many more guards there are, which busy QPs keep for themselves.
pub const READER_SLOTS: usize = 16;
/// How many QPs, CQs and SRQs can ask for their owner's attention.
pub const MAX_OBJECTS: usize = 1 << 18;

/// The table of QPs and XRC SRQs starts a sixteenth of the way into a segment.
pub const QP_CONTEXT_SIZE: u64 = 256;
pub const MAX_KEYS: u64 = 1 << 21;
pub const KEY_SIZE: u64 = 128;

/// Where a QP context is. Its first eight bytes are zero when it is empty.
pub fn qp_context_offset(segment_size: u64, index: u16) -> u64 {
    segment_size / 16 + u64::from(index) * QP_CONTEXT_SIZE
}

/// Where the table of memory keys is.
pub fn key_area(segment_size: u64) -> Range<u64> {
    segment_size / 8..segment_size / 8 + (segment_size / 8).min(MAX_KEYS * KEY_SIZE)
}

/// How many devices can have their ports taken down singly.
pub const SWITCHABLE_DEVICES: u32 = u32::BITS;

/// Equal in processes that have the same PID and user namespaces. 0 if the first is unknown.
pub fn namespaces() -> u64 {
    let user = namespace(c"/proc/self/ns/user").unwrap_or(0);
    namespace(c"/proc/self/ns/pid").map_or(0, |pid| pid << 32 ^ user)
}

/// The positions of the set bits of `word`.
#[inline]
fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        bit
    })
}

shareable! {
    /// A set of process ids. Sequentially consistent: its users publish, then check the other side.
    pub struct ProcessSet {
        words: [AtomicU64; PROCESS_IDS / 64],
    }
}

impl ProcessSet {
    pub fn insert(&self, process: u8) {
        self.words[usize::from(process / 64)].fetch_or(1 << (process % 64), SeqCst);
    }

    pub fn remove(&self, process: u8) {
        self.words[usize::from(process / 64)].fetch_and(!(1 << (process % 64)), SeqCst);
    }

    #[inline]
    pub fn contains(&self, process: u8) -> bool {
        self.words[usize::from(process / 64)].load(SeqCst) & 1 << (process % 64) != 0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.words.iter().fold(0, |any, word| any | word.load(SeqCst)) == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = u8> {
        (self.words.iter().enumerate())
            .flat_map(|(at, word)| ones(word.load(SeqCst)).map(move |bit| (at * 64 + bit) as u8))
    }
}

shareable! {
    /// What a sender checks before it touches the process's memory.
    #[repr(align(64))]
    pub struct ProcessHeader {
        /// A robust futex: holds a thread id while the process lives, and the kernel clears it at
        /// death.
        pub liveness: AtomicU32,
        /// Raised by the service when a process joins, or a multicast group or a port changes.
        pub changes: AtomicU32,
        /// Nonzero while senders must keep out.
        barred: AtomicU64,
        pub version: AtomicU32,
        /// Scrambles the process's memory keys.
        pub key_salt: AtomicU64,
        /// Nonzero if the process was asked to use packets with everyone.
        pub wire: AtomicU32,
        /// Nonzero if the process knows that copying to or from it is denied.
        pub denies_copies: AtomicU32,
        /// As its own PID namespace knows it.
        pub pid: AtomicU32,
        /// Nonzero if the process can issue barriers in other processes, and take them from those.
        pub barriers: AtomicU32,
        pub namespaces: AtomicU64,
        /// The program's, padded with zeros.
        pub name: [AtomicU8; 16],
        /// A bit for each device whose port is down, and above them their inverses, against damage.
        ports_down: AtomicU64,
        /// Where its table of aliases is, or 0.
        pub aliases: AtomicU64,
    }
}

impl ProcessHeader {
    // The fields of `barred`. Each reason is a pattern, so that damage is not taken for one.
    const PAUSES: u64 = 0xffff;
    const PAUSED: (u64, u64) = (0xff_ffff << 16, 0xb5_a17d << 16);
    const PORTS: u64 = 0xff_ffff << 40;
    const ALL_DOWN: u64 = 0xd0_96e3 << 40;
    const SOME_DOWN: u64 = 0x3c_5b29 << 40;

    #[inline(always)]
    pub fn is_alive(&self) -> bool {
        liveness::thread_id(&self.liveness) != 0
    }

    /// For the fast path, which cannot tell one port from another.
    #[inline(always)]
    pub fn is_wide_open(&self) -> bool {
        self.barred.load(SeqCst) == 0
    }

    fn bars(&self) -> u64 {
        let word = self.barred.load(SeqCst);
        let has_a_port = word & ProcessHeader::PORTS == ProcessHeader::SOME_DOWN;
        if has_a_port { word & !ProcessHeader::PORTS } else { word }
    }

    pub fn is_open(&self) -> bool {
        self.bars() == 0
    }

    /// Whether senders may enter, or will when the process has swapped some pages.
    pub fn opens_soon(&self) -> bool {
        [0, ProcessHeader::PAUSED.1].contains(&(self.bars() & !ProcessHeader::PAUSES))
    }

    /// Begins or ends one of any number of pauses.
    pub fn pause(&self, begins: bool) {
        let (field, pattern) = ProcessHeader::PAUSED;
        let _ = self.barred.fetch_update(SeqCst, SeqCst, |word| {
            let before = if word & field == pattern { word & ProcessHeader::PAUSES } else { 0 };
            let pauses =
                if begins { before + 1 } else { before.saturating_sub(1) } & ProcessHeader::PAUSES;
            Some(word & ProcessHeader::PORTS | pauses | if pauses > 0 { pattern } else { 0 })
        });
    }

    /// Whether `softhca port down` is in force for all devices, or for this one.
    #[inline]
    pub fn is_port_down(&self, device: Option<u32>) -> bool {
        let word = self.ports_down.load(SeqCst);
        let (bits, inverses) = (word as u32, (word >> SWITCHABLE_DEVICES) as u32);
        let bit = device.and_then(|device| 1u32.checked_shl(device)).unwrap_or(0);
        bits & bit != 0 && bits == !inverses
            || self.barred.load(SeqCst) & ProcessHeader::PORTS == ProcessHeader::ALL_DOWN
    }

    /// Takes the state of each device's port. Senders are kept out when all are down.
    pub fn set_ports_down(&self, ports: &[bool]) {
        let bits = ports.iter().rfold(0u32, |bits, &down| bits << 1 | u32::from(down));
        self.ports_down.store(u64::from(!bits) << SWITCHABLE_DEVICES | u64::from(bits), SeqCst);
        let pattern = match ports.iter().filter(|&&down| down).count() {
            0 => 0,
            count if count < ports.len() => ProcessHeader::SOME_DOWN,
            _ => ProcessHeader::ALL_DOWN,
        };
        let change = |word| Some(word & !ProcessHeader::PORTS | pattern);
        let _ = self.barred.fetch_update(SeqCst, SeqCst, change);
    }
}

shareable! {
    /// An atomic operation that the process is asked to do on a sender's behalf.
    #[repr(align(64))]
    pub struct Mailbox {
        pub state: AtomicU32,
        pub words: [AtomicU64; 7],
    }

    #[repr(align(64))]
    pub struct GuardWord {
        pub word: AtomicU64,
    }

    /// The part of a segment that belongs to one sender.
    pub struct SenderState {
        /// Set while one of the sender's threads may be touching the process's memory.
        pub guards: [GuardWord; GUARDS + READER_SLOTS],
        /// A bit for each of the last `READER_SLOTS` guards that is taken.
        pub reader_slots: AtomicU32,
        pub mailboxes: [Mailbox; 16],
        pub pid: AtomicU32,
        /// How many senders with this id have left.
        pub generation: AtomicU32,
    }
}

/// Reasons to wake a process's progress thread, other than one of its objects.
pub mod notice {
    pub const PEER_LEFT: u32 = 1;
    pub const MAIL: u32 = 2;
    pub const XRC_CHANGED: u32 = 4;
    pub const PORT_CHANGED: u32 = 8;
}

shareable! {
    pub struct SegmentHeader {
        pub process: ProcessHeader,
        pub notices: AtomicU32,
        /// The keys of regions that are copied often, or 0.
        pub hot_regions: [AtomicU32; 64],
        pub counters: [AtomicU64; COUNTER_NAMES.len()],
        /// The processes whose sender states are in use.
        pub senders: ProcessSet,
        /// A bit for each word of `interrupts` that may be nonzero.
        interrupt_summary: [AtomicU64; MAX_OBJECTS / 64 / 64],
        interrupts: [AtomicU64; MAX_OBJECTS / 64],
        pub sender_states: [SenderState; PROCESS_IDS],
        devices: [DeviceStats; MAX_DEVICES],
    }
}

const _: () = assert!(size_of::<SegmentHeader>() as u64 <= MIN_SIZE / 16);

impl SegmentHeader {
    pub fn map(segment: impl AsFd) -> Result<Shared<SegmentHeader>> {
        Shared::of_file(segment, 0..size_of::<SegmentHeader>() as u64)?
            .element(0)
            .ok_or(Errno::INVAL)
    }

    pub fn count(&self, counter: Counter, amount: usize) {
        if amount > 0 {
            self.counters[counter as usize].fetch_add(amount as u64, Relaxed);
        }
    }

    pub fn device(&self, index: u32) -> &DeviceStats {
        &self.devices[index as usize % MAX_DEVICES]
    }

    /// As `count`, where the device is known.
    pub fn count_on(&self, device: u32, counter: Counter, amount: usize) {
        self.count(counter, amount);
        self.device(device).counters[counter as usize].fetch_add(amount as u64, Relaxed);
    }

    /// Asks the owner to look at one of its objects. The caller then wakes it.
    pub fn interrupt(&self, object: u32) {
        let object = object as usize % MAX_OBJECTS;
        // Release: the owner must see what made the object worth a look.
        self.interrupts[object / 64].fetch_or(1 << (object % 64), Release);
        self.interrupt_summary[object / 4096].fetch_or(1 << (object / 64 % 64), Release);
    }

    /// Takes the objects that `interrupt` named.
    pub fn take_interrupts(&self) -> impl Iterator<Item = u32> {
        // Acquire: pairs with `interrupt`.
        let take =
            |word: &AtomicU64| if word.load(Relaxed) == 0 { 0 } else { word.swap(0, Acquire) };
        (self.interrupt_summary.iter().enumerate())
            .flat_map(move |(at, word)| ones(take(word)).map(move |bit| at * 64 + bit))
            .flat_map(move |at| {
                ones(take(&self.interrupts[at])).map(move |bit| (at * 64 + bit) as u32)
            })
    }

    /// Lets go of whatever a sender that has left still held.
    pub fn forget_sender(&self, process: u8) {
        let state = &self.sender_states[usize::from(process)];
        // Release: a waiter that sees these goes on to reuse the memory.
        for guard in &state.guards {
            guard.word.store((guard.word.load(Relaxed) as u32).into(), Release);
        }
        for mailbox in &state.mailboxes {
            mailbox.state.store(0, Release);
        }
        state.reader_slots.store(0, SeqCst);
        state.generation.fetch_add(1, SeqCst);
        self.senders.remove(process);
    }
}

/// Wakes the progress thread that waits on `eventfd`.
pub fn wake_thread(eventfd: impl AsFd) {
    // It can only fail when the counter is full, and then the thread is awake.
    let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
}
