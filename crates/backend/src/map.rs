//! The guest's memory, as rings and their entries are read from it.
//!
//! A request takes a dozen small accesses. With `GuestMemoryMmap`'s own iterator they cost a fifth
//! of a 64 KiB WRITE, so this one is made to be inlined, and tries the last region first.

use std::cell::Cell;
use std::iter::FusedIterator;
use vm_memory::guest_memory::{GuestMemorySliceIterator, Result};
use vm_memory::{
    GuestAddress, GuestMemory, GuestMemoryBackend, GuestMemoryError, GuestMemoryMmap,
    GuestMemoryRegion, GuestRegionMmap, MemoryRegionAddress, Permissions, VolatileSlice,
};

pub struct Map<'a> {
    regions: &'a GuestMemoryMmap,
    last: Cell<Option<&'a GuestRegionMmap>>,
}

impl<'a> Map<'a> {
    pub fn new(regions: &'a GuestMemoryMmap) -> Map<'a> {
        Map { regions, last: Cell::new(None) }
    }

    /// As much of the range as lies in its first region.
    #[inline(always)]
    fn first_slice(&self, address: GuestAddress, len: usize) -> Option<VolatileSlice<'a>> {
        let offset = |region: &GuestRegionMmap| address.0.wrapping_sub(region.start_addr().0);
        let region = match self.last.get() {
            Some(last) if offset(last) < last.len() => last,
            _ => self.regions.find_region(address)?,
        };
        self.last.set(Some(region));
        let len = len.min((region.len() - offset(region)) as usize);
        region.get_slice(MemoryRegionAddress(offset(region)), len).ok()
    }
}

struct Slices<'m, 'a> {
    map: &'m Map<'a>,
    address: GuestAddress,
    len: usize,
}

impl<'m> Iterator for Slices<'m, '_> {
    type Item = Result<VolatileSlice<'m>>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let len = Some(std::mem::take(&mut self.len)).filter(|&len| len > 0)?;
        let Some(slice) = self.map.first_slice(self.address, len) else {
            return Some(Err(GuestMemoryError::InvalidGuestAddress(self.address)));
        };
        // Regions end below `memory::LIMIT`, so this does not wrap.
        self.address.0 += slice.len() as u64;
        self.len = len - slice.len();
        Some(Ok(slice))
    }
}

impl FusedIterator for Slices<'_, '_> {}

impl<'m> GuestMemorySliceIterator<'m, ()> for Slices<'m, '_> {
    #[inline(always)]
    fn stop_on_error(mut self) -> Result<impl Iterator<Item = VolatileSlice<'m>>> {
        let first = self.next().transpose()?;
        Ok(first.into_iter().chain(self.map_while(Result::ok)))
    }
}

impl GuestMemory for Map<'_> {
    type PhysicalMemory = GuestMemoryMmap;
    type Bitmap = ();

    fn check_range(&self, address: GuestAddress, len: usize, _: Permissions) -> bool {
        GuestMemoryBackend::check_range(self.regions, address, len)
    }

    #[inline(always)]
    fn get_slices<'m>(
        &'m self,
        address: GuestAddress,
        len: usize,
        _: Permissions,
    ) -> Result<impl GuestMemorySliceIterator<'m, ()>> {
        Ok(Slices { map: self, address, len })
    }
}
