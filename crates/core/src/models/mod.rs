//! loom runs the protocols of shared memory through their interleavings and weak orderings. It runs
//! the product's own code on a real segment: see `softhca_os::atomic`.

mod cqe_rings;
mod receives;
mod send_queue;
mod withdrawal;

use loom::cell::UnsafeCell;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use softhca_os::atomic::model::shadowed;
use softhca_shm::{Heaps, MIN_SIZE, Segment, SegmentHeader};
use softhca_types::VERSION;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Runs `model` in every way that has up to two preemptions. Each of `outcomes` must be returned by
/// some run, and no other.
#[track_caller]
fn explore<T: Ord + Debug + Send + 'static>(
    outcomes: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    explore_within(2, outcomes, model);
}

/// A long run allows one more preemption.
#[track_caller]
fn explore_within<T: Ord + Debug + Send + 'static>(
    preemptions: usize,
    outcomes: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    let is_long = std::env::var_os("SOFTHCA_TEST_ROUNDS").is_some();
    let seen = Arc::new(parking_lot::Mutex::new(BTreeSet::new()));
    let (mut builder, record) = (loom::model::Builder::new(), seen.clone());
    builder.preemption_bound.get_or_insert(preemptions + usize::from(is_long));
    builder.check(move || {
        let outcome = model();
        record.lock().insert(outcome);
    });
    assert_eq!(*seen.lock(), outcomes.into_iter().collect());
}

/// Runs two functions at once.
fn race<A: 'static, B>(other: impl FnOnce() -> A + 'static, own: impl FnOnce() -> B) -> (A, B) {
    let thread = loom::thread::spawn(other);
    let own = own();
    (thread.join().unwrap(), own)
}

/// A program's memory. loom fails a model in which one touch does not happen before the next.
#[derive(Clone, Default)]
struct Memory(Rc<UnsafeCell<()>>);

impl Memory {
    fn touch(&self) {
        self.0.with_mut(|_| {});
    }
}

/// The segment of a living process, as the service makes it.
fn segment(process: u8) -> Arc<Segment> {
    let file = memfd_create("model", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, MIN_SIZE).unwrap();
    let header = SegmentHeader::map(&file).unwrap();
    header.process.version.store(VERSION, Relaxed);
    header.process.liveness.store(1, Relaxed);
    let [wake, packets] = [(); 2].map(|()| eventfd(0, EventfdFlags::NONBLOCK).unwrap());
    Arc::new(Segment::open(process, vec![file, wake, packets]).unwrap())
}
