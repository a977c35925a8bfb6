//! How completions get from senders into another process's CQ.
//!
//! Each sending node has its own lane into each CQ, so a sender that stops or dies halfway through
//! an entry holds up nobody else. The CQ's owner empties the lanes into its private ring. The porch
//! tells it which lanes to look at, so that polling an idle CQ costs the same with any number.

use super::completion::Completion;
use crate::shm::heap::{Block, Heap};
use crate::shm::segment::{One, Segment, View};
use crate::shm::slot::CqInfo;
use crate::sys::lock::Lock;
use crate::sys::{Errno, Result, now, random, require};
use rustc_hash::FxHashMap;
use softhca_control::atomic::{AtomicU32, AtomicU64, fence};
use softhca_control::segment::NodeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use zerocopy::FromBytes;

const WORDS: usize = size_of::<Completion>() / 8;
/// A lane need not be as deep as its CQ: when it is full, the sender has the owner empty it.
const LINES: std::ops::RangeInclusive<u32> = 64..=4096;
/// A lane that stays empty for this many polls is no longer watched.
pub const PATIENCE: u32 = 1024;

/// Which completions raise an event.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arming {
    Off,
    Solicited,
    All,
}

impl Arming {
    #[inline]
    pub fn needed_for(completion: &Completion) -> Arming {
        if completion.is_urgent() { Arming::Solicited } else { Arming::All }
    }
}

#[derive(FromBytes)]
#[repr(C, align(64))]
struct Porch {
    /// The first sender, whose lane is always watched.
    first: AtomicU32,
    /// Nonzero once there is a second. Entries are then stamped, and taken in the order of their stamps.
    crowded: AtomicU32,
    has_channel: AtomicU32,
    /// An `Arming` in the low two bits, and a count above. A sender calls once for each value. Only
    /// the owner writes it, so a sender that dies before its call hides nothing from the others.
    arming: AtomicU32,
    depth: AtomicU32,
    object: AtomicU32,
    watched: NodeSet,
    ever_used: NodeSet,
}

#[derive(FromBytes)]
#[repr(C, align(64))]
struct Line {
    /// An entry's number, from 1, written last. In line 0: how many entries the owner has taken.
    number: AtomicU64,
    words: [AtomicU64; WORDS],
}

/// A place in a lane.
struct Cursor {
    lines: View<Line>,
    /// How many entries lie before it.
    count: u64,
    index: usize,
}

impl Cursor {
    fn at_oldest(segment: &Segment, info: &CqInfo, sender: u8) -> Result<Cursor> {
        let len = info.lane_size / size_of::<Line>() as u32;
        require(LINES.contains(&len), Errno::INVAL)?;
        let offset = segment.lane_area(sender).start.saturating_add(info.lane_offset);
        let lines = segment.view::<Line>(offset, len as usize)?;
        let count = lines[0].number.load(Acquire);
        Ok(Cursor { lines, count, index: 1 + (count % u64::from(len - 1)) as usize })
    }

    #[inline]
    fn capacity(&self) -> u64 {
        self.lines.len() as u64 - 1
    }

    /// The entry here, if it has been written. Acquire: pairs with `Writer::push`.
    #[inline]
    fn entry(&self) -> Option<&Line> {
        Some(&self.lines[self.index])
            .filter(|line| line.number.load(Acquire) == self.count.wrapping_add(1))
    }

    #[inline]
    fn step(&mut self) {
        self.count = self.count.wrapping_add(1);
        self.index = if self.index + 1 == self.lines.len() { 1 } else { self.index + 1 };
    }

    #[inline(always)]
    fn take(&mut self) -> Option<Completion> {
        let words = self.entry()?.words.each_ref().map(|word| word.load(Relaxed));
        self.step();
        // Release: the sender may reuse the line.
        self.lines[0].number.store(self.count, Release);
        Some(zerocopy::transmute!(words))
    }
}

/// Our lane into one CQ. Make it and use it only while holding a mark.
pub struct Writer {
    segment: Arc<Segment>,
    porch: One<Porch>,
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
}

impl Writer {
    pub fn new(segment: Arc<Segment>, info: &CqInfo, sender: u8) -> Result<Writer> {
        let porch = segment.one::<Porch>(info.porch)?;
        porch.ever_used.insert(sender);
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
        let first = porch.first.compare_exchange(0, sender.into(), SeqCst, SeqCst);
        let is_first = first.is_ok() || first == Err(sender.into());
        porch.crowded.fetch_or((!is_first).into(), SeqCst);
        let taken = cursor.lines[0].number.load(Acquire);
        let state = Lock::new(WriterState { cursor, taken, complained_at: None, answered: 0 });
        let has_channel = porch.has_channel.load(Relaxed) != 0;
        Ok(Writer {
            segment,
            porch,
            sender,
            is_first,
            has_channel,
            timestamps: info.timestamps != 0,
            state,
        })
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
            self.segment.call_attention(self.porch.object.load(Relaxed));
        }
        below
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        let state = &mut *self.state.lock();
        self.is_below(state, state.cursor.capacity())
    }

    /// Returns false if the lane is full.
    #[inline(always)]
    pub fn push(&self, mut completion: Completion) -> bool {
        let (porch, state) = (&*self.porch, &mut *self.state.lock());
        if !self.is_below(state, state.cursor.capacity()) {
            return false;
        }
        if self.timestamps || porch.crowded.load(Relaxed) != 0 {
            completion.stamp = now();
        }
        let line = &state.cursor.lines[state.cursor.index];
        let words: [u64; WORDS] = zerocopy::transmute!(completion);
        for (shared, word) in line.words.iter().zip(words) {
            shared.store(word, Relaxed);
        }
        // Release: the entry, and the payload before it.
        line.number.store(state.cursor.count.wrapping_add(1), Release);
        state.cursor.step();

        if self.has_channel || !self.is_first {
            // The owner arms or stops watching, fences, and looks at the lane once more.
            fence(SeqCst);
            if !self.is_first && !porch.watched.contains(self.sender) {
                porch.watched.insert(self.sender);
            }
            let arming = porch.arming.load(SeqCst);
            if arming % 4 >= Arming::needed_for(&completion) as u32
                && std::mem::replace(&mut state.answered, arming) != arming
            {
                self.segment.call_attention(porch.object.load(Relaxed));
            }
        }
        // More entries than the CQ holds are an overrun, which the owner must report.
        self.is_below(state, u64::from(porch.depth.load(Relaxed)) + 1);
        true
    }
}

/// The owner's end of all the lanes into a CQ.
pub struct Lanes {
    pub info: CqInfo,
    segment: Arc<Segment>,
    porch: One<Porch>,
    first: Option<Cursor>,
    /// With whether each has delivered since the last sweep.
    others: FxHashMap<u8, (Cursor, bool)>,
    empty_polls: u32,
    arming: Arming,
    _blocks: [Block; 2],
}

impl Lanes {
    /// `heaps` are for the porch and for the lanes.
    pub fn new(
        segment: Arc<Segment>,
        heaps: [&Arc<Heap>; 2],
        depth: u32,
        has_channel: bool,
    ) -> Result<Lanes> {
        let lines = (depth + 2).next_power_of_two().clamp(*LINES.start(), *LINES.end());
        let blocks = [
            heaps[0].allocate(size_of::<Porch>())?,
            heaps[1].allocate(lines as usize * size_of::<Line>())?,
        ];
        let porch = segment.one::<Porch>(blocks[0].offset)?;
        // Relaxed: senders find the porch through a sealed record.
        porch.depth.store(depth, Relaxed);
        porch.has_channel.store(has_channel.into(), Relaxed);
        let info = CqInfo {
            serial: random(),
            porch: blocks[0].offset,
            lane_offset: blocks[1].offset,
            lane_size: blocks[1].size as u32,
            ..zerocopy::FromZeros::new_zeroed()
        };
        Ok(Lanes {
            info,
            segment,
            porch,
            first: None,
            others: FxHashMap::default(),
            empty_polls: 0,
            arming: Arming::Off,
            _blocks: blocks,
        })
    }

    pub fn set_object(&self, object: u32) {
        self.porch.object.store(object, Relaxed);
    }

    pub fn set_depth(&self, depth: u32) {
        self.porch.depth.store(depth, Relaxed);
    }

    /// Has senders call for attention, for at least these entries. Look at the lanes afterwards.
    pub fn arm(&mut self, arming: Arming) {
        self.publish(self.arming.max(arming));
    }

    /// Call it on each call for attention, and look at the lanes afterwards. The call may have been
    /// for an entry that was taken before the arming, and its sender must then call again.
    pub fn renew_arming(&mut self) {
        if self.arming != Arming::Off {
            self.publish(self.arming);
        }
    }

    /// Whether a new entry raises the event, which disarms the CQ.
    #[inline(always)]
    pub fn fires(&mut self, completion: &Completion) -> bool {
        let fires = self.arming >= Arming::needed_for(completion);
        if fires {
            self.publish(Arming::Off);
        }
        fires
    }

    #[inline(never)]
    fn publish(&mut self, arming: Arming) {
        self.arming = arming;
        let count = (self.porch.arming.load(Relaxed) | 3).wrapping_add(1);
        self.porch.arming.store(count | arming as u32, SeqCst);
        fence(SeqCst);
    }

    /// The oldest entry of any lane.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Completion> {
        match &mut self.first {
            Some(first) if self.porch.watched.is_empty() => first.take(),
            None if self.porch.first.load(Acquire) == 0 => None,
            _ => self.take_from_many(),
        }
    }

    #[inline(never)]
    fn take_from_many(&mut self) -> Option<Completion> {
        let stamp = |cursor: &Cursor| cursor.entry().map(|line| line.words[1].load(Relaxed));
        let open = |sender| Cursor::at_oldest(&self.segment, &self.info, sender).ok();
        if self.first.is_none() {
            self.first = open(self.porch.first.load(Acquire) as u8);
        }
        let mut oldest = self.first.as_ref().and_then(stamp).map(|stamp| (stamp, None));
        for sender in self.porch.watched.iter() {
            if !self.others.contains_key(&sender) {
                self.others.extend(open(sender).map(|cursor| (sender, (cursor, true))));
            }
            let found = self.others.get(&sender).and_then(|lane| stamp(&lane.0));
            oldest = oldest.into_iter().chain(found.map(|stamp| (stamp, Some(sender)))).min();
        }
        match oldest {
            Some((_, None)) => self.first.as_mut()?.take(),
            Some((_, Some(sender))) => {
                let (cursor, active) = self.others.get_mut(&sender)?;
                *active = true;
                cursor.take()
            }
            None => {
                self.empty_polls = (self.empty_polls + 1) % PATIENCE;
                (self.empty_polls == 0 && self.sweep()).then(|| self.take_from_many())?
            }
        }
    }

    /// Unmaps the empty lanes of senders that have left. One with the same id would start afresh.
    pub fn forget_the_dead(&mut self) {
        let (senders, watched) = (&self.segment.header().senders, &self.porch.watched);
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

    /// Stops watching the lanes that have gone quiet. Says whether one of them woke meanwhile.
    fn sweep(&mut self) -> bool {
        let mut woke = false;
        for sender in self.porch.watched.iter() {
            if let Some((cursor, active)) = self.others.get_mut(&sender)
                && !std::mem::take(active)
            {
                self.porch.watched.remove(sender);
                // Pairs with the fence in `Writer::push`.
                fence(SeqCst);
                if cursor.entry().is_some() {
                    self.porch.watched.insert(sender);
                    woke = true;
                }
            }
        }
        woke
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        for sender in self.porch.ever_used.iter() {
            self.segment.zero(
                self.segment.lane_area(sender).start + self.info.lane_offset,
                self.info.lane_size.into(),
            );
        }
    }
}

const _: () = assert!(std::mem::offset_of!(Completion, stamp) == 8);
