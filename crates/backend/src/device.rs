//! The virtio device: its queues together, their order, and its failure and reset.

use crate::commands::{self, MAX_REQUEST};
use crate::guest::{Guest, Host, Pipe};
use crate::memory::GuestMemory;
use crate::regions::Registrar;
use crate::ring::{Broken, Chain, Ring, signal};
use crate::work::{BATCH, Queues, rounds_behind};
use rustix::event::epoll;
use rustix::fd::OwnedFd;
use rustix::io::Errno;
use softhca_abi::IBV_EVENT_DEVICE_FATAL;
use softhca_device::{Config, Context, Hca, Service};
use softhca_types::{Result, because};
use softhca_virtio::control::{Command, Event, GOOD, NextEvent, QueryError};
use softhca_virtio::{CONTROL_QUEUE, QUEUES};
use std::sync::Arc;
use virtio_queue::QueueT;
use zerocopy::IntoBytes;

const FATAL: Event = Event { kind: IBV_EVENT_DEVICE_FATAL, handle: 0 };

pub struct Device {
    pub guest: Guest,
    pub memory: GuestMemory,
    pub rings: Vec<Ring>,
    /// Has the rings' kicks.
    pub epoll: Arc<OwnedFd>,
    chains: [Chain; BATCH],
    /// For how many more rounds the next command waits for the sends before it.
    delay: u16,
    /// The NEXT_EVENT that is waiting.
    listener: Option<Chain>,
    /// Why it has failed, until it is reset.
    failure: Option<String>,
}

impl Device {
    /// Joins the fabric of `service`, on its first device.
    pub fn new(service: Service, config: Config) -> Result<Device> {
        let (registrar, mut memory) = (Registrar::default(), None);
        let hca = Hca::join(service, config, |heaps, _| {
            memory = Some(GuestMemory::new(heaps.clone()));
            Ok(registrar.clone())
        })?;
        let (async_events, completions) = (Pipe::new()?, Pipe::new()?);
        let context = Context::open(hca, 0, async_events.end.clone())?;
        Ok(Device {
            guest: Guest::new(Arc::new(Host { context, registrar, async_events, completions })),
            memory: memory.ok_or(Errno::IO)?,
            rings: (0..QUEUES).map(|_| Ring::new()).collect(),
            epoll: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            chains: Default::default(),
            delay: 0,
            listener: None,
            failure: None,
        })
    }

    fn queues(&mut self) -> (Queues<'_>, &mut Guest) {
        let Device { rings, memory, chains, guest, .. } = self;
        (Queues { rings, memory: memory.map(), chains }, guest)
    }

    /// Does what the guest has asked for, and says whether there was anything.
    pub fn work(&mut self) -> bool {
        // Whatever was posted before a command takes effect before it.
        let commands = self.on_control(|ring, device| ring.pending(&device.map())).unwrap_or(0);
        let (mut queues, guest) = self.queues();
        let has_worked = queues.work(guest).unwrap_or_else(|broken| self.fail(&broken.0));
        self.delay = match self.delay {
            _ if commands == 0 => 0,
            0 => rounds_behind(&self.guest),
            delay => delay - 1,
        };
        if commands > 0 && self.delay == 0 {
            self.command();
        }
        self.send_event() || has_worked || commands > 0
    }

    /// If the control queue is broken, it is not looked at again.
    fn on_control<T>(
        &mut self,
        act: impl FnOnce(&mut Ring, &GuestMemory) -> Result<T, Broken>,
    ) -> Option<T> {
        let outcome = act(&mut self.rings[CONTROL_QUEUE], &self.memory);
        let stop = |Broken(why)| {
            self.fail(&why);
            self.listener = None;
            self.rings[CONTROL_QUEUE].queue.set_ready(false);
        };
        outcome.map_err(stop).ok()
    }

    fn command(&mut self) -> Option<()> {
        let mut chain = Chain::default();
        let room = self.on_control(|ring, memory| {
            ring.take(&memory.map(), std::slice::from_mut(&mut chain), MAX_REQUEST)?;
            chain.room().checked_sub(1).ok_or(Broken("a command has no room for a status".into()))
        })?;
        let (guest, number) = (&mut self.guest, chain.input.first().copied().unwrap_or(u8::MAX));
        let reply = match (number, &self.failure) {
            (NextEvent::NUMBER, _) if self.listener.is_none() && room >= size_of::<Event>() => {
                self.listener = Some(chain);
                return Some(());
            }
            (NextEvent::NUMBER, _) => {
                let errno = because!(Errno::INVAL, "another is waiting, or it has no room");
                commands::refuse(guest, number, errno)
            }
            (_, Some(why)) if number != QueryError::NUMBER => {
                commands::refuse(guest, number, because!(Errno::IO, "the device has failed: {why}"))
            }
            _ => commands::execute(guest, &self.memory, &chain.input, room),
        };
        // What the command has flushed is in its CQ when it returns.
        let (mut queues, guest) = self.queues();
        queues.deliver(guest).unwrap_or_else(|broken| self.fail(&broken.0));
        self.answer(&chain, &reply)
    }

    fn answer(&mut self, chain: &Chain, reply: &[u8]) -> Option<()> {
        self.on_control(|ring, memory| {
            ring.finish(&memory.map(), chain, reply).and_then(|()| ring.interrupt(&memory.map()))
        })
    }

    fn send_event(&mut self) -> bool {
        let Some(chain) = self.listener.take_if(|_| !self.guest.events.is_empty()) else {
            return false;
        };
        let event = self.guest.events.pop_front().unwrap_or(FATAL);
        self.answer(&chain, &[&[GOOD], event.as_bytes()].concat()).is_some()
    }

    /// Destroys all that the guest has made, and tells it. Returns true, as that was work.
    #[cold]
    pub fn fail(&mut self, why: &str) -> bool {
        if self.failure.is_none() {
            self.guest.host.log().error(format_args!("the guest's device has failed: {why}"));
            self.failure = Some(why.into());
            self.guest.destroy_objects();
            self.guest.events.push_back(FATAL);
            self.send_event();
            signal(&self.rings[CONTROL_QUEUE].error);
        }
        true
    }

    /// A driver that is still there hears of it as a failure.
    pub fn reset(&mut self) {
        self.guest.destroy_objects();
        if self.listener.is_some() {
            self.guest.events.push_back(FATAL);
            self.send_event();
        }
        // Telling it may have failed the device.
        self.guest.events.clear();
        (self.failure, self.delay) = (None, 0);
    }

    /// Before sleeping, with `wanted`: after that, and one more `work` that finds nothing, whatever
    /// needs us makes a descriptor readable.
    pub fn want_wake_ups(&mut self, wanted: bool) {
        self.on_control(|ring, memory| ring.want_kicks(&memory.map(), wanted));
        let (mut queues, guest) = self.queues();
        if let Err(broken) = queues.want_kicks(guest, wanted) {
            self.fail(&broken.0);
        }
        self.guest.cqs.iter().filter(|_| wanted).for_each(|cq| cq.cq.arm(false));
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.guest.destroy_objects();
        let context = &self.guest.host.context;
        context.hca.before_exit();
        context.close();
        context.hca.leave();
    }
}
