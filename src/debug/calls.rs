//! Explains refused calls, and fails the calls and requests that `--fault` names.

use super::reason::{self, demand};
use super::{faults, tell};
use crate::sys::fork::PerProcess;
use crate::sys::{Errno, Result};
use parking_lot::Mutex;
use softhca_control::debug::log::{self, Level};
use softhca_control::debug::{Verb, errno_name};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Whether `begin` has anything to do. Relaxed: it is set before the first device is open.
static WATCHING: AtomicBool = AtomicBool::new(false);

pub(super) fn start() {
    WATCHING.store(log::is_on(Level::Info) || !faults().calls.is_empty(), Relaxed);
}

/// Fails if this call is one that must.
#[inline(always)]
pub fn begin(verb: Verb) -> Result<()> {
    if WATCHING.load(Relaxed) { begin_watched(verb) } else { Ok(()) }
}

#[cold]
#[inline(never)]
fn begin_watched(verb: Verb) -> Result<()> {
    /// For each call that must fail, how often its verb has been called.
    static CALLED: PerProcess<Mutex<Vec<u64>>> = PerProcess::new();
    // An old reason must not be taken for this call's.
    reason::take(Errno::IO);
    let (calls, mut outcome) = (&faults().calls, Ok(()));
    for (at, &(_, nth, errno)) in calls.iter().enumerate().filter(|(_, call)| call.0 == verb) {
        let mut called = CALLED.get().lock();
        called.resize(calls.len(), 0);
        called[at] += 1;
        if called[at] == nth {
            tell(Level::Error, format_args!("--fault fails call {nth} of {verb:?}"));
        }
        outcome = outcome.and(demand!(called[at] != nth, errno, "--fault asked for it"));
    }
    outcome
}

#[cold]
#[inline(never)]
pub fn refused(verb: Verb, errno: Errno) {
    if log::is_on(Level::Info) {
        let reason = reason::take(errno).unwrap_or_else(|| {
            let text = errno.to_string();
            text.split(" (os error").next().unwrap_or_default().to_lowercase()
        });
        tell(Level::Info, format_args!("{verb:?} failed with {}: {reason}", errno_name(errno)));
    }
}

/// Counts a send request, and returns the status that it must fail with, or 0.
pub fn count_request() -> u8 {
    static POSTED: PerProcess<AtomicU64> = PerProcess::new();
    let number = POSTED.get().fetch_add(1, Relaxed) + 1;
    faults().requests.iter().find(|request| request.0 == number).map_or(0, |request| request.1)
}
