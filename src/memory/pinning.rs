//! Keeps a region's pages serving when the program unmaps or protects them, as pinned pages do.
//!
//! The preload calls us first. Requests for the region are held, its pages get an address of our
//! own, the program's call goes on, and requests resume there. Pages that cannot be kept are marked
//! lost, so that requests for them fail.

use super::regions::{Holder, Run, Same};
use super::swap::Urgency;
use super::{State, hazards, whole_pages, with_state, with_state_in_hook};
use rangemap::RangeSet;
use rustix::mm::{self, MprotectFlags, MremapFlags, ProtFlags};
use softhca_control::hooks::Change;
use softhca_core::Backing;
use softhca_os::mapping::{Mapping, READ_WRITE};
use softhca_os::maps::{self, Area};
use softhca_os::{signals, under_checker};
use softhca_shm::Segment;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// The most that is copied to keep it.
const MOST_COPIED: usize = 64 << 20;

/// The runs in a range, whose regions take no requests until this is dropped.
pub(super) struct Suspended {
    pub runs: Vec<Run>,
    /// Where they have gone.
    pub moved: Vec<Run>,
    segment: Arc<Segment>,
}

impl Suspended {
    /// `None` if no region has any bytes there that are `affected`. `prepare` is given each region.
    pub fn begin(
        range: &Range<usize>,
        affected: impl Fn(&Run) -> bool,
        prepare: impl Fn(&mut State, softhca_types::Key),
    ) -> Option<Suspended> {
        let (suspended, quiesce) = with_state_in_hook(|state| {
            let find = |state: &State| state.regions.runs_in(range).into_iter().filter(&affected);
            let keys: BTreeSet<_> = find(state).map(|run| run.key.0).collect();
            keys.last()?;
            keys.into_iter().for_each(|key| prepare(state, softhca_types::Key(key)));
            let runs: Vec<_> = find(state).collect();
            for run in &runs {
                state.regions.of(run).into_iter().for_each(|region| {
                    region.suspensions += 1;
                    region.translation.suspend();
                });
            }
            Some((
                Suspended { runs, moved: Vec::new(), segment: state.heaps.segment.clone() },
                state.quiesce.clone(),
            ))
        })??;
        quiesce();
        Some(suspended)
    }

    /// Gives each run an address of our own. `keep` is asked for the program's mappings that have
    /// no backing, and `otherwise` for the runs that it fails.
    fn rehouse(
        &self,
        runs: &[Run],
        keep: impl Fn(&Area) -> Option<Mapping>,
        otherwise: impl Fn(Run) -> Run,
    ) -> Vec<Run> {
        let (mut moved, mut aliases) =
            (Vec::new(), Vec::<(Same<Backing>, Option<(Same<Mapping>, usize)>)>::new());
        let (mut kept, mut wanted) = (Vec::new(), RangeSet::new());
        wanted.extend(
            runs.iter().filter(|run| run.backing().is_none()).map(|run| whole_pages(&run.now())),
        );
        for range in wanted {
            let mut areas = Vec::new();
            let _ = maps::each_area_in(range.clone(), |area, _| areas.extend(area.within(&range)));
            kept.extend(
                areas
                    .into_iter()
                    .filter_map(|area| Some((area.range(), Same(Arc::new(keep(&area)?))))),
            );
        }
        for run in runs {
            // What follows overrides this.
            moved.push(otherwise(run.clone()));
            if let Some((backing, shift)) = &run.placement.backing {
                if aliases.iter().all(|known| known.0 != *backing) {
                    let alias =
                        backing.0.record.map(&self.segment).map(|(mapping, skip)| {
                            (mapping.start().addr() + skip as usize, mapping)
                        });
                    aliases.push((
                        backing.clone(),
                        alias.map(|(start, mapping)| (Same(Arc::new(mapping)), start)),
                    ));
                }
                let alias = aliases
                    .iter()
                    .find(|known| known.0 == *backing)
                    .and_then(|known| known.1.clone());
                moved.extend(alias.map(|(mapping, start)| {
                    run.clone().moved_to(
                        Holder::Device(mapping),
                        start + run.range.start.wrapping_add(*shift),
                    )
                }));
                continue;
            }
            for (range, mapping) in &kept {
                let address =
                    |part: &Run| mapping.0.start().addr() + (part.now().start - range.start);
                moved.extend(run.within(range).map(|part| {
                    part.clone().moved_to(Holder::Device(mapping.clone()), address(&part))
                }));
            }
        }
        moved
    }
}

impl Drop for Suspended {
    fn drop(&mut self) {
        with_state(|state| {
            self.moved.drain(..).for_each(|run| state.regions.place(&run));
            let mut has_lost_a_region = false;
            for run in self.runs.drain(..) {
                match state.regions.of(&run) {
                    Some(region) => {
                        region.suspensions -= 1;
                        region.publish();
                    }
                    None => has_lost_a_region |= run.backing().is_some(),
                }
            }
            if has_lost_a_region {
                state.give_back(Urgency::Later);
            }
        });
    }
}

/// A mapping of our own with the same pages. Private ones leave the program's, which turns blank.
fn take_over(area: &Area) -> Option<Mapping> {
    const DONTUNMAP: MremapFlags = MremapFlags::from_bits_retain(libc::MREMAP_DONTUNMAP as u32);
    // A checker would not follow, and a thread that reads userfaultfd may be waiting for us.
    (!under_checker() && !hazards::has_userfaultfd()).then_some(())?;
    let (mapping, (len, flags)) = (
        Mapping::anonymous(area.len()).ok()?,
        if area.shared { (0, MremapFlags::empty()) } else { (area.len(), DONTUNMAP) },
    );
    // SAFETY: the target is ours. The program is giving up any pages that this takes from it.
    unsafe {
        mm::mremap_fixed(
            area.start as *mut _,
            len,
            area.len(),
            flags | MremapFlags::MAYMOVE,
            mapping.start().cast(),
        )
        .ok()?;
        let allow = |rights| mm::mprotect(mapping.start().cast(), area.len(), rights);
        allow(MprotectFlags::READ | MprotectFlags::WRITE)
            .or_else(|_| allow(MprotectFlags::READ))
            .ok()?;
    }
    mapping.hidden().ok()
}

fn copy_of(area: &Area) -> Option<Mapping> {
    let mapping =
        Mapping::anonymous(Some(area.len()).filter(|&len| len <= MOST_COPIED && !area.shared)?)
            .ok()?;
    // SAFETY: the mapping is fresh.
    maps::read_own(area.start as u64, unsafe {
        std::slice::from_raw_parts_mut(mapping.start(), area.len())
    })
    .ok()?;
    mapping.hidden().ok()
}

fn shared_view(area: &Area) -> Option<Mapping> {
    area.shared.then(|| take_over(area))?
}

/// Wraps a `call` that changes `range`, and says whether it has succeeded.
pub fn around(change: Change, range: Range<usize>, call: impl FnOnce() -> bool) {
    let allows = |run: &Run, protection| {
        ProtFlags::from_bits_retain(protection).contains(if run.is_writable {
            READ_WRITE
        } else {
            ProtFlags::READ
        })
    };
    let affected = |run: &Run| match change {
        Change::Protect(protection) => {
            !allows(run, protection) || run.placement.holder == Holder::Protected
        }
        _ => true,
    };
    let prepare = |state: &mut State, key| match change {
        Change::MayUnmap => {}
        // Only shared pages can have two protections.
        Change::Protect(_)
            if state.share(key).is_some()
                && state
                    .regions
                    .get(key)
                    .is_some_and(|one| one.range.len().min(range.len()) <= MOST_COPIED) =>
        {
            state.adopt_all(key, &range, Duration::from_millis(20));
        }
        _ => _ = state.share(key),
    };
    let _uncancellable = signals::defer_cancellation();
    let Some(mut held) = Suspended::begin(&range, affected, prepare) else {
        call();
        return;
    };
    let moved = match change {
        Change::Unmap => {
            held.rehouse(&held.runs, |area| take_over(area).or_else(|| copy_of(area)), Run::lost)
        }
        Change::Replace => {
            held.rehouse(&held.runs, |area| shared_view(area).or_else(|| copy_of(area)), Run::lost)
        }
        Change::Protect(protection) => {
            let with_holder = |holder, run: Run| run.clone().moved_to(holder, run.now().start);
            let (open, closed): (Vec<_>, Vec<_>) =
                held.runs.iter().cloned().partition(|run| allows(run, protection));
            let mut moved =
                held.rehouse(&closed, shared_view, |run| with_holder(Holder::Protected, run));
            moved.extend(open.into_iter().map(|run| with_holder(Holder::Program, run)));
            moved
        }
        Change::MayUnmap => {
            call();
            let mut mapped = RangeSet::new();
            let _ = maps::each_area_in(range.clone(), |area, _| {
                mapped.extend((!area.protection.is_empty()).then(|| area.range()))
            });
            let gone: Vec<_> = mapped
                .gaps(&range)
                .flat_map(|gap| held.runs.iter().filter_map(move |run| run.within(&gap)))
                .collect();
            held.moved = held.rehouse(&gone, |_| None, Run::lost);
            return;
        }
    };
    // `mprotect` may fail halfway, and `Unmap` has taken the pages.
    if call() || change != Change::Replace {
        held.moved = moved;
    }
}

pub fn is_registered(range: &Range<usize>) -> bool {
    with_state_in_hook(|state| !state.regions.runs_in(range).is_empty()) == Some(true)
}
