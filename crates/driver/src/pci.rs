//! The driver in a guest: virtio 1.0 over PCI, through `uio_pci_generic`.

use crate::arena::{Arena, COMMANDS, RING_SIZE, RINGS, parts_of};
use crate::transport::{Pages, Shared, Transport};
use io_uring::IoUring;
use parking_lot::Mutex;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd};
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, pread, pwrite};
use slab::Slab;
use softhca_os::descriptor::Descriptor;
use softhca_os::mapping::Mapping;
use softhca_os::{maps, page_size, wait_until};
use softhca_types::{Result, because, demand, require};
use softhca_virtio::{F_VERSION_1, PAGE, QUEUES};
use std::fs::File;
use std::io::{self, Error};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use vm_memory::{AtomicAccess, Bytes, VolatileSlice};
use zerocopy::IntoBytes;

/// A chain has a descriptor for each page of a command, which bounds a region at about 490 MiB.
const ARENA_LEN: usize = COMMANDS + 248 * PAGE as usize;
/// io_uring's limit for its buffers.
const MAX_PINS: usize = 16_384;

// PCI's configuration space.
const COMMAND: u64 = 4;
const MEMORY_AND_BUS_MASTER: u16 = 2 | 4;
const CAPABILITIES: usize = 0x34;
const VENDOR_CAPABILITY: u8 = 9;

// virtio's capabilities, its `virtio_pci_common_cfg`, and its device status.
const COMMON_CFG: u8 = 1;
const NOTIFY_CFG: u8 = 2;
const ISR_CFG: u8 = 3;
const DRIVER_FEATURE_SELECT: usize = 8;
const DRIVER_FEATURE: usize = 12;
const NUM_QUEUES: usize = 18;
const STATUS: usize = 20;
const QUEUE_SELECT: usize = 22;
const QUEUE_SIZE: usize = 24;
const QUEUE_ENABLE: usize = 28;
const QUEUE_NOTIFY_OFF: usize = 30;
const QUEUE_PARTS: usize = 32;
const FOUND: u8 = 1 | 2;
const DRIVER_OK: u8 = 4;
const FEATURES_OK: u8 = 8;

/// One of virtio's structures, in its BAR.
struct Registers {
    bar: Mapping,
    offset: usize,
    /// The word after its capability.
    multiplier: usize,
}

impl Registers {
    fn find(function: &Path, config: &[u8; 256], kind: u8) -> io::Result<Registers> {
        let first = Some(usize::from(config[CAPABILITIES]));
        let chain = std::iter::successors(first, |&at| Some(usize::from(*config.get(at + 1)?)));
        let found = (chain.take(64).take_while(|&at| at != 0))
            .filter_map(|at| config.get(at..at + 20))
            .find(|capability| capability[0] == VENDOR_CAPABILITY && capability[3] == kind)
            .ok_or_else(|| Error::other("it is not a virtio 1.0 device"))?;
        let word = |at: usize| u32::from_le_bytes(found.as_chunks().0[at / 4]) as usize;
        let file = open(&function.join(format!("resource{}", found[4])))?;
        // A BAR that is smaller than a page is mapped with what lies before it in that page.
        let table = std::fs::read_to_string(function.join("resource"))?;
        let start = table.lines().nth(found[4].into()).and_then(|line| line.get(2..18));
        let start = usize::from_str_radix(start.unwrap_or_default(), 16).map_err(Error::other)?;
        let skip = start % page_size();
        let bar = Mapping::shared(&file, 0, skip + file.metadata()?.len() as usize)?;
        Ok(Registers { bar, offset: skip + word(8), multiplier: word(16) })
    }

    fn view(&self) -> VolatileSlice<'_> {
        // SAFETY: the mapping outlives it, and is reached in no other way.
        unsafe { VolatileSlice::new(self.bar.start(), self.bar.size()) }
    }

    /// As on the bus, a register that does not exist reads as a default and ignores writes.
    fn read<T: AtomicAccess + Default>(&self, at: usize) -> T {
        self.view().load(self.offset + at, SeqCst).unwrap_or_default()
    }

    fn write<T: AtomicAccess>(&self, at: usize, value: T) {
        // A sequentially consistent store would be an exchange, which reads too.
        let _ = self.view().store(value, self.offset + at, std::sync::atomic::Ordering::Release);
    }
}

fn open(path: &Path) -> io::Result<File> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map_err(|error| Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// Keeps pages at their physical addresses, which `mlock` does not. They are io_uring's buffers.
struct Pins {
    ring: Descriptor,
    taken: Mutex<Slab<()>>,
    pagemap: Descriptor,
}

impl Pins {
    fn new() -> io::Result<Pins> {
        let ring: IoUring = IoUring::builder().dontfork().build(1)?;
        ring.submitter().register_buffers_sparse(MAX_PINS as u32)?;
        // SAFETY: it is open until `ring` is dropped.
        let copy = unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }.try_clone_to_owned()?;
        Ok(Pins {
            ring: Descriptor::new(copy)?,
            taken: Mutex::default(),
            pagemap: Descriptor::new(File::open("/proc/self/pagemap")?.into())?,
        })
    }

    /// An empty range at 0 unpins.
    fn set(&self, place: usize, range: &Range<usize>) -> Result<()> {
        const BUFFERS_UPDATE: usize = 16;
        let buffer = [range.start, range.len()];
        // An `io_uring_rsrc_update2` for one buffer.
        let update = [place as u64, buffer.as_ptr() as u64, 0, 1];
        let (ring, len) = (self.ring.as_fd().as_raw_fd(), size_of_val(&update));
        // SAFETY: the kernel only reads the two, and no I/O is ever submitted on the buffer.
        let done = unsafe {
            libc::syscall(libc::SYS_io_uring_register, ring, BUFFERS_UPDATE, &update, len)
        };
        if done == 1 { Ok(()) } else { Err(softhca_os::last_errno()) }
    }

    /// Returns its place, and the addresses of its 4 KiB pages.
    fn pin(&self, range: Range<usize>) -> Result<(usize, Vec<u64>)> {
        let place = {
            let mut taken = self.taken.lock();
            demand!(taken.len() < MAX_PINS, Errno::NOMEM, "at most {MAX_PINS} ranges are pinned")?;
            taken.insert(())
        };
        let why = "only writable memory that no disk backs can be pinned";
        let pinned = self.set(place, &range).map_err(|errno| because!(errno, "{why}"));
        let pages = pinned.and_then(|()| self.locate(range));
        pages.map(|pages| (place, pages)).inspect_err(|_| self.unpin(place))
    }

    fn unpin(&self, place: usize) {
        let _ = self.set(place, &(0..0));
        self.taken.lock().remove(place);
    }

    fn locate(&self, range: Range<usize>) -> Result<Vec<u64>> {
        const PRESENT: u64 = 1 << 63;
        const FRAME: u64 = (1 << 55) - 1;
        let (page, small) = (page_size(), PAGE as usize);
        let first = range.start / page;
        let mut entries = vec![0u64; range.end.div_ceil(page) - first];
        // The kernel may unmap a pinned page for a while, as it tries to move or reclaim it.
        let are_present = wait_until(Duration::from_secs(1), || {
            let read = pread(&self.pagemap, entries.as_mut_bytes(), 8 * first as u64);
            let is_whole = read == Ok(size_of_val(&*entries));
            is_whole && entries.iter().all(|entry| entry & PRESENT != 0) || {
                let _ = maps::fault_in(range.clone(), true);
                false
            }
        });
        require(are_present, Errno::FAULT)?;
        let are_shown = entries.iter().all(|entry| entry & FRAME != 0);
        demand!(are_shown, Errno::PERM, "only root is told physical addresses")?;
        let locate =
            |at: usize| (entries[at / page - first] & FRAME) * page as u64 + (at % page) as u64;
        Ok((range.start / small * small..range.end).step_by(small).map(locate).collect())
    }
}

struct Pin(Arc<Pci>, usize);

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.pins.unpin(self.1);
    }
}

pub struct Pci {
    common: Registers,
    notify: Registers,
    isr: Registers,
    /// Where in `notify` each queue's doorbell is.
    doorbells: Vec<usize>,
    config: Descriptor,
    /// The kernel stops the device when this closes, as when the process is killed.
    uio: Descriptor,
    pins: Pins,
    arena: Arc<Arena>,
}

impl Pci {
    pub fn open(function: &Path) -> io::Result<Pci> {
        let uio = std::fs::read_dir(function.join("uio")).ok().and_then(|mut all| all.next());
        let uio = uio.ok_or_else(|| Error::other("it is not bound to uio_pci_generic"))??;
        let (config, mut space) = (open(&function.join("config"))?, [0; 256]);
        // Not on the uio device: whoever closes that stops the function, even after a refusal.
        flock(&config, FlockOperation::NonBlockingLockExclusive)
            .map_err(|_| Error::other("another process is using it, and a function serves one"))?;
        let uio = open(&Path::new("/dev").join(uio.file_name()))?;
        rustix::fs::fcntl_setfl(&uio, rustix::fs::OFlags::NONBLOCK)?;
        pread(&config, &mut space, 0)?;
        let registers = |kind| Registers::find(function, &space, kind);
        let pins = Pins::new().map_err(|error| {
            Error::other(format!("pinning pages needs io_uring, of Linux 5.19 or later: {error}"))
        })?;
        let mut pci = Pci {
            common: registers(COMMON_CFG)?,
            notify: registers(NOTIFY_CFG)?,
            isr: registers(ISR_CFG)?,
            doorbells: Vec::new(),
            config: Descriptor::new(config.into())?,
            uio: Descriptor::new(uio.into())?,
            pins,
            arena: Arc::new(Arena(Mapping::anonymous(ARENA_LEN)?.hidden()?)),
        };
        pci.start().map(|()| pci)
    }

    /// It also lets the next interrupt through, as the kernel sets INTX_DISABLE at each.
    fn enable(&self) -> Result<usize> {
        pwrite(&self.config, MEMORY_AND_BUS_MASTER.as_bytes(), COMMAND)
    }

    fn start(&mut self) -> io::Result<()> {
        self.stop();
        self.enable()?;
        let (common, rings) = (&self.common, self.expose(RINGS)?);
        common.write(STATUS, FOUND);
        common.write(DRIVER_FEATURE_SELECT, 1u32);
        common.write(DRIVER_FEATURE, (F_VERSION_1 >> 32) as u32);
        common.write(STATUS, FOUND | FEATURES_OK);
        let queues = usize::from(common.read::<u16>(NUM_QUEUES));
        if common.read::<u8>(STATUS) & FEATURES_OK == 0 {
            return Err(Error::other("it does not accept virtio 1.0"));
        } else if queues != QUEUES {
            return Err(Error::other(format!("it has {queues} queues, and needs {QUEUES}")));
        }
        for queue in 0..QUEUES {
            common.write(QUEUE_SELECT, queue as u16);
            if common.read::<u16>(QUEUE_SIZE) < RING_SIZE {
                return Err(Error::other(format!("its queues need {RING_SIZE} entries or more")));
            }
            common.write(QUEUE_SIZE, RING_SIZE);
            for (part, offset) in parts_of(queue).into_iter().enumerate() {
                let address = rings[offset / PAGE as usize] + offset as u64 % PAGE;
                common.write(QUEUE_PARTS + 8 * part, address as u32);
                common.write(QUEUE_PARTS + 8 * part + 4, (address >> 32) as u32);
            }
            let doorbell = usize::from(common.read::<u16>(QUEUE_NOTIFY_OFF));
            self.doorbells.push(doorbell * self.notify.multiplier);
            common.write(QUEUE_ENABLE, 1u16);
        }
        common.write(STATUS, FOUND | FEATURES_OK | DRIVER_OK);
        Ok(())
    }
}

impl Drop for Pci {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Transport for Pci {
    fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    fn expose(&self, offsets: Range<usize>) -> Result<Vec<u64>> {
        let start = self.arena.0.start().addr();
        Ok(self.pins.pin(start + offsets.start..start + offsets.end)?.1)
    }

    fn pin<'a>(
        self: Arc<Self>,
        range: Range<usize>,
        _: &dyn Fn() -> Result<Shared<'a>>,
    ) -> Result<Pages> {
        let (place, list) = self.pins.pin(range)?;
        Ok(Pages { list, _hold: Box::new(Pin(self, place)) })
    }

    fn kick(&self, queue: usize) {
        self.notify.write(self.doorbells[queue], queue as u16);
    }

    fn interrupts(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.uio.as_fd()]
    }

    fn acknowledge(&self) {
        if rustix::io::read(&self.uio, &mut [0; 4]).is_ok() {
            // Reading it lowers the line.
            self.isr.read::<u8>(0);
            let _ = self.enable();
        }
    }

    fn is_gone(&self) -> bool {
        self.common.read::<u8>(STATUS) != FOUND | FEATURES_OK | DRIVER_OK
    }

    /// QEMU does not tell the guest that a back end has died.
    fn patience(&self) -> Duration {
        Duration::from_secs(30)
    }

    fn stop(&self) {
        self.common.write(STATUS, 0u8);
        wait_until(Duration::from_secs(5), || self.common.read::<u8>(STATUS) == 0);
    }
}
