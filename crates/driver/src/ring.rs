//! One split virtqueue, from the driver's side.

use crate::arena::{Arena, RING_SIZE, parts_of, slots_of};
use softhca_virtio::{AVAIL_NO_INTERRUPT, PAGE, USED_NO_NOTIFY};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use zerocopy::{Immutable, IntoBytes};

pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    pub addr: u64,
    pub len: u32,
    pub flags: u16,
    pub next: u16,
}

pub struct Ring {
    pub arena: Arc<Arena>,
    pub queue: usize,
    descriptors: usize,
    available: usize,
    used: usize,
    /// How many chains have been offered, published, and seen to come back.
    offered: u16,
    published: u16,
    returned: u16,
}

impl Ring {
    pub fn new(arena: Arc<Arena>, queue: usize) -> Ring {
        let [descriptors, available, used] = parts_of(queue);
        Ring { arena, queue, descriptors, available, used, offered: 0, published: 0, returned: 0 }
    }

    #[inline]
    pub fn describe(&self, index: u16, descriptor: Descriptor) {
        let at = self.descriptors + usize::from(index) * size_of::<Descriptor>();
        self.arena.write(at, descriptor.as_bytes());
    }

    /// The device sees it after `publish`.
    #[inline]
    pub fn offer(&mut self, head: u16) {
        let at = self.available + 4 + 2 * usize::from(self.offered % RING_SIZE);
        // Writing what is there already would take the line from the device's core.
        if self.arena.load::<u16>(at, Relaxed) != head {
            self.arena.store(at, head, Relaxed);
        }
        self.offered = self.offered.wrapping_add(1);
    }

    #[inline]
    pub fn unpublished(&self) -> u16 {
        self.offered.wrapping_sub(self.published)
    }

    /// Says whether the device needs a kick.
    #[inline]
    #[must_use]
    pub fn publish(&mut self) -> bool {
        self.published = self.offered;
        self.arena.store(self.available + 2, self.offered, Release);
        // The device clears its flag, and then looks at the ring once more.
        fence(SeqCst);
        self.arena.load::<u16>(self.used, Relaxed) & USED_NO_NOTIFY == 0
    }

    /// Look at the ring once more after asking for them.
    pub fn want_interrupts(&self, wanted: bool) {
        self.arena.store(self.available, if wanted { 0 } else { AVAIL_NO_INTERRUPT }, Relaxed);
        fence(SeqCst);
    }

    #[inline]
    fn used_count(&self) -> u16 {
        self.arena.load(self.used + 2, Acquire)
    }

    /// The head of the next chain that has come back.
    pub fn take_back(&mut self) -> Option<u32> {
        (self.used_count() != self.returned).then(|| {
            let at = self.used + 4 + 8 * usize::from(self.returned % RING_SIZE);
            self.returned = self.returned.wrapping_add(1);
            self.arena.load(at, Relaxed)
        })
    }
}

/// A ring of work or completions. Descriptor N always leads to slot N, and the device gives them
/// back in order.
pub struct SlotRing {
    pub ring: Ring,
    slot_len: usize,
    /// Where the device sees each page of the slots.
    pages: Vec<u64>,
    /// What each descriptor says now.
    lens: [u32; RING_SIZE as usize],
}

impl SlotRing {
    pub fn new(ring: Ring, slot_len: usize, pages: Vec<u64>) -> SlotRing {
        SlotRing { ring, slot_len, pages, lens: [0; _] }
    }

    #[inline]
    fn slot(&self, count: u16) -> usize {
        slots_of(self.ring.queue) + usize::from(count % RING_SIZE) * self.slot_len
    }

    #[inline]
    fn offer(&mut self, len: usize, flags: u16) {
        let index = self.ring.offered % RING_SIZE;
        if std::mem::replace(&mut self.lens[usize::from(index)], len as u32) != len as u32 {
            let (offset, page) = (usize::from(index) * self.slot_len, PAGE as usize);
            let addr = self.pages[offset / page] + (offset % page) as u64;
            self.ring.describe(index, Descriptor { addr, len: len as u32, flags, next: 0 });
        }
        self.ring.offer(index);
    }

    /// Whether the device still has more than `most` entries.
    #[inline]
    pub fn exceeds(&mut self, most: u16) -> bool {
        let ring = &mut self.ring;
        ring.offered.wrapping_sub(ring.returned) > most && {
            ring.returned = ring.used_count();
            ring.offered.wrapping_sub(ring.returned) > most
        }
    }

    /// Offers an entry of two parts. The ring must not be full.
    #[inline]
    pub fn push(&mut self, header: &[u8], data: &[u8]) {
        let (slot, len) = (self.slot(self.ring.offered), header.len() + data.len());
        assert!(len <= self.slot_len);
        self.ring.arena.write(slot, header);
        if !data.is_empty() {
            self.ring.arena.write(slot + header.len(), data);
        }
        self.offer(len, 0);
    }

    /// Offers every slot for the device to fill.
    pub fn offer_all(&mut self) {
        (0..RING_SIZE).for_each(|_| self.offer(self.slot_len, WRITABLE));
    }

    /// Reads the next slot that the device has filled, if any, and offers it again.
    #[inline]
    pub fn pop(&mut self, into: &mut [u8]) -> bool {
        let is_filled = self.ring.used_count() != self.ring.returned;
        if is_filled {
            self.ring.arena.read(self.slot(self.ring.returned), into);
            self.ring.returned = self.ring.returned.wrapping_add(1);
            self.offer(self.slot_len, WRITABLE);
        }
        is_filled
    }
}
