//! A process's sockets.

use super::link::Link;
use super::tap::Tap;
use crate::diag::Diagnostics;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::event::epoll;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use softhca_os::descriptor::Descriptor;
use softhca_os::{descriptor, now, ready_tokens};
use softhca_shm::Segment;
use softhca_types::{Qpn, Result};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

#[derive(Clone)]
pub struct Listener {
    pub link: Arc<Link>,
    /// For a multicast socket, the QP that it belongs to.
    pub member: Option<Qpn>,
}

pub struct Links {
    /// Relaxed: a hint, and the progress thread looks again within a tick.
    any_in_use: AtomicBool,
    /// The `timestamp` at which the sockets were last emptied for a timer's sake. Relaxed: the
    /// scheduler's lock brings it to the QPs that are then woken.
    pub drained_at: AtomicU64,
    pub inbox: Arc<Link>,
    listeners: Mutex<Arc<[Listener]>>,
    to_processes: Mutex<FxHashMap<u8, Arc<Link>>>,
    epoll: Descriptor,
    pub tap: Option<Arc<Tap>>,
}

impl Links {
    pub fn new(inbox: OwnedFd, diag: &Diagnostics) -> Result<Links> {
        let (inbox, epoll) =
            (Link::inbox(inbox)?, Descriptor::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)?);
        let (any_in_use, drained_at, listeners, to_processes) = Default::default();
        let links = Links {
            any_in_use,
            drained_at,
            inbox,
            listeners,
            to_processes,
            epoll,
            tap: Tap::new(diag)?,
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

    pub fn listeners(&self) -> Arc<[Listener]> {
        self.listeners.lock().clone()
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
    pub fn release_ports(&self, stand_in: BorrowedFd) {
        for Listener { link, .. } in self.listeners.lock().iter() {
            if link.device.is_some() {
                let _ = epoll::delete(&self.epoll, link.socket());
                let _ = descriptor::replace(link.socket(), stand_in);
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

    pub fn to_process(&self, segment: &Arc<Segment>) -> Arc<Link> {
        let mut links = self.to_processes.lock();
        if links.get(&segment.process).is_some_and(|link| link.is_dead()) {
            links.remove(&segment.process);
        }
        links
            .entry(segment.process)
            .or_insert_with(|| Link::to_process(segment.clone(), self.tap.clone()))
            .clone()
    }

    pub fn forget_the_dead(&self) {
        self.to_processes.lock().retain(|_, link| !link.is_dead());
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

    /// Being watched makes every packet slower, so the sockets in use are not while `is_polled`.
    /// Returns false if one that should be could not.
    pub fn watch_unless_polled(&self, is_polled: bool) -> bool {
        let (ready, mut all_watched) = (is_polled.then(|| ready_tokens(self.fd(), false)), true);
        for Listener { link, .. } in self.listeners.lock().iter() {
            if ready
                .clone()
                .is_some_and(|mut ready| ready.any(|token| token == Arc::as_ptr(link) as u64))
            {
                self.note_use(link);
            }
            match (link.is_watched.load(Relaxed), !is_polled || !link.in_use.load(Relaxed)) {
                (true, false) => self.unwatch(link),
                (false, true) => all_watched &= self.watch(link).is_ok(),
                _ => {}
            }
        }
        all_watched
    }

    /// Has polling threads stop looking at the sockets.
    pub fn note_silence(&self) {
        self.any_in_use.store(false, Relaxed);
        self.listeners
            .lock()
            .iter()
            .for_each(|listener| listener.link.in_use.store(false, Relaxed));
    }

    /// Sends what faults have held back until `time` or earlier.
    pub fn release(&self, time: Duration) {
        self.listeners.lock().clone().iter().for_each(|listener| listener.link.release(time));
        self.to_processes.lock().values().for_each(|link| link.release(time));
    }

    pub fn release_due(&self) {
        if self.tap.as_ref().is_some_and(|tap| tap.has_rung()) {
            self.release(now());
        }
    }
}
