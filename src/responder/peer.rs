//! A node that we send to, which may be our own.

use crate::memory::space::Space;
use crate::queue::lane::Writer;
use crate::shm::segment::Segment;
use crate::shm::slot::CqInfo;
use crate::sys::Result;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softhca_control::segment::Row;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// There is at most one for each node, which makes us the only writer of our lanes.
pub struct Peer {
    pub space: Space,
    /// Our own node id.
    pub sender: u8,
    pub may_lease: bool,
    /// Whether requests must go to it as packets. Relaxed: a copy that is denied finds out again.
    pub needs_packets: AtomicBool,
    /// By the offset of the CQ's porch, with the CQ's serial.
    lanes: Mutex<FxHashMap<u64, (u64, Weak<Writer>)>>,
}

impl Peer {
    pub fn new(space: Space, own: &Segment, needs_packets: bool) -> Arc<Peer> {
        let sender = own.node;
        let may_lease =
            [own, &space.segment].iter().all(|node| node.header().gate.barriers.load(Relaxed) != 0);
        let peer = Peer {
            space,
            sender,
            may_lease,
            needs_packets: needs_packets.into(),
            lanes: Mutex::default(),
        };
        peer.row().pid.store(std::process::id(), Relaxed);
        peer.segment().header().senders.insert(sender);
        Arc::new(peer)
    }

    #[inline]
    pub fn segment(&self) -> &Arc<Segment> {
        &self.space.segment
    }

    #[inline]
    pub fn row(&self) -> &Row {
        &self.segment().header().rows[usize::from(self.sender)]
    }

    pub fn lane(&self, cq: &CqInfo) -> Result<Arc<Writer>> {
        let mut lanes = self.lanes.lock();
        let known = lanes
            .get(&cq.porch)
            .filter(|lane| lane.0 == cq.serial)
            .and_then(|lane| lane.1.upgrade());
        if let Some(writer) = known {
            return Ok(writer);
        }
        let writer = Arc::new(Writer::new(self.segment().clone(), cq, self.sender)?);
        lanes.insert(cq.porch, (cq.serial, Arc::downgrade(&writer)));
        Ok(writer)
    }
}
