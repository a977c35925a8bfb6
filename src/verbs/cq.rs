//! Completion queues.
//!
//! A CQ's entries are in a private ring. Before the ring is read or added to, whatever has arrived
//! in the lanes is moved into it, so entries keep the order in which they were made.

use super::audit::{Capacity, Sends};
use super::context::{Context, completion_vectors};
use super::domain::Pd;
use super::events::Events;
use super::table::{Attend, ObjectId, Share};
use crate::debug::reason::{demand, in_range};
use crate::debug::{self, count, tell};
use crate::queue::completion::{Completion, CompletionRing, Credits, Sink};
use crate::queue::lane::{Arming, Lanes};
use crate::queue::receive::{ReceiveQueue, Ticket};
use crate::shm::slot::CqInfo;
use crate::shm::{Qpn, notes};
use crate::sys::event_pipe::EventPipe;
use crate::sys::lock::{Guard, Lock};
use crate::sys::{Errno, Result, now};
use slab::Slab;
use softhca_abi::*;
use softhca_control::debug::log::Level;
use softhca_control::debug::status_name;
use softhca_control::limits::{MAX_CQ, MAX_CQE};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Default)]
pub struct Settings {
    pub depth: u32,
    pub vector: u32,
    pub channel: Option<EventPipe>,
    pub timestamps: bool,
    pub ignore_overrun: bool,
    pub parent: Option<Arc<Pd>>,
    /// The notify region's key, and the offset bits that its mode keeps.
    pub notify: Option<(Arc<u32>, u32)>,
}

/// A queue that completes into the CQ.
struct Source {
    credits: Arc<Credits>,
    receives: Option<Arc<ReceiveQueue>>,
    /// Told when the CQ overruns.
    object: u32,
    /// With `--check`.
    sends: Option<Arc<Sends>>,
    /// How many of the ring's entries are its own, and how many of those, the oldest, are purged.
    entries: u32,
    purged: u32,
    /// False once it only waits for its purged entries to go.
    is_attached: bool,
}

struct State {
    ring: CompletionRing,
    lanes: Lanes,
    sources: Slab<Source>,
    /// How many of the ring's entries are purged, and wait to be skipped.
    purged: u32,
}

pub struct Cq {
    state: Lock<State>,
    pub context: Arc<Context>,
    pub info: CqInfo,
    pub completion_events: Option<Events>,
    pub async_events: Events,
    /// With `--check`, unless it may overrun.
    pub capacity: Option<Arc<Capacity>>,
    settings: Settings,
    /// Relaxed: it changes under the lock, and QPs are then called on to look.
    overrun: AtomicBool,
    object: ObjectId,
    _share: Share,
}

fn check_depth(depth: u32) -> Result<()> {
    in_range("cqe", depth, 1..=MAX_CQE)
}

impl Cq {
    pub fn new(context: Arc<Context>, settings: Settings) -> Result<Arc<Cq>> {
        check_depth(settings.depth)?;
        in_range("comp_vector", settings.vector, 0..=completion_vectors() - 1)?;
        let node = &context.node;
        let (share, object) = (node.quotas.cqs.take(MAX_CQ)?, node.objects.reserve()?);
        let lanes = Lanes::new(
            node.segment.clone(),
            [&node.heap, &node.lane_heap],
            settings.depth,
            settings.channel.is_some(),
        )?;
        lanes.set_object(object.number);
        let (notify_key, notify_mask) =
            settings.notify.as_ref().map_or((0, 0), |(key, mask)| (**key, *mask));
        let info = CqInfo {
            timestamps: settings.timestamps.into(),
            notify_key,
            notify_mask,
            ..lanes.info
        };
        let ring = CompletionRing::new(
            settings.depth,
            settings.parent.as_ref().and_then(|pd| pd.allocator.as_ref()),
        )?;
        let cq = Arc::new(Cq {
            state: Lock::new(State { ring, lanes, sources: Slab::new(), purged: 0 }),
            info,
            completion_events: settings.channel.clone().map(Events::of_completions),
            async_events: context.events(),
            capacity: (debug::is_checking() && !settings.ignore_overrun).then(Arc::default),
            overrun: AtomicBool::new(false),
            context,
            settings,
            object,
            _share: share,
        });
        cq.capacity.iter().for_each(|capacity| capacity.set_depth(cq.settings.depth));
        cq.object.open(&cq);
        Ok(cq)
    }

    pub fn has_overrun(&self) -> bool {
        self.overrun.load(Relaxed)
    }

    #[inline(always)]
    fn add(&self, state: &mut State, completion: &Completion) {
        let added = !self.has_overrun()
            && (state.ring.push(completion) || self.overflow(state, completion));
        match state.sources.get_mut(completion.source as usize) {
            Some(source) if added => source.entries += 1,
            // An SRQ goes on serving the QPs of other CQs.
            Some(source) if source.receives.is_some() => source.credits.give(completion.credits),
            _ => {}
        }
        if added && state.lanes.fires(completion) {
            self.raise_event();
        }
    }

    #[inline(never)]
    fn raise_event(&self) {
        self.completion_events.iter().for_each(Events::raise_completion);
    }

    /// Says whether the entry was added after all.
    #[cold]
    fn overflow(&self, state: &mut State, completion: &Completion) -> bool {
        if state.purged > 0 {
            state.compact();
        } else if self.settings.ignore_overrun {
            state.pop();
        }
        if state.ring.push(completion) {
            return true;
        }
        let (qpn, depth) = (completion.qpn, count(state.ring.len(), "entry"));
        tell(
            Level::Error,
            format_args!("{qpn}: its CQ of {depth} overran, which fails every QP that uses it"),
        );
        self.overrun.store(true, Relaxed);
        self.async_events.raise(IBV_EVENT_CQ_ERR);
        let segment = &self.context.node.segment;
        state.sources.iter().for_each(|(_, source)| segment.header().call_attention(source.object));
        segment.wake();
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
        while let Some(arrived) = state.lanes.take() {
            let receives = state
                .sources
                .get(arrived.source as usize)
                .and_then(|source| source.receives.as_ref());
            if let Some(wr_id) =
                receives.and_then(|receives| receives.redeem(Ticket(arrived.wr_id)))
            {
                if u32::from(arrived.status) != IBV_WC_SUCCESS {
                    self.explain_receive(arrived.qpn, arrived.status, wr_id);
                }
                self.add(state, &Completion { wr_id, credits: 1, ..arrived });
            }
        }
    }

    /// The sender that failed the receive has left a note.
    #[cold]
    fn explain_receive(&self, qpn: Qpn, status: u8, wr_id: u64) {
        let note = notes::take(&self.context.node.segment, qpn);
        let why = note.unwrap_or_else(|| "it is too short, or its key is bad".into());
        let status = status_name(status.into());
        tell(
            Level::Error,
            format_args!("{qpn}: a receive (wr_id {wr_id:#x}) failed with {status}: {why}"),
        );
    }

    /// Hands up to `most` entries to `take`, and counts them.
    #[inline(always)]
    pub fn poll(&self, most: usize, mut take: impl FnMut(usize, &Completion)) -> usize {
        let mut state = self.absorb();
        if state.ring.len() == state.purged && self.context.node.needs_help() {
            drop(state);
            self.context.node.help();
            state = self.absorb();
        }
        let mut hand_over = |at, completion: &Completion| match u32::from(completion.status) {
            IBV_WC_SUCCESS => take(at, completion),
            _ => take(at, &completion.as_failure(debug::is_checking())),
        };
        (0..most).take_while(|&at| state.pop().map(|entry| hand_over(at, entry)).is_some()).count()
    }

    /// Asks for an event at the next entry. Entries that are already there raise none.
    pub fn arm(&self, solicited_only: bool) {
        if self.completion_events.is_some() {
            let mut state = self.absorb();
            state.lanes.arm(if solicited_only { Arming::Solicited } else { Arming::All });
            self.absorb_into(&mut state);
            drop(state);
            self.context.node.hand_over();
        }
    }

    pub fn resize(&self, depth: u32) -> Result<()> {
        check_depth(depth)?;
        // The program's allocator is called outside the lock.
        let mut ring = CompletionRing::new(
            depth,
            self.settings.parent.as_ref().and_then(|pd| pd.allocator.as_ref()),
        )?;
        let mut state = self.absorb();
        state.compact();
        demand!(
            state.ring.len() <= depth,
            Errno::INVAL,
            "the CQ holds {} entries, which is more than {depth}",
            state.ring.len()
        )?;
        while let Some(completion) = state.ring.pop() {
            ring.push(completion);
        }
        std::mem::swap(&mut state.ring, &mut ring);
        state.lanes.set_depth(depth);
        self.capacity.iter().for_each(|capacity| capacity.set_depth(depth));
        Ok(())
    }

    /// Adds a queue that belongs to object `object`.
    pub fn attach(
        self: &Arc<Cq>,
        object: u32,
        credits: Arc<Credits>,
        receives: Option<Arc<ReceiveQueue>>,
    ) -> Outlet {
        Outlet {
            source: self.state.lock().sources.insert(Source {
                credits,
                receives,
                object,
                sends: None,
                entries: 0,
                purged: 0,
                is_attached: true,
            }) as u32,
            cq: self.clone(),
        }
    }

    pub fn close(self: &Arc<Cq>) -> Result<()> {
        let is_attached = |(_, source): &(_, &Source)| source.is_attached;
        let queues = self.state.lock().sources.iter().filter(is_attached).count() as u64;
        demand!(queues == 0, Errno::BUSY, "it is still in use by {}", count(queues, "queue"))?;
        self.object.close(self, || {});
        Ok(())
    }
}

/// Whether the next entry of `source` is purged, in which case it is forgotten.
fn skips(sources: &mut Slab<Source>, source: u32) -> bool {
    let Some(found) = sources.get_mut(source as usize).filter(|found| found.purged > 0) else {
        return false;
    };
    (found.purged, found.entries) = (found.purged - 1, found.entries - 1);
    if found.entries == 0 && !found.is_attached {
        sources.remove(source as usize);
    }
    true
}

impl State {
    /// Takes the oldest entry, which frees places in its queue.
    #[inline]
    fn pop(&mut self) -> Option<&Completion> {
        if self.purged > 0 {
            self.skip_purged();
        }
        let completion = self.ring.pop()?;
        if let Some(source) = self.sources.get_mut(completion.source as usize) {
            if let Some(sends) = &source.sends {
                sends.complete(completion);
            }
            source.entries -= 1;
            source.credits.give(completion.credits);
        }
        Some(completion)
    }

    #[cold]
    fn skip_purged(&mut self) {
        while self.ring.oldest().is_some_and(|entry| skips(&mut self.sources, entry.source)) {
            self.ring.pop();
            self.purged -= 1;
        }
    }

    /// Frees the room of the purged entries.
    fn compact(&mut self) {
        if std::mem::take(&mut self.purged) > 0 {
            self.ring.retain(|entry| !skips(&mut self.sources, entry.source));
        }
    }
}

impl Sink for Cq {
    #[inline]
    fn complete(&self, completion: &Completion) {
        let mut state = self.absorb();
        if self.settings.timestamps {
            self.add(&mut state, &Completion { stamp: now(), ..*completion });
        } else {
            self.add(&mut state, completion);
        }
    }
}

impl Attend for Cq {
    fn attend(self: Arc<Cq>) {
        let state = &mut *self.state.lock();
        state.lanes.renew_arming();
        self.absorb_into(state);
        state.lanes.forget_the_dead();
    }
}

/// A queue's attachment to a CQ. Dropping it purges the queue's entries.
pub struct Outlet {
    pub cq: Arc<Cq>,
    pub source: u32,
}

impl Outlet {
    /// Has `sends` told of each completion that is polled.
    pub fn report_to(&self, sends: Arc<Sends>) {
        self.cq.state.lock().sources[self.source as usize].sends = Some(sends);
    }

    /// Takes in what senders have delivered.
    pub fn catch_up(&self) {
        drop(self.cq.absorb());
    }

    /// Has the queue's entries skipped. Searching for them would cost as much as the CQ is deep.
    /// Receives give their places back now, and a send queue is about to be reset.
    pub fn purge(&self) {
        let state = &mut *self.cq.absorb();
        let source = &mut state.sources[self.source as usize];
        let fresh = source.entries - std::mem::replace(&mut source.purged, source.entries);
        source.credits.give(if source.receives.is_some() { fresh } else { 0 });
        state.purged += fresh;
        if 2 * state.purged > state.ring.len() {
            state.compact();
        }
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.purge();
        let sources = &mut self.cq.state.lock().sources;
        let source = &mut sources[self.source as usize];
        (source.is_attached, source.receives, source.sends) = (false, None, None);
        if source.entries == 0 {
            sources.remove(self.source as usize);
        }
    }
}
