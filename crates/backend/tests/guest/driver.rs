//! The mock guest: its memory, its front end and its virtqueues.

use crate::abi::*;
use crate::fabric::{DEADLINE, Fabric};
use rustix::fd::AsRawFd;
use softhca_os::wait_until;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

pub const FILE_NAME: &str = "mock-guest";
pub const SLOT_LEN: u64 = 2 << 20;
/// The first slot has the rings, and then room for page lists and indirect tables.
pub const RINGS: u64 = 1 << 20;
pub const SCRATCH: u64 = RINGS + QUEUES.len() as u64 * RING_LEN;
const EVENT: u64 = RINGS + SLOT_LEN - 16;
/// The other two follow each other in the guest, but not in the file.
pub const DATA: u64 = 1 << 32;
pub const DATA_LEN: u64 = 2 * SLOT_LEN;
pub const SLOTS: [u64; 3] = [RINGS, DATA, DATA + SLOT_LEN];
/// Before, between and after the slots, the file has this much that is not given.
const GAP: u64 = 64 << 10;
const CANARY: u8 = 0xc5;
/// Where the front end says that it has the guest's address 0.
const USER: u64 = 1 << 40;

/// The control queue, and those of CQs 0 and 1 and of QPs 1 to 5.
pub const QUEUES: [usize; 13] = [0, 1, 2, 67, 68, 69, 70, 71, 72, 73, 74, 75, 76];
pub const SIZE: u16 = 256;
// A ring's descriptors are followed by these.
pub const AVAILABLE: u64 = 0x1000;
pub const USED: u64 = 0x2000;
pub const BUFFERS: u64 = 0x3000;
const RING_LEN: u64 = 128 << 10;
/// The last two descriptors are kept for NEXT_EVENT.
const LISTENER: u16 = SIZE - 2;

pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
pub const INDIRECT: u16 = 4;

pub fn descriptor(addr: u64, len: usize, flags: u16, next: u16) -> Vec<u8> {
    raw![16; 0 => addr, 8 => len as u32, 12 => flags, 14 => next]
}

pub fn ring_at(queue: usize) -> u64 {
    RINGS + QUEUES.iter().position(|&one| one == queue).unwrap() as u64 * RING_LEN
}

#[derive(Default)]
struct Ring {
    offered: u16,
    returned: u16,
    descriptor: u16,
    buffer: u64,
    /// Where the device is to write, by head.
    outputs: BTreeMap<u16, u64>,
}

pub struct Guest {
    pub front: Frontend,
    pub memory: GuestMemoryMmap,
    pub calls: [EventFd; 3],
    pub error: EventFd,
    kick: EventFd,
    file: File,
    rings: BTreeMap<usize, Ring>,
    socket: UnixStream,
    back_end: Option<JoinHandle<io::Result<()>>>,
    /// The kind and the handle of the event that has come.
    event: Option<(u32, u32)>,
}

fn offset_of(slot: usize) -> u64 {
    GAP + slot as u64 * (SLOT_LEN + GAP)
}

impl Guest {
    pub fn new(fabric: &Fabric) -> Guest {
        let flags = rustix::fs::MemfdFlags::CLOEXEC;
        let file = File::from(rustix::fs::memfd_create(FILE_NAME, flags).unwrap());
        for gap in 0..=SLOTS.len() {
            file.write_all_at(&[CANARY; GAP as usize], offset_of(gap) - GAP).unwrap();
        }
        let ranges = SLOTS.iter().enumerate().map(|(slot, &start)| {
            let place = FileOffset::new(file.try_clone().unwrap(), offset_of(slot));
            (GuestAddress(start), SLOT_LEN as usize, Some(place))
        });
        let memory = GuestMemoryMmap::from_ranges_with_files(ranges).unwrap();
        let (socket, back_end) = fabric.serve();
        let mut front = Frontend::from_stream(socket.try_clone().unwrap(), 1);
        front.set_owner().unwrap();
        front.set_features(front.get_features().unwrap()).unwrap();
        let features = front.get_protocol_features().unwrap();
        front.set_protocol_features(features).unwrap();
        assert_eq!(front.get_queue_num().unwrap(), 193);
        let [kick, error, calls @ ..] = [(); 5].map(|()| EventFd::new(EFD_NONBLOCK).unwrap());
        let (rings, back_end) = (BTreeMap::new(), Some(back_end));
        let mut guest =
            Guest { front, memory, calls, error, kick, file, rings, socket, back_end, event: None };
        guest.start();
        guest
    }

    pub fn slot(&self, slot: usize) -> VhostUserMemoryRegionInfo {
        VhostUserMemoryRegionInfo {
            guest_phys_addr: SLOTS[slot],
            memory_size: SLOT_LEN,
            userspace_addr: USER + SLOTS[slot],
            mmap_offset: offset_of(slot),
            mmap_handle: self.file.as_raw_fd(),
        }
    }

    /// Tells the back end that a ring is at `start`.
    pub fn place(&self, queue: usize, start: u64) {
        let [desc_table_addr, avail_ring_addr, used_ring_addr] =
            [0, AVAILABLE, USED].map(|part| USER + start + part);
        let place = VringConfigData {
            desc_table_addr,
            avail_ring_addr,
            used_ring_addr,
            ..Default::default()
        };
        self.front.set_vring_addr(queue, &place).unwrap();
    }

    pub fn start(&mut self) {
        self.front.set_mem_table(&[0, 1, 2].map(|slot| self.slot(slot))).unwrap();
        self.front.set_vring_err(CONTROL, &self.error).unwrap();
        for queue in QUEUES {
            self.write(ring_at(queue), &[0; BUFFERS as usize]);
            self.rings.insert(queue, Ring::default());
            self.front.set_vring_num(queue, SIZE).unwrap();
            self.front.set_vring_base(queue, 0).unwrap();
            self.place(queue, ring_at(queue));
            self.front.set_vring_kick(queue, &self.kick).unwrap();
            if let Some(call) = self.calls.get(queue) {
                self.front.set_vring_call(queue, call).unwrap();
            }
            self.front.set_vring_enable(queue, true).unwrap();
        }
        self.sync();
        self.event = None;
        self.calls.iter().chain([&self.error]).for_each(|eventfd| _ = eventfd.read());
    }

    /// As QEMU does when the guest resets the device.
    pub fn stop(&mut self) {
        QUEUES.iter().for_each(|&queue| _ = self.front.get_vring_base(queue).unwrap());
    }

    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// Returns when the back end has handled every message, and then looked at its queues.
    pub fn sync(&self) {
        (0..2).for_each(|_| _ = self.front.get_features().unwrap());
    }

    pub fn hang_up(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let outcome = self.back_end.take().map(JoinHandle::join);
        assert!(thread::panicking() || matches!(outcome, None | Some(Ok(Ok(())))), "{outcome:?}");
    }

    pub fn write(&self, addr: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(addr)).unwrap();
    }

    pub fn read(&self, addr: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read_slice(&mut bytes, GuestAddress(addr)).unwrap();
        bytes
    }

    pub fn load(&self, addr: u64) -> u16 {
        self.memory.load(GuestAddress(addr), SeqCst).unwrap()
    }

    pub fn store(&self, addr: u64, value: u16) {
        self.memory.store(value, GuestAddress(addr), SeqCst).unwrap();
    }

    /// All of the slots.
    pub fn snapshot(&self) -> [Vec<u8>; 3] {
        SLOTS.map(|start| self.read(start, SLOT_LEN as usize))
    }

    pub fn check_canaries(&self) {
        let mut found = vec![0; GAP as usize];
        for gap in 0..=SLOTS.len() {
            self.file.read_exact_at(&mut found, offset_of(gap) - GAP).unwrap();
            assert!(found == [CANARY; GAP as usize], "gap {gap} of the file was written");
        }
    }

    fn ring(&mut self, queue: usize) -> &mut Ring {
        self.rings.get_mut(&queue).unwrap()
    }

    /// Puts `bytes` in the queue's buffers, which are used in turn.
    pub fn buffer(&mut self, queue: usize, bytes: &[u8]) -> u64 {
        let (ring, len) = (self.ring(queue), bytes.len() as u64);
        let start = if BUFFERS + ring.buffer + len > RING_LEN { 0 } else { ring.buffer };
        ring.buffer = start + len;
        self.write(ring_at(queue) + BUFFERS + start, bytes);
        ring_at(queue) + BUFFERS + start
    }

    /// Chains buffers, each an address, a length and flags. Returns the head.
    pub fn describe(&mut self, queue: usize, parts: &[(u64, usize, u16)]) -> u16 {
        let head = self.ring(queue).descriptor;
        for (at, &(addr, len, flags)) in parts.iter().enumerate() {
            let index = self.ring(queue).descriptor;
            let (next, more) =
                ((index + 1) % LISTENER, if at + 1 < parts.len() { NEXT } else { 0 });
            let bytes = descriptor(addr, len, flags | more, next);
            self.write(ring_at(queue) + 16 * u64::from(index), &bytes);
            self.ring(queue).descriptor = next;
        }
        head
    }

    /// Makes a chain of buffers to read and, unless `room` is 0, one to write.
    pub fn chain(&mut self, queue: usize, input: &[&[u8]], room: usize) -> u16 {
        let input = input.iter().filter(|part| !part.is_empty());
        let mut parts: Vec<_> =
            input.map(|part| (self.buffer(queue, part), part.len(), 0)).collect();
        let output = self.buffer(queue, &vec![0xee; room]);
        parts.extend((room > 0).then_some((output, room, WRITABLE)));
        let head = self.describe(queue, &parts);
        self.ring(queue).outputs.insert(head, output);
        head
    }

    /// The device sees it after `publish`.
    pub fn stage(&mut self, queue: usize, head: u16) {
        let count = self.ring(queue).offered;
        self.store(ring_at(queue) + AVAILABLE + 4 + 2 * u64::from(count % SIZE), head);
        self.ring(queue).offered = count.wrapping_add(1);
    }

    pub fn publish(&mut self, queue: usize) {
        self.store(ring_at(queue) + AVAILABLE + 2, self.rings[&queue].offered);
    }

    /// Only if the device asks for it.
    pub fn kick(&self, queue: usize) {
        if self.load(ring_at(queue) + USED) & 1 == 0 {
            self.kick.write(1).unwrap();
        }
    }

    pub fn offer(&mut self, queue: usize, head: u16) {
        self.stage(queue, head);
        self.publish(queue);
        self.kick(queue);
    }

    pub fn post(&mut self, queue: usize, entry: &[u8]) {
        let head = self.chain(queue, &[entry], 0);
        self.offer(queue, head);
    }

    /// What was written to the next chain that has come back, other than NEXT_EVENT's.
    pub fn take_back(&mut self, queue: usize) -> Option<Vec<u8>> {
        let (used, count) = (ring_at(queue) + USED, self.ring(queue).returned);
        (self.load(used + 2) != count).then_some(())?;
        self.ring(queue).returned = count.wrapping_add(1);
        let element = self.read(used + 4 + 8 * u64::from(count % SIZE), 8);
        let (head, len) = (u32_at(&element, 0) as u16, u32_at(&element, 4).min(1024) as usize);
        if (queue, head) == (CONTROL, LISTENER) {
            let reply = self.read(EVENT, 9);
            self.event = (reply[0] == 0).then(|| (u32_at(&reply, 1), u32_at(&reply, 5)));
            return self.take_back(queue);
        }
        let output = self.ring(queue).outputs.remove(&head);
        Some(output.map_or_else(Vec::new, |addr| self.read(addr, len)))
    }

    pub fn wait_for(&mut self, queue: usize) -> Vec<u8> {
        let mut found = None;
        wait_until(DEADLINE, || self.take_back(queue).map(|bytes| found = Some(bytes)).is_some());
        found.unwrap_or_else(|| panic!("queue {queue} has given nothing back"))
    }

    /// Posts NEXT_EVENT, with its reply at `reply` if that is given.
    pub fn listen(&mut self, reply: Option<u64>) {
        self.write(EVENT + 15, &[NEXT_EVENT]);
        let request = descriptor(EVENT + 15, 1, NEXT, LISTENER + 1);
        let chain = [request, descriptor(reply.unwrap_or(EVENT), 9, WRITABLE, 0)].concat();
        self.write(ring_at(CONTROL) + 16 * u64::from(LISTENER), &chain);
        self.offer(CONTROL, LISTENER);
    }

    pub fn try_event(&mut self) -> Option<(u32, u32)> {
        while self.take_back(CONTROL).is_some() {}
        self.event.take()
    }

    pub fn event(&mut self) -> (u32, u32) {
        let mut found = None;
        wait_until(DEADLINE, || self.try_event().map(|event| found = Some(event)).is_some());
        found.expect("an event")
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.hang_up();
        if !thread::panicking() {
            self.check_canaries();
        }
    }
}
