//! Keeps `madvise` meaning the same on pages that have become shared.

use super::swap::SWAPS;
use super::{SEEN, State, with_state_in_hook};
use libc::*;
use rustix::io::Errno;
use rustix::mm::{self, MprotectFlags};
use softhca_os::mapping::READ_WRITE;
use softhca_os::maps::{self, Area};
use softhca_os::{last_errno, page_size};
use softhca_types::Result;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

/// A raw system call: other libraries' hooks have seen the program's, and must not run under our
/// locks.
fn advise(range: Range<usize>, advice: c_int) -> Result<()> {
    // SAFETY: this is the program's own request, or one that changes no data.
    let failed = unsafe {
        libc::syscall(libc::SYS_madvise, range.start, range.end.wrapping_sub(range.start), advice)
    };
    if failed == 0 { Ok(()) } else { Err(last_errno()) }
}

/// Advice that stays with a mapping: its flag in smaps, and the advice that undoes it.
const LASTING: [(c_int, &[u8], c_int); 6] = [
    (MADV_DONTFORK, b"dc", MADV_DOFORK),
    (MADV_DONTDUMP, b"dd", MADV_DODUMP),
    (MADV_HUGEPAGE, b"hg", MADV_NOHUGEPAGE),
    (MADV_NOHUGEPAGE, b"nh", MADV_HUGEPAGE),
    (MADV_MERGEABLE, b"mg", MADV_UNMERGEABLE),
    (MADV_WIPEONFORK, b"wf", MADV_KEEPONFORK),
];

/// A bit for each such `MADV_` value.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Flags(u32);

impl Flags {
    /// Finding them is slow, so it is skipped for a program that has never given such advice.
    pub fn of(range: &Range<usize>) -> Option<Flags> {
        let mut flags = Flags::default();
        if SEEN.get().is_some_and(|seen| seen.lasting_advice.load(SeqCst)) {
            maps::each_flag(range, |name| {
                flags.0 |=
                    LASTING.iter().find(|known| known.1 == name).map_or(0, |known| 1 << known.0)
            })
            .ok()?;
        }
        Some(flags)
    }

    fn after(self, advice: c_int) -> Flags {
        Flags(LASTING.iter().fold(self.0, |bits, &(sets, _, clears)| {
            (bits | u32::from(advice == sets) << sets) & !(u32::from(advice == clears) << sets)
        }))
    }

    pub fn has(self, advice: c_int) -> bool {
        self.0 & 1 << advice != 0
    }

    pub fn survive_adoption(&self) -> bool {
        !self.has(MADV_WIPEONFORK) && !self.has(MADV_MERGEABLE)
    }

    pub fn apply(self, range: Range<usize>) {
        LASTING
            .iter()
            .filter(|known| self.has(known.0))
            .for_each(|known| _ = advise(range.clone(), known.0));
    }

    /// Applies them to new pages, with the protection of the area that those replace.
    ///
    /// # Safety
    /// The area must be the program's memory that these came from.
    pub unsafe fn dress(self, area: Area) {
        self.apply(area.range());
        if area.protection != READ_WRITE {
            // SAFETY: the caller's promise.
            let _ = unsafe {
                mm::mprotect(
                    area.start as *mut _,
                    area.len(),
                    MprotectFlags::from_bits_retain(area.protection.bits()),
                )
            };
        }
    }
}

fn drops_pages(advice: c_int) -> bool {
    matches!(advice, MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE)
}

impl State {
    fn advise_ours(&mut self, area: Area, advice: c_int, repeat: bool) -> Result<()> {
        if drops_pages(advice) {
            // Allocators count on these pages reading as zeros afterwards.
            return advise(area.range(), MADV_REMOVE);
        }
        let parts: Vec<_> = self.extents.by_flags(area).collect();
        self.extents
            .flags
            .extend(parts.into_iter().map(|(part, flags)| (part.offsets(), flags.after(advice))));
        match advice {
            MADV_DOFORK => advise(area.range(), MADV_DONTFORK),
            _ if repeat => advise(area.range(), advice),
            _ => Ok(()),
        }
    }

    /// Gives the advice its meaning on our pages in `range`, and with `repeat` gives it to the
    /// rest.
    fn amend(&mut self, range: Range<usize>, advice: c_int, repeat: bool) -> Result<()> {
        let advise_rest = |rest| if repeat { advise(rest, advice) } else { Ok(()) };
        let (mut done, mut outcome, file) = (range.start, Ok(()), self.file);
        let surveyed = maps::each_area_in(range.clone(), |area, _| {
            if let Some(ours) = area.within(&range).filter(|area| file.backs(area)) {
                outcome = outcome
                    .and(advise_rest(done..ours.start))
                    .and(self.advise_ours(ours, advice, repeat));
                done = ours.end;
            }
        });
        // Out of descriptors. An allocator clears the pages itself when this call fails.
        surveyed.or(Err(Errno::AGAIN))?;
        outcome.and(advise_rest(done..range.end))
    }
}

/// `madvise`, for a process whose memory may include pages of ours. `pass_on` makes the call as the
/// program did. No lock is held meanwhile, because another library's hook may deregister memory.
pub fn madvise(
    start: usize,
    len: usize,
    advice: c_int,
    pass_on: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let differs =
        drops_pages(advice) || LASTING.iter().any(|known| [known.0, known.2].contains(&advice));
    let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(page_size()));
    let Some(end) = end.filter(|_| differs && start.is_multiple_of(page_size())) else {
        return pass_on();
    };
    let (swaps, amend) = (SWAPS.load(SeqCst), |repeat: &dyn Fn() -> bool| {
        with_state_in_hook(|state| state.amend(start..end, advice, repeat()))
    });
    if advice == MADV_DOFORK && swaps > 0 {
        // A child that is forked before the second amendment must get a copy in their place.
        amend(&|| false).transpose()?;
    }
    let passed = pass_on();
    // The kernel stops MADV_FREE at the first shared page, but goes on past a hole.
    let stopped = advice == MADV_FREE && passed == Err(Errno::INVAL);
    if SWAPS.load(SeqCst) == 0
        || passed.is_err() && !stopped && passed != Err(Errno::NOMEM) && advice != MADV_DOFORK
    {
        return passed;
    }
    // The kernel may have advised pages that have been swapped since.
    match amend(&|| stopped || SWAPS.load(SeqCst) != swaps) {
        Some(amended) if stopped => amended,
        amended => passed.and(amended.unwrap_or(Ok(()))),
    }
}
