//! Posting by the `ibv_wr_*` builders. The QP's batch is locked from `start` to `complete` or `abort`.

use super::guard::{Verb, input, list, run, status};
use super::object::get;
use super::post::binding;
use super::qp::{VerbsQp, peek_queues, with_queues};
use crate::queue::send::{Poster, Request};
use crate::queue::wqe::{Opcode, Wqe};
use crate::sys::lock::AtHome;
use crate::sys::{Errno, require};
use crate::verbs::address::Ah;
use crate::verbs::qp::{Batch, Qp};
use softhca_abi::*;
use std::ffi::{c_int, c_void};
use std::ops::DerefMut;

#[inline(always)]
unsafe fn batch_of<'a>(qp: *mut ibv_qp_ex) -> &'a mut Batch {
    // SAFETY: C's pointers, and `start` has left the batch locked.
    unsafe { &mut *(*qp.cast::<VerbsQp>()).batch }
}

#[inline(always)]
unsafe fn with_batch(qp: *mut ibv_qp_ex, change: impl FnOnce(&mut Batch)) {
    let _ = run(|| {
        // SAFETY: C's pointers.
        change(unsafe { batch_of(qp) });
        Ok(())
    });
}

/// Keeps the long way, with its guard against panics, out of a builder's own code.
#[inline(never)]
extern "C" fn apart(long_way: impl FnOnce()) {
    long_way()
}

/// Adds a WQE with the `wr_id` and `wr_flags` that the program has put in `qp`.
///
/// # Safety
/// C's pointers.
#[inline(always)]
pub unsafe fn add(
    qp: *mut ibv_qp_ex,
    opcode: Opcode,
    (rkey, remote_addr): (u32, u64),
    imm: u32,
    operands: [u64; 2],
) {
    // SAFETY: the caller's promise.
    unsafe {
        let wqe = move || Wqe {
            rkey,
            remote_addr,
            imm,
            operands,
            ..Wqe::new(opcode, (*qp).wr_id, (*qp).wr_flags)
        };
        if !batch_of(qp).hold(wqe()) {
            apart(move || with_batch(qp, |batch| batch.add(wqe())));
        }
    }
}

/// Declares builders, whose bodies all rest on C's pointers.
macro_rules! builders {
    ($($name:ident($qp:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {
        pub fn table() -> ibv_qp_ex {
            $(unsafe extern "C" fn $name($qp: *mut ibv_qp_ex $(, $argument: $type)*) {
                // SAFETY: C's pointers.
                unsafe { $body }
            })*
            ibv_qp_ex { $($name: Some($name),)* wr_complete: Some(complete), ..Default::default() }
        }
    };
}

const NO_MEMORY: (u32, u64) = (0, 0);

builders! {
    wr_start(qp) {
        fn begin(mut batch: impl DerefMut<Target = Batch>) {
            batch.begin();
            std::mem::forget(batch);
        }
        match peek_queues(qp.cast()).and_then(|qp| qp.batch.lock_at_home()) {
            Some(batch) => begin(batch),
            None => apart(move || _ = run(|| with_queues(qp.cast()).map(|qp| begin(qp.batch.lock())))),
        }
    }
    wr_abort(qp) { let _ = run(|| with_queues(qp.cast()).map(|qp| qp.batch.force_unlock())); }

    wr_send(qp) { add(qp, Opcode::Send, NO_MEMORY, 0, [0; 2]) }
    wr_send_imm(qp, imm: u32) { add(qp, Opcode::SendImm, NO_MEMORY, imm, [0; 2]) }
    wr_send_inv(qp, rkey: u32) { add(qp, Opcode::SendInv, NO_MEMORY, rkey, [0; 2]) }
    wr_local_inv(qp, rkey: u32) { add(qp, Opcode::LocalInv, NO_MEMORY, rkey, [0; 2]) }
    wr_rdma_read(qp, rkey: u32, addr: u64) { add(qp, Opcode::Read, (rkey, addr), 0, [0; 2]) }
    wr_rdma_write(qp, rkey: u32, addr: u64) { add(qp, Opcode::Write, (rkey, addr), 0, [0; 2]) }
    wr_rdma_write_imm(qp, rkey: u32, addr: u64, imm: u32) { add(qp, Opcode::WriteImm, (rkey, addr), imm, [0; 2]) }
    wr_atomic_fetch_add(qp, rkey: u32, addr: u64, amount: u64) { add(qp, Opcode::FetchAdd, (rkey, addr), 0, [amount, 0]) }
    wr_atomic_cmp_swp(qp, rkey: u32, addr: u64, compare: u64, swap: u64) {
        add(qp, Opcode::CompareSwap, (rkey, addr), 0, [compare, swap])
    }
    wr_atomic_write(qp, rkey: u32, addr: u64, value: *const c_void) {
        add(qp, Opcode::AtomicWrite, (rkey, addr), 0, [0; 2]);
        wr_set_inline_data(qp, value.cast_mut(), 8);
    }
    wr_flush(qp, rkey: u32, addr: u64, len: usize, placement: u8, level: u8) {
        add(qp, Opcode::Flush, (rkey, addr), placement.into(), [len as u64, level.into()]);
        with_batch(qp, |batch| batch.amend(|_| require((1..4).contains(&placement) && level < 2, Errno::INVAL)));
    }
    wr_bind_mw(qp, mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info) {
        add(qp, Opcode::Bind, NO_MEMORY, 0, [0; 2]);
        with_batch(qp, |batch| batch.amend(|draft| binding(mw, IBV_MW_TYPE_2, rkey, input(info)?).map(|data| draft.set_record(data))));
    }
    wr_send_tso(qp, _header: *mut c_void, _len: u16, _mss: u16) { with_batch(qp, |batch| batch.fail(Errno::OPNOTSUPP)) }

    wr_set_sge(qp, lkey: u32, addr: u64, length: u32) {
        let sge = ibv_sge { addr, length, lkey };
        if !batch_of(qp).hold_sge(sge) {
            apart(move || with_batch(qp, |batch| batch.amend(|draft| draft.set_list(&[sge]))));
        }
    }
    wr_set_sge_list(qp, count: usize, sges: *const ibv_sge) {
        match sges.as_ref().filter(|_| count == 1) {
            Some(sge) => wr_set_sge(qp, sge.lkey, sge.addr, sge.length),
            None => with_batch(qp, |batch| batch.amend(|draft| draft.set_list(list(sges, count)?))),
        }
    }
    wr_set_inline_data(qp, start: *mut c_void, len: usize) {
        with_batch(qp, |batch| batch.set_inline(start.cast(), len))
    }
    wr_set_inline_data_list(qp, count: usize, parts: *const ibv_data_buf) {
        let span = |part: &ibv_data_buf| (part.addr.cast_const().cast(), part.length);
        with_batch(qp, |batch| batch.amend(|draft| draft.set_inline(list(parts, count)?.iter().map(span))))
    }
    wr_set_ud_addr(qp, ah: *mut ibv_ah, qpn: u32, qkey: u32) {
        with_batch(qp, |batch| batch.address(|draft| draft.set_datagram(&get::<Ah>(ah)?.address, qpn, qkey)))
    }
    wr_set_xrc_srqn(qp, number: u32) { with_batch(qp, |batch| batch.address(|draft| draft.set_srq(number))) }
}

unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: C's pointers, and `start` has left the batch locked.
    let at_once = || unsafe {
        let qp = peek_queues(qp.cast())?;
        let (poster, request) = (*qp.batch.data_ptr()).lone()?;
        // Here the other branches fall away.
        if request.wqe.opcode == Opcode::Write && request.wqe.sges == 1 {
            let wqe = Wqe { opcode: Opcode::Write, sges: 1, is_inline: false, ..*request.wqe };
            qp.run_at_once(poster, Request::outside_ring(&wqe, request.list().as_ptr().cast()))?;
        } else {
            run_any_at_once(qp, poster, request)?;
        }
        qp.batch.force_unlock();
        Some(())
    };
    // SAFETY: as above.
    if let Ok(Some(())) = run(|| Ok(at_once())) { 0 } else { unsafe { complete_in_ring(qp) } }
}

#[inline(never)]
fn run_any_at_once(qp: &Qp, poster: &Poster, request: Request) -> Option<()> {
    qp.run_at_once(poster, request)
}

#[inline(never)]
unsafe extern "C" fn complete_in_ring(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: C's pointers, and `start` has left the batch locked.
    let locked = unsafe { with_queues(qp.cast()).map(|qp| (qp, qp.batch.make_guard_unchecked())) };
    status(Verb::ibv_wr_complete, || {
        let (qp, mut batch) = locked?;
        qp.check_sending().and_then(|()| batch.finish())?;
        qp.submit(batch);
        Ok(())
    })
}
