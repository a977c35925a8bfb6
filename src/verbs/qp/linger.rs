//! For `--fault relaxed`: requests wait in their queue, as they may on hardware, so that their
//! buffers are read late and later requests can catch up with them.

use super::{Core, Qp};
use crate::queue::wqe::{Opcode, QpType};
use crate::requester::Stop;
use crate::sys::now;

/// How long a request waits if nobody polls, in nanoseconds. One that can be overtaken waits longer.
const PATIENCE: u64 = 200_000;
const LONG_PATIENCE: u64 = 20_000_000;

#[derive(Default)]
pub struct Linger {
    /// The first WQE that waits, and since when.
    held: Option<(u32, u64)>,
    /// The WQEs before this one have had their wait.
    released: u32,
    /// Whether the program has polled in vain since the wait began.
    pub polled: bool,
}

impl Qp {
    /// As `advance`, for the requests that have waited.
    #[cold]
    pub(super) fn advance_lingering(&self, core: &mut Core) -> Stop {
        let (queue, Some(linger)) = (&core.requester.queue, &mut core.linger) else {
            return Stop::Idle;
        };
        if queue.get(linger.released.wrapping_sub(1)).is_none() {
            linger.released = queue.oldest();
        }
        let waiting = || (0..).map_while(|ahead| queue.get(linger.released.wrapping_add(ahead)));
        let can_be_overtaken =
            self.kind == QpType::Ud || waiting().any(|request| request.wqe.opcode == Opcode::Read);
        let patience = if can_be_overtaken { LONG_PATIENCE } else { PATIENCE };
        let count = waiting().count() as u32;
        let since =
            linger.held.filter(|held| held.0 == linger.released).map_or_else(now, |held| held.1);
        linger.held = (count > 0).then_some((linger.released, since));
        if std::mem::take(&mut linger.polled) || now() - since > patience {
            (linger.released, linger.held) = (linger.released.wrapping_add(count), None);
        }
        // A queue that drains has a hold of its own.
        let Some((first, _)) = linger.held.filter(|_| core.requester.hold_at.is_none()) else {
            return self.advance(core);
        };
        core.requester.hold_at = Some(first);
        let stop = self.advance(core);
        core.requester.hold_at = None;
        if matches!(stop, Stop::Idle | Stop::Listen) { Stop::Wait } else { stop }
    }
}
