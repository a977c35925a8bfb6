//! Gives a forked child its own copy of the pages that we have made shared.
//!
//! Adopted pages are given back first, so that the kernel copies them like any others. They may
//! hold the allocator's data, which libc uses in the child before any handler runs. The rest are
//! marked "don't fork", or the child would write into its parent. Those are copied aside, and the
//! child moves each copy into the hole where it belongs.

use super::advice::Flags;
use super::page_file::PageFile;
use super::regions::Run;
use super::swap::{OWN_THREAD, REMAPS, SWAPS, Urgency};
use super::{Locked, STATE, State};
use rustc_hash::FxHashSet;
use rustix::mm::{self, MremapFlags};
use softhca_control::debug::process_log;
use softhca_control::hooks::{AT_FORK, AtFork};
use softhca_os::fork::{self, FORK_SAFE};
use softhca_os::mapping::Mapping;
use softhca_os::maps::{self, Area};
use softhca_os::signals::{self, Blocked};
use softhca_os::{global_symbol, timestamp};
use softhca_shm::stats::AccessMode;
use softhca_types::{Key, Result};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// What is held from before a fork until after it.
struct Forking {
    state: Option<Locked>,
    /// The regions whose pages were given back.
    keys: Vec<Key>,
    snapshots: Vec<(Area, Flags, Mapping)>,
    /// A handler must not run in the child while it has holes.
    _signals: Option<Blocked>,
}

struct Shelf(Cell<Option<Forking>>);
// SAFETY: it is only used while this thread holds `STATE`.
unsafe impl Sync for Shelf {}
static FORKING: Shelf = Shelf(Cell::new(None));

/// When libc's own part of a fork began, or 0 if none is under way.
static IN_LIBC_SINCE: AtomicU64 = AtomicU64::new(0);

/// Whether a fork has taken so long that it must be waiting for a lock.
pub(super) fn is_stuck() -> bool {
    const SECOND: u64 = 1_000_000_000;
    let since = IN_LIBC_SINCE.load(SeqCst);
    since != 0 && timestamp().saturating_sub(since) > SECOND
}

fn snapshot(file: PageFile, area: Area) -> Result<Mapping> {
    let mapping = Mapping::anonymous(area.len())?;
    // SAFETY: the mapping is fresh.
    unsafe {
        if file.is_open() {
            file.read_into(area, mapping.start())?;
        } else if area.protection.contains(mm::ProtFlags::READ) {
            mapping.start().copy_from_nonoverlapping(area.start as *const u8, area.len());
        }
    }
    Ok(mapping)
}

impl State {
    /// Takes the adoptions from their regions, unless a child gets none of one, or a region needs
    /// one to keep pages that the program has unmapped or protected.
    fn unadopt(&mut self) -> Vec<Key> {
        let is_unforked = |span: &std::ops::Range<u64>| {
            self.extents.flags.gaps(span).next().is_none()
                && self
                    .extents
                    .flags
                    .overlapping(span)
                    .all(|(_, flags)| flags.has(libc::MADV_DONTFORK))
        };
        let mut going: FxHashSet<_> = self
            .extents
            .adoptions
            .iter()
            .filter(|one| !is_unforked(&one.1.span))
            .map(|one| *one.0)
            .collect();
        let mut runs = Vec::new();
        for region in self.regions.iter().take(if going.is_empty() { 0 } else { usize::MAX }) {
            runs.extend(
                region.runs().into_iter().filter_map(|run| {
                    Some((run.backing()?.record.offset, region.suspensions, run))
                }),
            );
        }
        runs.iter()
            .filter(|(_, suspensions, run)| *suspensions > 0 || !run.is_the_programs())
            .for_each(|(offset, ..)| _ = going.remove(offset));
        let is_going = |(offset, _, run): &(u64, u32, Run)| {
            going.contains(offset)
                && run.backing().is_some_and(|one| one.mode == AccessMode::ADOPTED)
        };
        let unback = |(_, _, mut run): (u64, u32, Run)| {
            run.placement.backing = None;
            self.regions.place(&run);
            self.regions.of(&run).into_iter().for_each(|region| {
                region.translation.set_mode(AccessMode::COLD);
                region.translation.set_heat(0);
                region.publish();
            });
            run.key
        };
        runs.into_iter().filter(is_going).map(unback).collect()
    }

    fn snapshots(&self) -> Vec<(Area, Flags, Mapping)> {
        let mut parts = Vec::new();
        let listed = maps::each_area(|area, _| {
            parts.extend(
                self.file.backs(&area).then(|| self.extents.by_flags(area)).into_iter().flatten(),
            );
            true
        });
        parts.retain(|(_, flags)| !flags.has(libc::MADV_DONTFORK));
        let snapshots: Vec<_> = parts
            .iter()
            .filter_map(|&(area, flags)| Some((area, flags, snapshot(self.file, area).ok()?)))
            .collect();
        if listed.is_err() || snapshots.len() < parts.len() {
            process_log().print(
                "out of descriptors or memory: the forked child will lack registered memory",
            );
        }
        snapshots
    }
}

extern "C" fn prepare() {
    let _uncancellable = signals::defer_cancellation();
    let mut forking =
        Forking { state: STATE.lock(), keys: Vec::new(), snapshots: Vec::new(), _signals: None };
    if let Some(state) =
        forking.state.as_deref_mut().and_then(Option::as_mut).filter(|_| SWAPS.load(SeqCst) > 0)
    {
        forking._signals = Some(signals::block());
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            // A back end would go on using the pages that they had.
            if !state.policy.has_back_end {
                forking.keys = state.unadopt();
            }
            state.give_back(Urgency::Now);
            forking.snapshots = state.snapshots();
        }));
    }
    FORKING.0.set(Some(forking));
    std::mem::forget(FORK_SAFE.lock());
    IN_LIBC_SINCE.store(timestamp(), SeqCst);
}

extern "C" fn in_parent() {
    IN_LIBC_SINCE.store(0, SeqCst);
    // SAFETY: `prepare` locked it.
    unsafe { FORK_SAFE.release() };
    let _uncancellable = signals::defer_cancellation();
    let Some(Forking { state: Some(mut state), keys, .. }) = FORKING.0.take() else { return };
    if let Some(state) = state.as_mut().filter(|state| state.policy.is_eager) {
        let adopt = || keys.into_iter().for_each(|key| state.welcome(key));
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(adopt));
    }
}

extern "C" fn in_child() {
    IN_LIBC_SINCE.store(0, SeqCst);
    REMAPS.store(0, SeqCst);
    // SAFETY: their holders are this thread's `prepare`, or threads that the child does not have.
    unsafe { [&FORK_SAFE, &OWN_THREAD].iter().for_each(|lock| lock.release()) };
    if let Some(Forking { state, snapshots, _signals, .. }) = FORKING.0.take() {
        for (area, flags, mapping) in snapshots {
            // SAFETY: each copy goes into the hole that its pages left.
            unsafe {
                if mm::mremap_fixed(
                    mapping.start().cast(),
                    area.len(),
                    area.len(),
                    MremapFlags::MAYMOVE,
                    area.start as *mut _,
                )
                .is_ok()
                {
                    flags.dress(area);
                    std::mem::forget(mapping);
                }
            }
        }
        state.into_iter().for_each(|mut state| std::mem::forget(state.take()));
    }
    super::give_back::IS_PENDING.store(false, SeqCst);
    // SAFETY: this is a new child.
    unsafe {
        softhca_os::descriptor::close_inherited();
        fork::start_afresh();
    }
}

/// Installs the fork handlers. Call it once.
pub fn watch() {
    // SAFETY: the preload defines that symbol with that type, and this library is never unloaded.
    unsafe {
        match global_symbol(AT_FORK) {
            // The program's own handlers may touch the pages, so ours must be the innermost.
            Some(at_fork) => std::mem::transmute::<*mut libc::c_void, AtFork>(at_fork)(
                prepare, in_parent, in_child,
            ),
            None => _ = libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)),
        }
    }
}
