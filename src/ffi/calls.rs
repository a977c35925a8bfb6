//! Explains refused calls, and fails the calls that `--fault` names.

use crate::options::faults;
use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_control::debug::{Verb, errno_name, process_log};
use softhca_os::fork::PerProcess;
use softhca_os::log::Level;
use softhca_types::{Result, demand, reason};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Whether `begin` has anything to do. Relaxed: it is set before the first device is open.
static WATCHING: AtomicBool = AtomicBool::new(false);

pub fn start() {
    WATCHING.store(process_log().is_on(Level::Info) || !faults().calls.is_empty(), Relaxed);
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
            process_log().error(format_args!("--fault fails call {nth} of {verb:?}"));
        }
        outcome = outcome.and(demand!(called[at] != nth, errno, "--fault asked for it"));
    }
    outcome
}

#[cold]
#[inline(never)]
pub fn refused(verb: Verb, errno: Errno) {
    if process_log().is_on(Level::Info) {
        let reason = reason::take(errno).unwrap_or_else(|| {
            let text = errno.to_string();
            text.split(" (os error").next().unwrap_or_default().to_lowercase()
        });
        process_log().info(format_args!("{verb:?} failed with {}: {reason}", errno_name(errno)));
    }
}
