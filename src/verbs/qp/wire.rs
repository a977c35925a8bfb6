//! Where a QP meets the RoCE engine.
//!
//! Each end chooses how its own requests travel, and answers requests however they come. So the
//! engine is made when the first packet is to be sent or has arrived.

use super::attributes::Attributes;
use super::states::State;
use super::{Core, Qp, Status};
use crate::queue::wqe::QpType;
use crate::requester::Stop;
use crate::responder::peer::Peer;
use crate::roce::Connection;
use crate::roce::engine::{Arrival, Engine, Settings};
use crate::roce::packet::Transport;
use crate::shm::Qpn;
use crate::sys::lock::{Backoff, Guard};
use crate::verbs::context::{Context, mtu_bytes};
use softhca_control::limits::PKEYS;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

/// The engine of QP `qpn` of node `home`, made if need be. `None` if there is no way to its partner, or if that is
/// not the way by which `arrival` came.
pub fn engine_for<'a>(
    engine: &'a mut Option<Box<Engine>>,
    context: &Arc<Context>,
    (kind, qpn, home): (QpType, Qpn, &Arc<Peer>),
    attributes: &Attributes,
    arrival: Option<&Arrival>,
) -> Option<&'a mut Engine> {
    let came_by = arrival.and_then(|arrival| arrival.link.device);
    if engine.is_none() {
        let (partner, address) = (Qpn(attributes.dest_qp_num), attributes.address);
        let link = if kind == QpType::Ud {
            context.node.links.inbox.clone()
        } else {
            context.link_to(kind, &address, partner)?
        };
        let (pkey, mtu) =
            (PKEYS[usize::from(attributes.pkey_index)], mtu_bytes(attributes.path_mtu).into());
        let connection = Connection { transport: Transport::of(kind), partner, pkey, mtu };
        let settings = Settings {
            kind: kind.responder(),
            qpn,
            home: home.clone(),
            connection,
            address,
            receive_psn: attributes.rq_psn,
        };
        *engine =
            Some(Engine::new(settings, link, context.node.peers.own.clone(), context.clone()));
    }
    let port = |engine: &Engine| {
        if kind == QpType::Ud { Some(context.device) } else { engine.link.device }
    };
    engine.as_deref_mut().filter(|engine| came_by.is_none() || came_by == port(engine))
}

/// Whether an engine's responder needs another turn.
pub fn owing(engine: Option<&Engine>) -> Status {
    match engine {
        Some(engine) if engine.is_answering() => Status::Yielded,
        Some(engine) if engine.owes() => Status::Waiting,
        _ => Status::Idle,
    }
}

impl Core {
    /// Whether the requests go through the RoCE engine.
    pub(super) fn sends_packets(&self) -> bool {
        self.wire.as_ref().is_some_and(|wire| wire.sender().is_some())
    }

    /// The first WQE that no engine has started.
    pub(super) fn first_unstarted(&self) -> u32 {
        let oldest = self.requester.queue.oldest();
        match self.wire.as_ref().and_then(|wire| wire.sender()) {
            _ if self.key_change.is_some() => oldest.wrapping_add(1),
            Some(sender) => sender.first_unstarted(oldest),
            None => oldest.wrapping_add(self.engine.has_started().into()),
        }
    }

    /// Brings the sequence numbers among the attributes up to date.
    pub(super) fn note_sequence_numbers(&mut self) {
        if let Some(wire) = &self.wire {
            self.attributes.rq_psn = wire.receive_psn();
            self.attributes.sq_psn =
                wire.sender().map_or(self.attributes.sq_psn, |sender| sender.psn());
        }
    }
}

impl Qp {
    /// Runs whichever engine has the QP's requests.
    pub(super) fn advance(&self, core: &mut Core) -> Stop {
        match &mut core.wire {
            Some(wire) if wire.sender().is_some() => {
                let changes = || self.context.node.segment.header().gate.changes.load(Acquire);
                // Another holder may have come to answer for an XRC receive QP.
                if self.kind == QpType::XrcSend && wire.linked_at != changes() {
                    wire.linked_at = changes();
                    let (address, partner) = (core.attributes.address, core.requester.path.partner);
                    wire.relink(self.context.link_to(self.kind, &address, partner));
                }
                self.context.node.links.note_use(&wire.link);
                wire.advance(Some(&mut core.requester))
            }
            _ => core.engine.advance(&mut core.requester),
        }
    }

    /// Hands the QP's requests to the RoCE engine.
    pub(super) fn switch_to_packets(&self, core: &mut Core) -> Option<()> {
        let wire = engine_for(
            &mut core.wire,
            &self.context,
            (self.kind, self.qpn(), &self.context.node.peers.own),
            &core.attributes,
            None,
        )?;
        wire.start_sending(core.attributes.sq_psn, core.requester.queue.oldest());
        core.engine.reset();
        Some(())
    }

    /// Whoever closes a QP keeps its lock while a stopped peer is inside, and packets for other QPs
    /// must not wait for that.
    pub(super) fn lock_while_listening(&self) -> Option<Guard<'_, Core>> {
        let listens = || !matches!(self.state(), State::Reset | State::Init | State::Error);
        let mut backoff = Backoff::default();
        while listens() {
            match self.core.try_lock() {
                Some(core) => return listens().then_some(core),
                None => backoff.wait(),
            }
        }
        None
    }

    pub(super) fn receive_packets(self: &Arc<Qp>, qpn: Qpn, arrival: &Arrival) -> Option<()> {
        let core = &mut *self.lock_while_listening().filter(|_| qpn == self.qpn())?;
        let is_own = |arrival: &Arrival| {
            let is_ours = |table: &[_; _]| table.contains(&arrival.route.source);
            arrival
                .packets
                .iter()
                .all(|(header, _)| (header.qpn, header.other) == (Qpn::MULTICAST, qpn))
                && self.context.gid_tables().is_ok_and(|tables| tables.iter().any(is_ours))
        };
        if self.skips_own_multicast && is_own(arrival) {
            return Some(());
        }
        let wire = engine_for(
            &mut core.wire,
            &self.context,
            (self.kind, qpn, &self.context.node.peers.own),
            &core.attributes,
            Some(arrival),
        )?;
        if wire.receive(arrival, Some(&mut core.requester)) {
            self.list(core, Status::Waiting);
        } else {
            self.run_and_list(core);
        }
        Some(())
    }
}
