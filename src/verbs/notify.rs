//! The table of regions into which WRITEs with notify store their values.

use super::domain::require_unused;
use super::mr::Registration;
use super::node::Node;
use crate::debug::reason::{demand, in_range};
use crate::memory::keys::{KeyRecord, kind};
use crate::sys::{Errno, Result, require};
use parking_lot::Mutex;
use slab::Slab;
use std::sync::Arc;
use zerocopy::FromZeros;

pub const MAX_REGIONS: u32 = 1 << 16;
pub const MAX_SIZE: u32 = 16 << 20;

struct Entry {
    registration: Registration,
    /// Its key, shared with each CQ that uses it.
    key: Arc<u32>,
}

#[derive(Default)]
pub struct NotifyTable(Mutex<Slab<Entry>>);

impl NotifyTable {
    pub fn add(&self, node: &Node, addr: u64, len: u64) -> Result<u16> {
        demand!(
            addr != 0 && addr.is_multiple_of(64),
            Errno::INVAL,
            "base is {addr:#x}, and must be aligned to 64"
        )?;
        in_range("size", len, 1..=MAX_SIZE.into())?;
        let mut entries = self.0.lock();
        require(entries.len() < MAX_REGIONS as usize, Errno::NOMEM)?;
        let registration = Registration::new(
            node,
            KeyRecord { access: kind::NOTIFY, len, addr, ..KeyRecord::new_zeroed() },
        )?;
        Ok(entries.insert(Entry { key: Arc::new(registration.record.key), registration }) as u16)
    }

    /// The entry's key. The entry is in use for as long as that is held.
    pub fn hold(&self, index: u16) -> Result<Arc<u32>> {
        self.0.lock().get(index.into()).map(|entry| entry.key.clone()).ok_or(Errno::INVAL)
    }

    pub fn remove(&self, node: &Node, index: u16) -> Result<()> {
        let mut entries = self.0.lock();
        require_unused(&entries.get(index.into()).ok_or(Errno::INVAL)?.key)?;
        entries.remove(index.into()).registration.end(node)
    }

    pub fn clear(&self, node: &Node) {
        for mut entry in self.0.lock().drain() {
            let _ = entry.registration.end(node);
        }
    }
}
