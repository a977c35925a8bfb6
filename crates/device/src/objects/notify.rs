//! The table of regions into which WRITEs with notify store their values.

use super::hca::Hca;
use super::mr::Registration;
use parking_lot::Mutex;
use rustix::io::Errno;
use slab::Slab;
use softhca_core::KeyRecord;
use softhca_types::reason::in_range;
use softhca_types::{Access, Key, Result, demand, require, require_unused};
use std::sync::Arc;
use zerocopy::FromZeros;

pub const MAX_NOTIFY_REGIONS: u32 = 1 << 16;
pub const MAX_NOTIFY_SIZE: u32 = 16 << 20;

struct Entry {
    registration: Registration,
    /// Its key, shared with each CQ that uses it.
    key: Arc<Key>,
}

#[derive(Default)]
pub struct NotifyTable(Mutex<Slab<Entry>>);

impl NotifyTable {
    pub fn add(&self, hca: &Arc<Hca>, addr: u64, len: u64) -> Result<u16> {
        demand!(
            addr != 0 && addr.is_multiple_of(64),
            Errno::INVAL,
            "base is {addr:#x}, and must be aligned to 64"
        )?;
        in_range("size", len, 1..=MAX_NOTIFY_SIZE.into())?;
        let mut entries = self.0.lock();
        require(entries.len() < MAX_NOTIFY_REGIONS as usize, Errno::NOMEM)?;
        let registration = Registration::new(
            hca.clone(),
            KeyRecord { access: Access::NOTIFY, len, addr, ..KeyRecord::new_zeroed() },
        )?;
        Ok(entries.insert(Entry { key: Arc::new(registration.record.key), registration }) as u16)
    }

    /// The entry's key. The entry is in use for as long as that is held.
    pub fn hold(&self, index: u16) -> Result<Arc<Key>> {
        self.0.lock().get(index.into()).map(|entry| entry.key.clone()).ok_or(Errno::INVAL)
    }

    pub fn remove(&self, index: u16) -> Result<()> {
        let mut entries = self.0.lock();
        require_unused(
            Arc::strong_count(&entries.get(index.into()).ok_or(Errno::INVAL)?.key) - 1,
            "CQ",
        )?;
        entries.remove(index.into()).registration.end()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
