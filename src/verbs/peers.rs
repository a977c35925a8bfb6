//! A node's line to the service, and what it has learnt there about other nodes.

use crate::memory::reach;
use crate::memory::space::Space;
use crate::responder::peer::Peer;
use crate::shm::Qpn;
use crate::shm::marks::Grace;
use crate::shm::segment::Segment;
use crate::sys::descriptor::{self, Descriptor};
use crate::sys::{Errno, Result, now, require};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use softhca_control::client::{self, Client};
use softhca_control::command::{Command, FindNode, Gid, QueryGroup};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

pub struct Service {
    socket: Descriptor,
    /// Held from a request until its reply.
    turn: Mutex<()>,
}

impl Service {
    pub fn new(client: Client) -> Result<Service> {
        Ok(Service { socket: Descriptor::new(client.into_socket())?, turn: Mutex::default() })
    }

    /// Gives EIO if the service is gone, as the kernel does for a device that was removed.
    pub fn call_with_fds<C: Command>(
        &self,
        request: &C,
        fds: &[BorrowedFd],
    ) -> Result<(C::Reply, Vec<OwnedFd>)> {
        let _turn = self.turn.lock();
        client::call(&self.socket, request, fds).map_err(|errno| match errno {
            Errno::BADF if !descriptor::is_open(self.socket()) => Errno::IO,
            Errno::PIPE | Errno::CONNRESET => Errno::IO,
            errno => errno,
        })
    }

    pub fn call<C: Command>(&self, request: &C) -> Result<C::Reply> {
        self.call_with_fds(request, &[]).map(|(reply, _)| reply)
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// What we know of the fabric, as of one value of the header's counter of changes.
#[derive(Default)]
struct Lore {
    version: u32,
    groups: FxHashMap<Gid, Arc<[Qpn]>>,
    absent: FxHashSet<u8>,
}

pub struct Peers {
    pub service: Service,
    pub own: Arc<Peer>,
    others: Mutex<FxHashMap<u8, Arc<Peer>>>,
    lore: Mutex<Lore>,
}

impl Peers {
    pub fn new(service: Service, own: Space, wire: bool) -> Arc<Peers> {
        reach::describe_self(&own.segment, wire);
        let segment = own.segment.clone();
        Arc::new(Peers {
            service,
            own: Peer::new(own, &segment, wire),
            others: Mutex::default(),
            lore: Mutex::default(),
        })
    }

    /// A peer stays while one of our threads is inside it, for `grace` to find.
    pub fn forget_the_dead(&self) {
        self.others.lock().retain(|_, peer| {
            let mut inside = Grace::default();
            inside.include(peer.segment(), self.own.sender);
            peer.segment().is_alive() || !inside.wait_until(now() + 10_000_000)
        });
    }

    /// Covers everyone who may be using our memory: senders that are in our node, and our own
    /// threads that are in other nodes.
    pub fn grace(&self) -> Grace {
        self.with_own_visits(Grace::of_senders(self.own.segment()))
    }

    /// Covers only our own threads that are in other nodes.
    pub fn own_visits(&self) -> Grace {
        self.with_own_visits(Grace::default())
    }

    fn with_own_visits(&self, mut grace: Grace) -> Grace {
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

    fn lore(&self) -> MutexGuard<'_, Lore> {
        // Acquire: the service makes a change before it counts it.
        let (version, mut lore) =
            (self.own.segment().header().gate.changes.load(Acquire), self.lore.lock());
        if lore.version != version || lore.groups.len() > 4096 {
            *lore = Lore { version, ..Lore::default() };
        }
        lore
    }

    /// Gives ESRCH if there is no such node.
    fn find(&self, node: u8) -> Result<Arc<Peer>> {
        // Nobody would wait for the marks of a node that has left, or is about to.
        require(
            self.own.segment().is_alive() && descriptor::is_open(self.service.socket()),
            Errno::IO,
        )?;
        let known =
            || self.others.lock().get(&node).filter(|known| known.segment().is_alive()).cloned();
        if let Some(peer) = (node == self.own.sender).then(|| self.own.clone()).or_else(known) {
            return Ok(peer);
        }
        let _uncancellable = softhca_control::signals::defer_cancellation();
        // This lock also keeps two threads from making a peer each.
        let mut lore = self.lore();
        if let Some(peer) = known() {
            return Ok(peer);
        }
        let find = || self.service.call_with_fds(&FindNode { node: node.into() }, &[]);
        let found = if lore.absent.contains(&node) { Err(Errno::SRCH) } else { find() };
        lore.absent.extend(matches!(found, Err(Errno::SRCH | Errno::IO)).then_some(node));
        let segment = Arc::new(Segment::open(node, found?.1)?);
        let (pid, needs_packets) = reach::probe(self.own.segment(), &segment);
        let peer = Peer::new(Space::of_peer(segment, pid), self.own.segment(), needs_packets);
        if peer.segment().is_alive() {
            self.others.lock().insert(node, peer.clone());
        }
        Ok(peer)
    }

    pub fn peer(&self, node: u8) -> Option<Arc<Peer>> {
        self.find(node).ok()
    }

    /// Maps a node ahead of its use. Fails only for want of descriptors or memory.
    pub fn prepare(&self, node: u8) -> Result<()> {
        match self.find(node) {
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(errno),
            _ => Ok(()),
        }
    }

    pub fn members(&self, group: &Gid) -> Arc<[Qpn]> {
        let ask = || match self.service.call(&QueryGroup { group: *group }) {
            Ok(found) => found.qpns.iter().take(found.len as usize).map(|&qpn| Qpn(qpn)).collect(),
            Err(_) => Arc::default(),
        };
        self.lore().groups.entry(*group).or_insert_with(ask).clone()
    }
}
