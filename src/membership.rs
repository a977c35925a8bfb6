//! The one HCA that all of this process's open contexts share.

use crate::memory::{HostMemory, locking};
use crate::{last_thread, options};
use parking_lot::Mutex;
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::Errno;
use softhca_control::client::Client;
use softhca_control::command::{AddTag, HoldPipe};
use softhca_control::debug::process_log;
use softhca_device::{CATCH_UP_WAIT, Config, Context, Hca, Service};
use softhca_driver::Device;
use softhca_os::event_pipe::EventPipe;
use softhca_os::fork::PerProcess;
use softhca_os::{event_pipe, heap, wait_until};
use softhca_types::{Qpn, Result};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

struct Membership {
    hca: Arc<Hca>,
    driver: Option<Arc<Device>>,
    contexts: usize,
}

static MEMBERSHIP: PerProcess<Mutex<Option<Membership>>> = PerProcess::new();
static FIRST_FABRIC: OnceLock<PathBuf> = OnceLock::new();

fn connect(fabric: &Path) -> Result<Service> {
    let client = Client::connect(fabric, &softhca_control::fabric::command()).map_err(|error| {
        process_log().print(format_args!("cannot join the fabric: {error}"));
        Errno::from_io_error(&error).unwrap_or(Errno::NODEV)
    });
    Service::new(client?)
}

fn join(fabric: &Path) -> Result<Membership> {
    let thread_scope = |run: &mut dyn FnMut()| {
        let _own = last_thread::own_thread();
        run()
    };
    let config = Config {
        wire: options::wants_packets(),
        diagnostics: options::diagnostics(),
        thread_scope,
    };
    let adopt = options::adoption()?;
    heap::check_malloc().and_then(|()| last_thread::follow_caller())?;
    FIRST_FABRIC.get_or_init(|| fabric.into());
    // SAFETY: only C's calls register memory, and they vouch for it as they would to a NIC.
    let memory = |heaps: &_, quiesce| unsafe { HostMemory::new(heaps, quiesce, adopt) };
    let hca = Hca::join(connect(fabric)?, config, memory).inspect_err(|_| HostMemory::close())?;
    for tag in options::traffic_tags() {
        // Only a service that has gone refuses this, and the next call will find that out.
        let _ = hca.service().call(&AddTag { tag });
    }
    locking::set_key_table(hca.keys().private_range());
    let mut member = Membership { hca, driver: None, contexts: 0 };
    if let Some(place) = options::virtio() {
        let refuse = |error: std::io::Error| {
            process_log().print(format_args!("cannot use the virtio device at {place}: {error}"));
            member.leave();
            Errno::from_io_error(&error).unwrap_or(Errno::NODEV)
        };
        member.driver = Some(Device::open(place, member.hca.clone()).map_err(refuse)?);
    }
    Ok(member)
}

impl Membership {
    fn leave(&self) {
        self.driver.iter().for_each(|driver| driver.close());
        locking::set_key_table(0..0);
        HostMemory::close();
        self.hca.leave();
    }
}

/// While a context is open, if the provider is a virtio driver.
pub fn driver() -> Option<Arc<Device>> {
    MEMBERSHIP.get().lock().as_ref()?.driver.clone()
}

pub fn current() -> Option<Arc<Hca>> {
    Some(MEMBERSHIP.get().lock().as_ref()?.hca.clone())
}

/// As `current`, or `None` if the lock is taken, perhaps by the thread that a signal handler
/// interrupts.
fn try_current() -> Option<Option<Arc<Hca>>> {
    let Some(membership) = MEMBERSHIP.peek() else { return Some(None) };
    Some(membership.try_lock()?.as_ref().map(|member| member.hca.clone()))
}

pub fn catch_up(qpn: Qpn) {
    wait_until(CATCH_UP_WAIT, || {
        try_current().inspect(|hca| hca.iter().for_each(|hca| hca.catch_up(qpn))).is_some()
    });
}

/// Opens a context, and joins the fabric if it is the first. The service keeps `writer`, so that
/// closing the context does not wake a thread that waits for an event.
pub fn open(
    fabric: &Path,
    device: u32,
    async_pipe: EventPipe,
    writer: OwnedFd,
) -> Result<Arc<Context>> {
    let mut membership = MEMBERSHIP.get().lock();
    let Membership { hca, contexts, .. } = match &mut *membership {
        Some(member) if member.hca.has_failed() => {
            process_log()
                .print("the device has failed; close every context before opening it again");
            return Err(Errno::IO);
        }
        Some(member) => member,
        vacant => vacant.insert(join(fabric)?),
    };
    *contexts += 1;
    let held = hca.service().call_with_fds(&HoldPipe {}, &[writer.as_fd()]);
    let opened = held.and_then(|_| Context::open(hca.clone(), device, async_pipe));
    drop(membership);
    opened.inspect_err(|_| release())
}

/// The last context ends the progress thread.
pub fn close(context: &Context) {
    context.close();
    release();
}

fn release() {
    let mut membership = MEMBERSHIP.get().lock();
    membership.iter_mut().for_each(|member| member.contexts -= 1);
    membership.take_if(|member| member.contexts == 0).inspect(Membership::leave);
}

/// The program's end of a completion channel. libibverbs closes that without a word to us, so the
/// service keeps the writing end, and lets go when nobody reads.
pub fn create_channel() -> Result<OwnedFd> {
    let (reader, writer) = event_pipe::create()?;
    let hold = |service: &Service| service.call_with_fds(&HoldPipe {}, &[writer.as_fd()]);
    match current() {
        Some(hca) => hold(hca.service()),
        // A forked child that has not used its parent's context yet.
        None => hold(&connect(FIRST_FABRIC.get().ok_or(Errno::NODEV)?)?),
    }
    .map(|_| reader)
}

pub fn before_exit() {
    try_current().flatten().inspect(|hca| hca.before_exit());
}
