//! XRC domains and XRC receive QPs.
//!
//! Such a QP has no queues. It is a QP context in its creator's segment, which the service keeps
//! for as long as any process holds the QP, together with its attributes. Every holder may modify
//! it, and the oldest answers its packets.

use super::attributes::{Attributes, Transition};
use crate::engines::{Arrival, Status, roce};
use crate::objects::context::Context;
use crate::objects::hca::Hca;
use crate::runtime::{Object, ObjectId, OwnedQpn};
use parking_lot::Mutex;
use rustix::fd::BorrowedFd;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::command::{CloseXrcd, HoldQp, OpenXrcd, QuerySharedQp, ReleaseQp, SharedQp};
use softhca_core::{Events, Peer};
use softhca_os::wait_until;
use softhca_roce::Receiver;
use softhca_shm::{GracePeriod, QpContext, QpRecord, ResponderState, Shared};
use softhca_types::limits::MAX_QP;
use softhca_types::{Psn, QpPath, QpState, QpType, Qpn, Result, Share, because, plain, require};
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const KIND: QpType = QpType::XrcRecv;
/// How long a holder that lets go waits for the message that it is receiving.
const MESSAGE_WAIT: Duration = Duration::from_millis(100);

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
            context.hca.service().call_with_fds(&OpenXrcd { open_flags }, file.as_slice())?;
        Ok(Arc::new(Xrcd { context, id: found.id }))
    }
}

impl Drop for Xrcd {
    fn drop(&mut self) {
        let _ = self.context.hca.service().call(&CloseXrcd { id: self.id });
    }
}

plain! {
    /// What the service keeps for the holders.
    struct Stored { state: u8, attributes: Attributes }
}

#[derive(Default)]
struct Packets {
    /// With the generation of the QP that it was made for.
    engine: Option<(u32, Box<roce::Engine>)>,
    listed: bool,
    is_closed: bool,
}

/// One holder's reference to an XRC receive QP.
pub struct XrcQp {
    pub qpn: Qpn,
    pub events: Events,
    hca: Arc<Hca>,
    domain: Arc<Xrcd>,
    home: Arc<Peer>,
    context: Shared<QpContext>,
    /// The QP's generation and state, as of the last event. Held while the QP is modified.
    seen: Mutex<(u32, ResponderState)>,
    packets: Mutex<Packets>,
    object: ObjectId,
    /// Held by the creator.
    number: Option<OwnedQpn>,
    _share: Share,
}

impl XrcQp {
    /// Opens QP `qpn`, or else creates one.
    pub fn new(domain: Arc<Xrcd>, qpn: Option<Qpn>) -> Result<Arc<XrcQp>> {
        let (hca, events) = (domain.context.hca.clone(), domain.context.events());
        let number = qpn.is_none().then(|| hca.runtime.qpns.take()).transpose()?;
        let qpn = number.as_ref().map_or(qpn.unwrap_or_default(), |number| number.qpn);
        let (_share, object) = (hca.quotas.qps.take(MAX_QP)?, hca.runtime.objects.reserve()?);
        hca.runtime.scheduler.reserve(object.number);
        let missing = || because!(Errno::INVAL, "no XRC receive QP has the number {:#x}", qpn.0);
        let home = hca.fabric.peer(qpn.process()).map_err(|_| missing())?;
        let context = home.segment().qp_context(qpn).ok_or_else(missing)?;
        let hold = HoldQp { qpn, xrcd: domain.id, create: number.is_some().into() };
        hca.service().call(&hold).map_err(|errno| match errno {
            Errno::INVAL => missing(),
            Errno::ACCESS => because!(Errno::INVAL, "{qpn} belongs to another XRC domain"),
            errno => errno,
        })?;
        number.iter().for_each(|number| number.context.set_state(ResponderState::Closed));
        let (seen, packets) =
            (Mutex::new((context.generation(), context.state())), Mutex::default());
        let qp = Arc::new(XrcQp {
            qpn,
            events,
            hca,
            domain,
            home,
            context,
            seen,
            packets,
            object,
            number,
            _share,
        });
        if qp.number.is_some() {
            let record =
                QpRecord { xrcd: qp.domain.id, ..QpRecord::new(KIND as u8, 0, qp.object.number) };
            qp.store(QpState::Reset, Attributes::new_zeroed(), record)?;
        }
        qp.object.open(qp.clone());
        qp.hca.runtime.objects.xrc_handles.lock().entry(qpn).or_default().push(qp.object.number);
        Ok(qp)
    }

    fn load(&self) -> Result<(QpState, Attributes, QpRecord)> {
        let shared = self.hca.service().call(&QuerySharedQp { qpn: self.qpn })?;
        let (stored, _) = Stored::read_from_prefix(&shared.attributes).or(Err(Errno::PROTO))?;
        let state = QpState::from_repr(stored.state).filter(|_| !self.context.state().has_failed());
        Ok((
            state.unwrap_or(QpState::Error),
            stored.attributes,
            zerocopy::transmute!(shared.record),
        ))
    }

    /// Has the service keep the attributes and publish the record.
    fn store(&self, state: QpState, attributes: Attributes, record: QpRecord) -> Result<()> {
        let mut shared =
            SharedQp { qpn: self.qpn, attributes: [0; _], record: zerocopy::transmute!(record) };
        Stored { state: state as u8, attributes }
            .write_to_prefix(&mut shared.attributes)
            .or(Err(Errno::PROTO))?;
        self.hca.service().call(&shared)?;
        self.context.stats.set_facts(attributes.facts(&self.domain.context.port, KIND, state));
        Ok(())
    }

    /// Senders set a guard in the QP's process, whichever process has the SRQ. Our own thread does
    /// their atomics on our SRQs.
    fn wait_for_senders(&self) {
        let (mut grace, own) =
            (GracePeriod::of_senders(self.home.segment()), &self.hca.fabric.segment);
        grace.include(own, own.process);
        grace.wait();
    }

    pub fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<()> {
        let lock = || {
            let (locked, (state, attributes, record)) = (self.seen.lock(), self.load()?);
            Ok((locked, state, attributes, record))
        };
        let (_locked, change) = Transition::begin(&self.domain.context, KIND, (attr, mask), lock)?;
        require(change.to != QpState::Sqd, Errno::INVAL)?;
        self.store(change.to, change.attributes, change.record)?;
        change.admit_senders(KIND, &self.context);
        if !matches!(change.to, QpState::Rtr | QpState::Rts) {
            self.wait_for_senders();
            self.hca.fabric.notify_holders(Some(self.qpn));
        }
        Ok(())
    }

    pub fn describe(&self) -> Result<ibv_qp_attr> {
        self.load().map(|(state, attributes, _)| attributes.describe(state))
    }

    pub fn close(self: &Arc<XrcQp>) {
        // The next holder can only take over between messages.
        wait_until(MESSAGE_WAIT, || {
            let packets = &mut *self.packets.lock();
            packets.is_closed =
                !packets.engine.as_ref().is_some_and(|one| one.1.receiver.is_in_a_message());
            packets.is_closed
        });
        let (runtime, object) = (&self.hca.runtime, self.object.number);
        if let Entry::Occupied(mut handles) = runtime.objects.xrc_handles.lock().entry(self.qpn) {
            handles.get_mut().retain(|&other| other != object);
            handles.get().is_empty().then(|| handles.remove());
        }
        self.object.close(self);
    }

    /// An engine that goes on from where the last holder's stopped, if it is our turn.
    fn take_over(&self, sequence: u32) -> Option<Box<roce::Engine>> {
        let (fabric, qpn) = (&self.hca.fabric, self.qpn);
        (fabric.responder_of(qpn) == fabric.segment.process).then_some(())?;
        if sequence >> 24 != 0 {
            // Nobody can tell how much of that message was placed, or whether it completed.
            self.context.set_broken();
            let why = "the process that was receiving its message let go of it, or died";
            fabric.diag.log.error(format_args!("{qpn}: it has failed, as {why}"));
            fabric.notify_holders(Some(qpn));
            return None;
        }
        let path =
            QpPath { rq_psn: Psn::new(sequence), ..self.load().ok()?.1.path(KIND, qpn, false) };
        roce::Engine::new(&self.domain.context.port, &path, &self.home)
    }
}

impl Drop for XrcQp {
    fn drop(&mut self) {
        self.packets.get_mut().engine = None;
        // The service empties the context when the last holder lets go.
        if self.hca.service().call(&ReleaseQp { qpn: self.qpn }).is_err() && self.number.is_some() {
            self.context.record.clear();
        }
        self.wait_for_senders();
    }
}

impl Object for XrcQp {
    fn on_interrupt(self: Arc<XrcQp>) {
        // Its holder changes the state, and may be waiting for a stopped sender.
        let Some(mut seen) = self.seen.try_lock() else {
            return self.hca.runtime.scheduler.interrupt_again(self.object.number);
        };
        let found @ (_, state) = (self.context.generation(), self.context.state());
        if state == ResponderState::Closed {
            // This gives back the receive of a message that was under way.
            self.packets.lock().engine = None;
        }
        let is_established =
            state == ResponderState::Open && self.context.stats.facts().state == QpState::Rtr as u8;
        let event = state.event().or(is_established.then_some(IBV_EVENT_COMM_EST));
        let is_news = std::mem::replace(&mut *seen, found) != found;
        event.filter(|_| is_news).into_iter().for_each(|event| self.events.raise(event));
    }

    fn take_turn(&self) -> Status {
        let Some(mut packets) = self.packets.try_lock() else { return Status::Waiting };
        let status = packets
            .engine
            .as_mut()
            .map_or(Status::Idle, |(_, engine)| (engine.advance(None), engine.owed()).1);
        packets.listed = status != Status::Idle;
        status
    }

    fn take_packets(self: Arc<XrcQp>, qpn: Qpn, arrival: &Arrival) -> Option<()> {
        let (Packets { engine, listed, is_closed }, sequence) =
            (&mut *self.packets.lock(), &self.context.sequence);
        (qpn == self.qpn && !*is_closed && self.context.state().takes_requests()).then_some(())?;
        let (generation, ours) =
            (self.context.generation(), u32::from(self.hca.fabric.segment.process) << 24);
        let sequence_of = |receiver: &Receiver| {
            receiver.psn().get() | if receiver.is_in_a_message() { ours } else { 0 }
        };
        let before = sequence.load(SeqCst);
        engine.take_if(|(made_for, engine)| {
            (*made_for, sequence_of(&engine.receiver)) != (generation, before)
        });
        let (_, engine) = match engine {
            Some(engine) => engine,
            none => none.insert((generation, self.take_over(before)?)),
        };
        // Exchanges, as another holder may connect the QP anew.
        sequence.compare_exchange(before, before | ours, SeqCst, SeqCst).ok()?;
        let taken = engine.receive(arrival, None);
        let _ =
            sequence.compare_exchange(before | ours, sequence_of(&engine.receiver), SeqCst, SeqCst);
        engine.advance(None);
        if engine.owed() != Status::Idle && !std::mem::replace(listed, true) {
            self.hca.runtime.scheduler.add(self.object.number, false);
        }
        taken.map(drop)
    }
}
