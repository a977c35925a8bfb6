//! The driver as a vhost-user front end, with no virtual machine.
//!
//! "Physical" memory is the arena, and windows on the file into which the program's registered pages
//! have been moved. A page's address is its offset in that file.

use crate::arena::{Arena, COMMANDS, RING_SIZE, parts_of};
use crate::transport::{Pages, Shared, Transport};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use softhca_os::descriptor::Descriptor;
use softhca_os::mapping::Mapping;
use softhca_types::{Result, because, demand};
use softhca_virtio::{CONTROL_QUEUE, F_VERSION_1, PAGE, QUEUES, send_queue};
use std::collections::hash_map::Entry;
use std::io;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use vhost::vhost_user::message::{VhostUserHeaderFlag, VhostUserVirtioFeatures};
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Feature};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::EventFd;

/// With room for the list of an 8 GiB region.
const ARENA_LEN: usize = COMMANDS + (17 << 20);
/// The arena's address. No segment has its pages at these offsets.
const ARENA: u64 = 1 << 58;
/// It divides the size of any segment.
const WINDOW: u64 = softhca_shm::MIN_SIZE;
/// The back end has room for 4,096 regions, of which the arena is one.
const MAX_WINDOWS: usize = 4095;

pub struct Socket {
    arena: Arc<Arena>,
    socket: Descriptor,
    /// The back end serves all queues at a kick of any, so one is enough.
    kick: Descriptor,
    call: Descriptor,
    /// How many regions use each window. It is held while the socket is in use.
    windows: Mutex<FxHashMap<u64, usize>>,
}

fn event_fd(fd: impl AsFd) -> io::Result<EventFd> {
    let copy = fd.as_fd().try_clone_to_owned()?;
    // SAFETY: the copy is ours to give.
    Ok(unsafe { EventFd::from_raw_fd(copy.into_raw_fd()) })
}

fn region(file: BorrowedFd, addr: u64, offset: u64, len: u64) -> VhostUserMemoryRegionInfo {
    VhostUserMemoryRegionInfo {
        guest_phys_addr: addr,
        memory_size: len,
        userspace_addr: addr,
        mmap_offset: offset,
        mmap_handle: file.as_raw_fd(),
    }
}

impl Socket {
    pub fn connect(path: &Path) -> io::Result<Socket> {
        let stream = UnixStream::connect(path)?;

        let file = memfd_create("softhca-virtqueues", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, ARENA_LEN as u64)?;
        let new_event = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let socket = Socket {
            arena: Arc::new(Arena(Mapping::shared(&file, 0, ARENA_LEN)?)),
            socket: Descriptor::new(stream.into())?,
            kick: Descriptor::new(new_event()?)?,
            call: Descriptor::new(new_event()?)?,
            windows: Mutex::default(),
        };
        let (kick, call, unused) =
            (event_fd(&socket.kick)?, event_fd(&socket.call)?, event_fd(new_event()?)?);
        socket.talk(|front| {
            front.set_owner()?;
            front.set_features(F_VERSION_1 | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())?;
            front.set_mem_table(&[region(file.as_fd(), ARENA, 0, ARENA_LEN as u64)])?;
            for queue in 0..QUEUES {
                let [desc_table_addr, avail_ring_addr, used_ring_addr] =
                    parts_of(queue).map(|offset| ARENA + offset as u64);
                let place = VringConfigData {
                    desc_table_addr,
                    avail_ring_addr,
                    used_ring_addr,
                    ..Default::default()
                };
                front.set_vring_num(queue, RING_SIZE)?;
                front.set_vring_addr(queue, &place)?;
                front
                    .set_vring_kick(queue, if queue == CONTROL_QUEUE { &kick } else { &unused })?;
                if queue < send_queue(0) {
                    front.set_vring_call(queue, &call)?;
                }
                front.set_vring_enable(queue, true)?;
            }
            // Its reply shows that all the rest has been done.
            front.get_queue_num().map(drop)
        })?;
        Ok(socket)
    }

    /// A `Frontend` owns its descriptor, which the program might close or a child inherit. So each
    /// exchange has a new one, which must learn the features again.
    fn talk<T>(&self, say: impl FnOnce(&mut Frontend) -> vhost::Result<T>) -> io::Result<T> {
        let stream = UnixStream::from(self.socket.as_fd().try_clone_to_owned()?);
        let mut front = Frontend::from_stream(stream, QUEUES as u64);
        let wanted = Feature::MQ | Feature::REPLY_ACK | Feature::CONFIGURE_MEM_SLOTS;
        (front.get_features().and_then(|_| front.set_protocol_features(wanted)))
            .and_then(|()| say(&mut front))
            .map_err(io::Error::other)
    }

    fn change_memory(&self, change: impl FnOnce(&mut Frontend) -> vhost::Result<()>) -> Result<()> {
        let acknowledged = |front: &mut Frontend| {
            front.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
            change(front)
        };
        self.talk(acknowledged).map_err(|error| match error.raw_os_error() {
            Some(_) => Errno::from_io_error(&error).unwrap_or(Errno::IO),
            None => because!(Errno::IO, "the back end does not take the memory: {error}"),
        })
    }
}

/// A region's use of windows.
struct Hold(Arc<Socket>, Vec<u64>);

impl Drop for Hold {
    fn drop(&mut self) {
        let mut windows = self.0.windows.lock();
        for &start in &self.1 {
            if let Entry::Occupied(mut users) = windows.entry(start) {
                *users.get_mut() -= 1;
                if *users.get() == 0 {
                    // The descriptor is not sent, but must look like one.
                    let window = region(self.0.socket.as_fd(), start, start, WINDOW);
                    if self.0.change_memory(|front| front.remove_mem_region(&window)).is_ok() {
                        users.remove();
                    }
                }
            }
        }
    }
}

impl Transport for Socket {
    fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    fn expose(&self, offsets: Range<usize>) -> Result<Vec<u64>> {
        Ok(offsets.step_by(PAGE as usize).map(|offset| ARENA + offset as u64).collect())
    }

    fn pin<'a>(
        self: Arc<Self>,
        _: Range<usize>,
        shared: &dyn Fn() -> Result<Shared<'a>>,
    ) -> Result<Pages> {
        let Shared { file, runs } = shared()?;
        let pages_of = |run: &Range<u64>| (run.start / PAGE * PAGE..run.end).step_by(PAGE as usize);
        let list: Vec<_> = runs.iter().flat_map(pages_of).collect();
        let mut hold = Hold(self.clone(), Vec::new());
        for start in list.iter().map(|page| page / WINDOW * WINDOW) {
            if hold.1.last() != Some(&start) {
                let (mut windows, window) =
                    (self.windows.lock(), region(file, start, start, WINDOW));
                if !windows.contains_key(&start) {
                    let has_room = windows.len() < MAX_WINDOWS;
                    demand!(has_room, Errno::NOMEM, "the back end can map no more memory")?;
                    self.change_memory(|front| front.add_mem_region(&window).map(drop))?;
                }
                *windows.entry(start).or_default() += 1;
                hold.1.push(start);
            }
        }
        Ok(Pages { list, _hold: Box::new(hold) })
    }

    fn kick(&self, _: usize) {
        let _ = rustix::io::write(self.kick.for_packets(), &1u64.to_ne_bytes());
    }

    fn interrupts(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.call.as_fd(), self.socket.as_fd()]
    }

    fn acknowledge(&self) {
        let _ = rustix::io::read(&self.call, &mut [0; 8]);
    }

    fn is_gone(&self) -> bool {
        let mut entry = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        let is_ready = rustix::event::poll(&mut entry, Some(&Timespec::default())) == Ok(1);
        is_ready || [&self.socket, &self.kick, &self.call].iter().any(|fd| fd.is_lost())
    }

    /// A back end that is only stopped could still use the program's memory, so it is waited for.
    fn patience(&self) -> Duration {
        Duration::MAX
    }

    fn stop(&self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}
