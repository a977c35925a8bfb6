//! A node's line to the service, and what it has learnt there about other nodes.

use crate::local::Directory;
use crate::memory::space::Space;
use crate::responder::peer::Peer;
use crate::shm::Qpn;
use crate::shm::marks::Grace;
use crate::shm::segment::Segment;
use crate::sys::fork::Uninherited;
use crate::sys::{Errno, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use softhca_control::client::Client;
use softhca_control::command::{Command, FindNode, Gid, QueryGroup, ReportFailure};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub struct Service {
    client: Mutex<Uninherited<Client>>,
    fd: RawFd,
}

impl Service {
    pub fn new(client: Client) -> Service {
        Service { fd: client.as_fd().as_raw_fd(), client: Mutex::new(Uninherited::new(client)) }
    }

    /// Gives EIO if the service is gone, as the kernel does for a device that was removed.
    pub fn call_with_fds<C: Command>(
        &self,
        request: &C,
        fds: &[BorrowedFd],
    ) -> Result<(C::Reply, Vec<OwnedFd>)> {
        self.client.lock().get_mut().call_with_fds(request, fds).map_err(|errno| match errno {
            Errno::PIPE | Errno::CONNRESET => Errno::IO,
            errno => errno,
        })
    }

    pub fn call<C: Command>(&self, request: &C) -> Result<C::Reply> {
        self.call_with_fds(request, &[]).map(|(reply, _)| reply)
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        // SAFETY: `client` owns it.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

pub struct Peers {
    pub service: Service,
    pub own: Arc<Peer>,
    others: Mutex<FxHashMap<u8, Arc<Peer>>>,
    /// Multicast groups, as of one value of the header's counter.
    groups: Mutex<(u32, FxHashMap<Gid, Arc<[Qpn]>>)>,
}

impl Peers {
    pub fn new(service: Service, own: Space) -> Arc<Peers> {
        let id = own.segment.node;
        Arc::new(Peers {
            service,
            own: Peer::new(own, id),
            others: Mutex::default(),
            groups: Mutex::default(),
        })
    }

    pub fn forget_the_dead(&self) {
        self.others.lock().retain(|_, peer| peer.segment().is_alive());
    }

    /// Covers everyone who may be using our memory: senders that are in our node, and our own
    /// threads that are in other nodes.
    pub fn grace(&self) -> Grace {
        let mut grace = Grace::of_senders(self.own.segment());
        for peer in self.others.lock().values() {
            grace.include(peer.segment(), self.own.sender);
        }
        grace
    }

    /// Covers one sender in our node.
    pub fn grace_of(&self, sender: u8) -> Grace {
        let mut grace = Grace::default();
        grace.include(self.own.segment(), sender);
        grace
    }
}

impl Directory for Peers {
    fn peer(&self, node: u8) -> Option<Arc<Peer>> {
        if node == self.own.sender {
            return Some(self.own.clone());
        }
        let mut others = self.others.lock();
        if let Some(known) = others.get(&node).filter(|known| known.segment().is_alive()) {
            return Some(known.clone());
        }
        let (found, fds) = self.service.call_with_fds(&FindNode { node: node.into() }, &[]).ok()?;
        let peer = Peer::new(
            Space::of_peer(Arc::new(Segment::open(node, fds).ok()?), found.pid),
            self.own.sender,
        );
        if peer.segment().is_alive() {
            others.insert(node, peer.clone());
        }
        Some(peer)
    }

    fn members(&self, group: &Gid) -> Arc<[Qpn]> {
        let (version, groups) = &mut *self.groups.lock();
        // Relaxed: a later change is seen by the next datagram.
        let current = self.own.segment().header().gate.groups.load(Relaxed);
        if std::mem::replace(version, current) != current || groups.len() > 4096 {
            groups.clear();
        }
        let ask = || match self.service.call(&QueryGroup { group: *group }) {
            Ok(found) => found.qpns.iter().take(found.len as usize).map(|&qpn| Qpn(qpn)).collect(),
            Err(_) => Arc::default(),
        };
        groups.entry(*group).or_insert_with(ask).clone()
    }

    fn report_failure(&self, qpn: Qpn) {
        let _ = self.service.call(&ReportFailure { qpn: qpn.0 });
    }
}
