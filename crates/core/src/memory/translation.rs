//! Where the bytes of a region are, if that is not simply at the address that was registered.
//!
//! A NIC has a translation table for the same reason: pages outlive the addresses that they had.
//! Ours lists *pieces*. Each says where the owner has those bytes now, and how a peer can map them.

use super::backing::Attachment;
use super::keys::{KeyRecord, Keys};
use softhca_os::atomic::AtomicU64;
use softhca_shm::stats::{AccessMode, RegionFacts};
use softhca_shm::{Block, Checksum, Heap, KeyContext, SUSPENDED, Segment};
use softhca_types::{Key, plain};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use zerocopy::{FromBytes, IntoBytes};

/// The most that a table has. Only a guest's scattered pages need as many.
pub const MAX_PIECES: usize = 1 << 18;
/// The owner hears of a region's heat when that gets this far, and whenever it doubles.
const FIRST_CALL: u64 = 1 << 17;

plain! {
    #[derive(Default)]
    struct Piece {
        /// In the addresses that were registered.
        start: u64,
        len: u64,
        /// Where the owner has them. 0 if they are lost.
        addr: u64,
        /// Nonzero if they may be protected there.
        is_protected: u64,
        /// A `Backing`'s reference or zeros, and where in that backing they start.
        backing: [u64; 2],
        backing_offset: u64,
    }
}

const WORDS: usize = size_of::<Piece>() / 8;

/// A piece, and our address of it if we can use that as it is.
pub(super) struct Reached {
    pub piece: Piece,
    pub here: Option<u64>,
    pub _attachment: Option<Arc<Attachment>>,
}

pub(super) type Pieces = Arc<[Reached]>;

impl Piece {
    pub(super) fn range(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.len)
    }

    /// A copy of a peer's table, if that has this `version`.
    pub(super) fn read_all(
        segment: &Segment,
        context: &KeyContext,
        version: u64,
    ) -> Option<Vec<Piece>> {
        let count =
            Some(context.pieces.load(Relaxed) as usize).filter(|&count| count <= MAX_PIECES)?;
        let table = segment.view::<AtomicU64>(context.table.load(Relaxed), count * WORDS).ok()?;
        let words: Vec<_> = table.iter().map(|word| word.load(Relaxed)).collect();
        (Checksum::of(&words).0 == version)
            .then(|| <[Piece]>::ref_from_bytes(words.as_bytes()).ok())?
            .map(Vec::from)
    }
}

/// Counts a copy of `len` bytes by the kernel, to or from a peer's region.
pub(super) fn add_heat(segment: &Segment, context: &KeyContext, region: Key, addr: u64, len: u64) {
    // Relaxed: all of it is a hint. A call that is lost is made again.
    let cost = 1200 + len / 12;
    let before = context.heat.fetch_add(cost, Relaxed);
    let after = before.wrapping_add(cost);
    if after >= FIRST_CALL && after.leading_zeros() != before.leading_zeros() {
        context.hot_address.store(addr, Relaxed);
        let mut places = segment.header().hot_regions.iter();
        places.any(|place| place.compare_exchange(0, region.0, Release, Relaxed).is_ok());
        segment.wake();
    }
}

/// The owner's end of one region's translation. Drop it when nothing uses the region.
pub struct Translation {
    keys: Arc<Keys>,
    heap: Arc<Heap>,
    facts: RegionFacts,
    table: Option<Block>,
}

impl Translation {
    /// # Safety
    /// The record must be of a new region, whose bytes are where it says. It gets only one.
    pub unsafe fn new(
        keys: Arc<Keys>,
        heap: Arc<Heap>,
        &KeyRecord { key, addr, len, .. }: &KeyRecord,
        mode: AccessMode,
    ) -> Translation {
        let facts = RegionFacts { addr, len, mapped: 0, key: key.0, mode };
        let mut translation = Translation { keys, heap, facts, table: None };
        translation.context().heat.store(0, Relaxed);
        translation.set_mode(mode);
        translation
    }

    pub fn key(&self) -> Key {
        Key(self.facts.key)
    }

    fn index(&self) -> usize {
        self.keys.salt.index(self.key())
    }

    fn context(&self) -> &KeyContext {
        &self.keys.segment.keys[self.index()]
    }

    /// Sequentially consistent: a sender looks after setting its guard.
    fn set_version(&self, own: u64, shared: u64) {
        self.keys.private[self.index()].version.store(own, SeqCst);
        self.context().entry.version.store(shared, SeqCst);
    }

    /// Has requests wait until the next `publish`. The caller then waits for those under way.
    pub fn suspend(&self) {
        self.set_version(SUSPENDED, SUSPENDED);
    }

    /// The reason that `softhca status` gives.
    pub fn set_mode(&mut self, mode: AccessMode) {
        self.facts.mode = mode;
        self.context().stats.set(self.facts);
    }

    /// The pieces must cover the region in order. None means that all is where it was registered.
    ///
    /// # Safety
    /// Requests will use each piece's `addr` as they would the region's own.
    pub unsafe fn publish(&mut self, pieces: &[Piece]) {
        let words = <[u64]>::ref_from_bytes(pieces.as_bytes()).unwrap_or_default();
        let version = if words.is_empty() { 0 } else { Checksum::of(words).0 };
        let reach = |&piece: &Piece| {
            let here = (piece.addr != 0 && piece.is_protected == 0).then_some(piece.addr);
            Reached { piece, here, _attachment: None }
        };
        self.suspend();
        match version {
            0 => self.keys.translations.lock().remove(&self.index()),
            _ => self
                .keys
                .translations
                .lock()
                .insert(self.index(), pieces.iter().map(reach).collect()),
        };
        self.table = (version != 0).then(|| self.write_table(words)).flatten();
        // Without a table, peers can only go on if nothing has moved.
        let is_at_home = || pieces.iter().all(|piece| piece.addr == piece.start);
        self.set_version(version, if self.table.is_none() && is_at_home() { 0 } else { version });
        self.facts.mapped =
            pieces.iter().filter(|piece| piece.backing[0] != 0).map(|piece| piece.len).sum();
        self.set_mode(self.facts.mode);
    }

    /// Relaxed: the version that follows publishes it.
    fn write_table(&self, words: &[u64]) -> Option<Block> {
        let block = self.heap.allocate(size_of_val(words)).ok()?;
        let table = self.keys.segment.view::<AtomicU64>(block.offset, words.len()).ok()?;
        table.iter().zip(words).for_each(|(shared, &word)| shared.store(word, Relaxed));
        self.context().table.store(block.offset, Relaxed);
        self.context().pieces.store((words.len() / WORDS) as u64, Relaxed);
        Some(block)
    }

    /// The nanoseconds that senders have spent on copies, and the address of a recent one.
    pub fn heat(&self) -> (u64, u64) {
        (self.context().heat.load(Relaxed), self.context().hot_address.load(Relaxed))
    }

    pub fn set_heat(&self, heat: u64) {
        self.context().heat.store(heat, Relaxed);
    }
}

impl Drop for Translation {
    fn drop(&mut self) {
        // SAFETY: there are no pieces.
        unsafe { self.publish(&[]) };
        self.context().stats.clear();
    }
}
