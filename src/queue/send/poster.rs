//! The program's end of the send queue, and the rules for what it may post.

use super::{MIN_INLINE, Request, Ring, Worker};
use crate::debug::reason::{because, demand};
use crate::queue::completion::Credits;
use crate::queue::wqe::{Address, Opcode, QpType, Wqe};
use crate::shm::Qpn;
use crate::sys::{Errno, Result};
use softhca_abi::*;
use softhca_control::command::Plain;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Reads an element field by field. The program has just written it so, and one wide load would
/// have to wait for those stores to reach the cache.
#[inline(always)]
fn load_sge(sge: &ibv_sge) -> ibv_sge {
    // SAFETY: it is a reference.
    ibv_sge { addr: unsafe { std::ptr::read_volatile(&sge.addr) }, ..*sge }
}

/// The end where WQEs are staged, and then published or dropped.
pub struct Poster {
    pub(super) ring: Arc<Ring>,
    pub(super) credits: Arc<Credits>,
    pub kind: QpType,
    pub(super) opcodes: u32,
    pub(super) cap: ibv_qp_cap,
    /// Added to every WQE.
    pub(super) flags: u8,
    /// The number of the next entry.
    pub(super) staged: u32,
    /// The newest entry of the batch.
    pub(super) last: Option<NonNull<u8>>,
}

// SAFETY: `last` points into the ring, which it keeps.
unsafe impl Send for Poster {}

impl Poster {
    /// Starts a batch, and drops any that was not published.
    #[inline]
    pub fn begin(&mut self) {
        (self.staged, self.last) = (self.ring.head.load(Relaxed), None);
        // Acquire: the engine has stopped reading the entries that we are about to reuse.
        if self.ring.done.load(Acquire) == self.staged {
            self.ring.base.store(self.staged, Relaxed);
        }
    }

    #[inline(always)]
    pub fn stage(&mut self, wqe: Wqe) -> Result<Draft<'_>> {
        if self.opcodes & wqe.opcode.bit() == 0 {
            return Err(self.unsuited(wqe.opcode));
        }
        if !self.has_room_for(self.staged) {
            return Err(self.full());
        }
        let entry = self.ring.entry(self.staged);
        // SAFETY: the queue has room, so the engine is done with this entry.
        unsafe { entry.cast::<Wqe>().write(Wqe { flags: wqe.flags | self.flags, ..wqe }) };
        (self.staged, self.last) = (self.staged.wrapping_add(1), NonNull::new(entry));
        Ok(Draft { entry, poster: self })
    }

    /// Whether `stage` and the setters would take a WQE of one element or inline bytes, as the next
    /// after those that `worker` has retired.
    #[inline(always)]
    pub fn would_take(&self, wqe: &Wqe, worker: &Worker) -> bool {
        let fits = match wqe.is_inline {
            true => wqe.len <= self.cap.max_inline_data.into() && !wqe.opcode.fetches(),
            false => self.cap.max_send_sge > 0,
        };
        fits && self.opcodes & wqe.opcode.bit() != 0 && self.has_room_for(worker.oldest)
    }

    #[inline(always)]
    fn has_room_for(&self, number: u32) -> bool {
        number.wrapping_sub(self.credits.returned()) < self.cap.max_send_wr
    }

    /// Counts a request that has succeeded without being queued. The queue must be empty.
    #[inline(always)]
    pub fn pass(&self, wqe: &Wqe, worker: &mut Worker) {
        // Relaxed: the caller has both ends.
        worker.ring.head.store(worker.oldest.wrapping_add(1), Relaxed);
        worker.end(wqe.wr_id, (wqe.opcode, wqe.flags | self.flags), wqe.len, IBV_WC_SUCCESS);
    }

    #[cold]
    fn unsuited(&self, opcode: Opcode) -> Errno {
        because!(Errno::INVAL, "a QP of type {} cannot post {opcode}", self.kind)
    }

    #[cold]
    fn full(&self) -> Errno {
        because!(
            Errno::NOMEM,
            "all {} places of the send queue are taken; polling a signalled request's completion frees it and those before it",
            self.cap.max_send_wr
        )
    }

    /// Shows `look` each WQE of the batch. It returns the WQE's `fault`.
    pub fn review(&mut self, mut look: impl FnMut(Request) -> u8) {
        let first = self.ring.head.load(Relaxed);
        for ahead in 0..self.staged.wrapping_sub(first) {
            let entry = self.ring.entry(first.wrapping_add(ahead));
            let (wqe, data) = (entry.cast::<Wqe>(), entry.wrapping_add(self.ring.data_offset));
            // SAFETY: `stage` wrote it, and the engine cannot see it yet.
            unsafe { (*wqe).fault = look(Request { wqe: &*wqe, data }) };
        }
    }

    /// The WQE that was staged last.
    #[inline]
    pub fn last(&mut self) -> Result<Draft<'_>> {
        Ok(Draft { entry: self.last.ok_or(Errno::INVAL)?.as_ptr(), poster: self })
    }

    /// Drops the WQE that was staged last.
    pub fn unstage(&mut self) {
        (self.staged, self.last) = (self.staged.wrapping_sub(1), None);
    }

    #[inline]
    pub fn publish(&mut self) {
        // Release: the engine may read the entries.
        self.ring.head.store(self.staged, Release);
        self.last = None;
    }

    /// Empties the queue. Its completions must already have been purged.
    pub fn reset(&mut self, worker: &mut Worker) {
        self.staged = self.ring.head.load(Relaxed);
        self.ring.done.store(self.staged, Relaxed);
        (worker.oldest, worker.reported) = (self.staged, self.staged);
        self.credits.reset(self.staged);
    }
}

#[cold]
fn unfit(opcode: Opcode, count: usize, (things, limit): (&str, &str), most: u32) -> Errno {
    if count > most as usize {
        because!(Errno::INVAL, "the request has {count} {things}, and {limit} is {most}")
    } else {
        because!(Errno::INVAL, "{opcode} takes no {things}")
    }
}

/// A staged WQE, to which data and a destination may be added.
pub struct Draft<'a> {
    entry: *mut u8,
    poster: &'a mut Poster,
}

impl Draft<'_> {
    #[inline]
    pub fn wqe(&mut self) -> &mut Wqe {
        // SAFETY: `stage` wrote it, and the engine cannot see it yet.
        unsafe { &mut *self.entry.cast() }
    }

    #[inline]
    fn data<T>(&self) -> *mut T {
        self.entry.wrapping_add(self.poster.ring.data_offset).cast()
    }

    #[inline(always)]
    pub fn set_list(&mut self, list: &[ibv_sge]) -> Result<()> {
        if list.len() > self.poster.cap.max_send_sge as usize || !self.wqe().opcode.has_buffers() {
            return Err(unfit(
                self.wqe().opcode,
                list.len(),
                ("elements", "max_send_sge"),
                self.poster.cap.max_send_sge,
            ));
        }
        let store = |at: usize, sge: &ibv_sge| {
            // SAFETY: an entry has room for `max_send_sge` elements.
            unsafe { self.data::<ibv_sge>().add(at).write(load_sge(sge)) };
            u64::from(sge.length)
        };
        let len = match list {
            [only] => store(0, only),
            _ => list.iter().enumerate().map(|(at, sge)| store(at, sge)).sum(),
        };
        let wqe = self.wqe();
        (wqe.len, wqe.sges, wqe.is_inline) = (len, list.len() as u8, false);
        Ok(())
    }

    /// Copies the program's bytes into the WQE. Nothing is read unless all of them fit.
    ///
    /// # Safety
    /// Each part must be readable.
    #[inline]
    pub unsafe fn set_inline(
        &mut self,
        parts: impl Iterator<Item = (*const u8, usize)> + Clone,
    ) -> Result<()> {
        let (opcode, len) = (
            self.wqe().opcode,
            parts.clone().fold(0, |len: usize, part| len.saturating_add(part.1)),
        );
        let room = self.poster.cap.max_inline_data;
        if len > room as usize || !opcode.has_buffers() || opcode.fetches() {
            return Err(unfit(opcode, len, ("inline bytes", "max_inline_data"), room));
        }
        let mut at = 0;
        for (start, part) in parts.filter(|part| part.1 > 0) {
            let part = part.min(len - at);
            // SAFETY: the caller's promise, and `len` bytes fit.
            unsafe { self.data::<u8>().add(at).copy_from_nonoverlapping(start, part) };
            at += part;
        }
        let wqe = self.wqe();
        (wqe.len, wqe.sges, wqe.is_inline) = (len as u64, 0, true);
        Ok(())
    }

    /// Stores the data of a request that has no buffers.
    pub fn set_record<T: Plain>(&mut self, record: T) {
        const { assert!(size_of::<T>() <= MIN_INLINE as usize) };
        // SAFETY: every entry has that much room.
        unsafe { self.data::<T>().write_unaligned(record) };
    }

    #[inline]
    pub fn set_datagram(&mut self, address: &Address, qpn: u32, qkey: u32) -> Result<()> {
        demand!(self.poster.kind == QpType::Ud, Errno::INVAL, "only a UD QP takes an address")?;
        // SAFETY: a UD entry has room for an address.
        unsafe { self.entry.add(size_of::<Wqe>()).cast::<Address>().write(*address) };
        (self.wqe().destination, self.wqe().qkey) = (Qpn(qpn & Qpn::MULTICAST.0), qkey);
        Ok(())
    }

    #[inline]
    pub fn set_srq(&mut self, number: u32) -> Result<()> {
        self.wqe().destination = Qpn(number);
        demand!(
            self.poster.kind == QpType::XrcSend,
            Errno::INVAL,
            "only an XRC QP takes an SRQ number"
        )
    }
}
