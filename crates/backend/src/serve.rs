//! The back end's loop: it polls the queues while that pays, and otherwise sleeps.

use crate::device::Device;
use crate::protocol::{KICK, next_placed};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fd::AsFd;
use softhca_device::{Config, Service};
use softhca_os::{ready_tokens, timestamp};
use softhca_types::reason::EXPLAINS_CALLS;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use vhost::vhost_user::{BackendReqHandler, Error};

const MESSAGE: u64 = KICK + 1;
const ASYNC_EVENT: u64 = KICK + 2;
const COMPLETION: u64 = KICK + 3;

// Times are in nanoseconds.
/// How long a busy back end leaves messages and events waiting.
const TURN: u64 = 500_000;
const LONGEST_POLL: u64 = 100_000;
/// After this many sleeps, a window that has shrunk is tried at its full length.
const RETRY_AFTER: u32 = 64;

/// How long to poll after the last work. Polling that finds nothing may be keeping the guest from
/// the core, so it is halved each time.
struct Window {
    len: u64,
    sleeps: u32,
}

impl Window {
    /// Works for one turn at most. Says whether the window has passed with nothing to do.
    fn poll(&mut self, device: &mut Device) -> bool {
        let start = timestamp();
        let (mut worked_at, mut has_waited) = (start, false);
        loop {
            let (has_worked, now) = (device.work(), timestamp());
            if has_worked {
                worked_at = now;
                self.len = if has_waited { LONGEST_POLL } else { self.len };
            } else if now - worked_at >= self.len {
                self.sleeps = (self.sleeps + 1) % RETRY_AFTER;
                self.len = if self.sleeps == 0 { LONGEST_POLL } else { self.len / 2 };
                return true;
            }
            if now - start >= TURN {
                return false;
            }
            has_waited = !has_worked;
        }
    }
}

fn lock(device: &Mutex<Device>) -> MutexGuard<'_, Device> {
    device.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Serves the front end at `socket` as a member of the fabric of `service`, until it hangs up.
pub fn serve(socket: UnixStream, service: Service, config: Config) -> io::Result<()> {
    // The guest can ask why a command has failed.
    EXPLAINS_CALLS.store(true, Relaxed);
    let device = Device::new(service, config)?;
    let (epoll, host) = (device.epoll.clone(), device.guest.host.clone());
    for (fd, token) in [
        (socket.as_fd(), MESSAGE),
        (host.async_events.reader.as_fd(), ASYNC_EVENT),
        (host.completions.reader.as_fd(), COMPLETION),
    ] {
        epoll::add(&*epoll, fd, EventData::new_u64(token), EventFlags::IN)?;
    }
    let shared = Arc::new(Mutex::new(device));
    let mut messages = BackendReqHandler::from_stream(socket.try_clone()?, shared.clone());
    let (mut window, mut is_called) = (Window { len: LONGEST_POLL, sleeps: 0 }, false);
    loop {
        let mut device = lock(&shared);
        // A front end sends hundreds of messages to start the device.
        let is_idle = std::mem::take(&mut is_called) || window.poll(&mut device);
        let sleeps = is_idle && {
            device.want_wake_ups(true);
            !device.work()
        };
        let ready = ready_tokens(epoll.as_fd(), sleeps);
        if is_idle {
            device.want_wake_ups(false);
        }
        for token in ready {
            match token {
                MESSAGE => is_called = true,
                ASYNC_EVENT => device.guest.collect_events(),
                COMPLETION => _ = rustix::io::read(&host.completions.reader, &mut [0; 1024]),
                _ => {}
            }
        }
        drop(device);
        let handle = || match (next_placed(&socket), messages.handle_request()) {
            (Some(queue), Err(Error::InvalidMessage)) => lock(&shared).misplace(queue),
            (_, outcome) => outcome,
        };
        match is_called.then(handle) {
            None | Some(Ok(())) => {}
            Some(Err(Error::Disconnected | Error::SocketBroken(_))) => return Ok(()),
            Some(Err(Error::ReqHandlerError(error))) => return Err(error),
            Some(Err(error)) => return Err(io::Error::other(error)),
        }
    }
}
