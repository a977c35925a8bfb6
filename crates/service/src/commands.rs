//! The command table.

use crate::device::Device;
use crate::fabric::Fabric;
use rustix::fd::OwnedFd;
use rustix::io::{Errno, Result};
use softhca_control::command::{
    ALL_DEVICES, AddTag, CloseXrcd, Command, ConfMtu, DeviceReply, FindProcess, FindQp,
    FindResponder, FoundQp, GidTable, Group, Hello, HoldPipe, HoldQp, Join, Joined, LimitMtu,
    MAX_MESSAGE_LEN, MirrorDevice, NameQp, NotifyHolders, OpenPort, OpenXrcd, PortReply,
    PortSocket, QueryDevice, QueryGids, QueryGroup, QueryPort, QuerySharedQp, QueryStatus,
    QueryTraffic, ReleaseQp, ServeNetlink, SetMembership, SharedQp, Status, SwitchPorts, Traffic,
    WatchCounters, XrcdId,
};
use softhca_control::socket::Message;
use softhca_shm::{SWITCHABLE_DEVICES, notice};
use softhca_types::{VERSION, limits, require};
use std::rc::Rc;
use zerocopy::IntoBytes;

/// What the service knows of one connection.
pub struct Session {
    greeted: bool,
    pid: i32,
    pub process: Option<u8>,
}

impl Session {
    pub fn new(pid: i32) -> Session {
        Session { greeted: false, pid, process: None }
    }
}

pub struct Reply {
    pub body: Vec<u8>,
    pub fds: Vec<Rc<OwnedFd>>,
}

struct Call<'a> {
    fabric: &'a mut Fabric,
    session: &'a mut Session,
    received: Vec<OwnedFd>,
    reply_fds: Vec<Rc<OwnedFd>>,
}

impl Call<'_> {
    fn process(&self) -> Result<u8> {
        self.session.process.ok_or(Errno::NOTCONN)
    }

    fn device(&mut self, index: u32) -> Result<&mut Device> {
        self.fabric.devices.get_mut(index as usize).ok_or(Errno::NODEV)
    }

    fn one_or_all_devices(&mut self, index: u32) -> Result<&mut [Device]> {
        match index {
            ALL_DEVICES => Ok(&mut self.fabric.devices),
            _ => self.device(index).map(std::slice::from_mut),
        }
    }

    fn publish_ports_down(&self) {
        let down: Vec<_> =
            self.fabric.devices.iter().map(|device| device.is_switched_off).collect();
        self.fabric.processes.set_ports_down(&down);
    }
}

/// Answers one command, whose types give the sizes of its request and reply.
trait Handle: Command {
    fn handle(self, call: &mut Call) -> Result<Self::Reply>;
}

type Handler = fn(&mut Call, &[u8]) -> Result<Vec<u8>>;

const fn entry<C: Handle>() -> (u32, Handler) {
    assert!(size_of::<C>() + 4 < MAX_MESSAGE_LEN && size_of::<C::Reply>() + 4 < MAX_MESSAGE_LEN);
    (C::NUMBER, |call, body| {
        let request = C::read_from_bytes(body).map_err(|_| Errno::MSGSIZE)?;
        Ok(request.handle(call)?.as_bytes().to_vec())
    })
}

const TABLE: &[(u32, Handler)] = &[
    entry::<QueryDevice>(),
    entry::<QueryPort>(),
    entry::<Hello>(),
    entry::<Join>(),
    entry::<FindProcess>(),
    entry::<QueryGids>(),
    entry::<OpenXrcd>(),
    entry::<CloseXrcd>(),
    entry::<HoldQp>(),
    entry::<ReleaseQp>(),
    entry::<SetMembership>(),
    entry::<QueryGroup>(),
    entry::<QuerySharedQp>(),
    entry::<SharedQp>(),
    entry::<NotifyHolders>(),
    entry::<OpenPort>(),
    entry::<ConfMtu>(),
    entry::<QueryStatus>(),
    entry::<SwitchPorts>(),
    entry::<LimitMtu>(),
    entry::<HoldPipe>(),
    entry::<FindResponder>(),
    entry::<AddTag>(),
    entry::<QueryTraffic>(),
    entry::<WatchCounters>(),
    entry::<ServeNetlink>(),
    entry::<NameQp>(),
    entry::<FindQp>(),
    entry::<MirrorDevice>(),
];

pub fn dispatch(fabric: &mut Fabric, session: &mut Session, request: Message) -> Result<Reply> {
    if !session.greeted && request.word != Hello::NUMBER {
        return Err(Errno::PROTO);
    }
    let (_, handler) =
        TABLE.iter().find(|(number, _)| *number == request.word).ok_or(Errno::OPNOTSUPP)?;
    let mut call = Call { fabric, session, received: request.fds, reply_fds: Vec::new() };
    Ok(Reply { body: handler(&mut call, request.body)?, fds: call.reply_fds })
}

/// Sends a command from the service to itself.
pub fn issue<C: Command>(fabric: &mut Fabric, request: &C) -> Result<()> {
    let message = Message { word: C::NUMBER, body: request.as_bytes(), fds: Vec::new() };
    dispatch(fabric, &mut Session { greeted: true, ..Session::new(0) }, message).map(drop)
}

impl Handle for Hello {
    fn handle(self, call: &mut Call) -> Result<Hello> {
        call.session.greeted = self.version == VERSION;
        Ok(Hello { version: VERSION })
    }
}

impl Handle for QueryDevice {
    fn handle(self, call: &mut Call) -> Result<DeviceReply> {
        Ok(call.device(self.device)?.describe())
    }
}

impl Handle for QueryPort {
    fn handle(self, call: &mut Call) -> Result<PortReply> {
        require(self.port == u32::from(limits::PORT), Errno::INVAL)?;
        let counters = call.fabric.processes.total_counters();
        Ok(call.device(self.device)?.describe_port(&counters))
    }
}

impl Handle for QueryGids {
    fn handle(self, call: &mut Call) -> Result<GidTable> {
        let gids = &call.device(self.device)?.gids;
        Ok(GidTable {
            gids: gids.each_ref().map(|entry| entry.as_ref().map_or([0; 16], |entry| entry.gid)),
        })
    }
}

impl Handle for ConfMtu {
    fn handle(self, call: &mut Call) -> Result<()> {
        call.device(self.device)?.set_mtu(self.mtu);
        call.fabric.announce_devices();
        Ok(())
    }
}

impl Handle for SwitchPorts {
    fn handle(self, call: &mut Call) -> Result<()> {
        require(self.device == ALL_DEVICES || self.device < SWITCHABLE_DEVICES, Errno::RANGE)?;
        let devices = call.one_or_all_devices(self.device)?;
        devices.iter_mut().for_each(|device| device.switch(self.up != 0));
        call.publish_ports_down();
        call.fabric.announce_devices();
        Ok(())
    }
}

impl Handle for LimitMtu {
    fn handle(self, call: &mut Call) -> Result<()> {
        let devices = call.one_or_all_devices(self.device)?;
        devices.iter_mut().for_each(|device| device.mtu_limit = self.bytes);
        call.fabric.processes.announce_change(notice::PORT_CHANGED);
        Ok(())
    }
}

impl Handle for MirrorDevice {
    fn handle(self, call: &mut Call) -> Result<()> {
        let name = call.fabric.dir.file_name().unwrap_or_default().to_string_lossy();
        require(name.starts_with(softhca_control::fabric::MIRROR_PREFIX), Errno::PERM)?;
        call.one_or_all_devices(0)?.iter_mut().for_each(|device| device.mirror(&self));
        call.fabric.announce_devices();
        Ok(())
    }
}

impl Handle for OpenPort {
    fn handle(self, call: &mut Call) -> Result<PortSocket> {
        let process = call.process()?;
        let port = call.device(self.device)?.port.as_mut().ok_or(Errno::OPNOTSUPP)?;
        let (socket, interface) = (port.socket_for(process)?, port.place.interface);
        call.reply_fds.push(socket);
        Ok(PortSocket { interface })
    }
}

impl Handle for QueryStatus {
    fn handle(self, call: &mut Call) -> Result<Status> {
        let Fabric { processes, devices, .. } = &call.fabric;
        Ok(Status {
            counters: processes.total_counters(),
            devices: devices.len() as u32,
            processes: processes.count(),
        })
    }
}

impl Handle for AddTag {
    fn handle(self, call: &mut Call) -> Result<()> {
        let process = call.process()?;
        call.fabric.tags.add(process, self.tag);
        Ok(())
    }
}

impl Handle for QueryTraffic {
    fn handle(self, call: &mut Call) -> Result<Traffic> {
        Ok(Traffic { has_moved: call.fabric.tags.take(self.tag, &call.fabric.processes).into() })
    }
}

impl Handle for WatchCounters {
    fn handle(self, call: &mut Call) -> Result<()> {
        call.fabric.sysfs.watchers.add(call.session.pid);
        call.fabric.write_counters();
        Ok(())
    }
}

impl Handle for ServeNetlink {
    fn handle(self, call: &mut Call) -> Result<()> {
        call.fabric.netlink.add(call.received.pop().ok_or(Errno::BADF)?, self.port)
    }
}

impl Handle for Join {
    fn handle(self, call: &mut Call) -> Result<Joined> {
        if call.session.process.is_some() {
            return Err(Errno::ISCONN);
        }
        let (process, inbox) = call.fabric.processes.join()?;
        call.session.process = Some(process);
        FindProcess { process: process.into() }.handle(call)?;
        call.reply_fds.push(Rc::new(inbox));
        call.publish_ports_down();
        let devices = &call.fabric.devices;
        Ok(Joined {
            process: process.into(),
            devices: devices.len() as u32,
            networked: devices.iter().any(Device::is_networked).into(),
            efa: devices.iter().any(|device| device.model.is_efa()).into(),
        })
    }
}

impl Handle for FindProcess {
    fn handle(self, call: &mut Call) -> Result<()> {
        call.reply_fds = call.fabric.processes.get(self.process).ok_or(Errno::SRCH)?.fds.to_vec();
        Ok(())
    }
}

impl Handle for OpenXrcd {
    fn handle(self, call: &mut Call) -> Result<XrcdId> {
        let (process, file) = (call.process()?, call.received.pop());
        Ok(XrcdId { id: call.fabric.domains.open(process, file, self.open_flags)? })
    }
}

impl Handle for CloseXrcd {
    fn handle(self, call: &mut Call) -> Result<()> {
        let process = call.process()?;
        call.fabric.domains.close(process, self.id)
    }
}

impl Handle for HoldQp {
    fn handle(self, call: &mut Call) -> Result<()> {
        let process = call.process()?;
        call.fabric.domains.hold_qp(process, self.qpn, self.xrcd, self.create != 0)
    }
}

impl Handle for ReleaseQp {
    fn handle(self, call: &mut Call) -> Result<()> {
        let process = call.process()?;
        call.fabric.domains.release_qp(process, self.qpn)?;
        call.fabric.settle(&[self.qpn]);
        Ok(())
    }
}

impl Handle for FindResponder {
    fn handle(self, call: &mut Call) -> Result<FindProcess> {
        let heir = call.fabric.domains.moved.get(&self.qpn).copied();
        Ok(FindProcess { process: heir.unwrap_or(self.qpn.process()).into() })
    }
}

impl Handle for HoldPipe {
    fn handle(self, call: &mut Call) -> Result<()> {
        call.fabric.pipes.hold(call.received.pop().ok_or(Errno::BADF)?)
    }
}

impl Handle for QuerySharedQp {
    fn handle(self, call: &mut Call) -> Result<SharedQp> {
        Ok(call.fabric.domains.qp(self.qpn)?.stored)
    }
}

impl Handle for SharedQp {
    fn handle(self, call: &mut Call) -> Result<()> {
        let qp = call.fabric.domains.qp(self.qpn)?;
        call.fabric.processes.write_qp_record(self.qpn, &self.record)?;
        qp.stored = self;
        Ok(())
    }
}

impl Handle for NotifyHolders {
    fn handle(self, call: &mut Call) -> Result<()> {
        let holders = &call.fabric.domains.qp(self.qpn)?.holders;
        for process in holders.iter().filter_map(|&id| call.fabric.processes.get(id.into())) {
            process.notify(notice::XRC_CHANGED);
        }
        Ok(())
    }
}

impl Handle for SetMembership {
    fn handle(self, call: &mut Call) -> Result<()> {
        require(self.qpn.process() == call.process()?, Errno::PERM)?;
        call.fabric.groups.set(self.group, self.qpn, self.member != 0)?;
        call.fabric.processes.announce_change(0);
        Ok(())
    }
}

impl Handle for NameQp {
    fn handle(self, call: &mut Call) -> Result<()> {
        require(self.qpn.process() == call.process()?, Errno::PERM)?;
        call.fabric.names.set(self)
    }
}

impl Handle for FindQp {
    fn handle(self, call: &mut Call) -> Result<FoundQp> {
        let Fabric { devices, names, .. } = &call.fabric;
        let mut owners =
            devices.iter().enumerate().filter(|(_, device)| device.answers_to(self.gid));
        let qpn = owners.find_map(|(device, _)| names.find(device, self.job, self.name));
        Ok(FoundQp { qpn: qpn.ok_or(Errno::NOENT)? })
    }
}

impl Handle for QueryGroup {
    fn handle(self, call: &mut Call) -> Result<Group> {
        Ok(call.fabric.groups.members(&self.group))
    }
}
