//! A keyed permutation, which makes numbers that are handed out in order hard to guess.

/// Permutes the numbers of `2 * HALF` bits, by a Feistel network.
#[derive(Clone, Copy)]
pub struct Scramble<const HALF: u32>(pub u64);

impl<const HALF: u32> Scramble<HALF> {
    const MASK: u32 = (1 << HALF) - 1;

    fn rounds(self, value: u32, rounds: impl Iterator<Item = u64>) -> u32 {
        let (left, right) = rounds.fold(
            (value >> HALF & Self::MASK, value & Self::MASK),
            |(left, right), round| {
                let mixed =
                    (self.0 ^ (round << 32 | u64::from(right))).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                (
                    right,
                    left ^ ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as u32
                        & Self::MASK,
                )
            },
        );
        right << HALF | left
    }

    pub fn apply(self, value: u32) -> u32 {
        self.rounds(value, 0..4)
    }

    pub fn undo(self, value: u32) -> u32 {
        self.rounds(value, (0..4).rev())
    }
}
