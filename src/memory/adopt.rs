//! Adoption: makes a program's private pages shareable, by mapping a copy of them in their place.
//!
//! Anything that writes to the pages during the swap loses its write, so most of this file is about
//! when not to adopt. A region that is not adopted is copied instead and works the same.

use super::advice::Flags;
use super::page_file::PageFile;
use super::{advice, give_back};
use rustix::mm::{self, MremapFlags, MsyncFlags};
use softhca_os::lock::StaticLock;
use softhca_os::mapping::{Mapping, READ_WRITE};
use softhca_os::maps::Area;
use softhca_os::page_size;
use softhca_os::{global_symbol, maps, now, signals};
use softhca_shm::stats::AccessMode;
use softhca_shm::{GracePeriod, Pause, Segment};
use softhca_types::{Result, require};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use zerocopy::IntoBytes;

/// Each adoption splits a mapping in three, and the process only has 65,530.
pub const MAX_ADOPTIONS: usize = 1024;
/// Sparse space after each range, into which `mremap` may grow it.
const GAP: u64 = 1 << 38;
/// Adoption stops after this much work on regions that were soon deregistered.
const MAX_CHURN: u32 = 256;
const SHORT_LIFE: Duration = Duration::from_secs(1);
/// A peer that is stopped inside a copy must not hold up a registration.
const PEER_WAIT: Duration = Duration::from_millis(50);

/// The error is why the pages are copied instead.
pub type Verdict<T> = std::result::Result<T, AccessMode>;

/// Held by the progress thread whenever it is awake.
pub static OWN_THREAD: StaticLock = StaticLock::new();

/// Checks that the only threads are the caller and ours.
fn check_alone() -> Verdict<()> {
    // A folder has two links of its own, and one thread is ours.
    const NOT_THE_PROGRAMS: usize = 3;
    let links =
        rustix::fs::stat(c"/proc/self/task").or(Err(AccessMode::NO_RESOURCES))?.st_nlink as usize;
    let threads = links.saturating_sub(NOT_THE_PROGRAMS);
    require(threads == 1, AccessMode::threads(threads))
}

/// Whether the kernel or a device may write to our pages behind our back.
fn has_pinned_io() -> bool {
    let signs: [&[u8]; 5] =
        [b"[aio]", b"[io_uring]", b"/dev/infiniband/", b"/dev/vfio/", b"/dev/nvidia"];
    let mut found = false;
    let areas = maps::each_area(|_, name| {
        found = signs.iter().any(|sign| name.windows(sign.len()).any(|part| part == *sign));
        !found
    });
    let status = maps::each_line(c"/proc/self/status", |line| {
        found |= line.strip_prefix(b"VmPin:").is_some_and(|amount| amount.trim_ascii() != b"0 kB");
        !found
    });
    found || areas.is_err() || status.is_err()
}

/// Memory checkers keep their own picture of the address space.
fn under_checker() -> bool {
    let preloaded = std::env::var("LD_PRELOAD").unwrap_or_default();
    let sanitizers = [c"__asan_init", c"__tsan_init", c"__msan_init", c"__hwasan_init"];
    preloaded.contains("vgpreload_")
        || sanitizers.into_iter().any(|name| global_symbol(name).is_some())
}

/// Keeps signal handlers, peers and perhaps our own thread away from the program's pages. If a peer
/// is stopped inside a copy, this holds nothing and returns what there is to wait for.
fn quiet(segment: &Arc<Segment>, own_thread: bool) -> std::result::Result<impl Sized, GracePeriod> {
    let (signals, own_thread) = (signals::block(), own_thread.then(|| OWN_THREAD.lock()));
    let (pause, mut inside) = Pause::begin(segment);
    if inside.wait_for(PEER_WAIT) { Ok((pause, own_thread, signals)) } else { Err(inside) }
}

/// Pages that have been adopted.
pub struct Adoption {
    /// Their place in the file, with the gap after it.
    pub offsets: Range<u64>,
    len: usize,
    since: Duration,
}

#[derive(Default)]
pub struct Adopter {
    live: AtomicUsize,
    churn: AtomicU32,
}

impl Adopter {
    /// Fails if this process must never adopt.
    pub fn new(wanted: bool) -> Verdict<Adopter> {
        require(wanted, AccessMode::ADOPTION_OFF)?;
        require(advice::is_hooked(), AccessMode::NO_PRELOAD)?;
        require(!under_checker(), AccessMode::CHECKER).map(|()| Adopter::default())
    }

    /// The cheap checks, on a whole mapping.
    pub fn may_adopt(&self, area: &Area, name: &[u8]) -> Verdict<()> {
        let anonymous = area.file.inode == 0
            && (name.is_empty() || name == b"[heap]" || name.starts_with(b"[anon:"));
        let stack = (&raw const anonymous).addr();
        require(!(area.start..area.end).contains(&stack), AccessMode::STACK)?;
        require(anonymous, AccessMode::NOT_ANONYMOUS)?;
        require(area.protection == READ_WRITE, AccessMode::PROTECTED)?;
        // Relaxed: the counters only matter while there is one thread.
        require(self.live.load(Relaxed) < MAX_ADOPTIONS, AccessMode::TOO_MANY)?;
        require(self.churn.load(Relaxed) < MAX_CHURN, AccessMode::CHURN)
    }

    /// Adopts whole pages if that is safe. `place` finds room in the file.
    pub fn adopt(
        &self,
        segment: &Arc<Segment>,
        file: PageFile,
        area: Area,
        place: impl FnOnce(u64) -> Option<u64>,
    ) -> Verdict<Adoption> {
        // SAFETY: `errno_location` has no preconditions, and `msync` does nothing to anonymous
        // pages.
        let (thread_data, locked) = unsafe {
            let locked = mm::msync(
                area.start as *mut _,
                area.len(),
                MsyncFlags::ASYNC | MsyncFlags::INVALIDATE,
            );
            (libc::__errno_location().addr(), locked.is_err())
        };
        require(!locked, AccessMode::LOCKED)?;
        require(!(area.start..area.end).contains(&thread_data), AccessMode::STACK)?;
        check_alone()?;
        require(!has_pinned_io(), AccessMode::PINNED_IO)?;
        let flags = Flags::of(area.start).ok_or(AccessMode::NO_RESOURCES)?;
        require(flags.survive_adoption(), AccessMode::ADVISED)?;
        let room = area.len() as u64 + GAP;
        let offset = place(room).ok_or(AccessMode::NO_RESOURCES)?;
        let copy = file.map(offset, area.len()).or(Err(AccessMode::NO_RESOURCES))?;

        let _quiet = quiet(segment, true).or(Err(AccessMode::PEER_STOPPED))?;
        // SAFETY: nothing else can write to the pages now.
        if unsafe { swap_in(area, copy) }.is_err() {
            file.punch(offset..offset + room);
            return Err(AccessMode::NO_RESOURCES);
        }
        advice::remember(offset, area, flags);
        file.add_user();
        self.live.fetch_add(1, Relaxed);
        Ok(Adoption { offsets: offset..offset + room, len: area.len(), since: now() })
    }

    /// Makes adopted pages private again, wherever the program has moved them.
    pub fn give_back(&self, segment: &Arc<Segment>, file: PageFile, adoption: &Adoption) {
        let alone = check_alone().is_ok() && !has_pinned_io();
        // Peers may still reach the pages through another region.
        let _quiet = loop {
            match quiet(segment, alone) {
                Ok(quiet) => break quiet,
                Err(stragglers) => stragglers.wait(),
            }
        };
        // Pages that cannot be given back stay shared, and forks go on copying them.
        if give_back::restore(file, adoption.offsets.clone(), alone).is_ok() {
            file.remove_user();
            self.live.fetch_sub(1, Relaxed);
        }
        if now() - adoption.since < SHORT_LIFE {
            self.churn.fetch_add(1 + (adoption.len >> 22).min(31) as u32, Relaxed);
        }
    }
}

/// Copies the pages that hold data into `copy`, and moves it over them.
///
/// # Safety
/// Nothing may write to `area` meanwhile. This function writes only to its stack and to `copy`.
#[inline(never)]
unsafe fn swap_in(area: Area, copy: Mapping) -> Result<()> {
    const PRESENT_OR_SWAPPED: u64 = 3 << 62;
    const BATCH: usize = 256;
    let page = page_size();
    let pagemap = maps::open(c"/proc/thread-self/pagemap");
    for first in (0..area.len()).step_by(BATCH * page) {
        // Without the page map, every page has to be looked at.
        let mut entries = [PRESENT_OR_SWAPPED; BATCH];
        if let Ok(pagemap) = &pagemap {
            let _ = rustix::io::pread(
                pagemap,
                entries.as_mut_bytes(),
                ((area.start + first) / page * 8) as u64,
            );
        }
        for (at, entry) in (first..area.len()).step_by(page).zip(entries) {
            // SAFETY: both pages are mapped, and nothing is writing to them.
            unsafe {
                let words = std::slice::from_raw_parts((area.start + at) as *const u64, page / 8);
                if entry & PRESENT_OR_SWAPPED != 0 && words.iter().any(|&word| word != 0) {
                    copy.start().add(at).copy_from_nonoverlapping(words.as_ptr().cast(), page);
                }
            }
        }
    }
    let (from, len) = (copy.start().cast(), area.len());
    // SAFETY: the program finds the same bytes at the same addresses.
    unsafe { mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, area.start as *mut _)? };
    std::mem::forget(copy);
    Ok(())
}
