//! Takes a receive for a message, finds its buffers and completes it.

use super::{Refusal, Responder, Result};
use crate::debug::reason::because;
use crate::memory::copy::Pieces;
use crate::queue::completion::{Completion, SOLICITED};
use crate::queue::receive::Ring;
use crate::queue::wqe::{Opcode, QpType};
use crate::shm::Qpn;
use crate::shm::marks::Mark;
use crate::shm::sealed::Missing;
use crate::shm::slot::SlotRecord;
use crate::sys::lock::Backoff;
use crate::sys::{now, require};
use softhca_abi::*;
use std::ops::Range;

/// How long giving a receive back waits for a QP's record to be rewritten, in nanoseconds.
const GIVE_BACK_PATIENCE: u64 = 1_000_000_000;

impl Completion {
    /// The completion of the receive that a message used.
    #[inline]
    pub fn of_message(
        opcode: Opcode,
        len: u64,
        imm: u32,
        solicited: bool,
        from: Qpn,
    ) -> Completion {
        let flags = match opcode {
            Opcode::SendImm | Opcode::WriteImm => IBV_WC_WITH_IMM,
            Opcode::SendInv => IBV_WC_WITH_INV,
            _ => 0,
        };
        Completion {
            opcode: if opcode == Opcode::WriteImm { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV }
                as u8,
            flags: flags as u8 | if solicited { SOLICITED } else { 0 },
            byte_len: len as u32,
            imm: if flags == 0 { 0 } else { imm },
            source_qpn: from,
            ..Completion::BLANK
        }
    }
}

impl Responder {
    #[cold]
    fn open_queues(&mut self) -> Result<()> {
        let (peer, record) = (&self.inbox.peer, &self.inbox.record);
        require(record.ring.entries != 0, Refusal::NotReady)?;
        let queues = Ring::open(peer.segment(), record.ring)
            .and_then(|ring| Ok((ring, peer.lane(&record.cq)?)));
        self.queues = Some(queues.or(Err(Refusal::Silent))?);
        Ok(())
    }

    pub(super) fn has_room(&self) -> bool {
        self.queues.as_ref().is_some_and(|(_, lane)| lane.has_room())
    }

    /// Takes a receive, unless one is still held for this message or for one that was given up.
    #[inline(always)]
    pub fn take_receive(&mut self) -> Result<()> {
        if self.queues.is_none() {
            self.open_queues()?;
        }
        if let (Some((ring, lane)), false) = (&self.queues, self.holds_receive) {
            require(
                lane.has_room(),
                if self.is_clogged { Refusal::NotReady } else { Refusal::Busy },
            )?;
            self.is_clogged = false;
            self.holds_receive = ring.take(
                self.inbox.peer.segment(),
                (self.inbox.peer.sender, self.inbox.number.index()),
                &mut self.receive,
            );
        }
        require(self.holds_receive, Refusal::NotReady)
    }

    pub fn holds_receive(&self) -> bool {
        self.holds_receive
    }

    /// Has the owner post again a shared receive that was taken for a message that will not come
    /// this way. Nobody else can, while we live.
    #[cold]
    pub fn give_back_receive(&mut self) {
        self.leave();
        let is_shared = self.queues.as_ref().is_some_and(|(ring, _)| ring.info.shared != 0);
        if std::mem::take(&mut self.holds_receive) && is_shared {
            let (deadline, mut backoff) = (now() + GIVE_BACK_PATIENCE, Backoff::default());
            while self.try_giving_back(false).is_none() {
                if now() > deadline {
                    self.try_giving_back(true);
                    return;
                }
                backoff.wait();
            }
        }
    }

    /// The QP need not admit us: the ring is there for as long as its record has the same life.
    fn try_giving_back(&self, is_last_try: bool) -> Option<()> {
        // SAFETY: the peer outlives this call.
        let _mark = unsafe { Mark::set(self.peer().row(), 0) }?;
        let published = &self.inbox.slot.record;
        let record = match published.read::<SlotRecord>() {
            Err(Missing::Changing) if !is_last_try => return None,
            // Its owner has stopped halfway through `ibv_modify_qp`, which keeps the life.
            Err(Missing::Changing) => published.last_written(),
            read => read.ok().map(|read| read.1),
        };
        if record.is_some_and(|record| record.life == self.life()) {
            self.queues.iter().for_each(|(ring, _)| ring.give_back(self.receive.ticket));
            self.peer().segment().call_attention(self.inbox.record.object);
        }
        Some(())
    }

    /// Checks that the receive can hold `len` bytes, and appends the places of one part of them.
    #[inline]
    pub fn locate_receive(
        &mut self,
        len: u64,
        part: Range<u64>,
        pieces: &mut Pieces,
    ) -> Result<()> {
        let list = &self.receive.list;
        let room: u64 = list.iter().map(|sge| u64::from(sge.length)).sum();
        if len > room {
            return Err(self.too_short(len, room));
        }
        let rights = (self.inbox.record.receive_pd, IBV_ACCESS_LOCAL_WRITE);
        let (space, part) = (&self.inbox.peer.space, (part.start, part.end - part.start));
        self.regions.locate_list(space, list, rights, part, pieces).ok_or_else(|| {
            because!(
                Refusal::ReceiveFault,
                "in the receive, {}",
                space.why_list_refused(list, rights, len)
            )
        })
    }

    #[cold]
    fn too_short(&self, len: u64, room: u64) -> Refusal {
        let grh = if self.inbox.record.kind == QpType::Ud as u8 {
            ", 40 of them for its GRH"
        } else {
            ""
        };
        because!(
            Refusal::ReceiveTooShort,
            "the receive holds {room} bytes, and the message needs at least {len}{grh}"
        )
    }

    /// As `locate_receive`, for a message that fits in a valid and mapped first element.
    #[inline(always)]
    pub fn mapped_receive(&mut self, len: u64) -> Option<*mut u8> {
        let first = self.receive.list.first().filter(|sge| len <= sge.length.into())?;
        let rights = (self.inbox.record.receive_pd, IBV_ACCESS_LOCAL_WRITE);
        self.regions.mapped(first, rights, len)
    }

    /// Completes the receive that is held.
    #[inline(always)]
    pub fn deliver(&mut self, completion: Completion) -> Result<()> {
        let (ring, lane) =
            self.queues.as_ref().filter(|_| self.holds_receive).ok_or(Refusal::Silent)?;
        let (wr_id, source, qpn) =
            (self.receive.ticket.0, self.inbox.record.source, self.qp().number);
        require(lane.push(Completion { wr_id, source, qpn, ..completion }), Refusal::Busy)?;
        ring.finish(&self.receive);
        self.holds_receive = false;
        Ok(())
    }

    /// If the lane is full, the receive is flushed later instead.
    pub(super) fn fail_receive(&mut self, status: ibv_wc_status) {
        let _ = self.deliver(Completion {
            status: status as u8,
            opcode: IBV_WC_RECV as u8,
            ..Completion::BLANK
        });
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.give_back_receive();
    }
}
