//! Ultra Ethernet's reliable unconnected QPs, their regions, their builders and their completions.

use super::jobs::{JobKeyHandle, member};
use super::ru_types::softhcadv_mr_init_attr_mask::*;
use super::ru_types::softhcadv_qp_init_attr_mask::*;
use super::ru_types::*;
use super::{ours, semantics};
use crate::ffi::builders::{add, amend};
use crate::ffi::cq::CqHandle;
use crate::ffi::domain::PdHandle;
use crate::ffi::guard::{input, output, pointer, run, status};
use crate::ffi::memory::{LIKE_NULL, new_mr};
use crate::ffi::object::{destroy_at, get, get_with_device};
use crate::ffi::qp::{QpHandle, with_queues};
use crate::ffi::{driver, qp};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_device::{Ah, JobKey, Mr, Qp, Restrictions, RuAttributes};
use softhca_types::reason::only_bits;
use softhca_types::{Addressing, Cqe, Note, Opcode, QpType, Qpn, Result, because, demand, require};
use std::ffi::c_int;
use std::num::NonZeroU64;
use std::sync::Arc;

// As in the parent module.
#[cfg(not(test))]
std::arch::global_asm!(
    ".symver softhcadv_attach_mr, softhcadv_attach_mr@@@SOFTHCA_1.1",
    ".symver softhcadv_create_ah, softhcadv_create_ah@@@SOFTHCA_1.1",
    ".symver softhcadv_create_qp, softhcadv_create_qp@@@SOFTHCA_1.1",
    ".symver softhcadv_detach_mr, softhcadv_detach_mr@@@SOFTHCA_1.1",
    ".symver softhcadv_query_mr_keys, softhcadv_query_mr_keys@@@SOFTHCA_1.1",
    ".symver softhcadv_reg_mr, softhcadv_reg_mr@@@SOFTHCA_1.1",
    ".symver softhcadv_wc_read_imm64_data, softhcadv_wc_read_imm64_data@@@SOFTHCA_1.1",
    ".symver softhcadv_wc_read_job_id, softhcadv_wc_read_job_id@@@SOFTHCA_1.1",
    ".symver softhcadv_wc_read_src_id, softhcadv_wc_read_src_id@@@SOFTHCA_1.1",
    ".symver softhcadv_wr_rdma_read64, softhcadv_wr_rdma_read64@@@SOFTHCA_1.1",
    ".symver softhcadv_wr_rdma_write64, softhcadv_wr_rdma_write64@@@SOFTHCA_1.1",
    ".symver softhcadv_wr_rdma_write64_imm64, softhcadv_wr_rdma_write64_imm64@@@SOFTHCA_1.1",
    ".symver softhcadv_wr_send_imm64, softhcadv_wr_send_imm64@@@SOFTHCA_1.1",
    ".symver softhcadv_wr_set_job_key, softhcadv_wr_set_job_key@@@SOFTHCA_1.1",
    ".symver softhcadv_wr_set_ru_addr, softhcadv_wr_set_ru_addr@@@SOFTHCA_1.1",
);

unsafe fn job_key(key: Option<*mut softhcadv_job_key>) -> Result<Option<Arc<JobKey>>> {
    // SAFETY: C's pointers.
    key.map(|key| unsafe { get::<JobKeyHandle>(key) }.map(|handle| handle.0.clone())).transpose()
}

/// A handle that also names the peer's QP. ibv_destroy_ah() ends it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_create_ah(
    pd: *mut ibv_pd,
    attr: *const softhcadv_ah_attr,
) -> *mut ibv_ah {
    // SAFETY: C's pointers.
    pointer(Verb::softhcadv_create_ah, || unsafe {
        ours(input(pd)?.context)?;
        let ((domain, device), attr) = (get_with_device::<PdHandle>(pd)?, input(attr)?);
        let ah = Ah::new(domain.0.clone(), &attr.ah_attr, Some(Qpn(attr.remote_qpn)))?;
        Ok(device.adopt(ibv_ah { context: device.public, pd, handle: 0 }, ah))
    })
}

/// Makes an RU QP, in RTS. attr->qp_type is SOFTHCADV_QPT_RU or IBV_QPT_DRIVER.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_create_qp(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
    dv_attr: *const softhcadv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: C's pointers.
    pointer(Verb::softhcadv_create_qp, || unsafe {
        let (ours, attr, dv) = (ours(context)?, output(attr)?, input(dv_attr)?);
        ours.require_ru()?;
        let is_ru = matches!(attr.qp_type, SOFTHCADV_QPT_RU | IBV_QPT_DRIVER);
        demand!(is_ru, Errno::INVAL, "qp_type must be SOFTHCADV_QPT_RU")?;
        let mask = dv.comp_mask;
        only_bits(
            "comp_mask",
            mask,
            2 * SOFTHCADV_QP_INIT_ATTR_QP_SEMANTICS as u64 - 1,
            Errno::INVAL,
        )?;
        let mut ru = RuAttributes {
            job_key: job_key(member(mask, SOFTHCADV_QP_INIT_ATTR_JKEY as u64, dv.job_key))?,
            name: member(mask, SOFTHCADV_QP_INIT_ATTR_SOURCE_QPN as u64, dv.source_qpn).map(Qpn),
            src_id: member(mask, SOFTHCADV_QP_INIT_ATTR_SRC_ID as u64, dv.src_id).unwrap_or(0),
            ..Default::default()
        };
        if let Some(asked) = member(mask, SOFTHCADV_QP_INIT_ATTR_QP_SEMANTICS as u64, dv.semantics)
        {
            semantics::grant(ours, input(asked)?, &mut ru)?;
        }
        let (mut settings, settings_mask) =
            match member(mask, SOFTHCADV_QP_INIT_ATTR_QP_ATTR as u64, dv.qp_attr) {
                Some(settings) => (*input(settings)?, dv.qp_attr_mask as u32),
                None => Default::default(),
            };
        let is_ready = settings_mask & IBV_QP_STATE == 0 || settings.qp_state == IBV_QPS_RTS;
        demand!(is_ready, Errno::INVAL, "an RU QP starts in RTS")?;
        settings.qp_state = IBV_QPS_RTS;
        let public = qp::create(
            context,
            attr,
            qp::Extras { kind: Some(QpType::Ru), writes_inline: false, ru },
        )?;
        let started = with_queues(public)?.modify(&settings, settings_mask | IBV_QP_STATE);
        started.inspect_err(|_| _ = destroy_at::<QpHandle>(public.expose_provenance(), true))?;
        (*public).state = IBV_QPS_RTS;
        Ok(public)
    })
}

/// ibv_dereg_mr() ends it. It cannot be registered again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_reg_mr(
    pd: *mut ibv_pd,
    attr: *const softhcadv_mr_init_attr,
) -> *mut ibv_mr {
    // SAFETY: C's pointers.
    let Ok(attr) = run(|| unsafe { ours(input(pd)?.context).and(input(attr)) }) else {
        return std::ptr::null_mut();
    };
    let softhcadv_mr_init_attr { comp_mask: mask, addr, length, access, .. } = *attr;
    // SAFETY: C's pointers.
    let make = |pd| unsafe {
        only_bits("comp_mask", mask, 2 * SOFTHCADV_REG_MR_MASK_PARENT as u64 - 1, Errno::INVAL)?;
        let rkey = member(mask, SOFTHCADV_REG_MR_MASK_RKEY as u64, attr.rkey).map(NonZeroU64::new);
        demand!(rkey != Some(None), Errno::INVAL, "a chosen rkey cannot be 0")?;
        let parent = member(mask, SOFTHCADV_REG_MR_MASK_PARENT as u64, attr.parent);
        let restrictions = Restrictions {
            job_key: job_key(member(mask, SOFTHCADV_REG_MR_MASK_JKEY as u64, attr.job_key))?,
            rkey: rkey.flatten(),
            parent: parent.map(|parent| get::<Mr>(parent)).transpose()?,
        };
        let iova =
            member(mask, SOFTHCADV_REG_MR_MASK_IOVA as u64, attr.iova).unwrap_or(addr as u64);
        Mr::restricted(pd, (addr as u64, length as u64), iova, access as u32, restrictions)
    };
    // SAFETY: C's pointers.
    unsafe {
        let public = new_mr(Verb::softhcadv_reg_mr, pd, length, (LIKE_NULL, access as u32), make);
        public.as_mut().into_iter().for_each(|public| public.addr = addr);
        public
    }
}

/// Works for any region. Either pointer may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_query_mr_keys(
    mr: *mut ibv_mr,
    lkey64: *mut u64,
    rkey64: *mut u64,
) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::softhcadv_query_mr_keys, || unsafe {
        let region = ours(input(mr)?.context).and_then(|_| get::<Mr>(mr))?;
        lkey64.as_mut().into_iter().for_each(|key| *key = region.key().0.into());
        rkey64.as_mut().into_iter().for_each(|key| *key = region.rkey64());
        Ok(())
    })
}

unsafe fn pair<'a>(qp: *mut ibv_qp, mr: *mut ibv_mr) -> Result<(&'a Qp, &'a Mr)> {
    // SAFETY: C's pointers.
    unsafe {
        ours(input(qp)?.context).and(ours(input(mr)?.context))?;
        Ok((with_queues(qp)?, get::<Mr>(mr)?))
    }
}

/// From now on peers reach the region only through this QP.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_attach_mr(qp: *mut ibv_qp, mr: *mut ibv_mr) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::softhcadv_attach_mr, || unsafe { pair(qp, mr) }.and_then(|(qp, mr)| qp.attach(mr)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_detach_mr(qp: *mut ibv_qp, mr: *mut ibv_mr) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::softhcadv_detach_mr, || unsafe { pair(qp, mr) }.and_then(|(qp, mr)| qp.detach(mr)))
}

/// Runs a builder. Another vendor's QP cannot be told that it has failed, and is left alone.
#[inline(always)]
unsafe fn build(qp: *mut ibv_qp_ex, step: impl FnOnce()) {
    // SAFETY: C's pointers.
    let is_ours = || Ok(unsafe { driver::serves((*input(qp)?.qp_base.context).device) });
    let _ = run(|| is_ours().map(|is_ours| is_ours.then(step)));
}

/// Begins a request with a 64-bit key, and perhaps with 64 bits of immediate data.
#[inline(always)]
unsafe fn add_wide(qp: *mut ibv_qp_ex, opcode: Opcode, (rkey, addr): (u64, u64), imm: Option<u64>) {
    let [high, low]: [u32; 2] = zerocopy::transmute!(imm.unwrap_or(0));
    // SAFETY: C's pointers.
    unsafe {
        build(qp, || {
            add(qp, opcode, (rkey as u32, addr), low, [rkey >> 32, high.into()]);
            amend(qp, |_, producer| {
                let is_narrow =
                    || with_queues(qp.cast()).map(|qp| qp.init.ru.has_narrow_immediates);
                demand!(producer.kind.has_jobs(), Errno::INVAL, "only an RU QP takes 64 bits")?;
                demand!(
                    imm.is_none() || !is_narrow()?,
                    Errno::INVAL,
                    "the QP's imm_data_size is 32"
                )
            })
        })
    }
}

/// Names a request's peer. With a NULL ah, that is entry index of its job's table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_wr_set_ru_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, index: u32) {
    // SAFETY: C's pointers.
    unsafe {
        build(qp, || {
            amend(qp, |builder, producer| {
                let wqe = &mut builder.wqe;
                (wqe.addressing, wqe.is_indexed, wqe.destination) =
                    (Addressing::Job, ah.is_null(), Qpn(index));
                if !ah.is_null() {
                    let ah = get::<Ah>(ah)?;
                    let plain =
                        || because!(Errno::INVAL, "the handle must come from softhcadv_create_ah");
                    (wqe.destination, builder.address) =
                        (ah.name.ok_or_else(plain)?, ah.address_for(producer));
                }
                Ok(())
            })
        })
    }
}

/// Makes a request one of another job than its QP's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_wr_set_job_key(qp: *mut ibv_qp_ex, jkey: u32) {
    // SAFETY: C's pointers.
    unsafe {
        build(qp, || {
            amend(qp, |builder, producer| {
                require(producer.kind.has_jobs(), Errno::INVAL).map(|()| builder.wqe.qkey = jkey)
            })
        })
    }
}

/// imm_data is in network order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_wr_send_imm64(qp: *mut ibv_qp_ex, imm_data: u64) {
    // SAFETY: C's pointers.
    unsafe { add_wide(qp, Opcode::SendImm, (0, 0), Some(imm_data)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_wr_rdma_read64(qp: *mut ibv_qp_ex, rkey: u64, remote_addr: u64) {
    // SAFETY: C's pointers.
    unsafe { add_wide(qp, Opcode::Read, (rkey, remote_addr), None) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_wr_rdma_write64(
    qp: *mut ibv_qp_ex,
    rkey: u64,
    remote_addr: u64,
) {
    // SAFETY: C's pointers.
    unsafe { add_wide(qp, Opcode::Write, (rkey, remote_addr), None) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_wr_rdma_write64_imm64(
    qp: *mut ibv_qp_ex,
    rkey: u64,
    remote_addr: u64,
    imm_data: u64,
) {
    // SAFETY: C's pointers.
    unsafe { add_wide(qp, Opcode::WriteImm, (rkey, remote_addr), Some(imm_data)) }
}

/// The current entry of a CQ. Another vendor's has an empty one.
unsafe fn current(cq: *mut ibv_cq_ex) -> (Cqe, Note) {
    // SAFETY: C's pointers, and `start_poll` has left an entry current.
    let read = || unsafe {
        require(driver::serves((*input(cq)?.context).device), Errno::OPNOTSUPP)?;
        let (cqe, note) = get::<CqHandle>(cq.cast())?.current();
        Ok((*cqe, note.copied().unwrap_or_default()))
    };
    run(read).unwrap_or_default()
}

/// In network order. A sender's 32 bits are the lower half.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_wc_read_imm64_data(cq: *mut ibv_cq_ex) -> u64 {
    // SAFETY: C's pointers.
    let (cqe, note) = unsafe { current(cq) };
    zerocopy::transmute!([note.imm_high, cqe.imm])
}

/// UINT32_MAX if the sender had no job.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_wc_read_job_id(cq: *mut ibv_cq_ex) -> u32 {
    // SAFETY: C's pointers.
    unsafe { current(cq) }.1.job.0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_wc_read_src_id(cq: *mut ibv_cq_ex) -> u32 {
    // SAFETY: C's pointers.
    unsafe { current(cq) }.1.src_id
}
