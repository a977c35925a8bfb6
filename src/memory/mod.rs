//! The program's memory: keeps registered pages as a NIC's pinning would, and makes them shareable
//! where that pays.

mod adopt;
pub mod advice;
pub mod fork;
mod give_back;
mod hazards;
mod host;
pub mod locking;
mod page_file;
pub mod pinning;
mod regions;
pub mod remap;
mod swap;

pub use host::{HostMemory, shared_runs};

use softhca_control::hooks::Seen;
use softhca_os::lock::{StaticMutex, StaticMutexGuard};
use std::ops::Range;
use std::sync::OnceLock;

/// What the preload has seen the program do. Set once it has taken our hooks.
pub static SEEN: OnceLock<&Seen> = OnceLock::new();
/// The definition of `madvise` that the loader gives to the program.
pub static MADVISE: OnceLock<usize> = OnceLock::new();

/// While the device is open. No other library's code is called under this lock.
static STATE: StaticMutex<Option<State>> = StaticMutex::new(None);
type Locked = StaticMutexGuard<Option<State>>;

struct State {
    heaps: softhca_shm::Heaps,
    quiesce: softhca_device::Quiesce,
    file: page_file::PageFile,
    regions: regions::Regions,
    extents: page_file::Extents,
    policy: adopt::Policy,
    swapper: swap::Swapper,
}

/// `None` if the device is closed, or if a signal handler has interrupted our own use of the state.
fn with_state<T>(work: impl FnOnce(&mut State) -> T) -> Option<T> {
    STATE.lock()?.as_mut().map(work)
}

/// The same for the start of a hook, which can do without. Its caller may hold a lock of libc's
/// that a fork is waiting for, with the state locked.
fn with_state_in_hook<T>(work: impl FnOnce(&mut State) -> T) -> Option<T> {
    STATE.lock_unless(fork::is_stuck)?.as_mut().map(work)
}

/// The error is why pages are copied and not mapped.
type Verdict<T> = Result<T, softhca_shm::stats::AccessMode>;

fn whole_pages(range: &Range<usize>) -> Range<usize> {
    let page = softhca_os::page_size();
    range.start / page * page..range.end.checked_next_multiple_of(page).unwrap_or(range.end)
}

fn overlap<T: Ord + Copy>(one: &Range<T>, other: &Range<T>) -> Option<Range<T>> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|both| !both.is_empty())
}
