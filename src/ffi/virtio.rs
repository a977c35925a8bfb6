//! The provider's ops where it is the driver of a virtio device, and they differ.

use super::cq::CqHandle;
use super::guard::{fill, input, pointer, status};
use super::memory::{PLAIN, VerbsMr};
use super::object::{ContextHandle, VerbsObject, destroy, get, get_with_device};
use super::post::{post_receives, report, stage_list};
use super::qp::QpHandle;
use crate::memory::shared_runs;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::{Verb, process_log};
use softhca_driver::{Ah, Device, Mr, Pd, Qp, QpAttributes, Shared};
use softhca_shm::stats::AccessMode;
use softhca_types::{QpType, Result, because, demand, require, require_unused};
use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ptr::null;
use std::sync::Arc;

/// The op called `name`, given the usual one.
pub fn op(name: &str, usual: *const ()) -> *const () {
    match name {
        "alloc_pd" => alloc_pd as _,
        "create_ah" => create_ah as _,
        "dealloc_pd" => destroy::<Arc<Pd>> as _,
        "dereg_mr" => destroy::<Mr> as _,
        "destroy_ah" => destroy::<Ah> as _,
        "post_recv" => post_recv as _,
        "post_send" => post_send as _,
        "query_device_ex" => query_device_ex as _,
        "query_port" => query_port as _,
        "reg_mr" => reg_mr as _,
        "create_cq" | "create_cq_ex" | "create_qp" | "create_qp_ex" | "destroy_cq"
        | "destroy_qp" | "free_context" | "modify_qp" | "poll_cq" | "query_qp" | "reg_mr_ex"
        | "req_notify_cq" => usual,
        _ => null(),
    }
}

macro_rules! objects {
    ($($object:ty: $public:ty, $whole:ty, $noun:literal, $verb:ident, $users:expr;)*) => {$(
        impl VerbsObject for $object {
            type Public = $public;
            type Whole = $whole;
            const ENDING: (&str, Verb) = ($noun, Verb::$verb);
            const IS_VIRTIO: bool = true;

            fn close(&self, _: *mut $public, _: bool) -> Result<()> {
                let users: fn(&Self) -> usize = $users;
                require_unused(users(self), "object")
            }
        }
    )*};
}

objects! {
    Arc<Pd>: ibv_pd, ibv_pd, "PD", ibv_dealloc_pd, |pd| Arc::strong_count(pd) - 1;
    Mr: ibv_mr, VerbsMr, "region", ibv_dereg_mr, |_| 0;
    Ah: ibv_ah, ibv_ah, "address handle", ibv_destroy_ah, |_| 0;
}

unsafe fn driver_of<'a>(context: *mut ibv_context) -> Result<(&'a ContextHandle, &'a Arc<Device>)> {
    // SAFETY: C's pointers.
    let handle = unsafe { ContextHandle::of(context) }?;
    Ok((handle, handle.driver.as_ref().ok_or(Errno::INVAL)?))
}

unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    input: *const ibv_query_device_ex_input,
    attr: *mut ibv_device_attr_ex,
    len: usize,
) -> c_int {
    let describe = |handle: &ContextHandle| {
        let device = handle.driver.as_ref().ok_or(Errno::INVAL)?;
        let orig_attr = device.describe(handle.context.describe()?.orig_attr);
        let device_cap_flags_ex = orig_attr.device_cap_flags.into();
        Ok(ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex,
            phys_port_cnt_ex: 1,
            ..Default::default()
        })
    };
    // SAFETY: C's pointers.
    unsafe { super::device::query_device_with(context, input, attr, len, describe) }
}

unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: C's pointers, and the length is as in the usual op.
    status(Verb::ibv_query_port, || unsafe {
        let (handle, device) = driver_of(context)?;
        let (own, config) = (handle.context.describe_port(port)?, device.port()?);
        let found = ibv_port_attr {
            state: config.state,
            phys_state: config.phys_state,
            active_mtu: config.active_mtu,
            port_cap_flags: config.port_cap_flags,
            bad_pkey_cntr: config.bad_pkey_cntr,
            qkey_viol_cntr: config.qkey_viol_cntr,
            pkey_tbl_len: config.pkey_tbl_len,
            ..own
        };
        fill(attr, offset_of!(ibv_port_attr, active_speed_ex), &found)
    })
}

unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    pointer(Verb::ibv_alloc_pd, || {
        // SAFETY: C's pointers.
        let (handle, device) = unsafe { driver_of(context) }?;
        let pd = Pd::new(device.clone(), handle.context.clone())?;
        Ok(handle.adopt(ibv_pd { context, handle: pd.handle }, pd))
    })
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    pointer(Verb::ibv_reg_mr, || {
        // SAFETY: C's pointers.
        let (domain, handle) = unsafe { get_with_device::<Arc<Pd>>(pd) }?;
        let hca = &handle.context.hca;
        let shared = |key| {
            let runs = shared_runs(key).ok_or_else(|| {
                // No NIC would refuse it, so the program's own message will not help.
                let why = match hca.keys().facts(key).mode {
                    AccessMode::ADOPTED => "a part of it cannot be adopted".into(),
                    mode => mode.to_string(),
                };
                let why = format!("{addr:p}+{length} cannot be shared with the back end: {why}");
                process_log().error(&why);
                because!(Errno::OPNOTSUPP, "{why}")
            })?;
            Ok(Shared { file: hca.file(), runs })
        };
        let region = Mr::new(domain.clone(), (addr as u64, length as u64), iova, access, shared)?;
        let (keys, context) = (region.keys, handle.public);
        let public = ibv_mr {
            context,
            pd,
            addr,
            length,
            handle: keys.mrn,
            lkey: keys.lkey,
            rkey: keys.rkey,
        };
        Ok(handle.adopt(VerbsMr { public, kind: PLAIN, access }, region))
    })
}

unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attr: *const ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_create_ah, || unsafe {
        let (domain, handle) = get_with_device::<Arc<Pd>>(pd)?;
        Ok(handle.adopt(ibv_ah::default(), Ah::new(domain.clone(), input(attr)?)?))
    })
}

/// # Safety
/// C's pointers.
pub unsafe fn new_qp(kind: QpType, attr: &ibv_qp_init_attr_ex, builders: u64) -> Result<Qp> {
    let is_known = matches!(kind, QpType::Rc | QpType::Uc | QpType::Ud);
    demand!(is_known, Errno::OPNOTSUPP, "the device has no QPs of type {kind}")?;
    require(attr.srq.is_null(), Errno::INVAL)?;
    // SAFETY: the caller's promise.
    let (pd, cq) = unsafe {
        (get::<Arc<Pd>>(attr.pd)?.clone(), |cq| {
            get::<CqHandle>(cq)?.feed.as_ref().ok_or(Errno::INVAL)
        })
    };
    let (send_cq, receive_cq, signal_all) =
        (cq(attr.send_cq)?, cq(attr.recv_cq)?, attr.sq_sig_all != 0);
    Qp::new(QpAttributes { kind, pd, send_cq, receive_cq, cap: attr.cap, signal_all, builders })
}

#[inline]
unsafe fn qp_of<'a>(qp: *mut ibv_qp) -> Result<&'a Qp> {
    // SAFETY: C's pointers.
    match unsafe { get::<QpHandle>(qp) }? {
        QpHandle::Virtio(qp, _) => Ok(qp),
        _ => Err(Errno::INVAL),
    }
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: C's pointers.
    unsafe {
        let post = || qp_of(qp)?.post_send(|producer| stage_list(producer, &mut next));
        report(status(Verb::ibv_post_send, post), next, bad)
    }
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: C's pointers.
    unsafe {
        let outcome = super::guard::run(|| {
            Ok(qp_of(qp)?.post_receives(|post| post_receives(Verb::ibv_post_recv, wr, bad, post)))
        });
        outcome.unwrap_or_else(|errno| report(errno, wr, bad))
    }
}
