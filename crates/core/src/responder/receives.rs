//! Takes a receive for a message, finds its buffers and completes it.

use super::view::QpView;
use crate::memory::{IoVec, KeyUse, Miss, RegionCache, copy};
use crate::queue::cqe_ring::CqeWriter;
use crate::queue::inline::MAX_INLINE_RECEIVE;
use crate::queue::receive::{Receive, ReceiveRing};
use softhca_shm::{AccessGuard, XRC_SRQ};
use softhca_types::{Access, Cqe, Key, Nak, Note, Part, QpType, Result, because, demand, require};
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Receives {
    /// That of the QP which all this is about.
    pub generation: u32,
    /// Mapped when the first message needs them.
    queues: Option<(ReceiveRing, Arc<CqeWriter>)>,
    /// Kept until then, as the next QP may have the same CQ.
    last_writer: Option<Arc<CqeWriter>>,
    receive: Receive,
    /// Whether `receive` is taken, for this message or for one that was given up.
    pub is_held: bool,
    /// The key that the message has invalidated, if it could not be completed at once.
    pub invalidated: Option<Key>,
    /// Whether an unreliable sender has given up waiting for room in its CQE ring.
    pub cq_stays_full: bool,
    /// Whether a payload that went inline may be yet to be placed.
    pub is_inlining: bool,
}

impl Receives {
    #[cold]
    fn open_queues(&mut self, QpView { peer, record, .. }: &QpView) -> Result<(), Nak> {
        require(record.ring.entries != 0, Nak::Rnr)?;
        let ring = ReceiveRing::open(peer.segment(), record.ring);
        self.queues = ring.and_then(|ring| Ok((ring, peer.writer(&record.cq)?))).ok();
        self.last_writer = None;
        require(self.queues.is_some(), Nak::Silent)
    }

    #[inline(always)]
    pub fn prefetch(&self) {
        if let Some((_, writer)) = &self.queues {
            writer.prefetch()
        }
    }

    pub fn has_room(&self) -> bool {
        self.queues.as_ref().is_some_and(|(_, writer)| writer.has_room())
    }

    pub fn lacks_room(&self) -> bool {
        self.queues.is_some() && !self.has_room()
    }

    /// Takes a receive, unless one is held.
    #[inline(always)]
    pub fn take(&mut self, _: &AccessGuard, dest: &QpView) -> Result<(), Nak> {
        if self.queues.is_none() {
            self.open_queues(dest)?;
        }
        if let (Some((ring, writer)), false) = (&self.queues, self.is_held) {
            require(writer.has_room(), if self.cq_stays_full { Nak::Rnr } else { Nak::Busy })?;
            let to = (dest.peer.sender, dest.number.index());
            (self.cq_stays_full, self.invalidated) = (false, None);
            self.is_held = ring.take(dest.peer.segment(), to, &mut self.receive);
        }
        require(self.is_held, Nak::Rnr)
    }

    /// Leaves a note for the completion of the receive that is held.
    #[inline]
    pub fn annotate(&self, _: &AccessGuard, note: Note) {
        self.queues.iter().for_each(|(ring, _)| ring.annotate(self.receive.ticket, note));
    }

    /// Adds a completion that belongs to no receive.
    pub fn report(&mut self, _: &AccessGuard, dest: &QpView, cqe: Cqe) -> Result<(), Nak> {
        if self.queues.is_none() {
            self.open_queues(dest)?;
        }
        let cqe = Cqe { source: dest.record.source, ..cqe };
        require(self.queues.as_ref().is_some_and(|(_, writer)| writer.push(cqe)), Nak::Busy)
    }

    /// Starts afresh, for another QP or another generation.
    pub fn renew(&mut self, generation: u32) {
        let last_writer = self.queues.take().map(|queues| queues.1).or(self.last_writer.take());
        *self = Receives { generation, last_writer, ..Receives::default() };
    }

    /// Takes a receive, checks that it can hold `len` bytes, and finds one part of them.
    #[inline(always)]
    pub fn locate<'a, const FAST: bool>(
        &mut self,
        guard: &'a AccessGuard,
        dest: &QpView,
        regions: &'a mut RegionCache,
        len: u64,
        part: Part,
    ) -> Result<IoVec<'a>, Nak> {
        self.take(guard, dest)?;
        let (space, list) = (&dest.peer.space, &self.receive.list[..]);
        let grant = (dest.record.receive_pd, Access::LOCAL_WRITE);
        if !FAST {
            let room: u64 = list.iter().map(|sge| u64::from(sge.length)).sum();
            let is_datagram = [QpType::Ud as u8, QpType::EfaUd as u8].contains(&dest.record.kind);
            let grh = if is_datagram { ", 40 of them for its GRH" } else { "" };
            demand!(
                len <= room,
                Nak::ReceiveTooShort,
                "the receive holds {room} bytes, and the message needs at least {len}{grh}"
            )?;
        }
        regions.locate_list::<FAST>(guard, space, list, grant, part).map_err(|miss| match miss {
            Miss::Refused if !FAST => because!(
                Nak::ReceiveFault,
                "in the receive, {}",
                space.why_list_refused(list, grant, len)
            ),
            _ => Nak::Busy,
        })
    }

    /// Sends a small message, which is `whole`, beside its completion if its buffer is not mapped.
    /// Otherwise it returns false, and earlier ones have been placed.
    #[inline(never)]
    pub fn send_inline<const N: usize>(
        &mut self,
        guard: &AccessGuard,
        dest: &QpView,
        regions: &mut RegionCache,
        cqe: Cqe,
        whole: Option<Part>,
        payload: [IoVec; N],
    ) -> Result<bool, Nak> {
        let space = &dest.peer.space;
        self.take(guard, dest)?;
        if let (Some((ring, writer)), Some(part), Some(sge)) =
            (&self.queues, whole, self.receive.list.first())
            && (1..=MAX_INLINE_RECEIVE).contains(&part.len)
            && part.end() <= sge.length.into()
            && space.is_reachable_peer()
            // An XRC QP's next request may be for another SRQ, and would pass the payload.
            && dest.record.kind != XRC_SRQ
        {
            let (pd, rights, iova) =
                (dest.record.receive_pd, Access::LOCAL_WRITE, sge.addr.wrapping_add(part.offset));
            let to = KeyUse { key: sge.lkey, pd, rights, iova, len: part.len, through: None };
            let cqe = Cqe { wr_id: self.receive.ticket.0, source: dest.record.source, ..cqe };
            if regions.is_unmapped(space, to) && writer.push_inline(cqe, to, payload).is_some() {
                ring.finish(&self.receive);
                (self.is_held, self.is_inlining) = (false, true);
                return Ok(true);
            }
        }
        if self.is_inlining {
            self.settle(guard, dest, regions)?;
        }
        Ok(false)
    }

    /// Has the inline payloads placed, so that no later request of the QP passes them.
    #[inline(never)]
    pub fn settle(
        &mut self,
        guard: &AccessGuard,
        dest: &QpView,
        regions: &mut RegionCache,
    ) -> Result<(), Nak> {
        let place = |to: KeyUse, payload: IoVec| {
            copy(
                [regions.locate::<false>(guard, &dest.peer.space, to, Part::whole(to.len)).ok()?],
                [payload],
            )
            .ok()
        };
        self.is_inlining =
            self.queues.as_ref().is_some_and(|(_, writer)| writer.settle(place).is_none());
        require(!self.is_inlining, Nak::Busy)
    }

    /// Completes the receive that is held.
    #[inline(always)]
    pub fn complete(&mut self, _: &AccessGuard, dest: &QpView, cqe: Cqe) -> Result<(), Nak> {
        let (ring, writer) = self.queues.as_ref().filter(|_| self.is_held).ok_or(Nak::Silent)?;
        let (wr_id, source) = (self.receive.ticket.0, dest.record.source);
        require(writer.push(Cqe { wr_id, source, ..cqe }), Nak::Busy)?;
        ring.finish(&self.receive);
        self.is_held = false;
        Ok(())
    }

    /// The QP need not admit us: the ring is there for as long as it has the same generation.
    pub fn give_back(&self, _: &AccessGuard, dest: &QpView) {
        let ring =
            self.queues.as_ref().map(|queues| &queues.0).filter(|ring| ring.info.shared != 0);
        if let Some(ring) = ring.filter(|_| dest.is_same_generation()) {
            ring.give_back(self.receive.ticket);
            dest.peer.segment().interrupt(dest.record.object);
        }
    }
}
