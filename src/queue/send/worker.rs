//! The engines' end of the send queue.

use super::{Request, Ring};
use crate::queue::completion::{Completion, Sink};
use crate::queue::wqe::Opcode;
use crate::shm::Qpn;
use crate::shm::segment::One;
use crate::shm::slot::Slot;
use softhca_abi::*;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The end where WQEs are carried out and completed, in order.
pub struct Worker {
    pub(super) ring: Arc<Ring>,
    /// Our copy of the ring's `done`.
    pub(super) oldest: u32,
    pub(super) sink: Arc<dyn Sink>,
    pub(super) source: u32,
    pub(super) qpn: Qpn,
    /// Completions cover the entries before this one.
    pub(super) reported: u32,
    /// Its card counts the bytes.
    pub(super) slot: One<Slot>,
}

impl Worker {
    /// The number of the oldest WQE that has not been retired.
    #[inline]
    pub fn oldest(&self) -> u32 {
        self.oldest
    }

    /// How many WQEs have been published and not retired.
    pub fn pending(&self) -> u32 {
        self.ring.head.load(Relaxed).wrapping_sub(self.oldest)
    }

    /// WQE `number`, if it has been published and not retired.
    #[inline(always)]
    pub fn get(&self, number: u32) -> Option<Request<'_>> {
        // Acquire: pairs with `publish`.
        let waiting = self.ring.head.load(Acquire).wrapping_sub(self.oldest);
        (number.wrapping_sub(self.oldest) < waiting).then(|| self.published(number))
    }

    #[inline(always)]
    fn published(&self, number: u32) -> Request<'_> {
        let entry = self.ring.entry(number);
        // SAFETY: callers have checked that it is published, and `retire` cannot be called while
        // it is borrowed.
        Request { wqe: unsafe { &*entry.cast() }, data: entry.wrapping_add(self.ring.data_offset) }
    }

    #[inline(always)]
    pub fn current(&self) -> Option<Request<'_>> {
        // Acquire: pairs with `publish`.
        (self.ring.head.load(Acquire) != self.oldest).then(|| self.published(self.oldest))
    }

    #[inline(always)]
    fn release_oldest(&mut self) {
        self.oldest = self.oldest.wrapping_add(1);
        // Release: the poster may reuse the entry.
        self.ring.done.store(self.oldest, Release);
    }

    /// Ends the oldest WQE, of which these are the parts.
    #[inline(always)]
    pub(super) fn end(
        &mut self,
        wr_id: u64,
        (opcode, flags): (Opcode, u8),
        len: u64,
        status: ibv_wc_status,
    ) {
        self.slot.card.add_bytes(if status == IBV_WC_SUCCESS { len } else { 0 });
        // This comes first, because polling the completion frees the place.
        self.release_oldest();
        if status != IBV_WC_SUCCESS || u32::from(flags) & IBV_SEND_SIGNALED != 0 {
            self.report(wr_id, opcode, len, status);
        }
    }

    #[inline(never)]
    fn report(&mut self, wr_id: u64, opcode: Opcode, len: u64, status: ibv_wc_status) {
        let has_immediate = matches!(opcode, Opcode::SendImm | Opcode::WriteImm);
        self.sink.complete(&Completion {
            wr_id,
            source: self.source,
            credits: self.oldest.wrapping_sub(std::mem::replace(&mut self.reported, self.oldest)),
            qpn: self.qpn,
            byte_len: len as u32,
            status: status as u8,
            opcode: opcode.completes_as() as u8,
            flags: if has_immediate { IBV_WC_WITH_IMM as u8 } else { 0 },
            ..Completion::BLANK
        });
    }

    /// Ends the oldest WQE. Returns false if there is none.
    #[inline]
    pub fn retire(&mut self, status: ibv_wc_status) -> bool {
        let Some(Request { wqe, .. }) = self.current() else { return false };
        self.end(wqe.wr_id, (wqe.opcode, wqe.flags), wqe.len, status);
        true
    }
}
