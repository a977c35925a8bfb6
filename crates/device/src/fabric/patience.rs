//! Has packets wait while our registered pages are being moved, as nothing else would keep them.

use softhca_os::{timestamp, wait_until};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Every packet of the process waits meanwhile, and a stopped peer can hold up a move for good.
const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// After a wait that was in vain, nothing waits for this long.
const IMPATIENCE: Duration = Duration::from_secs(2);

/// Relaxed: a thread that misses a change only waits once more.
#[derive(Default)]
pub struct Patience {
    /// A `timestamp`.
    returns_at: AtomicU64,
}

impl Patience {
    /// Repeats `attempt` until it says that it is over. The caller must hold no access guard.
    #[inline]
    pub fn wait(&self, mut attempt: impl FnMut() -> bool) {
        if !attempt() {
            self.keep_trying(&mut attempt);
        }
    }

    #[cold]
    fn keep_trying(&self, attempt: &mut dyn FnMut() -> bool) {
        if timestamp() >= self.returns_at.load(Relaxed) && !wait_until(LONGEST_WAIT, attempt) {
            self.returns_at.store(timestamp() + IMPATIENCE.as_nanos() as u64, Relaxed);
        }
    }
}

#[test]
fn a_wait_in_vain_is_not_repeated_at_once() {
    let (patience, mut attempts) = (Patience::default(), 0);
    let mut attempts_of = |needed: u32| {
        attempts = 0;
        patience.wait(|| {
            attempts += 1;
            attempts == needed
        });
        attempts
    };
    assert_eq!(attempts_of(10), 10);
    assert!(attempts_of(u32::MAX) > 10);
    assert_eq!(attempts_of(10), 1);
}
