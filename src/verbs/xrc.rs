//! XRC domains and XRC receive QPs.
//!
//! Such a QP has no queues. It is a slot in its creator's segment, which the service keeps for as
//! long as any process holds the QP, together with its attributes. Every holder may modify it,
//! and the oldest answers its packets.

use super::context::Context;
use super::events::Events;
use super::qp::Status;
use super::qp::attributes::Attributes;
use super::qp::states::State;
use super::qp::wire::{engine_for, owing};
use super::qp::{card, event_for};
use super::table::{Attend, Number, ObjectId, Share};
use crate::debug::reason::because;
use crate::debug::tell;
use crate::local::Directory;
use crate::queue::wqe::QpType;
use crate::responder::peer::Peer;
use crate::roce::engine::{Arrival, Engine};
use crate::shm::Qpn;
use crate::shm::marks::Grace;
use crate::shm::slot::{Door, Slot, SlotRecord};
use crate::sys::lock::Backoff;
use crate::sys::{Errno, Result, now, require};
use parking_lot::Mutex;
use rustix::fd::BorrowedFd;
use softhca_abi::*;
use softhca_control::command::{CloseXrcd, HoldQp, OpenXrcd, QuerySharedQp, ReleaseQp, SharedQp};
use softhca_control::debug::log::Level;
use softhca_control::limits::MAX_QP;
use softhca_control::plain;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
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

/// How long a holder that lets go waits for the message that it is receiving, in nanoseconds.
const MESSAGE_WAIT: u64 = 100_000_000;

#[derive(Default)]
struct Wire {
    engine: Option<Box<Engine>>,
    /// The life of the QP that the engine was made for, and its attributes then.
    made_for: Option<(u32, Attributes)>,
    listed: bool,
    is_closed: bool,
}

/// One holder's reference to an XRC receive QP.
pub struct XrcQp {
    pub qpn: Qpn,
    pub events: Events,
    domain: Arc<Xrcd>,
    home: Arc<Peer>,
    /// The QP's life and door, as of the last event. Held while the QP is modified.
    seen: Mutex<(u32, Door)>,
    wire: Mutex<Wire>,
    object: ObjectId,
    /// Held by the creator.
    number: Option<Number>,
    _share: Share,
}

/// The QP's life and door.
fn standing(slot: &Slot) -> (u32, Door) {
    (slot.record.last_written::<SlotRecord>().map_or(0, |record| record.life), slot.door())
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
        node.waiting.reserve(object.number);
        let missing = || because!(Errno::INVAL, "no XRC receive QP has the number {:#x}", qpn.0);
        let home = node.peers.peer(qpn.node()).ok_or_else(missing)?;
        let slot = home.segment().slots.get(usize::from(qpn.index())).ok_or_else(missing)?;
        let hold = HoldQp { qpn: qpn.0, xrcd: domain.id, create: number.is_some().into() };
        node.peers.service.call(&hold).map_err(|errno| match errno {
            Errno::INVAL => missing(),
            Errno::ACCESS => because!(Errno::INVAL, "{qpn} belongs to another XRC domain"),
            errno => errno,
        })?;
        if number.is_some() {
            slot.set_door(Door::Closed);
        }
        let (events, seen) = (domain.context.events(), Mutex::new(standing(slot)));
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
        node.objects.1.lock().entry(qpn).or_default().push(qp.object.number);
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
        let (context, slot, _alone) = (&self.domain.context, self.slot(), self.seen.lock());
        let (from, attributes, record) = self.load()?;
        let (to, attributes) =
            attributes.modified(context, (QpType::XrcReceive, from), attr, mask)?;
        require(to != State::Sqd, Errno::INVAL)?;
        let life = record.life.wrapping_add((to == State::Rtr).into());
        self.store(to, attributes, SlotRecord { life, first_psn: attributes.rq_psn, ..record })?;
        match to {
            State::Rtr => {
                slot.sequence.store(attributes.rq_psn, SeqCst);
                slot.set_door(Door::Listening);
            }
            State::Rts => _ = slot.move_door(Door::Listening, Door::Open),
            _ => {
                slot.set_door(Door::Closed);
                self.wait_for_senders();
                context.notify_holders(self.qpn);
            }
        }
        Ok(())
    }

    pub fn describe(&self) -> Result<ibv_qp_attr> {
        self.load().map(|(state, attributes, _)| attributes.describe(state))
    }

    pub fn close(self: &Arc<XrcQp>) {
        let (node, object) = (&self.domain.context.node, self.object.number);
        // The next holder can only take over between messages.
        let (deadline, mut backoff) = (now() + MESSAGE_WAIT, Backoff::default());
        loop {
            let mut wire = self.wire.lock();
            wire.is_closed =
                now() > deadline || !wire.engine.as_ref().is_some_and(|one| one.is_in_a_message());
            if wire.is_closed {
                break;
            }
            drop(wire);
            backoff.wait();
        }
        if let Entry::Occupied(mut handles) = node.objects.1.lock().entry(self.qpn) {
            handles.get_mut().retain(|&other| other != object);
            if handles.get().is_empty() {
                handles.remove();
            }
        }
        self.object.close(self, || node.waiting.remove(object));
    }

    /// Has the engine go on from where the last holder's stopped, if it is our turn.
    fn take_over(&self, wire: &mut Wire, life: u32, sequence: u32) -> Option<()> {
        let context = &self.domain.context;
        (context.responder_of(self.qpn) == context.node.segment.node).then_some(())?;
        if sequence >> 24 != 0 {
            // Nobody can tell how much of that message was placed, or whether it completed.
            let _ =
                [Door::Listening, Door::Open].map(|door| self.slot().move_door(door, Door::Broken));
            let why = "the process that was receiving its message let go of it, or died";
            tell(Level::Error, format_args!("{}: it has failed, as {why}", self.qpn));
            context.notify_holders(self.qpn);
            return None;
        }
        let attributes = Attributes { rq_psn: sequence, ..self.load().ok()?.1 };
        (wire.engine, wire.made_for) = (None, Some((life, attributes)));
        Some(())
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
        let (life, door) = standing(self.slot());
        if door == Door::Closed {
            // This gives back the receive of a message that was under way.
            let wire = &mut *self.wire.lock();
            (wire.engine, wire.made_for) = (None, None);
        }
        let event = match door {
            _ if std::mem::replace(&mut *seen, (life, door)) == (life, door) => None,
            Door::Open if self.slot().card.facts().state == State::Rtr as u8 => {
                Some(IBV_EVENT_COMM_EST)
            }
            _ => event_for(door),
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
        let (context, slot, wire) = (&self.domain.context, self.slot(), &mut *self.wire.lock());
        let (door, ours) = (slot.door(), u32::from(context.node.segment.node) << 24);
        let listens =
            qpn == self.qpn && !wire.is_closed && matches!(door, Door::Listening | Door::Open);
        let (_, record) = slot.record.read::<SlotRecord>().ok().filter(|_| listens)?;
        let sequence_of = |engine: &Engine| {
            engine.receive_psn() | if engine.is_in_a_message() { ours } else { 0 }
        };
        let before = slot.sequence.load(SeqCst);
        if wire.made_for.map(|made_for| made_for.0) != Some(record.life)
            || wire.engine.as_deref().map(sequence_of) != Some(before)
        {
            self.take_over(wire, record.life, before)?;
        }
        let (qp, attributes) = ((QpType::XrcReceive, qpn, &self.home), wire.made_for?.1);
        let engine = engine_for(&mut wire.engine, context, qp, &attributes, Some(arrival))?;
        // Exchanges, as another holder may connect the QP anew.
        slot.sequence.compare_exchange(before, before | ours, SeqCst, SeqCst).ok()?;
        engine.receive(arrival, None);
        let _ = slot.sequence.compare_exchange(before | ours, sequence_of(engine), SeqCst, SeqCst);
        engine.advance(None);
        if door == Door::Listening {
            context.notify_holders(qpn);
        }
        if engine.owes() && !std::mem::replace(&mut wire.listed, true) {
            context.node.waiting.add(self.object.number, self.clone(), false);
            context.node.waiting.hurry();
        }
        Some(())
    }
}
