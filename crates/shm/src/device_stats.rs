//! What a process has done on each device, for sysfs and `rdma`. As with the other stats, nothing
//! depends on these, so every access is relaxed.

use crate::header::SegmentHeader;
use crate::shareable;
use softhca_os::atomic::{AtomicU32, AtomicU64};
use softhca_types::COUNTER_NAMES;
use std::sync::atomic::Ordering::Relaxed;

/// How many devices a fabric can have.
pub const MAX_DEVICES: usize = 256;

/// The objects that are counted.
#[derive(Clone, Copy)]
pub enum Resource {
    Pd,
    Cq,
    Mr,
    Context,
    Srq,
}

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// Of payload.
    pub bytes: u64,
    pub packets: u64,
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, more: Traffic) {
        self.bytes = self.bytes.saturating_add(more.bytes);
        self.packets = self.packets.saturating_add(more.packets);
    }
}

shareable! {
    pub struct TrafficStats {
        bytes: AtomicU64,
        packets: AtomicU64,
    }

    pub struct DeviceStats {
        pub sent: TrafficStats,
        pub received: TrafficStats,
        /// The part of the process's counters that is known to be this device's.
        pub counters: [AtomicU64; COUNTER_NAMES.len()],
        /// By `Resource`.
        pub resources: [AtomicU64; Resource::Srq as usize + 1],
    }

    /// What the QPs of one context have copied between two devices. It is kept here, where it costs
    /// no atomic instruction, until they use another pair.
    pub struct CopyStats {
        /// Towards the responder, and back.
        traffic: [TrafficStats; 2],
        requester: AtomicU32,
        responder: AtomicU32,
    }
}

impl TrafficStats {
    const fn empty() -> TrafficStats {
        TrafficStats { bytes: AtomicU64::new(0), packets: AtomicU64::new(0) }
    }

    pub fn add(&self, more: Traffic) {
        self.bytes.fetch_add(more.bytes, Relaxed);
        self.packets.fetch_add(more.packets, Relaxed);
    }

    pub fn get(&self) -> Traffic {
        Traffic { bytes: self.bytes.load(Relaxed), packets: self.packets.load(Relaxed) }
    }

    #[inline(always)]
    fn set(&self, traffic: Traffic) {
        self.bytes.store(traffic.bytes, Relaxed);
        self.packets.store(traffic.packets, Relaxed);
    }
}

impl CopyStats {
    pub const fn empty() -> CopyStats {
        let traffic = [const { TrafficStats::empty() }; 2];
        CopyStats { traffic, requester: AtomicU32::new(0), responder: AtomicU32::new(0) }
    }

    /// Counts a message as one packet. Plain adds: the QP is locked.
    #[inline(always)]
    pub fn add(&self, len: u64, is_read: bool) {
        let way = &self.traffic[usize::from(is_read)];
        let Traffic { bytes, packets } = way.get();
        way.set(Traffic { bytes: bytes.wrapping_add(len), packets: packets.wrapping_add(1) });
    }

    /// Each way's sending device, receiving device and traffic.
    pub fn ways(&self) -> [(u32, u32, Traffic); 2] {
        let [near, far] = [&self.requester, &self.responder].map(|device| device.load(Relaxed));
        [(near, far, self.traffic[0].get()), (far, near, self.traffic[1].get())]
    }

    /// Names the devices of the messages to come. `own` takes over the count of any others.
    pub fn aim(&self, own: &SegmentHeader, requester: u32, responder: u32) {
        let ways = self.ways();
        if (ways[0].0, ways[0].1) == (requester, responder) {
            return;
        }
        self.traffic.iter().for_each(|way| way.set(Traffic::default()));
        self.requester.store(requester, Relaxed);
        self.responder.store(responder, Relaxed);
        for (from, to, traffic) in ways {
            own.device(from).sent.add(traffic);
            own.device(to).received.add(traffic);
        }
    }
}
