//! A port's `counters` and `hw_counters`.

use super::tree::{Tree, within};
use crate::usage::Usage;
use softhca_types::{COUNTER_NAMES, Counter};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// How old the counters may get while somebody watches them.
pub const LIFESPAN: Duration = Duration::from_millis(100);

/// The files of a port's folder, each with its count and its width in bits.
fn files(usage: &Usage) -> Vec<(String, u64, u32)> {
    let of = |counter: Counter| usage.counters[counter as usize];
    let standard = [
        ("symbol_error", 0, 16),
        ("link_error_recovery", 0, 8),
        ("link_downed", usage.link_downed, 8),
        ("port_rcv_errors", of(Counter::BadIcrc).saturating_add(of(Counter::Malformed)), 16),
        ("port_rcv_remote_physical_errors", 0, 16),
        ("port_rcv_switch_relay_errors", 0, 16),
        ("port_xmit_discards", of(Counter::Dropped), 16),
        ("port_xmit_constraint_errors", 0, 8),
        ("port_rcv_constraint_errors", of(Counter::PkeyViolations), 8),
        ("local_link_integrity_errors", 0, 4),
        ("excessive_buffer_overrun_errors", 0, 4),
        ("VL15_dropped", 0, 16),
        ("port_xmit_wait", 0, 32),
        // Data is counted in units of four bytes.
        ("port_xmit_data", usage.sent.bytes / 4, 64),
        ("port_rcv_data", usage.received.bytes / 4, 64),
        ("port_xmit_packets", usage.sent.packets, 64),
        ("port_rcv_packets", usage.received.packets, 64),
    ];
    let standard = standard.map(|(name, count, bits)| (format!("counters/{name}"), count, bits));
    let own = COUNTER_NAMES.iter().zip(usage.counters).enumerate();
    let own = own.filter(|&(at, _)| at != Counter::Bytes as usize);
    let own = own.map(|(_, (name, count))| (format!("hw_counters/{name}"), count, 64));
    standard.into_iter().chain(own).collect()
}

/// For each file: what earlier services left in it, and the most that this one has counted.
#[derive(Default)]
pub struct Counters(BTreeMap<PathBuf, (u64, u64)>);

impl Counters {
    /// The names and values that `hw_counters` of the port in `dir` would have now.
    pub fn of_driver(&self, dir: &Path, usage: &Usage) -> Vec<(String, u64)> {
        let value = |(name, count, _): (String, u64, u32)| {
            let (earlier, most) = self.0.get(&dir.join(&name)).copied().unwrap_or_default();
            Some((
                name.strip_prefix("hw_counters/")?.into(),
                earlier.saturating_add(most.max(count)),
            ))
        };
        files(usage).into_iter().filter_map(value).collect()
    }

    /// Adds the files of the port in `dir`; or with `only_changed`, those that have changed.
    pub fn add(
        &mut self,
        tree: &mut Tree,
        view: &Path,
        dir: &Path,
        usage: &Usage,
        only_changed: bool,
    ) {
        for (name, count, bits) in files(usage) {
            let path = dir.join(name);
            let left = || fs::read_to_string(within(view, &path)).ok()?.trim().parse().ok();
            let (earlier, most) =
                self.0.entry(path.clone()).or_insert_with(|| (left().unwrap_or(0), 0));
            // A count that is being moved from one place to another may be missed for a moment.
            if count > *most || !only_changed {
                *most = count.max(*most);
                // InfiniBand's counters stop when they are full.
                tree.line(path, earlier.saturating_add(*most).min(u64::MAX >> (64 - bits)));
            }
        }
        if !only_changed {
            tree.line(dir.join("hw_counters/lifespan"), LIFESPAN.as_millis());
        }
    }
}
