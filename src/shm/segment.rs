//! A node's segment, as its owner and its peers map it.
//!
//! | From | Holds |
//! |---|---|
//! | 0 | the header |
//! | 1/16 | the slots of QPs and XRC SRQs |
//! | 1/8 | the memory keys |
//! | 3/16 | the cards of regions |
//! | 1/4 | the heap: receive rings, CQ porches, backing records |
//! | 1/2 | completion lanes, in an area for each sender |
//! | 3/4 | the program's own pages: adopted or allocated |
//!
//! The file is sparse, so only what is touched costs memory.

use super::sealed::Sealed;
use super::slot::Slot;
use crate::sys::descriptor::Descriptor;
use crate::sys::{Errno, Result, life, require};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::FallocateFlags;
use softhca_control::VERSION;
use softhca_control::cards::{self, RegionCard};
use softhca_control::mapping::Mapping;
use softhca_control::segment::{self, Header, MappedHeader, NODE_IDS};
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use zerocopy::FromBytes;

pub type KeyEntry = Sealed<7>;
const _: () = assert!(size_of::<KeyEntry>() as u64 == segment::KEY_SIZE);
/// Small blocks are mapped a window at a time, so that they do not use up the process's mappings.
const WINDOW: u64 = 4 << 20;

/// An array of `T` in a mapping, which it keeps alive. `T` must consist of atomics.
pub struct View<T> {
    start: *const T,
    len: usize,
    _mapping: Arc<Mapping>,
}

// SAFETY: it is a shared reference to a `[T]`.
unsafe impl<T: Sync> Send for View<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for View<T> {}

impl<T: FromBytes + Sync> View<T> {
    fn new(mapping: Arc<Mapping>, offset: usize, len: usize) -> Result<View<T>> {
        let start = mapping.start().wrapping_add(offset).cast::<T>();
        require(
            start.is_aligned() && offset + len * size_of::<T>() <= mapping.size(),
            Errno::INVAL,
        )?;
        Ok(View { start, len, _mapping: mapping })
    }

    pub fn whole(mapping: Mapping) -> Result<View<T>> {
        let len = mapping.size() / size_of::<T>();
        View::new(Arc::new(mapping), 0, len)
    }
}

impl<T> Deref for View<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `new` checked the bounds and alignment, and any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

/// One `T` in a mapping, which it keeps alive.
pub struct One<T> {
    value: NonNull<T>,
    _mapping: Option<Arc<Mapping>>,
}

// SAFETY: it is a shared reference to a `T`.
unsafe impl<T: Sync> Send for One<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for One<T> {}

impl<T> View<T> {
    pub fn one(&self, index: usize) -> Option<One<T>> {
        Some(One { value: self.get(index)?.into(), _mapping: Some(self._mapping.clone()) })
    }
}

impl<T> Clone for One<T> {
    fn clone(&self) -> One<T> {
        One { value: self.value, _mapping: self._mapping.clone() }
    }
}

impl<T> From<&'static T> for One<T> {
    fn from(value: &'static T) -> One<T> {
        One { value: value.into(), _mapping: None }
    }
}

impl<T> Deref for One<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: it came from a reference into the mapping.
        unsafe { self.value.as_ref() }
    }
}

pub struct Segment {
    pub node: u8,
    pub slots: View<Slot>,
    pub keys: View<KeyEntry>,
    header: MappedHeader,
    size: u64,
    file: Descriptor,
    wake: Descriptor,
    packets: Descriptor,
    windows: Mutex<FxHashMap<u64, Arc<Mapping>>>,
}

impl Segment {
    /// Takes the descriptors that the service sends for a node.
    pub fn open(node: u8, fds: Vec<OwnedFd>) -> Result<Segment> {
        let [file, wake, packets] =
            <[OwnedFd; 3]>::try_from(fds).or(Err(Errno::PROTO))?.map(Descriptor::new);
        let (file, wake, packets) = (file?, wake?, packets?);
        let size = rustix::fs::fstat(&file)?.st_size as u64;
        require(size >= segment::MIN_SIZE, Errno::PROTO)?;
        let header = MappedHeader::new(&file)?;
        require(header.gate.version.load(Relaxed) == VERSION, Errno::PROTO)?;
        let table = |area: Range<u64>| Mapping::shared(&file, area.start, area.count());
        let slots = segment::slot_offset(size, 0);
        Ok(Segment {
            node,
            slots: View::whole(table(slots..slots + slots.min(segment::SLOT_SIZE << 16))?)?,
            keys: View::whole(table(segment::key_area(size))?)?,
            header,
            size,
            file,
            wake,
            packets,
            windows: Mutex::default(),
        })
    }

    #[inline]
    pub fn header(&self) -> &Header {
        &self.header
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        life::is_alive(&self.header.gate.life)
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    /// The way into the node's inbox of packets.
    pub fn packet_fd(&self) -> BorrowedFd<'_> {
        self.packets.as_fd()
    }

    /// One for each key. Only the owner maps them.
    pub fn region_cards(&self) -> Result<View<RegionCard>> {
        let area = cards::region_cards(self.size);
        View::whole(Mapping::shared(&self.file, area.start, area.count())?)
    }

    pub fn heap_area(&self) -> Range<u64> {
        self.size / 4..self.size / 2
    }

    pub fn lane_area(&self, sender: u8) -> Range<u64> {
        let len = self.size / 4 / NODE_IDS as u64;
        let start = self.size / 2 + u64::from(sender) * len;
        start..start + len
    }

    pub fn page_area(&self) -> Range<u64> {
        self.size / 4 * 3..self.size
    }

    /// Maps `len` elements of the heap or the lanes.
    pub fn view<T: FromBytes + Sync>(&self, offset: u64, len: usize) -> Result<View<T>> {
        let bytes = len.checked_mul(size_of::<T>()).ok_or(Errno::INVAL)? as u64;
        let end = offset.saturating_add(bytes);
        require(offset >= self.heap_area().start && end <= self.page_area().start, Errno::INVAL)?;
        let window = offset / WINDOW * WINDOW;
        if end > window + WINDOW {
            return View::new(
                Arc::new(Mapping::shared(&self.file, offset, bytes as usize)?),
                0,
                len,
            );
        }
        let mut windows = self.windows.lock();
        let mapping = match windows.get(&window) {
            Some(mapping) => mapping.clone(),
            None => {
                let mapping = Arc::new(Mapping::shared(&self.file, window, WINDOW as usize)?);
                windows.insert(window, mapping.clone());
                mapping
            }
        };
        View::new(mapping, (offset - window) as usize, len)
    }

    pub fn one<T: FromBytes + Sync>(&self, offset: u64) -> Result<One<T>> {
        self.view(offset, 1)?.one(0).ok_or(Errno::INVAL)
    }

    /// Unmaps the windows that no view uses.
    pub fn trim(&self) {
        self.windows.lock().retain(|_, window| Arc::strong_count(window) > 1);
    }

    /// Makes a range read as zeros, and frees its whole pages.
    pub fn zero(&self, offset: u64, len: u64) {
        if len <= 4096
            && let Ok(words) = self.view::<AtomicU64>(offset, len as usize / 8)
        {
            return words.iter().for_each(|word| word.store(0, Relaxed));
        }
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::io::retry_on_intr(|| rustix::fs::fallocate(&self.file, flags, offset, len));
    }

    pub fn wake(&self) {
        segment::wake(&self.wake);
    }

    /// Has the node's progress thread look at one of its objects.
    #[cold]
    pub fn call_attention(&self, object: u32) {
        self.header.call_attention(object);
        self.wake();
    }

    pub fn notify(&self, notice: u32) {
        // Release: the node must see what it is told about.
        self.header.notices.fetch_or(notice, Release);
        self.wake();
    }
}
