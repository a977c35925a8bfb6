//! The service's event loop: connections, their requests and their ends.

use super::Fabric;
use super::commands::{self, Session};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use softhca_control::command::MAX_MESSAGE_LEN;
use softhca_control::socket;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const IDLE_EXIT: Duration = Duration::from_secs(2);
const LISTENER: u64 = 0;
const INTERFACES: u64 = 1;
const CM: u64 = 2;
/// The first of the tokens of the devices' ports.
const PORTS: u64 = 3;
/// Added to a connection's token for its pidfd.
const DIED: u64 = 1 << 63;

struct Connection {
    socket: OwnedFd,
    /// A child of the client may keep the socket open, so the process itself is watched too.
    _process: Option<OwnedFd>,
    session: Session,
}

struct Server {
    epoll: OwnedFd,
    connections: BTreeMap<u64, Connection>,
    last_token: u64,
    fabric: Fabric,
}

impl Server {
    fn watch(&self, fd: impl AsFd, token: u64) -> Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(token), EventFlags::IN)
    }

    fn accept(&mut self, listener: &OwnedFd) -> Result<()> {
        let socket = accept_with(listener, SocketFlags::NONBLOCK)?;
        let pid = socket::peer_pid(socket.as_fd())?;
        let process = Pid::from_raw(pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        self.last_token += 1;
        self.watch(&socket, self.last_token)?;
        if let Some(process) = &process {
            self.watch(process, self.last_token | DIED)?;
        }
        let connection = Connection { socket, _process: process, session: Session::default() };
        self.connections.insert(self.last_token, connection);
        Ok(())
    }

    fn answer(&mut self, token: u64) -> Result<()> {
        let Some(Connection { socket, session, .. }) = self.connections.get_mut(&token) else {
            return Ok(());
        };
        let mut buffer = [0; MAX_MESSAGE_LEN];
        let reply = match socket::receive(socket.as_fd(), &mut buffer) {
            Ok(request) => commands::dispatch(&mut self.fabric, session, request),
            Err(Errno::AGAIN) => return Ok(()),
            Err(Errno::MFILE) => Err(Errno::MFILE),
            Err(errno) => return Err(errno),
        };
        match reply {
            Ok(reply) => {
                let fds: Vec<_> = reply.fds.iter().map(|fd| fd.as_fd()).collect();
                socket::send(socket.as_fd(), 0, &reply.body, &fds)
            }
            Err(errno) => socket::send(socket.as_fd(), errno.raw_os_error() as u32, &[], &[]),
        }
    }

    fn close(&mut self, token: u64) {
        if let Some(node) = self.connections.remove(&token).and_then(|gone| gone.session.node) {
            self.fabric.leave(node);
        }
    }
}

/// Serves until no client has been connected for a while.
pub fn serve(listener: &OwnedFd, fabric: Fabric) -> Result<()> {
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let ports = PORTS..PORTS + fabric.devices.len() as u64;
    let mut server = Server { epoll, connections: BTreeMap::new(), last_token: ports.end, fabric };
    server.watch(listener, LISTENER)?;
    server.watch(&server.fabric.cm, CM)?;
    server.fabric.watcher.iter().try_for_each(|watcher| server.watch(watcher, INTERFACES))?;
    for (token, device) in ports.clone().zip(&server.fabric.devices) {
        device.port.iter().try_for_each(|port| server.watch(port.own_socket(), token))?;
    }
    let mut busy_at = Instant::now();
    let mut events = Vec::with_capacity(256);
    loop {
        // Stray packets must not keep the service alive.
        let Some(left) = IDLE_EXIT.checked_sub(busy_at.elapsed()) else { return Ok(()) };
        let idle = server.connections.is_empty() && server.fabric.cm.is_idle();
        let timeout = Timespec::try_from(left).ok().filter(|_| idle);
        match epoll::wait(&server.epoll, spare_capacity(&mut events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
        if timeout.is_none() {
            busy_at = Instant::now();
        }
        // Departures first: a request may come from a process that has already seen them.
        let ended = |event: &epoll::Event| {
            event.data.u64() & DIED != 0 || { event.flags }.contains(EventFlags::HUP)
        };
        events.sort_by_key(|event| !ended(event));
        for event in events.drain(..) {
            match event.data.u64() {
                INTERFACES => server.fabric.follow_interfaces(),
                CM => server.fabric.cm.serve(&server.fabric.devices),
                token if ports.contains(&token) => server.fabric.receive((token - PORTS) as usize),
                LISTENER => {
                    busy_at = Instant::now();
                    if let Err(Errno::MFILE | Errno::NFILE) = server.accept(listener) {
                        std::thread::sleep(Duration::from_millis(10));
                    }
                }
                token if ended(&event) || server.answer(token).is_err() => {
                    server.close(token & !DIED)
                }
                _ => {}
            }
        }
    }
}
