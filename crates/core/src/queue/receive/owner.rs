//! The owner's end of a receive queue: it posts receives, and keeps what senders must not see.

use super::{ANY_RETURNED, Claimant, HEAD, LIMIT, LINE, OWNER, Receive, ReceiveRing, Ticket};
use crate::queue::cq::Credits;
use rustix::io::Errno;
use slab::Slab;
use softhca_os::lock::Lock;
use softhca_os::prefetch_for_write;
use softhca_shm::stats::{POSTED, RingFacts};
use softhca_shm::{Block, Heaps, RingInfo, Segment};
use softhca_types::{Key, Result, Sge, because};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

struct Pending {
    wr_id: u64,
    number: u32,
    /// The state that its entry had when that was reused, or 0.
    last_state: u64,
    sges: u32,
    /// The first of them, which takes an inline payload.
    first: Sge,
}

struct Posted {
    next: u32,
    pending: Slab<Pending>,
    /// In a shared ring, the elements of each pending receive, `max_sge` to a place.
    lists: Vec<Sge>,
}

impl Posted {
    #[inline(always)]
    fn has(&self, ticket: Ticket) -> bool {
        self.pending.get(ticket.place()).is_some_and(|receive| receive.number == ticket.number())
    }
}

/// The owner's end.
pub struct ReceiveQueue {
    pub ring: ReceiveRing,
    pub credits: Arc<Credits>,
    pub depth: u32,
    posted: Lock<Posted>,
    _block: Block,
}

/// `full` has the depth of a queue that is.
#[cold]
pub fn refuse_receive(full: Option<u32>, elements: usize, most: u32) -> Errno {
    match full {
        Some(depth) => because!(Errno::NOMEM, "all {depth} places of the receive queue are taken"),
        None => {
            because!(
                Errno::INVAL,
                "the receive has {elements} elements, and its queue allows {most}"
            )
        }
    }
}

impl ReceiveQueue {
    pub fn new(heaps: &Heaps, depth: u32, max_sge: u32, shared: bool) -> Result<ReceiveQueue> {
        // The spare entries keep the owner from refilling the line that a sender has just read.
        let entries = (depth + 2).next_power_of_two();
        let info = RingInfo { offset: 0, entries, max_sge: max_sge as u16, shared: shared.into() };
        let block = heaps.main.allocate(8 * ReceiveRing::words(&info))?;
        let ring = ReceiveRing::open(&heaps.segment, RingInfo { offset: block.offset, ..info })?;
        let posted = Lock::new(Posted {
            next: 0,
            pending: Slab::with_capacity(depth as usize),
            lists: Vec::with_capacity(if shared { (depth * max_sge) as usize } else { 0 }),
        });
        Ok(ReceiveQueue { ring, credits: Credits::new(shared), depth, posted, _block: block })
    }

    #[inline(always)]
    pub fn post(&self, wr_id: u64, list: &[Sge]) -> Result<()> {
        self.post_locked(&mut self.posted.lock(), wr_id, list)
    }

    #[inline(always)]
    fn post_locked(
        &self,
        Posted { next, pending, lists }: &mut Posted,
        wr_id: u64,
        list: &[Sge],
    ) -> Result<()> {
        let number = *next;
        let is_full = number.wrapping_sub(self.credits.returned()) >= self.depth;
        if is_full || list.len() > self.ring.info.max_sge.into() {
            let most = self.ring.info.max_sge.into();
            return Err(refuse_receive(is_full.then_some(self.depth), list.len(), most));
        }
        let entry = self.ring.entry(number);
        if self.ring.info.shared != 0 {
            // Acquire: pairs with the claim.
            let state = entry[0].load(Acquire);
            let unfinished = pending.get_mut(entry[1].load(Relaxed) as u32 as usize);
            unfinished
                .filter(|old| old.number == state as u32)
                .into_iter()
                .for_each(|old| old.last_state = state);
            let start = pending.vacant_key() * usize::from(self.ring.info.max_sge);
            lists.resize(lists.len().max(start + list.len()), Sge::default());
            lists[start..][..list.len()].copy_from_slice(list);
        }
        let place = pending.insert(Pending {
            wr_id,
            number,
            last_state: 0,
            sges: list.len() as u32,
            first: list.first().copied().unwrap_or_default(),
        });
        entry[1].store((list.len() as u64) << 32 | place as u64, Relaxed);
        for (words, sge) in entry[2..].chunks_exact(2).zip(list) {
            words[0].store(sge.addr, Relaxed);
            words[1].store(u64::from(sge.lkey.0) << 32 | u64::from(sge.length), Relaxed);
        }
        // Release: the entry is complete.
        entry[0].store(POSTED | u64::from(number), Release);
        *next = number.wrapping_add(1);
        prefetch_for_write(self.ring.entry(*next).as_ptr());
        Ok(())
    }

    /// Whether any element of a recent receive, completed or not, is `wanted`.
    pub fn had_element(&self, wanted: impl Fn(&Sge) -> bool) -> bool {
        let mut found = Receive::default();
        (0..self.ring.info.entries).any(|number| {
            self.ring.copy_out(self.ring.entry(number), number, &mut found);
            found.list.iter().any(&wanted)
        })
    }

    /// The `wr_id` of a receive that has not completed and names `key`.
    pub fn user_of(&self, key: Key) -> Option<u64> {
        let mut found = Receive::default();
        let posted = self.posted.lock();
        let mut waiting = posted.pending.iter().map(|entry| entry.1);
        let uses = |receive: &&Pending| {
            self.ring.read(receive.number, &mut found).is_ok()
                && found.list.iter().any(|sge| { sge.lkey } == key)
        };
        waiting.find(uses).map(|receive| receive.wr_id)
    }

    #[inline]
    pub fn first_element(&self, ticket: Ticket) -> Option<Sge> {
        let posted = self.posted.lock();
        posted.has(ticket).then(|| posted.pending[ticket.place()].first)
    }

    /// The `wr_id` of a receive that has completed, if the ticket is genuine.
    #[inline(always)]
    pub fn redeem(&self, ticket: Ticket) -> Option<u64> {
        let posted = &mut *self.posted.lock();
        posted.has(ticket).then(|| posted.pending.remove(ticket.place()).wr_id)
    }

    /// Posts a receive of a shared ring again, if it is pending.
    #[cold]
    fn post_again(&self, posted: &mut Posted, ticket: Ticket) {
        if self.ring.info.shared != 0 && posted.has(ticket) {
            let Pending { wr_id, sges, .. } = posted.pending.remove(ticket.place());
            let start = ticket.place() * usize::from(self.ring.info.max_sge);
            let list = posted.lists[start..][..sges as usize].to_vec();
            self.credits.give(1);
            let _ = self.post_locked(posted, wr_id, &list);
        }
    }

    fn claim(&self, receive: &Pending) -> Option<Claimant> {
        Claimant::of_state(match receive.last_state {
            0 => self.ring.entry(receive.number)[0].load(Relaxed),
            state => state,
        })
    }

    /// Posts again the receives that senders have given back.
    pub fn take_returns(&self) {
        // Acquire: pairs with `give_back`.
        if self.ring.words[ANY_RETURNED].swap(0, Acquire) != 0 {
            let posted = &mut *self.posted.lock();
            for (place, word) in (0..).zip(self.ring.returns()) {
                if word.load(Relaxed) != 0 {
                    self.post_again(posted, Ticket::new(word.swap(0, Relaxed) as u32, place));
                }
            }
        }
    }

    /// Posts again the receives that senders claimed for the QP of index `qp` and then died with.
    /// `catch_up` must have the CQ empty its CQE rings. If it cannot yet, this returns false.
    pub fn recover(&self, qp: u16, segment: &Segment, catch_up: impl FnOnce() -> bool) -> bool {
        let is_orphan = |receive: &Pending| {
            self.claim(receive).is_some_and(|claim| {
                claim.qp == qp && claim != Claimant::current(segment, claim.sender, qp)
            })
        };
        let find = |posted: &Posted| -> Vec<_> {
            posted
                .pending
                .iter()
                .filter(|entry| is_orphan(entry.1))
                .map(|(place, receive)| Ticket::new(receive.number, place as u32))
                .collect()
        };
        // Those that were completed before the death drop out here.
        let suspects = find(&self.posted.lock());
        if !suspects.is_empty() && !catch_up() {
            return false;
        }
        let posted = &mut *self.posted.lock();
        suspects.into_iter().for_each(|ticket| self.post_again(posted, ticket));
        true
    }

    /// Takes back every receive, or only those that were taken for QP index `claimant`, oldest
    /// first. No sender may be at work on them, and the CQ must have emptied its CQE rings.
    pub fn recall(&self, claimant: Option<u16>) -> Vec<u64> {
        let Posted { next, pending, .. } = &mut *self.posted.lock();
        let mut recalled = Vec::new();
        pending.retain(|_, receive| {
            let wanted =
                claimant.is_none_or(|qp| self.claim(receive).is_some_and(|claim| claim.qp == qp));
            recalled.extend(wanted.then_some((receive.number.wrapping_sub(*next), receive.wr_id)));
            !wanted
        });
        if claimant.is_none() {
            self.ring.words[HEAD].store((*next).into(), Release);
        }
        recalled.sort_unstable();
        recalled.into_iter().map(|(_, wr_id)| wr_id).collect()
    }

    /// Has a sender call `object`'s attention when fewer than `limit` receives are left. Returns
    /// the limit that was in force until then.
    pub fn set_limit(&self, limit: u32, object: u32) -> u32 {
        self.ring.words[OWNER].store(object.into(), Relaxed);
        let count = (self.ring.words[LIMIT].load(Relaxed) >> 32).wrapping_add(1);
        self.ring.words[LIMIT].swap(count << 32 | u64::from(limit), SeqCst) as u32
    }

    pub fn facts(&self, is_srq: bool) -> RingFacts {
        let RingInfo { offset, entries, .. } = self.ring.info;
        let [head, first_entry] = [HEAD, LINE].map(|word| offset + 8 * word as u64);
        let stride = 8 * self.ring.stride as u32;
        RingFacts { head, first_entry, stride, entries, depth: self.depth, is_srq: is_srq.into() }
    }

    /// 0 once the limit has been reached.
    pub fn limit(&self) -> u32 {
        self.ring.words[LIMIT].load(Relaxed) as u32
    }
}
