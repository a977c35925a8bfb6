//! The checks on requests that name memory by a key.

use super::{Refusal, Responder, Result};
use crate::debug::reason::{because, demand};
use crate::memory::copy::Pieces;
use crate::memory::explain::{Access, access_names};
use crate::memory::keys::kind;
use crate::memory::space::{Region, Space};
use crate::queue::wqe::{Notify, Opcode};
use crate::shm::Qpn;

use softhca_abi::*;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};

/// Carries out an atomic operation, and returns the word's old value.
pub fn apply_atomic(opcode: Opcode, word: &AtomicU64, [first, second]: [u64; 2]) -> u64 {
    match opcode {
        Opcode::CompareSwap => {
            word.compare_exchange(first, second, SeqCst, SeqCst).unwrap_or_else(|old| old)
        }
        Opcode::FetchAdd => word.fetch_add(first, SeqCst),
        _ => word.swap(first, SeqCst),
    }
}

#[cold]
fn violation(
    space: &Space,
    (qpn, pd): (Qpn, u32),
    rights: u32,
    (rkey, iova, len): (u32, u64, u64),
) -> Refusal {
    let what = match rights {
        IBV_ACCESS_REMOTE_WRITE => "the write",
        IBV_ACCESS_REMOTE_READ => "the read",
        IBV_ACCESS_REMOTE_ATOMIC => "the atomic",
        _ => "the flush",
    };
    let access = Access { what, key: ("rkey", rkey), pd, rights, iova, len, through: Some(qpn) };
    because!(Refusal::AccessViolation, "{}", space.why_refused(access))
}

impl Responder {
    /// Checks that the QP allows an operation.
    fn allow(&self, right: u32) -> Result<()> {
        if self.qp().rights & right == right { Ok(()) } else { Err(self.forbid(right)) }
    }

    #[cold]
    fn forbid(&self, right: u32) -> Refusal {
        let (qp, missing) = (self.qp(), right & !self.qp().record.access);
        match missing {
            0 => because!(Refusal::InvalidRequest, "max_dest_rd_atomic of {} is 0", qp.number),
            _ => because!(
                Refusal::InvalidRequest,
                "qp_access_flags of {} lack {}",
                qp.number,
                access_names(missing)
            ),
        }
    }

    /// The region that `rkey` names for requests through QP `qpn`, and the owner's address of `iova`.
    #[inline(always)]
    fn region(
        &mut self,
        qpn: Qpn,
        right: u32,
        rkey: u32,
        iova: u64,
        len: u64,
    ) -> Result<(&Region, u64)> {
        let (space, pd) = (&self.inbox.peer.space, self.inbox.record.pd);
        (self.regions.get(space, rkey).filter(|region| region.serves(qpn)))
            .and_then(|region| Some((region, region.check(pd, right, iova, len)?)))
            .ok_or_else(|| violation(space, (qpn, pd), right, (rkey, iova, len)))
    }

    /// Checks a whole READ or WRITE of `len` bytes, and appends the places of one part of it.
    #[inline]
    pub fn locate_remote(
        &mut self,
        right: u32,
        (rkey, iova, len): (u32, u64, u64),
        part: Range<u64>,
        pieces: &mut Pieces,
    ) -> Result<()> {
        self.allow(right)?;
        // The key of an empty request means nothing.
        if len == 0 {
            return Ok(());
        }
        let (region, addr) = self.region(self.qp().number, right, rkey, iova, len)?;
        let writing = right == IBV_ACCESS_REMOTE_WRITE;
        region
            .locate(addr + part.start, part.end - part.start, writing, pieces)
            .ok_or_else(|| Refusal::AccessViolation.for_missing_pages())
    }

    /// As `locate_remote`, for the packet of a WRITE that has the immediate data. That takes a receive
    /// before its key is checked, as in Linux's rxe_resp.c, and the receive reports a bad key.
    pub fn locate_with_immediate(
        &mut self,
        remote: (u32, u64, u64),
        part: Range<u64>,
        pieces: &mut Pieces,
    ) -> Result<()> {
        self.allow(IBV_ACCESS_REMOTE_WRITE)?;
        self.take_receive()?;
        let located = self.locate_remote(IBV_ACCESS_REMOTE_WRITE, remote, part, pieces);
        located.or(Err(Refusal::ImmediateDenied))
    }

    /// As `locate_remote`, for a request that is known to be valid and wholly mapped. Not for XRC.
    #[inline(always)]
    pub fn mapped_remote(&self, right: u32, (rkey, iova, len): (u32, u64, u64)) -> Option<*mut u8> {
        let region = self.regions.known(rkey).filter(|region| region.serves(self.inbox.number))?;
        region
            .direct(self.inbox.record.pd, right, iova, len)
            .filter(|_| self.inbox.rights & right != 0)
    }

    fn right_for(opcode: Opcode) -> u32 {
        if opcode == Opcode::AtomicWrite {
            IBV_ACCESS_REMOTE_WRITE
        } else {
            IBV_ACCESS_REMOTE_ATOMIC
        }
    }

    /// Checks an atomic operation, and appends the place of its word.
    pub fn locate_atomic(
        &mut self,
        opcode: Opcode,
        rkey: u32,
        iova: u64,
        pieces: &mut Pieces,
    ) -> Result<()> {
        self.allow(Responder::right_for(opcode))?;
        self.locate_word(self.qp().number, opcode, rkey, iova, pieces).map(drop)
    }

    /// The part of `locate_atomic` that concerns memory. Returns the owner's address of the word.
    pub fn locate_word(
        &mut self,
        qpn: Qpn,
        opcode: Opcode,
        rkey: u32,
        iova: u64,
        pieces: &mut Pieces,
    ) -> Result<u64> {
        let aligned = |addr: u64| {
            demand!(
                addr.is_multiple_of(8),
                Refusal::InvalidRequest,
                "{addr:#x} is not aligned to 8 bytes"
            )
        };
        aligned(iova)?;
        let (region, addr) = self.region(qpn, Responder::right_for(opcode), rkey, iova, 8)?;
        aligned(addr)?;
        region
            .locate(addr, 8, true, pieces)
            .ok_or_else(|| Refusal::AccessViolation.for_missing_pages())?;
        Ok(addr)
    }

    /// Checks the notify of a WRITE, and appends the place of its word if `pieces` is given.
    pub fn locate_notify(&mut self, notify: Notify, pieces: Option<&mut Pieces>) -> Result<()> {
        let cq = &self.inbox.record.cq;
        let region = self.regions.get(&self.inbox.peer.space, cq.notify_key).ok_or_else(|| {
            because!(Refusal::InvalidRequest, "the receive CQ has no notify region")
        })?;
        let offset = (notify.0 & cq.notify_mask).into();
        let addr = region.check(0, kind::NOTIFY, offset, 4).ok_or_else(|| {
            because!(Refusal::InvalidRequest, "{}", region.record.overstep("the notify", offset, 4))
        })?;
        pieces
            .map_or(Some(()), |pieces| region.locate(addr, 4, true, pieces))
            .ok_or_else(|| Refusal::InvalidRequest.for_missing_pages())
    }

    /// As `locate_notify`, for a word that is valid and mapped.
    #[inline(always)]
    pub fn mapped_notify(&self, notify: Notify) -> Option<*mut u8> {
        let cq = &self.inbox.record.cq;
        self.regions.known(cq.notify_key)?.direct(
            0,
            kind::NOTIFY,
            (notify.0 & cq.notify_mask).into(),
            4,
        )
    }

    /// Carries out a flush of `range`, or of the whole region. Earlier writes are already in memory.
    pub fn flush(&mut self, placement: u32, rkey: u32, range: Option<(u64, u64)>) -> Result<()> {
        let right =
            (placement & (IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT)) * IBV_ACCESS_FLUSH_GLOBAL;
        self.allow(right)?;
        let start =
            self.regions.get(&self.inbox.peer.space, rkey).map_or(0, |region| region.record.iova);
        let (iova, len) = range.unwrap_or((start, 0));
        self.region(self.qp().number, right, rkey, iova, len)?;
        fence(SeqCst);
        Ok(())
    }

    /// Checks that a SEND may invalidate `rkey`: a type 2 window that is tied to this QP.
    pub fn check_invalidate(&mut self, rkey: u32) -> Result<()> {
        let qpn = self.qp().number;
        let record = self.regions.get(&self.inbox.peer.space, rkey).map(|region| &region.record);
        let is_tied = record.is_some_and(|key| key.access & kind::TIED != 0 && key.qp == qpn);
        demand!(
            is_tied,
            Refusal::BadInvalidate,
            "{rkey:#x} is not the key of a type 2 window that is bound through {qpn}"
        )
    }

    /// Invalidates a key, if `check_invalidate` passes it. Only this sender could be using it.
    pub fn invalidate(&mut self, rkey: u32) {
        let (allowed, space) = (self.check_invalidate(rkey).is_ok(), &self.inbox.peer.space);
        if let Some(region) = self.regions.get(space, rkey).filter(|_| allowed) {
            region.invalidate();
        }
    }
}
