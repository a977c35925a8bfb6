//! An owner takes memory back while a sender is about to write to it.

use super::{Memory, explore, race, segment, shadowed};
use crate::memory::copy::Pieces;
use crate::memory::keys::{KeyRecord, Keys};
use crate::memory::space::Space;
use crate::queue::wqe::QpType;
use crate::responder::peer::Peer;
use crate::responder::{Origin, Responder};
use crate::shm::Qpn;
use crate::shm::marks::{Grace, Pause};
use crate::shm::sealed::{Missing, Sealed};
use crate::shm::segment::Segment;
use crate::shm::slot::{Door, SlotRecord};
use softhca_abi::IBV_ACCESS_REMOTE_WRITE as WRITE;
use softhca_control::limits::PKEYS;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::FromZeros;

const TARGET: Qpn = Qpn(1 << 16);
const ORIGIN: Origin = Origin { qpn: Qpn(2 << 16), kind: QpType::Rc, pkey: PKEYS[0] };

/// A node with one QP and one region.
struct Owner {
    segment: Arc<Segment>,
    keys: Keys,
    key: u32,
}

impl Owner {
    fn new() -> Owner {
        let segment = segment(1);
        let (keys, kind) = (Keys::new(segment.clone()).unwrap(), QpType::Rc as u8);
        let key = keys.reserve().unwrap();
        keys.publish(&KeyRecord { key, access: WRITE, len: 8, ..KeyRecord::new_zeroed() });
        let record =
            SlotRecord { kind, partner: ORIGIN.qpn, access: WRITE, ..SlotRecord::new_zeroed() };
        segment.slots[0].record.write(&record);
        segment.slots[0].set_door(Door::Open);
        Owner { segment, keys, key }
    }
}

/// Says whether the request was allowed.
fn write(responder: &mut Responder, key: u32, memory: &Memory) -> bool {
    // SAFETY: the mark ends with this call.
    let mark = unsafe { responder.visit(&ORIGIN) };
    let allowed = mark.is_some()
        && responder.locate_remote(WRITE, (key, 0, 8), 0..8, &mut Pieces::default()).is_ok();
    if allowed {
        memory.touch();
    }
    allowed
}

/// The sender has never been there, sets a shared mark, takes a lease with this request, or has one.
const EARLIER_REQUESTS: [u32; 4] = [0, 1, 1023, 1024];

/// The owner reuses the memory if the grace period that `withdraw` starts is over at once.
fn race_with(withdraw: fn(&Owner) -> Grace) {
    for earlier in EARLIER_REQUESTS {
        // Whether the sender wrote, and whether the owner could go on.
        explore([(false, false), (false, true), (true, false), (true, true)], move || {
            let (owner, sender, memory) = (Owner::new(), segment(2), Memory::default());
            for node in [&owner.segment, &sender] {
                node.header().gate.barriers.store(1, Relaxed);
            }
            let (target, key, theirs) = (owner.segment.clone(), owner.key, memory.clone());
            let connect = move || {
                Responder::new(Peer::new(Space::of_peer(target, 0), &sender, false), TARGET)
            };
            let send: Box<dyn FnOnce() -> _> = if earlier == 0 {
                Box::new(move || (write(&mut connect(), key, &theirs), None))
            } else {
                let mut responder = connect();
                (0..earlier).for_each(|_| assert!(write(&mut responder, key, &theirs)));
                // Returned, so that it keeps its lease meanwhile.
                Box::new(move || (write(&mut responder, key, &theirs), Some(responder)))
            };
            let reuse = || withdraw(&owner).is_over().then(|| memory.touch()).is_some();
            let ((wrote, _), reused) = shadowed(|| race(send, reuse));
            (wrote, reused)
        });
    }
}

#[test]
fn deregistration_waits_or_is_seen() {
    race_with(|owner| {
        owner.keys.withdraw(owner.key).unwrap();
        Grace::of_senders(&owner.segment)
    });
}

#[test]
fn closing_a_qp_waits_or_is_seen() {
    race_with(|owner| {
        owner.segment.slots[0].set_door(Door::Closed);
        Grace::of_senders(&owner.segment)
    });
}

#[test]
fn a_pause_waits_or_is_seen() {
    race_with(|owner| {
        let (pause, grace) = Pause::begin(&owner.segment);
        std::mem::forget(pause);
        grace
    });
}

#[test]
fn a_record_that_is_being_rewritten_is_never_torn_or_missing() {
    explore([Some([1, 1]), None, Some([2, 2])], || {
        let record = Arc::new(Sealed::<2>::empty());
        let theirs = record.clone();
        record.write(&[1u64, 1]);
        let (read, _) =
            shadowed(|| race(move || theirs.read::<[u64; 2]>(), || record.write(&[2u64, 2])));
        assert_ne!(read, Err(Missing::Empty));
        read.ok().map(|(_, words)| words)
    });
}
