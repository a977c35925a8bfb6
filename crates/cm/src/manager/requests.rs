//! Takes messages in, and leads each new request to its listener. A request is kept only if a
//! listener has room for it, or briefly and in a bounded list, so strangers cannot make the service
//! grow.

use super::connect::{datagram_parameters, take_offer, transport_codes};
use super::{Manager, UNREAD};
use crate::channels::{Event, Subject};
use crate::exchange::Handle;
use crate::host::Path;
use crate::ids::{Id, Stage};
use crate::mad::{Kind, Message, SENDER, reason, rej, req, sidr, status};
use softhca_abi::IBV_MTU_256;
use softhca_control::cm::abi::{EventType, Parameters};
use softhca_types::{Result, gid_of, require};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// qperf and perftest tell their peer to connect before they listen, and on hardware win the race.
/// A request is held while a channel or an id that is this new could still become its listener.
const NEW: Duration = Duration::from_secs(3);
const LONGEST_HOLD: Duration = Duration::from_secs(1);
const MAX_HELD: usize = 256;

/// A new request or lookup.
pub struct Arrival {
    path: Path,
    message: Message,
    /// When it is held no longer.
    pub deadline: Instant,
}

/// One of `mad::reason`.
type Reason = u16;

impl Manager {
    pub fn receive(&mut self, path: Path, message: &Message) {
        let sender = message.get(SENDER);
        let is_its = |held: &Arrival| held.path == path && held.message.get(SENDER) == sender;
        if message.kind == Kind::Rej {
            self.held.retain(|held| !is_its(held));
        }
        if !self.exchange.is_new(path, message) {
            if let Some((owner, outcome)) = self.exchange.receive(path, message) {
                self.report(owner, outcome, Some(message));
            }
        } else if (sender != 0 || message.kind != Kind::Req) && !self.held.iter().any(is_its) {
            let deadline = self.exchange.now + LONGEST_HOLD;
            self.consider(Arrival { path, message: *message, deadline });
        }
    }

    /// Admits a request, holds it or refuses it.
    pub fn consider(&mut self, arrival: Arrival) {
        let Arrival { path, message, deadline } = &arrival;
        let reason = match self.admit(*path, message) {
            Ok(true) => return,
            Ok(false) if self.exchange.now < *deadline && self.held.len() < MAX_HELD => {
                return self.held.push(arrival);
            }
            Ok(false) => reason::INVALID_SERVICE_ID,
            Err(reason) => reason,
        };
        let refusal = if message.kind == Kind::Req {
            Message::new(Kind::Rej).with(rej::REASON, reason)
        } else {
            let full = reason == reason::CONSUMER;
            Message::new(Kind::SidrRep)
                .with(sidr::STATUS, if full { status::REJECTED } else { status::UNSUPPORTED })
                .with(sidr::FOUND_SERVICE, message.get(sidr::SERVICE))
        };
        self.exchange.outbox.push_back((*path, refusal.answering(message)));
    }

    /// The listener, and the room left in its backlog. `None` if it may be about to appear.
    fn listener(&self, space: u16, address: SocketAddr) -> Result<Option<(Handle, u32)>, Reason> {
        let is_recent = |since| self.exchange.now < since + NEW;
        let mut expected = self.unused.values().any(|&since| is_recent(since));
        let claims = self.claims(space, address.port());
        for (handle, _) in claims.filter(|(_, claim)| claim.covers(address.ip())) {
            match self.ids[handle].stage {
                Stage::Listening(room) => return Ok(Some((handle, room))),
                Stage::Bound(since) => expected |= is_recent(since),
                _ => {}
            }
        }
        let newest = self.unbound.range(..=(space, self.exchange.now, Handle::MAX)).next_back();
        expected |= newest.is_some_and(|&(its, made, _)| its == space && is_recent(made));
        require(expected, reason::INVALID_SERVICE_ID).map(|()| None)
    }

    /// False if the request is early.
    fn admit(&mut self, path: Path, message: &Message) -> Result<bool, Reason> {
        let (space, from, to) = message.addresses().ok_or(reason::INVALID_SERVICE_ID)?;
        // Otherwise the network could reach a listener that is bound to loopback.
        if path.wired && (gid_of(to.ip()), gid_of(from.ip())) != (path.local.gid, path.remote) {
            return Err(reason::INVALID_GID);
        }
        let Some((listener, room)) = self.listener(space, to)? else { return Ok(false) };
        let (parent, mtu) = (&self.ids[listener], self.host.ports[path.local.device].mtu);
        let mut id = Id::new(UNREAD, 0, space, parent.qp_type, self.exchange.now);
        (id.source, id.destination) = (Some(to), Some(from));
        (id.local, id.path, id.terms) = (Some(path.local), Some(path), parent.terms);
        id.terms.mtu = mtu;

        let event = Event::new(listener, EventType::ConnectRequest, 0);
        let event = match message.kind {
            Kind::Req => event.with(self.take_request(&mut id, message)?),
            _ if id.qp_type.is_datagram() => event.with(datagram_parameters(message)),
            _ => return Err(reason::INVALID_TRANSPORT),
        };
        let room = room.checked_sub(1).ok_or(reason::CONSUMER)?;
        let child = self.add(id).map_err(|_| reason::CONSUMER)?;
        self.ids[listener].stage = Stage::Listening(room);
        self.ids[child].stage = Stage::Connecting(self.exchange.admit(child, path, message));
        self.post(Event { subject: Subject::Child(child), ..event });
        Ok(true)
    }

    fn take_request(&mut self, id: &mut Id, message: &Message) -> Result<Parameters, Reason> {
        let byte = |field| message.get(field) as u8;
        let asked = (byte(req::TRANSPORT), byte(req::EXTENDED_TRANSPORT));
        let responds = id.qp_type.traits().responder == id.qp_type;
        require(responds && transport_codes(id.qp_type) == Some(asked), reason::INVALID_TRANSPORT)?;
        let terms = &mut id.terms;
        require((IBV_MTU_256 as u8..=terms.mtu).contains(&byte(req::MTU)), reason::INVALID_MTU)?;
        terms.mtu = byte(req::MTU);
        terms.receive_psn = self.random_psn();
        terms.retry_count = byte(req::RETRY_COUNT);
        terms.flow_label = message.get(req::FLOW_LABEL) as u32;
        terms.ack_timeout.get_or_insert(byte(req::ACK_TIMEOUT));
        if terms.traffic_class == 0 {
            terms.traffic_class = byte(req::TRAFFIC_CLASS);
        }
        let theirs = take_offer(terms, message, &req::OFFER, message.qpn(req::OFFER.qpn));
        Ok(Parameters { retry_count: terms.retry_count, ..theirs })
    }
}
