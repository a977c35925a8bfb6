//! The sending side of a QP, as an engine sees it.

use crate::memory::{IoVec, Miss, RegionCache};
use crate::peer::Peer;
use crate::queue::SqConsumer;
use softhca_abi::*;
use softhca_shm::AccessGuard;
use softhca_types::{Access, Part, QpPath, Result, Stop, WorkRequest, because};
use std::sync::Arc;

pub struct Requester {
    pub queue: SqConsumer,
    pub buffers: Buffers,
    pub path: QpPath,
}

/// The memory that a QP's own requests name.
pub struct Buffers {
    own: Arc<Peer>,
    pd: u32,
    regions: RegionCache,
}

impl Buffers {
    pub fn new(own: Arc<Peer>, pd: u32) -> Buffers {
        Buffers { own, pd, regions: RegionCache::default() }
    }

    /// One part of a request's data. Our deregistrations wait for a guard in any process.
    ///
    /// # Safety
    /// `guard` must have been taken through the same `Hca`, as no other's is waited for.
    #[inline(always)]
    pub unsafe fn locate<'a, const FAST: bool>(
        &'a mut self,
        guard: &'a AccessGuard,
        request: WorkRequest<'a>,
        part: Part,
    ) -> Result<IoVec<'a>, Stop> {
        if request.wqe.is_inline {
            let bytes = request.data.get(part.offset as usize..part.end() as usize);
            return bytes.map(IoVec::source).ok_or(IBV_WC_LOC_LEN_ERR.into());
        }
        let rights = if request.wqe.opcode.is_rd_atomic() {
            Access::LOCAL_WRITE
        } else {
            Access::LOCAL_READ
        };
        let (space, list, grant) = (&self.own.space, request.list(), (self.pd, rights));
        self.regions.locate_list::<FAST>(guard, space, list, grant, part).map_err(|miss| match miss
        {
            Miss::Refused if !FAST => because!(
                IBV_WC_LOC_PROT_ERR,
                "{}",
                space.why_list_refused(list, grant, request.wqe.len)
            )
            .into(),
            _ => Stop::Wait,
        })
    }

    /// Checks the first `len` bytes of a request's data.
    pub fn check(&mut self, request: WorkRequest, len: u64) -> Result<(), Stop> {
        let own = self.own.clone();
        let guard = own.guard(0).ok_or(Stop::Wait)?;
        // SAFETY: the guard is our own.
        unsafe { self.locate::<false>(&guard, request, Part::whole(len)) }.map(drop)
    }
}
