//! Carries out librdmacm's commands, and does the simple ones.

use super::{Group, MAX_IDS, Manager};
use crate::channels::{Event, Subject};
use crate::exchange::Handle;
use crate::ids::{Id, Stage};
use crate::ports::{SPACE_IB, SPACE_IPOIB, SPACE_TCP, SPACE_UDP};
use softhca_control::cm::abi::{self, DatagramParameters, EventType, Query, Simple, Written};
use softhca_control::cm::{Reply, Request};
use softhca_types::{Errno, QpType, Qpn, Result, gid_of, is_multicast, require};
use std::net::SocketAddr;
use zerocopy::{FromZeros, IntoBytes};

fn given(address: abi::Address) -> Result<SocketAddr> {
    address.get()?.ok_or(Errno::INVAL)
}

fn respond(reply: &mut Reply, response: &[u8]) {
    reply.response[..response.len()].copy_from_slice(response);
    reply.response_len = response.len() as u32;
}

impl Manager {
    pub fn execute(&mut self, request: Request, bytes: &[u8]) -> Result<Reply> {
        let written = Written::parse(bytes)?;
        self.channels.get(request.channel)?;
        let mut reply = Reply::new_zeroed();
        let subject = match written.response {
            Some(_) => self.execute_with_response(request, &written, &mut reply)?,
            None => Some(self.execute_plain(request, &written, &mut reply)?),
        };
        if let Some(handle) = subject {
            reply.description = self.ids[handle].describe(handle, &self.host);
        }
        Ok(reply)
    }

    /// Returns the id that the command was about, if it still exists.
    fn execute_with_response(
        &mut self,
        Request { channel, operand, .. }: Request,
        written: &Written,
        reply: &mut Reply,
    ) -> Result<Option<Handle>> {
        let id = || written.read().map(|query: Query| query.id);
        let mut source = channel;
        let (subject, number) = match written.command {
            abi::GET_EVENT => {
                let event = self.next_event(channel)?;
                respond(reply, event.as_bytes());
                return Ok(Some(event.id as Handle));
            }
            abi::QUERY_ROUTE | abi::INIT_QP_ATTR => {
                let handle = self.handle(channel, id()?)?;
                respond(reply, self.ids[handle].describe(handle, &self.host).answer(written)?);
                return Ok(Some(handle));
            }
            abi::CREATE_ID => {
                let handle = self.create(channel, written.read()?)?;
                (Some(handle), handle as u32)
            }
            abi::DESTROY_ID => (None, self.destroy(self.handle(channel, id()?)?)),
            abi::MIGRATE_ID => {
                source = operand;
                self.channels.get(source)?;
                let handle = self.handle(source, id()?)?;
                self.migrate(handle, channel)?;
                (Some(handle), self.ids[handle].events_reported)
            }
            abi::JOIN_IP_MCAST => (None, self.join(channel, written.read()?)? as u32),
            abi::LEAVE_MCAST => (None, self.leave(channel, id()? as Handle)?),
            _ => return Err(Errno::NOSYS),
        };
        respond(reply, number.as_bytes());
        if self.channels.is_stale(source) {
            reply.flags |= Reply::STALE;
        }
        Ok(subject)
    }

    fn execute_plain(
        &mut self,
        Request { channel, operand, .. }: Request,
        written: &Written,
        reply: &mut Reply,
    ) -> Result<Handle> {
        /// Reads the command's struct, finds its id, and does the work.
        macro_rules! on_id {
            (|$handle:ident, $command:ident: $type:ty| $work:expr) => {{
                let $command: $type = written.read()?;
                let $handle = self.handle(channel, $command.id)?;
                $work.map(|()| $handle)
            }};
        }
        match written.command {
            abi::BIND_IP => on_id!(|id, bind: abi::Bind| self.bind(id, given(bind.address)?)),
            abi::LISTEN => on_id!(|id, listen: Simple| self.listen(id, listen.value)),
            abi::RESOLVE_IP => on_id!(|id, resolve: abi::Resolve| {
                let (source, destination) = (resolve.source.get()?, given(resolve.destination)?);
                let resolved = self.resolve_address(id, source, destination)?;
                if !resolved && !self.host.is_networked() {
                    reply.flags |= Reply::NEEDS_NETWORK;
                }
                Ok(())
            }),
            abi::RESOLVE_ROUTE => on_id!(|id, resolve: Simple| self.resolve_route(id)),
            abi::CONNECT => on_id!(|id, ask: abi::Connect| self.connect(id, &ask.parameters)),
            abi::ACCEPT => on_id!(|id, accept: abi::Accept| self.accept(id, &accept)),
            abi::REJECT => on_id!(|id, reject: abi::Reject| self.reject(id, &reject)),
            abi::NOTIFY => on_id!(|id, notify: Simple| self.notify(id, notify.value)),
            abi::SET_OPTION => {
                on_id!(|id, option: abi::SetOption| set_option(&mut self.ids[id], option, operand))
            }
            abi::WRITE_CM_EVENT => on_id!(|id, event: abi::WriteEvent| self.write_event(id, event)),
            abi::DISCONNECT => {
                let handle = self.handle(channel, written.read()?)?;
                self.exchange.disconnect(self.connection(handle)?);
                Ok(handle)
            }
            // librdmacm tries the AF_IB commands once, and then does without them.
            ..abi::WRITE_CM_EVENT => Err(Errno::NOSYS),
            _ => Err(Errno::INVAL),
        }
    }

    fn create(&mut self, channel: u64, create: abi::CreateId) -> Result<Handle> {
        let qp_type = match create.port_space {
            SPACE_TCP => QpType::Rc,
            SPACE_UDP | SPACE_IPOIB => QpType::Ud,
            SPACE_IB => QpType::standard(create.qp_type).ok_or(Errno::INVAL)?,
            _ => return Err(Errno::INVAL),
        };
        let (space, now) = (create.port_space, self.exchange.now);
        let handle = self.add(Id::new(channel, create.uid, space, qp_type, now))?;
        self.unbound.insert((space, now, handle));
        Ok(handle)
    }

    fn write_event(&mut self, handle: Handle, event: abi::WriteEvent) -> Result<()> {
        let mut allowed = [EventType::User, EventType::Internal].into_iter();
        let kind = allowed.find(|&kind| kind as u32 == event.event).ok_or(Errno::INVAL)?;
        self.post(Event::new(handle, kind, event.status).with(event.argument));
        Ok(())
    }

    /// On RoCE a group's GID is its IP address. librdmacm attaches the QP when it gets the event.
    fn join(&mut self, channel: u64, join: abi::Join) -> Result<Handle> {
        let (handle, ip) = (self.handle(channel, join.id)?, given(join.address)?.ip());
        let (id, gid) = (&mut self.ids[handle], gid_of(ip));
        let usable = matches!(id.stage, Stage::Bound(_) | Stage::AddressResolved);
        require(usable && id.qp_type.is_datagram() && is_multicast(&gid), Errno::INVAL)?;
        let address = id.address_vector(&self.host, gid).ok_or(Errno::INVAL)?;
        require(id.groups.iter().all(|&group| self.groups[group].gid != gid), Errno::ADDRINUSE)?;
        require(self.groups.len() < MAX_IDS, Errno::NOMEM)?;

        let group =
            self.groups.insert(Group { id: handle, uid: join.uid, gid, events_reported: 0 });
        id.groups.push(group);
        let (qpn, qkey) = (Qpn::MULTICAST, id.qkey);
        let found = DatagramParameters { qpn, qkey, address, ..DatagramParameters::new_zeroed() };
        let event = Event::new(handle, EventType::MulticastJoin, 0).with(found);
        self.post(Event { subject: Subject::Group(group), ..event });
        Ok(group)
    }

    fn leave(&mut self, channel: u64, group: Handle) -> Result<u32> {
        let handle = self.handle(channel, self.groups.get(group).ok_or(Errno::NOENT)?.id as u32)?;
        self.withdraw(handle, |subject| subject == Subject::Group(group));
        self.ids[handle].groups.retain(|&other| other != group);
        Ok(self.groups.remove(group).events_reported)
    }
}

fn set_option(id: &mut Id, option: abi::SetOption, value: u64) -> Result<()> {
    const TOS: (u32, u32) = (0, 0);
    const REUSE_ADDRESS: (u32, u32) = (0, 1);
    const ONE_FAMILY: (u32, u32) = (0, 2);
    const ACK_TIMEOUT: (u32, u32) = (0, 3);
    let stage = id.stage;
    match ((option.level, option.name), option.len) {
        (TOS, 1) => id.terms.traffic_class = value as u8,
        (REUSE_ADDRESS, 4) if matches!(stage, Stage::Idle(_)) => id.reuse_address = value != 0,
        (REUSE_ADDRESS, 4) if value != 0 && !matches!(stage, Stage::Listening(_)) => {
            id.reuse_address = true;
        }
        (ONE_FAMILY, 4) if matches!(stage, Stage::Idle(_) | Stage::Bound(_)) => {
            id.one_family = Some(value != 0);
        }
        (ACK_TIMEOUT, 1) if value < 32 && id.qp_type.is_reliable() && id.qp_type.traits().sends => {
            id.terms.ack_timeout = Some(value as u8);
        }
        (TOS | REUSE_ADDRESS | ONE_FAMILY | ACK_TIMEOUT, _) => return Err(Errno::INVAL),
        _ => return Err(Errno::NOSYS),
    }
    Ok(())
}
