//! Posting by lists of work requests.

use super::guard;
use super::guard::{input, list, status};
use super::object::{get, get_optional, peek};
use super::qp::{peek_queues, with_queues};
use super::srq::SrqHandle;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_core::SqProducer;
use softhca_device::{Ah, Mr, Mw};
use softhca_os::lock::AtHome;
use softhca_types::limits::MAX_INLINE;
use softhca_types::{
    Access, Address, Addressing, Binding, Key, Opcode, Qpn, Result, Sge, WorkRequest, Wqe, because,
    demand,
};
use std::ffi::c_int;
use zerocopy::IntoBytes;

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
    let (new_key, region_key) = (window.with_variant(rkey), region.map_or(Key(0), Mr::key));
    let access = Access(info.mw_access_flags);
    Ok(Binding { iova: info.addr, len: info.length, window, new_key, region_key, access })
}

/// # Safety
/// C's pointers.
#[inline]
pub unsafe fn address_of(ah: *mut ibv_ah, producer: &SqProducer) -> Result<Address> {
    // SAFETY: the caller's promise. Both objects have their tag in the same place.
    unsafe {
        match peek::<softhca_driver::Ah>(ah) {
            Some(ah) => Ok(ah.address()),
            None => Ok(get::<Ah>(ah)?.address_for(producer)),
        }
    }
}

/// Copies inline data into `to` if all of it fits, and returns its length.
///
/// # Safety
/// Each piece must be readable, unless there is too much.
#[inline(always)]
pub unsafe fn gather(
    pieces: impl Iterator<Item = (*const u8, usize)> + Clone,
    mut to: &mut [u8],
) -> u64 {
    let len = pieces.clone().fold(0, |len: usize, piece| len.saturating_add(piece.1));
    let fits = len <= to.len();
    for (start, len) in pieces.filter(|piece| fits && piece.1 > 0) {
        if let Some(to) = to.split_off_mut(..len) {
            // SAFETY: the caller's promise.
            unsafe { start.copy_to(to.as_mut_ptr(), len) };
        }
    }
    len as u64
}

#[inline(always)]
fn header(wr: &ibv_send_wr, opcode: Opcode) -> Wqe {
    let mut wqe = Wqe::new(opcode, wr.wr_id, wr.send_flags);
    // SAFETY: these forms of the unions are plain numbers.
    let (imm, rdma, atomic) = unsafe { (wr.__bindgen_anon_1.imm_data, &wr.wr.rdma, &wr.wr.atomic) };
    (wqe.imm, wqe.remote_addr, wqe.rkey) = (imm, rdma.remote_addr, Key(rdma.rkey));
    if let Opcode::CompareSwap | Opcode::FetchAdd = opcode {
        (wqe.rkey, wqe.operands) = (Key(atomic.rkey), [atomic.compare_add, atomic.swap]);
    }
    wqe
}

#[inline(always)]
unsafe fn stage(producer: &mut SqProducer, wr: &ibv_send_wr) -> Result<()> {
    let opcode = match wr.opcode {
        ..=IBV_WR_SEND_WITH_INV => Opcode::from_repr(wr.opcode as u8),
        other => (other == IBV_WR_ATOMIC_WRITE).then_some(Opcode::AtomicWrite),
    };
    let opcode =
        opcode.ok_or_else(|| because!(Errno::INVAL, "opcode {} is not supported", wr.opcode))?;
    producer.admit(opcode)?;
    if producer.kind.is_unconnected() {
        let (kind, builders) = (producer.kind, "ibv_wr_post(3)");
        demand!(
            kind.is_efa() && opcode.is_send(),
            Errno::INVAL,
            "{opcode} on {kind} needs {builders}"
        )?;
    }
    let (mut wqe, mut address, bound, mut gathered);
    (wqe, address) = (header(wr, opcode), None);
    // SAFETY: C's pointers. The opcode and the QP's type say which forms of the unions are in use.
    let data = unsafe {
        if opcode == Opcode::Bind {
            let bind = &wr.__bindgen_anon_2.bind_mw;
            bound = binding(bind.mw, IBV_MW_TYPE_2, bind.rkey, &bind.bind_info)?;
            bound.as_bytes()
        } else if opcode == Opcode::LocalInv {
            &[]
        } else {
            let sges =
                wqe.set_list(list(wr.sg_list.cast(), wr.num_sge as usize)?, producer.max_sge());
            (wqe.is_inline, wqe.addressing) =
                (wr.send_flags & IBV_SEND_INLINE != 0, producer.kind.traits().addressing);
            if wqe.addressing == Addressing::XrcSrq {
                wqe.destination = Qpn(wr.qp_type.xrc.remote_srqn);
            } else if wqe.addressing == Addressing::Datagram && opcode.is_send() {
                (wqe.destination, wqe.qkey) =
                    (Qpn::truncate(wr.wr.ud.remote_qpn), wr.wr.ud.remote_qkey);
                address = Some(address_of(wr.wr.ud.ah, producer)?);
            }
            match sges {
                _ if !wqe.is_inline || opcode.is_rd_atomic() => sges.as_bytes(),
                [only] if wqe.len <= MAX_INLINE.into() => {
                    list(only.addr as *const u8, only.length as usize)?
                }
                _ => {
                    gathered = [0; MAX_INLINE as usize];
                    let pieces =
                        sges.iter().map(|sge| (sge.addr as *const u8, sge.length as usize));
                    gather(pieces, &mut gathered[..producer.max_inline()]);
                    &gathered
                }
            }
        }
    };
    producer.stage(WorkRequest { wqe: &wqe, data, address: address.as_ref() })
}

/// Leaves `next` at the first request that is refused.
///
/// # Safety
/// C's pointers.
#[inline(always)]
pub unsafe fn stage_list(producer: &mut SqProducer, next: &mut *mut ibv_send_wr) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(wr) = next.as_ref() {
            stage(producer, wr)?;
            *next = wr.next;
        }
    }
    Ok(())
}

/// Tells the caller which request was the first to be refused.
///
/// # Safety
/// C's pointers.
#[inline]
pub unsafe fn report<T>(outcome: c_int, refused: *mut T, bad: *mut *mut T) -> c_int {
    if outcome != 0 && !bad.is_null() {
        // SAFETY: C's pointers.
        unsafe { bad.write(refused) };
    }
    outcome
}

/// Carries out a list of one request with one element without queueing it, if it can.
#[inline(always)]
unsafe fn post_fast(qp: *mut ibv_qp, wr: &ibv_send_wr, opcode: u8) -> Option<()> {
    // SAFETY: C's pointers, and inline data lies where its element says.
    unsafe {
        let (qp, sge) = (peek_queues(qp)?, wr.sg_list.cast::<Sge>().as_ref()?);
        let (mut producer, is_inline) =
            (qp.producer.lock_at_home()?, wr.send_flags & IBV_SEND_INLINE != 0);
        let wqe = &Wqe {
            len: sge.length.into(),
            sges: 1,
            is_inline,
            ..header(wr, Opcode::from_repr(opcode)?)
        };
        let data = match sge.length {
            _ if !is_inline => sge.as_bytes(),
            1..=MAX_INLINE if sge.addr != 0 => {
                std::slice::from_raw_parts(sge.addr as *const u8, sge.length as usize)
            }
            _ => return None,
        };
        qp.post_fast(&mut producer, WorkRequest { wqe, data, address: None })
    }
}

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    /// Each opcode has a function, in which the others' branches fall away.
    #[inline(never)]
    unsafe extern "C" fn post_one<const OPCODE: u8>(
        qp: *mut ibv_qp,
        wr: *mut ibv_send_wr,
        bad: *mut *mut ibv_send_wr,
    ) -> c_int {
        // SAFETY: C's pointers.
        unsafe {
            match guard::run(
                #[inline(always)]
                || Ok(post_fast(qp, &*wr, OPCODE)),
            ) {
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
        let stage_all = |producer: &mut SqProducer| stage_list(producer, &mut next);
        report(status(Verb::ibv_post_send, || with_queues(qp)?.post_send(stage_all)), next, bad)
    }
}

pub unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: *const ibv_mw_bind,
) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_bind_mw, || unsafe {
        let (bind, rkey) = (input(bind)?, Key(input(mw)?.rkey).next_variant());
        let data = binding(mw, IBV_MW_TYPE_1, rkey.0, &bind.bind_info)?;
        let wqe = &Wqe::new(Opcode::Bind, bind.wr_id, bind.send_flags);
        let request = WorkRequest { wqe, data: data.as_bytes(), address: None };
        with_queues(qp)?
            .post_send(|producer| producer.stage(request).map(|()| (*mw).rkey = data.new_key.0))
    })
}

/// # Safety
/// C's pointers.
#[inline(always)]
pub unsafe fn post_receives(
    verb: Verb,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    mut post: impl FnMut(u64, &[Sge]) -> Result<()>,
) -> c_int {
    // SAFETY: C's pointers.
    unsafe {
        let outcome = status(verb, || {
            while let Some(wr) = next.as_ref() {
                post(wr.wr_id, list(wr.sg_list.cast(), wr.num_sge as usize)?)?;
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
