//! A process's memory keys.
//!
//! The table exists twice: in the segment for peers, and in private memory for the process itself,
//! which so never takes an address to write to from memory that others can damage.

use super::backing::Backed;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use softhca_os::mapping::Mapping;
use softhca_os::random;
use softhca_shm::stats::{RegionFacts, RegionStats};
use softhca_shm::{KeyEntry, Segment, Shared};
use softhca_types::{Access, Key, Qpn, Result, Scramble, demand, plain};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

plain! {
    struct KeyRecord {
        key: Key,
        pd: u32,
        access: Access,
        /// With `Access::TYPE_2`.
        qp: Qpn,
        /// The address by which work requests name the first byte.
        iova: u64,
        len: u64,
        /// That byte's address in the owner.
        addr: u64,
        /// Where the `BackingRecord` is; 0 if the region can only be copied.
        backing: u64,
        backing_checksum: u64,
    }
}

impl KeyRecord {
    /// The owner's address of `iova`, if `len` bytes from there lie inside the key's range.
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
    stats: Shared<[RegionStats]>,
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
        let private = Shared::whole(Mapping::anonymous(size_of_val(&*segment.keys))?.hidden()?)?;
        let stats = segment.region_stats()?;
        Ok(Keys {
            salt: Salt::of(&segment),
            secret: random(),
            stats,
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

    pub(super) fn publish(&self, record: &KeyRecord) {
        let index = self.salt.index(record.key);
        self.private[index].write(record);
        self.segment.keys[index].write(record);
    }

    /// Publishes a region's record, with stats that say how peers reach it.
    ///
    /// # Safety
    /// Requests may read and write its memory as its `access` allows, until it has been withdrawn
    /// and a grace period is over.
    pub unsafe fn publish_region(&self, record: &KeyRecord, backed: &Backed) {
        let KeyRecord { key, addr, len, .. } = *record;
        let (mode, mapped) = match backed {
            Ok(backing) => (backing.mode, backing.overlap(addr, len)),
            Err(mode) => (*mode, 0),
        };
        self.publish(record);
        self.stats[self.salt.index(key)].set(RegionFacts { addr, len, mapped, key: key.0, mode });
    }

    pub(super) fn clear(&self, index: usize) {
        self.segment.keys[index].clear();
        self.private[index].clear();
    }

    /// The record that `key` names.
    pub fn find(&self, key: Key) -> Option<KeyRecord> {
        let (_, record) = self.private.get(self.salt.index(key))?.read::<KeyRecord>().ok()?;
        (record.key == key).then_some(record)
    }

    /// Makes a region's key name nothing, unless windows are bound to it. The caller then waits for
    /// a grace period.
    pub fn withdraw(&self, key: Key) -> Result<()> {
        let (mut state, index) = (self.state.lock(), self.salt.index(key));
        let in_use = state
            .bound
            .get(&index)
            .is_some_and(|windows| windows.iter().any(|&at| self.is_bound(at)));
        demand!(!in_use, Errno::BUSY, "a window is still bound to the region")?;
        state.bound.remove(&index);
        self.clear(index);
        self.stats[index].clear();
        Ok(())
    }

    /// The first step of `withdraw`, for a caller that may hold the lock.
    pub fn disable(&self, key: Key) {
        if self.find(key).is_some() {
            self.clear(self.salt.index(key));
        }
    }

    /// Frees a key that names nothing.
    pub fn release(&self, key: Key) {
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
