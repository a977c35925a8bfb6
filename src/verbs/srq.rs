//! Shared receive queues, plain and XRC.

use super::cq::{Cq, Outlet};
use super::domain::Pd;
use super::events::Events;
use super::table::{Attend, Number, ObjectId, Quota, Share};
use super::xrc::Xrcd;
use crate::debug::reason::{demand, in_range, only_bits};
use crate::queue::receive::ReceiveQueue;
use crate::shm::slot::{Door, SlotRecord, XRC_SRQ};
use crate::sys::{Errno, Result};
use parking_lot::Mutex;
use softhca_abi::*;
use softhca_control::cards::QpFacts;
use softhca_control::limits::{MAX_SGE, MAX_SRQ, MAX_WR};
use std::sync::Arc;
use zerocopy::FromZeros;

/// An XRC SRQ has a number and a CQ of its own, as senders address it directly.
struct Xrc {
    number: Number,
    outlet: Outlet,
    _domain: Arc<Xrcd>,
}

pub struct Srq {
    pub queue: Arc<ReceiveQueue>,
    pub pd: Arc<Pd>,
    pub events: Events,
    /// The QPs that take from it.
    pub users: Quota,
    xrc: Option<Xrc>,
    /// Whether a limit is set whose event has not been raised.
    armed: Mutex<bool>,
    object: ObjectId,
    _share: Share,
}

impl Srq {
    pub fn new(
        pd: Arc<Pd>,
        attr: &ibv_srq_attr,
        xrc: Option<(Arc<Xrcd>, &Arc<Cq>)>,
    ) -> Result<Arc<Srq>> {
        in_range("max_wr", attr.max_wr, 1..=MAX_WR)?;
        in_range("max_sge", attr.max_sge, 0..=MAX_SGE)?;
        let node = &pd.context.node;
        let (share, object) = (node.quotas.srqs.take(MAX_SRQ)?, node.objects.reserve()?);
        let queue = Arc::new(ReceiveQueue::new(
            &node.segment,
            &node.heap,
            attr.max_wr,
            attr.max_sge,
            true,
        )?);
        let publish = |(domain, cq): (Arc<Xrcd>, &Arc<Cq>)| {
            let agree =
                Arc::ptr_eq(&cq.context, &pd.context) && Arc::ptr_eq(&domain.context, &pd.context);
            demand!(
                agree,
                Errno::INVAL,
                "the CQ or the XRC domain belongs to another context than the PD"
            )?;
            cq.capacity
                .iter()
                .for_each(|capacity| capacity.admit("an XRC SRQ", "max_wr", attr.max_wr));
            let (number, outlet) = (
                node.numbers.take()?,
                cq.attach(object.number, queue.credits.clone(), Some(queue.clone())),
            );
            let (ring, device) = (queue.facts(true), pd.context.device);
            number.slot().card.set_facts(QpFacts {
                kind: XRC_SRQ,
                ring,
                device,
                ..QpFacts::new_zeroed()
            });
            number.slot().set_door(Door::Open);
            number.slot().record.write(&SlotRecord {
                kind: XRC_SRQ,
                life: node.serial(),
                pd: pd.id,
                receive_pd: pd.id,
                xrcd: domain.id,
                object: object.number,
                source: outlet.source,
                ring: queue.ring.info,
                cq: cq.info,
                ..SlotRecord::new_zeroed()
            });
            Ok::<_, Errno>(Xrc { number, outlet, _domain: domain })
        };
        let (xrc, events) = (xrc.map(publish).transpose()?, pd.context.events());
        let srq = Arc::new(Srq {
            queue,
            pd,
            events,
            users: Quota::default(),
            xrc,
            armed: Mutex::new(false),
            object,
            _share: share,
        });
        srq.object.open(&srq);
        Ok(srq)
    }

    /// An XRC SRQ's number.
    pub fn number(&self) -> Option<u32> {
        self.xrc.as_ref().map(|xrc| xrc.number.qpn.0)
    }

    fn report_limit(&self, armed: &mut bool, limit: u32) {
        if limit == 0 && std::mem::take(armed) {
            self.events.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
        }
    }

    /// Only the limit can change.
    pub fn modify(&self, attr: &ibv_srq_attr, mask: u32) -> Result<()> {
        only_bits("attr_mask", mask, IBV_SRQ_LIMIT, Errno::INVAL)?;
        if mask != 0 {
            in_range("srq_limit", attr.srq_limit, 0..=self.queue.depth)?;
            let mut armed = self.armed.lock();
            self.report_limit(&mut armed, self.queue.set_limit(attr.srq_limit, self.object.number));
            *armed = attr.srq_limit != 0;
        }
        Ok(())
    }

    pub fn describe(&self) -> ibv_srq_attr {
        ibv_srq_attr {
            max_wr: self.queue.depth,
            max_sge: self.queue.ring.info.max_sge.into(),
            srq_limit: self.queue.limit(),
        }
    }

    pub fn close(self: &Arc<Srq>) -> Result<()> {
        let users = self.users.taken() as u64;
        demand!(
            users == 0,
            Errno::BUSY,
            "it is still in use by {}",
            crate::debug::count(users, "QP")
        )?;
        if let Some(xrc) = &self.xrc {
            xrc.number.slot().set_door(Door::Closed);
            xrc.number.slot().record.clear();
            self.pd.context.node.peers.grace().wait();
        }
        self.object.close(self, || {});
        Ok(())
    }
}

impl Attend for Srq {
    fn work_on(&self, key: u32) -> Option<String> {
        self.xrc.as_ref()?.outlet.catch_up();
        self.queue.user_of(key).map(|wr_id| format!("a receive (wr_id {wr_id:#x}) of an XRC SRQ"))
    }

    fn attend(self: Arc<Srq>) {
        self.report_limit(&mut self.armed.lock(), self.queue.limit());
        self.queue.take_returns();
        if let Some(Xrc { number, outlet, .. }) = &self.xrc {
            self.queue
                .recover(number.qpn.index(), &self.pd.context.node.segment, || outlet.catch_up());
        }
    }
}
