//! Hands out ranges of an area of our own segment.

use crate::segment::Segment;
use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_types::Result;
use std::ops::Range;
use std::sync::Arc;

/// Ranges have a power-of-two size and are aligned to it. Gaps cost nothing in a sparse file.
pub struct Heap {
    state: Mutex<State>,
    /// The heap's own blocks are zeroed when freed. CQE rings are zeroed by their CQ, once per
    /// sender.
    zero_in: Option<Arc<Segment>>,
}

struct State {
    unused: Range<u64>,
    /// By the logarithm of their size.
    freed: [Vec<u64>; 64],
}

pub struct Block {
    pub offset: u64,
    pub size: u64,
    heap: Arc<Heap>,
}

/// The heaps of our own segment.
#[derive(Clone)]
pub struct Heaps {
    pub segment: Arc<Segment>,
    pub main: Arc<Heap>,
    /// Its offsets are from the start of each sender's area.
    pub cqe_rings: Arc<Heap>,
}

impl Heaps {
    pub fn new(segment: Arc<Segment>) -> Heaps {
        let cqe_rings = Heap::new(0..segment.cqe_ring_area(0).count() as u64, None);
        Heaps { main: Heap::new(segment.heap_area(), Some(segment.clone())), cqe_rings, segment }
    }
}

impl Heap {
    fn new(area: Range<u64>, zero_in: Option<Arc<Segment>>) -> Arc<Heap> {
        Arc::new(Heap {
            state: Mutex::new(State { unused: area, freed: [const { Vec::new() }; 64] }),
            zero_in,
        })
    }

    pub fn allocate(self: &Arc<Heap>, size: usize) -> Result<Block> {
        let size = size.max(64).next_power_of_two() as u64;
        let mut state = self.state.lock();
        let offset = match state.freed[size.ilog2() as usize].pop() {
            Some(offset) => offset,
            None => {
                let offset = state.unused.start.next_multiple_of(size);
                if offset + size > state.unused.end {
                    return Err(Errno::NOMEM);
                }
                state.unused.start = offset + size;
                offset
            }
        };
        Ok(Block { offset, size, heap: self.clone() })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(segment) = &self.heap.zero_in {
            segment.zero(self.offset, self.size);
        }
        self.heap.state.lock().freed[self.size.ilog2() as usize].push(self.offset);
    }
}
