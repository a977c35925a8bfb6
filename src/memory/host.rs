//! The device's view of the program's memory: checks, registration and allocation.

use super::adopt::Policy;
use super::page_file::{Extents, PageFile, check_commit};
use super::regions::Run;
use super::swap::{OWN_THREAD, SWAPS, Urgency};
use super::{STATE, State, hazards, with_state};
use rustix::io::Errno;
use softhca_control::setting::Adopt;
use softhca_core::{Backing, BackingRecord, Translation};
use softhca_device::{Memory, Quiesce};
use softhca_os::mapping::Mapping;
use softhca_os::{maps, page_size};
use softhca_shm::Heaps;
use softhca_shm::stats::AccessMode;
use softhca_types::{Access, Key, Result, because, require};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// A larger region's pages are left to be faulted in by their first use.
const MOST_POPULATED: usize = 64 << 20;

pub struct HostMemory {
    file: PageFile,
    adopts: bool,
}

impl HostMemory {
    /// There is one at a time, until `close`.
    ///
    /// # Safety
    /// Whoever registers memory must allow the device to read and write it.
    pub unsafe fn new(heaps: &Heaps, quiesce: Quiesce, adopt: Adopt) -> Result<HostMemory> {
        let (file, extents, policy) =
            (PageFile::of(&heaps.segment)?, Extents::new(&heaps.segment), Policy::new(adopt));
        let (adopts, (regions, swapper)) = (policy.allows().is_ok(), Default::default());
        *STATE.lock().ok_or(Errno::DEADLK)? =
            Some(State { heaps: heaps.clone(), quiesce, file, regions, extents, policy, swapper });
        Ok(HostMemory { file, adopts })
    }

    /// Gives back what is still adopted.
    pub fn close() {
        if let Some(mut state) = STATE.lock() {
            state.iter_mut().for_each(|state| state.give_back(Urgency::Now));
            *state = None;
        }
    }
}

/// The offsets of a region's bytes in our segment, if all of them are there.
pub fn shared_runs(key: Key) -> Option<Vec<Range<u64>>> {
    let in_segment = |run: &Run| {
        [AccessMode::ADOPTED, AccessMode::ALLOCATED].contains(&run.backing()?.mode).then_some(())?;
        run.offsets()
    };
    with_state(|state| state.regions.get(key)?.runs().iter().map(in_segment).collect())?
}

fn is_writing(access: Access) -> bool {
    access.intersects(Access::WRITES | Access::MW_BIND)
}

/// Ends a region when it is dropped.
struct Registered(Key);

impl Drop for Registered {
    fn drop(&mut self) {
        with_state(|state| state.deregister(self.0));
    }
}

/// Frees allocated pages when it is dropped.
struct Allocation(PageFile, u64, Mapping);

impl Drop for Allocation {
    fn drop(&mut self) {
        self.0.punch(self.1..self.1 + self.2.size() as u64);
    }
}

// SAFETY: the promise that `new` asks for.
unsafe impl Memory for HostMemory {
    fn check(&self, range: Range<usize>, access: Access) -> Result<()> {
        let (writing, is_huge) = (is_writing(access), range.len() > MOST_POPULATED);
        if access.contains(Access::ON_DEMAND)
            || !is_huge && maps::fault_in(range.clone(), writing).is_ok()
        {
            return Ok(());
        }
        let mut has_files = false;
        if let Some(gap) = maps::survey(&range, writing, |area, _| {
            has_files |= area.file.inode != 0 && !self.file.backs(&area)
        })? {
            let lack = if writing { "mapped for writing" } else { "mapped" };
            return Err(because!(Errno::FAULT, "the page at {gap:#x} is not {lack}"));
        }
        // A page that its file cannot supply must fail here, and not as SIGBUS later. Those who use
        // userfaultfd to hear of unmapping expect no faults.
        if !is_huge || has_files || hazards::is_watched(&range) {
            maps::fault_in(range, writing)
        } else {
            Ok(())
        }
    }

    fn register(
        &self,
        range: Range<usize>,
        access: Access,
        mut translation: Translation,
    ) -> Box<dyn Send + Sync> {
        if access.contains(Access::ON_DEMAND) {
            translation.set_mode(AccessMode::ON_DEMAND);
            return Box::new(translation);
        }
        let key = translation.key();
        with_state(|state| {
            state.regions.insert(range, is_writing(access), translation);
            state.welcome(key);
        });
        Box::new(Registered(key))
    }

    fn allocate(&self, size: usize) -> Result<Arc<Backing>> {
        require(size > 0, Errno::INVAL)?;
        let len = size.checked_next_multiple_of(page_size()).ok_or(Errno::NOMEM)?;
        // The kernel charges nothing for a sparse file, so ask whether it would grant as much.
        check_commit(len)?;
        let allocate = |State { heaps, file, extents, .. }: &mut State| {
            // The gap keeps two allocations from becoming one mapping.
            let offset = extents.reserve((len + page_size()) as u64).ok_or(Errno::NOMEM)?;
            SWAPS.fetch_add(2, SeqCst);
            let mapping = file.map_new(offset, len)?;
            let (start, record) = (mapping.start().addr(), BackingRecord::in_segment(len, offset));
            let backing = Backing::publish(
                heaps,
                start,
                record,
                AccessMode::ALLOCATED,
                Allocation(*file, offset, mapping),
            )?;
            extents.add_allocation(&backing);
            Ok(backing)
        };
        with_state(allocate).ok_or(Errno::IO)?
    }

    fn adopts(&self) -> bool {
        self.adopts
    }

    fn while_awake(&self, work: &mut dyn FnMut()) {
        let _awake = OWN_THREAD.lock();
        work()
    }

    fn tend(&self, hot_regions: &[Key]) -> Option<Duration> {
        (!hot_regions.is_empty() || super::give_back::IS_PENDING.load(SeqCst)).then_some(())?;
        with_state(|state| {
            hot_regions.iter().for_each(|&key| state.warm(key));
            state.retry_giving_back()
        })?
    }
}
