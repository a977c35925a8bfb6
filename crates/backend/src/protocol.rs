//! The front end's messages, as QEMU's vhost-user specification has them.

use crate::commands::config_space;
use crate::device::Device;
use crate::memory::MAX_SLOTS;
use crate::ring::Ring;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{RecvFlags, recv};
use softhca_virtio::{CONTROL_QUEUE, F_INDIRECT_DESC, F_VERSION_1, QUEUES};
use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Acquire;
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{Error, GpuBackend, Result, VhostUserBackendReqHandlerMut};
use virtio_queue::QueueT;
use zerocopy::IntoBytes;

/// The token of every kick in the device's epoll descriptor.
pub const KICK: u64 = 0;
const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
const FEATURES: u64 = F_VERSION_1 | F_INDIRECT_DESC | PROTOCOL_FEATURES;

fn refusal(why: impl ToString) -> Error {
    Error::ReqHandlerError(io::Error::other(why.to_string()))
}

/// The queue that the next message places, if that needs no reply. The vhost crate refuses such a
/// message unseen if the guest has put the ring out of line.
pub fn next_placed(socket: &UnixStream) -> Option<u32> {
    let mut words = [0u32; 4];
    let (len, _) = recv(socket, words.as_mut_bytes(), RecvFlags::PEEK).ok()?;
    let [request, flags, _, index] = words;
    let is_it = len == size_of_val(&words) && request == u32::from(FrontendReq::SET_VRING_ADDR);
    (is_it && flags & VhostUserHeaderFlag::NEED_REPLY.bits() == 0).then_some(index)
}

impl Device {
    fn ring(&mut self, index: impl Into<u32>) -> Result<&mut Ring> {
        let index = index.into();
        let missing = || refusal(format!("there is no queue {index}; the device has {QUEUES}"));
        self.rings.get_mut(index as usize).ok_or_else(missing)
    }

    /// Fails the device for a ring that cannot be where the guest has put it.
    pub fn misplace(&mut self, index: u32) -> Result<()> {
        // Nothing must be written where it was before.
        let (queue, nowhere) = (&mut self.ring(index)?.queue, Some(u32::MAX << 4));
        queue.set_used_ring_address(nowhere, nowhere);
        queue.set_avail_ring_address(nowhere, nowhere);
        self.fail(&format!("queue {index} is out of line, or outside the guest's memory"));
        Ok(())
    }

    fn stop(&mut self, index: usize) {
        self.rings[index].queue.set_ready(false);
        // The front end has the same file, so closing ours would leave it watched.
        self.rings[index].kick.take().map(|kick| epoll::delete(&*self.epoll, kick));
    }
}

macro_rules! not_offered {
    ($($name:ident($($argument:ty),*) -> $reply:ty;)*) => {$(
        fn $name(&mut self $(, _: $argument)*) -> Result<$reply> {
            Err(refusal(concat!(stringify!($name), " is not offered")))
        }
    )*};
}

impl VhostUserBackendReqHandlerMut for Device {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.reset_device()
    }

    fn reset_device(&mut self) -> Result<()> {
        self.reset();
        (0..QUEUES).for_each(|index| self.stop(index));
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(FEATURES)
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        if features & !FEATURES != 0 {
            return Err(refusal(format!(
                "the features {:#x} are not offered",
                features & !FEATURES
            )));
        }
        self.rings.iter_mut().for_each(|ring| ring.is_enabled |= features & PROTOCOL_FEATURES == 0);
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        use VhostUserProtocolFeatures as Feature;
        Ok(Feature::MQ | Feature::CONFIG | Feature::RESET_DEVICE | Feature::CONFIGURE_MEM_SLOTS)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(QUEUES as u64)
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let config = config_space(&self.guest.host.context).map_err(refusal)?;
        let bytes = config.as_bytes().iter().copied().chain(std::iter::repeat(0));
        Ok(bytes.skip(offset as usize).take(size as usize).collect())
    }

    /// It is read-only, and the guest must not be able to end the connection.
    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Ok(())
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(MAX_SLOTS as u64)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        self.memory.clear();
        let mut regions = regions.iter().zip(files);
        regions.try_for_each(|(region, file)| self.memory.add(region, file)).map_err(refusal)?;
        Ok(None)
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _: Option<bool>,
    ) -> Result<Option<VhostUserMemoryRegionBase>> {
        self.memory.add(region, file).map(|()| None).map_err(refusal)
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        self.memory.remove(region.guest_phys_addr, region.memory_size).map_err(refusal)
    }

    // The guest chooses a ring's size and place, so bad ones fail the device and not the connection.

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        if self.ring(index)?.queue.try_set_size(size.try_into().unwrap_or(0)).is_err() {
            self.fail(&format!("queue {index} cannot have {size} entries"));
        }
        Ok(())
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        let [descriptors, used, available] =
            [descriptors, used, available].map(|address| self.memory.translate(address));
        let queue = &mut self.ring(index)?.queue;
        let mut place = || {
            queue.try_set_desc_table_address(descriptors?).ok()?;
            queue.try_set_used_ring_address(used?).ok()?;
            queue.try_set_avail_ring_address(available?).ok()
        };
        place().map_or_else(|| self.misplace(index), Ok)
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.ring(index)?.queue.set_next_avail(base as u16);
        if index as usize == CONTROL_QUEUE && base != 0 {
            self.fail("the guest was paused, which cannot be told from a reset");
        }
        Ok(())
    }

    /// A front end stops the rings when the guest resets the device.
    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let base = self.ring(index)?.queue.next_avail();
        self.reset();
        self.stop(index as usize);
        Ok(VhostUserVringState::new(index, base.into()))
    }

    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        let kick = kick.ok_or_else(|| refusal("a queue without kicks is not offered"))?;
        let was_running = self.ring(index)?.queue.ready();
        self.stop(index.into());
        // Each kick is a new edge, so the count need never be read.
        epoll::add(&*self.epoll, &kick, EventData::new_u64(KICK), EventFlags::IN | EventFlags::ET)
            .map_err(refusal)?;
        let ring = &mut self.rings[usize::from(index)];
        if !was_running && let Ok(used) = ring.queue.used_idx(&self.memory.map(), Acquire) {
            ring.queue.set_next_used(used.0);
        }
        ring.kick = Some(kick);
        ring.queue.set_ready(true);
        Ok(())
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        self.ring(index).map(|ring| ring.call = call)
    }

    fn set_vring_err(&mut self, index: u8, error: Option<File>) -> Result<()> {
        self.ring(index).map(|ring| ring.error = error)
    }

    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.ring(index).map(|ring| ring.is_enabled = enable)
    }

    not_offered! {
        set_gpu_socket(GpuBackend) -> ();
        get_shared_object(VhostUserSharedMsg) -> File;
        get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        set_inflight_fd(&VhostUserInflight, File) -> ();
        set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File) -> Option<File>;
        check_device_state() -> ();
        get_shmem_config() -> VhostUserShMemConfig;
        set_log_base(&VhostUserLog, File) -> ();
    }
}
