//! Moves a QP between states.

use super::attributes::Transition;
use super::{Core, Qp};
use crate::objects::domain::check_grh;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_core::Requester;
use softhca_shm::GracePeriod;
use softhca_types::{Psn, QpState, Result, demand};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

impl Core {
    /// Brings the sequence numbers among the attributes up to date.
    pub(super) fn note_psns(&mut self) {
        let (sent, received) = self.engines.psns();
        self.attributes.sq_psn = sent.map_or(self.attributes.sq_psn, Psn::get);
        self.attributes.rq_psn = received.map_or(self.attributes.rq_psn, Psn::get);
    }
}

impl Qp {
    pub(super) fn set_state(&self, core: &mut Core, state: QpState) {
        let before = self.state();
        if before != state {
            self.hca.diagnostics().log.debug(format_args!("{}: {before} to {state}", self.name));
        }
        self.state.store(state as u8, Relaxed);
        core.steady = false;
        let mut facts = core.attributes.facts(&self.init.pd.context.port, self.init.kind, state);
        facts.send_depth = self.init.cap.max_send_wr;
        facts.peer = if self.init.kind.is_unconnected() { self.name.0 } else { facts.peer };
        facts.ring =
            self.receiving.as_ref().map_or(facts.ring, |one| one.queue.facts(one.srq.is_some()));
        self.number.context.stats.set_facts(facts);
    }

    /// Covers whoever may be at work on this QP's behalf in our process.
    pub(super) fn senders(&self, core: &Core) -> GracePeriod {
        let (mut grace, own) = (GracePeriod::default(), &self.hca.fabric.segment);
        if self.init.kind.has_many_peers() {
            return GracePeriod::of_senders(own);
        }
        // Our own thread does the other side's delegated atomics.
        [core.record.dest_qp.process(), own.process]
            .into_iter()
            .for_each(|sender| grace.include(own, sender));
        grace
    }

    /// Stops all work, and drops what is outstanding without completing it.
    pub(super) fn shut(&self, core: &mut Core) {
        self.set_state(core, QpState::Reset);
        core.engines.stop(self.init.kind);
        self.number.context.withdraw();
        self.senders(core).wait();
        (core.key_change, core.closing, core.requester.queue.hold_at) = (None, None, None);
        (core.listening, core.draining, core.failure) = Default::default();
        self.sending.purge();
        self.checks.iter().flat_map(|checks| &checks.sends).for_each(|sends| sends.clear());
        if let Some(receiving) = &self.receiving {
            receiving.binding.purge();
            receiving.queue.take_returns();
            receiving.binding.catch_up();
            receiving.queue.credits.give(self.recall_receives().len() as u32);
        }
    }

    pub fn modify(self: &Arc<Qp>, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
        let (kind, resets) =
            (self.init.kind, mask & IBV_QP_STATE != 0 && attr.qp_state == IBV_QPS_RESET);
        let lock = || {
            let (producer, mut core) = (resets.then(|| self.producer.lock()), self.core.lock());
            self.heed_senders(&mut core);
            core.note_psns();
            let Core { attributes, record, .. } = *core;
            Ok(((producer, core), self.state(), attributes, record))
        };
        let ((producer, mut core), change) =
            Transition::begin(&self.init.pd.context, kind, (attr, mask), lock)?;
        let (core, to) = (&mut *core, change.to);
        demand!(
            !(core.draining && to == QpState::Sqd),
            Errno::INVAL,
            "the send queue has not drained yet"
        )?;
        let path = change.attributes.path(kind, self.qpn(), self.init.skips_own_multicast);
        if to == QpState::Rtr
            && !kind.has_many_peers()
            && !path.is_remote()
            && let Err(lack @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) =
                self.hca.fabric.peer(path.dest_qp.process())
        {
            return Err(lack);
        }
        if let Some(checks) = self.checks.as_ref().filter(|_| mask & IBV_QP_AV != 0) {
            check_grh(&path.address, self.hca.diagnostics(), &checks.grh);
        }
        if to != QpState::Error {
            (core.attributes, core.requester.path) = (change.attributes, path);
        }
        match (to, producer) {
            (QpState::Reset, Some(mut producer)) => {
                self.shut(core);
                producer.reset(&mut core.requester.queue);
            }
            (QpState::Error, _) => {
                self.fail(core, None);
                core.closing.iter_mut().for_each(|closing| std::mem::take(closing).wait());
            }
            _ => self.advance_state(core, &change),
        }
        change.admit_senders(kind, &self.number.context);
        self.run_and_list(core);
        Ok(())
    }

    /// A move among the working states.
    fn advance_state(&self, core: &mut Core, &Transition { from, to, record, .. }: &Transition) {
        self.set_state(core, to);
        if to >= QpState::Rtr {
            core.record = record;
            self.number.context.record.write(&record);
        }
        let Requester { queue, path, .. } = &mut core.requester;
        match (from, to) {
            (QpState::Reset, _) => self.check_queues(),
            (_, QpState::Rtr) if path.kind.is_unconnected() => {}
            (QpState::Rts, QpState::Rts) if path.kind.is_unconnected() => {
                core.engines.connect(path)
            }
            (_, QpState::Rtr) if path.kind.is_datagram() => {
                // They are shown in the GRH.
                let port = self.hca.fabric.links.port(self.init.pd.context.port.device);
                port.inspect(|port| port.read_whole_headers());
            }
            (_, QpState::Rtr) => {
                core.listening = true;
                core.engines.connect(path);
                self.note_destination(core);
            }
            (QpState::Rtr, QpState::Rts) => {
                (core.failure.first_psn, core.listening) = (path.sq_psn, false)
            }
            (QpState::Rts, QpState::Sqd) => {
                let after_key_change =
                    core.key_change.as_ref().map(|_| queue.oldest().wrapping_add(1));
                queue.hold_at =
                    after_key_change.or(Some(core.engines.first_unstarted(queue.oldest())));
                core.draining = true;
            }
            // The path may have changed.
            (QpState::Sqd, QpState::Sqd) => core.engines.stop_sending(path),
            (_, QpState::Rts) => (queue.hold_at, core.draining) = (None, false),
            _ => {}
        }
    }

    pub fn describe(self: &Arc<Qp>) -> ibv_qp_attr {
        let core = &mut *self.core.lock();
        self.run_and_list(core);
        core.note_psns();
        let (cap, sq_draining) = (self.init.cap, core.draining.into());
        ibv_qp_attr { cap, sq_draining, ..core.attributes.describe(self.state()) }
    }
}
