//! Turns the program's connect, accept and reject into messages, and the outcomes into events.

use super::Manager;
use crate::channels::Event;
use crate::exchange::{Handle, Name, Outcome, RESPONSE_TIMEOUT, RETRIES};
use crate::ids::{HOP_LIMIT, Stage, Terms};
use crate::mad::{Kind, Message, Offer, reason, rej, rep, req, sidr, status};
use softhca_abi::IBV_EVENT_COMM_EST;
use softhca_control::cm::abi::{self, DatagramParameters, EventType, Parameters};
use softhca_types::limits::{ACK_DELAY, PKEYS};
use softhca_types::{Errno, Psn, QpType, Qpn, Result, Transport, require};
use zerocopy::FromZeros;

const MAX_RETRY_COUNT: u8 = 7;
/// RoCE has no LIDs, and names the permissive one at both ends.
const NO_LIDS: u32 = u32::MAX;

/// The transport and the extended transport that a REQ names for a connection of this type.
pub fn transport_codes(kind: QpType) -> Option<(u8, u8)> {
    match kind.traits().transport {
        Transport::Rc => Some((0, 0)),
        Transport::Uc => Some((1, 0)),
        Transport::Xrc => Some((3, 1)),
        Transport::Ud | Transport::Unconnected => None,
    }
}

fn with_data(message: Message, data: &[u8; 256], len: u8) -> Result<Message> {
    message.with_data(&data[..len.into()]).ok_or(Errno::INVAL)
}

/// The whole private data field is reported, however much of it the sender used.
fn data_of(message: &Message) -> ([u8; 256], u8) {
    let (mut data, len) = ([0; 256], message.data().len());
    data[..len].copy_from_slice(message.data());
    (data, len as u8)
}

pub fn datagram_parameters(message: &Message) -> DatagramParameters {
    let (data, data_len) = data_of(message);
    DatagramParameters { data, data_len, ..DatagramParameters::new_zeroed() }
}

/// Takes the peer's offer into `terms`, and returns it as the program sees it. What the peer will
/// initiate is what this end must respond to.
pub fn take_offer(terms: &mut Terms, message: &Message, offer: &Offer, qpn: Qpn) -> Parameters {
    let byte = |field| message.get(field) as u8;
    terms.peer = Some((qpn, Psn::new(message.get(offer.psn))));
    terms.responder_resources = byte(offer.initiator_depth);
    terms.initiator_depth = byte(offer.responder_resources);
    terms.rnr_retry_count = byte(offer.rnr_retry_count);
    let (data, data_len) = data_of(message);
    Parameters {
        qpn,
        data,
        data_len,
        srq: byte(offer.srq),
        responder_resources: terms.responder_resources,
        initiator_depth: terms.initiator_depth,
        flow_control: byte(offer.flow_control),
        rnr_retry_count: terms.rnr_retry_count,
        ..Parameters::new_zeroed()
    }
}

impl Manager {
    pub fn connection(&self, handle: Handle) -> Result<Name> {
        match self.ids[handle].stage {
            Stage::Connecting(name) => Ok(self.exchange.current(name, handle)),
            _ => Err(Errno::INVAL),
        }
    }

    fn offer(&self, handle: Handle, kind: Kind, ours: &Parameters) -> Result<Message> {
        let id = &self.ids[handle];
        let offer = if kind == Kind::Req { &req::OFFER } else { &rep::OFFER };
        let guid = self.host.ports[id.local.ok_or(Errno::INVAL)?.device].guid;
        let message = Message::new(kind)
            .with(offer.guid, u64::from_be_bytes(guid))
            .with(if id.qp_type == QpType::XrcRecv { rep::XRC_QPN } else { offer.qpn }, ours.qpn.0)
            .with(offer.psn, id.terms.receive_psn.get())
            .with(offer.responder_resources, ours.responder_resources)
            .with(offer.initiator_depth, ours.initiator_depth)
            .with(offer.flow_control, ours.flow_control != 0)
            .with(offer.rnr_retry_count, ours.rnr_retry_count.min(MAX_RETRY_COUNT))
            .with(offer.srq, ours.srq != 0);
        with_data(message, &ours.data, ours.data_len)
    }

    fn request(&mut self, handle: Handle, ours: &Parameters) -> Result<Message> {
        let psn = self.random_psn();
        let id = &mut self.ids[handle];
        let codes = transport_codes(id.qp_type).filter(|_| id.qp_type.traits().sends);
        let ((transport, extended), path) = codes.zip(id.path).ok_or(Errno::INVAL)?;
        id.terms.receive_psn = psn;
        id.terms.responder_resources = ours.responder_resources;
        id.terms.retry_count = ours.retry_count.min(MAX_RETRY_COUNT);
        let terms = id.terms;
        Ok((self.offer(handle, Kind::Req, ours)?)
            .with(req::TRANSPORT, transport)
            .with(req::EXTENDED_TRANSPORT, extended)
            .with(req::REMOTE_TIMEOUT, RESPONSE_TIMEOUT)
            .with(req::LOCAL_TIMEOUT, RESPONSE_TIMEOUT)
            .with(req::CM_RETRIES, RETRIES)
            .with(req::RETRY_COUNT, terms.retry_count)
            .with(req::PKEY, PKEYS[0])
            .with(req::MTU, terms.mtu)
            .with(req::LIDS, NO_LIDS)
            .with(req::TRAFFIC_CLASS, terms.traffic_class)
            .with(req::HOP_LIMIT, HOP_LIMIT)
            .with(req::ACK_TIMEOUT, terms.ack_timeout())
            .with_gids(path.local.gid, path.remote))
    }

    pub fn random_psn(&mut self) -> Psn {
        Psn::new(self.exchange.random())
    }

    pub fn connect(&mut self, handle: Handle, ours: &Parameters) -> Result<()> {
        let id = &self.ids[handle];
        require(id.stage == Stage::RouteResolved && ours.valid != 0, Errno::INVAL)?;
        let (space, (path, (from, to))) =
            (id.space, id.path.zip(id.source.zip(id.destination)).ok_or(Errno::INVAL)?);
        let message = if id.qp_type.is_datagram() {
            let lookup = Message::new(Kind::SidrReq).with(sidr::PKEY, PKEYS[0]);
            with_data(lookup, &ours.data, ours.data_len)?
        } else {
            self.request(handle, ours)?
        };
        let name = self.exchange.open(handle, path, message.with_addresses(space, from, to));
        let id = &mut self.ids[handle];
        (id.stage, id.qpn) = (Stage::Connecting(name), ours.qpn);
        Ok(())
    }

    fn lookup_answer(&self, handle: Handle, status: u8) -> Message {
        let id = &self.ids[handle];
        let port = id.source.map_or(0, |source| source.port());
        let service = u32::from(id.space) << 16 | u32::from(port);
        Message::new(Kind::SidrRep).with(sidr::STATUS, status).with(sidr::FOUND_SERVICE, service)
    }

    /// Without parameters, this is the active end saying that its QP is ready.
    pub fn accept(&mut self, handle: Handle, accept: &abi::Accept) -> Result<()> {
        let (name, ours) = (self.connection(handle)?, &accept.parameters);
        if ours.valid == 0 {
            return self.exchange.answer(name, Message::new(Kind::Rtu));
        }
        let qkey = if ours.qkey == 0 { self.ids[handle].qkey } else { ours.qkey };
        let message = if self.ids[handle].qp_type.is_datagram() {
            let found = self.lookup_answer(handle, status::FOUND);
            let found = found.with(sidr::QPN, ours.qpn.0).with(sidr::QKEY, qkey);
            with_data(found, &ours.data, ours.data_len)?
        } else {
            self.offer(handle, Kind::Rep, ours)?.with(rep::ACK_DELAY, ACK_DELAY)
        };
        self.exchange.answer(name, message)?;
        let id = &mut self.ids[handle];
        (id.uid, id.qkey, id.qpn) = (accept.uid, qkey, ours.qpn);
        id.terms.responder_resources = ours.responder_resources;
        id.terms.initiator_depth = ours.initiator_depth;
        Ok(())
    }

    pub fn reject(&mut self, handle: Handle, reject: &abi::Reject) -> Result<()> {
        let reason = match reject.reason.into() {
            0 | reason::CONSUMER => reason::CONSUMER,
            reason::VENDOR_OPTION => reason::VENDOR_OPTION,
            _ => return Err(Errno::INVAL),
        };
        let message = if self.ids[handle].qp_type.is_datagram() {
            self.lookup_answer(handle, status::REJECTED)
        } else {
            Message::new(Kind::Rej).with(rej::REASON, reason)
        };
        let message = with_data(message, &reject.data, reject.data_len)?;
        self.exchange.answer(self.connection(handle)?, message)
    }

    pub fn notify(&mut self, handle: Handle, event: u32) -> Result<()> {
        require(event == IBV_EVENT_COMM_EST, Errno::INVAL)?;
        self.exchange.establish(self.connection(handle)?)?;
        self.report(handle, Outcome::Established, None);
        Ok(())
    }

    fn answered(&mut self, handle: Handle, message: &Message) -> Event {
        let id = &mut self.ids[handle];
        match message.kind {
            Kind::Rep => {
                let theirs = take_offer(&mut id.terms, message, &rep::OFFER, message.replied_qpn());
                Event::new(handle, EventType::ConnectResponse, 0).with(theirs)
            }
            Kind::SidrRep => {
                let mut theirs = datagram_parameters(message);
                let status = message.get(sidr::STATUS) as u8;
                if status != status::FOUND {
                    return Event::new(handle, EventType::Unreachable, status.into()).with(theirs);
                }
                let address = id.path.and_then(|path| id.address_vector(&self.host, path.remote));
                let Some(address) = address else {
                    return Event::failure(handle, EventType::AddrError, Errno::ADDRNOTAVAIL);
                };
                theirs.address = address;
                theirs.qpn = message.qpn(sidr::QPN);
                theirs.qkey = message.get(sidr::QKEY) as u32;
                Event::new(handle, EventType::Established, 0).with(theirs)
            }
            _ => {
                let (data, data_len) = data_of(message);
                Event::new(handle, EventType::Rejected, message.get(rej::REASON) as i32)
                    .with(Parameters { data, data_len, ..Parameters::new_zeroed() })
            }
        }
    }

    pub fn report(&mut self, handle: Handle, outcome: Outcome, message: Option<&Message>) {
        let timed_out = |kind| Event::failure(handle, kind, Errno::TIMEDOUT);
        let event = match (outcome, message) {
            (Outcome::Answered, Some(message)) => self.answered(handle, message),
            (Outcome::Answered | Outcome::Unreachable, _) => timed_out(EventType::Unreachable),
            (Outcome::Established, _) => Event::new(handle, EventType::Established, 0),
            (Outcome::Disconnected, _) => Event::new(handle, EventType::Disconnected, 0),
            (Outcome::DisconnectTimedOut, _) => timed_out(EventType::Disconnected),
            (Outcome::TimewaitOver, _) => Event::new(handle, EventType::TimewaitExit, 0),
        };
        self.post(event);
    }
}
