//! A table in which senders look up the second names that a process has given to things.
//!
//! It is a hash table with one writer. An entry is known by a 63-bit hash of its alias, and a reader
//! that meets one that is changing takes it for absent.

use crate::seqlock::Checksum;
use crate::shareable;
use crate::shared::Shared;
use crate::{Block, Heaps, Segment};
use rustix::io::Errno;
use softhca_os::atomic::AtomicU64;
use softhca_types::limits::MAX_ALIASES;
use softhca_types::{Gid, Result};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const SLOTS: usize = 2 * MAX_ALIASES as usize;
// An alias's hash is odd.
const UNUSED: u64 = 0;
const REMOVED: u64 = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Alias(u64);

impl Alias {
    /// Leads to the number of a PD's address handles for `gid`.
    #[inline]
    pub fn of_address(pd: u32, gid: Gid) -> Alias {
        let [first, second]: [u64; 2] = zerocopy::transmute!(gid);
        Alias(Checksum::of(&[pd.into(), first, second]).0)
    }

    /// Leads to the key of the region for which a program has chosen `rkey`.
    #[inline]
    pub fn of_rkey(pd: u32, rkey: u64) -> Alias {
        Alias(Checksum::of(&[pd.into(), rkey]).0)
    }

    /// Is there for as long as the context that has drawn `token` is open.
    pub fn of_context(token: u64) -> Alias {
        Alias(Checksum::of(&[token]).0)
    }

    #[inline]
    fn places(self) -> impl Iterator<Item = usize> {
        (0..SLOTS).map(move |step| ((self.0 >> 1) as usize + step) % SLOTS)
    }
}

shareable! {
    struct Slot {
        alias: AtomicU64,
        /// Below the upper half of the alias.
        value: AtomicU64,
    }
}

pub struct Aliases(Shared<[Slot]>);

impl Aliases {
    /// Makes our own process's table, which lasts as long as the block.
    pub fn create(heaps: &Heaps) -> Result<(Aliases, Block)> {
        let block = heaps.main.allocate(SLOTS * size_of::<Slot>())?;
        let table = Aliases(heaps.segment.view(block.offset, SLOTS)?);
        heaps.segment.header().process.aliases.store(block.offset, Release);
        Ok((table, block))
    }

    /// `None` if the process has no table yet.
    #[inline]
    pub fn open(segment: &Segment) -> Option<Aliases> {
        let offset = Some(segment.header().process.aliases.load(Acquire)).filter(|&at| at != 0)?;
        segment.view(offset, SLOTS).ok().map(Aliases)
    }

    #[inline]
    fn place_of(&self, alias: Alias) -> Option<usize> {
        // Acquire: pairs with `insert`.
        let seen = alias.places().map(|at| (at, self.0[at].alias.load(Acquire)));
        seen.take_while(|seen| seen.1 != UNUSED).find(|seen| seen.1 == alias.0).map(|seen| seen.0)
    }

    #[inline]
    pub fn find(&self, alias: Alias) -> Option<u32> {
        let value = self.0[self.place_of(alias)?].value.load(Relaxed);
        (value >> 32 == alias.0 >> 32).then_some(value as u32)
    }

    /// For the owner. The alias must be absent.
    pub fn insert(&mut self, alias: Alias, value: u32) -> Result<()> {
        let mut slots = alias.places().map(|at| &self.0[at]);
        let slot = slots.find(|slot| slot.alias.load(Relaxed) % 2 == 0).ok_or(Errno::NOMEM)?;
        slot.value.store(alias.0 >> 32 << 32 | u64::from(value), Relaxed);
        slot.alias.store(alias.0, Release);
        Ok(())
    }

    /// For the owner.
    pub fn remove(&mut self, alias: Alias) {
        let Some(mut at) = self.place_of(alias) else { return };
        let word = |at: usize| &self.0[at % SLOTS].alias;
        word(at).store(REMOVED, Relaxed);
        // No search goes past an unused slot, so none needs the removed ones just before it.
        while word(at).load(Relaxed) == REMOVED && word(at + 1).load(Relaxed) == UNUSED {
            word(at).store(UNUSED, Relaxed);
            at = (at + SLOTS - 1) % SLOTS;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use softhca_os::mapping::Mapping;
    use std::collections::HashMap;

    proptest! {
        #![proptest_config(softhca_types::seeded!())]

        /// The aliases crowd the end of the table, so that searches are long and wrap around.
        #[test]
        fn it_agrees_with_a_map(steps in prop::collection::vec((0..24u64, any::<u32>()), 0..200)) {
            let memory = Mapping::anonymous(SLOTS * size_of::<Slot>()).unwrap();
            let (mut table, mut model) = (Aliases(Shared::whole(memory).unwrap()), HashMap::new());
            let alias = |n: u64| Alias(n << 32 | (SLOTS as u64 - 1 - n % 4) << 1 | 1);
            for (n, value) in steps {
                if model.remove(&n).is_some() {
                    table.remove(alias(n));
                } else {
                    table.insert(alias(n), *model.entry(n).or_insert(value)).unwrap();
                }
                prop_assert!((0..24).all(|n| table.find(alias(n)) == model.get(&n).copied()));
            }
            model.keys().for_each(|&n| table.remove(alias(n)));
            prop_assert!(table.0.iter().all(|slot| slot.alias.load(Relaxed) == UNUSED));
        }
    }
}
