//! This process's place in its fabric, shared by all of its open contexts.

use super::context::Context;
use super::links::Links;
use super::peers::{Peers, Service};
use super::port::GidTable;
use super::progress::Progress;
use super::table::{Numbers, Objects, Quota};
use super::waiting::Waiting;
use crate::memory::keys::Keys;
use crate::memory::pages::Pages;
use crate::memory::space::Space;
use crate::shm::heap::Heap;
use crate::shm::segment::Segment;
use crate::sys::fork::PerProcess;
use crate::sys::{Errno, Result, complain, event_pipe, lock};
use parking_lot::Mutex;
use rustix::fd::{AsFd, OwnedFd};
use softhca_control::client::Client;
use softhca_control::command::{HoldPipe, Join};
use softhca_control::limits::MAX_PROCESSES;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

#[derive(Default)]
pub struct Quotas {
    pub pds: Quota,
    pub mrs: Quota,
    pub mws: Quota,
    pub ahs: Quota,
    pub cqs: Quota,
    pub qps: Quota,
    pub srqs: Quota,
}

pub struct Node {
    pub waiting: Waiting,
    pub links: Links,
    pub segment: Arc<Segment>,
    pub devices: u32,
    pub is_networked: bool,
    /// As of one value of the header's counter of changes.
    pub gid_tables: Mutex<Option<(u32, Arc<[GidTable]>)>>,
    pub peers: Arc<Peers>,
    pub keys: Arc<Keys>,
    pub pages: Arc<Pages>,
    pub heap: Arc<Heap>,
    pub lane_heap: Arc<Heap>,
    pub numbers: Arc<Numbers>,
    pub objects: Arc<Objects>,
    pub quotas: Quotas,
    pub contexts: Mutex<Vec<Weak<Context>>>,
    pub device_memory_used: Mutex<u64>,
    pub service_lost: AtomicBool,
    serials: AtomicU32,
}

/// The node, its thread, and how many contexts use them.
struct Membership {
    node: Arc<Node>,
    progress: Progress,
    contexts: usize,
}

static MEMBERSHIP: PerProcess<Mutex<Option<Membership>>> = PerProcess::new();
static FIRST_FABRIC: OnceLock<PathBuf> = OnceLock::new();

fn connect(fabric: &Path) -> Result<Service> {
    let command = softhca_control::fabric::command();
    let client = Client::connect(fabric, &command).map_err(|error| {
        complain(format_args!("cannot join the fabric: {error}"));
        Errno::from_io_error(&error).unwrap_or(Errno::NODEV)
    });
    Service::new(client?)
}

impl Node {
    fn join(fabric: &Path) -> Result<Arc<Node>> {
        // glibc ends the process if it cannot allocate for a new thread.
        softhca_control::headroom::check()?;
        let adopt = crate::debug::wants_adoption()?;
        let service = connect(fabric)?;
        FIRST_FABRIC.get_or_init(|| fabric.into());
        let (info, mut fds) = service.call_with_fds(&Join {}, &[]).inspect_err(|&errno| {
            if errno == Errno::USERS {
                complain(format_args!("the fabric already has its {MAX_PROCESSES} processes"));
            }
        })?;
        let inbox = fds.pop().ok_or(Errno::PROTO)?;
        let segment = Arc::new(Segment::open(info.node as u8, fds)?);
        let keys = Arc::new(Keys::new(segment.clone())?);
        let heap = Heap::new(segment.heap_area(), Some(segment.clone()));
        let (objects, is_networked) = (Arc::<Objects>::default(), info.networked != 0);
        let wire = crate::debug::wants_packets();
        lock::enable_bias();
        crate::shm::marks::enable_leases(&segment);
        Ok(Arc::new(Node {
            waiting: Waiting::new(segment.clone()),
            links: Links::new(inbox, segment.clone(), objects.clone())?,
            devices: info.devices,
            is_networked,
            gid_tables: Mutex::default(),
            peers: Peers::new(service, Space::own(keys.clone()), wire),
            pages: Pages::new(segment.clone(), heap.clone(), adopt)?,
            lane_heap: Heap::new(0..segment.lane_area(1).start - segment.lane_area(0).start, None),
            numbers: Numbers::new(segment.clone(), is_networked),
            objects,
            quotas: Quotas::default(),
            contexts: Mutex::default(),
            device_memory_used: Mutex::default(),
            service_lost: AtomicBool::new(false),
            serials: AtomicU32::new(1),
            segment,
            keys,
            heap,
        }))
    }

    /// The node for one more context, which joins the fabric if it is the first.
    pub fn enter(fabric: &Path) -> Result<Arc<Node>> {
        let mut membership = MEMBERSHIP.get().lock();
        let member = match &mut *membership {
            Some(member) => member,
            vacant => {
                let node = Node::join(fabric)?;
                vacant.insert(Membership {
                    progress: Progress::start(node.clone())?,
                    node,
                    contexts: 0,
                })
            }
        };
        if member.contexts > 0 && member.node.service_lost.load(Relaxed) {
            complain("the device has failed; close every context before opening it again");
            return Err(Errno::IO);
        }
        member.contexts += 1;
        Ok(member.node.clone())
    }

    /// The program's end of a completion channel. libibverbs closes that without a word to us, so
    /// the service keeps the writing end, and lets go when nobody reads.
    pub fn create_channel() -> Result<OwnedFd> {
        let (reader, writer) = event_pipe::create()?;
        let hold = |service: &Service| service.call_with_fds(&HoldPipe {}, &[writer.as_fd()]);
        let node = MEMBERSHIP.get().lock().as_ref().map(|member| member.node.clone());
        match node {
            Some(node) => hold(&node.peers.service),
            // A forked child that has not used its parent's context yet.
            None => hold(&connect(FIRST_FABRIC.get().ok_or(Errno::NODEV)?)?),
        }
        .map(|_| reader)
    }

    /// Undoes `enter`. The last context ends the thread.
    pub fn leave() {
        let mut membership = MEMBERSHIP.get().lock();
        let last = membership.take_if(|member| {
            member.contexts -= 1;
            member.contexts == 0
        });
        if let Some(Membership { node, progress, .. }) = last {
            progress.stop(&node);
            // A forked child may still have the socket.
            let _ = rustix::net::shutdown(node.peers.service.socket(), rustix::net::Shutdown::Both);
        }
    }

    /// Whether a poll that finds nothing could make something happen.
    #[inline]
    pub fn needs_help(&self) -> bool {
        self.waiting.any() || self.links.any_in_use()
    }

    #[inline(never)]
    pub fn help(&self) {
        self.waiting.help();
        if self.links.any_in_use() {
            self.links.poll();
        }
    }

    /// Called when a CQ is armed: the polling is probably about to stop.
    pub fn hand_over(&self) {
        self.waiting.hand_over();
        if self.links.any_in_use() {
            self.links.need_thread();
        }
    }

    /// Lets no disconnection overtake the completion of a message that came before it.
    pub fn catch_up(qpn: crate::shm::Qpn) {
        let node = MEMBERSHIP.get().lock().as_ref().map(|member| member.node.clone());
        if let Some(node) = node.filter(|node| !node.service_lost.load(Relaxed)) {
            node.links.catch_up();
            node.waiting.serve_urgent();
            node.links.object_of(qpn).inspect(|qp| qp.wait_for_doorbell());
        }
    }

    /// Sends the packets that are being held back, as the process exits.
    pub fn before_exit() {
        let node = MEMBERSHIP
            .get()
            .try_lock()
            .and_then(|membership| Some(membership.as_ref()?.node.clone()));
        if let Some(node) = node.filter(|node| node.links.any_in_use()) {
            node.waiting.take_turns(usize::MAX);
            node.links.release(u64::MAX);
        }
    }

    /// A nonzero number that does not repeat for a long time.
    pub fn serial(&self) -> u32 {
        self.serials.fetch_add(1, Relaxed).max(1)
    }
}
