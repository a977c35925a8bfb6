//! Keeps the table in which senders find our chosen rkeys and EFA's address handles.

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use slab::Slab;
use softhca_shm::{Alias, Aliases, Block, Heaps};
use softhca_types::limits::MAX_ALIASES;
use softhca_types::{Result, demand};
use std::sync::Arc;

pub(super) struct AliasTable {
    heaps: Heaps,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Made when it is first needed.
    shared: Option<(Aliases, Block)>,
    /// Each alias's number, which is below `MAX_ALIASES`.
    numbers: FxHashMap<Alias, usize>,
    holders: Slab<u32>,
}

/// The alias goes with its last holder.
pub(super) struct HeldAlias {
    pub number: usize,
    alias: Alias,
    table: Arc<AliasTable>,
}

impl AliasTable {
    pub fn new(heaps: Heaps) -> Arc<AliasTable> {
        Arc::new(AliasTable { heaps, state: Mutex::default() })
    }

    pub fn contains(&self, alias: Alias) -> bool {
        self.state.lock().numbers.contains_key(&alias)
    }

    /// Has `alias` lead to `value`, or gives EEXIST. With no `value` it leads to its own number, and
    /// can be held many times.
    pub fn hold(self: &Arc<Self>, alias: Alias, value: Option<u32>) -> Result<HeldAlias> {
        let State { shared, numbers, holders } = &mut *self.state.lock();
        let held = |number| HeldAlias { number, alias, table: self.clone() };
        if let Some(&number) = numbers.get(&alias) {
            demand!(value.is_none(), Errno::EXIST, "another region of the PD has that rkey")?;
            holders[number] += 1;
            return Ok(held(number));
        }
        let (number, has_room) = (holders.vacant_key(), holders.len() < MAX_ALIASES as usize);
        demand!(
            has_room,
            Errno::NOMEM,
            "the process already has {MAX_ALIASES}, which is the limit"
        )?;
        let (table, _) = match shared {
            Some(shared) => shared,
            None => shared.insert(Aliases::create(&self.heaps)?),
        };
        table.insert(alias, value.unwrap_or(number as u32))?;
        numbers.insert(alias, holders.insert(1));
        Ok(held(number))
    }
}

impl Drop for HeldAlias {
    fn drop(&mut self) {
        let State { shared, numbers, holders } = &mut *self.table.state.lock();
        holders[self.number] -= 1;
        if holders[self.number] == 0 {
            holders.remove(self.number);
            numbers.remove(&self.alias);
            shared.iter_mut().for_each(|(table, _)| table.remove(self.alias));
        }
    }
}
