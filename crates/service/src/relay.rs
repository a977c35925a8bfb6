//! Carries a port's packets to and from processes, where the kernel cannot steer them: gVisor
//! accepts the filter and ignores it. Each process then gets a Unix socket in place of a UDP one.

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::Result;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair, sockopt};
use softhca_types::Route;
use softhca_wire::frame;
use softhca_wire::socket::BUFFER_SIZE;
use std::collections::BTreeMap;

pub struct Relay {
    /// Readable when a process has packets to send.
    pub epoll: OwnedFd,
    ends: BTreeMap<u8, OwnedFd>,
}

impl Relay {
    pub fn new() -> Result<Relay> {
        Ok(Relay { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, ends: BTreeMap::new() })
    }

    /// Returns the process's end.
    pub fn add(&mut self, process: u8) -> Result<OwnedFd> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        for end in [&ours, &theirs] {
            // It only adds speed.
            let _ = sockopt::set_socket_send_buffer_size(end, BUFFER_SIZE);
        }
        epoll::add(&self.epoll, &ours, EventData::new_u64(0), EventFlags::IN)?;
        self.ends.insert(process, ours);
        Ok(theirs)
    }

    pub fn remove(&mut self, process: u8) {
        self.ends.remove(&process);
    }

    /// False if the process has no socket. A packet that does not fit is lost, as on a wire.
    pub fn deliver(&self, process: u8, route: &Route, packet: &[u8]) -> bool {
        let end = self.ends.get(&process);
        end.map(|end| frame::send(end.as_fd(), route, packet, packet.len())).is_some()
    }

    /// Calls `send` with the packets that wait, but with only `most` batches of each process's.
    pub fn collect(&self, most: usize, buffer: &mut [u8], send: impl Fn(&Route, &[u8])) {
        for end in self.ends.values() {
            for _ in 0..most {
                let Ok((route, len @ 1.., segment)) = frame::receive(end.as_fd(), buffer) else {
                    break;
                };
                buffer[..len].chunks(segment).for_each(|packet| send(&route, packet));
            }
        }
    }
}
