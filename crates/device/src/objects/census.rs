//! Counts a device's objects where `rdma res` finds them.

use crate::fabric::Port;
use softhca_shm::Segment;
use softhca_shm::device_stats::Resource;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// One object's place in the count. Relaxed: the count orders nothing.
pub(super) struct Counted {
    segment: Arc<Segment>,
    device: u32,
    kind: Resource,
}

impl Counted {
    pub fn new(port: &Port, kind: Resource) -> Counted {
        let (segment, device) = (port.fabric.segment.clone(), port.device);
        segment.header().device(device).resources[kind as usize].fetch_add(1, Relaxed);
        Counted { segment, device, kind }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let stats = self.segment.header().device(self.device);
        stats.resources[self.kind as usize].fetch_sub(1, Relaxed);
    }
}
