//! Moves a QP between states.

use super::attributes::Attributes;
use super::states::State;
use super::{Core, Qp};
use crate::debug::reason::demand;
use crate::debug::tell;
use crate::queue::wqe::QpType;
use crate::requester::Path;
use crate::responder::Origin;
use crate::shm::Qpn;
use crate::shm::marks::Grace;
use crate::shm::slot::Door;
use crate::sys::{Errno, Result};
use softhca_control::debug::log::Level;

use softhca_abi::*;
use softhca_control::limits::PKEYS;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub fn path(kind: QpType, qpn: Qpn, attributes: &Attributes, skips_own_multicast: bool) -> Path {
    Path {
        kind,
        origin: Origin {
            qpn,
            kind: kind.responder(),
            pkey: PKEYS[usize::from(attributes.pkey_index)],
        },
        partner: Qpn(attributes.dest_qp_num),
        qkey: attributes.qkey,

        timeout: attributes.timeout,
        retry_count: attributes.retry_cnt,
        rnr_retry: attributes.rnr_retry,
        max_fetches: attributes.max_rd_atomic,
        is_remote: attributes.address.is_remote != 0,
        skips_own_multicast,
    }
}

impl Qp {
    pub(super) fn set_state(&self, core: &mut Core, state: State) {
        let before = self.state();
        if before != state {
            tell(Level::Debug, format_args!("{}: {before} to {state}", self.qpn()));
        }
        self.state.store(state as u8, Relaxed);

        core.steady = false;
        self.show_state(core);
    }

    /// Covers whoever may be at work on this QP's behalf in our node.
    pub(super) fn senders(&self, core: &Core) -> Grace {
        let peers = &self.context.node.peers;
        if self.kind == QpType::Ud {
            return Grace::of_senders(peers.own.segment());
        }
        let mut grace = peers.grace_of(core.record.partner.node());
        // Our own thread does the partner's atomics.
        grace.include(peers.own.segment(), peers.own.sender);
        grace
    }

    /// Stops all work, and drops what is outstanding without completing it.
    pub(super) fn shut(&self, core: &mut Core) {
        self.set_state(core, State::Reset);
        core.wire = None;
        self.number.slot().set_door(Door::Closed);
        self.number.slot().record.clear();
        core.engine.reset();
        self.senders(core).wait();
        (core.key_change, core.closing, core.requester.hold_at) = (None, None, None);
        (core.listening, core.draining) = (false, false);
        core.story = Default::default();
        self.sending.purge();
        self.watch.iter().flat_map(|watch| &watch.sends).for_each(|sends| sends.clear());
        if let Some(receiving) = &self.receiving {
            receiving.outlet.purge();
            receiving.queue.credits.give(self.recall_receives().len() as u32);
        }
    }

    pub fn modify(self: &Arc<Qp>, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
        let resets = mask & IBV_QP_STATE != 0 && attr.qp_state == IBV_QPS_RESET;
        if mask & IBV_QP_STATE != 0 && attr.qp_state == IBV_QPS_ERR {
            // Work whose packet is waiting in a socket has succeeded, and must not be flushed.
            self.context.node.links.catch_up();
        }
        let mut batch = resets.then(|| self.batch.lock());
        let core = &mut *self.core.lock();
        self.heed_senders(core);
        core.note_sequence_numbers();
        let from = self.state();
        let (to, attributes) =
            core.attributes.modified(&self.context, (self.kind, from), attr, mask)?;
        demand!(
            !(core.draining && to == State::Sqd),
            Errno::INVAL,
            "the send queue has not drained yet"
        )?;
        let is_connected = self.kind != QpType::Ud && attributes.address.is_remote == 0;
        if (from, to) == (State::Init, State::Rtr) && is_connected {
            self.context.node.peers.prepare(Qpn(attributes.dest_qp_num).node())?;
        }
        if let Some(watch) = self.watch.as_ref().filter(|_| mask & IBV_QP_AV != 0) {
            { attributes.address }.check_grh(&watch.grh);
        }
        if to != State::Error {
            core.attributes = attributes;
            core.requester.path =
                path(self.kind, self.qpn(), &attributes, self.skips_own_multicast);
        }
        match (to, &mut batch) {
            (State::Reset, Some(batch)) => {
                self.shut(core);
                batch.poster.reset(&mut core.requester.queue);
            }
            (State::Error, _) => {
                self.fail(core, None);
                if core.closing.is_some() {
                    std::mem::take(&mut core.closing).into_iter().for_each(Grace::wait);
                    core.closing = Some(Grace::default());
                }
            }
            _ => self.advance_state(core, from, to),
        }
        self.run_and_list(core);
        Ok(())
    }

    /// A move among the working states.
    fn advance_state(&self, core: &mut Core, from: State, to: State) {
        let slot = self.number.slot();
        self.set_state(core, to);
        if from == State::Init {
            core.record.life = self.context.node.serial();
            core.record.first_psn = core.attributes.rq_psn;
        }
        if to as u8 >= State::Rtr as u8 {
            core.record = core.attributes.publish(core.record);
            slot.record.write(&core.record);
        }
        match (from, to) {
            (State::Reset, _) => self.check_queues(),
            (State::Init, State::Rtr) => {
                core.listening = self.kind != QpType::Ud;
                if self.kind == QpType::Ud {
                    // They are shown in the GRH.
                    let port = self.context.node.links.port(self.context.device);
                    port.inspect(|port| port.read_whole_headers());
                }
                slot.set_door(if core.listening { Door::Listening } else { Door::Open });
                core.engine.connect(&core.requester.path);
                self.meet_partner(core);
            }
            (State::Rtr, State::Rts) => {
                core.story.first_psn = core.attributes.sq_psn;
                core.listening = false;
                slot.move_door(Door::Listening, Door::Open);
            }
            (State::Rts, State::Sqd) => {
                core.requester.hold_at = Some(core.first_unstarted());
                core.draining = true;
            }
            // The path may have changed.
            (State::Sqd, State::Sqd) => {
                if let Some(wire) = core.wire.as_mut().filter(|_| self.kind != QpType::Ud) {
                    let (path, address) = (&core.requester.path, core.attributes.address);
                    let link = self.context.link_to(self.kind, &address, path.partner);
                    wire.redirect(path.origin.pkey, &address, link);
                }
                core.engine.reset();
            }
            (_, State::Rts) => (core.requester.hold_at, core.draining) = (None, false),
            _ => {}
        }
    }

    pub fn describe(self: &Arc<Qp>) -> ibv_qp_attr {
        let core = &mut *self.core.lock();
        self.run_and_list(core);
        core.note_sequence_numbers();
        ibv_qp_attr {
            cap: self.cap,
            sq_draining: core.draining.into(),
            ..core.attributes.describe(self.state())
        }
    }
}
