//! The driver's own memory that the device sees: rings, entries and commands.

use softhca_os::mapping::Mapping;
use softhca_virtio::{PAGE, QUEUES};
use std::ops::Range;
use vm_memory::{AtomicAccess, Bytes, VolatileSlice};

/// Of every ring. Each part of one then fits in a page, which is all that is surely contiguous.
pub const RING_SIZE: u16 = 256;
/// Enough for any entry, and none crosses a page.
pub const MAX_SLOT: usize = 1024;

const PAGE_LEN: usize = PAGE as usize;
pub const RINGS: Range<usize> = 0..QUEUES * 2 * PAGE_LEN;
const SLOTS_LEN: usize = RING_SIZE as usize * MAX_SLOT;
/// Where commands begin. The rest of the arena is theirs.
pub const COMMANDS: usize = RINGS.end + QUEUES * SLOTS_LEN;

/// The offsets of a ring's descriptors, available ring and used ring.
pub fn parts_of(queue: usize) -> [usize; 3] {
    let start = queue * 2 * PAGE_LEN;
    [start, start + PAGE_LEN, start + PAGE_LEN + 1024]
}

pub fn slots_of(queue: usize) -> usize {
    RINGS.end + queue * SLOTS_LEN
}

/// Offsets are the driver's own, so one that is out of range panics.
pub struct Arena(pub Mapping);

impl Arena {
    #[inline]
    pub fn view(&self) -> VolatileSlice<'_> {
        // SAFETY: the mapping outlives it, and is reached in no other way.
        unsafe { VolatileSlice::new(self.0.start(), self.0.size()) }
    }

    #[inline]
    pub fn read(&self, at: usize, bytes: &mut [u8]) {
        self.view().read_slice(bytes, at).expect("it lies in the arena")
    }

    #[inline]
    pub fn write(&self, at: usize, bytes: &[u8]) {
        self.view().write_slice(bytes, at).expect("it lies in the arena")
    }

    #[inline]
    pub fn load<T: AtomicAccess>(&self, at: usize, order: std::sync::atomic::Ordering) -> T {
        self.view().load(at, order).expect("it lies in the arena")
    }

    #[inline]
    pub fn store<T: AtomicAccess>(&self, at: usize, value: T, order: std::sync::atomic::Ordering) {
        self.view().store(value, at, order).expect("it lies in the arena")
    }
}
