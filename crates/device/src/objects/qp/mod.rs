//! Queue pairs: how they are made and ended.
//!
//! Locks are taken in this order: `producer`, `core`, an access guard, a CQ, a receive queue.

mod attributes;
mod checks;
mod delayed;
mod explain;
mod modify;
mod multicast;
mod ru;
mod run;
mod xrc;

pub use ru::RuAttributes;
pub use xrc::{XrcQp, Xrcd};

use super::cq::Cq;
use super::domain::Pd;
use super::hca::Hca;
use super::srq::Srq;
use crate::engines::Engines;
use crate::runtime::{ObjectId, OwnedQpn};
use attributes::Attributes;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_core::{
    Buffers, CqBinding, Events, MIN_INLINE, ReceiveQueue, Requester, SqProducer, SqSettings,
    send_queue,
};
use softhca_os::lock::Lock;
use softhca_shm::{GracePeriod, QpRecord, ResponderState};
use softhca_types::limits::MAX_WR;
use softhca_types::reason::{in_range, only_bits};
use softhca_types::{Opcode, QpState, QpType, Qpn, Result, Share, demand};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use zerocopy::FromZeros;

pub struct QpAttributes {
    pub kind: QpType,
    pub pd: Arc<Pd>,
    pub send_cq: Arc<Cq>,
    /// A QP that does not receive has neither this nor an SRQ.
    pub receive_cq: Option<Arc<Cq>>,
    pub srq: Option<Arc<Srq>>,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub skips_own_multicast: bool,
    /// The `send_ops_flags`.
    pub builders: u64,
    /// For SRD: whether a WRITE may have inline data.
    pub writes_inline: bool,
    pub ru: RuAttributes,
}

struct Receiving {
    queue: Arc<ReceiveQueue>,
    binding: CqBinding,
    /// Our use of the SRQ that owns the queue.
    srq: Option<Share>,
}

/// What changes as the QP works.
struct Core {
    requester: Requester,
    engines: Engines,
    /// Whether it is in RTS with nothing pending or checked, so that a doorbell need only run an
    /// engine.
    steady: bool,
    /// Whether it is among the scheduler's waiting QPs, and by when its timer there runs out.
    listed: bool,
    timer: Option<Duration>,
    attributes: Attributes,
    record: QpRecord,
    /// A bind or invalidate that has been done, and completes when this is over.
    key_change: Option<GracePeriod>,
    /// The QP has failed, and its receives are flushed when this is over.
    closing: Option<GracePeriod>,
    /// Whether its first message should still be reported.
    listening: bool,
    draining: bool,
    groups: Vec<multicast::Membership>,
    failure: explain::FailureLog,
    delayed: Option<delayed::DelayedDoorbell>,
}

pub struct Qp {
    pub producer: Lock<SqProducer>,
    core: Lock<Core>,
    /// Changes only under `core`. Relaxed: posters check again under a lock.
    state: AtomicU8,
    pub events: Events,
    checks: Option<Box<checks::Checks>>,
    sending: CqBinding,
    receiving: Option<Receiving>,
    /// The number by which programs know it.
    pub name: Qpn,
    _listed_name: Option<ru::OwnedName>,
    number: OwnedQpn,
    object: ObjectId,
    hca: Arc<Hca>,
    /// With the capacities that were granted.
    pub init: QpAttributes,
    _share: Share,
}

impl QpAttributes {
    /// Settles the capacities.
    fn check(&mut self) -> Result<()> {
        let cqs = self.receive_cq.iter().chain([&self.send_cq]).map(|cq| &cq.context);
        let mut contexts = cqs.chain(self.srq.iter().map(|srq| &srq.pd.context));
        let agree = contexts.all(|other| Arc::ptr_eq(other, &self.pd.context));
        demand!(agree, Errno::INVAL, "a CQ or the SRQ belongs to another context than the PD")?;
        let is_plain = self.srq.as_ref().is_none_or(|srq| srq.number().is_none());
        demand!(is_plain, Errno::INVAL, "a QP cannot take from an XRC SRQ")?;
        let may_share = self.srq.is_none() || !self.kind.is_unconnected();
        demand!(may_share, Errno::OPNOTSUPP, "a QP of type {} takes no SRQ", self.kind)?;
        let standard = self.kind.opcodes() & !Opcode::WriteNotify.bit();
        only_bits("send_ops_flags", self.builders, standard, Errno::OPNOTSUPP)?;
        let (cap, limits) = (&mut self.cap, self.pd.context.hca.model().limits());
        if self.srq.is_some() || self.receive_cq.is_none() {
            (cap.max_recv_wr, cap.max_recv_sge) = (0, 0);
        }
        in_range("max_recv_wr", cap.max_recv_wr, 0..=MAX_WR)?;
        in_range("max_send_wr", cap.max_send_wr, 0..=limits.max_send_wr)?;
        in_range("max_send_sge", cap.max_send_sge, 0..=limits.max_send_sge)?;
        in_range("max_recv_sge", cap.max_recv_sge, 0..=limits.max_recv_sge)?;
        in_range("max_inline_data", cap.max_inline_data, 0..=limits.max_inline)?;
        cap.max_inline_data = cap.max_inline_data.max(MIN_INLINE.min(limits.max_inline));
        Ok(())
    }

    /// Also fills in what senders need to know of it.
    fn receiving(&self, cq: &Cq, record: &mut QpRecord) -> Result<Receiving> {
        let (heaps, ibv_qp_cap { max_recv_wr, max_recv_sge, .. }) =
            (&self.pd.context.hca.heaps, self.cap);
        let queue = match &self.srq {
            Some(srq) => srq.queue.clone(),
            None => Arc::new(ReceiveQueue::new(
                heaps,
                max_recv_wr,
                max_recv_sge,
                self.kind.has_many_peers(),
            )?),
        };
        let srq = self.srq.as_ref().map(|srq| srq.users.take(u32::MAX)).transpose()?;
        record.receive_pd = self.srq.as_ref().map_or(&self.pd, |srq| &srq.pd).id;
        let binding = cq.queue.bind(record.object, Some((queue.clone(), record.receive_pd)));
        (record.ring, record.cq, record.source) = (queue.ring.info, cq.info, binding.source);
        if self.kind.is_unconnected() {
            let spares_receives = self.ru.spares_receives;
            (record.wants_notes, record.spares_receives) =
                (cq.notes.into(), spares_receives.into());
            binding.expect_notes(if cq.notes { max_recv_wr } else { 0 }, spares_receives);
        }
        Ok(Receiving { queue, binding, srq })
    }
}

impl Qp {
    pub fn new(mut init: QpAttributes) -> Result<Arc<Qp>> {
        init.check()?;
        let QpAttributes { kind, ref pd, cap, signal_all, writes_inline, .. } = init;
        let (hca, events) = (pd.context.hca.clone(), pd.context.events());
        let _share = hca.quotas.qps.take(hca.model().limits().max_qp)?;
        let (object, (number, name, _listed_name)) =
            (hca.runtime.objects.reserve()?, init.take_number()?);
        let sending = init.send_cq.queue.bind(object.number, None);
        hca.runtime.scheduler.reserve(object.number);

        let (qpn, context, allocator) = (number.qpn, number.context.clone(), pd.allocator.as_ref());
        let may_notify = init.builders & u64::from(IBV_QP_EX_WITH_RDMA_WRITE) != 0;
        let settings = SqSettings {
            kind,
            qpn: name,
            pd: pd.id,
            cap,
            signal_all,
            may_notify,
            writes_inline,
            allocator,
            context,
        };
        let (producer, queue) = send_queue(settings, &sending)?;
        let blank = QpRecord::new(kind as u8, pd.id, object.number);
        let mut record = QpRecord { name, job: init.job(), ..blank };
        let receiving =
            init.receive_cq.as_ref().map(|cq| init.receiving(cq, &mut record)).transpose()?;
        number.context.set_state(ResponderState::Closed);

        let (attributes, buffers) =
            (Attributes::new_zeroed(), Buffers::new(hca.fabric.own.clone(), pd.id));
        let path = attributes.path(kind, qpn, init.skips_own_multicast);
        let waker = hca.runtime.scheduler.waker(object.number);
        let (requester, engines) = (
            Requester { queue, buffers, path },
            Engines::new(pd.context.port.clone(), kind, init.identity(name), waker),
        );
        let (steady, listed, timer, key_change, closing, listening, draining, groups, failure) =
            Default::default();
        let delayed = hca.diagnostics().faults.relaxed.then(Default::default);
        let core = Lock::new(Core {
            requester,
            engines,
            steady,
            listed,
            timer,
            attributes,
            record,
            key_change,
            closing,
            listening,
            draining,
            groups,
            failure,
            delayed,
        });
        // SAFETY: whoever made the thread domain has promised.
        let producer =
            unsafe { softhca_os::lock::unless_single_threaded(pd.is_single_threaded(), producer) };
        let checks = checks::Checks::new(name, &init, &sending, receiving.as_ref());
        hca.diagnostics()
            .log
            .debug(format_args!("{name}: created, of type {kind} in PD {}", pd.id));
        let state = AtomicU8::new(QpState::Reset as u8);
        let qp = Arc::new(Qp {
            producer,
            core,
            state,
            events,
            checks,
            sending,
            receiving,
            name,
            _listed_name,
            number,
            object,
            hca,
            init,
            _share,
        });
        qp.set_state(&mut qp.core.lock(), QpState::Reset);
        qp.object.open(qp.clone());
        Ok(qp)
    }

    pub fn qpn(&self) -> Qpn {
        self.number.qpn
    }

    #[inline]
    fn state(&self) -> QpState {
        QpState::from_repr(self.state.load(Relaxed)).unwrap_or(QpState::Error)
    }

    /// Ends the QP. Unless `forced`, one that is still in a multicast group refuses.
    pub fn close(self: &Arc<Qp>, forced: bool) -> Result<()> {
        let (mut core, qpn) = (self.core.lock(), self.qpn());
        demand!(
            forced || core.groups.is_empty(),
            Errno::BUSY,
            "{qpn} is still attached to a multicast group"
        )?;
        core.groups.drain(..).for_each(|membership| self.end_membership(membership));
        self.shut(&mut core);
        drop(core);
        if self.init.kind.has_jobs() {
            self.detach_all();
        }
        self.object.close(self);
        self.number.context.stats.clear();
        Ok(())
    }
}
