//! The checks on the keys that a request names.

use super::View;
use super::view::QpView;
use crate::memory::{IoVec, KeyUse, Miss, Region, RegionCache, Through};
use softhca_abi::*;
use softhca_shm::{AccessGuard, CqInfo};
use softhca_types::{
    Access, Counter, Key, Nak, Notify, Opcode, Part, Qpn, Result, Wqe, because, demand, mtu_bytes,
    require,
};

pub(super) fn atomic_right(opcode: Opcode) -> Access {
    if opcode == Opcode::AtomicWrite { Access::REMOTE_WRITE } else { Access::REMOTE_ATOMIC }
}

impl View {
    pub(super) fn path_mtu(&self) -> u64 {
        mtu_bytes(self.qp::<false>().record.path_mtu.into()).into()
    }

    pub(super) fn check_qkey(&self, qkey: u32) -> Result<(), Nak> {
        let own = self.dest.record.qkey;
        self.dest.peer.segment().header().count(Counter::QkeyViolations, (qkey != own).into());
        demand!(qkey == own, Nak::Silent, "its Q_Key is {qkey:#x}, not {own:#x}")
    }

    /// Checks that the QP allows an operation.
    #[inline(always)]
    pub(super) fn allow<const FAST: bool>(&self, right: Access) -> Result<(), Nak> {
        const INVALID: Nak = Nak::InvalidRequest;
        let QpView { rights, record, number, .. } = self.qp::<FAST>();
        let number = if record.name == Qpn(0) { number } else { &record.name };
        match right - record.access {
            _ if FAST || rights.contains(right) => require(rights.contains(right), INVALID),
            Access(0) => Err(because!(INVALID, "max_dest_rd_atomic of {number} is 0")),
            missing => Err(because!(INVALID, "qp_access_flags of {number} lack {missing}")),
        }
    }

    /// What a request through QP `qpn` asks of its rkey.
    #[inline(always)]
    fn use_of(&self, qpn: Qpn, rights: Access, wqe: &Wqe) -> KeyUse {
        let (key, pd, through) =
            (wqe.rkey, self.dest.record.pd, Some(Through { qpn, job: self.job }));
        KeyUse { key, pd, rights, iova: wqe.remote_addr, len: wqe.len, through }
    }

    #[cold]
    fn violation(&self, key_use: KeyUse, miss: Miss) -> Nak {
        if miss == Miss::Busy {
            return Nak::Busy;
        }
        let what = match key_use.rights {
            Access::REMOTE_WRITE => "the write",
            Access::REMOTE_READ => "the read",
            Access::REMOTE_ATOMIC => "the atomic",
            _ => "the flush",
        };
        because!(Nak::AccessViolation, "{}", self.dest.peer.space.why_refused(what, key_use))
    }

    /// Checks a whole READ or WRITE, and finds one part of it.
    #[inline(always)]
    pub(super) fn locate<'a, const FAST: bool>(
        &self,
        guard: &'a AccessGuard,
        regions: &'a mut RegionCache,
        right: Access,
        wqe: &Wqe,
        part: Part,
    ) -> Result<IoVec<'a>, Nak> {
        self.allow::<FAST>(right)?;
        // The key of an empty request means nothing, as in `check_rkey` of Linux's rxe_resp.c.
        if !FAST && wqe.len == 0 {
            return Ok(IoVec::target(&mut []));
        }
        let key_use = self.use_of(self.qp::<FAST>().number, right, wqe);
        let found = regions.locate::<FAST>(guard, &self.dest.peer.space, key_use, part);
        found.map_err(|miss| if FAST { Nak::Busy } else { self.violation(key_use, miss) })
    }

    /// Checks the word of an atomic through QP `qpn`.
    pub(super) fn locate_word<'a>(
        &self,
        guard: &'a AccessGuard,
        regions: &'a mut RegionCache,
        qpn: Qpn,
        wqe: &Wqe,
    ) -> Result<IoVec<'a>, Nak> {
        let aligned = |addr: u64| {
            demand!(
                addr.is_multiple_of(8),
                Nak::InvalidRequest,
                "{addr:#x} is not aligned to 8 bytes"
            )
        };
        let key_use = KeyUse { len: 8, ..self.use_of(qpn, atomic_right(wqe.opcode), wqe) };
        let (space, violation) = (&self.dest.peer.space, |miss| self.violation(key_use, miss));
        aligned(wqe.remote_addr)?;
        let region = regions.get(space, wqe.rkey);
        aligned(
            region
                .and_then(|region| region.check(key_use).ok_or(Miss::Refused))
                .map_err(violation)?,
        )?;
        regions.locate::<false>(guard, space, key_use, Part::whole(8)).map_err(violation)
    }

    /// Checks the notify of a WRITE, and finds the first `len` bytes of its word.
    #[inline(always)]
    pub(super) fn locate_notify<'a, const FAST: bool>(
        &self,
        guard: &'a AccessGuard,
        region: &'a mut RegionCache<1>,
        notify: Notify,
        len: u64,
    ) -> Result<IoVec<'a>, Nak> {
        let (CqInfo { notify_key: key, notify_mask, .. }, space) =
            (self.dest.record.cq, &self.dest.peer.space);
        let iova = (notify.0 & notify_mask).into();
        let key_use = KeyUse { key, pd: 0, rights: Access::NOTIFY, iova, len: 4, through: None };
        region.locate::<FAST>(guard, space, key_use, Part::whole(len)).map_err(|miss| match key {
            _ if FAST || miss == Miss::Busy => Nak::Busy,
            Key(0) => because!(Nak::InvalidRequest, "the receive CQ has no notify region"),
            _ => because!(Nak::InvalidRequest, "{}", space.why_refused("the notify", key_use)),
        })
    }

    pub(super) fn check_flush(&self, regions: &mut RegionCache, wqe: &Wqe) -> Result<(), Nak> {
        let right =
            Access((wqe.imm & (IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT)) * IBV_ACCESS_FLUSH_GLOBAL);
        self.allow::<false>(right)?;
        let region = regions.get(&self.dest.peer.space, wqe.rkey);
        let (iova, len) = match wqe.operands {
            [len, 0] => (wqe.remote_addr, len),
            _ => (region.map_or(0, |whole| whole.record.iova), 0),
        };
        let key_use = KeyUse { iova, len, ..self.use_of(self.qp::<false>().number, right, wqe) };
        region
            .and_then(|region| region.check(key_use).ok_or(Miss::Refused))
            .map(drop)
            .map_err(|miss| self.violation(key_use, miss))
    }

    /// A SEND may invalidate a type 2 window that is tied to its QP. Only this sender could be
    /// using it.
    pub(super) fn invalidate(&self, regions: &mut RegionCache, rkey: Key) -> Result<(), Nak> {
        let qpn = self.qp::<false>().number;
        let is_tied = |window: &&Region| {
            window.record.access.contains(Access::TYPE_2) && window.record.qp == qpn
        };
        let window = regions.get(&self.dest.peer.space, rkey);
        require(window.err() != Some(Miss::Busy), Nak::Busy)?;
        let window = window.ok().filter(is_tied);
        window.map(Region::invalidate).ok_or_else(|| {
            because!(
                Nak::BadInvalidate,
                "{rkey} is not the key of a type 2 window that is bound through {qpn}"
            )
        })
    }
}
