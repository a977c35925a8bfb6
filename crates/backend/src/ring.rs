//! One virtqueue, from the device's side.

use crate::map::Map;
use softhca_virtio::{AVAIL_NO_INTERRUPT, PAGE};
use std::fs::File;
use std::io::Write;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};

const MAX_SIZE: u16 = 32_768;
/// Any chain may have this many, and one more for each page that is read of it at most. A full ring
/// of long chains would keep the front end waiting.
const MAX_DESCRIPTORS: usize = 64;

/// What is wrong with a ring. It fails the device.
pub struct Broken(pub String);

impl From<virtio_queue::Error> for Broken {
    fn from(error: virtio_queue::Error) -> Broken {
        Broken(error.to_string())
    }
}

impl From<GuestMemoryError> for Broken {
    fn from(error: GuestMemoryError) -> Broken {
        Broken(format!("a descriptor or a ring lies outside the guest's memory: {error}"))
    }
}

fn require(holds: bool, why: &str) -> Result<(), Broken> {
    if holds { Ok(()) } else { Err(Broken(why.into())) }
}

/// A chain that has been taken from a ring. It is reused, so that work does not allocate.
#[derive(Default)]
pub struct Chain {
    head: u16,
    /// A copy of what is readable.
    pub input: Vec<u8>,
    output: Vec<(GuestAddress, usize)>,
}

impl Chain {
    fn read(
        &mut self,
        memory: &Map,
        descriptors: DescriptorChain<&Map>,
        most: usize,
    ) -> Result<(), Broken> {
        let Chain { head, input, output } = self;
        input.clear();
        output.clear();
        let mut has_ended = false;
        *head = descriptors.head_index();
        for descriptor in descriptors.take(MAX_DESCRIPTORS + most / PAGE as usize) {
            let (start, len) = (input.len(), descriptor.len() as usize);
            if descriptor.is_write_only() {
                output.push((descriptor.addr(), len));
            } else {
                require(output.is_empty(), "a readable descriptor follows a writable one")?;
                input.resize(most.min(start + len), 0);
                if input.len() > start {
                    memory.read_slice(&mut input[start..], descriptor.addr())?;
                }
            }
            has_ended = !descriptor.has_next();
        }
        require(has_ended, "a chain loops, leaves its table or is too long")
    }

    /// How many bytes are writable.
    pub fn room(&self) -> usize {
        self.output.iter().map(|part| part.1).sum()
    }
}

pub struct Ring {
    pub queue: Queue,
    pub is_enabled: bool,
    pub kick: Option<File>,
    pub call: Option<File>,
    pub error: Option<File>,
}

pub fn signal(eventfd: &Option<File>) {
    // It only fails if it is signalled already, or the front end has gone.
    let _ = eventfd.as_ref().map(|mut eventfd| eventfd.write(&1u64.to_ne_bytes()));
}

impl Ring {
    pub fn new() -> Ring {
        let queue = Queue::new(MAX_SIZE).expect("it is a power of two");
        Ring { queue, is_enabled: false, kick: None, call: None, error: None }
    }

    #[inline]
    fn is_live(&self) -> bool {
        self.is_enabled && self.queue.ready()
    }

    /// How many chains are available.
    #[inline]
    pub fn pending(&self, memory: &Map) -> Result<u16, Broken> {
        if !self.is_live() {
            return Ok(0);
        }
        let count = self.queue.avail_idx(memory, Acquire)?.0.wrapping_sub(self.queue.next_avail());
        require(count <= self.queue.size(), "more chains are available than the ring holds")?;
        Ok(count)
    }

    /// Takes chains that `pending` has counted, each with the first `most` of its readable bytes.
    pub fn take(&mut self, memory: &Map, chains: &mut [Chain], most: usize) -> Result<(), Broken> {
        let mut available = self.queue.iter(memory)?;
        chains.iter_mut().try_for_each(|chain| {
            let next = available.next().ok_or_else(|| Broken("a chain was taken back".into()))?;
            chain.read(memory, next, most)
        })
    }

    /// Writes as much of `bytes` as there is room for, and gives the chain back.
    pub fn finish(&mut self, memory: &Map, chain: &Chain, bytes: &[u8]) -> Result<(), Broken> {
        let mut rest = bytes;
        for &(address, room) in &chain.output {
            let (part, after) = rest.split_at(room.min(rest.len()));
            if !part.is_empty() {
                memory.write_slice(part, address)?;
            }
            rest = after;
        }
        Ok(self.queue.add_used(memory, chain.head, (bytes.len() - rest.len()) as u32)?)
    }

    /// Tells the driver of finished chains, unless it has said that it polls.
    pub fn interrupt(&self, memory: &Map) -> Result<(), Broken> {
        // The driver clears the flag, and then looks at the ring once more.
        fence(SeqCst);
        let flags: u16 = memory.load(GuestAddress(self.queue.avail_ring()), Relaxed)?;
        if flags & AVAIL_NO_INTERRUPT == 0 {
            signal(&self.call);
        }
        Ok(())
    }

    /// Look at the ring once more after asking for them.
    pub fn want_kicks(&mut self, memory: &Map, wanted: bool) -> Result<(), Broken> {
        match wanted {
            _ if !self.is_live() => {}
            true => _ = self.queue.enable_notification(memory)?,
            false => self.queue.disable_notification(memory)?,
        }
        Ok(())
    }
}
