//! Posting and the doorbell, and what follows when work cannot simply succeed: waits, errors and
//! flushes.

use super::{Core, Qp, Receiving};
use crate::engines::{Arrival, Status};
use crate::runtime::Object;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_core::{Requester, SqProducer};
use softhca_os::lock::{AtHome, Guard, NEVER_HOME};
use softhca_os::wait_until;
use softhca_shm::ResponderState;
use softhca_types::{Binding, Cqe, Key, QpState, Qpn, Result, Sge, Stop, WorkRequest, because};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use zerocopy::FromBytes;

impl Qp {
    /// The fast path: carries out a lone request without queueing it, if nothing is unusual.
    /// Otherwise it has done nothing that running the request from the ring would not do again.
    #[inline(always)]
    pub fn post_fast(&self, producer: &mut SqProducer, request: WorkRequest) -> Option<()> {
        let Core { requester: Requester { queue, buffers, .. }, engines, steady, .. } =
            &mut *self.core.lock_at_home()?;
        (*steady && self.number.context.is_open()).then_some(())?;
        producer.bypass(
            queue,
            request,
            #[inline(always)]
            || engines.send_fast(buffers, request),
        )
    }

    /// Has `stage` add requests to the send queue, and rings the doorbell for those that it has
    /// added.
    #[inline(always)]
    pub fn post_send(
        self: &Arc<Qp>,
        stage: impl FnOnce(&mut SqProducer) -> Result<()>,
    ) -> Result<()> {
        let mut producer = self.producer.lock();
        self.require_state(QpState::Rts)?;
        producer.begin();
        let outcome = stage(&mut producer);
        self.submit(producer);
        outcome
    }

    #[inline]
    pub fn require_state(&self, needed: QpState) -> Result<()> {
        let is_ready = self.state.load(Relaxed) >= needed as u8;
        if is_ready { Ok(()) } else { self.state().require(needed, self.name) }
    }

    /// Publishes what has been staged, and carries it out in the caller's thread.
    #[inline(always)]
    pub fn submit(self: &Arc<Qp>, mut producer: Guard<SqProducer>) {
        if let Some(checks) = &self.checks {
            self.check_batch(checks, &mut producer);
        }
        producer.publish();
        drop(producer);
        let core = &mut *self.core.lock();
        let is_steady = core.steady && self.number.context.is_open();
        let stopped = is_steady.then(|| core.engines.advance(&mut core.requester));
        if stopped != Some(Stop::Idle) || core.engines.sends_packets() {
            let status = self.run(core, stopped);
            self.list(core, status);
        }
    }

    #[inline]
    pub fn post_receive(self: &Arc<Qp>, wr_id: u64, list: &[Sge]) -> Result<()> {
        let receiving = self.receiving.as_ref().filter(|receiving| receiving.srq.is_none());
        let receiving = receiving
            .ok_or_else(|| because!(Errno::INVAL, "the QP has no receive queue of its own"))?;
        self.require_state(QpState::Init)?;
        if let Some(checks) = &self.checks {
            self.check_receive(checks);
        }
        receiving.queue.post(wr_id, list)?;
        // A failing QP sets its state before it takes the queue's lock, so one of us flushes this.
        if self.state.load(Relaxed) == QpState::Error as u8 {
            self.run_and_list(&mut self.core.lock());
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn run_and_list(self: &Arc<Qp>, core: &mut Core) {
        let status = self.run(core, None);
        self.list(core, status);
    }

    #[inline(never)]
    fn list(&self, core: &mut Core, status: Status) {
        self.set_timer(core, status);
        if status > Status::AwaitingAck && !std::mem::replace(&mut core.listed, true) {
            let may_sleep = self.sending.cq.settings.channel.is_some();
            self.hca.runtime.scheduler.add(self.object.number, may_sleep);
        }
    }

    /// A timer that runs out too early is left alone, and is set again then. An unconnected QP may
    /// wait for one peer's timer while it is busy with another.
    fn set_timer(&self, core: &mut Core, status: Status) {
        if (status == Status::AwaitingAck || self.init.kind.is_unconnected())
            && let Some(due) = core.engines.due()
            && core.timer.is_none_or(|set| due < set)
        {
            core.timer = Some(due);
            self.hca.runtime.scheduler.set_timer(self.object.number, due);
        }
    }

    /// Does everything that can be done now. `stopped` is given if an engine has just run.
    #[inline(never)]
    fn run(&self, core: &mut Core, stopped: Option<Stop>) -> Status {
        let (status, sends_packets) =
            (self.run_requests(core, stopped), core.engines.sends_packets());
        let pending = core.requester.queue.queued() + core.requester.queue.deferrals();
        self.number.context.stats.set_work(pending, core.engines.has_sent_packets());
        // Requests that go as packets take the answers with them.
        status.max(core.engines.owed(!sends_packets || core.key_change.is_some()))
    }

    fn run_requests(&self, core: &mut Core, mut stopped: Option<Stop>) -> Status {
        if stopped.is_none() {
            self.heed_senders(core);
        }
        while let state @ (QpState::Rts | QpState::Sqd) = self.state() {
            if let Some(grace) = &mut core.key_change {
                if !grace.is_over() {
                    return Status::Waiting;
                }
                core.key_change = None;
                core.requester.queue.retire(IBV_WC_SUCCESS);
            }
            core.steady = state == QpState::Rts && core.delayed.is_none() && self.checks.is_none();
            let advance = || match &mut core.delayed {
                Some(delayed) => delayed.advance(&mut core.engines, &mut core.requester),
                None => core.engines.advance(&mut core.requester),
            };
            match stopped.take().unwrap_or_else(advance) {
                Stop::Idle => {
                    if std::mem::take(&mut core.draining)
                        && core.attributes.en_sqd_async_notify != 0
                    {
                        self.events.raise(IBV_EVENT_SQ_DRAINED);
                    }
                    return Status::Idle;
                }
                Stop::Wait | Stop::NeedsPackets | Stop::Nak(_) => return Status::Waiting,
                Stop::AwaitAck => return Status::AwaitingAck,
                Stop::Yield => return Status::Yielded,
                Stop::LocalOperation => {
                    self.change_key(core).unwrap_or_else(|status| self.fail_request(core, status))
                }
                Stop::Failed(status) => self.fail_request(core, status),
            }
        }
        self.flush(core)
    }

    /// Carries out a bind or an invalidate.
    fn change_key(&self, core: &mut Core) -> Result<(), ibv_wc_status> {
        let (fabric, pd) = (&self.hca.fabric, self.init.pd.id);
        let WorkRequest { wqe, data, .. } =
            core.requester.queue.current().ok_or(IBV_WC_FATAL_ERR)?;
        wqe.check()?;
        match Binding::read_from_bytes(data) {
            Ok(binding) => fabric.keys.bind(&binding, pd, self.qpn())?,
            Err(_) => fabric.keys.invalidate(Key(wqe.imm), pd, self.qpn())?,
        }
        (core.key_change, core.steady) = (Some(fabric.grace_period()), false);
        Ok(())
    }

    /// The state changes first: whoever polls the error must find the QP failed.
    fn fail_request(&self, core: &mut Core, status: ibv_wc_status) {
        self.explain_request(core, status);
        if self.init.kind.is_reliable() {
            // A QP that is connected to itself has just been failed as a responder too.
            self.fail(core, self.number.context.state().event());
        } else {
            self.stop_sending(core, QpState::Sqe);
            core.engines.stop_sending(&core.requester.path);
        }
        core.requester.queue.retire(status);
    }

    fn stop_sending(&self, core: &mut Core, state: QpState) {
        self.set_state(core, state);
        core.note_psns();
        (core.key_change, core.requester.queue.hold_at, core.draining) = (None, None, false);
    }

    /// Moves to ERR. The flush follows in `run`.
    pub(super) fn fail(&self, core: &mut Core, event: Option<ibv_event_type>) {
        if self.state() != QpState::Error {
            self.stop_sending(core, QpState::Error);
            core.engines.stop(self.init.kind);
            self.number.context.set_state(ResponderState::Closed);
            core.closing = Some(self.senders(core));
            event.into_iter().for_each(|event| self.events.raise(event));
        }
    }

    /// Acts on what senders have done to the QP, and on a CQ's overrun.
    pub(super) fn heed_senders(&self, core: &mut Core) {
        let (state, mut cqs) = (
            self.number.context.state(),
            self.receiving.iter().map(|one| &one.binding).chain([&self.sending]),
        );
        if self.state() == QpState::Reset {
            return;
        }
        if state == ResponderState::Open && std::mem::take(&mut core.listening) {
            self.events.raise(IBV_EVENT_COMM_EST);
        }
        if state.has_failed() {
            self.note_failure(core, state);
            self.fail(core, state.event());
        } else if cqs.any(|binding| binding.cq.has_overrun()) {
            self.fail(core, Some(IBV_EVENT_QP_FATAL));
        }
    }

    /// Takes back the receives that this QP will never complete. Its senders must be gone, and its
    /// CQ must have caught up with them.
    pub(super) fn recall_receives(&self) -> Vec<u64> {
        self.receiving.as_ref().map_or_else(Vec::new, |receiving| {
            receiving.queue.recall(receiving.srq.is_some().then(|| self.qpn().index()))
        })
    }

    fn flush(&self, core: &mut Core) -> Status {
        let state = self.state();
        if state >= QpState::Sqe {
            let queue = &core.requester.queue;
            (queue.queued() + queue.deferrals() > 0).then(|| self.explain_flush(core));
            core.requester.queue.flush();
        }
        // The CQ may be held up by another QP's sender, and this may be the progress thread.
        let has_caught_up = || self.receiving.iter().all(|one| one.binding.cq.try_catch_up());
        if core.closing.as_mut().is_some_and(|grace| !grace.is_over() || !has_caught_up()) {
            return Status::Waiting;
        }
        let just_closed = core.closing.take().is_some();
        let Some(Receiving { binding, srq, .. }) =
            self.receiving.as_ref().filter(|_| state == QpState::Error)
        else {
            return Status::Idle;
        };
        if just_closed || srq.is_none() {
            let (source, qpn, flushed) =
                (binding.source, self.name, Cqe::of_failed_receive(IBV_WC_WR_FLUSH_ERR));
            for wr_id in self.recall_receives() {
                self.explain_flush(core);
                binding.cq.complete(&Cqe { wr_id, source, credits: 1, qpn, ..flushed });
            }
        }
        if just_closed && srq.is_some() {
            self.events.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
        Status::Idle
    }

    /// Whoever closes a QP keeps its lock while a stopped peer is inside, and packets for other QPs
    /// must not wait for that.
    fn lock_while_listening(&self) -> Option<Guard<'_, Core>> {
        let (listens, mut core) = (|| (QpState::Rtr..QpState::Error).contains(&self.state()), None);
        wait_until(Duration::MAX, || {
            !listens() || self.core.try_lock().map(|locked| core = Some(locked)).is_some()
        });
        core.filter(|_| listens())
    }
}

impl Object for Qp {
    fn on_interrupt(self: Arc<Qp>) {
        // The holder of the lock may be waiting for a stopped peer, and other QPs need this thread.
        let Some(mut core) = self.core.try_lock() else {
            return self.hca.runtime.scheduler.interrupt_again(self.object.number);
        };
        core.engines.forget_the_dead();
        if let Some(Receiving { queue, binding, .. }) = &self.receiving {
            queue.take_returns();
            let (index, segment) = (self.qpn().index(), &self.hca.fabric.segment);
            if self.init.kind.has_many_peers()
                && !queue.recover(index, segment, || binding.cq.try_catch_up())
            {
                self.hca.runtime.scheduler.interrupt_again(self.object.number);
            }
        }
        self.run_and_list(&mut core);
    }

    fn take_turn(&self) -> Status {
        let Some(mut core) = self.core.try_lock() else { return Status::Waiting };
        core.delayed.iter_mut().for_each(|delayed| delayed.polled = !NEVER_HOME.get());
        let status = self.run(&mut core, None);
        (core.listed, core.timer) = (status > Status::AwaitingAck, None);
        self.set_timer(&mut core, status);
        status
    }

    fn wait_for_doorbell(&self) {
        drop(self.lock_while_listening());
    }

    fn work_on(&self, key: Key) -> Option<String> {
        self.find_work(key)
    }

    fn take_packets(self: Arc<Qp>, qpn: Qpn, arrival: &Arrival) -> Option<()> {
        let core = &mut *self.lock_while_listening().filter(|_| qpn == self.qpn())?;
        if self.init.skips_own_multicast && self.is_own_multicast(arrival) {
            return Some(());
        }
        match core.engines.receive(arrival, &mut core.requester)? {
            true => self.list(core, Status::Waiting),
            false => self.run_and_list(core),
        }
        Some(())
    }
}
