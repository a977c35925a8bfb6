//! Ultra Ethernet's jobs, their address tables and their keys.

use super::ours;
use super::ru_types::softhcadv_job_attr_mask::*;
use super::ru_types::*;
use crate::ffi::domain::{PdHandle, shared_handle};
use crate::ffi::guard::{input, output, pointer, status};
use crate::ffi::object::{ContextHandle, VerbsObject, destroy, get, get_with_device};
use rustix::fd::{BorrowedFd, IntoRawFd};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_device::{Job, JobFacts, JobKey, RuAddress};
use softhca_types::limits::{MAX_ADDR_ENTRIES, PORT};
use softhca_types::reason::{in_range, only_bits};
use softhca_types::{JobId, Qpn, Result, require, require_unused};
use std::ffi::c_int;
use std::sync::Arc;

// As in the parent module.
#[cfg(not(test))]
std::arch::global_asm!(
    ".symver softhcadv_alloc_job, softhcadv_alloc_job@@@SOFTHCA_1.1",
    ".symver softhcadv_create_jkey, softhcadv_create_jkey@@@SOFTHCA_1.1",
    ".symver softhcadv_dealloc_job, softhcadv_dealloc_job@@@SOFTHCA_1.1",
    ".symver softhcadv_destroy_jkey, softhcadv_destroy_jkey@@@SOFTHCA_1.1",
    ".symver softhcadv_export_job, softhcadv_export_job@@@SOFTHCA_1.1",
    ".symver softhcadv_import_job, softhcadv_import_job@@@SOFTHCA_1.1",
    ".symver softhcadv_insert_addr, softhcadv_insert_addr@@@SOFTHCA_1.1",
    ".symver softhcadv_query_addr, softhcadv_query_addr@@@SOFTHCA_1.1",
    ".symver softhcadv_query_job, softhcadv_query_job@@@SOFTHCA_1.1",
    ".symver softhcadv_remove_addr, softhcadv_remove_addr@@@SOFTHCA_1.1",
);

shared_handle!(JobHandle(Job): softhcadv_job, "job", softhcadv_dealloc_job);
shared_handle!(JobKeyHandle(JobKey): softhcadv_job_key, "job key", softhcadv_destroy_jkey);

const ALL_OF_A_JOB: u32 = 2 * SOFTHCADV_JOB_ATTR_SGID_INDEX as u32 - 1;

/// A member of a struct, if it counts: see `SOFTHCADV_QPT_RU`.
pub(super) fn member<T: Default + PartialEq>(
    mask: impl Into<u64>,
    bit: u64,
    value: T,
) -> Option<T> {
    match mask.into() {
        0 => (value != T::default()).then_some(value),
        mask => (mask & bit != 0).then_some(value),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_alloc_job(
    context: *mut ibv_context,
    attr: *const softhcadv_job_attr,
) -> *mut softhcadv_job {
    pointer(Verb::softhcadv_alloc_job, || {
        // SAFETY: C's pointers.
        let (ours, device, attr) =
            unsafe { (ours(context)?, ContextHandle::of(context)?, input(attr)?) };
        only_bits("comp_mask", attr.comp_mask, ALL_OF_A_JOB, Errno::INVAL)?;
        let given =
            |bit: softhcadv_job_attr_mask, value: u32| member(attr.comp_mask, bit as u64, value);
        only_bits(
            "flags",
            given(SOFTHCADV_JOB_ATTR_FLAGS, attr.flags).unwrap_or(0),
            0u32,
            Errno::INVAL,
        )?;
        let port = given(SOFTHCADV_JOB_ATTR_PORT_NUM, attr.port_num.into());
        in_range("port_num", port.map_or(PORT, |port| port as u8), PORT..=PORT)?;
        let entries =
            given(SOFTHCADV_JOB_ATTR_MAX_ADDR_ENTRIES, attr.max_addr_entries).unwrap_or(0);
        let id = JobId(given(SOFTHCADV_JOB_ATTR_ID, attr.id).unwrap_or(0));
        let sgid_index = given(SOFTHCADV_JOB_ATTR_SGID_INDEX, attr.sgid_index.into()).unwrap_or(0);
        let wants_table =
            attr.comp_mask == 0 || attr.comp_mask & SOFTHCADV_JOB_ATTR_MAX_ADDR_ENTRIES as u32 != 0;
        in_range("max_addr_entries", entries, wants_table.into()..=MAX_ADDR_ENTRIES)?;
        let job = Job::allocate(ours.clone(), id, entries, sgid_index as u8)?;
        Ok(device.adopt(softhcadv_job, JobHandle(job)))
    })
}

/// Gives EBUSY while a key that was made through this handle exists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_dealloc_job(job: *mut softhcadv_job) -> c_int {
    // SAFETY: C's pointers.
    unsafe { destroy::<JobHandle>(job) }
}

/// Fills in every member.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_query_job(
    job: *mut softhcadv_job,
    attr: *mut softhcadv_job_attr,
) -> c_int {
    status(Verb::softhcadv_query_job, || {
        // SAFETY: C's pointers.
        let (job, attr) = unsafe { (get::<JobHandle>(job)?, output(attr)?) };
        let JobFacts { id: JobId(id), entries: max_addr_entries, sgid_index, .. } = *job.0.facts();
        let (comp_mask, sgid_index) = (ALL_OF_A_JOB, sgid_index as u8);
        *attr = softhcadv_job_attr {
            comp_mask,
            flags: 0,
            id,
            max_addr_entries,
            port_num: PORT,
            sgid_index,
        };
        Ok(())
    })
}

/// The descriptor is the caller's to close, and has FD_CLOEXEC.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_export_job(job: *mut softhcadv_job, fd: *mut c_int) -> c_int {
    status(Verb::softhcadv_export_job, || {
        // SAFETY: C's pointers.
        let (job, fd) = unsafe { (get::<JobHandle>(job)?, output(fd)?) };
        job.0.export().map(|exported| *fd = exported.into_raw_fd())
    })
}

/// The descriptor stays the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_import_job(
    context: *mut ibv_context,
    fd: c_int,
) -> *mut softhcadv_job {
    // SAFETY: C's pointers. The kernel reports a descriptor that is not open.
    pointer(Verb::softhcadv_import_job, || unsafe {
        let context_of_ours = ours(context)?.clone();
        require(fd >= 0, Errno::BADF)?;
        let job = Job::import(context_of_ours, BorrowedFd::borrow_raw(fd))?;
        Ok(ContextHandle::of(context)?.adopt(softhcadv_job, JobHandle(job)))
    })
}

/// Replaces what was there, for every process that has the job.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_insert_addr(
    job: *mut softhcadv_job,
    attr: *const softhcadv_ah_attr,
    index: u32,
) -> c_int {
    status(Verb::softhcadv_insert_addr, || {
        // SAFETY: C's pointers.
        let (job, attr) = unsafe { (get::<JobHandle>(job)?, input(attr)?) };
        job.0.insert(index, &attr.ah_attr, Qpn(attr.remote_qpn))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_remove_addr(job: *mut softhcadv_job, index: u32) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::softhcadv_remove_addr, || unsafe { get::<JobHandle>(job) }?.0.remove(index))
}

/// Gives ENOENT for an empty entry.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_query_addr(
    job: *mut softhcadv_job,
    index: u32,
    attr: *mut softhcadv_ah_attr,
) -> c_int {
    status(Verb::softhcadv_query_addr, || {
        // SAFETY: C's pointers.
        let (job, attr) = unsafe { (get::<JobHandle>(job)?, output(attr)?) };
        let RuAddress { address, name } = job.0.address(index)?;
        *attr = softhcadv_ah_attr { ah_attr: address.describe(), remote_qpn: name.0 };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_create_jkey(
    pd: *mut ibv_pd,
    job: *mut softhcadv_job,
) -> *mut softhcadv_job_key {
    // SAFETY: C's pointers.
    pointer(Verb::softhcadv_create_jkey, || unsafe {
        ours(input(pd)?.context)?;
        let (domain, device) = get_with_device::<PdHandle>(pd)?;
        let key = JobKey::new(domain.0.clone(), get::<JobHandle>(job)?.0.clone())?;
        Ok(device
            .adopt(softhcadv_job_key { pd, handle: key.key, jkey: key.key }, JobKeyHandle(key)))
    })
}

/// Gives EBUSY while a QP or a region has it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softhcadv_destroy_jkey(key: *mut softhcadv_job_key) -> c_int {
    // SAFETY: C's pointers.
    unsafe { destroy::<JobKeyHandle>(key) }
}
