//! Posting by the `ibv_wr_*` builders. The QP's producer is locked from `start` to `complete` or
//! `abort`.
//!
//! The builders fill in one request here, which goes into the send queue when the next begins. It
//! is usually the only one, and can then be carried out without being queued.

use super::guard;
use super::guard::{input, list, status};
use super::object::get;
use super::post::{address_of, binding, gather};
use super::qp::{QpHandle, VerbsQp, peek_queues, producer_of};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_core::SqProducer;
use softhca_device::Qp;
use softhca_os::lock::AtHome;
use softhca_types::limits::MAX_INLINE;
use softhca_types::{
    Address, Addressing, Key, Opcode, QpState, Qpn, Result, Sge, WorkRequest, Wqe, require,
};
use std::ffi::{c_int, c_void};
use zerocopy::{FromZeros, IntoBytes};

/// A QP's batch under construction.
pub struct Builder {
    phase: Phase,
    pub wqe: Wqe,
    /// The builders cannot return an error, so the first is kept for `ibv_wr_complete`.
    error: Option<Errno>,
    pub address: Address,
    data: [u8; MAX_INLINE as usize],
}

#[derive(PartialEq)]
enum Phase {
    Empty,
    /// It holds the batch's only request, and nothing has gone wrong.
    Lone,
    /// The send queue has the batch, apart from the request that is held, if any.
    Staging {
        holds: bool,
    },
}

impl Builder {
    pub fn new() -> Builder {
        let (wqe, address) = (Wqe::new(Opcode::Send, 0, 0), Address::new_zeroed());
        Builder { phase: Phase::Empty, wqe, error: None, address, data: [0; _] }
    }

    /// Moves the request that is held into the send queue.
    #[inline(never)]
    fn stage(&mut self, producer: &mut SqProducer) {
        let phase = std::mem::replace(&mut self.phase, Phase::Staging { holds: false });
        if matches!(phase, Phase::Empty | Phase::Lone) {
            producer.begin();
            self.error = None;
        }
        if matches!(phase, Phase::Lone | Phase::Staging { holds: true }) && self.error.is_none() {
            let request =
                WorkRequest { wqe: &self.wqe, data: &self.data, address: Some(&self.address) };
            self.error = producer.stage(request).err();
        }
    }

    #[inline(always)]
    fn set_list(&mut self, list: &[Sge], most: u32) {
        let _ = self.wqe.set_list(list, most).write_to_prefix(&mut self.data);
    }
}

/// The QP's builder, and its locked producer.
#[inline(always)]
unsafe fn parts<'a>(qp: *mut ibv_qp_ex) -> (&'a mut Builder, &'a mut SqProducer) {
    // SAFETY: C's pointers, and `start` has left the producer locked, which guards both.
    unsafe {
        let VerbsQp { builder, producer, .. } = *qp.cast::<VerbsQp>();
        (&mut *builder, &mut *producer)
    }
}

/// Changes the request that is held. A failure, or there being none, fails the batch.
///
/// # Safety
/// C's pointers.
#[inline(always)]
pub unsafe fn amend(
    qp: *mut ibv_qp_ex,
    change: impl FnOnce(&mut Builder, &SqProducer) -> Result<()>,
) {
    // SAFETY: C's pointers.
    let (builder, producer) = unsafe { parts(qp) };
    let holds = matches!(builder.phase, Phase::Lone | Phase::Staging { holds: true });
    if let Err(errno) = require(holds, Errno::INVAL).and_then(|()| change(builder, producer)) {
        apart(move || {
            builder.wqe.addressing = producer.kind.traits().addressing;
            builder.stage(producer);
            builder.error.get_or_insert(errno);
        })
    }
}

/// Keeps a rare step, with its guard against panics, out of a builder's own code.
#[inline(never)]
extern "C" fn apart(step: impl FnOnce()) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(step));
}

/// Begins a request with the `wr_id` and `wr_flags` that the program has put in `qp`.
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
    let ((builder, producer), wqe) =
        unsafe { (parts(qp), Wqe::new(opcode, (*qp).wr_id, (*qp).wr_flags)) };
    let hold = move |builder: &mut Builder, phase| {
        (builder.phase, builder.wqe) =
            (phase, Wqe { rkey: Key(rkey), remote_addr, imm, operands, ..wqe })
    };
    if builder.phase == Phase::Empty {
        return hold(builder, Phase::Lone);
    }
    apart(move || {
        builder.stage(producer);
        hold(builder, Phase::Staging { holds: true });
    })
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
        match peek_queues(qp.cast()).and_then(|qp| qp.producer.lock_at_home()) {
            Some(locked) => std::mem::forget(locked),
            None => apart(move || _ = producer_of(qp.cast()).map(|lock| std::mem::forget(lock.lock()))),
        }
        parts(qp).0.phase = Phase::Empty;
    }
    wr_abort(qp) { let _ = guard::run(|| producer_of(qp.cast()).map(|lock| lock.force_unlock())); }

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
        amend(qp, |_, _| require((1..4).contains(&placement) && level < 2, Errno::INVAL));
    }
    wr_bind_mw(qp, mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info) {
        add(qp, Opcode::Bind, NO_MEMORY, 0, [0; 2]);
        amend(qp, |builder, _| binding(mw, IBV_MW_TYPE_2, rkey, input(info)?)?.write_to_prefix(&mut builder.data).or(Err(Errno::IO)));
    }
    wr_send_tso(qp, _header: *mut c_void, _len: u16, _mss: u16) {
        add(qp, Opcode::Send, NO_MEMORY, 0, [0; 2]);
        amend(qp, |_, _| Err(Errno::OPNOTSUPP))
    }

    wr_set_sge(qp, lkey: u32, addr: u64, length: u32) {
        amend(qp, |builder, _| { builder.set_list(&[Sge { addr, length, lkey: Key(lkey) }], 1); Ok(()) })
    }
    wr_set_sge_list(qp, count: usize, sges: *const ibv_sge) {
        match sges.as_ref().filter(|_| count == 1) {
            Some(sge) => wr_set_sge(qp, sge.lkey, sge.addr, sge.length),
            None => amend(qp, |builder, producer| list(sges.cast(), count).map(|sges| builder.set_list(sges, producer.max_sge()))),
        }
    }
    wr_set_inline_data(qp, addr: *mut c_void, length: usize) { wr_set_inline_data_list(qp, 1, &ibv_data_buf { addr, length }) }
    wr_set_inline_data_list(qp, count: usize, pieces: *const ibv_data_buf) {
        amend(qp, |Builder { wqe, data, .. }, producer| {
            let pieces = list(pieces, count)?.iter().map(|piece| (piece.addr.cast_const().cast(), piece.length));
            (wqe.len, wqe.sges, wqe.is_inline) = (gather(pieces, &mut data[..producer.max_inline()]), 0, true);
            Ok(())
        })
    }
    wr_set_ud_addr(qp, ah: *mut ibv_ah, qpn: u32, qkey: u32) {
        amend(qp, |Builder { wqe, address, .. }, producer| {
            (wqe.addressing, wqe.destination, wqe.qkey) = (Addressing::Datagram, Qpn::truncate(qpn), qkey);
            address_of(ah, producer).map(|found| *address = found)
        })
    }
    wr_set_xrc_srqn(qp, number: u32) {
        amend(qp, |Builder { wqe, .. }, _| { (wqe.addressing, wqe.destination) = (Addressing::XrcSrq, Qpn(number)); Ok(()) })
    }
}

unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    #[inline(never)]
    fn post_any(
        qp: &Qp,
        producer: &mut SqProducer,
        Builder { wqe, data, .. }: &Builder,
    ) -> Option<()> {
        qp.post_fast(
            producer,
            WorkRequest { wqe, data: data.get(..wqe.data_len())?, address: None },
        )
    }
    #[inline(never)]
    fn post_addressed(
        qp: &Qp,
        producer: &mut SqProducer,
        Builder { wqe, data, address, .. }: &Builder,
    ) -> Option<()> {
        let data = data.get(..wqe.data_len()).filter(|_| producer.kind.is_unconnected())?;
        qp.post_fast(producer, WorkRequest { wqe, data, address: Some(address) })
    }
    // SAFETY: C's pointers, and `start` has left the producer locked.
    let fast = || unsafe {
        let ((builder, producer), qp) = (parts(qp), peek_queues(qp.cast())?);
        match builder.wqe {
            _ if builder.phase != Phase::Lone => return None,
            // Here the other branches fall away.
            Wqe {
                opcode: opcode @ Opcode::Write,
                sges: sges @ 1,
                is_inline: is_inline @ false,
                addressing: addressing @ Addressing::Connection,
                ..
            } => {
                let (wqe, data) = (
                    &Wqe { opcode, sges, is_inline, addressing, ..builder.wqe },
                    &builder.data[..size_of::<Sge>()],
                );
                qp.post_fast(producer, WorkRequest { wqe, data, address: None })?
            }
            Wqe { addressing: Addressing::Connection, .. } => post_any(qp, producer, builder)?,
            _ => post_addressed(qp, producer, builder)?,
        }
        qp.producer.force_unlock();
        Some(())
    };
    // SAFETY: as above.
    if let Ok(Some(())) = guard::run(|| Ok(fast())) { 0 } else { unsafe { complete_in_ring(qp) } }
}

/// The batch is posted whole or not at all, as ibv_wr_post(3) says.
#[inline(never)]
unsafe extern "C" fn complete_in_ring(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: C's pointers, and `start` has left the producer locked.
    let (builder, handle, locked) = unsafe {
        let locked = producer_of(qp.cast()).map(|lock| lock.make_guard_unchecked());
        (parts(qp).0, get::<QpHandle>(qp.cast()), locked)
    };
    status(Verb::ibv_wr_complete, || {
        let mut producer = locked?;
        let mut stage = |state: Result<()>| {
            state.map(|()| builder.stage(&mut producer))?;
            builder.error.map_or(Ok(()), Err)
        };
        match handle? {
            QpHandle::Queues(qp, _) => {
                stage(qp.require_state(QpState::Rts)).map(|()| qp.submit(producer))
            }
            QpHandle::Virtio(qp, _) => {
                stage(qp.require_state(QpState::Rts)).map(|()| qp.submit(producer))
            }
            QpHandle::XrcRecv(_) => Err(Errno::INVAL),
        }
    })
}
