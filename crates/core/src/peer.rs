//! A process that we send to, which may be our own.

use crate::memory::AddressSpace;
use crate::queue::cqe_ring::CqeWriter;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softhca_os::log::Log;
use softhca_shm::{AccessGuard, CqInfo, ReaderSlot, Segment, Shared};
use softhca_shm::{Alias, Aliases, SenderState};
use softhca_types::Result;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

/// There is at most one for each process, which makes us the only writer of our CQE rings.
pub struct Peer {
    pub space: AddressSpace,
    /// Our own id in the fabric, and our part of the peer's segment.
    pub sender: u8,
    pub(crate) sender_state: Shared<SenderState>,
    /// Whether requests must go to it as packets. Relaxed: a copy that is denied finds out again.
    pub needs_packets: AtomicBool,
    has_reader_slots: bool,
    pub(crate) log: Log,
    /// By the offset of the CQ's shared state, with the CQ's serial.
    writers: Mutex<FxHashMap<u64, (u64, Weak<CqeWriter>)>>,
    aliases: OnceLock<Aliases>,
}

impl Peer {
    /// # Safety
    /// The grace periods of `own` must cover its guards in this peer.
    pub unsafe fn new(
        space: AddressSpace,
        own: &Segment,
        needs_packets: bool,
        log: Log,
    ) -> Arc<Peer> {
        let (sender, sender_state) = (own.process, space.segment.sender_state(own.process));
        let has_barriers = |one: &&Segment| one.header().process.barriers.load(Relaxed) != 0;
        let has_reader_slots = [own, &space.segment].iter().all(has_barriers);
        sender_state.pid.store(std::process::id(), Relaxed);
        space.segment.header().senders.insert(sender);
        let (needs_packets, writers) = (needs_packets.into(), Mutex::default());
        Arc::new(Peer {
            space,
            sender,
            sender_state,
            needs_packets,
            has_reader_slots,
            log,
            writers,
            aliases: OnceLock::new(),
        })
    }

    #[inline]
    pub fn segment(&self) -> &Arc<Segment> {
        &self.space.segment
    }

    /// Sets one of our guards in it, trying `hint` first.
    #[inline]
    pub fn guard(&self, hint: usize) -> Option<AccessGuard<'_>> {
        // SAFETY: the promise that `new` asks for, and we are among its senders.
        unsafe { self.sender_state.guard(hint) }
    }

    #[inline]
    pub fn find_alias(&self, alias: Alias) -> Option<u32> {
        let open = || Aliases::open(self.segment()).map(|table| self.aliases.get_or_init(|| table));
        self.aliases.get().or_else(open)?.find(alias)
    }

    pub(crate) fn reader_slot(&self) -> Option<ReaderSlot> {
        // SAFETY: as above.
        self.has_reader_slots.then(|| unsafe { ReaderSlot::take(&self.sender_state) })?
    }

    pub(crate) fn writer(&self, cq: &CqInfo) -> Result<Arc<CqeWriter>> {
        let mut writers = self.writers.lock();
        let known = writers.get(&cq.shared_state).filter(|known| known.0 == cq.serial);
        if let Some(writer) = known.and_then(|known| known.1.upgrade()) {
            return Ok(writer);
        }
        let writer = Arc::new(CqeWriter::new(self.segment().clone(), cq, self.sender)?);
        writers.insert(cq.shared_state, (cq.serial, Arc::downgrade(&writer)));
        Ok(writer)
    }
}
