//! The send queue: a private ring with one end for the poster and one for the engine.
//!
//! A WQE takes up a place in the queue until a completion that covers it has been polled, but needs
//! its bytes only until it has run. So the ring starts over whenever the engine has caught up, and
//! normally stays in two cache lines.

mod poster;
mod worker;

pub use poster::{Draft, Poster};
pub use worker::Worker;

use super::completion::{Credits, Sink};
use super::wqe::{Address, QpType, Wqe};
use crate::shm::Qpn;
use crate::shm::segment::One;
use crate::shm::slot::Slot;
use crate::sys::Result;
use crate::sys::buffer::{self, Allocator, Buffer, Purpose};
use softhca_abi::*;
use softhca_control::command::Plain;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// Every entry has room for this many bytes of data, whatever was asked for.
pub const MIN_INLINE: u32 = 64;

struct Ring {
    buffer: Buffer,
    stride: usize,
    /// Where an entry's data starts. A UD entry has its address before that.
    data_offset: usize,
    mask: u32,
    /// The poster's entries before this one are published.
    head: AtomicU32,
    /// The engine has finished with the entries before this one.
    done: AtomicU32,
    /// The entry that lies first in the buffer. It changes only while `done` equals `head`.
    base: AtomicU32,
}

impl Ring {
    #[inline]
    fn entry(&self, number: u32) -> *mut u8 {
        let index = number.wrapping_sub(self.base.load(Relaxed)) & self.mask;
        self.buffer.start().wrapping_add(index as usize * self.stride)
    }
}

pub struct Settings<'a> {
    pub kind: QpType,
    pub qpn: Qpn,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub allocator: Option<&'a Arc<dyn Allocator>>,
}

/// Makes a queue whose completions go to `sink`, under the number `source`.
pub fn queue(
    settings: &Settings,
    credits: Arc<Credits>,
    sink: Arc<dyn Sink>,
    source: u32,
    slot: One<Slot>,
) -> Result<(Poster, Worker)> {
    let Settings { kind, qpn, cap, signal_all, allocator } = *settings;
    let data_offset = size_of::<Wqe>() + if kind == QpType::Ud { size_of::<Address>() } else { 0 };
    let data = (cap.max_send_sge as usize * size_of::<ibv_sge>())
        .max(cap.max_inline_data.max(MIN_INLINE) as usize);
    let (stride, entries) = (
        (data_offset + data).next_multiple_of(buffer::ALIGNMENT),
        cap.max_send_wr.next_power_of_two(),
    );
    let buffer = Buffer::new(stride * entries as usize, allocator, Purpose::SendQueue)?;
    let [head, done, base] = [0; 3].map(AtomicU32::new);
    let ring = Arc::new(Ring { buffer, stride, data_offset, mask: entries - 1, head, done, base });
    let flags = if signal_all { IBV_SEND_SIGNALED as u8 } else { 0 };
    let poster = Poster {
        ring: ring.clone(),
        credits,
        kind,
        opcodes: kind.opcodes(),
        cap,
        flags,
        staged: 0,
        last: None,
    };
    Ok((poster, Worker { ring, oldest: 0, sink, source, qpn, reported: 0, slot }))
}

/// A WQE and its data. Two words, so that it is passed in registers.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub wqe: &'a Wqe,
    data: *const u8,
}

impl<'a> Request<'a> {
    /// A request that is carried out without being queued. It has no address.
    ///
    /// # Safety
    /// `data` must hold the WQE's elements or inline bytes for `'a`.
    #[inline(always)]
    pub unsafe fn outside_ring(wqe: &'a Wqe, data: *const u8) -> Request<'a> {
        Request { wqe, data }
    }

    #[inline]
    fn data<T>(self, len: usize) -> &'a [T] {
        // SAFETY: callers ask only for plain data that lies inside the entry, which is zeroed or
        // written, and which the poster leaves alone until it is retired.
        unsafe { std::slice::from_raw_parts(self.data.cast(), len) }
    }

    #[inline]
    pub fn list(self) -> &'a [ibv_sge] {
        self.data(self.wqe.sges.into())
    }

    #[inline]
    pub fn inline(self) -> Option<&'a [u8]> {
        self.wqe.is_inline.then(|| self.data(self.wqe.len as usize))
    }

    pub fn record<T: Plain>(self) -> T {
        T::read_from_prefix(self.data(MIN_INLINE as usize))
            .map_or_else(|_| T::new_zeroed(), |read| read.0)
    }

    /// A datagram's address.
    #[inline]
    pub fn address(self) -> Option<&'a Address> {
        let gap = self.data.addr() - (&raw const *self.wqe).addr() - size_of::<Wqe>();
        // SAFETY: as for `data`, and only UD entries have this gap.
        (gap > 0).then(|| unsafe { &*self.data.sub(gap).cast() })
    }
}
