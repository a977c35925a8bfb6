//! Stands in for the kernel's end of NETLINK_RDMA sockets, which the preload makes as socket pairs.

mod commands;
mod message;

use crate::fabric::Fabric;
use message::Request;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use std::collections::{BTreeMap, VecDeque};
use std::mem::MaybeUninit;

struct Socket {
    fd: OwnedFd,
    /// The netlink address of the other end.
    port: u32,
    unsent: VecDeque<Vec<u8>>,
}

pub struct Netlink {
    /// Readable when `serve` has something to do.
    pub epoll: OwnedFd,
    sockets: BTreeMap<u64, Socket>,
}

impl Netlink {
    pub fn new() -> Result<Netlink> {
        Ok(Netlink { epoll: epoll::create(CreateFlags::CLOEXEC)?, sockets: BTreeMap::new() })
    }

    pub fn is_idle(&self) -> bool {
        self.sockets.is_empty()
    }

    pub fn add(&mut self, fd: OwnedFd, port: u32) -> Result<()> {
        let token = fd.as_raw_fd() as u64;
        epoll::add(&self.epoll, &fd, EventData::new_u64(token), EventFlags::IN)?;
        self.sockets.insert(token, Socket { fd, port, unsent: VecDeque::new() });
        Ok(())
    }
}

impl Socket {
    /// Takes a request only when the last has been answered in full. Returns what to wait for.
    fn step(&mut self, fabric: &Fabric, ready: EventFlags) -> Result<EventFlags> {
        if ready.intersects(EventFlags::HUP | EventFlags::RDHUP | EventFlags::ERR) {
            return Err(Errno::PIPE);
        }
        if self.unsent.is_empty() {
            let mut buffer = [0; 4096];
            let (len, _) = recv(&self.fd, &mut buffer, RecvFlags::DONTWAIT)?;
            for request in Request::all_in(&buffer[..len]) {
                self.unsent.extend(request.reply(self.port, commands::answer(fabric, &request)));
            }
        }
        while let Some(datagram) = self.unsent.front() {
            match send(&self.fd, datagram, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => return Ok(EventFlags::OUT),
                sent => sent.map(|_| self.unsent.pop_front())?,
            };
        }
        Ok(EventFlags::IN)
    }
}

pub fn serve(fabric: &mut Fabric) {
    let mut events = [MaybeUninit::uninit(); 64];
    let ready = epoll::wait(&fabric.netlink.epoll, &mut events, Some(&Timespec::default()));
    for &mut epoll::Event { flags, data, .. } in ready.into_iter().flat_map(|(ready, _)| ready) {
        let Some(mut socket) = fabric.netlink.sockets.remove(&data.u64()) else { continue };
        let (next, epoll) = (socket.step(fabric, flags), &fabric.netlink.epoll);
        if next
            .and_then(|next| epoll::modify(epoll, &socket.fd, data, next | EventFlags::RDHUP))
            .is_ok()
        {
            fabric.netlink.sockets.insert(data.u64(), socket);
        } else {
            // A forked child of the program may have a copy, which would keep it in the set.
            let _ = epoll::delete(epoll, &socket.fd);
        }
    }
}
