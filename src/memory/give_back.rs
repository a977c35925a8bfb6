//! Turns adopted pages that no region needs back into private memory.
//!
//! The program may have unmapped, moved, grown or protected them, so they are found by file offset,
//! never by the address that they once had.

use super::advice::Flags;
use super::hazards::{self, Caller};
use super::page_file::{Extents, PageFile};
use super::regions::{Holder, Run};
use super::swap::{Journal, SwapOut, Swapping, Urgency};
use super::{State, overlap};
use rangemap::RangeSet;
use softhca_os::maps::{self, Area};
use softhca_os::pause::Work;
use softhca_os::{now, page_size};
use softhca_shm::stats::AccessMode;
use softhca_types::Key;
use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// How long to wait for a moment at which the threads can be paused.
const PAUSE_WAIT: Duration = Duration::from_secs(10);
/// The most mappings that one pause looks at.
const MAX_AREAS: usize = 8192;
/// The most bytes that one pause gives back, unless they must all go at once.
const MAX_BYTES: usize = 16 << 20;

/// Whether the progress thread has something to try again.
pub static IS_PENDING: AtomicBool = AtomicBool::new(false);

/// A mapping of unused pages.
#[derive(Clone, Copy, PartialEq)]
struct Leftover {
    area: Area,
    flags: Flags,
    /// Whether another has some of its pages too, for a region. Private copies would part them.
    is_aliased: bool,
}

struct GiveBack<'a> {
    file: PageFile,
    extents: &'a Extents,
    caller: Caller,
    urgency: Urgency,
    /// What is still mapped of the unused pages. It never grows its capacity.
    left: RefCell<Vec<Leftover>>,
    is_listed: Cell<bool>,
    is_pinned: Cell<bool>,
    /// How many more bytes may go.
    budget: Cell<usize>,
    journal: Journal,
}

impl GiveBack<'_> {
    fn list(&self) -> bool {
        let (left, mut fits) = (&mut *self.left.borrow_mut(), true);
        left.clear();
        let listed = maps::each_area(|area, _| {
            let unused =
                self.extents.unused.overlapping(area.offsets()).filter(|_| self.file.backs(&area));
            let parts = unused.filter_map(|unused| overlap(unused, &area.offsets()));
            for (area, flags) in
                parts.flat_map(|offsets| self.extents.by_flags(area.at_offsets(offsets)))
            {
                fits &= left.len() < left.capacity();
                left.extend(fits.then_some(Leftover { area, flags, is_aliased: false }));
            }
            true
        });
        left.sort_unstable_by_key(|one| one.area.offset);
        let mut reach = 0;
        for at in 0..left.len() {
            let (offsets, next) = (left[at].area.offsets(), left.get(at + 1));
            left[at].is_aliased =
                offsets.start < reach || next.is_some_and(|next| next.area.offset < offsets.end);
            reach = reach.max(offsets.end);
        }
        left.sort_unstable_by_key(|one| one.area.start);
        listed.is_ok() && fits
    }

    /// A list that is read while threads run may miss a mapping that they move.
    fn list_while_running(&self) {
        let first = self.list().then(|| self.left.borrow().clone());
        self.is_listed.set(self.list() && first.as_ref() == Some(&self.left.borrow()));
    }

    /// Memory that is made between two mappings of ours cannot merge with what replaces those. So
    /// an area is best beside anonymous memory (0), and worst between ours (2).
    fn rank(&self, area: &Area) -> u8 {
        let neighbours = [area.start - 1, area.end].map(maps::area_at);
        match neighbours {
            _ if neighbours
                .iter()
                .flatten()
                .any(|other| other.is_anonymous() && !other.protection.is_empty()) =>
            {
                0
            }
            [Some(below), Some(above)] if self.file.backs(&below) && self.file.backs(&above) => 2,
            _ => 1,
        }
    }
}

impl Work for GiveBack<'_> {
    fn run(&self) {
        let is_listed = self.list();
        let left = &mut *self.left.borrow_mut();
        self.is_pinned.set(!left.is_empty() && hazards::has_pinned_io());
        let (mut rank, worst) = (0, if self.urgency == Urgency::Now { 2 } else { 1 });
        while rank <= worst && !left.is_empty() && !self.is_pinned.get() {
            let before = left.len();
            left.retain_mut(|Leftover { area, flags, is_aliased }| {
                let part = area.within(&(0..area.start.saturating_add(self.budget.get())));
                let Some(part) = part.filter(|_| {
                    !*is_aliased
                        && !self.caller.uses(&area.range())
                        && self.rank(area) <= rank
                        && !hazards::is_watched(&area.range())
                }) else {
                    return true;
                };
                self.journal.write(Some(SwapOut::new(part, *flags)));
                // SAFETY: all else is held still, and `rescue` goes on if we are killed.
                let outcome = unsafe { SwapOut::finish(&self.journal, self.file) };
                if outcome.is_err() {
                    return true;
                }
                rank = 0;
                self.budget.set(self.budget.get() - part.len());
                area.within(&(part.end..area.end)).map(|rest| *area = rest).is_some()
            });
            left.reverse();
            rank += u8::from(left.len() == before);
        }
        self.is_listed.set(is_listed);
    }

    fn rescue(&self) {
        // SAFETY: the threads are still held.
        let _ = unsafe { SwapOut::finish(&self.journal, self.file) };
    }
}

impl State {
    pub(super) fn deregister(&mut self, key: Key) {
        let Some(runs) = self.regions.remove(key).map(|region| region.runs()) else { return };
        let is_adopted =
            |run: &Run| run.backing().is_some_and(|one| one.mode == AccessMode::ADOPTED);
        let had_aliases = runs.iter().any(|run| matches!(run.placement.holder, Holder::Device(_)));
        let adopted: Vec<_> = runs.into_iter().filter(is_adopted).collect();
        if had_aliases || !adopted.is_empty() {
            adopted.into_iter().for_each(|run| _ = self.trim(run));
            self.give_back(Urgency::Later);
        }
    }

    /// When the chief user of an adoption has gone, others keep only what lies between them.
    fn trim(&mut self, gone: Run) -> Option<()> {
        let (backing, offsets) = (gone.backing()?, gone.offsets()?);
        let adoption = self.extents.adoptions.get_mut(&backing.record.offset)?;
        (2 * offsets.count() > adoption.span.clone().count()).then_some(())?;
        let runs = self.regions.runs_in(&backing.range);
        let users: Vec<_> = runs
            .iter()
            .filter(|run| {
                run.placement.backing.as_ref().map(|one| &one.0)
                    == gone.placement.backing.as_ref().map(|one| &one.0)
            })
            .collect();
        // Any other reference is from a run that has moved, or a hook that is under way.
        (std::sync::Arc::strong_count(backing) == 1 + 2 * users.len()).then_some(())?;
        let (page, used) = (page_size() as u64, users.iter().filter_map(|run| run.offsets()));
        let kept = used.clone().map(|one| one.start).min()? / page * page
            ..used.map(|one| one.end).max()?.next_multiple_of(page);
        let around = [adoption.span.start..kept.start, kept.end..adoption.span.end];
        adoption.can_grow &= kept == adoption.span;
        adoption.span = kept;
        self.extents.unused.extend(around.into_iter().filter(|part| !part.is_empty()));
        Some(())
    }

    /// Gives back the adoptions that no region holds.
    pub(super) fn give_back(&mut self, urgency: Urgency) {
        let Extents { adoptions, unused, .. } = &mut self.extents;
        adoptions.retain(|_, adoption| {
            unused.extend((adoption.backing.strong_count() == 0).then(|| adoption.room.clone()));
            adoption.backing.strong_count() > 0
        });
        let since = self.swapper.retry.take().map_or_else(now, |retry| retry.0);
        let mut is_done = (unused.is_empty() || !self.file.is_open()).then_some(true);
        while is_done.is_none() {
            is_done = self.try_giving_back(urgency, now() - since > PAUSE_WAIT);
        }
        let is_done = is_done == Some(true);
        self.swapper.retry = (!is_done).then(|| {
            (since, now() + ((now() - since) / 4).clamp(Duration::from_millis(2), PAUSE_WAIT))
        });
        if !IS_PENDING.swap(!is_done, SeqCst) && !is_done {
            self.heaps.segment.wake();
        }
    }

    /// Returns false if it should be tried again soon, and `None` if at once.
    fn try_giving_back(&mut self, urgency: Urgency, is_overdue: bool) -> Option<bool> {
        let (_swapping, file, segment, caller) =
            (Swapping::begin(), self.file, &self.heaps.segment, Caller::here());
        let fresh = || GiveBack {
            file,
            extents: &self.extents,
            caller,
            urgency,
            left: RefCell::new(Vec::with_capacity(MAX_AREAS)),
            is_listed: Cell::new(false),
            is_pinned: Cell::new(false),
            budget: Cell::new(if urgency == Urgency::Now { usize::MAX } else { MAX_BYTES }),
            journal: Journal::default(),
        };
        let mut work = fresh();
        let refusal = self.swapper.alone(segment, &work).err();
        if refusal.is_some() {
            // If the keeper was killed too, the threads are running on blank pages.
            let is_blank = |swap: SwapOut| {
                maps::area_at(swap.area.start).is_some_and(|now| now.is_anonymous())
            };
            work.journal.read().is_some_and(is_blank).then(|| work.rescue());
            // A tracer that was killed may have left it in any state.
            work = fresh();
        }
        // Pinned I/O must go on landing where the program looks.
        let is_pinned = work.is_pinned.get() || refusal == Some(AccessMode::PINNED_IO);
        let is_hopeless = matches!(refusal, Some(AccessMode::PTRACE_DENIED | AccessMode::TRACED))
            || refusal.is_some() && is_overdue;
        let must_go =
            urgency == Urgency::Now && (refusal.is_some() || !work.left.borrow().is_empty());
        let mut uncopied = Vec::new();
        if is_pinned {
            work.list_while_running();
        } else if (is_hopeless || must_go)
            && !hazards::has_pinned_io()
            && let Ok(_quiet) = self.swapper.keep_out(segment)
        {
            work.list_while_running();
            work.left.borrow_mut().retain(|&Leftover { area, flags, is_aliased }| {
                let is_there = maps::area_at(area.start).and_then(|now| now.within(&area.range()))
                    == Some(area);
                let swap = || SwapOut::new(area, flags).without_pause(file).ok();
                let is_copied = (is_there && !is_aliased).then(swap).flatten();
                uncopied.extend((is_copied == Some(false)).then(|| area.offsets()));
                is_copied.is_none()
            });
        }
        let (is_listed, has_more, left) =
            (work.is_listed.get(), work.budget.get() == 0, work.left.into_inner());
        // The program still reads these from the file, which keeps them for good.
        uncopied.into_iter().for_each(|offsets| self.extents.unused.remove(offsets));
        if is_listed {
            let kept: RangeSet<u64> = left.iter().map(|one| one.area.offsets()).collect();
            for freed in std::mem::replace(&mut self.extents.unused, kept.clone())
                .iter()
                .flat_map(|old| kept.gaps(old))
            {
                file.punch(freed.clone());
                self.extents.flags.remove(freed);
            }
        }
        let is_near = |one: &Leftover| caller.uses(&one.area.range());
        (!has_more || left.is_empty())
            .then(|| is_listed && (is_pinned || !left.iter().any(is_near)))
    }

    /// The progress thread's turn. Returns how long it may sleep.
    pub(super) fn retry_giving_back(&mut self) -> Option<Duration> {
        if now() >= self.swapper.retry?.1 {
            self.give_back(Urgency::Later);
        }
        Some(self.swapper.retry?.1.saturating_sub(now()))
    }
}
