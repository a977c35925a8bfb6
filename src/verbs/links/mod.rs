//! A node's sockets, and who takes packets from them.
//!
//! A thread that polls an empty CQ looks at the sockets that are in use, which is much quicker than
//! a wake-up. While that goes on the progress thread stands back, unless requests are arriving that
//! the program may be waiting for without polling.

mod watch;

use super::table::{Attend, Objects};
use crate::queue::wqe::{Opcode, QpType};
use crate::roce::engine::Arrival;
use crate::roce::link::Link;
use crate::roce::packet::{Header, Kind};
use crate::roce::tap::Tap;
use crate::shm::Qpn;
use crate::shm::segment::Segment;
use crate::shm::slot::SlotRecord;
use crate::sys::descriptor::{self, Descriptor};
use crate::sys::lock::Lock;
use crate::sys::{Errno, Result, now};
use arrayvec::ArrayVec;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::event::epoll;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use softhca_control::segment::Counter;
use softhca_wire::{Route, icrc};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

/// Polling stops after this many looks in a row that found nothing.
const PATIENCE: u32 = 100_000;
/// How many batches are taken from one socket in one go.
const SHARE: usize = 16;

#[derive(Clone)]
struct Listener {
    link: Arc<Link>,
    /// For a multicast socket, the QP that it belongs to.
    member: Option<Qpn>,
}

struct Intake {
    buffer: Vec<u8>,
    checker: icrc::Checker,
    empty_looks: u32,
}

/// Relaxed: the atomics are hints, and the progress thread looks again within a tick.
pub struct Links {
    any_in_use: AtomicBool,
    polls: AtomicU32,
    thread_needed: AtomicBool,
    standing_back: AtomicBool,
    pub inbox: Arc<Link>,
    listeners: Mutex<Arc<[Listener]>>,
    to_nodes: Mutex<FxHashMap<u8, Arc<Link>>>,
    epoll: Descriptor,
    intake: Lock<Intake>,
    pub tap: Option<Arc<Tap>>,
    segment: Arc<Segment>,
    objects: Arc<Objects>,
}

impl Links {
    pub fn new(inbox: OwnedFd, segment: Arc<Segment>, objects: Arc<Objects>) -> Result<Links> {
        let links = Links {
            any_in_use: AtomicBool::new(false),
            polls: AtomicU32::new(0),
            thread_needed: AtomicBool::new(false),
            standing_back: AtomicBool::new(false),
            inbox: Link::inbox(inbox)?,
            listeners: Mutex::default(),
            to_nodes: Mutex::default(),
            epoll: Descriptor::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)?,
            intake: Lock::new(Intake {
                buffer: vec![0; 1 << 16],
                checker: Default::default(),
                empty_looks: 0,
            }),
            tap: Tap::from_environment()?,
            segment,
            objects,
        };
        if let Some(tap) = &links.tap {
            epoll::add(
                &links.epoll,
                tap.timer(),
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )?;
        }
        links.listen(links.inbox.clone(), None).map(|()| links)
    }

    /// An epoll descriptor that is readable when any socket is. The progress thread adds its own.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn watch(&self, link: &Link) -> Result<()> {
        let token = epoll::EventData::new_u64(&raw const *link as u64);
        epoll::add(&self.epoll, link.socket(), token, epoll::EventFlags::IN)?;
        link.is_watched.store(true, Relaxed);
        Ok(())
    }

    fn unwatch(&self, link: &Link) {
        let _ = epoll::delete(&self.epoll, link.socket());
        link.is_watched.store(false, Relaxed);
    }

    pub fn listen(&self, link: Arc<Link>, member: Option<Qpn>) -> Result<()> {
        if member.is_some() || self.tap.is_some() {
            link.read_whole_headers();
        }
        self.watch(&link)?;
        let mut listeners = self.listeners.lock();
        *listeners = listeners.iter().cloned().chain([Listener { link, member }]).collect();
        Ok(())
    }

    pub fn stop_listening(&self, link: &Arc<Link>) {
        let mut listeners = self.listeners.lock();
        self.unwatch(link);
        *listeners = listeners
            .iter()
            .filter(|listener| !Arc::ptr_eq(&listener.link, link))
            .cloned()
            .collect();
    }

    /// Frees the UDP ports for the next service. What is sent to them from now on is lost.
    pub fn release_ports(&self) {
        for Listener { link, .. } in self.listeners.lock().iter() {
            if link.device.is_some() {
                let _ = epoll::delete(&self.epoll, link.socket());
                let _ = descriptor::replace(link.socket(), self.segment.wake_fd());
            }
        }
    }

    /// Whether the program has closed one. It would stay in the epoll set, ready for ever.
    pub fn has_lost_a_socket(&self) -> bool {
        self.listeners.lock().iter().any(|listener| listener.link.is_lost())
    }

    /// A device's port, if we already have it.
    pub fn port(&self, device: u32) -> Option<Arc<Link>> {
        let listeners = self.listeners.lock();
        listeners
            .iter()
            .find(|one| one.member.is_none() && one.link.device == Some(device))
            .map(|one| one.link.clone())
    }

    pub fn to_node(&self, segment: &Arc<Segment>) -> Arc<Link> {
        let mut links = self.to_nodes.lock();
        if links.get(&segment.node).is_some_and(|link| link.is_dead()) {
            links.remove(&segment.node);
        }
        links
            .entry(segment.node)
            .or_insert_with(|| Link::to_node(segment.clone(), self.tap.clone()))
            .clone()
    }

    pub fn forget_the_dead(&self) {
        self.to_nodes.lock().retain(|_, link| !link.is_dead());
    }

    /// Notes that answers to what is sent on `link` are worth polling for.
    pub fn note_use(&self, link: &Link) {
        let link = if link.device.is_some() { link } else { &self.inbox };
        if !link.in_use.load(Relaxed) || !self.any_in_use.load(Relaxed) {
            link.in_use.store(true, Relaxed);
            self.any_in_use.store(true, Relaxed);
        }
    }

    #[inline]
    pub fn any_in_use(&self) -> bool {
        self.any_in_use.load(Relaxed)
    }

    /// Has the progress thread watch the sockets, whether or not the program also polls.
    pub fn need_thread(&self) {
        self.thread_needed.store(true, Relaxed);
        if self.standing_back.load(Relaxed) && self.standing_back.swap(false, Relaxed) {
            self.segment.wake();
        }
    }

    /// Takes the packets that have arrived. Hardware would already have acted on them.
    pub fn catch_up(&self) {
        // Enough for a full socket, and yet a flood cannot keep the caller.
        const MOST: usize = 16 << 10;
        let (mut intake, listeners) = (self.intake.lock(), self.listeners.lock().clone());
        for listener in listeners.iter() {
            self.drain(listener, &mut intake, MOST, false);
        }
    }

    /// Sends what faults have held back until `time` or earlier.
    pub fn release(&self, time: u64) {
        self.listeners.lock().clone().iter().for_each(|listener| listener.link.release(time));
        self.to_nodes.lock().values().for_each(|link| link.release(time));
    }

    fn release_due(&self) {
        if self.tap.as_ref().is_some_and(|tap| tap.has_rung()) {
            self.release(now());
        }
    }

    /// A polling thread's turn.
    pub fn poll(&self) {
        self.release_due();
        let Some(mut intake) = self.intake.try_lock() else { return };
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
        // After a pause, the first packet is probably the one that the program is waiting for.
        let (most, listeners) =
            (if intake.empty_looks > 0 { 1 } else { SHARE }, self.listeners.lock().clone());
        let in_use = listeners.iter().filter(|listener| listener.link.in_use.load(Relaxed));
        let found =
            in_use.filter_map(|listener| self.drain(listener, &mut intake, most, true)).count();
        intake.empty_looks = if found > 0 { 0 } else { intake.empty_looks + 1 };
        if intake.empty_looks >= PATIENCE {
            intake.empty_looks = 0;
            self.any_in_use.store(false, Relaxed);
            listeners.iter().for_each(|listener| listener.link.in_use.store(false, Relaxed));
            self.need_thread();
        }
    }

    /// Takes up to `most` batches, and returns the length of the longest.
    fn drain(
        &self,
        listener: &Listener,
        intake: &mut Intake,
        most: usize,
        polled: bool,
    ) -> Option<usize> {
        let mut longest = None;
        for _ in 0..most {
            match listener.link.receive(&mut intake.buffer) {
                Ok((route, len, segment)) => {
                    self.note_use(&listener.link);
                    self.dispatch(
                        listener,
                        &route,
                        (&intake.buffer[..len], segment),
                        &mut intake.checker,
                        polled,
                    );
                    longest = longest.max(Some(len));
                }
                Err(Errno::BADMSG) => self.segment.header().count(Counter::Malformed, 1),
                Err(_) => break,
            }
        }
        longest
    }

    /// Checks a batch's packets, and hands each run of them to its QP.
    fn dispatch(
        &self,
        listener: &Listener,
        route: &Route,
        (batch, segment): (&[u8], usize),
        checker: &mut icrc::Checker,
        polled: bool,
    ) {
        let (counters, mut run) = (self.segment.header(), ArrayVec::<(Header, &[u8]), 16>::new());
        let deliver = |run: &mut ArrayVec<(Header, &[u8]), 16>| {
            let Some(named) = run.first().map(|packet| packet.0.qpn) else { return };
            let qpn = listener
                .member
                .map_or(Some(named), |member| (named == Qpn::MULTICAST).then_some(member));
            let arrival = Arrival { link: &listener.link, route, packets: run, polled };
            if qpn.and_then(|qpn| self.deliver(qpn, &arrival)).is_none() {
                counters.count(Counter::Misaddressed, run.len());
            }
            run.clear();
        };
        if counters.gate.is_port_down() {
            return counters.count(Counter::Dropped, batch.len().div_ceil(segment));
        }
        self.tap.iter().for_each(|tap| tap.note_arrival(route, batch, segment));
        counters.count(Counter::PacketsReceived, batch.len().div_ceil(segment).max(1));
        counters.count(Counter::Malformed, batch.is_empty().into());
        for (index, packet) in batch.chunks(segment).enumerate() {
            match Header::decode(packet) {
                None => counters.count(Counter::Malformed, 1),
                Some(_) if !checker.is_valid(route, index, packet) => {
                    counters.count(Counter::BadIcrc, 1)
                }
                Some((header, payload)) => {
                    if run.is_full() || run.first().is_some_and(|first| first.0.qpn != header.qpn) {
                        deliver(&mut run);
                    }
                    if header.last && is_one_sided(header.kind) {
                        self.need_thread();
                    }
                    run.push((header, payload));
                }
            }
        }
        deliver(&mut run);
    }

    fn deliver(&self, qpn: Qpn, arrival: &Arrival) -> Option<()> {
        self.object_of(qpn)?.take_packets(qpn, arrival)
    }

    pub fn object_of(&self, qpn: Qpn) -> Option<Arc<dyn Attend>> {
        let object = match self.own_record(qpn) {
            Some(record) if record.kind != QpType::XrcReceive as u8 => record.object,
            _ => *self.objects.1.lock().get(&qpn)?.first()?,
        };
        self.objects.get(object)
    }

    fn own_record(&self, qpn: Qpn) -> Option<SlotRecord> {
        let slots = (qpn.node() == self.segment.node).then_some(&self.segment.slots)?;
        let slot = slots.get(usize::from(qpn.index()))?;
        // A record is unreadable for the moment that `ibv_modify_qp` takes to write it.
        let read = (0..1000)
            .map(|_| slot.record.read::<SlotRecord>())
            .find(|read| !matches!(read, Err(crate::shm::sealed::Missing::Changing)))?;
        Some(read.ok()?.1)
    }
}

/// Whether a request completes nothing at its target, which so has no reason to poll.
fn is_one_sided(kind: Kind) -> bool {
    use Opcode::*;
    matches!(kind, Kind::Request(opcode) if !matches!(opcode, Send | SendImm | SendInv | WriteImm))
}
