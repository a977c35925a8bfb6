//! The service's event loop: connections, their requests and their ends.

use crate::commands::{self, Session};
use crate::fabric::Fabric;
use crate::{interfaces, nldev};
use anyhow::Context;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, Result};
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use softhca_control::command::{ConfMtu, MAX_MESSAGE_LEN};
use softhca_control::{cm, fabric, guest, socket, view};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

const IDLE_EXIT: Duration = Duration::from_secs(2);
/// How often we try again to follow the interfaces, while we lack descriptors or space.
const RETRY: Duration = Duration::from_millis(200);
/// How often we look whether a leaving process has stopped.
const SEE_OFF: Duration = Duration::from_millis(10);
const SOCKET_FOLDERS: [&str; 2] = ["", cm::FOLDER];
const LISTENER: u64 = 0;
const INTERFACES: u64 = 1;
const CM: u64 = 2;
const PIPES: u64 = 3;
const NETLINK: u64 = 4;
const STOP: u64 = 5;
/// The first of the tokens of the devices' ports.
const PORTS: u64 = 6;
/// Added to a connection's token for its pidfd.
const DIED: u64 = 1 << 63;

/// A service that is listening.
pub struct Service {
    lock: File,
    listener: OwnedFd,
    fabric: Fabric,
}

impl Service {
    /// `None` if the fabric in `dir` already has a service.
    pub fn bind(dir: &Path) -> anyhow::Result<Option<Service>> {
        fabric::check_private(dir)?;
        let lock = File::options().create(true).append(true).open(dir.join("lock"))?;
        match flock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => return Ok(None),
            result => result.context("cannot lock the fabric")?,
        }
        let fabric = Fabric::new(dir)?;
        let _ = fs::remove_file(dir.join(socket::FILE_NAME));
        let listener = socket::listen(dir).context("cannot make the service's socket")?;
        // Where that cannot be done, the fabric's own user is still served.
        let _ = SOCKET_FOLDERS.iter().try_for_each(|folder| guest::share_socket(dir, folder));
        Ok(Some(Service { lock, listener, fabric }))
    }

    /// Serves until no client has been connected for a while.
    pub fn run(self) -> anyhow::Result<()> {
        self.run_until(None)
    }

    /// With a descriptor, serves until that can be read, with clients or without.
    pub fn run_until(self, stop: Option<BorrowedFd>) -> anyhow::Result<()> {
        let Service { mut lock, listener, fabric } = self;
        let dir = fabric.dir.clone();
        // This is only for people to read, so a full folder is no reason to stop.
        let _ = lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id()));
        let outcome = serve(&listener, fabric, stop);
        // The lock is still ours, so this cannot be the next service's socket.
        for dir in [dir.join(view::FOLDER), dir] {
            for folder in SOCKET_FOLDERS {
                let _ = fs::remove_file(dir.join(folder).join(socket::FILE_NAME));
            }
        }
        let _ = lock.set_len(0);
        Ok(outcome?)
    }
}

struct Connection {
    socket: OwnedFd,
    /// A child of the client may keep the socket open, so the process itself is watched too.
    _process: Option<OwnedFd>,
    pid: i32,
    session: Session,
    /// It has the spare descriptor, and is only told that there are none.
    refused: bool,
}

struct Server {
    epoll: OwnedFd,
    connections: BTreeMap<u64, Connection>,
    last_token: u64,
    /// Given up to accept a client when we are out of descriptors, who would otherwise wait.
    spare: Option<OwnedFd>,
    /// Processes whose programs have closed our socket and may still be copying, with their
    /// processes.
    leaving: Vec<(u8, i32)>,
    fabric: Fabric,
}

impl Server {
    fn watch(&self, fd: impl AsFd, token: u64) -> Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(token), EventFlags::IN)
    }

    fn keep_spare(&mut self) {
        self.spare = self.spare.take().or_else(|| eventfd(0, EventfdFlags::empty()).ok());
    }

    fn accept(&mut self, listener: &OwnedFd) -> Result<()> {
        self.keep_spare();
        let accept = || accept_with(listener, SocketFlags::NONBLOCK);
        let (socket, refused) = match accept() {
            Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => (accept()?, true),
            socket => (socket?, false),
        };
        let pid = guest::admit(&self.fabric.dir, socket.as_fd())?.pid;
        let process = Pid::from_raw(pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        self.last_token += 1;
        self.watch(&socket, self.last_token)?;
        if let Some(process) = &process {
            self.watch(process, self.last_token | DIED)?;
        }
        let connection =
            Connection { socket, _process: process, pid, session: Session::new(pid), refused };
        self.connections.insert(self.last_token, connection);
        Ok(())
    }

    fn answer(&mut self, token: u64) -> Result<()> {
        let Some(Connection { socket, session, refused, .. }) = self.connections.get_mut(&token)
        else {
            return Ok(());
        };
        let mut buffer = [0; MAX_MESSAGE_LEN];
        let reply = match socket::receive(socket.as_fd(), &mut buffer) {
            Ok(_) if *refused => Err(Errno::MFILE),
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
            Err(errno) => socket::refuse(socket.as_fd(), errno),
        }
    }

    fn close(&mut self, token: u64) {
        let gone = self.connections.remove(&token);
        self.leaving.extend(gone.and_then(|gone| Some((gone.session.process?, gone.pid))));
        self.see_off();
        self.keep_spare();
    }

    /// Lets go of the leaving processes that have stopped. The others are woken, as nobody else
    /// can.
    fn see_off(&mut self) {
        self.leaving.retain(|&(id, pid)| {
            let alive =
                self.fabric.processes.get(id.into()).filter(|process| process.is_alive_in(pid));
            let stays = alive.inspect(|process| process.notify(0)).is_some();
            if !stays {
                self.fabric.leave(id);
            }
            stays
        });
    }
}

impl Fabric {
    /// Brings the devices into line with their interfaces.
    fn follow_interfaces(&mut self) {
        self.watcher.iter().for_each(interfaces::drain);
        let mut changed = std::mem::replace(&mut self.is_behind, true);
        let Ok(addresses) = interfaces::addresses() else { return };
        self.is_behind = false;
        for index in 0..self.devices.len() {
            let device = &mut self.devices[index];
            let (before, Ok(link)) = (device.history, device.link()) else {
                self.is_behind = true;
                continue;
            };
            device.follow(link.as_ref(), &addresses);
            changed |= device.history.as_bytes() != before.as_bytes();
            if let Some(mtu) = link.map(|link| link.mtu).filter(|&mtu| mtu != device.mtu) {
                let _ = commands::issue(self, &ConfMtu { device: index as u32, mtu });
            }
        }
        if changed {
            self.announce_devices();
            self.cm.serve(&self.devices);
        }
    }
}

fn serve(listener: &OwnedFd, fabric: Fabric, stop: Option<BorrowedFd>) -> Result<()> {
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let ports = PORTS..PORTS + fabric.devices.len() as u64;
    let mut server = Server {
        epoll,
        connections: BTreeMap::new(),
        last_token: ports.end,
        spare: None,
        leaving: Vec::new(),
        fabric,
    };
    server.watch(listener, LISTENER)?;
    stop.iter().try_for_each(|stop| server.watch(stop, STOP))?;
    server.watch(&server.fabric.cm, CM)?;
    server.watch(&server.fabric.pipes.epoll, PIPES)?;
    server.watch(&server.fabric.netlink.epoll, NETLINK)?;
    server.fabric.watcher.iter().try_for_each(|watcher| server.watch(watcher, INTERFACES))?;
    for (token, device) in ports.clone().zip(&server.fabric.devices) {
        device
            .port
            .iter()
            .flat_map(|port| port.fds())
            .try_for_each(|fd| server.watch(fd, token))?;
    }
    let [mut busy_at, mut retried_at] = [Instant::now(); 2];
    let mut events = Vec::with_capacity(256);
    loop {
        // Stray packets must not keep the service alive.
        let Some(left) = IDLE_EXIT.checked_sub(busy_at.elapsed()) else {
            if guest::are_present(&server.fabric.dir) {
                busy_at = Instant::now();
                continue;
            }
            server.fabric.write_counters();
            return Ok(());
        };
        let counters_due = server.fabric.sysfs.watchers.wait();
        let idle = stop.is_none()
            && server.connections.is_empty()
            && counters_due.is_none()
            && server.fabric.cm.is_idle()
            && server.fabric.netlink.is_idle()
            && server.fabric.pipes.is_idle();
        let waits =
            [(idle, left), (server.fabric.is_behind, RETRY), (!server.leaving.is_empty(), SEE_OFF)];
        let waits = waits.into_iter().filter_map(|(wanted, wait)| wanted.then_some(wait));
        let wait = waits.chain(counters_due).min();
        let timeout = wait.and_then(|wait| Timespec::try_from(wait).ok());
        match epoll::wait(&server.epoll, spare_capacity(&mut events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
        if !idle {
            busy_at = Instant::now();
        }
        server.see_off();
        if server.fabric.sysfs.watchers.wait() == Some(Duration::ZERO) {
            server.fabric.write_counters();
        }
        if server.fabric.is_behind && retried_at.elapsed() >= RETRY {
            retried_at = Instant::now();
            server.fabric.follow_interfaces();
        }
        // Departures first: a request may come from a process that has already seen them.
        let ended = |event: &epoll::Event| {
            event.data.u64() & DIED != 0 || { event.flags }.contains(EventFlags::HUP)
        };
        events.sort_by_key(|event| !ended(event));
        for event in events.drain(..) {
            match event.data.u64() {
                STOP => {
                    server.fabric.write_counters();
                    return Ok(());
                }
                INTERFACES => server.fabric.follow_interfaces(),
                CM => server.fabric.cm.serve(&server.fabric.devices),
                NETLINK => nldev::serve(&mut server.fabric),
                PIPES => server.fabric.pipes.release_unread(),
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
