//! A record that one process writes and others read, with a checksum of its contents.
//!
//! The checksum tells a reader that its copy is whole and undamaged. Afterwards one load of it
//! tells it whether that copy is still current.

use crate::shareable;
use softhca_os::atomic::{AtomicU64, fence};
use softhca_types::{Plain, Result};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use zerocopy::IntoBytes;

/// Odd when it belongs to a record.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Checksum(pub u64);

impl Checksum {
    pub const EMPTY: Checksum = Checksum(0);
    /// Not a small number, which damage is more likely to leave.
    pub const WRITING: Checksum = Checksum(0x6e69_7469_7277_5f5e);
    /// Never stored: for a copy that has not been made yet.
    pub const NEVER: Checksum = Checksum(4);

    #[inline]
    pub fn of(words: &[u64]) -> Checksum {
        let mix = |hash: u64, word: &u64| {
            let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
            (product as u64 ^ (product >> 64) as u64).wrapping_add(hash.rotate_left(23))
        };
        Checksum(words.iter().fold(0x243f_6a88_85a3_08d3, mix) | 1)
    }
}

#[derive(PartialEq, Debug)]
pub enum Missing {
    /// Cleared, or damaged.
    Empty,
    /// Being rewritten.
    Changing,
}

shareable! {
    pub struct SeqLock<const WORDS: usize> {
        checksum: AtomicU64,
        words: [AtomicU64; WORDS],
    }
}

impl<const WORDS: usize> SeqLock<WORDS> {
    pub const fn empty() -> Self {
        SeqLock {
            checksum: AtomicU64::new(Checksum::EMPTY.0),
            words: [const { AtomicU64::new(0) }; WORDS],
        }
    }

    /// Sequentially consistent, as a sender loads it after setting its guard.
    #[inline]
    pub fn checksum(&self) -> Checksum {
        Checksum(self.checksum.load(SeqCst))
    }

    /// The owner goes on to wait for the guards.
    pub fn clear(&self) {
        self.checksum.store(Checksum::EMPTY.0, SeqCst);
    }

    /// Has readers wait, until the record has been written anew. Says whether nobody else was at it.
    pub fn begin_change(&self) -> bool {
        self.checksum.swap(Checksum::WRITING.0, SeqCst) != Checksum::WRITING.0
    }

    /// Clears the record unless it has been replaced.
    pub fn clear_if(&self, checksum: Checksum) {
        let _ = self.checksum.compare_exchange(checksum.0, Checksum::EMPTY.0, SeqCst, Relaxed);
    }

    pub fn write<T: Plain>(&self, record: &T) -> Checksum {
        let mut words = [0u64; WORDS];
        words.as_mut_bytes()[..size_of::<T>()].copy_from_slice(record.as_bytes());
        self.checksum.store(Checksum::WRITING.0, Relaxed);
        // A reader that sees a new word also sees that the old checksum is gone.
        fence(Release);
        for (shared, word) in self.words.iter().zip(words) {
            shared.store(word, Relaxed);
        }
        let checksum = Checksum::of(&words);
        self.checksum.store(checksum.0, SeqCst);
        checksum
    }

    /// Whatever is there, even if it has been cleared or damaged.
    pub fn last_written<T: Plain>(&self) -> T {
        let words: [u64; WORDS] = std::array::from_fn(|at| self.words[at].load(Relaxed));
        T::read_from_prefix(words.as_bytes()).map_or_else(|_| T::new_zeroed(), |read| read.0)
    }

    pub fn read<T: Plain>(&self) -> Result<(Checksum, T), Missing> {
        let checksum = self.checksum();
        let words: [u64; WORDS] = std::array::from_fn(|at| self.words[at].load(Relaxed));
        if Checksum::of(&words) == checksum {
            return T::read_from_prefix(words.as_bytes())
                .map(|(record, _)| (checksum, record))
                .or(Err(Missing::Empty));
        }
        // Pairs with the fence in `write`.
        fence(Acquire);
        Err(if checksum == Checksum::WRITING || checksum != self.checksum() {
            Missing::Changing
        } else {
            Missing::Empty
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use zerocopy::FromZeros;

    proptest! {
        #![proptest_config(softhca_types::seeded!())]

        #[test]
        fn damage_reads_as_empty(record: [u64; 4], at in 0..4usize, bit in 0..64u32) {
            let lock = SeqLock::<4>::new_zeroed();
            prop_assert_eq!(lock.read::<[u64; 4]>(), Err(Missing::Empty));
            let checksum = lock.write(&record);
            prop_assert_eq!(lock.read(), Ok((checksum, record)));
            lock.words[at].fetch_xor(1 << bit, Relaxed);
            prop_assert_eq!(lock.read::<[u64; 4]>(), Err(Missing::Empty));
        }
    }
}
