//! A batch of sends under construction, for both posting APIs.
//!
//! The builders' first request is held outside the ring, as it is usually the only one and can then
//! be carried out at once.

use crate::debug::reason::{because, demand};
use crate::queue::send::{Draft, MIN_INLINE, Poster, Request};
use crate::queue::wqe::{Opcode, QpType, Wqe};
use crate::sys::{Errno, Result};
use softhca_abi::ibv_sge;

#[derive(PartialEq)]
enum Phase {
    Empty,
    /// The only request is in `held`.
    Holding,
    /// The requests are in the ring.
    Staging,
}

pub struct Batch {
    pub poster: Poster,
    phase: Phase,
    held: Wqe,
    held_sge: ibv_sge,
    held_bytes: [u8; MIN_INLINE as usize],
    /// The builders cannot return an error, so the first is kept for `ibv_wr_complete`.
    error: Option<Errno>,
    /// Whether the last WQE still needs its UD address or XRC SRQ.
    unaddressed: bool,
    needs_address: bool,
    may_notify: bool,
}

impl Batch {
    pub fn new(poster: Poster, may_notify: bool) -> Batch {
        Batch {
            needs_address: matches!(poster.kind, QpType::Ud | QpType::XrcSend),
            poster,
            phase: Phase::Empty,
            held: Wqe::new(Opcode::Send, 0, 0),
            held_sge: ibv_sge::default(),
            held_bytes: [0; _],
            error: None,
            unaddressed: false,
            may_notify,
        }
    }

    #[inline(always)]
    pub fn begin(&mut self) {
        self.phase = Phase::Empty;
    }

    /// The only request, if it is held and has data, beside the poster.
    #[inline(always)]
    pub fn lone(&mut self) -> Option<(&Poster, Request<'_>)> {
        let data = match (self.held.sges, self.held.is_inline) {
            _ if self.phase != Phase::Holding => return None,
            (1, _) => (&raw const self.held_sge).cast(),
            (_, true) => self.held_bytes.as_ptr(),
            _ => return None,
        };
        // SAFETY: the setters below keep the WQE true to its data.
        Some((&self.poster, unsafe { Request::outside_ring(&self.held, data) }))
    }

    /// Moves on to the ring, with the request that is held.
    #[inline(never)]
    fn use_ring(&mut self) {
        let (phase, wqe) = (std::mem::replace(&mut self.phase, Phase::Staging), self.held);
        (self.error, self.unaddressed) = (None, false);
        self.poster.begin();
        if phase == Phase::Holding {
            let (sge, bytes) = (self.held_sge, self.held_bytes);
            self.add(Wqe { sges: 0, is_inline: false, ..wqe });
            if wqe.is_inline {
                let part = std::iter::once((bytes.as_ptr(), wqe.len as usize));
                // SAFETY: no more than that is ever held.
                self.amend(|draft| unsafe { draft.set_inline(part) });
            } else if wqe.sges == 1 {
                self.amend(|draft| draft.set_list(&[sge]));
            }
        }
    }

    #[inline(always)]
    fn ensure_ring(&mut self) {
        if self.phase != Phase::Staging {
            self.use_ring();
        }
    }

    pub fn fail(&mut self, errno: Errno) {
        self.ensure_ring();
        self.error.get_or_insert(errno);
    }

    /// Holds the batch's first request. Any other is for `add`.
    #[inline(always)]
    pub fn hold(&mut self, wqe: Wqe) -> bool {
        let holds =
            self.phase == Phase::Empty && (wqe.opcode != Opcode::WriteNotify || self.may_notify);
        if holds {
            (self.phase, self.held) = (Phase::Holding, wqe);
        }
        holds
    }

    #[inline(always)]
    pub fn add(&mut self, wqe: Wqe) {
        self.ensure_ring();
        if self.unaddressed || wqe.opcode == Opcode::WriteNotify && !self.may_notify {
            return self.fail(self.unwelcome());
        }
        self.unaddressed = self.needs_address && !wqe.opcode.is_local();
        if let Err(errno) = self.poster.stage(wqe) {
            self.fail(errno);
        }
    }

    #[cold]
    fn unwelcome(&self) -> Errno {
        self.check_address().err().unwrap_or_else(|| {
            because!(Errno::INVAL, "write with notify needs IBV_QP_EX_WITH_RDMA_WRITE")
        })
    }

    #[inline]
    fn check_address(&self) -> Result<()> {
        demand!(!self.unaddressed, Errno::INVAL, "a request has no UD address or XRC SRQ number")
    }

    /// Gives the request its one element, if it is held.
    #[inline(always)]
    pub fn hold_sge(&mut self, sge: ibv_sge) -> bool {
        if self.phase == Phase::Holding {
            self.held_sge = sge;
            (self.held.len, self.held.sges, self.held.is_inline) = (sge.length.into(), 1, false);
        }
        self.phase == Phase::Holding
    }

    /// # Safety
    /// The bytes must be readable, unless there are too many.
    #[inline(always)]
    pub unsafe fn set_inline(&mut self, start: *const u8, len: usize) {
        // SAFETY: the caller's promise. Every QP allows as many as can be held.
        unsafe {
            if self.phase == Phase::Holding && (1..=self.held_bytes.len()).contains(&len) {
                self.held_bytes.as_mut_ptr().copy_from_nonoverlapping(start, len);
                (self.held.len, self.held.sges, self.held.is_inline) = (len as u64, 0, true);
            } else {
                self.amend(|draft| draft.set_inline(std::iter::once((start, len))));
            }
        }
    }

    /// Changes the WQE that was added last. After an error that may be the wrong one, which does
    /// no harm, as the batch is dropped.
    #[inline(always)]
    pub fn amend(&mut self, change: impl FnOnce(&mut Draft) -> Result<()>) {
        self.ensure_ring();
        if let Err(errno) = self.poster.last().and_then(|mut draft| change(&mut draft)) {
            self.fail(errno);
        }
    }

    #[inline]
    pub fn address(&mut self, change: impl FnOnce(&mut Draft) -> Result<()>) {
        self.amend(change);
        self.unaddressed = false;
    }

    /// Readies the builders' batch to be published, which is all or nothing.
    #[inline]
    pub fn finish(&mut self) -> Result<()> {
        self.ensure_ring();
        self.error.map_or_else(|| self.check_address(), Err)
    }
}
