//! What `--fault` and `--capture` put between a process and its sockets. Without them there is no
//! tap.

use super::faults::{DelayLine, FaultInjector};
use crate::diag::Diagnostics;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::{AsFd, BorrowedFd};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use softhca_os::descriptor::Descriptor;
use softhca_os::log::Log;
use softhca_os::now;
use softhca_roce::{Header, Kind, icrc};
use softhca_types::{Result, Route};
use softhca_wire::capture;
use softhca_wire::capture::Capture;
use std::sync::Arc;
use std::time::Duration;

/// A link that holds this many packets takes no more.
const MAX_HELD: usize = 4096;
/// How soon a full socket is tried again.
const RETRY: Duration = Duration::from_micros(200);

type File = Capture<Descriptor>;

pub struct Tap {
    injector: Mutex<FaultInjector>,
    capture: Mutex<Option<File>>,
    /// Readable when a held packet is due, and the time for which it is set.
    timer: Descriptor,
    alarm: Mutex<Option<Duration>>,
    log: Log,
}

/// A link's socket, and its way to send one packet as it is.
pub trait Exit {
    fn socket(&self) -> BorrowedFd<'_>;
    fn send_one(&self, route: &Route, packet: &[u8]) -> Result<()>;
}

impl Tap {
    pub fn new(Diagnostics { faults, capture, log, .. }: &Diagnostics) -> Result<Option<Arc<Tap>>> {
        let file = capture.as_ref().and_then(|path| {
            let complain = |errno: &Errno| {
                log.error(format_args!("cannot capture to {}: {errno}", path.display()))
            };
            softhca_control::debug::open_capture(path)
                .and_then(|file| capture::join(file, path))
                .inspect_err(complain)
                .ok()
        });
        if file.is_none() && !faults.need_packets() {
            return Ok(None);
        }
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Some(Arc::new(Tap {
            injector: Mutex::new(FaultInjector::new(faults.clone())),
            capture: Mutex::new(file.map(Descriptor::new).transpose()?.map(Capture::new)),
            timer: Descriptor::new(timer)?,
            alarm: Mutex::new(None),
            log: log.clone(),
        })))
    }

    pub fn timer(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }

    /// Also makes the timer unreadable.
    fn set_timer(&self, alarm: &mut Option<Duration>, time: Option<Duration>) {
        let it_value = time.and_then(|time| time.try_into().ok()).unwrap_or_default();
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &once);
        *alarm = time;
    }

    /// Whether the timer has run out. If so, `release` must be called for every link.
    pub fn has_rung(&self) -> bool {
        let alarm = &mut *self.alarm.lock();
        alarm.filter(|&time| time <= now()).inspect(|_| self.set_timer(alarm, None)).is_some()
    }

    fn record(&self, write: impl FnOnce(&mut File) -> Result<()>) {
        let mut capture = self.capture.lock();
        if let Some(Err(errno)) = capture.as_mut().map(write) {
            self.log.error(format_args!("the capture ends here: {errno}"));
            *capture = None;
        }
    }

    pub fn note_arrival(&self, route: &Route, batch: &[u8], segment: usize) {
        for (index, packet) in batch.chunks(segment).enumerate() {
            self.record(|capture| capture.received(route, index, packet));
        }
    }

    /// Takes a batch in place of the socket, and fills in its ICRCs.
    pub fn send(
        &self,
        (exit, line): (&impl Exit, &mut DelayLine),
        route: &Route,
        packets: &mut [u8],
        segment: usize,
    ) -> Result<()> {
        let now = now();
        let _ = self.release(exit, line, now);
        if line.len() >= MAX_HELD || line.due().is_some_and(|due| due <= now) {
            return Err(Errno::AGAIN);
        }
        for packet in packets.chunks_mut(segment) {
            icrc::seal(route, 0, packet);
            let kind = Header::decode(packet).map(|(header, _)| header.kind);
            let fate = self.injector.lock().roll(matches!(kind, Some(Kind::Request(_))));
            line.push(route, packet, fate, now);
        }
        self.release(exit, line, now)
    }

    /// Sends the packets that are due by `time`. An error means that one was lost.
    pub fn release(&self, exit: &impl Exit, line: &mut DelayLine, time: Duration) -> Result<()> {
        let (mut outcome, mut is_full) = (Ok(()), false);
        line.release(time, |route, packet| {
            // Asked first, so that a packet is not recorded at each attempt.
            let mut entry = [PollFd::from_borrowed_fd(exit.socket(), PollFlags::OUT)];
            is_full = poll(&mut entry, Some(&Timespec::default())) == Ok(0);
            if !is_full {
                self.record(|capture| capture.sending(route, packet));
                match exit.send_one(route, packet) {
                    Err(Errno::AGAIN) => is_full = true,
                    sent => outcome = outcome.and(sent),
                }
            }
            !is_full
        });
        let (due, alarm) =
            (if is_full { Some(now() + RETRY) } else { line.due() }, &mut *self.alarm.lock());
        if due.is_some_and(|due| alarm.is_none_or(|alarm| due < alarm)) {
            self.set_timer(alarm, due);
        }
        outcome
    }
}
