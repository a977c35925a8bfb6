//! The connection manager's descriptors: the programs' sockets, the channels' pipes and one timer,
//! all behind one epoll descriptor. `softhca_control::cm` describes what passes over them.

mod captures;

use crate::device::Device;
use crate::port::Mad;
use crate::{interfaces, pipes};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::{SocketFlags, accept_with};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use softhca_cm::{Host, Local, Manager, Port};
use softhca_control::cm::{self, Reply, Request};
use softhca_control::{fabric, guest, socket};
use softhca_types::VERSION;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// Added to a channel's inode to make its epoll token. Other tokens are descriptors.
const CHANNEL: u64 = 1 << 63;
const NO_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

pub struct ConnectionManager {
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    listener: OwnedFd,
    timer: OwnedFd,
    /// When the timer will fire. That may be sooner than need be.
    alarm: Option<Instant>,
    sockets: HashMap<RawFd, (OwnedFd, libc::ucred)>,
    /// The process that opened each channel.
    openers: HashMap<u64, i32>,
    fabric: PathBuf,
    pipes: HashMap<u64, OwnedFd>,
    /// A folder with an empty file for each listener, since `ss` cannot show them.
    listeners: PathBuf,
    captures: captures::Captures,
    manager: Manager,
}

fn port_of(device: &Device) -> Port {
    Port {
        guid: device.guid,
        gids: device.gids.each_ref().map(|entry| entry.as_ref().map(|entry| entry.gid)),
        mtu: device.active_mtu() as u8,
        networked: device.is_networked(),
        active: device.is_active(),
        removed: device.history.removed != 0,
    }
}

impl ConnectionManager {
    pub fn new(fabric: &Path) -> io::Result<ConnectionManager> {
        let dir = fabric.join(cm::FOLDER);
        let _ = fs::remove_dir_all(&dir);
        fabric::make_private(&dir)?;
        let listeners = dir.join("listeners");
        fabric::make_private(&listeners)?;
        let ipv6_only = fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|text| text == b"1\n");
        let host = Host { ports: Vec::new(), router: interfaces::route, ipv6_only, is_root: false };
        let made = ConnectionManager {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            events: Vec::new(),
            listener: socket::listen(&dir)?,
            timer: time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK)?,
            alarm: None,
            sockets: HashMap::new(),
            openers: HashMap::new(),
            pipes: HashMap::new(),
            fabric: fabric.into(),
            listeners,
            captures: Default::default(),
            manager: Manager::new(host, Instant::now()),
        };
        made.watch(&made.listener)?;
        made.watch(&made.timer)?;
        Ok(made)
    }

    pub fn is_idle(&self) -> bool {
        self.sockets.is_empty() && self.pipes.is_empty()
    }

    /// Each id that a program has, with that program's process id.
    pub fn summaries(&self) -> impl Iterator<Item = (i32, softhca_cm::Summary)> {
        self.manager.summaries().filter_map(|id| Some((*self.openers.get(&id.channel)?, id)))
    }

    fn watch(&self, fd: &OwnedFd) -> Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(fd.as_raw_fd() as u64), EventFlags::IN)
    }

    fn accept(&mut self) -> Result<()> {
        let socket = accept_with(&self.listener, SocketFlags::NONBLOCK)?;
        let client = guest::admit(&self.fabric, socket.as_fd())?;
        self.watch(&socket)?;
        self.sockets.insert(socket.as_raw_fd(), (socket, client));
        Ok(())
    }

    fn open_channel(&mut self, mut fds: Vec<OwnedFd>, pid: i32) -> Result<()> {
        let (pipe, capture) = (fds.pop().ok_or(Errno::INVAL)?, fds.pop());
        let found = rustix::fs::fstat(&pipe)?;
        let (channel, is_pipe) = (found.st_ino, FileType::from_raw_mode(found.st_mode).is_fifo());
        if !is_pipe || !(1..CHANNEL).contains(&channel) || self.pipes.contains_key(&channel) {
            return Err(Errno::INVAL);
        }
        rustix::fs::fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        pipes::watch(&self.epoll, &pipe, CHANNEL | channel)?;
        self.pipes.insert(channel, pipe);
        self.openers.insert(channel, pid);
        self.manager.open_channel(channel);
        capture.into_iter().for_each(|file| self.captures.add(channel, file));
        Ok(())
    }

    fn close_channel(&mut self, channel: u64) {
        if let Some(pipe) = self.pipes.remove(&channel) {
            // A child that was forked at the wrong moment may hold this end too.
            let _ = epoll::delete(&self.epoll, pipe);
            self.openers.remove(&channel);
            self.manager.close_channel(channel);
        }
    }

    fn execute(&mut self, message: socket::Message, pid: i32) -> Result<Reply> {
        let parts = Request::read_from_prefix(message.body).ok();
        let (request, written) = parts.filter(|_| message.word == VERSION).ok_or(Errno::PROTO)?;
        let mut reply = Reply::new_zeroed();
        match request.action {
            Request::WRITE => return self.manager.execute(request, written),
            Request::OPEN => self.open_channel(message.fds, pid)?,
            Request::SILENCED => {
                self.manager.channels.silenced(request.channel)?;
                if self.manager.channels.is_stale(request.channel) {
                    reply.flags |= Reply::STALE;
                }
            }
            _ => return Err(Errno::PROTO),
        }
        Ok(reply)
    }

    fn answer(&mut self, fd: RawFd, devices: &[Device]) -> Result<()> {
        let mut buffer = [0; 4 + size_of::<Request>() + cm::MAX_WRITE_LEN];
        let &(ref socket, client) = self.sockets.get(&fd).ok_or(Errno::BADF)?;
        self.manager.host.is_root = client.uid == 0;
        let reply = match socket::receive(socket.as_fd(), &mut buffer) {
            Ok(message) => self.execute(message, client.pid),
            Err(Errno::AGAIN) => return Ok(()),
            Err(Errno::MFILE) => Err(Errno::MFILE),
            Err(errno) => return Err(errno),
        };
        // Before the reply, so that a command's events can be read as soon as it returns.
        self.settle(devices);
        let socket = self.sockets[&fd].0.as_fd();
        match reply {
            Ok(reply) => socket::send(socket, 0, reply.as_bytes(), &[]),
            Err(errno) => socket::refuse(socket, errno),
        }
    }

    /// Sends the messages, wakes the channels and sets the timer that the last step has called for.
    fn settle(&mut self, devices: &[Device]) {
        let now = Instant::now();
        self.manager.advance(now, |path, bytes| {
            let mad = || Mad::new(path.local.gid, path.remote, bytes);
            self.captures.sending(mad);
            if path.wired {
                devices[path.local.device].send_mad(&mad());
            }
        });
        // Only now, as a channel that closes has its last messages to send.
        self.captures.keep_for(|channel| self.pipes.contains_key(channel));
        self.manager.channels.ring(|channel, count| {
            let put =
                |pipe| (0..count).take_while(|_| rustix::io::write(pipe, &[0]).is_ok()).count();
            self.pipes.get(&channel).map_or(0, put)
        });
        for (name, listening) in self.manager.listener_changes.drain(..) {
            let file = self.listeners.join(name);
            let _ = if listening { fs::write(file, "") } else { fs::remove_file(file) };
        }
        if let Some(due) = self.manager.next_deadline()
            && self.alarm.is_none_or(|alarm| due < alarm)
            && let Ok(it_value) = (due - now).max(Duration::from_nanos(1)).try_into()
        {
            let once = Itimerspec { it_interval: NO_TIME, it_value };
            let set = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
            self.alarm = set.ok().map(|_| due);
        }
    }

    fn refresh(&mut self, devices: &[Device]) {
        self.manager.exchange.now = Instant::now();
        self.manager.set_ports(devices.iter().map(port_of).collect());
    }

    /// Does what is waiting. Call it when our descriptor is readable, or a device has changed.
    pub fn serve(&mut self, devices: &[Device]) {
        self.refresh(devices);
        let mut events = std::mem::take(&mut self.events);
        events.reserve(2 + self.sockets.len() + self.pipes.len());
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&NO_TIME));
        // Closed channels first: a command may come from a process that knows their ports are free.
        events.sort_by_key(|event| event.data.u64() & CHANNEL == 0);
        for event in events.drain(..) {
            let (token, fd) = (event.data.u64(), event.data.u64() as RawFd);
            if token & CHANNEL != 0 {
                if pipes::is_unread(&event) {
                    self.close_channel(token & !CHANNEL);
                }
            } else if fd == self.timer.as_raw_fd() {
                let _ = rustix::io::read(&self.timer, &mut [0; 8]);
                self.alarm = None;
            } else if fd == self.listener.as_raw_fd() {
                if let Err(Errno::MFILE | Errno::NFILE) = self.accept() {
                    std::thread::sleep(Duration::from_millis(10));
                }
            } else if self.answer(fd, devices).is_err() {
                self.sockets.remove(&fd);
            }
        }
        self.events = events;
        self.settle(devices);
    }

    /// Takes the datagrams that `device` has received on QP 1. Returns how many were not ours.
    pub fn receive(&mut self, devices: &[Device], device: usize, mads: &[Mad]) -> u64 {
        self.refresh(devices);
        let mut foreign = 0;
        for mad in mads {
            self.captures.received(mad);
            let local = Local { device, gid: mad.route.destination };
            let taken = self.manager.receive_bytes(local, mad.route.source, &mad.bytes());
            foreign += u64::from(!taken);
        }
        self.settle(devices);
        foreign
    }
}

impl AsFd for ConnectionManager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
