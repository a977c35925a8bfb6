//! Has the progress thread finish what a NIC would have by now. The caller takes no lock and
//! allocates nothing, as it may be a signal handler that has interrupted a verb.

use super::Runtime;
use softhca_os::wait_until;
use softhca_types::Qpn;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

/// How long a caller waits. The progress thread may need a lock that the caller's own thread holds.
pub const CATCH_UP_WAIT: Duration = Duration::from_secs(1);

// The request is 0, or a QP number with these.
const ASKED: u32 = 1 << 31;
/// A caller has given up, so others need not try.
const OVERDUE: u32 = 1 << 30;

impl Runtime {
    pub fn catch_up(&self, qpn: Qpn) {
        let (request, ours) = (&self.catch_up_request, ASKED | Qpn::truncate(qpn.0).0);
        let mut has_asked = false;
        // Release and acquire: each thread sees what the other has done so far.
        let is_over = wait_until(CATCH_UP_WAIT, || {
            if !has_asked && request.compare_exchange(0, ours, Release, Relaxed).is_ok() {
                has_asked = true;
                self.fabric.segment.wake();
            }
            let found = request.load(Acquire);
            let is_hopeless = found & OVERDUE != 0 || self.fabric.service.is_lost.load(Relaxed);
            has_asked && found != ours || is_hopeless
        });
        if !is_over {
            let _ = request.compare_exchange(ours, ours | OVERDUE, Relaxed, Relaxed);
        }
    }

    /// The progress thread's part.
    pub(super) fn answer_catch_up(&self) {
        let request = self.catch_up_request.load(Acquire);
        if request != 0 {
            self.drain_sockets();
            self.scheduler.serve_urgent();
            self.object_of(Qpn::truncate(request)).inspect(|qp| qp.wait_for_doorbell());
            self.catch_up_request.store(0, Release);
        }
    }
}
