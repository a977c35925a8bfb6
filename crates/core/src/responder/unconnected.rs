//! What an unconnected QP checks before it executes a request. A refusal concerns that request alone.

use super::view::QpView;
use super::{Admitted, Responder, Target};
use crate::memory::IoVec;
use softhca_abi::*;
use softhca_shm::{AccessGuard, Alias, Checksum, error_detail};
use softhca_types::efa::NO_HANDLE;
use softhca_types::{
    Access, Cqe, Envelope, GRH_LEN, Key, Nak, Note, Opcode, Part, Qpn, Result, Stop, WorkRequest,
    Wqe, because, demand, ip_of, reason, require,
};

impl Responder {
    /// Turns to another QP of the same process, and keeps what it knows of that one's regions.
    /// Says whether it could: a message may be unfinished.
    pub fn turn_to(&mut self, qpn: Qpn) -> bool {
        if self.target.receives.is_inlining
            && let Ok(Admitted { guard, target, .. }) = self.enter::<false>()
        {
            let _ = target.receives.settle(&guard, &target.view.dest, &mut target.regions);
        }
        if self.holds_receive() || self.target.receives.is_inlining && self.is_admitted() {
            return false;
        }
        self.target.view.dest = QpView::new((self.peer.clone(), qpn));
        self.target.admitted = Checksum::NEVER;
        self.target.receives.renew(0);
        true
    }

    fn is_admitted(&self) -> bool {
        self.target.admitted != Checksum::NEVER
    }
}

/// The `slid` of a message on EFA.
#[inline(always)]
fn find_handle(dest: &QpView, wqe: &Wqe, envelope: &Envelope) -> Result<u16, Nak> {
    let found = dest.peer.find_alias(Alias::of_address(dest.record.pd, envelope.sgid));
    demand!(
        found.is_some() || wqe.opcode.is_send(),
        Nak::UnknownPeer,
        "the PD of {} has no address handle for {}, which a READ or a WRITE needs",
        envelope.to,
        ip_of(envelope.sgid)
    )?;
    Ok(found.map_or(NO_HANDLE, |number| number as u16))
}

/// The key that an RU request means.
#[inline(always)]
fn find_key(dest: &QpView, wqe: &Wqe) -> Result<Key, Nak> {
    let rkey = wqe.rkey64();
    let found = dest.peer.find_alias(Alias::of_rkey(dest.record.pd, rkey));
    let key = found.or(rkey.try_into().ok()).or((wqe.len == 0).then_some(0)).map(Key);
    key.ok_or_else(|| because!(Nak::AccessViolation, "no region of the PD has rkey {rkey:#x}"))
}

impl<'g> Admitted<'g> {
    /// As `execute`, for an unconnected request.
    #[inline(always)]
    pub fn deliver<'a, const FAST: bool>(
        &'a mut self,
        envelope: &Envelope,
        wqe: &Wqe,
        part: Part,
        local: impl FnOnce(&'a AccessGuard<'g>) -> Result<IoVec<'a>, Stop>,
    ) -> Result<(), Stop> {
        let outcome = self.target.deliver::<FAST>(&self.guard, envelope, *wqe, part, local);
        match outcome {
            Err(Stop::Nak(nak)) if !FAST => self.target.fail_receive(&self.guard, nak),
            _ => {}
        }
        outcome
    }
}

impl Target {
    #[inline(always)]
    fn deliver<'a, 'g, const FAST: bool>(
        &mut self,
        guard: &'a AccessGuard<'g>,
        envelope: &Envelope,
        mut wqe: Wqe,
        mut part: Part,
        local: impl FnOnce(&'a AccessGuard<'g>) -> Result<IoVec<'a>, Stop>,
    ) -> Result<(), Stop> {
        // A request whose own key is bad must not disturb the receives.
        let (Target { view, regions, receives, .. }, local) = (&mut *self, local(guard)?);
        let (&Envelope { from, to, job, src_id, .. }, kind) = (envelope, view.origin.responder);
        let record = &view.dest.record;
        require(record.name == to && (record.job == job || to.is_absolute()), Nak::Silent)?;
        let mut cqe = Cqe { qpn: to, ..Cqe::of_message(&wqe, from) };
        let mut note = Note { imm_high: wqe.operands[1] as u32, src_id, job, padding: 0 };
        if kind.is_efa() {
            // The general case must not count it again.
            require(!FAST || wqe.qkey == record.qkey, Stop::Wait)?;
            view.check_qkey(wqe.qkey)?;
            cqe.slid = find_handle(&view.dest, &wqe, envelope)?;
            note = zerocopy::transmute!(envelope.sgid);
        } else if !wqe.opcode.is_send() {
            (wqe.rkey, view.job) = (find_key(&view.dest, &wqe)?, job);
        }
        let record = &view.dest.record;
        if !kind.is_reliable() {
            // EFA leaves the room for a GRH as it is.
            (wqe.len, part.offset) = (wqe.len + GRH_LEN, part.offset + GRH_LEN);
            cqe.byte_len = wqe.len as u32;
        }
        let spares_receive = wqe.opcode == Opcode::WriteImm && record.spares_receives != 0;
        if spares_receive {
            require(!FAST, Stop::Wait)?;
            wqe.opcode = Opcode::Write;
        } else if wqe.opcode == Opcode::WriteImm {
            // A bad key takes no receive, and without a receive nothing is written.
            let nothing = Part { offset: 0, len: 0, is_last: false };
            view.locate::<FAST>(guard, regions, Access::REMOTE_WRITE, &wqe, nothing)?;
            receives.take(guard, &view.dest)?;
        }
        let is_known = kind.is_efa() && cqe.slid != NO_HANDLE;
        if record.wants_notes != 0 && !is_known && wqe.opcode.takes_a_receive() && part.is_last {
            receives.take(guard, &view.dest)?;
            receives.annotate(guard, note);
            cqe = cqe.with_note();
        }
        let request = WorkRequest { wqe: &wqe, data: &[], address: None };
        self.execute::<FAST>(guard, request, part, cqe, |_| Ok(local))?;
        if spares_receive && part.is_last {
            self.receives.report(guard, &self.view.dest, cqe.holding(note))?;
        }
        Ok(())
    }

    /// Completes the receive that is held, if `nak` is its fault.
    #[cold]
    fn fail_receive(&mut self, guard: &AccessGuard, nak: Nak) {
        let (Nak::ReceiveTooShort | Nak::ReceiveFault) = nak else { return };
        let (dest, why) = (&self.view.dest, reason::take(nak).unwrap_or_default());
        let status = nak.receive_status().unwrap_or(IBV_WC_GENERAL_ERR);
        error_detail::leave(dest.peer.segment(), dest.record.name, &why);
        let cqe = Cqe { qpn: dest.record.name, ..Cqe::of_failed_receive(status) };
        // If the CQ is full, the sender gives the receive back.
        let _ = self.receives.complete(guard, dest, cqe);
        because!(nak, "{why}");
    }
}
