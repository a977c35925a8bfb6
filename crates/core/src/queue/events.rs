//! An object's events: raising them, and accounting for them when it is destroyed.

use rustix::io::Errno;
use softhca_abi::ibv_event_type;
use softhca_os::event_pipe::EventPipe;
use softhca_types::Result;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use zerocopy::IntoBytes;

/// A completion event is an address. An asynchronous one is an address and a type.
const COMPLETION_LEN: usize = 8;
const ASYNC_LEN: usize = 16;

/// The events of one object on one pipe. Relaxed: creation and destruction are ordered by locks.
pub struct Events {
    pipe: EventPipe,
    record_len: usize,
    /// The object's address in C.
    element: AtomicU64,
    raised: AtomicU32,
}

pub fn push_async(pipe: &EventPipe, element: u64, event: ibv_event_type) -> Result<()> {
    let mut record = [0; ASYNC_LEN];
    record[..8].copy_from_slice(element.as_bytes());
    record[8..12].copy_from_slice(event.as_bytes());
    pipe.push(&record)
}

impl Events {
    fn new(pipe: EventPipe, record_len: usize) -> Events {
        Events { pipe, record_len, element: AtomicU64::new(0), raised: AtomicU32::new(0) }
    }

    pub fn asynchronous(pipe: EventPipe) -> Events {
        Events::new(pipe, ASYNC_LEN)
    }

    pub fn of_completions(pipe: EventPipe) -> Events {
        Events::new(pipe, COMPLETION_LEN)
    }

    pub fn name<T>(&self, element: *mut T) {
        self.element.store(element as u64, Relaxed);
    }

    fn count(&self, pushed: Result<()>) {
        self.raised.fetch_add(pushed.is_ok().into(), Relaxed);
    }

    pub fn raise(&self, event: ibv_event_type) {
        self.count(push_async(&self.pipe, self.element.load(Relaxed), event));
    }

    #[inline(never)]
    pub fn raise_completion(&self) {
        self.count(self.pipe.push(self.element.load(Relaxed).as_bytes()));
    }

    /// Once no more can be raised: withdraws the unread ones, whose addresses libibverbs would
    /// follow, and returns how many the program has read.
    pub fn settle(&self) -> Result<u32> {
        if self.raised.load(Relaxed) != 0 {
            let unread = match self.pipe.purge(self.element.load(Relaxed), self.record_len) {
                // Nobody can tell any longer how many were read.
                Err(Errno::BADF) => return Ok(0),
                unread => unread?,
            };
            self.raised.fetch_sub(unread, Relaxed);
        }
        Ok(self.raised.load(Relaxed))
    }
}
