//! For `--fault relaxed`: requests wait in their queue, as they may on hardware, so that their
//! buffers are read late and later requests can catch up with them.

use crate::engines::Engines;
use softhca_core::Requester;
use softhca_os::now;
use softhca_types::{Opcode, Stop};
use std::time::Duration;

/// How long a request waits if nobody polls. One that can be overtaken waits longer.
const HOLD: Duration = Duration::from_micros(200);
const LONG_HOLD: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct DelayedDoorbell {
    /// The first request that waits, and since when.
    held: Option<(u32, Duration)>,
    /// The requests before this one have had their wait.
    released: u32,
    /// Whether the program has polled in vain since the wait began.
    pub polled: bool,
}

impl DelayedDoorbell {
    /// As `Engines::advance`, for the requests that have waited.
    #[cold]
    pub fn advance(&mut self, engines: &mut Engines, requester: &mut Requester) -> Stop {
        let queue = &requester.queue;
        if queue.get(self.released.wrapping_sub(1)).is_none() {
            self.released = queue.oldest();
        }
        let waiting = || (0..).map_while(|ahead| queue.get(self.released.wrapping_add(ahead)));
        let can_be_overtaken = requester.path.kind.has_many_peers()
            || waiting().any(|request| request.wqe.opcode == Opcode::Read);
        let (hold, count) =
            (if can_be_overtaken { LONG_HOLD } else { HOLD }, waiting().count() as u32);
        let since =
            self.held.filter(|held| held.0 == self.released).map_or_else(now, |held| held.1);
        self.held = (count > 0).then_some((self.released, since));
        if std::mem::take(&mut self.polled) || now() - since > hold {
            (self.released, self.held) = (self.released.wrapping_add(count), None);
        }
        // A queue that drains has a hold of its own.
        let Some((first, _)) = self.held.filter(|_| queue.hold_at.is_none()) else {
            return engines.advance(requester);
        };
        requester.queue.hold_at = Some(first);
        let stop = engines.advance(requester);
        requester.queue.hold_at = None;
        if matches!(stop, Stop::Idle | Stop::AwaitAck) { Stop::Wait } else { stop }
    }
}
