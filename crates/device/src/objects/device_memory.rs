//! Device memory.

use super::context::Context;
use rustix::io::Errno;
use softhca_core::Backing;
use softhca_os::page_size;
use softhca_types::limits::MAX_DEVICE_MEMORY;
use softhca_types::reason::in_range;
use softhca_types::{Result, demand};
use std::sync::Arc;

/// Memory that the program reaches only by copying, and through zero-based regions.
pub struct DeviceMemory {
    context: Arc<Context>,
    backing: Arc<Backing>,
    len: usize,
}

impl DeviceMemory {
    pub fn new(context: Arc<Context>, len: usize, log_alignment: u32) -> Result<Arc<DeviceMemory>> {
        in_range("length", len as u64, 1..=MAX_DEVICE_MEMORY)?;
        in_range("log_align_req", log_alignment, 0..=page_size().ilog2())?;
        let mut used = context.hca.quotas.device_memory.lock();
        demand!(
            *used + len as u64 <= MAX_DEVICE_MEMORY,
            Errno::NOMEM,
            "{used} of the {MAX_DEVICE_MEMORY} bytes are taken"
        )?;
        let backing = context.hca.memory.allocate(len)?;
        *used += len as u64;
        drop(used);
        Ok(Arc::new(DeviceMemory { context, backing, len }))
    }

    /// The address for a copy, which hardware does in whole 32-bit words.
    pub fn locate_words(&self, offset: u64, len: usize) -> Result<usize> {
        demand!(
            (offset | len as u64).is_multiple_of(4),
            Errno::INVAL,
            "the offset and length must be multiples of 4"
        )?;
        self.locate(offset, len)
    }

    /// The address of a range that is inside it.
    pub(super) fn locate(&self, offset: u64, len: usize) -> Result<usize> {
        let inside = (offset as usize).checked_add(len).is_some_and(|end| end <= self.len);
        inside.then(|| self.backing.range.start + offset as usize).ok_or(Errno::FAULT)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        *self.context.hca.quotas.device_memory.lock() -= self.len as u64;
    }
}
