//! Counts what the local engine copies, for the counters of the two ports.

use crate::fabric::Fabric;
use softhca_core::Responder;
use softhca_shm::{QpContext, Shared};
use softhca_types::{Opcode, Qpn, Wqe};

pub struct Tally {
    /// The sender's, and its responder's.
    devices: [u32; 2],
    context: Option<Shared<QpContext>>,
}

impl Tally {
    pub fn new(device: u32) -> Tally {
        Tally { devices: [device; 2], context: None }
    }

    /// Call it when QP `own` turns to another responder.
    pub fn aim(&mut self, fabric: &Fabric, own: Qpn, responder: &Responder) {
        if self.context.is_none() {
            self.context = fabric.segment.qp_context(own);
        }
        let theirs = || responder.peer().segment().qp_context(responder.number());
        let theirs = (fabric.devices > 1).then(theirs).flatten();
        let near = self.devices[0];
        let far = theirs.map_or(near, |context| context.stats.facts().device.into());
        self.devices[1] = far;
        if let Some(context) = &self.context {
            context.stats.copies.aim(fabric.segment.header(), near, far);
        }
    }

    /// Whether the port at either end is down. Every process is told of all.
    pub fn is_unplugged(&self, fabric: &Fabric) -> bool {
        let own = &fabric.segment.header().process;
        !own.is_wide_open() && self.devices.iter().any(|&one| own.is_port_down(Some(one)))
    }

    #[inline(always)]
    pub fn add(&self, wqe: &Wqe) {
        if let Some(context) = &self.context {
            context.stats.copies.add(wqe.len, wqe.opcode == Opcode::Read);
        }
    }
}
