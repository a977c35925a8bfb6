//! The progress thread: it sleeps, and does only what no thread of the program is there to do.

use super::context::Context;
use super::node::Node;
use super::table::Attend;
use crate::local::mailbox;
use crate::memory::adopt::OWN_THREAD;
use crate::sys::descriptor::is_open;
use crate::sys::lock::{Backoff, NEVER_HOME};
use crate::sys::{Errno, Result, last_thread, life, now, ready_tokens};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::BorrowedFd;
use softhca_abi::IBV_EVENT_DEVICE_FATAL;
use softhca_control::segment::notice;
use softhca_control::signals;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::thread::{Builder, JoinHandle};

// Our tokens in the links' epoll descriptor.
const WAKE: u64 = 1;
const SERVICE: u64 = 2;
/// How long to wait for a thread that we cannot wake, in nanoseconds.
const PATIENCE: u64 = 1_000_000_000;

#[derive(Default)]
struct Flags {
    started: AtomicBool,
    stopping: AtomicBool,
}

pub struct Progress {
    thread: JoinHandle<()>,
    flags: Arc<Flags>,
}

impl Progress {
    pub fn start(node: Arc<Node>) -> Result<Progress> {
        let watch =
            |fd, token, flags| epoll::add(node.links.fd(), fd, EventData::new_u64(token), flags);
        watch(node.segment.wake_fd(), WAKE, EventFlags::IN)?;
        watch(node.peers.service.socket(), SERVICE, EventFlags::RDHUP)?;
        last_thread::follow_caller()?;
        let flags = Arc::<Flags>::default();
        let its = flags.clone();
        // The thread inherits the mask, and so never takes one of the program's signals.
        let blocked = signals::block();
        let thread = Builder::new().name("softhca".into()).stack_size(1 << 20);
        let thread = thread.spawn(move || {
            let _own = last_thread::own_thread();
            life::while_alive(&node.segment.header().gate.life, || {
                // Release and acquire: the node is alive before anybody uses it.
                its.started.store(true, Release);
                run(&node, &its.stopping)
            })
        });
        drop(blocked);
        let thread =
            thread.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::AGAIN))?;
        let mut backoff = Backoff::default();
        while !flags.started.load(Acquire) && !thread.is_finished() {
            backoff.wait();
        }
        Ok(Progress { thread, flags })
    }

    pub fn stop(self, node: &Node) {
        // Release and acquire: the thread must not go back to sleep without seeing it.
        self.flags.stopping.store(true, Release);
        node.segment.wake();
        self.thread.thread().unpark();
        // Otherwise only the service can wake it. If that has died too, the thread is left asleep.
        let (woken, deadline) = (is_open(node.segment.wake_fd()), now() + PATIENCE);
        let mut backoff = Backoff::default();
        while !woken && !self.thread.is_finished() {
            if now() > deadline {
                return node.segment.header().gate.life.store(0, SeqCst);
            }
            backoff.wait();
        }
        let _ = self.thread.join();
    }
}

/// Sleeps, and says which is ready: the wake-up, the service's end, the sockets.
fn sleep_on(
    [wake, service, sockets]: [BorrowedFd; 3],
    [has_service, watching]: [bool; 2],
    nanoseconds: Option<u64>,
) -> [bool; 3] {
    let Some(nanoseconds) = nanoseconds else {
        // Unlike `poll`, this can still be woken after the program has closed the descriptors.

        let mut ready = [false; 3];
        for token in ready_tokens(sockets, true) {
            ready[match token {
                WAKE => 0,
                SERVICE => 1,
                _ => 2,
            }] = true;
        }
        return ready;
    };
    // A descriptor that is not to be watched gives way to one that asks for nothing.
    let entry = |fd, wanted, flags| match wanted {
        true => PollFd::from_borrowed_fd(fd, flags),
        false => PollFd::from_borrowed_fd(wake, PollFlags::empty()),
    };
    let mut watched = [
        entry(wake, true, PollFlags::IN),
        entry(service, has_service, PollFlags::RDHUP),
        entry(sockets, watching, PollFlags::IN),
    ];
    let _ = poll(&mut watched, Some(&Timespec { tv_sec: 0, tv_nsec: nanoseconds as i64 }));
    watched.map(|entry| !entry.revents().is_empty())
}

fn run(node: &Node, stopping: &AtomicBool) {
    NEVER_HOME.set(true);
    let (mut pacing, mut watch, mut sleep, mut watching) =
        (Default::default(), Default::default(), None, true);
    let descriptors = || [node.segment.wake_fd(), node.peers.service.socket(), node.links.fd()];
    let (mut awake, mut has_service) = (Some(OWN_THREAD.lock()), true);
    loop {
        let fds = descriptors();
        if !fds.into_iter().all(is_open) || node.links.has_lost_a_socket() {
            lose_descriptors(node);
            drop(awake);
            // Adoption counts on this thread being one of the process's.
            while !stopping.load(Acquire) {
                std::thread::park();
            }
            return;
        }
        // Without the lock, this thread touches only its stack.
        drop(awake.take());
        let [woken, service_left, readable] = sleep_on(fds, [has_service, watching], sleep);
        awake = Some(OWN_THREAD.lock());

        if woken {
            let _ = rustix::io::read(node.segment.wake_fd(), &mut [0; 8]);
        }
        if stopping.load(Acquire) {
            return;
        }
        if service_left && std::mem::take(&mut has_service) {
            let _ = epoll::delete(node.links.fd(), node.peers.service.socket());
            lose_service(node);
        }
        let pause = node.links.tend(&mut watch, readable, || node.waiting.serve_urgent());
        watching = pause.is_none();
        answer_calls(node);
        sleep = node.waiting.tick(&mut pacing, woken).into_iter().chain(pause).min();
    }
}

fn each_context(node: &Node, visit: impl Fn(&Context)) {
    node.contexts
        .lock()
        .iter()
        .filter_map(|context| context.upgrade())
        .for_each(|context| visit(&context));
}

fn lose_service(node: &Node) {
    if !node.service_lost.swap(true, Relaxed) {
        node.links.release_ports();
        each_context(node, |context| context.raise(IBV_EVENT_DEVICE_FATAL, 0));
    }
}

/// The program has closed some of our descriptors, so the node leaves the fabric.
fn lose_descriptors(node: &Node) {
    let (header, mut backoff) = (node.segment.header(), Backoff::default());
    node.numbers.break_all();
    // A QP that another thread is using calls for attention again.
    let mut busy = node.objects.numbers();
    while !busy.is_empty() {
        busy.into_iter().filter_map(|object| node.objects.get(object)).for_each(Attend::attend);
        backoff.wait();
        busy = header.take_attention().collect();
    }
    // A poller may still be filling a receive of another process's XRC SRQ.
    node.peers.own_visits().wait();
    // No thread of ours is in a peer's memory now. On this sign the service clears our marks.
    header.gate.life.store(0, SeqCst);
    lose_service(node);
}

fn answer_calls(node: &Node) {
    let header = node.segment.header();
    // Acquire: pairs with `Segment::notify`.
    let notices = header.notices.swap(0, Acquire);
    if notices & notice::MAIL != 0 {
        mailbox::answer_all(&node.peers.own);
    }
    if notices & notice::PEER_LEFT != 0 {
        node.peers.forget_the_dead();
        node.links.forget_the_dead();
        // It may have died between changing an object and calling for attention.
        node.objects.numbers().into_iter().for_each(|object| header.call_attention(object));
    }
    if notices & notice::PORT_CHANGED != 0 {
        each_context(node, Context::report_port_changes);
    }
    if notices & notice::XRC_CHANGED != 0 {
        node.objects.1.lock().values().flatten().for_each(|&object| header.call_attention(object));
    }
    for object in header.take_attention() {
        node.objects.get(object).into_iter().for_each(Attend::attend);
    }
    if notices & notice::PEER_LEFT != 0 {
        node.segment.trim();
    }
}
