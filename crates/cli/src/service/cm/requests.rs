//! Takes messages in, and leads each new request to its listener. A request is kept only if a
//! listener has room for it, so strangers cannot make the service grow.

use super::channels::{Event, Subject};
use super::connect::{TRANSPORTS, datagram_parameters, take_offer};
use super::host::{Path, gid_of};
use super::ids::{Handle, Id, Stage};
use super::mad::{Kind, Message, SENDER, reason, rej, req, sidr, status};
use super::manager::{Manager, UNREAD};
use softhca_abi::{IBV_MTU_256, IBV_QPT_UD};
use softhca_control::cm::abi::{EventType, Parameters};
use std::net::SocketAddr;
use std::time::Duration;

/// qperf and perftest tell their peer to connect before they listen, and on hardware win the race.
/// While an id this new could still become the listener, a request is left to be sent again.
const LISTEN_GRACE: Duration = Duration::from_secs(1);

/// Why a request is turned away, or `None` to ignore it.
type Refusal = Option<u16>;

impl Manager {
    pub fn receive(&mut self, path: Path, message: &Message) {
        if !self.exchange.is_new(path, message) {
            if let Some((owner, outcome)) = self.exchange.receive(path, message) {
                self.report(owner, outcome, Some(message));
            }
        } else if let Err(Some(reason)) = self.admit(path, message) {
            let refusal = match message.kind {
                Kind::Req => Message::new(Kind::Rej).with(rej::REASON, reason),
                _ => {
                    let full = reason == reason::CONSUMER;
                    Message::new(Kind::SidrRep)
                        .with(
                            sidr::STATUS,
                            if full { status::REJECTED } else { status::UNSUPPORTED },
                        )
                        .with(sidr::FOUND_SERVICE, message.get(sidr::SERVICE))
                }
            };
            self.exchange.outbox.push_back((path, refusal.answering(message)));
        }
    }

    /// The listener, and the room left in its backlog.
    fn listener(&self, space: u16, address: SocketAddr) -> Result<(Handle, u32), Refusal> {
        let is_recent = |since| self.exchange.now < since + LISTEN_GRACE;
        let mut expected = false;
        for handle in self.ports.holders(space, address.port(), address.ip()) {
            match self.ids[handle].stage {
                Stage::Listening(room) => return Ok((handle, room)),
                Stage::Bound(since) => expected |= is_recent(since),
                _ => {}
            }
        }
        expected |= (self.unbound.iter())
            .any(|(&handle, &since)| self.ids[handle].space == space && is_recent(since));
        Err((!expected).then_some(reason::INVALID_SERVICE_ID))
    }

    fn admit(&mut self, path: Path, message: &Message) -> Result<(), Refusal> {
        if message.get(SENDER) == 0 && message.kind == Kind::Req {
            return Err(None);
        }
        let (space, from, to) = message.addresses().ok_or(reason::INVALID_SERVICE_ID)?;
        // Otherwise the network could reach a listener that is bound to loopback.
        if path.wired && (gid_of(to.ip()), gid_of(from.ip())) != (path.local.gid, path.remote) {
            return Err(Some(reason::INVALID_GID));
        }
        let (listener, room) = self.listener(space, to)?;
        let (parent, mtu) = (&self.ids[listener], self.host.ports[path.local.device].mtu);
        let mut id = Id::new(UNREAD, 0, space, parent.qp_type);
        (id.source, id.destination) = (Some(to), Some(from));
        (id.local, id.path, id.terms) = (Some(path.local), Some(path), parent.terms);
        id.terms.mtu = mtu;

        let event = Event::new(listener, EventType::ConnectRequest, 0);
        let event = match message.kind {
            Kind::Req => event.with(self.take_request(&mut id, message)?),
            _ if id.qp_type == IBV_QPT_UD => event.with(datagram_parameters(message)),
            _ => return Err(Some(reason::INVALID_TRANSPORT)),
        };
        let room = room.checked_sub(1).ok_or(reason::CONSUMER)?;
        let child = self.add(id).map_err(|_| reason::CONSUMER)?;
        self.ids[listener].stage = Stage::Listening(room);
        self.ids[child].stage = Stage::Connecting(self.exchange.admit(child, path, message));
        self.post(Event { subject: Subject::Child(child), ..event });
        Ok(())
    }

    fn take_request(&mut self, id: &mut Id, message: &Message) -> Result<Parameters, Refusal> {
        let byte = |field| message.get(field) as u8;
        let asked = (byte(req::TRANSPORT), byte(req::EXTENDED_TRANSPORT));
        if !TRANSPORTS.iter().any(|&(code, _, passive)| code == asked && passive == id.qp_type) {
            return Err(Some(reason::INVALID_TRANSPORT));
        }
        let terms = &mut id.terms;
        if !(IBV_MTU_256 as u8..=terms.mtu).contains(&byte(req::MTU)) {
            return Err(Some(reason::INVALID_MTU));
        }
        terms.mtu = byte(req::MTU);
        terms.receive_psn = self.random_psn();
        terms.retry_count = byte(req::RETRY_COUNT);
        terms.flow_label = message.get(req::FLOW_LABEL) as u32;
        terms.ack_timeout.get_or_insert(byte(req::ACK_TIMEOUT));
        if terms.traffic_class == 0 {
            terms.traffic_class = byte(req::TRAFFIC_CLASS);
        }
        let theirs = take_offer(terms, message, &req::OFFER, message.get(req::OFFER.qpn) as u32);
        Ok(Parameters { retry_count: terms.retry_count, ..theirs })
    }
}
