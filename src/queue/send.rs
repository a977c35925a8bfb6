//! The send queue: a private ring with one end for the poster and one for the engine.
//!
//! A WQE takes up a place in the queue until a completion that covers it has been polled, but needs
//! its bytes only until it has run. So the ring starts over whenever the engine has caught up, and
//! normally stays in two cache lines.

use super::completion::{Completion, Credits, Sink};
use super::wqe::{Address, Opcode, QpType, Wqe};
use crate::debug::reason::{because, demand};
use crate::shm::Qpn;
use crate::shm::segment::One;
use crate::shm::slot::Slot;
use crate::sys::buffer::{self, Allocator, Buffer, Purpose};
use crate::sys::{Errno, Result};
use softhca_abi::*;
use softhca_control::command::Plain;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Every entry has room for this many bytes of data, whatever was asked for.
pub const MIN_INLINE: u32 = 64;

/// Reads an element field by field. The program has just written it so, and one wide load would
/// have to wait for those stores to reach the cache.
#[inline(always)]
fn load_sge(sge: &ibv_sge) -> ibv_sge {
    // SAFETY: it is a reference.
    ibv_sge { addr: unsafe { std::ptr::read_volatile(&sge.addr) }, ..*sge }
}

struct Ring {
    buffer: Buffer,
    stride: usize,
    /// Where an entry's data starts. A UD entry has its address before that.
    data_offset: usize,
    mask: u32,
    /// The poster's entries before this one are published.
    head: AtomicU32,
    /// The engine has finished with the entries before this one.
    done: AtomicU32,
    /// The entry that lies first in the buffer. It changes only while `done` equals `head`.
    base: AtomicU32,
}

impl Ring {
    #[inline]
    fn entry(&self, number: u32) -> *mut u8 {
        let index = number.wrapping_sub(self.base.load(Relaxed)) & self.mask;
        self.buffer.start().wrapping_add(index as usize * self.stride)
    }
}

pub struct Settings<'a> {
    pub kind: QpType,
    pub qpn: Qpn,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub allocator: Option<&'a Arc<dyn Allocator>>,
}

/// Makes a queue whose completions go to `sink`, under the number `source`.
pub fn queue(
    settings: &Settings,
    credits: Arc<Credits>,
    sink: Arc<dyn Sink>,
    source: u32,
    slot: One<Slot>,
) -> Result<(Poster, Worker)> {
    let Settings { kind, qpn, cap, signal_all, allocator } = *settings;
    let data_offset = size_of::<Wqe>() + if kind == QpType::Ud { size_of::<Address>() } else { 0 };
    let data = (cap.max_send_sge as usize * size_of::<ibv_sge>())
        .max(cap.max_inline_data.max(MIN_INLINE) as usize);
    let (stride, entries) = (
        (data_offset + data).next_multiple_of(buffer::ALIGNMENT),
        cap.max_send_wr.next_power_of_two(),
    );
    let buffer = Buffer::new(stride * entries as usize, allocator, Purpose::SendQueue)?;
    let [head, done, base] = [0; 3].map(AtomicU32::new);
    let ring = Arc::new(Ring { buffer, stride, data_offset, mask: entries - 1, head, done, base });
    let flags = if signal_all { IBV_SEND_SIGNALED as u8 } else { 0 };
    let poster = Poster {
        ring: ring.clone(),
        credits,
        kind,
        opcodes: kind.opcodes(),
        cap,
        flags,
        staged: 0,
        last: None,
    };
    Ok((poster, Worker { ring, oldest: 0, sink, source, qpn, reported: 0, slot }))
}

/// The end where WQEs are staged, and then published or dropped.
pub struct Poster {
    ring: Arc<Ring>,
    credits: Arc<Credits>,
    pub kind: QpType,
    opcodes: u32,
    cap: ibv_qp_cap,
    /// Added to every WQE.
    flags: u8,
    /// The number of the next entry.
    staged: u32,
    /// The newest entry of the batch.
    last: Option<NonNull<u8>>,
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

/// A WQE and its data. Two words, so that it is passed in registers.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub wqe: &'a Wqe,
    data: *const u8,
}

impl<'a> Request<'a> {
    /// A request that is carried out without being queued. It has no address.
    ///
    /// # Safety
    /// `data` must hold the WQE's elements or inline bytes for `'a`.
    #[inline(always)]
    pub unsafe fn outside_ring(wqe: &'a Wqe, data: *const u8) -> Request<'a> {
        Request { wqe, data }
    }

    #[inline]
    fn data<T>(self, len: usize) -> &'a [T] {
        // SAFETY: callers ask only for plain data that lies inside the entry, which is zeroed or
        // written, and which the poster leaves alone until it is retired.
        unsafe { std::slice::from_raw_parts(self.data.cast(), len) }
    }

    #[inline]
    pub fn list(self) -> &'a [ibv_sge] {
        self.data(self.wqe.sges.into())
    }

    #[inline]
    pub fn inline(self) -> Option<&'a [u8]> {
        self.wqe.is_inline.then(|| self.data(self.wqe.len as usize))
    }

    pub fn record<T: Plain>(self) -> T {
        T::read_from_prefix(self.data(MIN_INLINE as usize))
            .map_or_else(|_| T::new_zeroed(), |read| read.0)
    }

    /// A datagram's address.
    #[inline]
    pub fn address(self) -> Option<&'a Address> {
        let gap = self.data.addr() - (&raw const *self.wqe).addr() - size_of::<Wqe>();
        // SAFETY: as for `data`, and only UD entries have this gap.
        (gap > 0).then(|| unsafe { &*self.data.sub(gap).cast() })
    }
}

/// The end where WQEs are carried out and completed, in order.
pub struct Worker {
    ring: Arc<Ring>,
    /// Our copy of the ring's `done`.
    oldest: u32,
    sink: Arc<dyn Sink>,
    source: u32,
    qpn: Qpn,
    /// Completions cover the entries before this one.
    reported: u32,
    /// Its card counts the bytes.
    slot: One<Slot>,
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
    fn end(&mut self, wr_id: u64, (opcode, flags): (Opcode, u8), len: u64, status: ibv_wc_status) {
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
