//! Posting by lists of work requests.

use super::guard::{Verb, input, list, run, status};
use super::object::{get, get_optional};
use super::qp::{peek_queues, with_queues};
use super::srq::SrqHandle;
use crate::debug::reason::{because, demand};
use crate::memory::Binding;
use crate::memory::keys::next_variant;
use crate::queue::send::{Draft, Poster, Request};
use crate::queue::wqe::{Opcode, QpType, Wqe};
use crate::sys::lock::AtHome;
use crate::sys::{Errno, Result};
use crate::verbs::address::Ah;
use crate::verbs::mr::{Mr, Mw};
use softhca_abi::*;
use std::ffi::c_int;

/// The data of a request to bind a window of type `kind`. Only the low byte of `rkey` counts.
///
/// # Safety
/// C's pointers.
pub unsafe fn binding(
    mw: *mut ibv_mw,
    kind: ibv_mw_type,
    rkey: u32,
    info: &ibv_mw_bind_info,
) -> Result<Binding> {
    // SAFETY: the caller's promise.
    let (window, found, region) =
        unsafe { (get::<Mw>(mw)?.key, (*mw).type_, get_optional::<Mr>(info.mr)?) };
    demand!(found == kind, Errno::INVAL, "this call binds windows of type {kind} only")?;
    let (new_key, region_key) = (window & !0xff | rkey & 0xff, region.map_or(0, Mr::key));
    Ok(Binding {
        iova: info.addr,
        len: info.length,
        window,
        new_key,
        region_key,
        access: info.mw_access_flags,
    })
}

/// By their `ibv_wr_opcode`.
const NUMBERED: [Opcode; 10] = {
    use Opcode::*;
    [Write, WriteImm, Send, SendImm, Read, CompareSwap, FetchAdd, LocalInv, Bind, SendInv]
};

#[inline(always)]
fn opcode(wr: &ibv_send_wr) -> Result<Opcode> {
    let unnumbered = || (wr.opcode == IBV_WR_ATOMIC_WRITE).then_some(Opcode::AtomicWrite);
    (NUMBERED.get(wr.opcode as usize).copied().or_else(unnumbered))
        .ok_or_else(|| because!(Errno::INVAL, "opcode {} is not supported", wr.opcode))
}

#[inline(always)]
fn header(wr: &ibv_send_wr, opcode: Opcode) -> Wqe {
    let mut wqe = Wqe::new(opcode, wr.wr_id, wr.send_flags);
    // SAFETY: these forms of the unions are plain numbers.
    unsafe {
        (wqe.imm, wqe.remote_addr, wqe.rkey) =
            (wr.__bindgen_anon_1.imm_data, wr.wr.rdma.remote_addr, wr.wr.rdma.rkey);
        if let Opcode::CompareSwap | Opcode::FetchAdd = opcode {
            (wqe.rkey, wqe.operands) =
                (wr.wr.atomic.rkey, [wr.wr.atomic.compare_add, wr.wr.atomic.swap]);
        }
    }
    wqe
}

#[inline(always)]
unsafe fn complete_draft(draft: &mut Draft, kind: QpType, wr: &ibv_send_wr) -> Result<()> {
    // SAFETY: C's pointers. The opcode and the QP's type say which forms of the unions are in use.
    unsafe {
        match draft.wqe().opcode {
            Opcode::LocalInv => return Ok(()),
            Opcode::Bind => {
                let bind = &wr.__bindgen_anon_2.bind_mw;
                return binding(bind.mw, IBV_MW_TYPE_2, bind.rkey, &bind.bind_info)
                    .map(|data| draft.set_record(data));
            }
            _ => {}
        }
        let sges = list(wr.sg_list, wr.num_sge as usize)?;
        draft.set_list(sges)?;
        if wr.send_flags & IBV_SEND_INLINE != 0 {
            draft
                .set_inline(sges.iter().map(|sge| (sge.addr as *const u8, sge.length as usize)))?;
        }
        match kind {
            QpType::Ud => draft.set_datagram(
                &get::<Ah>(wr.wr.ud.ah)?.address,
                wr.wr.ud.remote_qpn,
                wr.wr.ud.remote_qkey,
            ),
            QpType::XrcSend => draft.set_srq(wr.qp_type.xrc.remote_srqn),
            _ => Ok(()),
        }
    }
}

/// Stages requests with `stage`, and rings the doorbell for those that it has staged.
#[inline(always)]
unsafe fn post(qp: *mut ibv_qp, stage: impl FnOnce(&mut Poster) -> Result<()>) -> Result<()> {
    // SAFETY: C's pointers.
    let qp = unsafe { with_queues(qp) }?;
    let mut batch = qp.batch.lock();
    qp.check_sending()?;
    batch.poster.begin();
    let outcome = stage(&mut batch.poster);
    qp.submit(batch);
    outcome
}

/// Tells the caller which request was the first to be refused.
#[inline]
unsafe fn report<T>(outcome: c_int, refused: *mut T, bad: *mut *mut T) -> c_int {
    if outcome != 0 && !bad.is_null() {
        // SAFETY: C's pointers.
        unsafe { bad.write(refused) };
    }
    outcome
}

/// Carries out a list of one request with one element without queueing it, if it can.
#[inline(always)]
unsafe fn run_at_once(qp: *mut ibv_qp, wr: &ibv_send_wr, opcode: Opcode) -> Option<()> {
    // SAFETY: C's pointers, and inline data lies where its element says.
    unsafe {
        let (qp, sge) = (peek_queues(qp)?, wr.sg_list.as_ref()?);
        let batch = qp.batch.lock_at_home()?;
        let is_inline = wr.send_flags & IBV_SEND_INLINE != 0;
        (!is_inline || sge.length > 0 && qp.cap.max_send_sge > 0).then_some(())?;
        let wqe = Wqe {
            len: sge.length.into(),
            sges: (!is_inline).into(),
            is_inline,
            ..header(wr, opcode)
        };
        let data = if is_inline { sge.addr as *const u8 } else { wr.sg_list.cast() };
        qp.run_at_once(&batch.poster, Request::outside_ring(&wqe, data))
    }
}

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    /// Each opcode has a function, in which the others' branches fall away.
    #[inline(never)]
    unsafe extern "C" fn post_one<const OPCODE: usize>(
        qp: *mut ibv_qp,
        wr: *mut ibv_send_wr,
        bad: *mut *mut ibv_send_wr,
    ) -> c_int {
        // SAFETY: C's pointers.
        unsafe {
            match run(|| Ok(run_at_once(qp, &*wr, NUMBERED[OPCODE]))) {
                Ok(Some(())) => 0,
                _ => post_list(qp, wr, bad),
            }
        }
    }
    // SAFETY: C's pointers.
    unsafe {
        match wr.as_ref().filter(|wr| wr.next.is_null() && wr.num_sge == 1).map(|wr| wr.opcode) {
            Some(0) => post_one::<0>(qp, wr, bad),
            Some(1) => post_one::<1>(qp, wr, bad),
            Some(2) => post_one::<2>(qp, wr, bad),
            Some(3) => post_one::<3>(qp, wr, bad),
            Some(4) => post_one::<4>(qp, wr, bad),
            _ => post_list(qp, wr, bad),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_list(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: C's pointers.
    unsafe {
        let stage = |poster: &mut Poster| {
            while let Some(wr) = next.as_ref() {
                let kind = poster.kind;
                complete_draft(&mut poster.stage(header(wr, opcode(wr)?))?, kind, wr)
                    .inspect_err(|_| poster.unstage())?;
                next = wr.next;
            }
            Ok(())
        };
        report(status(Verb::ibv_post_send, || post(qp, stage)), next, bad)
    }
}

pub unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: *const ibv_mw_bind,
) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_bind_mw, || unsafe {
        let bind = input(bind)?;
        let data = binding(mw, IBV_MW_TYPE_1, next_variant(input(mw)?.rkey), &bind.bind_info)?;
        post(qp, |poster| {
            poster.stage(Wqe::new(Opcode::Bind, bind.wr_id, bind.send_flags))?.set_record(data);
            (*mw).rkey = data.new_key;
            Ok(())
        })
    })
}

#[inline(always)]
unsafe fn post_receives(
    verb: Verb,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    post: impl Fn(u64, &[ibv_sge]) -> Result<()>,
) -> c_int {
    // SAFETY: C's pointers.
    unsafe {
        let outcome = status(verb, || {
            while let Some(wr) = next.as_ref() {
                post(wr.wr_id, list(wr.sg_list, wr.num_sge as usize)?)?;
                next = wr.next;
            }
            Ok(())
        });
        report(outcome, next, bad)
    }
}

pub unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: C's pointers.
    unsafe {
        post_receives(Verb::ibv_post_recv, wr, bad, |wr_id, sges| {
            with_queues(qp)?.post_receive(wr_id, sges)
        })
    }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: C's pointers.
    unsafe {
        post_receives(Verb::ibv_post_srq_recv, wr, bad, |wr_id, sges| {
            get::<SrqHandle>(srq)?.0.queue.post(wr_id, sges)
        })
    }
}
