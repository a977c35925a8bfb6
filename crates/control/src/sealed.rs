//! A record that one process writes and others read, sealed with a hash of its contents.
//!
//! The hash tells a reader that its copy is whole and undamaged. Afterwards one load of the seal
//! tells it whether that copy is still current.

use crate::atomic::{AtomicU64, fence};
use crate::command::Plain;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use zerocopy::{FromBytes, IntoBytes};

/// Odd when it belongs to a record.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Seal(pub u64);

impl Seal {
    pub const EMPTY: Seal = Seal(0);
    /// Not a small number, which damage is more likely to leave.
    const WRITING: Seal = Seal(0x6e69_7469_7277_5f5e);
    /// Never stored: for a copy that has not been made yet.
    pub const NEVER: Seal = Seal(4);

    fn of(words: &[u64]) -> Seal {
        let mix = |hash: u64, word: &u64| {
            let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
            (product as u64 ^ (product >> 64) as u64).wrapping_add(hash.rotate_left(23))
        };
        Seal(words.iter().fold(0x243f_6a88_85a3_08d3, mix) | 1)
    }
}

#[derive(PartialEq, Debug)]
pub enum Missing {
    /// Cleared, or damaged.
    Empty,
    /// Being rewritten.
    Changing,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Sealed<const WORDS: usize> {
    seal: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl<const WORDS: usize> Sealed<WORDS> {
    pub const fn empty() -> Self {
        Sealed { seal: AtomicU64::new(Seal::EMPTY.0), words: [const { AtomicU64::new(0) }; WORDS] }
    }

    /// Sequentially consistent, as a sender loads it after setting its mark.
    #[inline]
    pub fn seal(&self) -> Seal {
        Seal(self.seal.load(SeqCst))
    }

    /// The owner goes on to wait for the marks.
    pub fn clear(&self) {
        self.seal.store(Seal::EMPTY.0, SeqCst);
    }

    /// Clears the record unless it has been replaced.
    pub fn clear_if(&self, seal: Seal) {
        let _ = self.seal.compare_exchange(seal.0, Seal::EMPTY.0, SeqCst, Relaxed);
    }

    pub fn write<T: Plain>(&self, record: &T) -> Seal {
        let mut words = [0u64; WORDS];
        words.as_mut_bytes()[..size_of::<T>()].copy_from_slice(record.as_bytes());
        self.seal.store(Seal::WRITING.0, Relaxed);
        // A reader that sees a new word also sees that the old seal is gone.
        fence(Release);
        for (shared, word) in self.words.iter().zip(words) {
            shared.store(word, Relaxed);
        }
        let seal = Seal::of(&words);
        self.seal.store(seal.0, SeqCst);
        seal
    }

    /// Whatever is there, even if it has been cleared or damaged.
    pub fn last_written<T: Plain>(&self) -> Option<T> {
        let words: [u64; WORDS] = std::array::from_fn(|at| self.words[at].load(Relaxed));
        T::read_from_prefix(words.as_bytes()).ok().map(|read| read.0)
    }

    pub fn read<T: Plain>(&self) -> Result<(Seal, T), Missing> {
        let seal = self.seal();
        let words: [u64; WORDS] = std::array::from_fn(|at| self.words[at].load(Relaxed));
        if Seal::of(&words) == seal {
            return T::read_from_prefix(words.as_bytes())
                .map(|(record, _)| (seal, record))
                .or(Err(Missing::Empty));
        }
        // Pairs with the fence in `write`.
        fence(Acquire);
        Err(if seal == Seal::WRITING || seal != self.seal() {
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
    use proptest::test_runner::{Config, RngSeed};
    use zerocopy::FromZeros;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn damage_reads_as_empty(record: [u64; 4], at in 0..4usize, bit in 0..64u32) {
            let sealed = Sealed::<4>::new_zeroed();
            prop_assert_eq!(sealed.read::<[u64; 4]>(), Err(Missing::Empty));
            let seal = sealed.write(&record);
            prop_assert_eq!(sealed.read(), Ok((seal, record)));
            sealed.words[at].fetch_xor(1 << bit, Relaxed);
            prop_assert_eq!(sealed.read::<[u64; 4]>(), Err(Missing::Empty));
        }
    }
}
