//! The device as one process has it: commands, completions, events and failure.

use crate::arena::{RING_SIZE, slots_of};
use crate::control::{Answer, Control};
use crate::pci::Pci;
use crate::queues::Queues;
use crate::ring::{Ring, SlotRing};
use crate::socket::Socket;
use crate::transport::{Place, Transport};
use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fd::AsFd;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::command::MirrorDevice;
use softhca_core::CompletionQueue;
use softhca_device::Hca;
use softhca_os::descriptor::Descriptor;
use softhca_os::{now, sleep};
use softhca_types::{QpState, Result, because, demand};
use softhca_virtio::control::*;
use softhca_virtio::work::Completion;
use softhca_virtio::{CONTROL_QUEUE, MAX_CQ, MAX_QP, ModifyQp, PAGE, QUEUES, completion_queue};
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use zerocopy::{FromZeros, IntoBytes};

/// Then a waiter sleeps. Yielding instead would cost a time slice on a busy core.
const SPINNING: Duration = Duration::from_micros(20);

const FEW_BUFFERS: u16 = 4;

pub struct Device {
    pub(crate) transport: Arc<dyn Transport>,
    hca: Arc<Hca>,
    control: Mutex<Control>,
    pub config: ConfigSpace,
    /// Each is made at its first use, and outlives the objects that have it.
    rings: Vec<OnceLock<Mutex<SlotRing>>>,
    pub(crate) cqs: Vec<Mutex<Option<Arc<CompletionQueue>>>>,
    /// A bit for each CQ that has had a completion, which may have used up the device's arming.
    popped: AtomicU64,
    pub(crate) qps: Vec<Mutex<Option<Arc<Queues>>>>,
    pub(crate) lives: AtomicU32,
    /// An epoll descriptor, which the progress thread watches.
    interrupts: Descriptor,
    port_has_changed: AtomicBool,
    has_failed: AtomicBool,
    is_flushed: AtomicBool,
}

impl Device {
    /// `hca` must be on a fabric that is only for this device's drivers.
    pub fn open(place: &Place, hca: Arc<Hca>) -> io::Result<Arc<Device>> {
        let transport: Arc<dyn Transport> = match place {
            Place::Socket(path) => Arc::new(Socket::connect(path)?),
            Place::Pci(function) => Arc::new(Pci::open(function)?),
        };
        let interrupts = Descriptor::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)?;
        for (at, fd) in transport.interrupts().into_iter().enumerate() {
            let flags = if at == 0 { EventFlags::IN } else { EventFlags::RDHUP };
            epoll::add(&interrupts, fd, EventData::new_u64(0), flags)?;
        }
        let (popped, lives, port_has_changed, has_failed, is_flushed) = Default::default();
        let mut device = Device {
            control: Mutex::new(Control::new(&*transport)?),
            transport,
            hca,
            config: ConfigSpace::new_zeroed(),
            rings: (0..QUEUES).map(|_| OnceLock::new()).collect(),
            cqs: (0..MAX_CQ).map(|_| Mutex::default()).collect(),
            qps: (0..MAX_QP).map(|_| Mutex::default()).collect(),
            popped,
            lives,
            interrupts,
            port_has_changed,
            has_failed,
            is_flushed,
        };
        let config = device.exchange(&mut device.control.lock(), &QueryConfig {}, &[])?;
        device.config =
            (config.filter(|config| config.extensions == EXTENSIONS)).ok_or_else(|| {
                io::Error::other("it lacks softhca's extensions, or has another version")
            })?;
        let most_pages = (device.control.get_mut().room() - 1 - size_of::<RegUserMr>()) / 8;
        device.config.max_mr_size = device.config.max_mr_size.min((most_pages as u64 - 1) * PAGE);
        // The next command publishes it.
        device.control.get_mut().listen();
        device.mirror().map_err(|errno| match errno {
            Errno::PERM => {
                io::Error::other("it must be chosen before `softhca run` or `softhca env`")
            }
            other => other.into(),
        })?;
        let device = Arc::new(device);
        let weak = Arc::downgrade(&device);
        let on_interrupt = move || weak.upgrade().iter().for_each(|device| device.on_interrupt());
        device.hca.watch(device.interrupts.as_fd(), Box::new(on_interrupt))?;
        // For what has happened meanwhile.
        device.hca.wake();
        Ok(device)
    }

    /// Lets go of the device, which destroys whatever is left there.
    pub fn close(&self) {
        self.is_flushed.store(true, SeqCst);
        self.stop();
    }

    fn stop(&self) -> bool {
        let is_first = !self.has_failed.swap(true, SeqCst);
        if is_first {
            self.transport
                .interrupts()
                .iter()
                .for_each(|fd| _ = epoll::delete(&self.interrupts, fd));
            self.transport.stop();
        }
        is_first
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    /// The progress thread does the rest, as the caller may hold any lock.
    #[cold]
    fn fail(&self, why: &str) -> Errno {
        if self.stop() {
            self.hca.diagnostics().log.error(format_args!("the virtio device has failed: {why}"));
            self.hca.wake();
        }
        because!(Errno::IO, "the device has failed")
    }

    /// Waits for the device to do something that takes it no time, if it is running.
    pub(crate) fn wait(&self, mut is_done: impl FnMut() -> bool) -> Result<()> {
        let mut start = None;
        while !is_done() {
            let time = now();
            match time - *start.get_or_insert(time) {
                _ if self.has_failed() => return Err(self.fail("")),
                waited if waited < SPINNING => std::hint::spin_loop(),
                _ if self.transport.is_gone() => return Err(self.fail("its back end has gone")),
                // This process may have been the one that was stopped.
                waited if waited > self.transport.patience() => {
                    sleep(Duration::from_secs(1));
                    return if is_done() { Ok(()) } else { Err(self.fail("it does not answer")) };
                }
                waited => sleep((waited / 8).min(Duration::from_millis(10))),
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn publish(&self, ring: &mut Ring) {
        if ring.publish() && !self.has_failed() {
            self.transport.kick(ring.queue);
        }
    }

    /// Handles the events that have come, and says whether a reply has.
    fn take_answers(&self, control: &mut Control) -> bool {
        let mut has_reply = false;
        while let Some(answer) = control.next_answer() {
            match answer {
                Answer::Reply => has_reply = true,
                Answer::Event(event) => {
                    self.on_event(event);
                    control.listen();
                    self.publish(&mut control.ring);
                }
            }
        }
        has_reply
    }

    /// `None` if the device refuses.
    fn exchange<C: Command>(
        &self,
        control: &mut Control,
        request: &C,
        rest: &[u8],
    ) -> Result<Option<C::Reply>> {
        demand!(!self.has_failed(), Errno::IO, "the device has failed")?;
        control.ring.want_interrupts(false);
        control.ask(request, rest);
        self.publish(&mut control.ring);
        self.wait(|| self.take_answers(control))?;
        control.ring.want_interrupts(true);
        self.take_answers(control);
        Ok(control.reply::<C>())
    }

    pub(crate) fn call_with<C: Command>(&self, request: &C, rest: &[u8]) -> Result<C::Reply> {
        let control = &mut *self.control.lock();
        if let Some(reply) = self.exchange(control, request, rest)? {
            return Ok(reply);
        }
        let Refusal { errno, reason } =
            self.exchange(control, &QueryError {}, &[])?.ok_or(Errno::IO)?;
        let (errno, reason) = (
            Errno::from_raw_os_error(errno.clamp(1, 4095) as i32),
            String::from_utf8_lossy(&reason),
        );
        Err(because!(errno, "{}", reason.trim_end_matches('\0')))
    }

    pub(crate) fn call<C: Command>(&self, request: &C) -> Result<C::Reply> {
        self.call_with(request, &[])
    }

    pub fn port(&self) -> Result<PortConfig> {
        self.call(&QueryPort {})
    }

    /// Has our own fabric's device take on the port's state and GIDs, which libibverbs reads from
    /// sysfs. That raises the port's events too.
    fn mirror(&self) -> Result<()> {
        let PortConfig { state, active_mtu, gid_tbl_len, .. } = self.port()?;
        let (guid, is_up) =
            (self.config.sys_image_guid.to_ne_bytes(), (state == IBV_PORT_ACTIVE).into());
        let mut mirror = MirrorDevice { guid, is_up, active_mtu, gids: [[0; 16]; _] };
        for (index, gid) in (0..gid_tbl_len).zip(&mut mirror.gids) {
            *gid = self.call(&QueryGid { index })?;
        }
        self.hca.service().call(&mirror)
    }

    /// It runs under `control`, so it cannot meet a later object that has the handle.
    fn on_event(&self, Event { kind, handle }: Event) -> Option<()> {
        match kind {
            IBV_EVENT_DEVICE_FATAL => _ = self.fail("its back end says so, and has logged why"),
            IBV_EVENT_CQ_ERR => self.cqs.get(handle as usize)?.lock().as_ref()?.overrun(),
            IBV_EVENT_QP_FATAL..=IBV_EVENT_SQ_DRAINED => {
                let place = self.qps.get(handle as usize)?.lock();
                let qp = place.as_ref()?;
                if kind < IBV_EVENT_COMM_EST {
                    qp.state.store(QpState::Error as u8, Relaxed);
                }
                qp.events.raise(kind)
            }
            _ => {
                self.port_has_changed.store(true, SeqCst);
                self.hca.wake()
            }
        }
        Some(())
    }

    /// The progress thread calls it whenever it is awake.
    fn on_interrupt(&self) {
        if !self.has_failed() {
            self.transport.acknowledge();
            if self.transport.is_gone() {
                self.fail("its back end has gone");
            }
            self.take_answers(&mut self.control.lock());
        }
        self.pump_all();
        self.renew_armings();
        if self.port_has_changed.swap(false, SeqCst) {
            let _ = self.mirror();
        }
        if self.has_failed() && !self.is_flushed.swap(true, SeqCst) {
            self.pump_all();
            self.qps.iter().for_each(|place| place.lock().iter().for_each(|qp| qp.flush()));
            self.hca.raise_fatal();
        }
    }

    /// A completion that has disarmed the device need not fire our CQ: its QP may have gone.
    fn renew_armings(&self) {
        let popped = self.popped.swap(0, SeqCst);
        for cqn in (0..MAX_CQ).filter(|cqn| popped >> cqn & 1 != 0) {
            let arming = self.cqs[cqn as usize].lock().as_ref().and_then(|cq| cq.arming());
            arming.into_iter().for_each(|solicited_only| self.arm(cqn, solicited_only));
        }
    }

    /// Our own CQ must be armed first, or an interrupt could find it disarmed.
    pub(crate) fn arm(&self, cqn: u32, solicited_only: bool) {
        let flags = if solicited_only { NOTIFY_SOLICITED } else { NOTIFY_ANY };
        let _ = self.call(&ReqNotifyCq { cqn, flags });
        self.pump(cqn);
    }

    pub(crate) fn pump_all(&self) {
        (0..MAX_CQ).for_each(|cqn| self.pump(cqn));
    }

    /// Readies the ring of a new object's queue.
    pub(crate) fn prepare_ring(&self, queue: usize, slot_len: usize) -> Result<()> {
        let place = self.rings.get(queue).filter(|_| queue != CONTROL_QUEUE).ok_or(Errno::PROTO)?;
        if place.get().is_none() {
            let slots = slots_of(queue)..slots_of(queue) + usize::from(RING_SIZE) * slot_len;
            let ring = Ring::new(self.transport.arena().clone(), queue);
            let mut ring = SlotRing::new(ring, slot_len, self.transport.expose(slots)?);
            if queue < completion_queue(MAX_CQ) {
                ring.offer_all();
                self.publish(&mut ring.ring);
            } else {
                ring.ring.want_interrupts(false);
            }
            let _ = place.set(Mutex::new(ring));
        }
        Ok(())
    }

    /// Of a live object.
    #[inline]
    pub(crate) fn ring(&self, queue: usize) -> &Mutex<SlotRing> {
        self.rings[queue].get().expect("it was prepared")
    }

    /// Moves a CQ's completions out of its ring.
    #[inline]
    pub(crate) fn pump(&self, cqn: u32) {
        let Some(ring) = self.rings[completion_queue(cqn)].get() else { return };
        let (mut ring, mut completion) = (ring.lock(), Completion::new_zeroed());
        let (mut count, mut overruns) = (0, false);
        while count < RING_SIZE && ring.pop(completion.as_mut_bytes()) {
            count += 1;
            if let Some(place) = self.qps.get(completion.qp_num as usize)
                && let Some(qp) = &*place.lock()
            {
                let overran = || [&qp.sending, &qp.receiving].map(|one| one.cq.has_overrun());
                let before = overran();
                qp.complete(completion.read());
                overruns |= overran() != before;
            }
        }
        if count > 0 && self.popped.load(SeqCst) >> cqn & 1 == 0 {
            self.popped.fetch_or(1 << cqn, SeqCst);
        }
        // A poller gets its completion sooner if a few buffers wait for its next call.
        if ring.ring.unpublished() > if count == 0 { 0 } else { FEW_BUFFERS } {
            self.publish(&mut ring.ring);
        }
        drop(ring);
        if overruns {
            self.fail_users_of_overrun_cqs();
        }
    }

    /// The device has more room than our CQs, as its ring adds to it, so this is left to us.
    #[cold]
    fn fail_users_of_overrun_cqs(&self) {
        // It keeps the handles from being given to other QPs.
        let control = &mut *self.control.lock();
        for (qpn, place) in (0..).zip(&self.qps) {
            let is_hit = place.lock().as_ref().is_some_and(|qp| {
                let is_working = (1..QpState::Error as u8).contains(&qp.state.load(Relaxed));
                is_working && (qp.sending.cq.has_overrun() || qp.receiving.cq.has_overrun())
            });
            let (attr_mask, qp_state) = (IBV_QP_STATE, IBV_QPS_ERR);
            let fail = ModifyQp { qpn, attr_mask, qp_state, ..ModifyQp::new_zeroed() };
            if is_hit && self.exchange(control, &fail, &[]).is_ok() {
                self.on_event(Event { kind: IBV_EVENT_QP_FATAL, handle: qpn });
            }
        }
    }
}
