//! XRC domains and XRC receive QPs.
//!
//! Such a QP has no queues. It is a slot in its creator's segment, which the service keeps for as
//! long as any process holds the QP, together with its attributes. Every holder may modify it.

use super::context::Context;
use super::events::Events;
use super::qp::Status;
use super::qp::attributes::Attributes;
use super::qp::states::State;
use super::qp::wire::{engine_for, owing};
use super::qp::{card, event_for};
use super::table::{Attend, Number, ObjectId, Share};
use crate::queue::wqe::QpType;
use crate::responder::peer::Peer;
use crate::roce::engine::{Arrival, Engine};
use crate::shm::Qpn;
use crate::shm::marks::Grace;
use crate::shm::slot::{Door, Slot, SlotRecord};
use crate::sys::{Errno, Result, require};
use parking_lot::Mutex;
use rustix::fd::BorrowedFd;
use softhca_abi::*;
use softhca_control::command::{CloseXrcd, HoldQp, OpenXrcd, QuerySharedQp, ReleaseQp, SharedQp};
use softhca_control::limits::MAX_QP;
use softhca_control::plain;
use std::sync::Arc;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub struct Xrcd {
    pub context: Arc<Context>,
    pub id: u32,
}

impl Xrcd {
    /// Processes that name the same file get the same domain.
    pub fn open(
        context: Arc<Context>,
        file: Option<BorrowedFd>,
        open_flags: i32,
    ) -> Result<Arc<Xrcd>> {
        let (found, _) =
            context.node.peers.service.call_with_fds(&OpenXrcd { open_flags }, file.as_slice())?;
        Ok(Arc::new(Xrcd { context, id: found.id }))
    }
}

impl Drop for Xrcd {
    fn drop(&mut self) {
        let _ = self.context.node.peers.service.call(&CloseXrcd { id: self.id });
    }
}

plain! {
    /// What the service keeps for the holders.
    struct Stored { state: u8, attributes: Attributes }
}

/// Packets come to the QP's creator.
#[derive(Default)]
struct Wire {
    engine: Option<Box<Engine>>,
    /// The life of the QP that the engine was made for, and its attributes then.
    made_for: Option<(u32, Attributes)>,
    listed: bool,
}

/// One holder's reference to an XRC receive QP.
pub struct XrcQp {
    pub qpn: Qpn,
    pub events: Events,
    domain: Arc<Xrcd>,
    home: Arc<Peer>,
    /// The door as we last saw or set it.
    seen: Mutex<Door>,
    wire: Mutex<Wire>,
    object: ObjectId,
    /// Held by the creator.
    number: Option<Number>,
    _share: Share,
}

impl XrcQp {
    pub fn create(domain: Arc<Xrcd>) -> Result<Arc<XrcQp>> {
        let number = domain.context.node.numbers.take()?;
        XrcQp::hold(domain, number.qpn, Some(number))
    }

    pub fn open(domain: Arc<Xrcd>, qpn: Qpn) -> Result<Arc<XrcQp>> {
        XrcQp::hold(domain, qpn, None)
    }

    fn hold(domain: Arc<Xrcd>, qpn: Qpn, number: Option<Number>) -> Result<Arc<XrcQp>> {
        let node = domain.context.node.clone();
        let (share, object) = (node.quotas.qps.take(MAX_QP)?, node.objects.reserve()?);
        let home = node.peers.peer(qpn.node()).ok_or(Errno::INVAL)?;
        let slot = home.segment().slots.get(usize::from(qpn.index())).ok_or(Errno::INVAL)?;
        node.peers.service.call(&HoldQp {
            qpn: qpn.0,
            xrcd: domain.id,
            create: number.is_some().into(),
        })?;
        if number.is_some() {
            slot.set_door(Door::Closed);
        }
        let (events, seen) = (domain.context.events(), Mutex::new(slot.door()));
        let qp = Arc::new(XrcQp {
            qpn,
            events,
            domain,
            home,
            seen,
            wire: Mutex::default(),
            object,
            number,
            _share: share,
        });
        if qp.number.is_some() {
            let (kind, xrcd, object) = (QpType::XrcReceive as u8, qp.domain.id, qp.object.number);
            let record = SlotRecord { kind, xrcd, object, ..SlotRecord::new_zeroed() };
            qp.store(State::Reset, Attributes::new_zeroed(), record)?;
        }
        qp.object.open(&qp);
        node.xrc_qps.lock().push(Arc::downgrade(&qp));
        Ok(qp)
    }

    fn slot(&self) -> &Slot {
        &self.home.segment().slots[usize::from(self.qpn.index())]
    }

    fn load(&self) -> Result<(State, Attributes, SlotRecord)> {
        let shared =
            self.domain.context.node.peers.service.call(&QuerySharedQp { qpn: self.qpn.0 })?;
        let (stored, _) = Stored::read_from_prefix(&shared.attributes).or(Err(Errno::PROTO))?;
        let state =
            State::from_verbs(stored.state.into()).filter(|_| !self.slot().door().has_failed());
        let (record, _) = SlotRecord::read_from_prefix(&shared.record).or(Err(Errno::PROTO))?;
        Ok((state.unwrap_or(State::Error), stored.attributes, record))
    }

    /// Has the service keep the attributes and publish the record.
    fn store(&self, state: State, attributes: Attributes, record: SlotRecord) -> Result<()> {
        let context = &self.domain.context;
        let mut shared = SharedQp { qpn: self.qpn.0, ..SharedQp::new_zeroed() };
        let stored = Stored { state: state as u8, attributes };
        stored.write_to_prefix(&mut shared.attributes).or(Err(Errno::PROTO))?;
        attributes.publish(record).write_to_prefix(&mut shared.record).or(Err(Errno::PROTO))?;
        context.node.peers.service.call(&shared)?;
        self.slot().card.set_facts(card::facts(context, QpType::XrcReceive, state, &attributes));
        Ok(())
    }

    /// Senders set a mark in the QP's node, whichever node has the SRQ. Our own thread does their
    /// atomics on our SRQs.
    fn wait_for_senders(&self) {
        let (mut grace, own) =
            (Grace::of_senders(self.home.segment()), &self.domain.context.node.segment);
        grace.include(own, own.node);
        grace.wait();
    }

    pub fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
        let (context, slot, mut seen) = (&self.domain.context, self.slot(), self.seen.lock());
        let (from, attributes, record) = self.load()?;
        let (to, attributes) =
            attributes.modified(context, (QpType::XrcReceive, from), attr, mask)?;
        require(to != State::Sqd, Errno::INVAL)?;
        let life = record.life.wrapping_add((to == State::Rtr).into());
        self.store(to, attributes, SlotRecord { life, first_psn: attributes.rq_psn, ..record })?;
        match to {
            State::Rtr => slot.set_door(Door::Listening),
            State::Rts => _ = slot.move_door(Door::Listening, Door::Open),
            _ => {
                slot.set_door(Door::Closed);
                self.wait_for_senders();
                self.home.segment().call_attention(record.object);
            }
        }
        *seen = if to == State::Rtr {
            Door::Listening
        } else if to == State::Rts {
            Door::Open
        } else {
            Door::Closed
        };
        Ok(())
    }

    pub fn describe(&self) -> Result<ibv_qp_attr> {
        self.load().map(|(state, attributes, _)| attributes.describe(state))
    }

    pub fn close(self: &Arc<XrcQp>) {
        let node = &self.domain.context.node;
        node.xrc_qps.lock().retain(|qp| qp.as_ptr() != Arc::as_ptr(self));
        self.object.close(self, || node.waiting.remove(self));
    }
}

impl Drop for XrcQp {
    fn drop(&mut self) {
        // The service empties the slot when the last holder lets go.
        let peers = &self.domain.context.node.peers;
        if peers.service.call(&ReleaseQp { qpn: self.qpn.0 }).is_err() && self.number.is_some() {
            self.slot().record.clear();
        }
        self.wait_for_senders();
    }
}

impl Attend for XrcQp {
    fn attend(self: Arc<XrcQp>) {
        // Its holder changes the door, and may be waiting for a stopped sender.
        let Some(mut seen) = self.seen.try_lock() else {
            return self.domain.context.node.waiting.call_again(self.object.number);
        };
        let door = self.slot().door();
        if door == Door::Closed {
            // This gives back the receive of a message that was under way.
            self.wire.lock().engine = None;
        }
        let event = match std::mem::replace(&mut *seen, door) {
            Door::Listening if door == Door::Open => Some(IBV_EVENT_COMM_EST),
            seen => event_for(door).filter(|_| seen != door),
        };
        event.into_iter().for_each(|event| self.events.raise(event));
    }

    fn take_turn(&self) -> Status {
        let Some(mut wire) = self.wire.try_lock() else { return Status::Waiting };
        wire.engine.iter_mut().for_each(|engine| _ = engine.advance(None));
        let status = owing(wire.engine.as_deref());
        wire.listed = status != Status::Idle;
        status
    }

    fn take_packets(self: Arc<XrcQp>, qpn: Qpn, arrival: &Arrival) -> Option<()> {
        let (context, wire) = (&self.domain.context, &mut *self.wire.lock());
        let is_listening =
            qpn == self.qpn && matches!(self.slot().door(), Door::Listening | Door::Open);
        let (_, record) = self.slot().record.read::<SlotRecord>().ok().filter(|_| is_listening)?;
        if wire.made_for.is_none_or(|made_for| made_for.0 != record.life) {
            (wire.engine, wire.made_for) = (None, Some((record.life, self.load().ok()?.1)));
        }
        let engine = engine_for(
            &mut wire.engine,
            context,
            (QpType::XrcReceive, qpn),
            &wire.made_for?.1,
            Some(arrival),
        )?;
        engine.receive(arrival, None);
        engine.advance(None);
        if engine.owes() && !std::mem::replace(&mut wire.listed, true) {
            context.node.waiting.add(self.clone(), false);
            context.node.waiting.hurry();
        }
        Some(())
    }
}
