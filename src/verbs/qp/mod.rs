//! Queue pairs: how they are made and ended.
//!
//! Locks are taken in this order: `batch`, `core`, a mark, a CQ, a receive queue.

pub mod attributes;
mod batch;
pub mod card;
mod explain;
mod linger;
mod modify;
mod multicast;
mod run;
pub mod states;
mod watch;
pub mod wire;

pub use batch::Batch;
pub use run::{Status, event_for};

use super::context::Context;
use super::cq::{Cq, Outlet};
use super::domain::Pd;
use super::events::Events;
use super::srq::Srq;
use super::table::{Number, ObjectId, Share};
use crate::debug::reason::{because, demand, in_range, only_bits};
use crate::debug::{self, tell};
use crate::local::Engine;
use crate::queue::completion::Credits;
use crate::queue::receive::ReceiveQueue;
use crate::queue::send::{self, MIN_INLINE};
use crate::queue::wqe::{Opcode, QpType};
use crate::requester::{Buffers, Requester};
use crate::shm::Qpn;
use crate::shm::marks::Grace;
use crate::shm::slot::{Door, SlotRecord};
use crate::sys::lock::{self, Guard, Lock};
use crate::sys::{Errno, Result};
use attributes::Attributes;
use softhca_abi::*;
use softhca_control::debug::log::Level;

use softhca_control::limits::{MAX_INLINE, MAX_QP, MAX_SGE, MAX_WR};
use states::State;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use zerocopy::FromZeros;

pub struct Settings<'a> {
    pub kind: QpType,
    pub pd: Arc<Pd>,
    pub send_cq: &'a Arc<Cq>,
    /// An XRC sender has neither this nor an SRQ.
    pub receive_cq: Option<&'a Arc<Cq>>,
    pub srq: Option<&'a Arc<Srq>>,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub skips_own_multicast: bool,
    /// The `send_ops_flags`, if the builders were asked for.
    pub builders: Option<u64>,
}

struct Receiving {
    queue: Arc<ReceiveQueue>,
    outlet: Outlet,
    /// Our use of the SRQ that owns the queue.
    srq: Option<Share>,
}

/// What changes as the QP works.
struct Core {
    requester: Requester,
    engine: Engine,
    wire: Option<Box<crate::roce::engine::Engine>>,
    /// Whether it is in RTS with nothing pending or watched, so that a doorbell need only run the engine.
    steady: bool,
    /// Whether it is among the node's waiting QPs.
    listed: bool,
    attributes: Attributes,
    record: SlotRecord,
    /// A bind or invalidate that has been done, and completes when this is over.
    key_change: Option<Grace>,
    /// The QP has failed, and its receives are flushed when this is over.
    closing: Option<Grace>,
    /// Whether its first message should still be reported.
    listening: bool,
    draining: bool,
    groups: Vec<multicast::Membership>,
    story: explain::Story,
    linger: Option<linger::Linger>,
}

pub struct Qp {
    pub batch: Lock<Batch>,
    core: Lock<Core>,
    /// Changes only under `core`. Relaxed: posters check again under a lock.
    state: AtomicU8,
    pub kind: QpType,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub events: Events,
    pub context: Arc<Context>,
    skips_own_multicast: bool,
    watch: Option<Box<watch::Watch>>,
    sending: Outlet,
    receiving: Option<Receiving>,
    number: Number,
    object: ObjectId,
    _pd: Arc<Pd>,
    _share: Share,
}

impl Settings<'_> {
    /// Returns the capacities that are granted.
    fn check(&self) -> Result<ibv_qp_cap> {
        let (context, mut cap) = (&self.pd.context, self.cap);
        let contexts = self
            .receive_cq
            .map(|cq| &cq.context)
            .into_iter()
            .chain(self.srq.map(|srq| &srq.pd.context));
        let agree =
            contexts.chain([&self.send_cq.context]).all(|other| Arc::ptr_eq(other, context));
        demand!(agree, Errno::INVAL, "a CQ or the SRQ belongs to another context than the PD")?;
        demand!(
            self.srq.is_none_or(|srq| srq.number().is_none()),
            Errno::INVAL,
            "a QP cannot take from an XRC SRQ"
        )?;
        let standard = self.kind.opcodes() & !Opcode::WriteNotify.bit();
        only_bits("send_ops_flags", self.builders.unwrap_or(0), standard, Errno::OPNOTSUPP)?;
        if self.srq.is_some() || self.receive_cq.is_none() {
            (cap.max_recv_wr, cap.max_recv_sge) = (0, 0);
        }
        in_range("max_send_wr", cap.max_send_wr, 0..=MAX_WR)?;
        in_range("max_recv_wr", cap.max_recv_wr, 0..=MAX_WR)?;
        in_range("max_send_sge", cap.max_send_sge, 0..=MAX_SGE)?;
        in_range("max_recv_sge", cap.max_recv_sge, 0..=MAX_SGE)?;
        in_range("max_inline_data", cap.max_inline_data, 0..=MAX_INLINE)?;
        Ok(ibv_qp_cap { max_inline_data: cap.max_inline_data.max(MIN_INLINE), ..cap })
    }

    fn receiving(&self, cq: &Arc<Cq>, object: u32) -> Result<Receiving> {
        let node = &self.pd.context.node;
        let queue = match self.srq {
            Some(srq) => srq.queue.clone(),
            None => {
                let (depth, max_sge, shared) =
                    (self.cap.max_recv_wr, self.cap.max_recv_sge, self.kind == QpType::Ud);
                Arc::new(ReceiveQueue::new(&node.segment, &node.heap, depth, max_sge, shared)?)
            }
        };
        let srq = self.srq.map(|srq| srq.users.take(u32::MAX)).transpose()?;
        Ok(Receiving {
            outlet: cq.attach(object, queue.credits.clone(), Some(queue.clone())),
            queue,
            srq,
        })
    }
}

impl Qp {
    pub fn new(settings: Settings) -> Result<Arc<Qp>> {
        let cap = settings.check()?;
        let Settings { kind, ref pd, signal_all, skips_own_multicast, .. } = settings;
        let node = &pd.context.node;
        let (share, object, number) =
            (node.quotas.qps.take(MAX_QP)?, node.objects.reserve()?, node.numbers.take()?);
        node.waiting.reserve(object.number);

        let credits = Credits::new(false);
        let sending = settings.send_cq.attach(object.number, credits.clone(), None);
        let watch = watch::Watch::new(number.qpn, settings.send_cq);

        let queue = send::Settings {
            kind,
            qpn: number.qpn,
            cap,
            signal_all,
            allocator: pd.allocator.as_ref(),
        };
        let (poster, queue) =
            send::queue(&queue, credits, sending.cq.clone(), sending.source, number.share_slot())?;
        let receiving =
            settings.receive_cq.map(|cq| settings.receiving(cq, object.number)).transpose()?;

        let receive_pd = settings.srq.map_or(pd.id, |srq| srq.pd.id);
        let mut record = SlotRecord {
            kind: kind as u8,
            pd: pd.id,
            receive_pd,
            object: object.number,
            ..SlotRecord::new_zeroed()
        };
        if let Some(Receiving { queue, outlet, .. }) = &receiving {
            (record.ring, record.cq, record.source) =
                (queue.ring.info, outlet.cq.info, outlet.source);
        }
        number.slot().set_door(Door::Closed);

        let attributes = Attributes::new_zeroed();
        let buffers =
            Buffers { node: node.peers.own.clone(), pd: pd.id, regions: Default::default() };
        let path = modify::path(kind, number.qpn, &attributes, skips_own_multicast);
        let core = Core {
            requester: Requester { queue, buffers, path, hold_at: None },
            engine: Engine::new(pd.context.clone()),
            wire: None,
            steady: false,
            listed: false,
            attributes,
            record,
            key_change: None,
            closing: None,
            listening: false,
            draining: false,
            groups: Vec::new(),
            story: Default::default(),
            linger: debug::faults().relaxed.then(Default::default),
        };
        let may_notify = settings.builders.unwrap_or(0) & u64::from(IBV_QP_EX_WITH_RDMA_WRITE) != 0;
        let qp = Arc::new(Qp {
            batch: lock::unless_single_threaded(
                pd.is_single_threaded(),
                Batch::new(poster, may_notify),
            ),
            core: Lock::new(core),
            state: AtomicU8::new(State::Reset as u8),
            kind,
            cap,
            signal_all,
            events: pd.context.events(),
            context: pd.context.clone(),
            skips_own_multicast,
            watch,
            sending,
            receiving,
            number,
            object,
            _pd: pd.clone(),
            _share: share,
        });
        qp.show_state(&qp.core.lock());
        qp.object.open(&qp);
        tell(Level::Debug, format_args!("{}: created, of type {kind} in PD {}", qp.qpn(), pd.id));
        qp.start_watching();
        Ok(qp)
    }

    pub fn qpn(&self) -> Qpn {
        self.number.qpn
    }

    #[inline]
    fn state(&self) -> State {
        State::from_verbs(self.state.load(Relaxed).into()).unwrap_or(State::Error)
    }

    /// Sends are taken from RTS on. After an error they are flushed.
    #[inline]
    pub fn check_sending(&self) -> Result<()> {
        if self.state.load(Relaxed) >= State::Rts as u8 {
            Ok(())
        } else {
            Err(self.too_early(State::Rts))
        }
    }

    #[cold]
    fn too_early(&self, needed: State) -> Errno {
        because!(
            Errno::INVAL,
            "{} is in {}, and must reach {needed} first",
            self.qpn(),
            self.state()
        )
    }

    /// Publishes what has been staged, and rings the doorbell.
    #[inline(always)]
    pub fn submit(self: &Arc<Qp>, mut batch: Guard<Batch>) {
        if let Some(watch) = &self.watch {
            self.watch_batch(watch, &mut batch.poster);
        }
        batch.poster.publish();
        drop(batch);
        self.ring();
    }

    #[inline]
    pub fn post_receive(self: &Arc<Qp>, wr_id: u64, list: &[ibv_sge]) -> Result<()> {
        let receiving = self
            .receiving
            .as_ref()
            .filter(|receiving| receiving.srq.is_none())
            .ok_or_else(|| because!(Errno::INVAL, "the QP has no receive queue of its own"))?;
        if self.state.load(Relaxed) == State::Reset as u8 {
            return Err(self.too_early(State::Init));
        }
        if let Some(watch) = &self.watch {
            self.watch_receive(watch);
        }
        receiving.queue.post(wr_id, list)?;
        // A failing QP sets its state before it takes the queue's lock, so one of us flushes this.
        if self.state.load(Relaxed) == State::Error as u8 {
            self.flush_late_receive();
        }
        Ok(())
    }

    #[cold]
    fn flush_late_receive(self: &Arc<Qp>) {
        self.run_and_list(&mut self.core.lock());
    }

    /// Ends the QP. Unless `forced`, one that is still in a multicast group refuses.
    pub fn close(self: &Arc<Qp>, forced: bool) -> Result<()> {
        let mut core = self.core.lock();
        demand!(
            forced || core.groups.is_empty(),
            Errno::BUSY,
            "{} is still attached to a multicast group",
            self.qpn()
        )?;
        core.groups.drain(..).for_each(|membership| self.end_membership(membership));
        self.shut(&mut core);
        drop(core);
        self.object.close(self, || self.context.node.waiting.remove(self.object.number));
        self.number.slot().card.clear();
        Ok(())
    }
}
