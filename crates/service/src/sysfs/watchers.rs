//! The processes that may read the counters at any time. With none, the service need never wake.

use super::counters::LIFESPAN;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::OwnedFd;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Watchers {
    pidfds: BTreeMap<i32, OwnedFd>,
    due: Option<Instant>,
}

impl Watchers {
    pub fn add(&mut self, pid: i32) {
        let pidfd = Pid::from_raw(pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        self.pidfds.extend(pidfd.map(|pidfd| (pid, pidfd)));
    }

    /// How long until the counters are next wanted, if they are.
    pub fn wait(&self) -> Option<Duration> {
        self.due.map(|due| due.saturating_duration_since(Instant::now()))
    }

    /// Notes that the counters have been written, which `took` some time.
    pub fn served(&mut self, took: Duration) {
        self.pidfds.retain(|_, pidfd| {
            poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) != Ok(1)
        });
        // Counting a great many QPs must not become most of what the service does.
        self.due = (!self.pidfds.is_empty()).then(|| Instant::now() + LIFESPAN.max(20 * took));
    }
}
