//! The progress thread: it sleeps, and does only what no thread of the program is there to do.

use super::Runtime;
use super::intake::SocketWatch;
use super::objects::Object;
use super::scheduler::{LONGEST_SLEEP, Pacing};
use crate::fabric::{Fabric, Port};
use crate::memory::Memory;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fd::BorrowedFd;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_core::answer_delegated;
use softhca_os::lock::NEVER_HOME;
use softhca_os::{descriptor, liveness, ready_tokens, signals, wait_until};
use softhca_shm::{GracePeriod, Segment, notice};
use softhca_types::{Key, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

// Our tokens in the links' epoll descriptor.
const WAKE: u64 = 1;
const SERVICE: u64 = 2;
const WATCHED: u64 = 3;
/// How long to wait for a thread that we cannot wake.
const STOP_WAIT: Duration = Duration::from_secs(1);

pub struct ProgressThread {
    thread: std::thread::JoinHandle<()>,
    stopping: Arc<AtomicBool>,
}

/// What the thread sleeps on, and for how long. It is on the stack, which is all that a sleeper
/// touches.
#[derive(Clone, Copy)]
struct Sleep<'a> {
    /// The wake-up, the service's end and the sockets, each with whether it is watched.
    fds: [(BorrowedFd<'a>, bool); 3],
    limit: Option<Duration>,
}

impl Sleep<'_> {
    fn at_most(self, limit: Option<Duration>) -> Self {
        Sleep { limit: self.limit.into_iter().chain(limit).min(), ..self }
    }

    /// Says which of the descriptors are ready.
    fn wait(self) -> [bool; 3] {
        let Some(limit) = self.limit.and_then(|limit| Timespec::try_from(limit).ok()) else {
            // Unlike `poll`, this can still be woken after the program has closed the descriptors.
            let mut ready = ready_tokens(self.fds[2].0, true);
            let has = |token| ready.clone().any(|found| found == token);
            return [has(WAKE), has(SERVICE), ready.any(|token| token != WAKE && token != SERVICE)];
        };
        // A descriptor that is not to be watched gives way to one that asks for nothing.
        let mut entries =
            [(0, PollFlags::IN), (1, PollFlags::RDHUP), (2, PollFlags::IN)].map(|(at, flags)| {
                match self.fds[at] {
                    (fd, true) => PollFd::from_borrowed_fd(fd, flags),
                    _ => PollFd::from_borrowed_fd(self.fds[0].0, PollFlags::empty()),
                }
            });
        let _ = rustix::event::poll(&mut entries, Some(&limit));
        entries.map(|entry| !entry.revents().is_empty())
    }
}

impl ProgressThread {
    /// The thread runs inside `scope`.
    pub fn start(
        runtime: Arc<Runtime>,
        memory: Arc<dyn Memory>,
        scope: fn(&mut dyn FnMut()),
    ) -> Result<ProgressThread> {
        let (fabric, stopping) = (runtime.fabric.clone(), Arc::<AtomicBool>::default());
        let watch =
            |fd, token, flags| epoll::add(fabric.links.fd(), fd, EventData::new_u64(token), flags);
        watch(fabric.segment.wake_fd(), WAKE, EventFlags::IN)?;
        watch(fabric.service.socket(), SERVICE, EventFlags::RDHUP)?;
        let its = stopping.clone();
        let run = move || {
            let word = &runtime.fabric.segment.header().process.liveness;
            scope(&mut || liveness::while_alive(word, || runtime.run(&*memory, &its)))
        };
        // The thread inherits the mask, and so never takes one of the program's signals.
        let blocked = signals::block();
        let spawn = |size| {
            std::thread::Builder::new().name("softhca".into()).stack_size(size).spawn(run.clone())
        };
        // The program's exit handlers may run on it. After `mlockall` there may be no room for them.
        let thread = spawn(1 << 20).or_else(|_| spawn(256 << 10));
        drop(blocked);
        let thread =
            thread.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::AGAIN))?;
        wait_until(Duration::MAX, || {
            fabric.segment.is_alive()
                || thread.is_finished()
                || fabric.service.is_lost.load(Relaxed)
        });
        Ok(ProgressThread { thread, stopping })
    }

    pub fn stop(self, segment: &Segment) {
        // Release and acquire: the thread must not go back to sleep without seeing it.
        self.stopping.store(true, Release);
        segment.wake();
        self.thread.thread().unpark();
        // Otherwise only the service can wake it. If that has died too, the thread is left asleep.
        if descriptor::is_open(segment.wake_fd())
            || wait_until(STOP_WAIT, || self.thread.is_finished())
        {
            let _ = self.thread.join();
        }
        segment.header().process.liveness.store(0, SeqCst);
    }
}

impl Runtime {
    pub fn watch(&self, fd: BorrowedFd, watcher: Box<dyn Fn() + Send + Sync>) -> Result<()> {
        self.watcher.set(watcher).or(Err(Errno::BUSY))?;
        epoll::add(self.fabric.links.fd(), fd, EventData::new_u64(WATCHED), EventFlags::IN)
    }

    fn run(&self, memory: &dyn Memory, stopping: &AtomicBool) {
        NEVER_HOME.set(true);
        let (mut pacing, mut watch, mut ready, mut inline_due) = Default::default();
        let serve = AssertUnwindSafe(|| {
            loop {
                let mut sleep = None;
                memory.while_awake(&mut || {
                    sleep = self.turn(ready, &mut pacing, &mut watch);
                    let limit =
                        self.inline.tick(&self.objects, &self.fabric.segment, &mut inline_due);
                    sleep = sleep.map(|sleep| sleep.at_most(limit));
                });
                // After the turn, which may have taken the wake-up that `stop` sent.
                let Some(sleep) = sleep.filter(|_| !stopping.load(Acquire)) else { return };
                let sleep = sleep.at_most(memory.tend(&self.take_hot_regions()));
                ready = sleep.wait();
            }
        });
        if catch_unwind(serve).is_err() {
            self.fabric.diag.log.print("the progress thread has panicked, which fails the device");
        }
        if !stopping.load(Acquire) {
            let _ = catch_unwind(AssertUnwindSafe(|| memory.while_awake(&mut || self.fail_work())));
            // On this sign the service clears our guards, and senders give up.
            self.fabric.segment.header().process.liveness.store(0, SeqCst);
            memory.while_awake(&mut || self.lose_service());
        }
        // Adoption counts on this thread being one of the process's.
        while !stopping.load(Acquire) {
            // A flush may still wait for a sender to leave, while the program sleeps.
            let mut flush = || self.scheduler.serve_urgent();
            let served = catch_unwind(AssertUnwindSafe(|| memory.while_awake(&mut flush)));
            if served.is_ok() && self.scheduler.is_urgent() {
                std::thread::park_timeout(LONGEST_SLEEP);
            } else {
                std::thread::park();
            }
        }
    }

    /// Does what is due. `None` if the program has closed some of our descriptors.
    fn turn(
        &self,
        [woken, service_left, readable]: [bool; 3],
        pacing: &mut Pacing,
        watch: &mut SocketWatch,
    ) -> Option<Sleep<'_>> {
        let Fabric { segment, service, links, .. } = &*self.fabric;
        if woken {
            let _ = rustix::io::read(segment.wake_fd(), &mut [0; 8]);
        }
        if service_left {
            let _ = epoll::delete(links.fd(), service.socket());
            self.lose_service();
        }
        let pause = self.tend_sockets(watch, readable);
        self.answer_interrupts();
        self.answer_catch_up();
        self.watcher.get().inspect(|watcher| watcher());
        if !self.scheduler.is_polled(pacing) {
            self.run_timers(false);
        }
        let limit = self.scheduler.tick(pacing, woken).into_iter().chain(pause).min();
        let has_service = !service.is_lost.load(Relaxed);
        let fds = [
            (segment.wake_fd(), true),
            (service.socket(), has_service),
            (links.fd(), pause.is_none()),
        ];
        (fds.iter().all(|fd| descriptor::is_open(fd.0)) && !links.has_lost_a_socket())
            .then_some(Sleep { fds, limit })
    }

    fn take_hot_regions(&self) -> Vec<Key> {
        let places = self
            .fabric
            .segment
            .header()
            .hot_regions
            .iter()
            .filter(|place| place.load(Relaxed) != 0);
        places.map(|place| Key(place.swap(0, Acquire))).collect()
    }

    pub fn lose_service(&self) {
        if !self.fabric.service.is_lost.swap(true, Relaxed) {
            self.fabric.links.release_ports(self.fabric.segment.wake_fd());
            self.fabric.each_port(|port| port.raise(IBV_EVENT_DEVICE_FATAL));
        }
    }

    /// Moves every QP to ERR, and returns when no thread of ours is in a peer's memory.
    fn fail_work(&self) {
        self.qpns.break_all();
        // A QP that another thread is using interrupts again.
        let mut busy = self.objects.numbers();
        wait_until(Duration::MAX, || {
            for object in busy.drain(..).filter_map(|object| self.objects.get(object)) {
                // The one that has panicked may do so again.
                let _ = catch_unwind(AssertUnwindSafe(|| object.on_interrupt()));
            }
            busy.extend(self.fabric.segment.header().take_interrupts());
            busy.is_empty()
        });
        // A poller may still be filling a receive of another process's XRC SRQ.
        self.fabric.own_visits(GracePeriod::default()).wait();
    }

    fn answer_interrupts(&self) {
        let header = self.fabric.segment.header();
        // Acquire: pairs with `Segment::notify`.
        let notices = header.notices.swap(0, Acquire);
        if notices & notice::MAIL != 0 {
            answer_delegated(&self.fabric.own);
        }
        if notices & notice::PEER_LEFT != 0 {
            self.fabric.forget_the_dead();
            // It may have died between changing an object and interrupting.
            self.objects.numbers().into_iter().for_each(|object| header.interrupt(object));
        }
        if notices & notice::PORT_CHANGED != 0 {
            self.fabric.each_port(Port::report_changes);
        }
        if notices & notice::XRC_CHANGED != 0 {
            self.objects
                .xrc_handles
                .lock()
                .values()
                .flatten()
                .for_each(|&object| header.interrupt(object));
        }
        header
            .take_interrupts()
            .filter_map(|object| self.objects.get(object))
            .for_each(Object::on_interrupt);
        if notices & notice::PEER_LEFT != 0 {
            self.fabric.segment.trim();
        }
    }
}
