//! A QP's sends, from their posting until a completion that covers them is polled.
//!
//! Hardware may read a buffer at any time in between, although softhca has usually done so at once.

use super::Diagnostics;
use super::capacity::Capacity;
use parking_lot::Mutex;
use softhca_abi::*;
use softhca_core::{Keys, ReceiveQueue};
use softhca_os::maps::read_own;
use softhca_types::{Cqe, Key, QpType, Qpn, Sge, WorkRequest, Wqe};
use std::collections::VecDeque;
use std::hash::Hasher;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

struct Posted {
    wqe: Wqe,
    /// Each element's key, and its addresses.
    buffers: Vec<(Key, Range<u64>)>,
    /// Of what it sends, if that is known.
    digest: Option<u64>,
}

pub struct Sends {
    qpn: Qpn,
    kind: QpType,
    capacity: Option<Arc<Capacity>>,
    outstanding: Mutex<VecDeque<Posted>>,
    receives: Option<Arc<ReceiveQueue>>,
    diag: Arc<Diagnostics>,
    reported: AtomicBool,
}

/// Reads through the kernel, as the program may have unmapped the buffers.
fn digest(buffers: &[(Key, Range<u64>)]) -> Option<u64> {
    const CHUNK: u64 = 64 << 10;
    let (mut hasher, mut chunk) = (rustc_hash::FxHasher::default(), Vec::new());
    for (_, range) in buffers {
        for start in range.clone().step_by(CHUNK as usize) {
            chunk.resize(CHUNK.min(range.end - start) as usize, 0);
            read_own(start, &mut chunk).ok()?;
            hasher.write(&chunk);
        }
    }
    Some(hasher.finish())
}

impl Posted {
    fn covers(&self, other: &Range<u64>) -> bool {
        self.buffers.iter().any(|(_, own)| own.start < other.end && other.start < own.end)
    }

    fn overlaps(&self, other: &Posted) -> bool {
        other.buffers.iter().any(|(_, range)| self.covers(range))
    }
}

impl Sends {
    pub fn new(
        diag: Arc<Diagnostics>,
        (qpn, kind): (Qpn, QpType),
        capacity: Option<Arc<Capacity>>,
        receives: Option<Arc<ReceiveQueue>>,
    ) -> Arc<Sends> {
        let (outstanding, reported) = Default::default();
        Arc::new(Sends { qpn, kind, capacity, outstanding, receives, diag, reported })
    }

    /// Notes a request that is about to be published.
    pub fn add(&self, request: WorkRequest, keys: &Keys) {
        let place = |sge: &Sge| {
            let start = keys.find(sge.lkey)?.address_of(sge.addr, sge.length.into())?;
            Some((sge.lkey, start..start.checked_add(sge.length.into())?))
        };
        let (wqe, buffers) = (*request.wqe, request.list().iter().filter_map(place).collect());
        let mut new = Posted { wqe, buffers, digest: None };
        new.digest = (!wqe.opcode.is_rd_atomic()).then(|| digest(&new.buffers)).flatten();
        let mut outstanding = self.outstanding.lock();
        // A READ or an atomic may fill the buffer of an earlier send, or of a later one that is
        // fenced.
        if wqe.opcode.is_rd_atomic() {
            outstanding
                .iter_mut()
                .filter(|old| old.digest.is_some() && old.overlaps(&new))
                .for_each(|old| old.digest = None);
        } else if wqe.has(IBV_SEND_FENCE)
            && outstanding.iter().any(|old| old.wqe.opcode.is_rd_atomic() && old.overlaps(&new))
        {
            new.digest = None;
        }
        outstanding.push_back(new);
        self.capacity.iter().for_each(|capacity| capacity.add_send());
    }

    /// Compares a request's buffers with what they held, for the last time.
    fn judge(&self, posted: &mut Posted) {
        let Some(before) = posted.digest.take() else { return };
        // A message may have landed in it.
        let is_receive =
            |sge: &Sge| posted.covers(&(sge.addr..sge.addr.saturating_add(sge.length.into())));
        if digest(&posted.buffers).is_some_and(|after| after != before)
            && !self.receives.as_ref().is_some_and(|queue| queue.had_element(is_receive))
        {
            let (qpn, start, wqe) = (self.qpn, posted.buffers[0].1.start, posted.wqe);
            self.diag.report_once(&self.reported, format_args!(
                "{qpn}: the buffer at {start:#x} changed before the completion of {wqe} was polled"
            ));
        }
    }

    /// Call it when one of the QP's completions is polled.
    #[cold]
    pub fn complete(&self, completion: &Cqe) {
        let mut outstanding = self.outstanding.lock();
        let succeeded = !completion.has_failed();
        if u32::from(completion.opcode) & IBV_WC_RECV != 0 {
            // It may be an answer, which tells the program that its sends have arrived.
            return outstanding
                .iter_mut()
                .filter(|_| succeeded)
                .for_each(|posted| self.judge(posted));
        }
        if self.kind.is_unconnected() {
            return self.complete_any(&mut outstanding, completion);
        }
        let count = outstanding.len().min(completion.credits as usize);
        self.capacity.iter().for_each(|capacity| capacity.remove_sends(count));
        outstanding
            .drain(..count)
            .filter(|_| succeeded)
            .for_each(|mut posted| self.judge(&mut posted));
    }

    /// For a QP whose requests end in any order. A completion tells which has ended only if no other
    /// has its `wr_id`. The unsignalled ones before that are taken to have ended too.
    fn complete_any(&self, outstanding: &mut VecDeque<Posted>, completion: &Cqe) {
        let is_named = |posted: &Posted| posted.wqe.wr_id == completion.wr_id;
        let Some(at) = outstanding.iter().position(is_named) else { return };
        let (before, mut named) = (outstanding.len(), outstanding.remove(at));
        let mut namesakes = outstanding.iter_mut().filter(|posted| is_named(posted)).peekable();
        let is_certain = namesakes.peek().is_none() && !completion.has_failed();
        namesakes.for_each(|posted| posted.digest = None);
        named.iter_mut().filter(|_| is_certain).for_each(|posted| self.judge(posted));
        let mut places = 0..;
        outstanding.retain(|posted| places.next() >= Some(at) || posted.wqe.has(IBV_SEND_SIGNALED));
        self.capacity.iter().for_each(|capacity| capacity.remove_sends(before - outstanding.len()));
    }

    pub fn clear(&self) {
        let count = self.outstanding.lock().drain(..).count();
        self.capacity.iter().for_each(|capacity| capacity.remove_sends(count));
    }

    /// How many READs and atomics are outstanding.
    pub fn is_rd_atomic(&self) -> usize {
        self.outstanding.lock().iter().filter(|posted| posted.wqe.opcode.is_rd_atomic()).count()
    }

    /// The oldest request that names `key`.
    pub fn user_of(&self, key: Key) -> Option<Wqe> {
        let uses = |posted: &&Posted| posted.buffers.iter().any(|buffer| buffer.0 == key);
        self.outstanding.lock().iter().find(uses).map(|posted| posted.wqe)
    }
}
