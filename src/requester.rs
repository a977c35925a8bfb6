//! The sending side of a QP, as an engine sees it: its queue, its own buffers and its timers.

use crate::debug::reason::because;
use crate::memory::copy::Pieces;
use crate::memory::keys::kind;
use crate::memory::space::Regions;
use crate::queue::send::{Request, Worker};
use crate::queue::wqe::{QpType, Wqe};
use crate::responder::Origin;
use crate::responder::peer::Peer;
use crate::shm::Qpn;

use softhca_abi::*;
use std::ops::Range;
use std::sync::Arc;

/// Why an engine has stopped.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Stop {
    /// There is nothing that it may do.
    Idle,
    /// It has done its share for one call.
    Yield,
    /// Only a packet or a time-out can move it on.
    Listen,
    /// It is waiting for the other side, and should look again soon.
    Wait,
    /// The oldest WQE never leaves the node, and is the QP's to carry out.
    Local,
    /// The destination can only be reached with packets.
    Wire,
    /// The oldest WQE has failed.
    Failed(ibv_wc_status),
}

/// The attributes of a QP that govern what it sends.
#[derive(Clone, Copy)]
pub struct Path {
    pub kind: QpType,
    pub origin: Origin,
    pub partner: Qpn,
    pub qkey: u32,

    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    /// How many READs and atomics may await their responses.
    pub max_fetches: u8,
    /// Whether its partner is outside the fabric.
    pub is_remote: bool,
    pub skips_own_multicast: bool,
}

impl Path {
    /// How long one attempt waits for an answer, in nanoseconds. `None` is for ever.
    pub fn ack_timeout(&self) -> Option<u64> {
        (self.timeout != 0).then(|| 4096 << self.timeout)
    }

    /// How often a refused message is sent again. `None` is for ever.
    pub fn rnr_retries(&self) -> Option<u8> {
        (self.rnr_retry != 7).then_some(self.rnr_retry)
    }

    /// A Q_Key with its top bit set stands for the QP's own.
    pub fn qkey_for(&self, wqe: &Wqe) -> u32 {
        if wqe.qkey >> 31 == 0 { wqe.qkey } else { self.qkey }
    }
}

/// The nanoseconds that a `min_rnr_timer` code stands for: 10, 20, 30, 40, 60, 80, 120 us and so on.
pub fn rnr_delay(code: u8) -> u64 {
    match u64::from(code % 32) {
        0 => 655_360_000,
        1 => 10_000,
        code => (20_000 + 10_000 * (code % 2)) << (code / 2 - 1),
    }
}

/// The memory that a QP's own requests name.
pub struct Buffers {
    pub node: Arc<Peer>,
    pub pd: u32,
    pub regions: Regions,
}

impl Buffers {
    /// A request's data, if it is one valid run of ordinary memory.
    #[inline(always)]
    pub fn mapped(&self, request: Request, right: u32) -> Option<*mut u8> {
        match request.list() {
            [sge] => self.regions.mapped(sge, (self.pd, right), request.wqe.len),
            _ => request.inline().map(|bytes| bytes.as_ptr().cast_mut()),
        }
    }

    /// Appends the places of one part of a request's data. Use them only while holding a mark.
    #[inline]
    pub fn locate(
        &mut self,
        request: Request,
        part: Range<u64>,
        pieces: &mut Pieces,
    ) -> Result<(), ibv_wc_status> {
        if let Some(bytes) = request.inline() {
            pieces.push_source(&bytes[part.start as usize..part.end as usize]);
            return Ok(());
        }

        let right =
            if request.wqe.opcode.fetches() { IBV_ACCESS_LOCAL_WRITE } else { kind::LOCAL_READ };
        let (space, list, rights) = (&self.node.space, request.list(), (self.pd, right));
        self.regions
            .locate_list(space, list, rights, (part.start, part.end - part.start), pieces)
            .ok_or_else(|| {
                because!(
                    IBV_WC_LOC_PROT_ERR,
                    "{}",
                    space.why_list_refused(list, rights, request.wqe.len)
                )
            })
    }
}

pub struct Requester {
    pub queue: Worker,
    pub buffers: Buffers,
    pub path: Path,
    /// While the queue drains: the first WQE that must not be started.
    pub hold_at: Option<u32>,
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_codes_follow_the_specification() {
        let microseconds = [0, 1, 2, 3, 4, 5, 12, 14, 31].map(|code| super::rnr_delay(code) / 1000);
        assert_eq!(microseconds, [655_360, 10, 20, 30, 40, 60, 640, 1280, 491_520]);
    }
}
