//! Receives on their way from their owner to senders.

use super::*;
use crate::queue::ReceiveQueue;
use crate::queue::receive::{Receive, ReceiveRing};
use softhca_types::{Key, Sge};

/// Its ring has four entries.
fn queue(shared: bool) -> (Arc<Segment>, ReceiveQueue) {
    let segment = segment(1);
    let queue = ReceiveQueue::new(&Heaps::new(segment.clone()), 2, 1, shared).unwrap();
    (segment, queue)
}

fn post(queue: &ReceiveQueue, id: u64) {
    queue.post(id, &[Sge { addr: id, length: id as u32, lkey: Key(0) }]).unwrap();
}

/// A sender's attempt to take a receive.
fn taker(
    segment: &Arc<Segment>,
    queue: &ReceiveQueue,
    sender: u8,
) -> impl Fn() -> Option<Receive> + use<> {
    let (segment, ring) = (segment.clone(), ReceiveRing::open(segment, queue.ring.info).unwrap());
    move || {
        let mut receive = Receive::default();
        ring.take(&segment, (sender, 0), &mut receive).then_some(receive)
    }
}

/// Returns its id. The sender must have found that receive's own buffer.
fn complete(queue: &ReceiveQueue, receive: Receive) -> u64 {
    let id = queue.redeem(receive.ticket).expect("taken twice");
    assert_eq!((receive.list[0].addr, receive.list[0].length), (id, id as u32));
    queue.credits.give(1);
    id
}

#[test]
fn a_receive_is_whole_and_its_buffer_is_ready() {
    for shared in [false, true] {
        explore([None, Some(7)], move || {
            let ((segment, queue), buffer) = (queue(shared), Memory::default());
            let (take, theirs) = (taker(&segment, &queue, 2), buffer.clone());
            let prepare = || {
                buffer.touch();
                post(&queue, 7);
            };
            let (taken, ()) =
                shadowed(|| race(move || take().inspect(|_| theirs.touch()), prepare));
            taken.map(|receive| complete(&queue, receive))
        });
    }
}

#[test]
fn two_senders_get_a_receive_each() {
    explore([[1, 2], [2, 1]], || {
        let (segment, queue) = queue(true);
        (1..=2).for_each(|id| post(&queue, id));
        let (one, other) =
            shadowed(|| race(taker(&segment, &queue, 2), taker(&segment, &queue, 3)));
        [one, other].map(|taken| complete(&queue, taken.unwrap()))
    });
}

#[test]
fn a_slow_sender_is_not_misled_when_the_ring_comes_round() {
    explore_within(1, [[1, 2, 3, 4, 5, 6]], || {
        let (segment, queue) = queue(true);
        let [slow, quick] = [2, 3].map(|sender| taker(&segment, &queue, sender));
        post(&queue, 1);
        let go_round = move || {
            let turn = |id| {
                post(&queue, id);
                complete(&queue, quick().unwrap())
            };
            (Vec::from([2, 3, 4, 5, 6].map(turn)), queue)
        };
        shadowed(|| {
            let ((mut ids, queue), taken) = race(go_round, &slow);
            ids.push(complete(&queue, taken.or_else(slow).unwrap()));
            ids.sort_unstable();
            ids.try_into().unwrap()
        })
    });
}

#[test]
fn a_limit_that_is_reached_as_it_is_set_again_is_not_lost() {
    // Whether the old limit was reached, and whether the new one was.
    explore([(false, false), (false, true), (true, false)], || {
        let (segment, queue) = queue(true);
        post(&queue, 1);
        queue.set_limit(1, 0);
        shadowed(|| {
            let take = taker(&segment, &queue, 2);
            let (_, (old, was_taken)) =
                race(take, || (queue.set_limit(1, 0), queue.user_of(Key(0)).is_none()));
            assert!(was_taken || queue.limit() == 0, "a later claim missed the limit");
            (old == 0, queue.limit() == 0)
        })
    });
}

#[test]
fn a_receive_that_is_given_back_is_posted_again_once() {
    explore([1], || {
        let (segment, queue) = queue(true);
        let (take, ring) =
            (taker(&segment, &queue, 2), ReceiveRing::open(&segment, queue.ring.info));
        post(&queue, 1);
        let ticket = take().unwrap().ticket;
        shadowed(|| {
            race(move || ring.unwrap().give_back(ticket), || queue.take_returns());
            queue.take_returns();
            let again = take().unwrap();
            assert!(take().is_none());
            complete(&queue, again)
        })
    });
}

#[test]
fn a_dead_senders_receive_is_recovered_although_its_id_has_an_heir() {
    let (segment, queue) = queue(true);
    let take = taker(&segment, &queue, 2);
    (1..=2).for_each(|id| post(&queue, id));
    take().unwrap();
    segment.header().forget_sender(2);
    segment.header().senders.insert(2);
    let heirs = take().unwrap();
    queue.recover(0, &segment, || true);
    assert_eq!([take().unwrap(), heirs].map(|receive| complete(&queue, receive)), [1, 2]);
}
