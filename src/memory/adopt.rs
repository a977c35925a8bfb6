//! Decides which pages peers get to map: those that are shared already, and private ones that are
//! copied often enough to be worth *adopting* into our segment.

use super::page_file::Adoption;
use super::regions::Run;
use super::swap::STEP;
use super::{MADVISE, SEEN, State, Verdict, hazards, overlap, whole_pages};
use softhca_control::setting::Adopt;
use softhca_core::{Backing, BackingRecord};
use softhca_os::maps::{self, Area};
use softhca_os::{now, sleep, under_checker};
use softhca_shm::stats::AccessMode;
use softhca_types::{Key, require};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// Each adoption splits a mapping in three, and the process only has 65,530.
const MAX_ADOPTIONS: usize = 1024;
/// A region that has this many runs gets no more backings.
const MAX_RUNS: usize = 32;
/// Sparse space after each adoption, in case an `mremap` that we do not see grows it.
const GAP: u64 = 1 << 38;
/// An adoption grows towards an address that is this near, and a further one gets its own.
const NEAR: usize = 64 << 20;

/// Costs are in nanoseconds, as heat is. Adopting and giving back take about one for each byte.
pub struct Policy {
    allowed: Verdict<()>,
    pub is_eager: bool,
    /// Whether a vhost-user back end has been told where adopted pages are.
    pub has_back_end: bool,
    /// What the two pauses cost, going by the last.
    overhead: u64,
    /// How much may yet be spent ahead of the heat, so that short runs get their full speed too.
    credit: u64,
}

impl Policy {
    pub fn new(adopt: Adopt) -> Policy {
        let allowed = require(adopt != Adopt::Never, AccessMode::ADOPTION_OFF)
            .and(require(SEEN.get().is_some(), AccessMode::NO_PRELOAD))
            .and(require(!under_checker(), AccessMode::CHECKER));
        Policy {
            allowed,
            is_eager: adopt == Adopt::Always,
            has_back_end: matches!(
                crate::options::virtio(),
                Some(softhca_driver::Place::Socket(_))
            ),
            overhead: 1_000_000,
            credit: 10_000_000,
        }
    }

    pub fn allows(&self) -> Verdict<()> {
        // Whoever rewrites the program's table of imports rewrites ours too.
        let imported = libc::madvise as *const () as usize;
        self.allowed.and(require(MADVISE.get() == Some(&imported), AccessMode::HOOKS_BYPASSED))
    }
}

/// Whether the reason may have gone in a moment.
fn is_passing(why: AccessMode) -> bool {
    [AccessMode::THREAD_BUSY, AccessMode::PEER_STOPPED, AccessMode::NO_RESOURCES].contains(&why)
}

/// Pages to adopt next, and the adoption that they continue.
struct Step {
    area: Area,
    /// All that could be adopted around them.
    window: Range<usize>,
    continues: Option<Arc<Backing>>,
}

impl State {
    /// For a new region.
    pub(super) fn welcome(&mut self, key: Key) {
        // Without PROCMAP_QUERY a look at the mappings costs as much as the process has of them.
        if maps::can_query() || self.policy.is_eager || self.extents.has_allocations() {
            self.share(key);
        }
        if self.policy.is_eager {
            self.adopt_all(key, &(0..usize::MAX), Duration::from_secs(2));
        }
    }

    /// Backs the parts of a region that lie in shared memory.
    pub(super) fn share(&mut self, key: Key) -> Option<()> {
        let (runs, mut shared, mut mode) = (self.regions.get(key)?.runs(), Vec::new(), None);
        for run in runs.iter().filter(|run| run.is_plain()) {
            let _ = maps::each_area_in(run.range.clone(), |area, name| {
                let backed = match area.within(&run.range) {
                    Some(part) if self.file.backs(&area) => {
                        self.extents.backing_of(&part).ok_or(AccessMode::COLD)
                    }
                    // Huge pages can only be mapped whole, so a file is described by its entire
                    // mapping.
                    Some(part) if area.shared => BackingRecord::foreign(&area, name)
                        .ok_or(AccessMode::NAMELESS)
                        .and_then(|record| {
                            Ok((
                                part,
                                Backing::publish(
                                    &self.heaps,
                                    area.start,
                                    record,
                                    AccessMode::SHARED,
                                    (),
                                )
                                .or(Err(AccessMode::NO_RESOURCES))?,
                            ))
                        }),
                    _ => self
                        .policy
                        .allows()
                        .and(hazards::check_plain(&area, name))
                        .and(Err(AccessMode::COLD)),
                };
                match backed {
                    Ok((part, backing)) => shared.extend(
                        run.within(&part.range()).map(|run| run.backed_by(backing, part.offset)),
                    ),
                    Err(why) => mode = mode.filter(|&mode| mode == AccessMode::COLD).or(Some(why)),
                }
            });
        }
        shared.sort_unstable_by_key(|run| std::cmp::Reverse(run.range.len()));
        shared
            .iter()
            .take(MAX_RUNS.saturating_sub(runs.len()) / 2)
            .for_each(|run| self.regions.place(run));
        let region = self.regions.get(key)?;
        match mode {
            _ if !shared.is_empty() => region.publish(),
            Some(mode) if mode != AccessMode::COLD && runs.iter().all(Run::is_plain) => {
                region.translation.set_mode(mode)
            }
            _ => {}
        }
        Some(())
    }

    /// What to adopt for the sake of `address`, which lies in the plain run `runs[at]`.
    fn plan(&self, runs: &[Run], at: usize, address: usize) -> Verdict<Step> {
        self.policy.allows()?;
        let mut found = Err(AccessMode::MOVED);
        let _ = maps::each_area_in(address..address + 1, |area, name| {
            // `share` would have backed it if peers could open it.
            found = require(!area.shared, AccessMode::NAMELESS)
                .and(hazards::check_plain(&area, name))
                .map(|()| area)
        });
        let gap = found?.within(&whole_pages(&runs[at].range)).ok_or(AccessMode::MOVED)?;
        let lower = gap.start..gap.end.min(gap.start + STEP);
        let upper = gap.end.saturating_sub(STEP).max(gap.start)..gap.end;
        let continuing = |run: Option<&Run>, pages: Range<usize>, distance: usize| {
            let backing =
                run.filter(|run| run.placement.shift == 0 && run.is_the_programs())?.backing()?;
            let Adoption { span, can_grow, .. } =
                self.extents.adoptions.get(&backing.record.offset)?;
            let offset =
                |address: usize| backing.record.offset + (address - backing.range.start) as u64;
            let fits = *can_grow
                && overlap(&backing.range, &pages) == Some(pages.clone())
                && run?.offsets()?.start == offset(run?.range.start.max(backing.range.start))
                && (offset(pages.start) == span.end || offset(pages.end) == span.start);
            (fits && (distance <= NEAR || runs.len() >= MAX_RUNS))
                .then(|| (distance, pages, backing.clone()))
        };
        let below = continuing(at.checked_sub(1).map(|at| &runs[at]), lower, address - gap.start);
        let nearest = below
            .into_iter()
            .chain(continuing(runs.get(at + 1), upper, gap.end - address))
            .min_by_key(|one| one.0);
        let (pages, continues) = match nearest {
            Some((_, pages, backing)) => (pages, Some(backing)),
            None => {
                require(
                    self.extents.adoptions.len() < MAX_ADOPTIONS && runs.len() < MAX_RUNS,
                    AccessMode::TOO_MANY,
                )?;
                let start = gap.start + (address - gap.start) / STEP * STEP;
                (start..start + STEP, None)
            }
        };
        Ok(Step {
            area: gap.within(&pages).ok_or(AccessMode::MOVED)?,
            window: gap.range(),
            continues,
        })
    }

    fn take_step(&mut self, run: &Run, Step { area, window, continues }: Step) -> Verdict<()> {
        let room = window.len() as u64 + GAP;
        let backing = match continues {
            Some(backing) => backing,
            None => {
                let record = BackingRecord::in_segment(
                    window.len(),
                    self.extents.reserve(room).ok_or(AccessMode::TOO_MANY)?,
                );
                Backing::publish(&self.heaps, window.start, record, AccessMode::ADOPTED, ())
                    .or(Err(AccessMode::NO_RESOURCES))?
            }
        };
        let (first, started) = (backing.record.offset, now());
        let offset = first + (area.start - backing.range.start) as u64;
        if let Err(why) = self.swap_in(area, offset) {
            self.extents.unreserve(first, room);
            return Err(why);
        }
        let spent = (now() - started).as_nanos() as u64;
        self.policy.overhead =
            (self.policy.overhead + (2 * spent).saturating_sub(area.len() as u64).max(500_000)) / 2;
        let new = Adoption {
            backing: Arc::downgrade(&backing),
            room: first..first + room,
            span: offset..offset,
            can_grow: true,
        };
        let span = &mut self.extents.adoptions.entry(first).or_insert(new).span;
        *span = span.start.min(offset)..span.end.max(offset + area.len() as u64);
        if let Some(part) = run.within(&area.range()) {
            let offset = offset + (part.range.start - area.start) as u64;
            self.regions.place(&part.backed_by(backing, offset));
        }
        self.regions.of(run).into_iter().for_each(|region| region.publish());
        Ok(())
    }

    fn explain(&mut self, runs: &[Run], why: AccessMode) {
        if let Some(region) = self.regions.of(&runs[0]).filter(|_| runs.iter().all(Run::is_plain)) {
            region.translation.set_mode(why);
        }
    }

    /// Adopts what a region has in `range`, whatever it costs. It tries for up to `limit`.
    pub(super) fn adopt_all(
        &mut self,
        key: Key,
        range: &Range<usize>,
        limit: Duration,
    ) -> Option<()> {
        let (mut next, mut deadline) = (range.start, now() + limit);
        loop {
            let runs = self.regions.get(key).filter(|region| region.suspensions == 0)?.runs();
            let wanted = |(at, run): (usize, &Run)| {
                Some((
                    at,
                    overlap(&run.range, &(next..range.end)).filter(|_| run.is_plain())?.start,
                ))
            };
            let (at, address) = runs.iter().enumerate().find_map(wanted)?;
            match self.plan(&runs, at, address).and_then(|step| self.take_step(&runs[at], step)) {
                Ok(()) => deadline = now() + limit,
                Err(why) if is_passing(why) && now() < deadline => sleep(Duration::from_millis(1)),
                Err(why) => {
                    self.explain(&runs, why);
                    next = maps::area_at(address)?.end;
                }
            }
        }
    }

    /// A sender has found a region's heat to have doubled.
    pub(super) fn warm(&mut self, key: Key) {
        /// After a passing refusal, senders call again within this much.
        const RETRY: u64 = 1 << 24;
        self.share(key);
        let Some(region) = self.regions.get(key).filter(|region| region.suspensions == 0) else {
            return;
        };
        let ((heat, address), runs) = (region.translation.heat(), region.runs());
        let Some(at) =
            runs.iter().position(|run| run.is_plain() && run.range.contains(&(address as usize)))
        else {
            return region.translation.set_heat(heat.min(RETRY));
        };
        let left = self.plan(&runs, at, address as usize).and_then(|step| {
            let cost = self.policy.overhead + step.area.len() as u64;
            let credit = self.policy.credit.checked_sub(cost.saturating_sub(heat));
            let credit = credit.or(self.policy.is_eager.then_some(0)).ok_or(AccessMode::COLD)?;
            self.take_step(&runs[at], step)?;
            self.policy.credit = credit;
            Ok(heat.saturating_sub(cost))
        });
        let heat = match left.inspect_err(|&why| self.explain(&runs, why)) {
            Ok(left) => left.min(RETRY),
            Err(why) if is_passing(why) || why == AccessMode::TRACED => heat.min(RETRY),
            Err(_) => return,
        };
        self.regions.get(key).inspect(|region| region.translation.set_heat(heat));
    }
}
