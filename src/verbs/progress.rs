//! The progress thread: it sleeps, and does only what no thread of the program is there to do.

use super::node::Node;
use super::table::Attend;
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
    let mut watched = [
        PollFd::from_borrowed_fd(node.segment.wake_fd(), PollFlags::IN),
        PollFd::from_borrowed_fd(node.peers.service.socket(), PollFlags::RDHUP),
    ];
    let (mut count, mut pacing, mut sleep) = (watched.len(), Default::default(), None);
    loop {
        // Between here and the lock, this thread writes only to its stack.
        let timeout =
            sleep.map(|nanoseconds: u64| Timespec { tv_sec: 0, tv_nsec: nanoseconds as i64 });
        let _ = poll(&mut watched[..count], timeout.as_ref());
        let _awake = OWN_THREAD.lock();
        let woken = !watched[0].revents().is_empty();
        if woken
            && rustix::io::read(&watched[0], &mut [0; 8]).is_err_and(|errno| errno != Errno::AGAIN)
        {
            // The program has closed our descriptors.
            return lose_service(node);
        }
        if stopping.load(Acquire) {
            return;
        }
        if count > 1 && !watched[1].revents().is_empty() {
            count = 1;
            lose_service(node);
        }
        answer_calls(node);
        sleep = node.waiting.tick(&mut pacing, woken);
    }
}

fn lose_service(node: &Node) {
    node.service_lost.store(true, Relaxed);
    for context in node.contexts.lock().iter().filter_map(|context| context.upgrade()) {
        context.raise(IBV_EVENT_DEVICE_FATAL, 0);
    }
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
    }
    if notices & notice::XRC_FAILED != 0 {
        node.xrc_qps.lock().iter().filter_map(|qp| qp.upgrade()).for_each(Attend::attend);
    }
    for object in header.take_attention() {
        node.objects.attend(object);
    }
}
