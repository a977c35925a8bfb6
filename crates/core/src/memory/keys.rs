//! A process's memory keys.
//!
//! The table exists twice: in the segment for peers, and in private memory for the process itself,
//! which so never takes an address to write to from memory that others can damage.

use super::translation::Reached;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use softhca_os::mapping::Mapping;
use softhca_os::random;
use softhca_shm::stats::RegionFacts;
use softhca_shm::{Checksum, KeyEntry, Segment, Shared};
use softhca_types::{Access, JobId, Key, Qpn, Result, Scramble, demand, plain};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

plain! {
    struct KeyRecord {
        key: Key,
        pd: u32,
        access: Access,
        /// With `Access::TYPE_2` or `Access::ATTACHED`.
        qp: Qpn,
        /// The address by which work requests name the first byte.
        iova: u64,
        len: u64,
        /// The address at which that byte was registered.
        addr: u64,
        /// The region whose translation applies. For a region it is `key`.
        region: Key,
        /// With `Access::OF_JOB`.
        job: JobId,
    }
}

impl KeyRecord {
    /// The registered address of `iova`, if `len` bytes from there lie inside the key's range.
    #[inline]
    pub fn address_of(&self, iova: u64, len: u64) -> Option<u64> {
        let offset = iova.wrapping_sub(self.iova);
        (offset <= self.len && len <= self.len - offset).then(|| self.addr.wrapping_add(offset))
    }
}

/// Maps table indexes to the upper 24 bits of keys. Each process has its own, so that keys are hard
/// to guess, and one process's is unlikely to work in another.
#[derive(Clone, Copy)]
pub(super) struct Salt(Scramble<12>);

impl Salt {
    const MASK: u32 = 0xff_ffff;

    pub fn of(segment: &Segment) -> Salt {
        // Relaxed: it is set before the process's first QP is published.
        Salt(Scramble(segment.header().process.key_salt.load(Relaxed)))
    }

    fn key(self, index: u32, variant: u8) -> Key {
        Key(self.0.apply(index) << 8 | u32::from(variant))
    }

    pub fn index(self, key: Key) -> usize {
        self.0.undo(key.0 >> 8) as usize
    }
}

/// Freed indexes rest until there are this many, so that a stale key stays invalid for long.
const RESTING: usize = 1024;

pub struct Keys {
    pub(super) segment: Arc<Segment>,
    pub(super) private: Shared<[KeyEntry]>,
    /// By index: the pieces of each region that has a translation.
    pub(super) translations: Mutex<FxHashMap<usize, Arc<[Reached]>>>,
    pub(super) salt: Salt,
    /// Chooses the low byte of each new key.
    secret: u64,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    used: u32,
    /// The last key of each free index.
    freed: VecDeque<Key>,
    pub windows: FxHashMap<usize, super::windows::Window>,
    /// The windows that were bound to each region, by index.
    pub bound: FxHashMap<usize, rustc_hash::FxHashSet<usize>>,
}

impl Keys {
    pub fn new(segment: Arc<Segment>) -> Result<Keys> {
        segment.header().process.key_salt.store(random(), Relaxed);
        let private = Shared::whole(
            Mapping::anonymous(segment.keys.len() * size_of::<KeyEntry>())?
                .hidden()?
                .in_small_pages(),
        )?;
        Ok(Keys {
            salt: Salt::of(&segment),
            secret: random(),
            translations: Mutex::default(),
            segment,
            private,
            state: Mutex::default(),
        })
    }

    /// The addresses of the private table, which is large and sparse.
    pub fn private_range(&self) -> Range<usize> {
        let table = self.private.as_ptr_range();
        table.start.addr()..table.end.addr()
    }

    /// A new key, which names nothing yet.
    pub fn reserve(&self) -> Result<Key> {
        let mut state = self.state.lock();
        loop {
            let full = state.used as usize == self.private.len();
            if full || state.freed.len() > RESTING {
                let old = state.freed.pop_front().ok_or(Errno::NOMEM)?;
                return Ok(old.next_variant());
            }
            let key =
                self.salt.key(state.used, Scramble::<12>(self.secret).apply(state.used) as u8);
            state.used += 1;
            // Programs use 0 and -1 to mean "no key".
            if !matches!(key.0 >> 8, 0 | Salt::MASK) {
                return Ok(key);
            }
        }
    }

    /// # Safety
    /// Requests may read and write the record's memory as its `access` allows, until it has been
    /// withdrawn, a grace period is over and inline payloads have been placed.
    pub unsafe fn publish(&self, record: &KeyRecord) {
        let index = self.salt.index(record.key);
        self.private[index].record.write(record);
        self.segment.keys[index].entry.record.write(record);
    }

    /// Ties a published region to a QP, or frees it. Our own requests wait meanwhile, and an inline
    /// payload would fail.
    ///
    /// # Safety
    /// The region must not be withdrawn during the call.
    pub unsafe fn restrict(&self, key: Key, qp: Option<Qpn>) {
        let (Some(mut record), index) = (self.find(key), self.salt.index(key)) else { return };
        record.access.set(Access::ATTACHED, qp.is_some());
        record.qp = qp.unwrap_or_default();
        self.segment.keys[index].entry.record.begin_change();
        // SAFETY: it has the memory and the rights that it had.
        unsafe { self.publish(&record) };
    }

    pub(super) fn clear(&self, index: usize) {
        self.segment.keys[index].entry.record.clear();
        self.private[index].record.clear();
    }

    /// The record that `key` names.
    pub fn find(&self, key: Key) -> Option<KeyRecord> {
        let index = self.salt.index(key);
        let (_, record) = self.private.get(index)?.record.read::<KeyRecord>().ok()?;
        (record.key == key && self.is_published(index)).then_some(record)
    }

    /// Withdrawal, and a peer's SEND with invalidate, clear only the shared entry.
    pub(super) fn is_published(&self, index: usize) -> bool {
        self.segment.keys[index].entry.record.checksum() != Checksum::EMPTY
    }

    /// Keeps requests from finding a region, unless windows are bound to it.
    pub fn withdraw(&self, key: Key) -> Result<()> {
        let (mut state, index) = (self.state.lock(), self.salt.index(key));
        let in_use = state
            .bound
            .get(&index)
            .is_some_and(|windows| windows.iter().any(|&at| self.is_published(at)));
        demand!(!in_use, Errno::BUSY, "a window is still bound to the region")?;
        state.bound.remove(&index);
        self.segment.keys[index].entry.record.clear();
        Ok(())
    }

    pub fn facts(&self, key: Key) -> RegionFacts {
        self.segment.keys[self.salt.index(key)].stats.facts()
    }

    /// Frees a key that nothing uses any more.
    pub fn release(&self, key: Key) {
        self.clear(self.salt.index(key));
        self.state.lock().freed.push_back(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(softhca_types::seeded!())]

        #[test]
        fn a_key_leads_back_to_its_index(salt: u64, index in 0..=Salt::MASK, variant: u8) {
            let key = Salt(Scramble(salt)).key(index, variant);
            prop_assert_eq!(Salt(Scramble(salt)).index(key), index as usize);
            prop_assert_eq!(Salt(Scramble(salt)).index(key.next_variant()), index as usize);
        }
    }
}
