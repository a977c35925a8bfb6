//! Small messages that travel beside their completions, as with mlx5's scatter to CQE.
//!
//! A receive buffer that the sender has not mapped would cost it a system call. So the payload
//! waits in the CQE ring, and the owner *places* it when it takes the entry. A sender whose next
//! request could pass the payload places it itself. One word says how far that has come, and who is
//! at it.

use crate::memory::{IoVec, KeyUse, copy};
use softhca_os::atomic::{AtomicU32, AtomicU64};
use softhca_shm::Shared;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub const MAX_INLINE_RECEIVE: u64 = 2048;
/// Shorter payloads lie in their entry's own cache line.
const IN_THE_ENTRY: u64 = 8;
const MAX_WAITING: usize = 256;
/// How often a sender looks for the owner to finish a payload, before it tries later.
const LOOKS: u32 = 16;
/// More than a ring can hold.
const FAR: u64 = 1 << 16;

/// Whether a CQ takes inline payloads. It does only while its progress thread watches it, since the
/// program may never poll.
#[derive(Clone, Copy, PartialEq, Debug)]
#[repr(u32)]
pub enum Inlining {
    Off,
    /// A sender has asked for it.
    Wanted,
    On,
    Ending,
}

// The low bits of the word. Above them is the number of the last entry that has been placed.
const HOLDER_BITS: u32 = 24;
const OWNER: u64 = 1;
/// With the sender's generation in the low byte. Damage is unlikely to make it.
const SENDER: u64 = 0xc3_5a00;

/// The payloads of one CQE ring.
pub(super) struct Payloads {
    /// It lies in the owner's cache line.
    pub progress: Shared<AtomicU64>,
    pub bytes: Shared<[AtomicU64]>,
    /// The sender's, which changes when it has died.
    pub generation: Shared<AtomicU32>,
}

fn is_placed(progress: u64, entry: u64) -> bool {
    progress.wrapping_sub(entry << HOLDER_BITS) >> HOLDER_BITS < FAR
}

fn holder(progress: u64) -> u64 {
    progress % (1 << HOLDER_BITS)
}

impl Payloads {
    fn sender(&self) -> u64 {
        SENDER | u64::from(self.generation.load(Acquire) as u8)
    }

    /// The payload of `len` bytes for an entry whose last word is `spare`.
    #[inline(always)]
    fn of<'a>(&'a self, spare: &'a AtomicU64, len: u64) -> IoVec<'a> {
        let words = match len {
            ..=IN_THE_ENTRY => std::slice::from_ref(spare),
            _ => self.bytes.get(spare.load(Relaxed) as usize..).unwrap_or_default(),
        };
        IoVec::shared(words, len as usize)
    }

    /// Whether the sender is placing the payload of `entry`.
    pub fn is_held_up(&self, entry: u64) -> bool {
        let progress = self.progress.load(Relaxed);
        holder(progress) == self.sender() && !is_placed(progress, entry)
    }

    /// For the owner: gives the result of `place`, unless the sender has placed it. `None` while that is at it.
    #[inline]
    pub fn take(
        &self,
        entry: u64,
        spare: &AtomicU64,
        len: u64,
        place: impl FnOnce(IoVec) -> Option<()>,
    ) -> Option<Option<()>> {
        // Acquire and release, as in a lock.
        let progress = self.progress.load(Acquire);
        if !is_placed(progress, entry) {
            (holder(progress) == 0 || holder(progress) != self.sender()).then_some(())?;
            self.progress
                .compare_exchange(progress, progress - holder(progress) + OWNER, Acquire, Relaxed)
                .ok()?;
            let placed = place(self.of(spare, len));
            self.progress.store(entry << HOLDER_BITS, Release);
            return Some(placed);
        }
        Some(Some(()))
    }
}

/// A payload that may be yet to be placed.
struct Waiting {
    entry: u64,
    to: KeyUse,
    /// How many words of the ring's bytes had been used before it.
    position: u64,
}

/// The sender's end.
#[derive(Default)]
pub(super) struct Outbox {
    waiting: VecDeque<Waiting>,
    position: u64,
}

impl Outbox {
    fn forget_placed(&mut self, progress: u64) {
        while self.waiting.front().is_some_and(|oldest| is_placed(progress, oldest.entry)) {
            self.waiting.pop_front();
        }
    }

    /// Stores the payload of `entry`, if there is room.
    #[inline]
    pub fn add<const N: usize>(
        &mut self,
        payloads: &Payloads,
        (entry, spare): (u64, &AtomicU64),
        to: KeyUse,
        payload: [IoVec; N],
    ) -> Option<()> {
        let (room, words) = (
            payloads.bytes.len() as u64,
            if to.len > IN_THE_ENTRY { to.len.div_ceil(64) * 8 } else { 0 },
        );
        let offset = self.position & (room - 1);
        let position = self.position + if offset + words > room { room - offset } else { 0 };
        let fits = |outbox: &Outbox| {
            let is_near = |oldest: &Waiting| {
                position + words - oldest.position <= room && entry - oldest.entry < FAR / 2
            };
            outbox.waiting.len() < MAX_WAITING && outbox.waiting.front().is_none_or(is_near)
        };
        if !fits(self) {
            // Acquire: the owner has finished reading those.
            self.forget_placed(payloads.progress.load(Acquire));
            fits(self).then_some(())?;
        }
        spare.store(position & (room - 1), Relaxed);
        copy([payloads.of(spare, to.len)], payload).ok()?;
        self.waiting.reserve(MAX_WAITING - self.waiting.len());
        self.waiting.push_back(Waiting { entry, to, position });
        self.position = position + words;
        Some(())
    }

    /// Places all that the owner has not. Says whether that may have held it up. `None` if some
    /// still wait, as the owner is at them or `place` has failed.
    pub fn settle<'a>(
        &mut self,
        payloads: &Payloads,
        spare_of: impl Fn(u64) -> &'a AtomicU64,
        mut place: impl FnMut(KeyUse, IoVec) -> Option<()>,
    ) -> Option<bool> {
        // Acquire and release, as in `take`.
        let claim = |_| {
            let progress = payloads.progress.load(Acquire);
            self.forget_placed(progress);
            let free = progress - holder(progress);
            let take = || {
                payloads
                    .progress
                    .compare_exchange(progress, free + payloads.sender(), Acquire, Relaxed)
                    .is_ok()
            };
            if self.waiting.is_empty() {
                Some(None)
            } else {
                (holder(progress) != OWNER && take()).then_some(Some(free))
            }
        };
        let Some(mut progress) = (0..LOOKS).find_map(claim)? else { return Some(false) };
        while let Some(&Waiting { entry, to, .. }) = self.waiting.front()
            && place(to, payloads.of(spare_of(entry), to.len)).is_some()
        {
            progress = entry << HOLDER_BITS;
            self.waiting.pop_front();
        }
        payloads.progress.store(progress, Release);
        self.waiting.is_empty().then_some(true)
    }
}
