//! Completions on their way into a CQ, and the arming of that CQ.

use super::{Memory, explore, heap, race, segment, shadowed};
use crate::queue::completion::Completion;
use crate::queue::lane::{Arming, Lanes, PATIENCE, Writer};
use crate::shm::heap::Heap;
use crate::shm::segment::Segment;
use std::sync::Arc;

/// How many entries the shortest lane holds.
const CAPACITY: u64 = 63;

fn cq(has_channel: bool) -> (Arc<Segment>, Lanes) {
    let segment = segment(1);
    let heaps = [&heap(&segment), &Heap::new(0..4096, None)];
    (segment.clone(), Lanes::new(segment, heaps, CAPACITY as u32 - 1, has_channel).unwrap())
}

fn writer(segment: &Arc<Segment>, lanes: &Lanes, sender: u8) -> Writer {
    Writer::new(segment.clone(), &lanes.info, sender).unwrap()
}

fn entry(id: u64) -> Completion {
    Completion { wr_id: id, imm: id as u32, ..Completion::BLANK }
}

/// The id of the next entry, which must be whole.
fn take(lanes: &mut Lanes) -> Option<u64> {
    lanes.take().inspect(|entry| assert_eq!(entry.wr_id, entry.imm.into())).map(|entry| entry.wr_id)
}

#[test]
fn entries_cross_the_wrap_in_order_and_after_their_payloads() {
    explore([0, 1, 2], || {
        let (segment, mut lanes) = cq(false);
        let (writer, payloads) = (writer(&segment, &lanes, 2), [(); 2].map(|()| Memory::default()));
        (1..CAPACITY).for_each(|id| assert!(writer.push(entry(id)) && lanes.take().is_some()));
        shadowed(|| {
            let theirs = payloads.clone();
            let send = move || {
                for (id, payload) in (100..).zip(theirs) {
                    payload.touch();
                    assert!(writer.push(entry(id)));
                }
            };
            let mut next = || take(&mut lanes).inspect(|id| payloads[*id as usize - 100].touch());
            let (_, mut ids) =
                race(send, || [next(), next()].into_iter().flatten().collect::<Vec<_>>());
            let early = ids.len();
            ids.extend(std::iter::from_fn(next));
            assert_eq!(ids, [100, 101]);
            early
        })
    });
}

#[test]
fn a_full_lane_is_not_overwritten() {
    explore([false, true], || {
        let (segment, mut lanes) = cq(false);
        let writer = writer(&segment, &lanes, 2);
        (1..=CAPACITY).for_each(|id| assert!(writer.push(entry(id))));
        let (pushed, taken) =
            shadowed(|| race(move || writer.push(entry(100)), || take(&mut lanes)));
        assert_eq!(taken, Some(1));
        pushed
    });
}

/// A CQ's owner, as far as its event goes.
struct Owner {
    segment: Arc<Segment>,
    lanes: Lanes,
    entries: usize,
    events: usize,
}

impl Owner {
    fn absorb(&mut self) {
        while let Some(entry) = self.lanes.take() {
            self.entries += 1;
            self.events += usize::from(self.lanes.fires(&entry));
        }
    }

    fn arm(&mut self) {
        self.absorb();
        self.lanes.arm(Arming::All);
        self.absorb();
    }

    /// What the progress thread does when it has been woken.
    fn attend(&mut self) {
        if self.segment.header().take_attention().count() > 0 {
            self.lanes.renew_arming();
            self.absorb();
        }
    }
}

#[test]
fn an_armed_cq_raises_its_event_unless_every_entry_came_first() {
    // How many entries the owner had when it went to sleep, and how many events it got.
    explore([(0, 1), (1, 1), (2, 0), (2, 1)], || {
        let (segment, lanes) = cq(true);
        let writer = writer(&segment, &lanes, 2);
        let mut owner = Owner { segment, lanes, entries: 0, events: 0 };
        shadowed(|| {
            let send = move || (1..=2).for_each(|id| assert!(writer.push(entry(id))));
            let (_, early) = race(send, || {
                owner.arm();
                let early = owner.entries;
                owner.attend();
                early
            });
            owner.attend();
            (early, owner.events)
        })
    });
}

#[test]
fn a_lane_that_stops_being_watched_loses_nothing() {
    explore([false, true], || {
        let (segment, mut lanes) = cq(false);
        let [_, second] = [2, 3].map(|sender| writer(&segment, &lanes, sender));
        assert!(second.push(entry(1)) && lanes.take().is_some());
        // The first sweep finds it active. The next empty poll is the second.
        (1..2 * PATIENCE).for_each(|_| assert!(lanes.take().is_none()));
        shadowed(|| {
            let (_, early) = race(move || second.push(entry(2)), || take(&mut lanes));
            assert_eq!(early.or_else(|| take(&mut lanes)), Some(2));
            early.is_some()
        })
    });
}

#[test]
fn senders_that_arrive_together_both_get_through() {
    explore([[2, 3]], || {
        let (segment, mut lanes) = cq(false);
        let [one, other] = [2, 3].map(|sender| {
            let (segment, info) = (segment.clone(), lanes.info);
            move || assert!(Writer::new(segment, &info, sender).unwrap().push(entry(sender.into())))
        });
        shadowed(|| {
            race(one, other);
            let mut ids = [(); 2].map(|()| take(&mut lanes).unwrap());
            ids.sort_unstable();
            ids
        })
    });
}
