//! The doorbell, and what follows when work cannot simply succeed: waits, errors and flushes.

use super::states::State;
use super::{Core, Qp, Receiving};
use crate::memory::Binding;
use crate::queue::completion::{Completion, Sink};
use crate::queue::send::{Poster, Request};
use crate::queue::wqe::{Opcode, QpType};
use crate::requester::{Requester, Stop};
use crate::roce::engine::Arrival;
use crate::shm::Qpn;
use crate::shm::slot::Door;
use crate::sys::lock::{AtHome, NEVER_HOME};
use crate::verbs::table::Attend;
use softhca_abi::*;
use std::sync::Arc;

/// Whether a QP needs another turn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Idle,
    /// It needs turns only for its time-out.
    Listening,
    Waiting,
    /// It could go on at once.
    Yielded,
}

/// The event that reports why a sender failed a QP.
pub fn event_for(door: Door) -> Option<ibv_event_type> {
    match door {
        Door::InvalidRequest => Some(IBV_EVENT_QP_REQ_ERR),
        Door::AccessViolation => Some(IBV_EVENT_QP_ACCESS_ERR),
        Door::Broken => Some(IBV_EVENT_QP_FATAL),
        _ => None,
    }
}

impl Qp {
    /// Carries out a lone request without queueing it, if nothing is unusual. Otherwise it has done
    /// nothing that running the request from the ring would not do again.
    #[inline(always)]
    pub fn run_at_once(&self, poster: &Poster, request: Request) -> Option<()> {
        let core = &mut *self.core.lock_at_home()?;
        let Requester { queue, buffers, path, .. } = &mut core.requester;
        let is_ready = core.steady && self.number.slot().is_open() && queue.current().is_none();
        (is_ready && poster.would_take(request.wqe, queue)).then_some(())?;
        core.engine.send_mapped(path, buffers, request)?;
        poster.pass(request.wqe, queue);
        Some(())
    }

    /// The doorbell: carries out what has been published, in the caller's thread.
    #[inline(always)]
    pub(super) fn ring(self: &Arc<Qp>) {
        let core = &mut *self.core.lock();
        let mut stopped = None;
        if core.steady && self.number.slot().is_open() {
            match core.engine.advance(&mut core.requester) {
                Stop::Idle => return,
                stop => stopped = Some(stop),
            }
        }
        let status = self.run(core, stopped);
        self.list(core, status);
    }

    pub(super) fn run_and_list(self: &Arc<Qp>, core: &mut Core) {
        let status = self.run(core, None);
        self.list(core, status);
    }

    #[inline(never)]
    pub(super) fn list(self: &Arc<Qp>, core: &mut Core, status: Status) {
        let (waiting, is_urgent) = (&self.context.node.waiting, status > Status::Listening);
        if status != Status::Idle && !std::mem::replace(&mut core.listed, true) {
            let sleeper = is_urgent && self.sending.cq.completion_events.is_some();
            waiting.add(self.object.number, self.clone(), sleeper);
        }
        if is_urgent {
            waiting.hurry();
        }
    }

    /// Does everything that can be done now. `stopped` is given if the engine has just run.
    #[inline(never)]
    fn run(&self, core: &mut Core, stopped: Option<Stop>) -> Status {
        let status = self.run_requests(core, stopped);
        if let Some(wire) =
            core.wire.as_mut().filter(|wire| wire.sender().is_none() || core.key_change.is_some())
        {
            wire.advance(None);
        }
        self.show_work(core);
        status.max(super::wire::owing(core.wire.as_deref()))
    }

    fn run_requests(&self, core: &mut Core, mut stopped: Option<Stop>) -> Status {
        if stopped.is_none() {
            self.heed_senders(core);
        }
        while let state @ (State::Rts | State::Sqd) = self.state() {
            if let Some(grace) = &mut core.key_change {
                if !grace.is_over() {
                    return Status::Waiting;
                }
                core.key_change = None;
                core.requester.queue.retire(IBV_WC_SUCCESS);
            }
            core.steady = state == State::Rts
                && !core.sends_packets()
                && core.linger.is_none()
                && self.watch.is_none();
            let advance = if core.linger.is_some() { Qp::advance_lingering } else { Qp::advance };
            match stopped.take().unwrap_or_else(|| advance(self, core)) {
                Stop::Idle => {
                    if std::mem::take(&mut core.draining)
                        && core.attributes.en_sqd_async_notify != 0
                    {
                        self.events.raise(IBV_EVENT_SQ_DRAINED);
                    }
                    return Status::Idle;
                }
                Stop::Wire if self.switch_to_packets(core).is_some() => {}
                Stop::Wait | Stop::Wire => return Status::Waiting,
                Stop::Listen => return Status::Listening,
                Stop::Yield => return Status::Yielded,
                Stop::Local => {
                    self.change_key(core).unwrap_or_else(|status| self.fail_request(core, status))
                }
                Stop::Failed(status) => self.fail_request(core, status),
            }
        }
        self.flush(core)
    }

    /// Carries out a bind or an invalidate.
    fn change_key(&self, core: &mut Core) -> Result<(), ibv_wc_status> {
        let (node, pd) = (&self.context.node, core.record.pd);
        let request = core.requester.queue.current().ok_or(IBV_WC_FATAL_ERR)?;
        request.wqe.check()?;
        match request.wqe.opcode {
            Opcode::Bind => node.keys.bind(&request.record::<Binding>(), pd, self.qpn())?,
            _ => node.keys.invalidate(request.wqe.imm, pd, self.qpn())?,
        }
        (core.key_change, core.steady) = (Some(node.peers.grace()), false);
        Ok(())
    }

    /// The state changes first: whoever polls the error must find the QP failed.
    fn fail_request(&self, core: &mut Core, status: ibv_wc_status) {
        self.explain_request(core, status);
        if self.kind.is_reliable() {
            // A QP that is connected to itself has just been failed as a responder too.
            self.fail(core, event_for(self.number.slot().door()));
        } else {
            self.stop_sending(core, State::Sqe);
        }
        core.requester.queue.retire(status);
    }

    fn stop_sending(&self, core: &mut Core, state: State) {
        self.set_state(core, state);
        core.engine.reset();
        core.note_sequence_numbers();
        core.wire.iter_mut().for_each(|wire| drop(wire.stop_sending()));
        (core.key_change, core.requester.hold_at, core.draining) = (None, None, false);
    }

    /// Moves to ERR. The flush follows in `run`.
    pub(super) fn fail(&self, core: &mut Core, event: Option<ibv_event_type>) {
        if self.state() != State::Error {
            self.stop_sending(core, State::Error);
            core.wire = None;
            self.number.slot().set_door(Door::Closed);
            core.closing = Some(self.senders(core));
            event.into_iter().for_each(|event| self.events.raise(event));
        }
    }

    /// Acts on what senders have done to the QP's door, and on a CQ's overrun.
    pub(super) fn heed_senders(&self, core: &mut Core) {
        let door = self.number.slot().door();
        let overrun = self.sending.cq.has_overrun()
            || self.receiving.iter().any(|queue| queue.outlet.cq.has_overrun());
        if self.state() == State::Reset {
            return;
        }
        if door == Door::Open && std::mem::take(&mut core.listening) {
            self.events.raise(IBV_EVENT_COMM_EST);
        }
        if door.has_failed() {
            self.note_failure(core, door);
            self.fail(core, event_for(door));
        } else if overrun {
            self.fail(core, Some(IBV_EVENT_QP_FATAL));
        }
    }

    /// Takes back the receives that this QP will never complete. Its senders must be gone.
    pub(super) fn recall_receives(&self) -> Vec<u64> {
        self.receiving.as_ref().map_or_else(Vec::new, |receiving| {
            receiving.outlet.catch_up();
            receiving.queue.recall(receiving.srq.is_some().then(|| self.qpn().index()))
        })
    }

    fn flush(&self, core: &mut Core) -> Status {
        let state = self.state();
        if core.requester.queue.current().is_some() {
            self.explain_flush(core);
        }
        while matches!(state, State::Sqe | State::Error)
            && core.requester.queue.retire(IBV_WC_WR_FLUSH_ERR)
        {}
        if core.closing.as_mut().is_some_and(|grace| !grace.is_over()) {
            return Status::Waiting;
        }
        let just_closed = core.closing.take().is_some();
        let Some(receiving) = self.receiving.as_ref().filter(|_| state == State::Error) else {
            return Status::Idle;
        };
        if just_closed || receiving.srq.is_none() {
            let (source, qpn) = (receiving.outlet.source, self.qpn());
            let (status, opcode) = (IBV_WC_WR_FLUSH_ERR as u8, IBV_WC_RECV as u8);
            for wr_id in self.recall_receives() {
                self.explain_flush(core);
                receiving.outlet.cq.complete(&Completion {
                    wr_id,
                    source,
                    credits: 1,
                    qpn,
                    status,
                    opcode,
                    ..Completion::BLANK
                });
            }
        }
        if just_closed && receiving.srq.is_some() {
            self.events.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
        Status::Idle
    }
}

impl Attend for Qp {
    fn attend(self: Arc<Qp>) {
        // The holder of the lock may be waiting for a stopped peer, and other QPs need this thread.
        match self.core.try_lock() {
            Some(mut core) => {
                core.engine.forget_the_dead();
                self.receiving.iter().for_each(|receiving| receiving.queue.take_returns());
                if let Some(Receiving { queue, outlet, .. }) =
                    self.receiving.as_ref().filter(|_| self.kind == QpType::Ud)
                {
                    queue.recover(self.qpn().index(), &self.context.node.segment, || {
                        outlet.catch_up()
                    });
                }
                self.run_and_list(&mut core);
            }
            None => self.context.node.waiting.call_again(self.object.number),
        }
    }

    fn take_turn(&self) -> Status {
        let Some(mut core) = self.core.try_lock() else { return Status::Waiting };
        core.linger.iter_mut().for_each(|linger| linger.polled = !NEVER_HOME.get());
        let status = self.run(&mut core, None);
        core.listed = status != Status::Idle;
        status
    }

    fn wait_for_doorbell(&self) {
        drop(self.lock_while_listening());
    }

    fn work_on(&self, key: u32) -> Option<String> {
        self.find_work(key)
    }

    fn take_packets(self: Arc<Qp>, qpn: Qpn, arrival: &Arrival) -> Option<()> {
        self.receive_packets(qpn, arrival)
    }
}
