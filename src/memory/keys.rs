//! A node's memory keys.
//!
//! The table exists twice: in the segment for peers, and in private memory for the node itself,
//! which so never takes an address to write to from memory that others can damage.

use super::locking;
use super::pages::Backed;
use crate::debug::reason::demand;
use crate::shm::Qpn;
use crate::shm::segment::{KeyEntry, Segment, View};
use crate::sys::scramble::Scramble;
use crate::sys::{Errno, Result, random};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softhca_control::cards::{RegionCard, RegionFacts};
use softhca_control::mapping::Mapping;
use softhca_control::plain;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Bits of `KeyRecord::access` beside the `ibv_access_flags`.
pub mod kind {
    /// Any region, as opposed to a window, may be read locally.
    pub const LOCAL_READ: u32 = 1 << 16;
    /// Reads give zeros and writes vanish.
    pub const NULL: u32 = 1 << 17;
    /// A type 2 window: tied to a QP, and open to invalidation.
    pub const TIED: u32 = 1 << 18;
    pub const NOTIFY: u32 = 1 << 19;
}

plain! {
    struct KeyRecord {
        key: u32,
        pd: u32,
        access: u32,
        /// With `kind::TIED`.
        qp: Qpn,
        /// The address by which work requests name the first byte.
        iova: u64,
        len: u64,
        /// That byte's address in the owner.
        addr: u64,
        /// Where the `BackingRecord` is; 0 if the region can only be copied.
        backing: u64,
        backing_seal: u64,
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

/// Maps table indexes to the upper 24 bits of keys. Each node has its own, so that keys are hard to
/// guess, and one process's is unlikely to work in another.
#[derive(Clone, Copy)]
pub struct Salt(Scramble<12>);

impl Salt {
    const MASK: u32 = 0xff_ffff;

    pub fn of(segment: &Segment) -> Salt {
        // Relaxed: it is set before the node's first QP is published.
        Salt(Scramble(segment.header().gate.key_salt.load(Relaxed)))
    }

    fn key(self, index: u32, variant: u8) -> u32 {
        self.0.apply(index) << 8 | u32::from(variant)
    }

    pub fn index(self, key: u32) -> usize {
        self.0.undo(key >> 8) as usize
    }
}

/// Freed indexes rest until there are this many, so that a stale key stays invalid for long.
const RESTING: usize = 1024;

pub struct Keys {
    pub(super) segment: Arc<Segment>,
    pub(super) private: View<KeyEntry>,
    cards: View<RegionCard>,
    pub(super) salt: Salt,
    /// Chooses the low byte of each new key.
    secret: u64,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    used: u32,
    /// The last key of each free index.
    freed: VecDeque<u32>,
    pub windows: FxHashMap<usize, super::windows::Window>,
    /// The windows that were bound to each region, by index.
    pub bound: FxHashMap<usize, rustc_hash::FxHashSet<usize>>,
}

impl Keys {
    pub fn new(segment: Arc<Segment>) -> Result<Keys> {
        segment.header().gate.key_salt.store(random(), Relaxed);
        let private =
            View::<KeyEntry>::whole(Mapping::anonymous(size_of_val(&*segment.keys))?.hidden()?)?;
        let (cards, table) = (segment.region_cards()?, private.as_ptr_range());
        locking::set_key_table(table.start.addr()..table.end.addr());
        Ok(Keys {
            salt: Salt::of(&segment),
            secret: random(),
            cards,
            segment,
            private,
            state: Mutex::default(),
        })
    }

    /// A new key, which names nothing yet.
    pub fn reserve(&self) -> Result<u32> {
        let mut state = self.state.lock();
        loop {
            let full = state.used as usize == self.private.len();
            if full || state.freed.len() > RESTING {
                let old = state.freed.pop_front().ok_or(Errno::NOMEM)?;
                return Ok(next_variant(old));
            }
            let key =
                self.salt.key(state.used, Scramble::<12>(self.secret).apply(state.used) as u8);
            state.used += 1;
            // Programs use 0 and -1 to mean "no key".
            if !matches!(key >> 8, 0 | Salt::MASK) {
                return Ok(key);
            }
        }
    }

    pub fn publish(&self, record: &KeyRecord) {
        let index = self.salt.index(record.key);
        self.private[index].write(record);
        self.segment.keys[index].write(record);
    }

    /// Publishes a region's record, with a card that says how peers reach it.
    pub fn publish_region(&self, record: &KeyRecord, backed: &Backed) {
        let KeyRecord { key, addr, len, .. } = *record;
        let (way, mapped) = match backed {
            Ok(backing) => (backing.way(), backing.overlap(addr, len)),
            Err(way) => (*way, 0),
        };
        self.publish(record);
        self.cards[self.salt.index(key)].set(RegionFacts { addr, len, mapped, key, way });
    }

    pub(super) fn clear(&self, index: usize) {
        self.segment.keys[index].clear();
        self.private[index].clear();
    }

    /// The record that `key` names.
    pub fn find(&self, key: u32) -> Option<KeyRecord> {
        let (_, record) = self.private.get(self.salt.index(key))?.read::<KeyRecord>().ok()?;
        (record.key == key).then_some(record)
    }

    /// Makes a region's key name nothing, unless windows are bound to it. The caller then waits for
    /// a grace period.
    pub fn withdraw(&self, key: u32) -> Result<()> {
        let (mut state, index) = (self.state.lock(), self.salt.index(key));
        let in_use = state
            .bound
            .get(&index)
            .is_some_and(|windows| windows.iter().any(|&at| self.is_bound(at)));
        demand!(!in_use, Errno::BUSY, "a window is still bound to the region")?;
        state.bound.remove(&index);
        self.clear(index);
        self.cards[index].clear();
        Ok(())
    }

    /// The first step of `withdraw`, for a caller that may hold the lock.
    pub fn disable(&self, key: u32) {
        if self.find(key).is_some() {
            self.clear(self.salt.index(key));
        }
    }

    /// Frees a key that names nothing.
    pub fn release(&self, key: u32) {
        self.state.lock().freed.push_back(key);
    }
}

impl Drop for Keys {
    fn drop(&mut self) {
        locking::forget_key_table(self.private.as_ptr().addr());
    }
}

/// The same index with the next low byte, as `ibv_inc_rkey` gives.
pub fn next_variant(key: u32) -> u32 {
    key & !0xff | key.wrapping_add(1) & 0xff
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_key_leads_back_to_its_index(salt: u64, index in 0..=Salt::MASK, variant: u8) {
            let key = Salt(Scramble(salt)).key(index, variant);
            prop_assert_eq!(Salt(Scramble(salt)).index(key), index as usize);
            prop_assert_eq!(Salt(Scramble(salt)).index(next_variant(key)), index as usize);
        }
    }
}
