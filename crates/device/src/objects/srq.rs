//! Shared receive queues, plain and XRC.

use super::census::Counted;
use super::cq::Cq;
use super::domain::Pd;
use super::qp::Xrcd;
use crate::runtime::{Object, ObjectId, OwnedQpn};
use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_core::{CqBinding, Events, ReceiveQueue};
use softhca_os::random;
use softhca_shm::device_stats::Resource;
use softhca_shm::stats::QpFacts;
use softhca_shm::{QpRecord, ResponderState, XRC_SRQ};
use softhca_types::limits::{MAX_SGE, MAX_SRQ, MAX_WR};
use softhca_types::reason::{in_range, only_bits};
use softhca_types::{Key, Quota, Result, Share, demand, require_unused};
use std::sync::Arc;
use zerocopy::FromZeros;

/// An XRC SRQ has a number and a CQ of its own, as senders address it directly.
struct Xrc {
    number: OwnedQpn,
    binding: CqBinding,
    _uses: (Arc<Xrcd>, Arc<Cq>),
}

pub struct Srq {
    pub queue: Arc<ReceiveQueue>,
    pub pd: Arc<Pd>,
    pub events: Events,
    /// The QPs that take from it.
    pub(super) users: Quota,
    xrc: Option<Xrc>,
    /// Whether a limit is set whose event has not been raised.
    armed: Mutex<bool>,
    object: ObjectId,
    _share: (Share, Counted),
}

impl Xrc {
    fn publish(
        pd: &Pd,
        queue: &Arc<ReceiveQueue>,
        object: u32,
        (domain, cq): (Arc<Xrcd>, Arc<Cq>),
    ) -> Result<Xrc> {
        let agree =
            Arc::ptr_eq(&cq.context, &pd.context) && Arc::ptr_eq(&domain.context, &pd.context);
        demand!(
            agree,
            Errno::INVAL,
            "the CQ or the XRC domain belongs to another context than the PD"
        )?;
        cq.capacity.iter().for_each(|capacity| capacity.admit("an XRC SRQ", "max_wr", queue.depth));
        let (number, binding) = (
            pd.context.hca.runtime.qpns.take()?,
            cq.queue.bind(object, Some((queue.clone(), pd.id))),
        );
        let (kind, ring, device) = (XRC_SRQ, queue.facts(true), pd.context.port.device as u8);
        number.context.stats.set_facts(QpFacts { kind, ring, device, ..QpFacts::new_zeroed() });
        number.context.set_state(ResponderState::Open);
        number.context.record.write(&QpRecord {
            generation: random() as u32,
            receive_pd: pd.id,
            xrcd: domain.id,
            source: binding.source,
            ring: queue.ring.info,
            cq: cq.info,
            ..QpRecord::new(kind, pd.id, object)
        });
        Ok(Xrc { number, binding, _uses: (domain, cq) })
    }
}

impl Srq {
    pub fn new(
        pd: Arc<Pd>,
        attr: &ibv_srq_attr,
        xrc: Option<(Arc<Xrcd>, Arc<Cq>)>,
    ) -> Result<Arc<Srq>> {
        in_range("max_wr", attr.max_wr, 1..=MAX_WR)?;
        in_range("max_sge", attr.max_sge, 0..=MAX_SGE)?;
        let hca = &pd.context.hca;
        let (share, object) = (hca.quotas.srqs.take(MAX_SRQ)?, hca.runtime.objects.reserve()?);
        let _share = (share, Counted::new(&pd.context.port, Resource::Srq));
        let queue = Arc::new(ReceiveQueue::new(&hca.heaps, attr.max_wr, attr.max_sge, true)?);
        let xrc = xrc.map(|xrc| Xrc::publish(&pd, &queue, object.number, xrc)).transpose()?;
        let (events, (users, armed)) = (pd.context.events(), Default::default());
        let srq = Arc::new(Srq { queue, pd, events, users, xrc, armed, object, _share });
        srq.object.open(srq.clone());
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
        let (max_wr, max_sge) = (self.queue.depth, self.queue.ring.info.max_sge.into());
        ibv_srq_attr { max_wr, max_sge, srq_limit: self.queue.limit() }
    }

    pub fn close(self: &Arc<Srq>) -> Result<()> {
        require_unused(self.users.taken() as usize, "QP")?;
        if let Some(xrc) = &self.xrc {
            xrc.number.context.withdraw();
            self.pd.context.hca.fabric.grace_period().wait();
        }
        self.object.close(self);
        Ok(())
    }
}

impl Object for Srq {
    fn work_on(&self, key: Key) -> Option<String> {
        self.xrc.as_ref()?.binding.catch_up();
        self.queue.user_of(key).map(|wr_id| format!("a receive (wr_id {wr_id:#x}) of an XRC SRQ"))
    }

    fn on_interrupt(self: Arc<Srq>) {
        self.report_limit(&mut self.armed.lock(), self.queue.limit());
        self.queue.take_returns();
        if let Some(Xrc { number, binding, .. }) = &self.xrc {
            let (hca, catch_up) = (&self.pd.context.hca, || binding.cq.try_catch_up());
            if !self.queue.recover(number.qpn.index(), &hca.fabric.segment, catch_up) {
                hca.runtime.scheduler.interrupt_again(self.object.number);
            }
        }
    }
}
