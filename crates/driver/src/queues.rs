//! What a QP has outstanding, and how the device's completions end it.

use parking_lot::Mutex;
use slab::Slab;
use softhca_abi::*;
use softhca_core::{CqBinding, Events, SqConsumer};
use softhca_types::{Cqe, QpState, Qpn};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};

/// What the device gets as a `wr_id`.
#[derive(Clone, Copy)]
pub struct Cookie {
    /// Of the QP, since it was made or reset. Older completions may still be on their way.
    pub life: u32,
    pub is_receive: bool,
    /// A send's number, or a receive's place.
    pub number: u32,
}

impl Cookie {
    const LIVES: u32 = u32::MAX >> 1;

    #[inline]
    pub fn pack(self) -> u64 {
        u64::from(self.life << 1 | u32::from(self.is_receive)) << 32 | u64::from(self.number)
    }

    #[inline]
    fn unpack(wr_id: u64) -> Cookie {
        Cookie {
            life: (wr_id >> 33) as u32,
            is_receive: wr_id >> 32 & 1 != 0,
            number: wr_id as u32,
        }
    }
}

pub struct Outstanding {
    pub life: u32,
    /// Requests stay here until a completion covers them.
    pub sends: SqConsumer,
    /// The first that the device has not been given.
    pub next_send: u32,
    /// Each one's `wr_id`, after what `received` was when it was posted.
    pub receives: Slab<(u32, u64)>,
    /// How many places of the receive queue have ever been taken.
    pub received: u32,
}

pub struct Queues {
    pub handle: u32,
    pub number: Qpn,
    /// As last heard. Relaxed: the device has the last word.
    pub state: AtomicU8,
    pub outstanding: Mutex<Outstanding>,
    pub events: Events,
    pub sending: CqBinding,
    pub receiving: CqBinding,
}

pub fn new_life(lives: &AtomicU32) -> u32 {
    lives.fetch_add(1, Relaxed) & Cookie::LIVES
}

impl Queues {
    fn end_receive(&self, wr_id: u64, cqe: Cqe) {
        let (source, qpn) = (self.receiving.source, self.number);
        self.receiving.cq.complete(&Cqe { wr_id, source, credits: 1, qpn, ..cqe });
    }

    #[inline]
    pub fn complete(&self, cqe: Cqe) {
        let (Cookie { life, is_receive, number }, mut outstanding) =
            (Cookie::unpack(cqe.wr_id), self.outstanding.lock());
        if life != outstanding.life {
            return;
        }
        if cqe.has_failed() {
            self.state.store(QpState::Error as u8, Relaxed);
        }
        if is_receive {
            let receive = outstanding.receives.try_remove(number as usize);
            receive.into_iter().for_each(|(_, wr_id)| self.end_receive(wr_id, cqe));
        } else if outstanding.sends.get(number).is_some() {
            // Those before it were not signalled.
            while outstanding.sends.oldest() != number {
                outstanding.sends.retire(IBV_WC_SUCCESS);
            }
            outstanding.sends.retire(cqe.status.into());
        }
    }

    /// For a device that has failed, once its last completions have been taken.
    pub fn flush(&self) {
        self.state.store(QpState::Error as u8, Relaxed);
        let Outstanding { life, sends, next_send, receives, received } =
            &mut *self.outstanding.lock();
        sends.flush();
        // No completion has this life.
        (*life, *next_send) = (u32::MAX, sends.oldest());
        let flushed = Cqe::of_failed_receive(IBV_WC_WR_FLUSH_ERR);
        let mut left: Vec<_> = receives.drain().collect();
        left.sort_unstable_by_key(|receive| std::cmp::Reverse(received.wrapping_sub(receive.0)));
        left.into_iter().for_each(|(_, wr_id)| self.end_receive(wr_id, flushed));
    }
}
