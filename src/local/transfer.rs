//! Carries out one WQE against one responder.

use super::SHARE;
use super::mailbox::Errand;
use crate::memory::copy::{Pieces, copy, copy_here};
use crate::memory::keys::kind;
use crate::queue::completion::Completion;
use crate::queue::send::Request;
use crate::queue::wqe::{Address, Notify, Opcode, Wqe};
use crate::requester::{Buffers, Path, Stop};
use crate::responder::datagram::{GRH_LEN, grh};
use crate::responder::{Refusal, Responder, apply_atomic};
use crate::sys::Errno;
use softhca_abi::*;
use std::sync::atomic::{Ordering::SeqCst, fence};

/// Why a WQE has not succeeded.
pub enum Halt {
    Refused(Refusal),
    Stop(Stop),
}

impl From<Refusal> for Halt {
    fn from(refusal: Refusal) -> Halt {
        Halt::Refused(refusal)
    }
}

impl From<ibv_wc_status> for Halt {
    fn from(status: ibv_wc_status) -> Halt {
        Halt::Stop(Stop::Failed(status))
    }
}

/// Copies between us and a responder. `fault` is what its missing pages amount to.
#[inline]
fn move_bytes(
    to: &Pieces,
    from: &Pieces,
    responder: &Responder,
    fault: Refusal,
) -> Result<(), Halt> {
    copy(to, from, responder.peer().space.pid).map_err(|errno| copy_failed(errno, fault))
}

#[cold]
fn copy_failed(errno: Errno, fault: Refusal) -> Halt {
    match errno {
        Errno::FAULT => fault.for_missing_pages().into(),
        Errno::SRCH | Errno::NOMEM => Refusal::Silent.into(),
        // Something has begun to deny the call since we tried it.
        _ => Halt::Stop(Stop::Wire),
    }
}

#[inline(always)]
fn received(path: &Path, wqe: &Wqe, len: u64) -> Completion {
    Completion::of_message(wqe.opcode, len, wqe.imm, wqe.has(IBV_SEND_SOLICITED), path.origin.qpn)
}

/// The usual case of a connected QP: one mapped buffer on each side, and nothing wrong. It makes the same checks as
/// `Transfer::run`, which starts afresh and finds the reason if this gives up.
#[inline(always)]
pub fn run_mapped(
    path: &Path,
    buffers: &mut Buffers,
    request: Request,
    responder: &mut Responder,
) -> Option<()> {
    let wqe = request.wqe;
    let (remote, len) = ((wqe.rkey, wqe.remote_addr, wqe.len), wqe.len as usize);
    let ours = |right| buffers.mapped(request, right).filter(|_| wqe.len <= SHARE);
    // SAFETY: every place has been checked for its length, under the mark that we hold.
    unsafe {
        let source = match wqe.opcode {
            Opcode::Read => {
                // A READ must not pass an earlier WRITE that is still in the store buffer.
                fence(SeqCst);
                copy_here(
                    ours(IBV_ACCESS_LOCAL_WRITE)?,
                    responder.mapped_remote(IBV_ACCESS_REMOTE_READ, remote)?,
                    len,
                );
                return Some(());
            }
            _ => ours(kind::LOCAL_READ)?,
        };
        if wqe.opcode == Opcode::Write {
            copy_here(responder.mapped_remote(IBV_ACCESS_REMOTE_WRITE, remote)?, source, len);
            return Some(());
        }
        match wqe.opcode {
            Opcode::WriteNotify => {
                let (word, value) =
                    (responder.mapped_notify(Notify(wqe.imm))?, Notify(wqe.imm).value());
                copy_here(responder.mapped_remote(IBV_ACCESS_REMOTE_WRITE, remote)?, source, len);
                copy_here(word, value.as_ptr(), value.len());
                return Some(());
            }
            Opcode::WriteImm => {
                let theirs = responder.mapped_remote(IBV_ACCESS_REMOTE_WRITE, remote)?;
                responder.take_receive().ok()?;
                copy_here(theirs, source, len);
            }
            Opcode::Send | Opcode::SendImm => {
                responder.take_receive().ok()?;
                copy_here(responder.mapped_receive(wqe.len)?, source, len);
            }
            _ => return None,
        }
    }
    responder.deliver(received(path, wqe, wqe.len)).ok()
}

/// How far a WQE has come.
#[derive(Default)]
pub struct Transfer {
    /// Bytes moved so far, and in which life of the responder.
    done: u64,
    life: u32,
    /// Bytes at the end that were moved first.
    early: u64,
    errand: Option<Errand>,
}

impl Transfer {
    pub fn has_started(&self) -> bool {
        self.done > 0 || self.early > 0 || self.errand.is_some()
    }

    /// Moves the last word of a valid WRITE, and gives the other side time to notice.
    pub fn place_end_first(
        &mut self,
        buffers: &mut Buffers,
        request: Request,
        responder: &mut Responder,
    ) -> Option<()> {
        let (wqe, [mut ours, mut theirs]) = (request.wqe, <[Pieces; 2]>::default());
        let end = (wqe.opcode.writes() && wqe.len > 8).then(|| wqe.len - 8..wqe.len)?;
        super::check_buffers(buffers, request).ok()?;
        buffers.locate(request, end.clone(), &mut ours).ok()?;
        responder
            .locate_remote(
                IBV_ACCESS_REMOTE_WRITE,
                (wqe.rkey, wqe.remote_addr, wqe.len),
                end,
                &mut theirs,
            )
            .ok()?;
        copy(&theirs, &ours, responder.peer().space.pid).ok()?;
        (self.early, self.life) = (8, responder.life());
        let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 0, tv_nsec: 50_000 });
        Some(())
    }

    pub fn start_over(&mut self) {
        self.done = 0;
    }

    pub fn run(
        &mut self,
        path: &Path,
        buffers: &mut Buffers,
        request: Request,
        responder: &mut Responder,
    ) -> Result<(), Halt> {
        responder.enter(&path.origin)?;
        let wqe = request.wqe;
        if self.life != responder.life() {
            (self.done, self.early) = (0, 0);
        }
        let end = wqe.len - self.early;
        let part = self.done..end.min(self.done + SHARE);
        let (remote, is_last) = ((wqe.rkey, wqe.remote_addr, wqe.len), part.end == end);
        let (mut ours, mut theirs) = (Pieces::default(), Pieces::default());
        match wqe.opcode {
            Opcode::Write | Opcode::WriteImm | Opcode::WriteNotify => {
                buffers.locate(request, part.clone(), &mut ours)?;
                if wqe.opcode == Opcode::WriteImm && responder.is_one_packet(wqe.len) {
                    responder.locate_with_immediate(remote, part.clone(), &mut theirs)?;
                } else {
                    responder.locate_remote(
                        IBV_ACCESS_REMOTE_WRITE,
                        remote,
                        part.clone(),
                        &mut theirs,
                    )?;
                }
                let notify = Notify(wqe.imm).value();
                if wqe.opcode == Opcode::WriteImm {
                    responder.take_receive()?;
                } else if wqe.opcode == Opcode::WriteNotify {
                    // As the last piece of the same copy, it lands after the payload.
                    responder.locate_notify(Notify(wqe.imm), is_last.then_some(&mut theirs))?;
                    ours.push_source(&notify[..if is_last { 4 } else { 0 }]);
                }
                move_bytes(&theirs, &ours, responder, Refusal::AccessViolation)?;
            }
            Opcode::Send | Opcode::SendImm | Opcode::SendInv => {
                if let Some(address) = request.address() {
                    return send_datagram(path, buffers, request, address, responder);
                }
                buffers.locate(request, part.clone(), &mut ours)?;
                responder.take_receive()?;
                responder.locate_receive(wqe.len, part.clone(), &mut theirs)?;
                if wqe.opcode == Opcode::SendInv && self.done == 0 {
                    responder.check_invalidate(wqe.imm)?;
                }
                move_bytes(&theirs, &ours, responder, Refusal::ReceiveFault)?;
            }
            Opcode::Read => {
                responder.locate_remote(
                    IBV_ACCESS_REMOTE_READ,
                    remote,
                    part.clone(),
                    &mut theirs,
                )?;
                buffers.locate(request, part.clone(), &mut ours)?;
                // As in `run_mapped`.
                fence(SeqCst);
                move_bytes(&ours, &theirs, responder, Refusal::AccessViolation)?;
            }
            Opcode::Flush => {
                let range = (wqe.operands[1] == 0).then_some((wqe.remote_addr, wqe.operands[0]));
                responder.flush(wqe.imm, wqe.rkey, range)?;
            }
            _ => return self.atomic(path, buffers, request, responder),
        }
        if !is_last
            || matches!(
                wqe.opcode,
                Opcode::WriteImm | Opcode::Send | Opcode::SendImm | Opcode::SendInv
            )
        {
            (self.done, self.life) = (part.end, responder.life());
            if !is_last {
                return Err(Halt::Stop(Stop::Yield));
            }
            if wqe.opcode == Opcode::SendInv {
                responder.invalidate(wqe.imm);
            }
            responder.deliver(received(path, wqe, wqe.len))?;
        }
        (self.done, self.early) = (0, 0);
        Ok(())
    }

    #[inline(never)]
    fn atomic(
        &mut self,
        path: &Path,
        buffers: &mut Buffers,
        request: Request,
        responder: &mut Responder,
    ) -> Result<(), Halt> {
        let (wqe, [mut ours, mut theirs, mut value]) = (request.wqe, <[Pieces; 3]>::default());
        let old = match &self.errand {
            Some(errand) => {
                let answer = errand.answer().ok_or(Halt::Stop(Stop::Wait))?;
                self.errand = None;
                answer?
            }
            None => {
                let mut operands = wqe.operands;
                if wqe.opcode == Opcode::AtomicWrite {
                    buffers.locate(request, 0..8, &mut ours)?;
                    value.push_target(zerocopy::IntoBytes::as_mut_bytes(&mut operands[0]));
                    move_bytes(&value, &ours, responder, Refusal::Silent)?;
                }
                responder.locate_atomic(wqe.opcode, wqe.rkey, wqe.remote_addr, &mut theirs)?;
                let Some(word) = theirs.word() else {
                    self.errand = Some(Errand::send(responder, path.partner, wqe, operands)?);
                    return Err(Halt::Stop(Stop::Wait));
                };
                apply_atomic(wqe.opcode, word, operands)
            }
        };
        if wqe.opcode.fetches() {
            // Only now, as on a NIC: the word has changed even if its old value has nowhere to go.
            buffers.locate(request, 0..8, &mut ours)?;
            let old = old.to_ne_bytes();
            value.push_source(&old);
            move_bytes(&ours, &value, responder, Refusal::Silent)?;
        }
        Ok(())
    }
}

#[inline(never)]
fn send_datagram(
    path: &Path,
    buffers: &mut Buffers,
    request: Request,
    address: &Address,
    responder: &mut Responder,
) -> Result<(), Halt> {
    let (wqe, [mut ours, mut theirs]) = (request.wqe, <[Pieces; 2]>::default());
    let (header, len) = (grh(address, wqe.len, wqe.opcode == Opcode::SendImm), GRH_LEN + wqe.len);
    ours.push_source(&header[address.skipped_grh() as usize..]);
    buffers.locate(request, 0..wqe.len, &mut ours)?;
    responder.locate_datagram(path.qkey_for(wqe), address, wqe.len, &mut theirs)?;
    move_bytes(&theirs, &ours, responder, Refusal::ReceiveFault)?;
    Ok(responder.deliver(received(path, wqe, len).with_path(address))?)
}
