//! The completion queue.
//!
//! Its entries are in a private ring. Before that is read or added to, whatever has arrived in the
//! senders' CQE rings is moved into it, so entries keep the order in which they were made.

use super::cqe_ring::{Arming, CqeRings, Words};
use super::events::Events;
use super::inline::Inlining;
use super::receive::{ReceiveQueue, Ticket};
use crate::memory::{IoVec, KeyUse, Keys, Scatter};
use rustix::io::Errno;
use slab::Slab;
use softhca_abi::*;
use softhca_os::buffer::{Allocator, Buffer, Purpose};
use softhca_os::lock::{Guard, Lock};
use softhca_os::log::Log;
use softhca_os::{now, timestamp};
use softhca_shm::GracePeriod;
use softhca_shm::{CqInfo, Heaps, Segment, error_detail};
use softhca_types::Access;
use softhca_types::limits::MAX_CQE;
use softhca_types::reason::{counted, in_range};
use softhca_types::{Cqe, Note, Qpn, Result, demand, status_name};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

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
    pub(crate) fn returned(&self) -> u32 {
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

    pub(crate) fn reset(&self, returned: u32) {
        self.returned.store(returned, Release);
    }
}

/// Starts over whenever it is empty, so that a deep CQ costs only what it really holds.
struct Entries {
    buffer: Buffer,
    capacity: u32,
    first: u32,
    len: u32,
}

impl Entries {
    fn new(capacity: u32, allocator: Option<&Arc<dyn Allocator>>) -> Result<Entries> {
        in_range("cqe", capacity, 1..=MAX_CQE)?;
        let size = capacity as usize * size_of::<Cqe>();
        let buffer = Buffer::new(size, allocator, Purpose::CompletionQueue)?;
        Ok(Entries { buffer, capacity, first: 0, len: 0 })
    }

    #[inline]
    fn entry(&mut self, at: u32) -> &mut Cqe {
        let index = if at >= self.capacity { at - self.capacity } else { at };
        // SAFETY: callers pass less than twice the capacity, and any bytes are a valid entry.
        unsafe { &mut *self.buffer.start().cast::<Cqe>().add(index as usize) }
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    /// Adds an entry, unless the ring is full.
    #[inline(always)]
    fn push(&mut self, cqe: Cqe) -> bool {
        if self.is_full() {
            return false;
        }
        let to: &mut Words = zerocopy::transmute_mut!(self.entry(self.first + self.len));
        let words: Words = zerocopy::transmute!(cqe);
        // A wider copy would go by way of the stack, and its loads would wait for every earlier
        // store, even one to a peer's cache line.
        for (to, word) in to.iter_mut().zip(words) {
            // SAFETY: it is a reference.
            unsafe { std::ptr::write_volatile(to, word) };
        }
        self.len += 1;
        true
    }

    #[inline]
    fn pop(&mut self) -> Option<&Cqe> {
        self.len = self.len.checked_sub(1)?;
        let at = self.first;
        self.first = if self.len == 0 || at + 1 == self.capacity { 0 } else { at + 1 };
        Some(self.entry(at))
    }
}

/// For `--check`: hears of each entry as it is polled.
pub type PollObserver = Box<dyn Fn(&Cqe) + Send>;

/// A queue that completes into the CQ.
struct Source {
    credits: Arc<Credits>,
    /// With the PD of their buffers.
    receives: Option<(Arc<ReceiveQueue>, u32)>,
    /// Interrupted when the CQ overruns. `None` once it only waits for its purged entries to go.
    object: Option<u32>,
    observer: Option<PollObserver>,
    /// Those of its entries that have one, in order, with whether the entry has used no receive.
    notes: VecDeque<(Note, bool)>,
    /// Whether entries may come that have used no receive.
    spares_receives: bool,
    /// How many of the entries are its own, and how many of those, the oldest, are purged.
    entries: u32,
    purged: u32,
}

struct State {
    entries: Entries,
    rings: CqeRings,
    sources: Slab<Source>,
    /// How many of the entries are purged, and wait to be skipped.
    purged: u32,
    scatter: Option<Box<Scatter>>,
    /// That of the last entry to be taken that had one.
    note: Note,
}

impl State {
    /// Takes the oldest entry, which frees places in its queue.
    #[inline]
    fn pop(&mut self) -> Option<(&Cqe, &Note)> {
        while self.purged > 0 && self.skip_oldest() {}
        let cqe = self.entries.pop()?;
        if let Some(source) = self.sources.get_mut(cqe.source as usize) {
            source.observer.iter().for_each(|observe| observe(cqe));
            source.entries -= 1;
            source.credits.give(cqe.credits);
            if cqe.has_note() {
                self.note = source.notes.pop_front().unwrap_or_default().0;
            }
        }
        Some((cqe, &self.note))
    }

    /// Drops the oldest entry if it is purged.
    #[cold]
    fn skip_oldest(&mut self) -> bool {
        let at = self.entries.entry(self.entries.first).source as usize;
        let Some(source) = self.sources.get_mut(at).filter(|source| source.purged > 0) else {
            return false;
        };
        (source.purged, source.entries) = (source.purged - 1, source.entries - 1);
        if source.entries == 0 && source.object.is_none() {
            self.sources.remove(at);
        }
        self.purged -= 1;
        self.entries.pop().is_some()
    }

    /// Frees the room of the purged entries.
    fn compact(&mut self) {
        for _ in 0..if self.purged > 0 { self.entries.len } else { 0 } {
            if !self.skip_oldest() {
                self.entries.pop().copied().map(|kept| self.entries.push(kept));
            }
        }
    }
}

pub struct CqSettings {
    pub depth: u32,
    pub channel: Option<Events>,
    pub async_events: Events,
    pub timestamps: bool,
    pub ignore_overrun: bool,
    pub allocator: Option<Arc<dyn Allocator>>,
    /// The number under which senders interrupt its owner.
    pub object: u32,
}

pub struct CompletionQueue {
    state: Lock<State>,
    pub settings: CqSettings,
    pub info: CqInfo,
    /// Relaxed: it changes under the lock, and QPs are then interrupted.
    overrun: AtomicBool,
    /// How often it has been polled, and how many inline payloads it has placed. Relaxed: hints.
    polls: AtomicU32,
    placed: AtomicU32,
    keys: Arc<Keys>,
    segment: Arc<Segment>,
    log: Log,
}

impl CompletionQueue {
    pub fn new(
        heaps: &Heaps,
        keys: Arc<Keys>,
        log: Log,
        settings: CqSettings,
    ) -> Result<Arc<CompletionQueue>> {
        let entries = Entries::new(settings.depth, settings.allocator.as_ref())?;
        let rings =
            CqeRings::new(heaps, settings.depth, settings.channel.is_some(), settings.object)?;
        let info = CqInfo { timestamps: settings.timestamps.into(), ..rings.info };
        let (sources, purged, scatter, note) = Default::default();
        let state = Lock::new(State { entries, rings, sources, purged, scatter, note });
        let ((overrun, polls, placed), segment) = (Default::default(), heaps.segment.clone());
        Ok(Arc::new(CompletionQueue {
            state,
            settings,
            info,
            overrun,
            polls,
            placed,
            keys,
            segment,
            log,
        }))
    }

    pub fn has_overrun(&self) -> bool {
        self.overrun.load(Relaxed)
    }

    /// Adds an entry that this process has made itself.
    #[inline(always)]
    pub fn complete(&self, cqe: &Cqe) {
        let state = &mut *self.absorb();
        let stamp = if self.settings.timestamps { timestamp() } else { cqe.stamp };
        self.add(state, Cqe { stamp, ..*cqe });
    }

    /// Frees a place in the queue `source` with no completion.
    pub(super) fn free_place(&self, source: u32) {
        self.state.lock().sources[source as usize].credits.give(1);
    }

    /// Says whether there was room.
    #[inline(always)]
    fn add(&self, state: &mut State, cqe: Cqe) -> bool {
        let added = !self.has_overrun()
            && (!state.entries.is_full() || self.make_room(state, cqe.qpn))
            && state.entries.push(cqe);
        match state.sources.get_mut(cqe.source as usize) {
            Some(source) if added => source.entries += 1,
            // An SRQ goes on serving the QPs of other CQs.
            Some(source) if source.receives.is_some() => source.credits.give(cqe.credits),
            _ => {}
        }
        if added && state.rings.fires(&cqe) {
            self.settings.channel.iter().for_each(Events::raise_completion);
        }
        added
    }

    /// Takes in an entry that has a note.
    #[inline(never)]
    fn add_with_note(&self, state: &mut State, arrived: Cqe) -> Option<()> {
        let source = state.sources.get(arrived.source as usize)?;
        let (queue, ticket) = (&source.receives.as_ref()?.0, Ticket(arrived.wr_id));
        let (cqe, note) = match arrived.split() {
            Some((cqe, note)) => {
                source.spares_receives.then_some((Cqe { credits: 0, ..cqe }, note))?
            }
            None => {
                let note = queue.ring.note(ticket);
                (Cqe { wr_id: queue.redeem(ticket)?, credits: 1, ..arrived }, note)
            }
        };
        if cqe.has_failed() {
            self.explain_receive(cqe.qpn, cqe.status, cqe.wr_id);
        }
        let noted = (note, cqe.credits == 0);
        self.add(state, cqe).then(|| state.sources[cqe.source as usize].notes.push_back(noted))
    }

    /// Says whether the entry was added after all.
    #[cold]
    fn make_room(&self, state: &mut State, qpn: Qpn) -> bool {
        if state.purged > 0 {
            state.compact();
        } else if self.settings.ignore_overrun {
            state.pop();
        }
        if !state.entries.is_full() {
            return true;
        }
        let depth = counted(state.entries.len, "entry");
        self.log.error(format_args!(
            "{qpn}: its CQ of {depth} overran, which fails every QP that uses it"
        ));
        self.overrun.store(true, Relaxed);
        self.settings.async_events.raise(IBV_EVENT_CQ_ERR);
        let objects = state.sources.iter().filter_map(|(_, source)| source.object);
        objects.for_each(|object| self.segment.header().interrupt(object));
        self.segment.wake();
        false
    }

    /// Locks the CQ, and moves what has arrived into its ring.
    #[inline(always)]
    fn absorb(&self) -> Guard<'_, State> {
        let mut state = self.state.lock();
        self.absorb_into(&mut state);
        state
    }

    #[inline(always)]
    fn absorb_into(&self, state: &mut State) {
        while let Some(arrived) = state
            .rings
            .take(|cqe, payload| self.place(&state.sources, &mut state.scatter, cqe, payload))
        {
            if arrived.has_note() {
                self.add_with_note(state, arrived);
                continue;
            }
            let source = state.sources.get(arrived.source as usize);
            let receives = source.and_then(|source| source.receives.as_ref());
            if let Some(wr_id) = receives.and_then(|(queue, _)| queue.redeem(Ticket(arrived.wr_id)))
            {
                if arrived.has_failed() {
                    self.explain_receive(arrived.qpn, arrived.status, wr_id);
                }
                self.add(state, Cqe { wr_id, credits: 1, ..arrived });
            }
        }
    }

    /// Puts an inline payload into its receive. What the sender has checked is checked again.
    #[inline(never)]
    fn place(
        &self,
        sources: &Slab<Source>,
        scatter: &mut Option<Box<Scatter>>,
        cqe: Cqe,
        payload: IoVec,
    ) -> Option<()> {
        self.placed.store(self.placed.load(Relaxed).wrapping_add(1), Relaxed);
        let &(ref queue, pd) = sources.get(cqe.source as usize)?.receives.as_ref()?;
        let sge =
            queue.first_element(Ticket(cqe.wr_id)).filter(|sge| cqe.byte_len <= sge.length)?;
        // A datagram without a GRH leaves the start of the buffer alone.
        let iova = sge.addr.wrapping_add(cqe.byte_len.checked_sub(cqe.credits)?.into());
        let to = KeyUse {
            key: sge.lkey,
            pd,
            rights: Access::LOCAL_WRITE,
            iova,
            len: cqe.credits.into(),
            through: None,
        };
        let scatter = scatter.get_or_insert_with(|| Box::new(Scatter::new(self.keys.clone())));
        // SAFETY: the arguments are borrowed from the locked state.
        unsafe { scatter.place(to, payload) }
    }

    /// How often it has been polled, and how many inline payloads it has placed.
    pub fn activity(&self) -> (u32, u32) {
        (self.polls.load(Relaxed), self.placed.load(Relaxed))
    }

    /// Senders do not ask for it before the timestamp `ask_after`.
    pub fn set_inlining(&self, inlining: Inlining, ask_after: u64) {
        self.state.lock().rings.set_inlining(inlining, ask_after);
    }

    /// Takes in what senders have delivered. Returns false if one is placing a payload.
    pub fn try_catch_up(&self) -> bool {
        let state = &mut *self.state.lock();
        state.rings.is_held_up = false;
        self.absorb_into(state);
        !state.rings.is_held_up
    }

    /// The same, after waiting for that sender. It holds a guard meanwhile.
    pub fn catch_up(&self) {
        // One that died with the service never finishes.
        const PATIENCE: Duration = Duration::from_secs(2);
        let mut waits = None;
        while !self.try_catch_up() && waits.is_none_or(|first| now() - first < PATIENCE) {
            GracePeriod::of_senders(&self.segment).wait();
            waits.get_or_insert_with(now);
        }
    }

    /// The sender that failed the receive has left the reason.
    #[cold]
    fn explain_receive(&self, qpn: Qpn, status: u8, wr_id: u64) {
        let (why, status) = (error_detail::take(&self.segment, qpn), status_name(status.into()));
        let why = why.as_deref().unwrap_or("it is too short, or its key is bad");
        self.log
            .error(format_args!("{qpn}: a receive (wr_id {wr_id:#x}) failed with {status}: {why}"));
    }

    /// Hands up to `most` entries to `take`, and counts them. If there are none, `helper` may give
    /// something that could bring some about, which is called outside the lock.
    #[inline(always)]
    pub fn poll<F: FnOnce()>(
        &self,
        most: usize,
        helper: impl FnOnce() -> Option<F>,
        mut take: impl FnMut(usize, &Cqe, &Note),
    ) -> usize {
        let mut state = self.absorb();
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
        if state.entries.len == state.purged
            && let Some(help) = helper()
        {
            drop(state);
            help();
            state = self.absorb();
        }
        (0..most)
            .take_while(|&at| state.pop().map(|(cqe, note)| take(at, cqe, note)).is_some())
            .count()
    }

    /// Asks for an event at the next entry. As ibv_req_notify_cq(3) says, those that are already
    /// there raise none.
    pub fn arm(&self, solicited_only: bool) {
        let state = &mut *self.absorb();
        state.rings.arm(if solicited_only { Arming::Solicited } else { Arming::All });
        self.absorb_into(state);
    }

    /// Says whether a sender asks for inlining.
    pub fn on_interrupt(&self) -> bool {
        let state = &mut *self.state.lock();
        state.rings.renew_arming();
        self.absorb_into(state);
        state.rings.forget_the_dead();
        state.rings.wants_inlining()
    }

    pub fn resize(&self, depth: u32) -> Result<()> {
        // The program's allocator is called outside the lock.
        let mut entries = Entries::new(depth, self.settings.allocator.as_ref())?;
        let mut state = self.absorb();
        state.compact();
        let len = state.entries.len;
        demand!(
            len <= depth,
            Errno::INVAL,
            "the CQ holds {len} entries, which is more than {depth}"
        )?;
        while state.entries.pop().is_some_and(|&cqe| entries.push(cqe)) {}
        std::mem::swap(&mut state.entries, &mut entries);
        state.rings.set_depth(depth);
        Ok(())
    }

    /// Adds a queue of object `object`: its receives with their PD, or else its send queue.
    pub fn bind(
        self: &Arc<Self>,
        object: u32,
        receives: Option<(Arc<ReceiveQueue>, u32)>,
    ) -> CqBinding {
        let credits = receives
            .as_ref()
            .map_or_else(|| Credits::new(false), |(queue, _)| queue.credits.clone());
        let (observer, notes, spares_receives, entries, purged) = Default::default();
        let source = Source {
            credits: credits.clone(),
            receives,
            object: Some(object),
            observer,
            notes,
            spares_receives,
            entries,
            purged,
        };
        CqBinding {
            source: self.state.lock().sources.insert(source) as u32,
            cq: self.clone(),
            credits,
        }
    }

    /// How many queues are bound to it.
    pub fn users(&self) -> usize {
        self.state.lock().sources.iter().filter(|(_, source)| source.object.is_some()).count()
    }
}

/// A queue's use of a CQ. Dropping it purges the queue's entries.
pub struct CqBinding {
    pub cq: Arc<CompletionQueue>,
    pub source: u32,
    pub(super) credits: Arc<Credits>,
}

impl CqBinding {
    pub fn observe(&self, observer: PollObserver) {
        self.cq.state.lock().sources[self.source as usize].observer = Some(observer);
    }

    /// Makes room for the notes of `depth` receives.
    pub fn expect_notes(&self, depth: u32, spares_receives: bool) {
        let source = &mut self.cq.state.lock().sources[self.source as usize];
        source.notes.reserve(depth as usize);
        source.spares_receives = spares_receives;
    }

    /// Takes in what senders have delivered.
    pub fn catch_up(&self) {
        self.cq.catch_up();
    }

    /// Has the queue's entries skipped. Searching for them would cost as much as the CQ is deep.
    /// Receives give their places back now, and a send queue is about to be reset.
    pub fn purge(&self) {
        self.cq.catch_up();
        let state = &mut *self.cq.state.lock();
        let source = &mut state.sources[self.source as usize];
        let fresh = source.entries - std::mem::replace(&mut source.purged, source.entries);
        let spared = source.notes.drain(..).filter(|noted| noted.1).count() as u32;
        source.credits.give(if source.receives.is_some() { fresh - spared } else { 0 });
        state.purged += fresh;
        if 2 * state.purged > state.entries.len {
            state.compact();
        }
    }
}

impl Drop for CqBinding {
    fn drop(&mut self) {
        self.purge();
        let sources = &mut self.cq.state.lock().sources;
        let source = &mut sources[self.source as usize];
        (source.object, source.receives, source.observer) = (None, None, None);
        if source.entries == 0 {
            sources.remove(self.source as usize);
        }
    }
}
