//! A node's bookkeeping: how many objects it has, their numbers, and which can be called on.

use super::qp::Status;
use crate::debug::reason::demand;
use crate::roce::engine::Arrival;
use crate::shm::Qpn;
use crate::shm::sealed::Seal;
use crate::shm::segment::{One, Segment};
use crate::shm::slot::{Door, Slot};
use crate::sys::lock::Backoff;
use crate::sys::scramble::Scramble;
use crate::sys::{Errno, Result, random, require};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use slab::Slab;
use softhca_control::segment::OBJECTS;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

/// Counts one kind of object against its limit.
#[derive(Default)]
pub struct Quota(Arc<()>);

/// One object's share of a quota.
pub struct Share(#[expect(dead_code, reason = "held for its reference count")] Arc<()>);

impl Quota {
    pub fn take(&self, limit: u32) -> Result<Share> {
        let share = Share(self.0.clone());
        demand!(
            self.taken() <= limit as usize,
            Errno::NOMEM,
            "the process already has {limit} of them, which is the limit"
        )
        .map(|()| share)
    }

    pub fn taken(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

/// Something that other threads than its user's may call on.
pub trait Attend: Send + Sync {
    /// A sender has asked for a look at it, or a peer has left. The call may be spurious.
    fn attend(self: Arc<Self>);

    /// Its turn among those that wait. It leaves their list if this returns `Idle`.
    fn take_turn(&self) -> Status {
        Status::Idle
    }

    /// Returns when the thread that is carrying out its requests, if any, has done so.
    fn wait_for_doorbell(&self) {}

    /// For `--check`: outstanding work that names `key`.
    fn work_on(&self, _key: u32) -> Option<String> {
        None
    }

    /// Takes packets for QP `qpn`, unless it is not that QP or is not listening.
    fn take_packets(self: Arc<Self>, _qpn: Qpn, _arrival: &Arrival) -> Option<()> {
        None
    }
}

#[derive(Default)]
pub struct Objects(
    Mutex<Slab<Option<Weak<dyn Attend>>>>,
    /// The handles of each XRC receive QP, oldest first.
    pub Mutex<FxHashMap<Qpn, Vec<u32>>>,
);

/// A number in `Objects`, which is freed when dropped.
pub struct ObjectId {
    pub number: u32,
    objects: Arc<Objects>,
}

impl Objects {
    pub fn reserve(self: &Arc<Self>) -> Result<ObjectId> {
        let mut slab = self.0.lock();
        require(slab.vacant_key() < OBJECTS, Errno::NOMEM)?;
        Ok(ObjectId { number: slab.insert(None) as u32, objects: self.clone() })
    }

    pub fn get(&self, number: u32) -> Option<Arc<dyn Attend>> {
        self.0.lock().get(number as usize)?.as_ref()?.upgrade()
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.0.lock().iter().map(|(number, _)| number as u32).collect()
    }
}

impl ObjectId {
    pub fn open<T: Attend + 'static>(&self, object: &Arc<T>) {
        self.objects.0.lock()[self.number as usize] = Some(Arc::<T>::downgrade(object));
    }

    /// Returns when `object` is the last reference. `release` drops any that others have stored.
    pub fn close<T>(&self, object: &Arc<T>, release: impl Fn()) {
        self.objects.0.lock()[self.number as usize] = None;
        let mut backoff = Backoff::default();
        release();
        while Arc::strong_count(object) > 1 {
            backoff.wait();
            release();
        }
        // Pairs with the release of the last other reference.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
    }
}

impl Drop for ObjectId {
    fn drop(&mut self) {
        self.objects.0.lock().remove(self.number as usize);
    }
}

/// Hands out the slots of a segment, whose indexes end QP and XRC SRQ numbers.
pub struct Numbers {
    segment: Arc<Segment>,
    state: Mutex<NumberState>,
}

struct NumberState {
    /// The first index, which is random so that numbers differ from run to run.
    start: usize,
    /// On a network, numbers must be hard to guess. That costs a page for each slot.
    scramble: Option<Scramble<8>>,
    used: usize,
    freed: VecDeque<u16>,
}

/// A slot, which is freed when dropped.
pub struct Number {
    pub qpn: Qpn,
    slot: One<Slot>,
    numbers: Arc<Numbers>,
}

impl Numbers {
    /// Freed numbers rest until there are this many, so that a stale one stays unanswered for long.
    const RESTING: usize = 1024;

    pub fn new(segment: Arc<Segment>, is_networked: bool) -> Arc<Numbers> {
        let scramble = (is_networked && segment.slots.len() == 1 << 16).then(|| Scramble(random()));
        let state = NumberState {
            start: random() as u16 as usize,
            scramble,
            used: 0,
            freed: VecDeque::new(),
        };
        Arc::new(Numbers { segment, state: Mutex::new(state) })
    }

    /// The index that is handed out `nth`, from 1.
    fn index(&self, state: &NumberState, nth: usize) -> u16 {
        let next = ((state.start + nth) % self.segment.slots.len()) as u32;
        state.scramble.map_or(next, |scramble| scramble.apply(next)) as u16
    }

    /// Fails every QP that takes requests. Each notices at its next doorbell or call.
    pub fn break_all(&self) {
        let state = self.state.lock();
        for nth in 1..=state.used {
            let slot = &self.segment.slots[usize::from(self.index(&state, nth))];
            let _ = [Door::Listening, Door::Open].map(|door| slot.move_door(door, Door::Broken));
        }
    }

    pub fn take(self: &Arc<Self>) -> Result<Number> {
        let (mut state, slots) = (self.state.lock(), &self.segment.slots);
        let exhausted = state.used == slots.len();
        // A freed slot is still taken while other processes hold its XRC QP.
        let vacant = |index: &u16| slots[usize::from(*index)].record.seal() == Seal::EMPTY;
        let rested = (exhausted || state.freed.len() > Numbers::RESTING)
            .then(|| state.freed.iter().position(vacant));
        let index = match rested.flatten().and_then(|at| state.freed.remove(at)) {
            Some(index) => index,
            None if exhausted => return Err(Errno::NOMEM),
            None => {
                state.used += 1;
                self.index(&state, state.used)
            }
        };
        Ok(Number {
            qpn: Qpn::new(self.segment.node, index),
            slot: slots.one(index.into()).ok_or(Errno::NOMEM)?,
            numbers: self.clone(),
        })
    }
}

impl Number {
    #[inline]
    pub fn slot(&self) -> &Slot {
        &self.slot
    }

    pub fn share_slot(&self) -> One<Slot> {
        self.slot.clone()
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        self.numbers.state.lock().freed.push_back(self.qpn.index());
    }
}
