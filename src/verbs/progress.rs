//! The progress thread: it sleeps, and does only what no thread of the program is there to do.

use super::context::Context;
use super::node::Node;
use super::table::Attend;
use super::waiting::WHILE_POLLED;
use crate::local::mailbox;
use crate::memory::adopt::OWN_THREAD;
use crate::sys::lock::{Backoff, NEVER_HOME};
use crate::sys::{Errno, Result, life};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use softhca_abi::IBV_EVENT_DEVICE_FATAL;
use softhca_control::segment::notice;
use softhca_control::signals;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{Builder, JoinHandle};

pub struct Progress {
    thread: JoinHandle<()>,
    stopping: Arc<AtomicBool>,
}

impl Progress {
    pub fn start(node: Arc<Node>) -> Result<Progress> {
        let (stopping, segment) = (Arc::new(AtomicBool::new(false)), node.segment.clone());
        let flag = stopping.clone();
        // The thread inherits the mask, and so never takes one of the program's signals.
        let blocked = signals::block();
        let thread = Builder::new().name("softhca".into()).stack_size(1 << 20);
        let thread = thread.spawn(move || {
            life::while_alive(&node.segment.header().gate.life, || run(&node, &flag))
        });
        drop(blocked);
        let thread =
            thread.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::AGAIN))?;
        let mut backoff = Backoff::default();
        while !segment.is_alive() && !thread.is_finished() {
            backoff.wait();
        }
        Ok(Progress { thread, stopping })
    }

    pub fn stop(self, node: &Node) {
        // Release and acquire: the thread must not go back to sleep without seeing it.
        self.stopping.store(true, Release);
        node.segment.wake();
        let _ = self.thread.join();
    }
}

fn run(node: &Node, stopping: &AtomicBool) {
    NEVER_HOME.set(true);
    let (mut pacing, mut watch, mut sleep, mut watching) =
        (Default::default(), Default::default(), None, true);
    let (wake, mut service) = (node.segment.wake_fd(), Some(node.peers.service.socket()));
    let mut awake = None;
    loop {
        // A descriptor that is not to be watched gives way to one that asks for nothing.
        let entry = |fd: Option<_>, flags| {
            PollFd::from_borrowed_fd(fd.unwrap_or(wake), fd.map_or(PollFlags::empty(), |_| flags))
        };
        let sockets = watching.then(|| node.links.fd());
        let mut watched = [
            entry(Some(wake), PollFlags::IN),
            entry(service, PollFlags::RDHUP),
            entry(sockets, PollFlags::IN),
        ];
        let timeout =
            sleep.map(|nanoseconds: u64| Timespec { tv_sec: 0, tv_nsec: nanoseconds as i64 });
        // Without the lock, this thread touches only its stack.
        drop(awake.take());
        let _ = poll(&mut watched, timeout.as_ref());
        awake = Some(OWN_THREAD.lock());

        let [woken, service_left, readable] = watched.map(|entry| !entry.revents().is_empty());
        if woken && rustix::io::read(wake, &mut [0; 8]).is_err_and(|errno| errno != Errno::AGAIN) {
            // The program has closed our descriptors.
            return lose_service(node);
        }
        if stopping.load(Acquire) {
            return;
        }
        if service.take_if(|_| service_left).is_some() {
            lose_service(node);
        }
        watching = node.links.tend(&mut watch, readable, || node.waiting.serve_urgent());
        answer_calls(node);
        sleep = node
            .waiting
            .tick(&mut pacing, woken)
            .into_iter()
            .chain((!watching).then_some(WHILE_POLLED))
            .min();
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
    node.service_lost.store(true, Relaxed);
    each_context(node, |context| context.raise(IBV_EVENT_DEVICE_FATAL, 0));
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
    if notices & notice::XRC_FAILED != 0 {
        node.xrc_qps.lock().iter().filter_map(|qp| qp.upgrade()).for_each(Attend::attend);
    }
    for object in header.take_attention() {
        node.objects.get(object).into_iter().for_each(Attend::attend);
    }
    if notices & notice::PEER_LEFT != 0 {
        node.segment.trim();
    }
}
