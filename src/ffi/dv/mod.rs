//! The direct verbs. include/infiniband/softhcadv.h is generated from this folder.

mod jobs;
mod ru;
mod ru_types;
mod semantics;
mod types;

use super::guard::{fill, input, output, pointer, status};
use super::object::ContextHandle;
use super::qp::qp_type;
use super::{builders, cq, driver};
use ru_types::SOFTHCADV_QPT_RU;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_device::{Context, MAX_NOTIFY_REGIONS, MAX_NOTIFY_SIZE};
use softhca_types::limits::{MAX_ADDR_ENTRIES, MAX_JOB_KEYS, MAX_JOBS};
use softhca_types::{Key, Notify, Opcode, QpType, Result, require};
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use types::softhcadv_context_flags::*;
use types::softhcadv_context_mask::*;
use types::softhcadv_cq_create_flags::*;
use types::softhcadv_cq_init_attr_mask::*;
use types::softhcadv_cq_notify_mode::*;
use types::*;

// Without these the link succeeds and nothing is versioned. They must be in the functions' module.
#[cfg(not(test))]
std::arch::global_asm!(
    ".symver softhcadv_alloc, softhcadv_alloc@@@SOFTHCA_1.0",
    ".symver softhcadv_create_cq_ex, softhcadv_create_cq_ex@@@SOFTHCA_1.0",
    ".symver softhcadv_dereg_notify, softhcadv_dereg_notify@@@SOFTHCA_1.0",
    ".symver softhcadv_free, softhcadv_free@@@SOFTHCA_1.0",
    ".symver softhcadv_is_supported, softhcadv_is_supported@@@SOFTHCA_1.0",
    ".symver softhcadv_query_device, softhcadv_query_device@@@SOFTHCA_1.0",
    ".symver softhcadv_query_qp_semantics, softhcadv_query_qp_semantics@@@SOFTHCA_1.0",
    ".symver softhcadv_reg_notify, softhcadv_reg_notify@@@SOFTHCA_1.0",
    ".symver softhcadv_wr_write_notify, softhcadv_wr_write_notify@@@SOFTHCA_1.0",
);

/// Programs call these functions directly, so the context may be another vendor's.
unsafe fn ours<'a>(context: *mut ibv_context) -> Result<&'a Arc<Context>> {
    // SAFETY: C's pointers.
    unsafe {
        require(driver::serves(input(context)?.device), Errno::OPNOTSUPP)?;
        Ok(&ContextHandle::of(context)?.context)
    }
}

/// Whether the other calls work on this device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_is_supported(device: *mut ibv_device) -> bool {
    // SAFETY: C's pointers.
    super::guard::run(|| Ok(unsafe { driver::serves(device) })).unwrap_or(false)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_query_device(
    context: *mut ibv_context,
    attrs: *mut softhcadv_context,
) -> c_int {
    status(Verb::softhcadv_query_device, || {
        const NOTIFY: u64 = SOFTHCADV_CONTEXT_MASK_NOTIFY as u64;
        const RU: u64 = SOFTHCADV_CONTEXT_MASK_RU as u64;
        // SAFETY: C's pointers. The struct ends after the last field that its mask asks for.
        unsafe {
            let (hca, asked) = (&ours(context)?.hca, *input(attrs.cast::<u64>())?);
            let (adopts, is_efa) = (hca.memory.adopts(), hca.model().is_efa());
            (*attrs).flags = if adopts { SOFTHCADV_CONTEXT_FLAGS_ADOPTION as u64 } else { 0 }
                | if is_efa { 0 } else { SOFTHCADV_CONTEXT_FLAGS_WRITE_NOTIFY as u64 };
            // Whoever asks for everything may have the struct of the first release.
            let known = if asked & !(NOTIFY | RU) == 0 { NOTIFY | RU } else { NOTIFY };
            (*attrs).comp_mask = if is_efa { 0 } else { asked & known };
            if (*attrs).comp_mask & NOTIFY != 0 {
                (*attrs).max_notify_regions = MAX_NOTIFY_REGIONS;
                (*attrs).max_notify_size = MAX_NOTIFY_SIZE;
            }
            if (*attrs).comp_mask & RU != 0 {
                (*attrs).ru_caps =
                    2 * softhcadv_ru_caps::SOFTHCADV_RU_CAP_MR_QP_JOB_RESTRICTED as u32 - 1;
                ((*attrs).max_job_ids, (*attrs).max_job_keys) = (MAX_JOBS, MAX_JOB_KEYS);
                (*attrs).max_addr_entries = MAX_ADDR_ENTRIES;
            }
        }
        Ok(())
    })
}

/// Pass sizeof(*semantics) as len.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_query_qp_semantics(
    context: *mut ibv_context,
    r#type: ibv_qp_type,
    port_num: u8,
    sgid_index: u8,
    semantics: *mut softhcadv_qp_semantics,
    len: usize,
) -> c_int {
    status(Verb::softhcadv_query_qp_semantics, || {
        // SAFETY: C's pointers.
        let context = unsafe { ours(context) }?;
        require(len >= size_of::<softhcadv_qp_semantics>() && !semantics.is_null(), Errno::INVAL)?;
        let kind = match r#type {
            SOFTHCADV_QPT_RU => context.require_ru().map(|()| QpType::Ru),
            _ => qp_type(context.hca.model(), r#type),
        };
        let found = semantics::offered(context, kind?, port_num)?;
        context.port.gid(sgid_index)?;
        // SAFETY: C's pointers.
        unsafe { fill(semantics, len, &found) }
    })
}

/// Registers memory for notify values: 1 byte to 16 MiB, aligned to 64.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_reg_notify(
    context: *mut ibv_context,
    base: *mut c_void,
    size: usize,
    notify_idx: *mut u16,
) -> c_int {
    status(Verb::softhcadv_reg_notify, || {
        // SAFETY: C's pointers.
        let (context, index) = unsafe { (ours(context)?, output(notify_idx)?) };
        context.notify.add(&context.hca, base as u64, size as u64).map(|added| *index = added)
    })
}

/// Gives EBUSY while a CQ uses the region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_dereg_notify(
    context: *mut ibv_context,
    notify_idx: u16,
) -> c_int {
    status(Verb::softhcadv_dereg_notify, || {
        // SAFETY: C's pointers.
        let context = unsafe { ours(context) }?;
        context.notify.remove(notify_idx)
    })
}

fn cq_extras(context: &Context, attr: &softhcadv_cq_init_attr) -> Result<cq::Extras> {
    const NOTES: u64 = SOFTHCADV_CQ_CREATE_WITH_IMM64 as u64
        | SOFTHCADV_CQ_CREATE_WITH_JOB_ID as u64
        | SOFTHCADV_CQ_CREATE_WITH_SRC_ID as u64;
    let notes = attr.comp_mask != 0 && attr.create_flags & NOTES != 0;
    let attr = softhcadv_cq_init_attr { create_flags: attr.create_flags & !NOTES, ..*attr };
    let notify = notify_region(context, &attr)?;
    notes.then(|| context.require_ru()).transpose().map(|_| cq::Extras { notify, notes })
}

/// The notify region that a CQ asks for, and the offset bits that its mode keeps.
fn notify_region(
    context: &Context,
    attr: &softhcadv_cq_init_attr,
) -> Result<Option<(Arc<Key>, u32)>> {
    const NOTIFY: u64 = SOFTHCADV_CQ_CREATE_ENABLE_NOTIFY as u64;
    const BOTH: u64 = NOTIFY | SOFTHCADV_CQ_CREATE_ENABLE_POE_MODE as u64;
    require(
        attr.comp_mask & !(SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS as u64) == 0
            && attr.reserved == 0,
        Errno::INVAL,
    )?;
    match if attr.comp_mask == 0 { 0 } else { attr.create_flags } {
        0 => return Ok(None),
        NOTIFY => require(attr.notify_mode < SOFTHCADV_CQ_NOTIFY_MODE_GUARD as u8, Errno::INVAL)?,
        BOTH => return Err(Errno::INVAL),
        _ => return Err(Errno::OPNOTSUPP),
    }
    let coarse =
        [SOFTHCADV_CQ_NOTIFY_MODE_64B_ALIGN as u8, SOFTHCADV_CQ_NOTIFY_MODE_DDR_64B_ALIGN as u8];
    let mask = if coarse.contains(&attr.notify_mode) {
        Notify::OFFSET_BITS & !63
    } else {
        Notify::OFFSET_BITS
    };
    Ok(Some((context.notify.hold(attr.notify_idx)?, mask)))
}

/// As ibv_create_cq_ex(). dv_attr may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
    dv_attr: *mut softhcadv_cq_init_attr,
) -> *mut ibv_cq_ex {
    // SAFETY: C's pointers.
    pointer(Verb::softhcadv_create_cq_ex, || unsafe {
        let (ours, attr) = (ours(context)?, input(attr)?);
        let extras = dv_attr.as_ref().map(|dv_attr| cq_extras(ours, dv_attr)).transpose()?;
        cq::create_directly(context, attr, extras.unwrap_or_default())
    })
}

/// A builder, like ibv_wr_rdma_write(). Once the payload is in place, value is
/// stored as 32 bits at offset in the notify region of the responder's receive CQ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_wr_write_notify(
    qp: *mut ibv_qp_ex,
    rkey: u32,
    remote_addr: u64,
    offset: u32,
    value: u8,
) {
    // SAFETY: C's pointers. Another vendor's QP cannot be told that this failed, and is left alone.
    let _ = super::guard::run(|| unsafe {
        require(driver::serves((*input(qp)?.qp_base.context).device), Errno::OPNOTSUPP)?;
        builders::add(
            qp,
            Opcode::WriteNotify,
            (rkey, remote_addr),
            Notify::new(offset, value).0,
            [0; 2],
        );
        Ok(())
    });
}

/// Zeroed, page-aligned memory that peers on this host always reach at full speed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_alloc(context: *mut ibv_context, size: usize) -> *mut c_void {
    // SAFETY: C's pointers.
    pointer(Verb::softhcadv_alloc, || Ok(unsafe { ours(context) }?.allocate(size)? as *mut c_void))
}

/// Gives EBUSY while the memory is registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_free(context: *mut ibv_context, addr: *mut c_void) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::softhcadv_free, || unsafe { ours(context) }?.free(addr.addr(), false))
}
