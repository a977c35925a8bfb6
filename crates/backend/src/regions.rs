//! Makes regions of the guest's pages.
//!
//! Such a region is registered at an address that no process can have, and its translation says
//! where each run of its pages really is.

use crate::memory::{GuestMemory, LIMIT, Slot};
use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_core::{Backing, MAX_PIECES, Piece, Translation};
use softhca_device::Memory;
use softhca_os::page_size;
use softhca_shm::stats::AccessMode;
use softhca_types::{Access, Result, because, demand, require};
use softhca_virtio::{PAGE, pages_in};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// The longest page list.
pub const MAX_PAGES: u32 = 1 << 21;
/// Not canonical on x86-64, and in the kernel's half on aarch64.
const NOWHERE: u64 = LIMIT | 1 << 55;

/// Where the bytes of a region will be. Each piece lies in one of `slots`, or is lost.
pub struct Layout {
    pub iova: u64,
    addr: u64,
    len: u64,
    pieces: Vec<Piece>,
    slots: BTreeMap<u64, Arc<Slot>>,
}

impl Layout {
    fn starting_at(iova: u64) -> Layout {
        let (len, pieces, slots) = Default::default();
        Layout { iova, addr: NOWHERE + iova % page_size() as u64, len, pieces, slots }
    }

    fn push_hole(&mut self, len: u64) {
        if len > 0 {
            self.pieces.push(Piece { start: self.addr + self.len, len, ..Piece::default() });
            self.len += len;
        }
    }

    fn push(&mut self, slot: &Arc<Slot>, physical: Range<u64>) -> Result<()> {
        require(
            slot.range.start <= physical.start && physical.end <= slot.range.end,
            Errno::FAULT,
        )?;
        let (backing_offset, len) =
            (physical.start - slot.range.start, physical.end - physical.start);
        let (start, addr) = (self.addr + self.len, slot.here() + backing_offset);
        match self.pieces.last_mut() {
            Some(last) if backing_offset > 0 && last.addr + last.len == addr => last.len += len,
            _ => {
                let backing = slot.backing.as_ref().map_or([0; 2], |backing| backing.reference);
                self.pieces.push(Piece {
                    start,
                    len,
                    addr,
                    is_protected: 0,
                    backing,
                    backing_offset,
                });
                self.slots.entry(slot.range.start).or_insert_with(|| slot.clone());
            }
        }
        self.len += len;
        let advice = "give the guest huge pages";
        let fits = self.pieces.len() <= MAX_PIECES;
        demand!(fits, Errno::NOMEM, "the pages lie in more than {MAX_PIECES} runs; {advice}")
    }

    /// The `len` bytes at `iova`, which start in the first page of the list.
    pub fn of_pages(memory: &GuestMemory, iova: u64, len: u64, list: &[u8]) -> Result<Layout> {
        let (pages, needed) = (list.as_chunks().0, pages_in(iova, len));
        demand!(len > 0, Errno::INVAL, "the length is 0")?;
        demand!(
            needed <= pages.len() as u64,
            Errno::INVAL,
            "{iova:#x}+{len} needs {needed} pages, and the list has {}",
            pages.len()
        )?;
        let (mut layout, mut skip) = (Layout::starting_at(iova), iova % PAGE);
        for page in pages[..needed as usize].iter().copied().map(u64::from_le_bytes) {
            let slot = memory.slot_at(page).filter(|_| page.is_multiple_of(PAGE));
            let slot =
                slot.ok_or_else(|| because!(Errno::FAULT, "{page:#x} is no page of the guest's"))?;
            let start = page + std::mem::take(&mut skip);
            layout.push(slot, start..(page + PAGE).min(start + (len - layout.len)))?;
        }
        Ok(layout)
    }

    /// All that the guest has now, at its physical addresses.
    pub fn of_all(memory: &GuestMemory) -> Result<Layout> {
        let mut layout = Layout::starting_at(0);
        for slot in memory.slots() {
            layout.push_hole(slot.range.start - layout.len);
            layout.push(slot, slot.range.clone())?;
        }
        Ok(layout)
    }

    /// One byte, which no request can reach.
    pub fn of_nothing() -> Layout {
        let mut layout = Layout::starting_at(0);
        layout.push_hole(1);
        layout
    }

    pub fn runs(&self) -> usize {
        self.pieces.len()
    }
}

/// The device's `Memory`. It accepts only the layout that is being registered.
#[derive(Clone, Default)]
pub struct Registrar(Arc<Mutex<Option<Layout>>>);

impl Registrar {
    /// `register` is given the range to register.
    pub fn with<T>(&self, layout: Layout, register: impl FnOnce((u64, u64)) -> T) -> T {
        let range = (layout.addr, layout.len);
        *self.0.lock() = Some(layout);
        let outcome = register(range);
        *self.0.lock() = None;
        outcome
    }
}

// SAFETY: an accepted range always gets a translation, whose pieces are the guest's memory or lost.
unsafe impl Memory for Registrar {
    fn check(&self, range: Range<usize>, _: Access) -> Result<()> {
        let is_it = |one: &Layout| (one.addr as usize..(one.addr + one.len) as usize) == range;
        require(self.0.lock().as_ref().is_some_and(is_it), Errno::FAULT)
    }

    fn register(
        &self,
        _: Range<usize>,
        _: Access,
        mut translation: Translation,
    ) -> Box<dyn Send + Sync> {
        let Layout { pieces, slots, .. } = self.0.lock().take().expect("`check` has seen it");
        // SAFETY: the pieces cover the range, and the slots that they lie in outlive the translation.
        unsafe { translation.publish(&pieces) };
        translation.set_mode(AccessMode::GUEST);
        Box::new((translation, slots))
    }

    fn allocate(&self, _: usize) -> Result<Arc<Backing>> {
        Err(Errno::OPNOTSUPP)
    }
}
