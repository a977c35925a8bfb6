//! Completions on their way into a CQ, and the arming of that CQ.

use super::*;
use crate::queue::cqe_ring::{Arming, CqeRings, CqeWriter, IDLE_POLLS};
use crate::{Inlining, IoVec, KeyUse};
use softhca_types::Cqe;
use softhca_types::{Access, Key};
use std::sync::Arc;

/// How many entries the shortest CQE ring holds.
const CAPACITY: u64 = 63;

fn cq(has_channel: bool) -> (Arc<Segment>, CqeRings) {
    let segment = segment(1);
    let heaps = Heaps::new(segment.clone());
    (segment, CqeRings::new(&heaps, CAPACITY as u32 - 1, has_channel, 0).unwrap())
}

fn writer(segment: &Arc<Segment>, rings: &CqeRings, sender: u8) -> CqeWriter {
    CqeWriter::new(segment.clone(), &rings.info, sender).unwrap()
}

fn entry(id: u64) -> Cqe {
    Cqe { wr_id: id, imm: id as u32, ..Cqe::default() }
}

/// The id of the next entry, which must be whole.
fn take(rings: &mut CqeRings) -> Option<u64> {
    rings
        .take(|_, _| Some(()))
        .inspect(|entry| assert_eq!(entry.wr_id, entry.imm.into()))
        .map(|entry| entry.wr_id)
}

#[test]
fn entries_cross_the_wrap_in_order_and_after_their_payloads() {
    explore([0, 1, 2], || {
        let (segment, mut rings) = cq(false);
        let (writer, payloads) = (writer(&segment, &rings, 2), [(); 2].map(|()| Memory::default()));
        (1..CAPACITY).for_each(|id| {
            assert!(writer.push(entry(id)) && rings.take(|_, _| Some(())).is_some())
        });
        shadowed(|| {
            let theirs = payloads.clone();
            let send = move || {
                for (id, payload) in (100..).zip(theirs) {
                    payload.touch();
                    assert!(writer.push(entry(id)));
                }
            };
            let mut next = || take(&mut rings).inspect(|id| payloads[*id as usize - 100].touch());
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
fn a_full_ring_is_not_overwritten() {
    explore([false, true], || {
        let (segment, mut rings) = cq(false);
        let writer = writer(&segment, &rings, 2);
        (1..=CAPACITY).for_each(|id| assert!(writer.push(entry(id))));
        let (pushed, taken) =
            shadowed(|| race(move || writer.push(entry(100)), || take(&mut rings)));
        assert_eq!(taken, Some(1));
        pushed
    });
}

/// A CQ's owner, as far as its event goes.
struct Owner {
    segment: Arc<Segment>,
    rings: CqeRings,
    entries: usize,
    events: usize,
}

impl Owner {
    fn absorb(&mut self) {
        while let Some(entry) = self.rings.take(|_, _| Some(())) {
            self.entries += 1;
            self.events += usize::from(self.rings.fires(&entry));
        }
    }

    fn arm(&mut self) {
        self.absorb();
        self.rings.arm(Arming::All);
        self.absorb();
    }

    /// What the progress thread does when it has been woken.
    fn attend(&mut self) {
        if self.segment.header().take_interrupts().count() > 0 {
            self.rings.renew_arming();
            self.absorb();
        }
    }
}

#[test]
fn an_armed_cq_raises_its_event_unless_every_entry_came_first() {
    // How many entries the owner had when it went to sleep, and how many events it got.
    explore([(0, 1), (1, 1), (2, 0), (2, 1)], || {
        let (segment, rings) = cq(true);
        let writer = writer(&segment, &rings, 2);
        let mut owner = Owner { segment, rings, entries: 0, events: 0 };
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
fn a_ring_that_stops_being_watched_loses_nothing() {
    explore([false, true], || {
        let (segment, mut rings) = cq(false);
        let [_, second] = [2, 3].map(|sender| writer(&segment, &rings, sender));
        assert!(second.push(entry(1)) && rings.take(|_, _| Some(())).is_some());
        // The first sweep finds it active. The next empty poll is the second.
        (1..2 * IDLE_POLLS).for_each(|_| assert!(rings.take(|_, _| Some(())).is_none()));
        shadowed(|| {
            let (_, early) = race(move || second.push(entry(2)), || take(&mut rings));
            assert_eq!(early.or_else(|| take(&mut rings)), Some(2));
            early.is_some()
        })
    });
}

#[test]
fn senders_that_arrive_together_both_get_through() {
    explore([[2, 3]], || {
        let (segment, mut rings) = cq(false);
        let [one, other] = [2, 3].map(|sender| {
            let (segment, info) = (segment.clone(), rings.info);
            move || {
                assert!(CqeWriter::new(segment, &info, sender).unwrap().push(entry(sender.into())))
            }
        });
        shadowed(|| {
            race(one, other);
            let mut ids = [(); 2].map(|()| take(&mut rings).unwrap());
            ids.sort_unstable();
            ids
        })
    });
}

#[test]
fn an_inline_payload_is_placed_once_and_before_whatever_follows_it() {
    // Whether the sender could go on, whether it placed the payload, and whether the owner's first
    // poll found the entry.
    let outcomes =
        [(true, true, true), (true, true, false), (true, false, true), (false, false, true)];
    explore(outcomes, || {
        let ((segment, mut rings), buffer) = (cq(false), Memory::default());
        rings.set_inlining(Inlining::On, 0);
        let (writer, theirs) = (writer(&segment, &rings, 2), buffer.clone());
        let to = KeyUse { key: Key(0), pd: 0, rights: Access(0), iova: 0, len: 1, through: None };
        writer.push_inline(entry(1), to, [IoVec::source(&[7])]).unwrap();
        let settle = move || {
            let mut has_placed = false;
            let place = |_, _: IoVec| {
                has_placed = true;
                theirs.touch();
                Some(())
            };
            (writer.settle(place).is_some(), has_placed)
        };
        shadowed(|| {
            let mut placed_by_owner = false;
            let mut poll = || {
                let place = |_, _: IoVec| {
                    placed_by_owner = true;
                    Some(())
                };
                rings.take(place).inspect(|_| buffer.touch()).is_some()
            };
            let ((goes_on, placed_by_sender), found) = race(settle, &mut poll);
            assert!(found != poll() && placed_by_owner != placed_by_sender);
            (goes_on, placed_by_sender, found)
        })
    });
}
