//! Replaces a program's pages with others that hold the same bytes, while nothing can write to
//! them.

use super::advice::Flags;
use super::hazards::{self, Caller};
use super::page_file::PageFile;
use super::{State, Verdict};
use rustix::mm::{self, Advice, MapFlags, MremapFlags};
use softhca_os::lock::StaticLock;
use softhca_os::mapping::{Mapping, READ_WRITE};
use softhca_os::maps::{self, Area};
use softhca_os::pause::{Pauser, Refusal, Work};
use softhca_os::{liveness, page_size, signals};
use softhca_shm::stats::AccessMode;
use softhca_shm::{GracePeriod, Pause, Segment};
use softhca_types::{Result, require};
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use zerocopy::IntoBytes;

/// The most that is copied before its original is freed.
pub const STEP: usize = 4 << 20;
/// A peer that is stopped inside a copy must not hold us up.
const PEER_WAIT: Duration = Duration::from_millis(50);

/// Held by the progress thread while it may touch the program's memory.
pub static OWN_THREAD: StaticLock = StaticLock::new();
/// Odd during a swap, and 0 until the program has had any page of ours.
pub static SWAPS: AtomicU64 = AtomicU64::new(0);
/// How many calls to `mremap` are under way, which count on the mappings staying as they are.
pub static REMAPS: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// It can be tried again.
    Later,
    Now,
}

#[derive(Default)]
pub struct Swapper {
    pauser: Pauser,
    /// The peers that held up the last try.
    inside: GracePeriod,
    /// Since when pages have been waiting to be given back, and when to try next.
    pub retry: Option<(Duration, Duration)>,
}

/// Counts a swap while it is held.
pub struct Swapping(());

impl Swapping {
    pub fn begin() -> Swapping {
        SWAPS.fetch_add(1, SeqCst);
        Swapping(())
    }
}

impl Drop for Swapping {
    fn drop(&mut self) {
        SWAPS.fetch_add(1, SeqCst);
    }
}

impl Swapper {
    /// Keeps signal handlers, peers and our own thread away from the program's pages.
    pub fn keep_out<'a>(&mut self, segment: &'a Segment) -> Verdict<impl Sized + use<'a>> {
        require(self.inside.is_over(), AccessMode::PEER_STOPPED)?;
        let (signals, own_thread) = (signals::block(), OWN_THREAD.lock());
        let (pause, inside) = Pause::begin(segment);
        self.inside = inside;
        require(self.inside.wait_for(PEER_WAIT), AccessMode::PEER_STOPPED)?;
        Ok((pause, own_thread, signals))
    }

    /// Runs `work` while the program's threads are held too.
    pub fn alone(&mut self, segment: &Segment, work: &impl Work) -> Verdict<()> {
        require(REMAPS.load(SeqCst) == 0, AccessMode::THREAD_BUSY)?;
        // The work looks again, but a pause would disturb the threads that wait for such I/O.
        require(!hazards::has_pinned_io(), AccessMode::PINNED_IO)?;
        let _quiet = self.keep_out(segment)?;
        let own_thread = liveness::thread_id(&segment.header().process.liveness);
        self.pauser.run(own_thread, work).map_err(|refusal| match refusal {
            Refusal::Denied => AccessMode::PTRACE_DENIED,
            Refusal::Traced => AccessMode::TRACED,
            Refusal::Busy => AccessMode::THREAD_BUSY,
            Refusal::Failed => AccessMode::NO_RESOURCES,
        })
    }
}

struct SwapIn {
    area: Area,
    copy: ManuallyDrop<Mapping>,
    outcome: Cell<Verdict<()>>,
}

impl SwapIn {
    fn check(&self) -> Verdict<()> {
        let mut found = Err(AccessMode::MOVED);
        let _ = maps::each_area_in(self.area.range(), |area, name| {
            found = require(
                area.within(&self.area.range()).map(|part| part.range()) == Some(self.area.range()),
                AccessMode::MOVED,
            )
            .and(hazards::check_plain(&area, name));
        });
        found?;
        require(!hazards::is_locked(&self.area), AccessMode::LOCKED)?;
        require(!hazards::is_watched(&self.area.range()), AccessMode::WATCHED)?;
        require(!hazards::has_pinned_io(), AccessMode::PINNED_IO)
    }

    /// Copies the pages that are present.
    fn fill(&self) {
        const PRESENT_OR_SWAPPED: u64 = 3 << 62;
        const BATCH: usize = 256;
        let (area, page, pagemap) =
            (self.area, page_size(), maps::open(c"/proc/thread-self/pagemap"));
        for first in (0..area.len()).step_by(BATCH * page) {
            // Without the page map, every page has to be copied.
            let mut entries = [PRESENT_OR_SWAPPED; BATCH];
            if let Ok(pagemap) = &pagemap {
                let _ = rustix::io::pread(
                    pagemap,
                    entries.as_mut_bytes(),
                    ((area.start + first) / page * 8) as u64,
                );
            }
            for (at, _) in (first..area.len())
                .step_by(page)
                .zip(entries)
                .filter(|found| found.1 & PRESENT_OR_SWAPPED != 0)
            {
                // SAFETY: both pages are mapped, and nothing is writing to them.
                unsafe {
                    self.copy
                        .start()
                        .add(at)
                        .copy_from_nonoverlapping((area.start + at) as *const u8, page)
                };
            }
        }
    }
}

impl Work for SwapIn {
    /// One system call makes the change, so being killed does no harm.
    fn run(&self) {
        self.outcome.set(self.check().and_then(|()| {
            self.fill();
            let (from, to, len) =
                (self.copy.start().cast(), self.area.start as *mut _, self.area.len());
            // SAFETY: the program finds the same bytes at the same addresses.
            unsafe { mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, to) }
                .map(drop)
                .or(Err(AccessMode::NO_RESOURCES))
        }));
    }
}

impl State {
    /// Moves up to `STEP` bytes of whole pages into the file, at `offset`.
    pub(super) fn swap_in(&mut self, area: Area, offset: u64) -> Verdict<()> {
        require(!Caller::here().uses(&area.range()), AccessMode::STACK)?;
        let (_swapping, file) = (Swapping::begin(), self.file);
        let flags = Flags::of(&area.range()).ok_or(AccessMode::NO_RESOURCES)?;
        require(flags.survive_adoption(), AccessMode::ADVISED)?;
        let copy =
            ManuallyDrop::new(file.map(offset, area.len()).or(Err(AccessMode::NO_RESOURCES))?);
        let (aside, offsets) = (copy.start().addr(), offset..offset + area.len() as u64);
        flags.apply(aside..aside + area.len());
        let work = SwapIn { area, copy, outcome: Cell::new(Err(AccessMode::NO_RESOURCES)) };
        let refusal = self.swapper.alone(&self.heaps.segment, &work).err();
        // A tracer that was killed may have moved the copy without saying so.
        let has_moved = || {
            maps::area_at(area.start).is_some_and(|now| {
                file.backs(&now)
                    && now.within(&area.range()).is_some_and(|part| part.offset == offset)
            })
        };
        if let Err(why) = work.outcome.get()
            && !has_moved()
        {
            drop(ManuallyDrop::into_inner(work.copy));
            file.punch(offsets);
            return Err(refusal.unwrap_or(why));
        }
        self.extents.flags.insert(offsets, flags);
        Ok(())
    }
}

/// Turns one mapping of adopted pages into anonymous memory, which merges with its neighbours
/// again.
#[derive(Clone, Copy)]
pub struct SwapOut {
    pub area: Area,
    pub flags: Flags,
    is_locked: bool,
    /// How many bytes have been filled, once the pages have been replaced.
    filled: Option<usize>,
}

impl SwapOut {
    pub fn new(area: Area, flags: Flags) -> SwapOut {
        SwapOut { area, flags, is_locked: hazards::is_locked(&area), filled: None }
    }

    /// Gives the new pages what the program had chosen.
    fn dress(&self) {
        // SAFETY: they were so before.
        unsafe {
            self.flags.dress(self.area);
            let _ = self.is_locked.then(|| mm::mlock(self.area.start as *mut _, self.area.len()));
        }
    }

    /// # Safety
    /// As for `finish`.
    unsafe fn blank(&self) -> Result<()> {
        let (area, has_merged) = (self.area, || {
            maps::area_at(self.area.start).is_none_or(|whole| whole.len() > self.area.len())
        });
        // It merges only with memory of its own kind, and allocators often use MAP_NORESERVE.
        for kind in [MapFlags::empty(), MapFlags::NORESERVE, MapFlags::empty()] {
            // SAFETY: the caller's promise.
            unsafe {
                mm::mmap_anonymous(
                    area.start as *mut _,
                    area.len(),
                    READ_WRITE,
                    kind | MapFlags::PRIVATE | MapFlags::FIXED,
                )?
            };
            let had_merged = has_merged();
            self.flags.apply(area.range());
            if had_merged || has_merged() {
                break;
            }
        }
        Ok(())
    }

    /// Goes on from what `journal` holds, and empties it. Each step may be repeated.
    ///
    /// # Safety
    /// Nothing else may run in the process until it is empty, as the pages are blank meanwhile.
    pub unsafe fn finish(journal: &Journal, file: PageFile) -> Result<()> {
        let Some(swap) = journal.read() else { return Ok(()) };
        let (area, mut filled) = (swap.area, swap.filled.unwrap_or(0));
        // SAFETY: the program finds the same bytes afterwards, even if a step fails.
        unsafe {
            let mut outcome = if swap.filled.is_none() { swap.blank() } else { Ok(()) };
            while let Some(part) = area
                .within(&(area.start + filled..area.start + filled + STEP))
                .filter(|_| outcome.is_ok())
            {
                outcome = file.read_into(part, part.start as *mut u8).map(|()| {
                    filled += part.len();
                    journal.write(Some(SwapOut { filled: Some(filled), ..swap }));
                    file.punch(part.offsets());
                });
            }
            if let Some(rest) = area.within(&(area.start + filled..area.end)) {
                let (start, flags) = (rest.start as *mut _, MapFlags::SHARED | MapFlags::FIXED);
                let _ = mm::mmap(start, rest.len(), READ_WRITE, flags, file.fd(), rest.offset);
                let _ = mm::madvise(start, rest.len(), Advice::LinuxDontFork);
            }
            swap.dress();
            journal.write(None);
            outcome
        }
    }

    /// Maps the file privately over the area instead. That loses no write of a thread that runs,
    /// but leaves a mapping of its own. Says whether every page was copied, so that the file's may
    /// go.
    pub fn without_pause(&self, file: PageFile) -> Result<bool> {
        let (area, start) = (self.area, self.area.start as *mut u8);
        // SAFETY: the program finds the same bytes at every moment.
        unsafe {
            mm::mmap(
                start.cast(),
                area.len(),
                READ_WRITE,
                MapFlags::PRIVATE | MapFlags::FIXED,
                file.fd(),
                area.offset,
            )?;
            let copied = file.each_run(area, |at, len| {
                mm::madvise(start.add(at).cast(), len, Advice::LinuxPopulateWrite)
            });
            self.dress();
            Ok(copied.is_ok())
        }
    }
}

/// A record that is whole even if its writer is killed.
#[derive(Default)]
pub struct Journal {
    copies: [Cell<Option<SwapOut>>; 2],
    writes: AtomicU64,
}

impl Journal {
    pub fn read(&self) -> Option<SwapOut> {
        self.copies[self.writes.load(SeqCst) as usize % 2].get()
    }

    pub fn write(&self, swap: Option<SwapOut>) {
        self.copies[(self.writes.load(SeqCst) + 1) as usize % 2].set(swap);
        self.writes.fetch_add(1, SeqCst);
    }
}
