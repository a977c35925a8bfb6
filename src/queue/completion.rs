//! The completion entry, behind both polling APIs, and the private ring that holds a CQ's entries.

use crate::shm::Qpn;
use crate::sys::Result;
use crate::sys::buffer::{Allocator, Buffer, Purpose};
use softhca_abi::*;
use softhca_control::plain;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A bit of `Completion::flags`, beside the `ibv_wc_flags`.
pub const SOLICITED: u8 = 0x80;

plain! {
    struct Completion {
        /// In a lane this is the receive's `Ticket`, because only the owner knows its `wr_id`.
        wr_id: u64,
        /// On the device's clock; 0 if nobody needs it.
        stamp: u64,
        /// Which of the CQ's queues it came from.
        source: u32,
        /// How many places in that queue polling it frees.
        credits: u32,
        qpn: Qpn,
        source_qpn: Qpn,
        byte_len: u32,
        /// Immediate data, or the key that was invalidated.
        imm: u32,
        status: u8,
        opcode: u8,
        flags: u8,
        sl: u8,
        slid: u16,
        pkey_index: u8,
        path_bits: u8,
    }
}

impl Completion {
    pub const BLANK: Completion = zerocopy::transmute!([0u8; size_of::<Completion>()]);

    pub fn wc_flags(&self) -> u32 {
        (self.flags & !SOLICITED).into()
    }

    /// With `poison`, only the fields that ibv_poll_cq(3) promises for a failure are left. The opcode
    /// then seems to be of the other queue, which is what programs most often ask of it.
    #[cold]
    pub fn as_failure(&self, poison: bool) -> Completion {
        let rubbish: Completion = zerocopy::transmute!([0x5au8; size_of::<Completion>()]);
        let Completion { wr_id, status, qpn, opcode, .. } = *self;
        let opcode = rubbish.opcode | !opcode & IBV_WC_RECV as u8;
        if poison { Completion { wr_id, status, qpn, opcode, ..rubbish } } else { *self }
    }

    /// Whether it wakes a CQ that is armed for solicited completions only.
    #[inline]
    pub fn is_urgent(&self) -> bool {
        self.flags & SOLICITED != 0 || u32::from(self.status) != IBV_WC_SUCCESS
    }
}

/// Takes the completions that a node makes for itself.
pub trait Sink: Send + Sync {
    fn complete(&self, completion: &Completion);
}

/// Counts the places of a work queue that polling has freed.
pub struct Credits {
    returned: AtomicU32,
    /// Whether several CQs return them.
    shared: bool,
}

impl Credits {
    pub fn new(shared: bool) -> Arc<Credits> {
        Arc::new(Credits { returned: AtomicU32::new(0), shared })
    }

    /// Acquire and release: a place is reused only after its last user is done.
    #[inline]
    pub fn returned(&self) -> u32 {
        self.returned.load(Acquire)
    }

    /// Call it with the CQ locked.
    #[inline]
    pub fn give(&self, count: u32) {
        if self.shared {
            self.returned.fetch_add(count, Release);
        } else {
            self.returned.store(self.returned.load(Relaxed).wrapping_add(count), Release);
        }
    }

    pub fn reset(&self, returned: u32) {
        self.returned.store(returned, Release);
    }
}

/// Starts over whenever it is empty, so that a deep CQ costs only what it really holds.
pub struct CompletionRing {
    buffer: Buffer,
    capacity: u32,
    first: u32,
    len: u32,
}

impl CompletionRing {
    pub fn new(capacity: u32, allocator: Option<&Arc<dyn Allocator>>) -> Result<CompletionRing> {
        let buffer = Buffer::new(
            capacity as usize * size_of::<Completion>(),
            allocator,
            Purpose::CompletionQueue,
        )?;
        Ok(CompletionRing { buffer, capacity, first: 0, len: 0 })
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    fn entry(&mut self, at: u32) -> &mut Completion {
        let index = if at >= self.capacity { at - self.capacity } else { at };
        // SAFETY: callers pass less than twice the capacity, and any bytes are a valid entry.
        unsafe { &mut *self.buffer.start().cast::<Completion>().add(index as usize) }
    }

    /// Adds an entry, unless the ring is full.
    #[inline]
    pub fn push(&mut self, completion: &Completion) -> bool {
        if self.len == self.capacity {
            return false;
        }
        *self.entry(self.first + self.len) = *completion;
        self.len += 1;
        true
    }

    pub fn oldest(&mut self) -> Option<&Completion> {
        (self.len > 0).then(|| &*self.entry(self.first))
    }

    #[inline]
    pub fn pop(&mut self) -> Option<&Completion> {
        self.len = self.len.checked_sub(1)?;
        let at = self.first;
        self.first = if self.len == 0 || at + 1 == self.capacity { 0 } else { at + 1 };
        Some(self.entry(at))
    }

    /// Drops the entries that `keep` refuses, and keeps the order of the rest.
    pub fn retain(&mut self, mut keep: impl FnMut(&Completion) -> bool) {
        for _ in 0..self.len {
            if let Some(completion) = self.pop().copied().filter(&mut keep) {
                self.push(&completion);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::VecDeque;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_ring_is_a_bounded_queue(capacity in 1..9u32, steps in prop::collection::vec(0..8u8, 0..200)) {
            let (mut ring, mut model) = (CompletionRing::new(capacity, None).unwrap(), VecDeque::new());
            for (wr_id, step) in (0..).zip(steps) {
                match step {
                    0 => {
                        ring.retain(|entry| entry.wr_id % 3 != 0);
                        model.retain(|wr_id| wr_id % 3 != 0);
                    }
                    1..4 => prop_assert_eq!(ring.pop().map(|entry| entry.wr_id), model.pop_front()),
                    _ => {
                        let fits = model.len() < capacity as usize;
                        prop_assert_eq!(ring.push(&Completion { wr_id, ..Completion::BLANK }), fits);
                        model.extend(fits.then_some(wr_id));
                    }
                }
            }
        }
    }
}
