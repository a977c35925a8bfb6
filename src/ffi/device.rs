//! Queries about the device.

use super::guard::{fill, output, status};
use super::object::ContextHandle;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_os::timestamp;
use softhca_types::{Result, require};
use std::ffi::c_int;
use std::mem::offset_of;

pub unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    input: *const ibv_query_device_ex_input,
    attr: *mut ibv_device_attr_ex,
    len: usize,
) -> c_int {
    // SAFETY: C's pointers.
    unsafe { query_device_with(context, input, attr, len, |handle| handle.context.describe()) }
}

/// # Safety
/// C's pointers.
pub unsafe fn query_device_with(
    context: *mut ibv_context,
    input: *const ibv_query_device_ex_input,
    attr: *mut ibv_device_attr_ex,
    len: usize,
    describe: impl FnOnce(&ContextHandle) -> Result<ibv_device_attr_ex>,
) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_query_device, || unsafe {
        require(input.as_ref().is_none_or(|input| input.comp_mask == 0), Errno::INVAL)?;
        require(len >= size_of::<ibv_device_attr>(), Errno::INVAL)?;
        fill(attr, len, &describe(ContextHandle::of(context)?)?)
    })
}

pub unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: C's pointers. Older releases end before `active_speed_ex`, which newer ones zero.
    status(Verb::ibv_query_port, || unsafe {
        fill(
            attr,
            offset_of!(ibv_port_attr, active_speed_ex),
            &ContextHandle::of(context)?.context.describe_port(port)?,
        )
    })
}

pub unsafe extern "C" fn query_rt_values(_: *mut ibv_context, values: *mut ibv_values_ex) -> c_int {
    status(Verb::ibv_query_rt_values, || {
        // SAFETY: C's pointers.
        let values = unsafe { output(values) }?;
        require(values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK == 0, Errno::INVAL)?;
        if values.comp_mask != 0 {
            // As on mlx5, all of the ticks are in one field.
            values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: timestamp() as i64 };
        }
        Ok(())
    })
}
