//! An owner takes memory back while a sender is about to write to it.

use super::*;
use crate::{AddressSpace, IoVec, KeyRecord, Keys, Peer, Responder};
use softhca_shm::{GracePeriod, Missing, Pause, QpRecord, ResponderState, SeqLock};
use softhca_types::limits::PKEYS;
use softhca_types::{Access, Key, Opcode, Origin, Part, QpType, Qpn, WorkRequest, Wqe};
use zerocopy::FromZeros;

const WRITE: Access = Access::REMOTE_WRITE;
const TARGET: Qpn = Qpn(1 << 16);
const ORIGIN: Origin = Origin { qpn: Qpn(2 << 16), responder: QpType::Rc, pkey: PKEYS[0] };

/// A process with one QP and one region.
struct Owner {
    segment: Arc<Segment>,
    keys: Keys,
    key: Key,
}

impl Owner {
    fn new() -> Owner {
        let segment = segment(1);
        let (keys, kind) = (Keys::new(segment.clone()).unwrap(), QpType::Rc as u8);
        let key = keys.reserve().unwrap();
        let record =
            KeyRecord { key, region: key, access: WRITE, len: 8, ..KeyRecord::new_zeroed() };
        // SAFETY: the models move no bytes.
        unsafe { keys.publish(&record) };
        let record = QpRecord {
            kind,
            dest_qp: ORIGIN.qpn,
            pkey: ORIGIN.pkey,
            access: WRITE,
            ..QpRecord::new_zeroed()
        };
        segment.qps[0].record.write(&record);
        segment.qps[0].set_state(ResponderState::Open);
        Owner { segment, keys, key }
    }
}

/// Says whether the request was allowed.
fn write(responder: &mut Responder, rkey: Key, memory: &Memory) -> bool {
    let wqe = &Wqe { rkey, len: 8, ..Wqe::new(Opcode::Write, 0, 0) };
    let (request, nothing) = (WorkRequest { wqe, data: &[], address: None }, Part::whole(0));
    responder.enter::<false>().is_ok_and(|mut visit| {
        let outcome = visit.execute::<false>(request, nothing, |_| Ok(IoVec::source(&[])));
        outcome.map(|()| memory.touch()).is_ok()
    })
}

/// The sender has never been there, sets a shared guard, takes a reader slot now, or has one.
const EARLIER_REQUESTS: [u32; 4] = [0, 1, 1023, 1024];

/// The owner reuses the memory if the grace period that `withdraw` starts is over at once.
fn race_with(withdraw: fn(&Owner) -> GracePeriod) {
    for earlier in EARLIER_REQUESTS {
        // Whether the sender wrote, and whether the owner could go on.
        explore([(false, false), (false, true), (true, false), (true, true)], move || {
            let (owner, sender, memory) = (Owner::new(), segment(2), Memory::default());
            for process in [&owner.segment, &sender] {
                process.header().process.barriers.store(1, Relaxed);
            }
            let (target, key, theirs) = (owner.segment.clone(), owner.key, memory.clone());
            let connect = move || {
                let space = AddressSpace::of_peer(target, 0, Default::default());
                // SAFETY: the sender has no memory of its own.
                Responder::new(
                    ORIGIN,
                    (unsafe { Peer::new(space, &sender, false, Default::default()) }, TARGET),
                    None,
                )
            };
            let send: Box<dyn FnOnce() -> _> = if earlier == 0 {
                Box::new(move || (write(&mut connect(), key, &theirs), None))
            } else {
                let mut responder = connect();
                (0..earlier).for_each(|_| assert!(write(&mut responder, key, &theirs)));
                // Returned, so that it keeps its reader slot meanwhile.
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
        GracePeriod::of_senders(&owner.segment)
    });
}

#[test]
fn closing_a_qp_waits_or_is_seen() {
    race_with(|owner| {
        owner.segment.qps[0].set_state(ResponderState::Closed);
        GracePeriod::of_senders(&owner.segment)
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
        let record = Arc::new(SeqLock::<2>::empty());
        let theirs = record.clone();
        record.write(&[1u64, 1]);
        let (read, _) =
            shadowed(|| race(move || theirs.read::<[u64; 2]>(), || record.write(&[2u64, 2])));
        assert_ne!(read, Err(Missing::Empty));
        read.ok().map(|(_, words)| words)
    });
}
