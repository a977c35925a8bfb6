//! Hands out the QP contexts of our segment, whose indexes end QP and XRC SRQ numbers.

use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_os::random;
use softhca_shm::{Checksum, QpContext, Segment, Shared};
use softhca_types::{Model, Qpn, Result, Scramble};
use std::collections::VecDeque;
use std::sync::Arc;

/// Freed numbers rest until there are this many, so that a stale one stays unanswered for long.
const RESTING: usize = 1024;

pub struct Qpns {
    segment: Arc<Segment>,
    /// The first index, which is random so that numbers differ from run to run.
    start: usize,
    /// On a network, numbers must be hard to guess. That costs a page for each context.
    scramble: Option<Scramble<8>>,
    /// How many indexes there are.
    len: usize,
    /// How many have ever been used, and which are free again.
    state: Mutex<(usize, VecDeque<u16>)>,
}

/// A number and its context, which are freed when dropped.
pub struct OwnedQpn {
    pub qpn: Qpn,
    pub context: Shared<QpContext>,
    qpns: Arc<Qpns>,
}

impl Qpns {
    pub fn new(segment: Arc<Segment>, is_networked: bool, model: Model) -> Arc<Qpns> {
        let len = if model.is_efa() { model.limits().max_qp as usize } else { segment.qps.len() };
        let scramble = (is_networked && len == 1 << 16).then(|| Scramble(random()));
        Arc::new(Qpns {
            segment,
            start: random() as u16 as usize,
            scramble,
            len,
            state: Mutex::default(),
        })
    }

    /// The index that is handed out `nth`, from 1.
    fn index(&self, nth: usize) -> u16 {
        let next = ((self.start + nth) % self.len) as u32;
        self.scramble.map_or(next, |scramble| scramble.apply(next)) as u16
    }

    /// Fails every QP that takes requests. Each notices at its next doorbell or interrupt.
    pub fn break_all(&self) {
        let state = self.state.lock();
        (1..=state.0).for_each(|nth| self.segment.qps[usize::from(self.index(nth))].set_broken());
    }

    pub fn take(self: &Arc<Self>) -> Result<OwnedQpn> {
        let ((used, freed), all) = (&mut *self.state.lock(), &self.segment.qps);
        // A freed context is still taken while other processes hold its XRC QP.
        let vacant = |index: &u16| all[usize::from(*index)].record.checksum() == Checksum::EMPTY;
        let rested =
            (*used == self.len || freed.len() > RESTING).then(|| freed.iter().position(vacant));
        let index = match rested.flatten().and_then(|at| freed.remove(at)) {
            Some(index) => index,
            None if *used == self.len => return Err(Errno::NOMEM),
            None => {
                *used += 1;
                self.index(*used)
            }
        };
        let context = all.element(index.into()).ok_or(Errno::NOMEM)?;
        Ok(OwnedQpn { qpn: Qpn::new(self.segment.process, index), context, qpns: self.clone() })
    }
}

impl Drop for OwnedQpn {
    fn drop(&mut self) {
        self.qpns.state.lock().1.push_back(self.qpn.index());
    }
}
