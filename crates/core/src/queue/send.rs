//! The send queue: a private ring with a producer for the program and a consumer for the engines.
//!
//! A request takes up a place in the queue until a completion that covers it has been polled, but
//! needs its entry only until it has run. So the ring starts over whenever the consumer has caught
//! up, and normally stays in two cache lines.

use super::cq::{CompletionQueue, CqBinding, Credits};
use rustix::io::Errno;
use slab::Slab;
use softhca_abi::*;
use softhca_os::buffer::{Allocator, Buffer, Purpose};
use softhca_shm::{QpContext, Shared};
use softhca_types::efa::MAX_RDMA_SGE;
use softhca_types::limits::MAX_WR;
use softhca_types::reason::{in_range, only_bits};
use softhca_types::{
    Address, Addressing, Cqe, Opcode, QpType, Qpn, Result, Sge, WorkRequest, Wqe, demand, require,
};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use zerocopy::FromBytes;

/// Every entry has room for this many bytes of data, whatever was asked for.
pub const MIN_INLINE: u32 = 64;

/// An entry is a `Wqe`, an `Address` if the QP sends datagrams, and then the request's data.
struct Ring {
    buffer: Buffer,
    stride: usize,
    data_offset: usize,
    mask: u32,
    /// The producer's entries before this one are published.
    head: AtomicU32,
    /// The consumer has finished with the entries before this one.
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

    /// # Safety
    /// The entry must have been staged, and stay as it is while it is borrowed.
    #[inline(always)]
    unsafe fn read(&self, number: u32) -> WorkRequest<'_> {
        let (entry, has_address) = (self.entry(number), self.data_offset > size_of::<Wqe>());
        // SAFETY: the caller's promise, and `check` has made sure that the data fits.
        unsafe {
            let wqe = &*entry.cast::<Wqe>();
            let data = std::slice::from_raw_parts(entry.add(self.data_offset), wqe.data_len());
            WorkRequest {
                wqe,
                data,
                address: has_address.then(|| &*entry.add(size_of::<Wqe>()).cast()),
            }
        }
    }
}

pub struct SqSettings<'a> {
    pub kind: QpType,
    /// The number that its completions show.
    pub qpn: Qpn,
    pub pd: u32,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub may_notify: bool,
    /// Whether an EFA QP takes inline data for WRITEs.
    pub writes_inline: bool,
    pub allocator: Option<&'a Arc<dyn Allocator>>,
    /// Where the bytes are counted.
    pub context: Shared<QpContext>,
}

/// Makes a queue that completes through `cq`.
pub fn send_queue(settings: SqSettings, cq: &CqBinding) -> Result<(SqProducer, SqConsumer)> {
    let SqSettings {
        kind,
        qpn,
        pd,
        cap,
        signal_all,
        may_notify,
        writes_inline,
        allocator,
        context,
    } = settings;
    in_range("max_send_wr", cap.max_send_wr, 0..=MAX_WR)?;
    let data_offset =
        size_of::<Wqe>() + if kind.has_many_peers() { size_of::<Address>() } else { 0 };
    let data = (cap.max_send_sge as usize * size_of::<Sge>())
        .max(cap.max_inline_data.max(MIN_INLINE) as usize);
    let stride = (data_offset + data).next_multiple_of(softhca_os::buffer::ALIGNMENT);
    let entries = cap.max_send_wr.next_power_of_two();
    let buffer = Buffer::new(stride * entries as usize, allocator, Purpose::SendQueue)?;
    let [head, done, base] = [0; 3].map(AtomicU32::new);
    let ring = Arc::new(Ring { buffer, stride, data_offset, mask: entries - 1, head, done, base });
    let producer = SqProducer {
        ring: ring.clone(),
        credits: cq.credits.clone(),
        kind,
        pd,
        addressing: kind.traits().addressing,
        writes_inline,
        opcodes: kind.opcodes() & if may_notify { !0 } else { !Opcode::WriteNotify.bit() },
        cap,
        flags: if signal_all { IBV_SEND_SIGNALED as u8 } else { 0 },
        posted: 0,
        staged: 0,
    };
    let (hold_at, deferred) = Default::default();
    // rdma-core's efa provider reports a READ as a SEND, and libfabric counts on that.
    let read_opcode = if kind.is_efa() { IBV_WC_SEND } else { IBV_WC_RDMA_READ } as u8;
    let (cq, source, (unreported, vendor_err)) = (cq.cq.clone(), cq.source, Default::default());
    let completer = Completer { cq, source, qpn, unreported, read_opcode, vendor_err, context };
    Ok((producer, SqConsumer { ring, oldest: 0, hold_at, deferred, completer }))
}

/// The end where requests are staged, and then published or dropped.
pub struct SqProducer {
    ring: Arc<Ring>,
    credits: Arc<Credits>,
    pub kind: QpType,
    pub pd: u32,
    addressing: Addressing,
    writes_inline: bool,
    opcodes: u32,
    cap: ibv_qp_cap,
    /// Added to every request.
    flags: u8,
    /// How many places have ever been taken, and how many more by the batch.
    posted: u32,
    staged: u32,
}

impl SqProducer {
    pub fn max_sge(&self) -> u32 {
        self.cap.max_send_sge
    }

    pub fn max_inline(&self) -> usize {
        self.cap.max_inline_data as usize
    }

    /// Starts a batch, and drops any that was not published.
    #[inline]
    pub fn begin(&mut self) {
        let head = self.ring.head.load(Relaxed);
        self.staged = 0;
        // Acquire: the consumer has stopped reading the entries that we are about to reuse.
        if self.ring.done.load(Acquire) == head {
            self.ring.base.store(head, Relaxed);
        }
    }

    /// The rules of ibv_post_send(3) and ibv_wr_post(3), for a request that follows `staged`
    /// others. The fast path wants no reasons.
    #[inline(always)]
    fn check<const FAST: bool>(&self, wqe: &Wqe, staged: u32) -> Result<()> {
        macro_rules! rule {
            ($holds:expr, $errno:ident, $($reason:tt)+) => {
                if FAST { require($holds, Errno::$errno)? } else { demand!($holds, Errno::$errno, $($reason)+)? }
            };
        }
        let (&Wqe { opcode, sges, len, is_inline, .. }, kind) = (wqe, self.kind);
        let ibv_qp_cap { max_send_wr, max_send_sge, max_inline_data, .. } = self.cap;
        rule!(
            self.opcodes & opcode.bit() != 0,
            INVAL,
            "{}",
            match kind.opcodes() & opcode.bit() {
                0 => format!("a QP of type {kind} cannot post {opcode}"),
                _ => "write with notify needs IBV_QP_EX_WITH_RDMA_WRITE".into(),
            }
        );
        let taken = self.posted.wrapping_add(staged).wrapping_sub(self.credits.returned());
        rule!(
            taken < max_send_wr,
            NOMEM,
            "all {max_send_wr} places of the send queue are taken; polling a signalled request's completion frees it and those before it"
        );
        rule!(
            u32::from(sges) <= max_send_sge,
            INVAL,
            "the request has {sges} elements, and max_send_sge is {max_send_sge}"
        );
        rule!(sges == 0 || opcode.has_buffers(), INVAL, "{opcode} takes no elements");
        if is_inline {
            rule!(
                len <= max_inline_data.into(),
                INVAL,
                "the request has {len} inline bytes, and max_inline_data is {max_inline_data}"
            );
            rule!(
                opcode.has_buffers() && !opcode.is_rd_atomic(),
                INVAL,
                "{opcode} takes no inline bytes"
            );
        }
        let needs_none = opcode.is_local() && wqe.addressing == Addressing::Connection;
        rule!(
            wqe.addressing == self.addressing || needs_none,
            INVAL,
            "{}",
            match wqe.addressing {
                _ if kind.has_jobs() => "an RU request needs softhcadv_wr_set_ru_addr",
                Addressing::Connection => "a request has no UD address or XRC SRQ number",
                Addressing::Datagram => "only a UD QP takes an address",
                Addressing::Job => "only an RU QP takes an RU address",
                Addressing::XrcSrq => "only an XRC QP takes an SRQ number",
            }
        );
        Ok(())
    }

    /// The further rules of rdma-core's efa provider, for a request that is complete.
    #[inline]
    fn check_for_efa(&self, &Wqe { opcode, flags, sges, is_inline, .. }: &Wqe) -> Result<()> {
        const KNOWN: u32 = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
        let is_signalled = u32::from(flags | self.flags) & IBV_SEND_SIGNALED != 0;
        demand!(is_signalled, Errno::INVAL, "on EFA every request must be signalled")?;
        only_bits("send_flags", flags, KNOWN, Errno::INVAL)?;
        let fits = if is_inline { self.writes_inline } else { u32::from(sges) <= MAX_RDMA_SGE };
        demand!(
            opcode.is_send() || fits,
            Errno::INVAL,
            "on EFA {opcode} takes one element, and inline data only with EFADV_QP_FLAGS_INLINE_WRITE"
        )
    }

    /// The checks that come before anything that a request points to is read.
    #[inline(always)]
    pub fn admit(&self, opcode: Opcode) -> Result<()> {
        self.check::<false>(
            &Wqe { addressing: self.addressing, ..Wqe::new(opcode, 0, 0) },
            self.staged,
        )
    }

    #[inline(always)]
    pub fn stage(&mut self, WorkRequest { wqe, data, address }: WorkRequest) -> Result<()> {
        self.check::<false>(wqe, self.staged)?;
        if self.kind.is_efa() {
            self.check_for_efa(wqe)?;
        }
        let (ring, number) = (&*self.ring, self.ring.head.load(Relaxed).wrapping_add(self.staged));
        // Acquire: as in `begin`.
        require(number.wrapping_sub(ring.done.load(Acquire)) <= ring.mask, Errno::NOMEM)?;
        let (entry, data) = (ring.entry(number), data.get(..wqe.data_len()).ok_or(Errno::INVAL)?);
        // SAFETY: the consumer is done with this entry, which has room for what `check` allows.
        unsafe {
            entry.cast::<Wqe>().write(Wqe { flags: wqe.flags | self.flags, ..*wqe });
            if let Some(address) = address.filter(|_| ring.data_offset > size_of::<Wqe>()) {
                entry.add(size_of::<Wqe>()).cast::<Address>().write(*address);
            }
            match Sge::read_from_bytes(data) {
                Ok(only) => entry.add(ring.data_offset).cast::<Sge>().write(only),
                Err(_) => entry.add(ring.data_offset).copy_from(data.as_ptr(), data.len()),
            }
        }
        self.staged += 1;
        Ok(())
    }

    /// Shows `look` each request of the batch. It returns the request's `fault`.
    pub fn review(&mut self, mut look: impl FnMut(WorkRequest) -> u8) {
        let head = self.ring.head.load(Relaxed);
        for number in (0..self.staged).map(|ahead| head.wrapping_add(ahead)) {
            // SAFETY: it is staged, and the consumer cannot see it yet.
            unsafe {
                (*self.ring.entry(number).cast::<Wqe>()).fault = look(self.ring.read(number))
            };
        }
    }

    #[inline]
    pub fn publish(&mut self) {
        let staged = std::mem::take(&mut self.staged);
        self.posted = self.posted.wrapping_add(staged);
        // Release: the consumer may read the entries.
        self.ring.head.store(self.ring.head.load(Relaxed).wrapping_add(staged), Release);
    }

    /// Has `run` carry out a valid request without queueing it, if the queue is empty.
    #[inline(always)]
    pub fn bypass(
        &mut self,
        consumer: &mut SqConsumer,
        WorkRequest { wqe, address, .. }: WorkRequest,
        run: impl FnOnce() -> Option<()>,
    ) -> Option<()> {
        (consumer.queued() == 0 && self.check::<true>(wqe, 0).is_ok()).then_some(())?;
        (address.is_none() || !self.kind.is_efa() || self.check_for_efa(wqe).is_ok())
            .then_some(())?;
        run()?;
        self.posted = self.posted.wrapping_add(1);
        consumer.completer.complete(&Wqe { flags: wqe.flags | self.flags, ..*wqe }, IBV_WC_SUCCESS);
        Some(())
    }

    /// Empties the queue. Its completions must already have been purged.
    pub fn reset(&mut self, consumer: &mut SqConsumer) {
        (0..consumer.queued()).for_each(|_| consumer.release_oldest());
        consumer.deferred.clear();
        consumer.completer.unreported = 0;
        self.credits.reset(self.posted);
    }
}

struct Completer {
    cq: Arc<CompletionQueue>,
    source: u32,
    qpn: Qpn,
    /// How many requests have ended since the last completion, which frees their places too.
    unreported: u32,
    /// What a READ completes as.
    read_opcode: u8,
    /// For the next completion.
    vendor_err: u8,
    context: Shared<QpContext>,
}

impl Completer {
    #[inline(always)]
    fn complete(&mut self, wqe: &Wqe, status: ibv_wc_status) {
        self.context.stats.add_bytes(if status == IBV_WC_SUCCESS { wqe.len } else { 0 });
        self.unreported += 1;
        if status != IBV_WC_SUCCESS || wqe.has(IBV_SEND_SIGNALED) {
            self.report(wqe.wr_id, wqe.opcode, wqe.len, status);
        }
    }

    #[inline(never)]
    fn report(&mut self, wr_id: u64, opcode: Opcode, len: u64, status: ibv_wc_status) {
        let has_immediate = matches!(opcode, Opcode::SendImm | Opcode::WriteImm);
        self.cq.complete(&Cqe {
            wr_id,
            source: self.source,
            credits: std::mem::take(&mut self.unreported),
            qpn: self.qpn,
            byte_len: len as u32,
            status: status as u8,
            opcode: if opcode == Opcode::Read {
                self.read_opcode
            } else {
                opcode.completes_as() as u8
            },
            vendor_err: std::mem::take(&mut self.vendor_err),
            flags: if has_immediate { IBV_WC_WITH_IMM as u8 } else { 0 },
            ..Cqe::default()
        });
    }
}

/// The end where requests are carried out and retired.
pub struct SqConsumer {
    ring: Arc<Ring>,
    /// Our copy of the ring's `done`.
    oldest: u32,
    /// While the queue drains: the first request that must not be started.
    pub hold_at: Option<u32>,
    /// Requests that have left the ring and are not retired, which may happen in any order.
    deferred: Slab<(Wqe, Box<[u8]>, Option<Address>)>,
    completer: Completer,
}

impl SqConsumer {
    /// The number of the oldest request in the ring.
    #[inline]
    pub fn oldest(&self) -> u32 {
        self.oldest
    }

    /// How many requests are in the ring. Acquire: pairs with `publish`.
    #[inline(always)]
    pub fn queued(&self) -> u32 {
        self.ring.head.load(Acquire).wrapping_sub(self.oldest)
    }

    /// Request `number`, if it is in the ring.
    #[inline(always)]
    pub fn get(&self, number: u32) -> Option<WorkRequest<'_>> {
        // SAFETY: it is published, and cannot be released while it is borrowed.
        (number.wrapping_sub(self.oldest) < self.queued())
            .then(|| unsafe { self.ring.read(number) })
    }

    /// As `get`, unless it is the one that is held back.
    #[inline(always)]
    pub fn startable(&self, number: u32) -> Option<WorkRequest<'_>> {
        self.get(number).filter(|_| self.hold_at != Some(number))
    }

    #[inline(always)]
    pub fn current(&self) -> Option<WorkRequest<'_>> {
        self.get(self.oldest)
    }

    #[inline(always)]
    fn release_oldest(&mut self) {
        self.oldest = self.oldest.wrapping_add(1);
        // Release: the producer may reuse the entry.
        self.ring.done.store(self.oldest, Release);
    }

    /// Ends the oldest request in the ring.
    #[inline]
    pub fn retire(&mut self, status: ibv_wc_status) -> Option<()> {
        let wqe = *self.current()?.wqe;
        // This comes first, because polling the completion frees the place.
        self.release_oldest();
        self.completer.complete(&wqe, status);
        Some(())
    }

    /// Takes the oldest request out of the ring, so that it holds up none behind it. It keeps its
    /// place in the queue, under the tag that is returned.
    pub fn defer(&mut self) -> Option<usize> {
        let request = self.current()?;
        let copy = (*request.wqe, request.data.into(), request.address.copied());
        self.release_oldest();
        Some(self.deferred.insert(copy))
    }

    pub fn deferred(&self, tag: usize) -> Option<WorkRequest<'_>> {
        let (wqe, data, address) = self.deferred.get(tag)?;
        Some(WorkRequest { wqe, data, address: address.as_ref() })
    }

    /// How many requests have been deferred and not retired.
    #[inline]
    pub fn deferrals(&self) -> u32 {
        self.deferred.len() as u32
    }

    /// A `vendor_err` of 0 stands for the usual one.
    pub fn retire_deferred(&mut self, tag: usize, status: ibv_wc_status, vendor_err: u8) {
        if let Some((wqe, ..)) = self.deferred.try_remove(tag) {
            let completer = &mut self.completer;
            completer.vendor_err = vendor_err;
            completer.complete(&wqe, status);
            // The completion that was meant to cover an unsignalled one may have gone ahead of it.
            if completer.unreported > 0 {
                completer.unreported -= 1;
                completer.cq.free_place(completer.source);
            }
        }
    }

    pub fn flush(&mut self) {
        (self.deferred.drain())
            .for_each(|(wqe, ..)| self.completer.complete(&wqe, IBV_WC_WR_FLUSH_ERR));
        while self.retire(IBV_WC_WR_FLUSH_ERR).is_some() {}
    }
}
