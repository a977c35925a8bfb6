//! Keeps `madvise` meaning the same on pages that have become shared.
//!
//! The preload sends the program's calls here, sometimes from inside malloc, so nothing allocates.

use super::adopt::MAX_ADOPTIONS;
use super::page_file::{PageFile, SWAPPING};
use libc::{MADV_DOFORK, MADV_DONTDUMP, MADV_DONTFORK, MADV_DONTNEED, MADV_FREE, c_int};
use libc::{
    MADV_DONTNEED_LOCKED, MADV_HUGEPAGE, MADV_MERGEABLE, MADV_NOHUGEPAGE, MADV_REMOVE,
    MADV_WIPEONFORK,
};
use rustix::io::Errno;
use softhca_control::hooks::HasAdvised;
use softhca_os::maps::Area;
use softhca_os::page_size;
use softhca_os::{last_errno, maps};
use softhca_types::Result;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Set once the preload has taken our hooks.
pub static HAS_ADVISED: OnceLock<HasAdvised> = OnceLock::new();

pub fn is_hooked() -> bool {
    HAS_ADVISED.get().is_some()
}

/// A raw system call: other libraries' hooks have seen the program's, and must not run under our
/// locks.
fn advise(range: Range<usize>, advice: c_int) -> Result<()> {
    // SAFETY: this is the program's own request, or one that changes no data.
    let failed = unsafe {
        libc::syscall(libc::SYS_madvise, range.start, range.end.wrapping_sub(range.start), advice)
    };
    if failed == 0 { Ok(()) } else { Err(last_errno()) }
}

/// Advice that stays with a mapping, as a bit for each `MADV_` value.
#[derive(Clone, Copy, Default)]
pub struct Flags(u32);

impl Flags {
    const NAMES: [(&[u8], c_int); 6] = [
        (b"dc", MADV_DONTFORK),
        (b"dd", MADV_DONTDUMP),
        (b"hg", MADV_HUGEPAGE),
        (b"nh", MADV_NOHUGEPAGE),
        (b"mg", MADV_MERGEABLE),
        (b"wf", MADV_WIPEONFORK),
    ];

    /// Finding them is slow, so it is skipped for a program that has never given such advice.
    pub fn of(address: usize) -> Option<Flags> {
        let mut flags = Flags::default();
        if HAS_ADVISED.get().is_some_and(|has_advised| has_advised()) {
            maps::each_flag(address, |name| {
                flags.0 |= Flags::NAMES
                    .iter()
                    .find(|known| known.0 == name)
                    .map_or(0, |known| 1 << known.1);
            })
            .ok()?;
        }
        Some(flags)
    }

    /// The program's own flags: on adopted pages the kernel's "don't fork" is ours.
    pub fn of_adopted(area: Area) -> Flags {
        let flags = Flags::of(area.start).unwrap_or_default().0 & !(1 << MADV_DONTFORK);
        Flags(flags | u32::from(is_unforked(area)) << MADV_DONTFORK)
    }

    fn has(self, advice: c_int) -> bool {
        self.0 & 1 << advice != 0
    }

    pub fn survive_adoption(&self) -> bool {
        !self.has(MADV_WIPEONFORK) && !self.has(MADV_MERGEABLE)
    }

    pub fn apply(self, area: Area) {
        for (_, advice) in Flags::NAMES.into_iter().filter(|known| self.has(known.1)) {
            let _ = advise(area.start..area.end, advice);
        }
    }
}

/// An adoption's file offsets, and whether the program wants all of it kept from children. If it
/// wants only a part kept, children get a copy of the whole. Relaxed: guarded by `SWAPPING`.
struct Wish {
    start: AtomicU64,
    end: AtomicU64,
    unforked: AtomicU64,
}

static WISHES: [Wish; MAX_ADOPTIONS] = [const {
    Wish { start: AtomicU64::new(0), end: AtomicU64::new(0), unforked: AtomicU64::new(0) }
}; _];

fn wish_at(offset: u64) -> Option<&'static Wish> {
    WISHES.iter().find(|wish| (wish.start.load(Relaxed)..wish.end.load(Relaxed)).contains(&offset))
}

pub fn is_unforked(area: Area) -> bool {
    wish_at(area.offset).is_some_and(|wish| wish.unforked.load(Relaxed) != 0)
}

/// Carries the program's flags over to pages that were just adopted at `offset`.
pub fn remember(offset: u64, area: Area, flags: Flags) {
    let _swapping = SWAPPING.lock();
    flags.apply(area);
    if let Some(wish) = WISHES.iter().find(|wish| wish.end.load(Relaxed) == 0) {
        wish.start.store(offset, Relaxed);
        wish.end.store(offset + area.len() as u64, Relaxed);
        wish.unforked.store(flags.has(MADV_DONTFORK).into(), Relaxed);
    }
}

/// How many adoptions have been given back. Relaxed: it changes under `SWAPPING`, after the pages
/// have.
static GIVEN_BACK: AtomicU64 = AtomicU64::new(0);

pub fn forget(offset: u64) {
    GIVEN_BACK.fetch_add(1, Relaxed);
    wish_at(offset).inspect(|wish| wish.end.store(0, Relaxed));
}

pub fn forget_all() {
    WISHES.iter().for_each(|wish| wish.end.store(0, Relaxed));
}

fn advise_shared(area: Area, advice: c_int) -> Result<()> {
    match (advice, wish_at(area.offset)) {
        (MADV_DONTFORK, Some(wish)) => {
            let whole = (area.offset, area.offset + area.len() as u64)
                == (wish.start.load(Relaxed), wish.end.load(Relaxed));
            wish.unforked.fetch_or(whole.into(), Relaxed);
        }
        (MADV_DONTFORK, None) => {}
        (MADV_DOFORK, wish) => {
            wish.inspect(|wish| wish.unforked.store(0, Relaxed));
            return advise(area.start..area.end, MADV_DONTFORK);
        }
        // Allocators count on these pages reading as zeros afterwards.
        _ => return advise(area.start..area.end, MADV_REMOVE),
    }
    Ok(())
}

/// Gives the advice its meaning on our pages in `range`, and with `repeat` gives it to the rest.
/// Call it under `SWAPPING`.
fn amend(range: Range<usize>, advice: c_int, repeat: bool) -> Result<()> {
    let advise_rest = |rest| if repeat { advise(rest, advice) } else { Ok(()) };
    let (mut done, mut outcome) = (range.start, Ok(()));
    if let Some(file) = PageFile::in_use() {
        let surveyed = maps::each_area_in(range.clone(), |area, _| {
            if let Some(ours) = area.within(&range).filter(|area| file.backs(area)) {
                outcome =
                    outcome.and(advise_rest(done..ours.start)).and(advise_shared(ours, advice));
                done = ours.end;
            }
        });
        // Out of descriptors. An allocator clears the pages itself when this call fails.
        surveyed.or(Err(Errno::AGAIN))?;
    }
    outcome.and(advise_rest(done..range.end))
}

/// `madvise`, for a process whose memory may include pages of ours. `pass_on` makes the call as the
/// program did. No lock is held meanwhile, because another library's hook may deregister memory.
pub fn madvise(
    start: usize,
    len: usize,
    advice: c_int,
    pass_on: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let differs = matches!(
        advice,
        MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE | MADV_DONTFORK | MADV_DOFORK
    );
    let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(page_size()));
    let (true, Some(end), Some(_)) =
        (differs && start.is_multiple_of(page_size()), end, PageFile::in_use())
    else {
        return pass_on();
    };
    let given_back = {
        let _swapping = SWAPPING.lock();
        if advice == MADV_DOFORK {
            // A child that is forked before the second amendment must get a copy in their place.
            amend(start..end, advice, false)?;
        }
        GIVEN_BACK.load(Relaxed)
    };
    let passed = pass_on();
    // The kernel stops MADV_FREE at the first shared page, but goes on past a hole.
    let stopped = advice == MADV_FREE && passed == Err(Errno::INVAL);
    if !stopped && passed != Err(Errno::NOMEM) && advice != MADV_DOFORK {
        passed?;
    }
    let _swapping = SWAPPING.lock();
    // Pages that were given back meanwhile may have been ours when the kernel saw them.
    let repeat = stopped || GIVEN_BACK.load(Relaxed) != given_back;
    let amended = amend(start..end, advice, repeat);
    if stopped { amended } else { passed.and(amended) }
}
