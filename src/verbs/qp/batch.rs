//! A batch of sends under construction, for both posting APIs.

use crate::debug::reason::{because, demand};
use crate::queue::send::{Draft, Poster};
use crate::queue::wqe::{Opcode, QpType, Wqe};
use crate::sys::{Errno, Result};

pub struct Batch {
    pub poster: Poster,
    /// The builders cannot return an error, so the first is kept for `ibv_wr_complete`.
    error: Option<Errno>,
    /// Whether the last WQE still needs its UD address or XRC SRQ.
    unaddressed: bool,
    needs_address: bool,
    may_notify: bool,
}

impl Batch {
    pub fn new(poster: Poster, may_notify: bool) -> Batch {
        let needs_address = matches!(poster.kind, QpType::Ud | QpType::XrcSend);
        Batch { poster, error: None, unaddressed: false, needs_address, may_notify }
    }

    #[inline]
    pub fn begin(&mut self) {
        (self.error, self.unaddressed) = (None, false);
        self.poster.begin();
    }

    #[inline(always)]
    pub fn fail(&mut self, errno: Errno) {
        self.error.get_or_insert(errno);
    }

    #[inline(always)]
    pub fn add(&mut self, wqe: Wqe) {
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

    /// Changes the WQE that was added last. After an error that may be the wrong one, which does
    /// no harm, as the batch is dropped.
    #[inline(always)]
    pub fn amend(&mut self, change: impl FnOnce(&mut Draft) -> Result<()>) {
        if let Err(errno) = self.poster.last().and_then(|mut draft| change(&mut draft)) {
            self.fail(errno);
        }
    }

    #[inline]
    pub fn address(&mut self, change: impl FnOnce(&mut Draft) -> Result<()>) {
        self.unaddressed = false;
        self.amend(change);
    }

    /// Whether the builders' batch may be published. It is all or nothing.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.error.map_or_else(|| self.check_address(), Err)
    }
}
