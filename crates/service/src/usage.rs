//! Adds up what the processes have done on each device.

use crate::device::Device;
use crate::processes::{Counters, Process, Processes};
use softhca_shm::device_stats::{Resource, Traffic};
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Default)]
pub struct Usage {
    pub sent: Traffic,
    pub received: Traffic,
    pub counters: Counters,
    pub link_downed: u64,
    /// By `Resource`.
    pub resources: [u64; Resource::Srq as usize + 1],
}

pub fn add_up(sums: &mut [u64], more: impl IntoIterator<Item = u64>) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.saturating_add(more));
}

/// Adds a process's part to the usage of each device.
pub fn add_process(all: &mut [Usage], process: &Process) {
    // The devices before the QPs, so that what moves between them meanwhile is not counted twice.
    for (index, usage) in all.iter_mut().enumerate() {
        let stats = process.header.device(index as u32);
        usage.sent += stats.sent.get();
        usage.received += stats.received.get();
        add_up(&mut usage.counters, stats.counters.iter().map(|count| count.load(Relaxed)));
        if !process.left {
            add_up(&mut usage.resources, stats.resources.iter().map(|count| count.load(Relaxed)));
        }
    }
    for (from, to, traffic) in process.qp_contexts().flat_map(|(_, it)| it.stats.copies.ways()) {
        all.get_mut(from as usize).into_iter().for_each(|usage| usage.sent += traffic);
        all.get_mut(to as usize).into_iter().for_each(|usage| usage.received += traffic);
    }
}

impl Usage {
    /// A count that belongs to no device in particular is added to all.
    pub fn of_each(devices: &[Device], processes: &Processes) -> Vec<Usage> {
        let (mut unclaimed, mut all) = (processes.total_counters(), processes.past_usage.clone());
        processes.iter().for_each(|(_, process)| add_process(&mut all, process));
        for (at, count) in all.iter().flat_map(|usage| usage.counters.into_iter().enumerate()) {
            unclaimed[at] = unclaimed[at].saturating_sub(count);
        }
        for (usage, device) in all.iter_mut().zip(devices) {
            add_up(&mut usage.counters, unclaimed);
            usage.link_downed = u64::from(device.history.link_changes / 2);
        }
        all
    }
}
