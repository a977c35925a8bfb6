//! Whether a CQ could hold everything that its queues may complete at once, as they do when they
//! are flushed.
//!
//! Programs share one CQ among send queues by counting what they post, so a send queue counts
//! with what it has outstanding. A receive queue counts with its depth, once it is used.

use super::Diagnostics;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softhca_core::ReceiveQueue;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

#[derive(Default)]
struct Tally {
    depth: u64,
    sends: u64,
    receives: u64,
    /// How many QPs claim each receive queue, by its address.
    claims: FxHashMap<usize, u32>,
}

pub struct Capacity {
    diag: Arc<Diagnostics>,
    tally: Mutex<Tally>,
    reported: AtomicBool,
}

/// A receive queue's share of a CQ, until it is dropped.
pub struct Claim(Arc<Capacity>, Arc<ReceiveQueue>);

impl Capacity {
    pub fn new(diag: Arc<Diagnostics>, depth: u32) -> Arc<Capacity> {
        let tally = Mutex::new(Tally { depth: depth.into(), ..Tally::default() });
        Arc::new(Capacity { diag, tally, reported: false.into() })
    }

    pub fn set_depth(&self, depth: u32) {
        self.tally.lock().depth = depth.into();
    }

    /// For a new queue, which `name` sized.
    pub fn admit(&self, owner: impl std::fmt::Display, name: &str, size: u32) {
        let depth = self.tally.lock().depth;
        if u64::from(size) > depth {
            self.diag.report_once(
                &self.reported,
                format_args!(
                    "a CQ of {depth} entries is too small for {owner}, whose {name} is {size}"
                ),
            );
        }
    }

    fn judge(&self, Tally { depth, sends, receives, .. }: &Tally) {
        if sends + receives > *depth {
            self.diag.report_once(
                &self.reported,
                format_args!(
                    "a CQ of {depth} entries is too small for its queues, which have {sends} sends \
                 outstanding and room for {receives} receives"
                ),
            );
        }
    }

    pub fn add_send(&self) {
        let tally = &mut *self.tally.lock();
        tally.sends += 1;
        self.judge(tally);
    }

    pub fn remove_sends(&self, count: usize) {
        self.tally.lock().sends -= count as u64;
    }

    pub fn claim(self: &Arc<Self>, queue: &Arc<ReceiveQueue>) -> Claim {
        let tally = &mut *self.tally.lock();
        let claims = tally.claims.entry(Arc::as_ptr(queue).addr()).or_default();
        *claims += 1;
        tally.receives += if *claims == 1 { queue.depth.into() } else { 0 };
        self.judge(tally);
        Claim(self.clone(), queue.clone())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (tally, queue) = (&mut *self.0.tally.lock(), Arc::as_ptr(&self.1).addr());
        match tally.claims.get_mut(&queue) {
            Some(claims @ 2..) => *claims -= 1,
            _ => {
                tally.claims.remove(&queue);
                tally.receives -= u64::from(self.1.depth);
            }
        }
    }
}
