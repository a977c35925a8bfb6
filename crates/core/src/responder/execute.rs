//! What each opcode does at its destination. Every engine comes here.

use super::delegate::DelegatedAtomic;
use super::keys::atomic_right;
use super::{Admitted, Target, View};
use crate::memory::{IoVec, RegionCache, copy};
use Opcode::*;
use rustix::io::Errno;
use softhca_shm::AccessGuard;
use softhca_types::{
    Access, Cqe, GRH_LEN, Key, Nak, Notify, Opcode, Part, Result, Stop, WorkRequest, Wqe, because,
    require,
};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};
use zerocopy::IntoBytes;

/// Carries out an atomic operation, and returns the word's old value.
pub fn apply_atomic(opcode: Opcode, word: &AtomicU64, [first, second]: [u64; 2]) -> u64 {
    match opcode {
        CompareSwap => {
            word.compare_exchange(first, second, SeqCst, SeqCst).unwrap_or_else(|old| old)
        }
        FetchAdd => word.fetch_add(first, SeqCst),
        _ => word.swap(first, SeqCst),
    }
}

/// Copies between a requester and a responder. `fault` is what missing pages amount to.
#[inline(always)]
fn transfer<const TO: usize, const FROM: usize>(
    to: [IoVec; TO],
    from: [IoVec; FROM],
    fault: Nak,
) -> Result<(), Stop> {
    copy(to, from).map_err(|errno| match errno {
        Errno::FAULT => {
            because!(fault, "the key is good, but its pages are unmapped or protected").into()
        }
        Errno::SRCH | Errno::NOMEM => Nak::Silent.into(),
        // Something has begun to deny the call since we tried it.
        _ => Stop::NeedsPackets,
    })
}

impl<'g> Admitted<'g> {
    /// Carries out one part of a request. `local` finds the requester's side of that part, and is
    /// called when a NIC would look at it. A part that fails may be tried again.
    #[inline(always)]
    pub fn execute<'a, const FAST: bool>(
        &'a mut self,
        request: WorkRequest,
        part: Part,
        local: impl FnOnce(&'a AccessGuard<'g>) -> Result<IoVec<'a>, Stop>,
    ) -> Result<(), Stop> {
        let view = &self.target.view;
        let cqe =
            Cqe { qpn: view.qp::<FAST>().number, ..Cqe::of_message(request.wqe, view.origin.qpn) };
        self.target.execute::<FAST>(&self.guard, request, part, cqe, local)
    }
}

impl Target {
    /// `cqe` is for the receive, if the request takes one.
    #[inline(always)]
    pub(super) fn execute<'a, 'g, const FAST: bool>(
        &mut self,
        guard: &'a AccessGuard<'g>,
        WorkRequest { wqe, address, .. }: WorkRequest,
        part: Part,
        mut cqe: Cqe,
        local: impl FnOnce(&'a AccessGuard<'g>) -> Result<IoVec<'a>, Stop>,
    ) -> Result<(), Stop> {
        let Target { view, regions, notify_region, receives, delegated, .. } = self;
        if receives.is_inlining && !matches!(wqe.opcode, Send | SendImm) {
            receives.settle(guard, &view.dest, regions)?;
        }
        match (wqe.opcode, address.filter(|_| !FAST)) {
            (Send | SendImm, Some(address)) => {
                let from = local(guard)?;
                view.check_qkey(wqe.qkey)?;
                // Without a GRH, its room in the receive is left as it is.
                let (offset, len) =
                    (if address.is_global == 0 { GRH_LEN } else { 0 }, GRH_LEN + wqe.len);
                let part = Part { offset, len: len - offset, is_last: true };
                let grh = address.grh(wqe.len, wqe.opcode == SendImm);
                let from = [IoVec::source(&grh[offset as usize..]), from];
                cqe = cqe.of_datagram(address);
                if receives.send_inline(guard, &view.dest, regions, cqe, Some(part), from)? {
                    return Ok(());
                }
                let to = receives.locate::<FAST>(guard, &view.dest, regions, len, part)?;
                transfer([to], from, Nak::ReceiveFault)?;
            }
            (Send | SendImm | SendInv, _) => {
                let (from, invalidates) = (local(guard)?, wqe.opcode == SendInv && part.is_last);
                require(!(FAST && invalidates), Stop::Wait)?;
                let whole =
                    || (part.len == wqe.len && part.is_last && !invalidates).then_some(part);
                if (!FAST || receives.is_inlining)
                    && receives.send_inline(guard, &view.dest, regions, cqe, whole(), [from])?
                {
                    return Ok(());
                }
                if invalidates && receives.invalidated != Some(Key(wqe.imm)) {
                    receives.locate::<false>(guard, &view.dest, regions, wqe.len, part)?;
                    view.invalidate(regions, Key(wqe.imm))?;
                    receives.invalidated = Some(Key(wqe.imm));
                }
                let to = receives.locate::<FAST>(guard, &view.dest, regions, wqe.len, part)?;
                transfer([to], [from], Nak::ReceiveFault)?;
            }
            (Write, _) => {
                let from = local(guard)?;
                let to = view.locate::<FAST>(guard, regions, Access::REMOTE_WRITE, wqe, part)?;
                return transfer([to], [from], Nak::AccessViolation);
            }
            (WriteImm, _) => {
                let from = local(guard)?;
                let to = view.locate::<FAST>(guard, regions, Access::REMOTE_WRITE, wqe, part);
                // The packet with the immediate data takes a receive before its key is checked, as
                // in Linux's rxe_resp.c, and the receive reports a bad key.
                let is_that_packet = || part.is_last && part.len <= view.path_mtu();
                let is_denied = !FAST && to.err() == Some(Nak::AccessViolation) && is_that_packet();
                if to.is_ok() || is_denied {
                    receives.take(guard, &view.dest)?;
                }
                require(!is_denied, Nak::ImmediateDenied)?;
                transfer([to?], [from], Nak::AccessViolation)?;
            }
            (WriteNotify, _) => {
                let (from, notify) = (local(guard)?, Notify(wqe.imm));
                let to = view.locate::<FAST>(guard, regions, Access::REMOTE_WRITE, wqe, part)?;
                // As the last piece of the same copy, the value lands after the payload.
                let (value, len) = (notify.value(), if part.is_last { 4 } else { 0 });
                let word = view.locate_notify::<FAST>(guard, notify_region, notify, len as u64)?;
                return transfer(
                    [to, word],
                    [from, IoVec::source(&value[..len])],
                    Nak::AccessViolation,
                );
            }
            (Read, _) => {
                let from = view.locate::<FAST>(guard, regions, Access::REMOTE_READ, wqe, part)?;
                // A READ must not pass an earlier WRITE that is still in the store buffer.
                fence(SeqCst);
                return transfer([local(guard)?], [from], Nak::AccessViolation);
            }
            _ if FAST => return Err(Stop::Wait),
            (CompareSwap | FetchAdd, _) => {
                let to = local(guard);
                require(to.err() != Some(Stop::Wait), Stop::Wait)?;
                let old = view.operate(guard, regions, delegated, wqe)?.to_ne_bytes();
                // The word has changed even if its old value has nowhere to go.
                return transfer([to?], [IoVec::source(&old)], Nak::Silent);
            }
            (AtomicWrite, _) => {
                let mut operands = [0; 2];
                transfer(
                    [IoVec::target(operands[0].as_mut_bytes())],
                    [local(guard)?],
                    Nak::Silent,
                )?;
                return view
                    .operate(guard, regions, delegated, &Wqe { operands, ..*wqe })
                    .map(drop);
            }
            (Flush, _) => {
                // Earlier writes are already in memory.
                view.check_flush(regions, wqe)?;
                fence(SeqCst);
                return Ok(());
            }
            (LocalInv | Bind, _) => return Err(Stop::LocalOperation),
        }
        if part.is_last {
            receives.complete(guard, &view.dest, cqe)?;
        }
        Ok(())
    }
}

impl View {
    /// Does an atomic, or has the word's own process do it and gives `Wait` until that has
    /// answered.
    fn operate(
        &self,
        guard: &AccessGuard,
        regions: &mut RegionCache,
        delegated: &mut Option<DelegatedAtomic>,
        wqe: &Wqe,
    ) -> Result<u64, Stop> {
        if let Some(pending) = delegated {
            let answer = pending.answer().ok_or(Stop::Wait)?;
            *delegated = None;
            return Ok(answer?);
        }
        self.allow::<false>(atomic_right(wqe.opcode))?;
        let place = self.locate_word(guard, regions, self.qp::<false>().number, wqe)?;
        let Some(word) = place.word() else {
            *delegated = Some(DelegatedAtomic::send(self, wqe)?);
            return Err(Stop::Wait);
        };
        Ok(apply_atomic(wqe.opcode, word, wqe.operands))
    }
}
