//! How completions get from senders into another process's CQ.
//!
//! Each sending process has its own CQE ring into each CQ, so a sender that stops or dies halfway
//! through an entry holds up nobody else. The CQ's owner empties them into its private queue. The
//! shared state tells it which rings to look at, so that polling an idle CQ costs the same with any
//! number.

use super::inline::{Inlining, Outbox, Payloads};
use crate::memory::{IoVec, KeyUse};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use softhca_abi::IBV_WC_LOC_PROT_ERR;
use softhca_os::atomic::{AtomicU32, AtomicU64, fence};
use softhca_os::lock::Lock;
use softhca_os::{random, timestamp};
use softhca_shm::shareable;
use softhca_shm::{Block, CqInfo, Heaps, ProcessSet, Segment, Shared};
use softhca_types::{Cqe, Result, require};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

const WORDS: usize = size_of::<Cqe>() / 8;
pub(super) type Words = [u64; WORDS];
/// A ring need not be as deep as its CQ: when it is full, the sender has the owner empty it.
const LINES: std::ops::RangeInclusive<u32> = 64..=4096;
/// The most room for inline payloads, which follows a ring.
const PAYLOAD_BYTES: u32 = 32 << 10;
/// A ring that stays empty for this many polls is no longer watched.
pub const IDLE_POLLS: u32 = 1024;

/// Which completions raise an event.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arming {
    Off,
    Solicited,
    All,
}

impl Arming {
    #[inline]
    pub fn needed_for(cqe: &Cqe) -> Arming {
        if cqe.is_solicited() { Arming::Solicited } else { Arming::All }
    }
}

shareable! {
    #[repr(align(64))]
    struct SharedCqState {
        /// The first sender, whose CQE ring is always watched.
        first: AtomicU32,
        /// Nonzero once there is a second. Entries are then stamped, and taken in the order of
        /// their stamps.
        has_many_senders: AtomicU32,
        has_channel: AtomicU32,
        /// An `Arming` in the low two bits, and a count above. A sender calls once for each value.
        /// Only the owner writes it, so a sender that dies before its call hides nothing from the
        /// others.
        arming: AtomicU32,
        depth: AtomicU32,
        object: AtomicU32,
        /// An `Inlining`, and the time before which nobody should ask for it.
        inlining: AtomicU32,
        ask_after: AtomicU64,
        watched: ProcessSet,
        ever_used: ProcessSet,
    }

    #[repr(align(64))]
    struct CqeLine {
        /// An entry's number, from 1, written last. In line 0: how many entries the owner has
        /// taken.
        number: AtomicU64,
        words: [AtomicU64; WORDS],
        /// For an inline payload. In line 0: how far those have been placed.
        spare: AtomicU64,
    }
}

/// Puts an entry's inline payload in its buffer, or fails.
pub trait Place: FnOnce(Cqe, IoVec) -> Option<()> {}
impl<F: FnOnce(Cqe, IoVec) -> Option<()>> Place for F {}

/// A place in a CQE ring.
struct Cursor {
    lines: Shared<[CqeLine]>,
    /// How many entries lie before it.
    count: u64,
    index: usize,
    payloads: Payloads,
}

impl Cursor {
    fn at_oldest(segment: &Segment, info: &CqInfo, sender: u8) -> Result<Cursor> {
        let len = info.ring_size / size_of::<CqeLine>() as u32;
        require(LINES.contains(&len) && len.is_power_of_two(), Errno::INVAL)?;
        let offset = segment.cqe_ring_area(sender).start.saturating_add(info.ring_offset);
        let lines = segment.view::<CqeLine>(offset, len as usize)?;
        let count = lines[0].number.load(Acquire);
        let payloads = Payloads {
            progress: lines.project(|lines| &lines[0].spare),
            bytes: segment.view(
                offset.saturating_add(info.ring_size.into()),
                info.ring_size.min(PAYLOAD_BYTES) as usize / 8,
            )?,
            generation: segment.sender_state(sender).project(|sender| &sender.generation),
        };
        Ok(Cursor { lines, count, index: 1 + (count % u64::from(len - 1)) as usize, payloads })
    }

    #[inline]
    fn capacity(&self) -> u64 {
        self.lines.len() as u64 - 1
    }

    /// The entry here, if it has been written. Acquire: pairs with `CqeWriter::push`.
    #[inline]
    fn entry(&self) -> Option<&CqeLine> {
        Some(&self.lines[self.index])
            .filter(|line| line.number.load(Acquire) == self.count.wrapping_add(1))
    }

    #[inline]
    fn step(&mut self) {
        self.count = self.count.wrapping_add(1);
        self.index = if self.index + 1 == self.lines.len() { 1 } else { self.index + 1 };
    }

    /// The stamp of an entry that can be taken now. Sets `is_held_up` for one that cannot.
    fn stamp(&self, is_held_up: &mut bool) -> Option<u64> {
        let line = self.entry()?;
        let must_wait = self.payloads.is_held_up(self.count.wrapping_add(1));
        *is_held_up |= must_wait;
        (!must_wait).then(|| line.words[1].load(Relaxed))
    }

    #[inline(always)]
    fn take(&mut self, is_held_up: &mut bool, place: impl Place) -> Option<Cqe> {
        let line = self.entry()?;
        let mut cqe: Cqe =
            zerocopy::transmute!(line.words.each_ref().map(|word| word.load(Relaxed)));
        let (entry, len) = (self.count.wrapping_add(1), cqe.credits.into());
        if len != 0 {
            match self.payloads.take(entry, &line.spare, len, move |payload| place(cqe, payload)) {
                Some(Some(())) => {}
                Some(None) => cqe.status = IBV_WC_LOC_PROT_ERR as u8,
                None => {
                    *is_held_up = true;
                    return None;
                }
            }
        }
        self.step();
        // Release: the sender may reuse the line.
        self.lines[0].number.store(self.count, Release);
        Some(cqe)
    }
}

/// Our CQE ring into one CQ. Make it and use it only while holding an access guard.
pub struct CqeWriter {
    segment: Arc<Segment>,
    shared: Shared<SharedCqState>,
    sender: u8,
    is_first: bool,
    has_channel: bool,
    timestamps: bool,
    state: Lock<WriterState>,
}

struct WriterState {
    cursor: Cursor,
    /// How many entries the owner had taken when we last looked.
    taken: u64,
    /// The value of `taken` at which we last woke the owner.
    complained_at: Option<u64>,
    /// The last arming that we called the owner for.
    answered: u32,
    outbox: Outbox,
    /// How many entries an earlier writer made, whose payloads we know nothing of.
    inherited: u64,
    /// How many small messages could not go inline.
    missed: u32,
}

impl CqeWriter {
    pub fn new(segment: Arc<Segment>, info: &CqInfo, sender: u8) -> Result<CqeWriter> {
        let shared = segment.one::<SharedCqState>(info.shared_state)?;
        shared.ever_used.insert(sender);
        // An earlier QP of ours, or a dead process with our id, may have left entries.
        let mut cursor = Cursor::at_oldest(&segment, info, sender)?;
        loop {
            let taken = cursor.lines[0].number.load(Acquire);
            if cursor.entry().is_none() && (cursor.count.wrapping_sub(taken) as i64) >= 0 {
                break;
            }
            require(taken.abs_diff(cursor.count) <= cursor.capacity(), Errno::INVAL)?;
            cursor.step();
        }
        let first = shared.first.compare_exchange(0, sender.into(), SeqCst, SeqCst);
        let is_first = first.is_ok() || first == Err(sender.into());
        shared.has_many_senders.fetch_or((!is_first).into(), SeqCst);
        let taken = cursor.lines[0].number.load(Acquire);
        let (inherited, (complained_at, answered, outbox, missed)) =
            (cursor.count, Default::default());
        let state = Lock::new(WriterState {
            cursor,
            taken,
            complained_at,
            answered,
            outbox,
            inherited,
            missed,
        });
        let has_channel = shared.has_channel.load(Relaxed) != 0;
        let timestamps = info.timestamps != 0;
        Ok(CqeWriter { segment, shared, sender, is_first, has_channel, timestamps, state })
    }

    /// Whether fewer than `limit` entries wait. If not, the owner is told, once.
    #[inline(always)]
    fn is_below(&self, state: &mut WriterState, limit: u64) -> bool {
        if state.cursor.count.wrapping_sub(state.taken) < limit {
            return true;
        }
        // Acquire: pairs with `Cursor::take`.
        state.taken = state.cursor.lines[0].number.load(Acquire);
        let below = state.cursor.count.wrapping_sub(state.taken) < limit;
        if !below && state.complained_at.replace(state.taken) != Some(state.taken) {
            self.segment.interrupt(self.shared.object.load(Relaxed));
        }
        below
    }

    /// Asks for the next entry's cache line.
    #[inline(always)]
    pub fn prefetch(&self) {
        let Cursor { lines, index, .. } = &self.state.lock().cursor;
        softhca_os::prefetch_for_write(lines.as_ptr().wrapping_add(*index));
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        let state = &mut *self.state.lock();
        self.is_below(state, state.cursor.capacity())
    }

    /// Returns false if the ring is full.
    #[inline(always)]
    pub fn push(&self, cqe: Cqe) -> bool {
        let state = &mut *self.state.lock();
        self.is_below(state, state.cursor.capacity()).then(|| self.write(state, cqe)).is_some()
    }

    /// Adds an entry with its payload, which is meant for `to`, if the owner takes such now.
    #[inline]
    pub fn push_inline<const N: usize>(
        &self,
        cqe: Cqe,
        to: KeyUse,
        payload: [IoVec; N],
    ) -> Option<()> {
        let state = &mut *self.state.lock();
        // Sequentially consistent: the owner turns it off, and then waits for our guard.
        if self.shared.inlining.load(SeqCst) != Inlining::On as u32 {
            self.ask_for_inlining(state);
            return None;
        }
        let own_entries = state.cursor.count.wrapping_sub(state.inherited);
        self.is_below(state, state.cursor.capacity().min(own_entries.saturating_add(1)))
            .then_some(())?;
        let Cursor { lines, count, index, payloads } = &state.cursor;
        state.outbox.add(payloads, (count.wrapping_add(1), &lines[*index].spare), to, payload)?;
        self.write(state, Cqe { credits: to.len as u32, ..cqe });
        Some(())
    }

    #[cold]
    fn ask_for_inlining(&self, state: &mut WriterState) {
        /// A few messages are not worth the owner's watching.
        const ASK_EVERY: u32 = 8;
        let ask = || {
            self.shared.inlining.compare_exchange(
                Inlining::Off as u32,
                Inlining::Wanted as u32,
                SeqCst,
                Relaxed,
            )
        };
        state.missed = (state.missed + 1) % ASK_EVERY;
        if state.missed == 0 && timestamp() >= self.shared.ask_after.load(Relaxed) && ask().is_ok()
        {
            self.segment.interrupt(self.shared.object.load(Relaxed));
        }
    }

    /// Has `place` place the inline payloads that the owner has not. `None` if some still wait.
    pub fn settle(&self, place: impl FnMut(KeyUse, IoVec) -> Option<()>) -> Option<()> {
        let WriterState { cursor, outbox, .. } = &mut *self.state.lock();
        let spare_of = |entry: u64| {
            &cursor.lines[1 + (entry.wrapping_sub(1) % cursor.capacity()) as usize].spare
        };
        let has_held_up = outbox.settle(&cursor.payloads, spare_of, place)?;
        if has_held_up && self.has_channel {
            self.segment.interrupt(self.shared.object.load(Relaxed));
        }
        Some(())
    }

    #[inline(always)]
    fn write(&self, state: &mut WriterState, mut cqe: Cqe) {
        let shared = &*self.shared;
        if self.timestamps || shared.has_many_senders.load(Relaxed) != 0 {
            cqe.stamp = timestamp();
        }
        let line = &state.cursor.lines[state.cursor.index];
        let words: Words = zerocopy::transmute!(cqe);
        for (shared, word) in line.words.iter().zip(words) {
            shared.store(word, Relaxed);
        }
        // Release: the entry, and the payload before it.
        line.number.store(state.cursor.count.wrapping_add(1), Release);
        state.cursor.step();

        if self.has_channel || !self.is_first {
            // The owner arms or stops watching, fences, and looks at the ring once more.
            fence(SeqCst);
            if !self.is_first && !shared.watched.contains(self.sender) {
                shared.watched.insert(self.sender);
            }
            let arming = shared.arming.load(SeqCst);
            if arming % 4 >= Arming::needed_for(&cqe) as u32
                && std::mem::replace(&mut state.answered, arming) != arming
            {
                self.segment.interrupt(shared.object.load(Relaxed));
            }
        }
        // More entries than the CQ holds are an overrun, which the owner must report.
        self.is_below(state, u64::from(shared.depth.load(Relaxed)) + 1);
    }
}

/// The owner's end of all the CQE rings into a CQ.
pub struct CqeRings {
    pub info: CqInfo,
    segment: Arc<Segment>,
    shared: Shared<SharedCqState>,
    first: Option<Cursor>,
    /// With whether each has delivered since the last sweep.
    others: FxHashMap<u8, (Cursor, bool)>,
    empty_polls: u32,
    pub arming: Arming,
    /// Set when an entry is passed over, as its sender is placing its payload.
    pub is_held_up: bool,
    _blocks: [Block; 2],
}

impl CqeRings {
    /// Senders interrupt `object`.
    pub fn new(heaps: &Heaps, depth: u32, has_channel: bool, object: u32) -> Result<CqeRings> {
        let segment = heaps.segment.clone();
        let lines = (depth + 2).next_power_of_two().clamp(*LINES.start(), *LINES.end());
        let blocks = [
            heaps.main.allocate(size_of::<SharedCqState>())?,
            heaps.cqe_rings.allocate(2 * lines as usize * size_of::<CqeLine>())?,
        ];
        let shared = segment.one::<SharedCqState>(blocks[0].offset)?;
        // Relaxed: senders find the shared state through a checksummed record.
        shared.depth.store(depth, Relaxed);
        shared.has_channel.store(has_channel.into(), Relaxed);
        shared.object.store(object, Relaxed);
        let info = CqInfo {
            serial: random(),
            shared_state: blocks[0].offset,
            ring_offset: blocks[1].offset,
            ring_size: blocks[1].size as u32 / 2,
            ..zerocopy::FromZeros::new_zeroed()
        };
        Ok(CqeRings {
            info,
            segment,
            shared,
            first: None,
            others: FxHashMap::default(),
            empty_polls: 0,
            arming: Arming::Off,
            is_held_up: false,
            _blocks: blocks,
        })
    }

    pub fn set_depth(&self, depth: u32) {
        self.shared.depth.store(depth, Relaxed);
    }

    pub fn wants_inlining(&self) -> bool {
        self.shared.inlining.load(SeqCst) == Inlining::Wanted as u32
    }

    /// `ask_after` is a timestamp.
    pub fn set_inlining(&self, inlining: Inlining, ask_after: u64) {
        self.shared.ask_after.store(ask_after, Relaxed);
        self.shared.inlining.store(inlining as u32, SeqCst);
    }

    /// Has senders interrupt, for at least these entries. Look at the rings afterwards.
    pub fn arm(&mut self, arming: Arming) {
        self.publish(self.arming.max(arming));
    }

    /// Call it on each interrupt, and look at the rings afterwards. The call may have been
    /// for an entry that was taken before the arming, and its sender must then call again.
    pub fn renew_arming(&mut self) {
        if self.arming != Arming::Off {
            self.publish(self.arming);
        }
    }

    /// Whether a new entry raises the event, which disarms the CQ.
    #[inline(always)]
    pub fn fires(&mut self, cqe: &Cqe) -> bool {
        let fires = self.arming >= Arming::needed_for(cqe);
        if fires {
            self.publish(Arming::Off);
        }
        fires
    }

    #[inline(never)]
    fn publish(&mut self, arming: Arming) {
        self.arming = arming;
        let count = (self.shared.arming.load(Relaxed) | 3).wrapping_add(1);
        self.shared.arming.store(count | arming as u32, SeqCst);
        fence(SeqCst);
    }

    /// The oldest entry of any ring. If that has an inline payload, `place` may be given it first.
    #[inline(always)]
    pub fn take(&mut self, place: impl Place) -> Option<Cqe> {
        match &mut self.first {
            Some(first) if self.shared.watched.is_empty() => {
                first.take(&mut self.is_held_up, place)
            }
            None if self.shared.first.load(Acquire) == 0 => None,
            _ => self.take_from_many(place),
        }
    }

    #[inline(never)]
    fn take_from_many(&mut self, place: impl Place) -> Option<Cqe> {
        let mut stamp = |cursor: &Cursor| cursor.stamp(&mut self.is_held_up);
        let open = |sender| Cursor::at_oldest(&self.segment, &self.info, sender).ok();
        if self.first.is_none() {
            self.first = open(self.shared.first.load(Acquire) as u8);
        }
        let mut oldest = self.first.as_ref().and_then(&mut stamp).map(|stamp| (stamp, None));
        for sender in self.shared.watched.iter() {
            if !self.others.contains_key(&sender) {
                self.others.extend(open(sender).map(|cursor| (sender, (cursor, true))));
            }
            let found = self.others.get(&sender).and_then(|ring| stamp(&ring.0));
            oldest = oldest.into_iter().chain(found.map(|stamp| (stamp, Some(sender)))).min();
        }
        match oldest {
            Some((_, None)) => self.first.as_mut()?.take(&mut self.is_held_up, place),
            Some((_, Some(sender))) => {
                let (cursor, active) = self.others.get_mut(&sender)?;
                *active = true;
                cursor.take(&mut self.is_held_up, place)
            }
            None => {
                self.empty_polls = (self.empty_polls + 1) % IDLE_POLLS;
                (self.empty_polls == 0 && self.sweep()).then(|| self.take_from_many(place))?
            }
        }
    }

    /// Unmaps the empty rings of senders that have left. One with the same id would start afresh.
    pub fn forget_the_dead(&mut self) {
        let (senders, watched) = (&self.segment.header().senders, &self.shared.watched);
        self.others.retain(|&sender, (cursor, _)| {
            if senders.contains(sender) {
                return true;
            }
            watched.remove(sender);
            // As in `sweep`.
            fence(SeqCst);
            cursor.entry().inspect(|_| watched.insert(sender)).is_some()
        });
    }

    /// Stops watching the rings that have gone quiet. Says whether one of them woke meanwhile.
    fn sweep(&mut self) -> bool {
        let mut woke = false;
        for sender in self.shared.watched.iter() {
            if let Some((cursor, active)) = self.others.get_mut(&sender)
                && !std::mem::take(active)
            {
                self.shared.watched.remove(sender);
                // Pairs with the fence in `CqeWriter::push`.
                fence(SeqCst);
                if cursor.entry().is_some() {
                    self.shared.watched.insert(sender);
                    woke = true;
                }
            }
        }
        woke
    }
}

impl Drop for CqeRings {
    fn drop(&mut self) {
        for sender in self.shared.ever_used.iter() {
            self.segment.zero(
                self.segment.cqe_ring_area(sender).start + self.info.ring_offset,
                2 * u64::from(self.info.ring_size),
            );
        }
    }
}

const _: () = assert!(std::mem::offset_of!(Cqe, stamp) == 8);
