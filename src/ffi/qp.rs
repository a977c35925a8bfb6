//! Queue pairs: everything but posting.

use super::cq::CqHandle;
use super::domain::{PdHandle, XrcdHandle};
use super::guard::{Verb, input, output, pointer, status};
use super::library::VERBS_QP_EX;
use super::object::{Behind, Device, await_acks_in, get, get_optional, peek};
use super::srq::SrqHandle;
use super::{builders, driver};
use crate::debug::reason::{because, demand, only_bits};
use crate::queue::wqe::QpType;
use crate::shm::Qpn;
use crate::sys::{Errno, Result, require};
use crate::verbs::address::gid_bytes;
use crate::verbs::events::Events;
use crate::verbs::qp::{Batch, Qp, Settings};
use crate::verbs::xrc::XrcQp;
use softhca_abi::*;
use std::ffi::c_int;
use std::sync::Arc;

/// Room for libibverbs' `verbs_qp`, whose own two fields follow its release's `ibv_qp_ex`.
#[repr(C)]
pub struct VerbsQp {
    public: ibv_qp_ex,
    private: [u64; 2],
    /// The short way there for the builders. Null if the QP has no queues, and so no builders.
    pub batch: *mut Batch,
}

pub enum QpHandle {
    Queues(Arc<Qp>),
    XrcReceive(Arc<XrcQp>),
}

impl QpHandle {
    fn events(&self) -> &Events {
        match self {
            QpHandle::Queues(qp) => &qp.events,
            QpHandle::XrcReceive(qp) => &qp.events,
        }
    }
}

impl Behind for QpHandle {
    type Public = ibv_qp;
    type Whole = VerbsQp;
    const ENDING: (&str, Verb) = ("QP", Verb::ibv_destroy_qp);

    fn close(&self, public: *mut ibv_qp, forced: bool) -> Result<()> {
        match self {
            QpHandle::Queues(qp) => qp.close(forced)?,
            QpHandle::XrcReceive(qp) => qp.close(),
        }
        if forced {
            return Ok(());
        }
        // SAFETY: it is this QP's struct.
        unsafe { await_acks_in!(self.events(), public, events_completed) }
    }
}

/// A QP that has queues.
///
/// # Safety
/// C's pointers.
#[inline]
pub unsafe fn with_queues<'a>(qp: *mut ibv_qp) -> Result<&'a Arc<Qp>> {
    // SAFETY: the caller's promise.
    match unsafe { get::<QpHandle>(qp) }? {
        QpHandle::Queues(qp) => Ok(qp),
        QpHandle::XrcReceive(_) => Err(because!(Errno::INVAL, "an XRC receive QP has no queues")),
    }
}

/// As `with_queues`, for the short ways, which leave every failure to the long ones.
///
/// # Safety
/// C's pointers.
#[inline(always)]
pub unsafe fn peek_queues<'a>(qp: *mut ibv_qp) -> Option<&'a Qp> {
    // SAFETY: the caller's promise.
    if let QpHandle::Queues(qp) = unsafe { peek::<QpHandle>(qp) }? { Some(qp) } else { None }
}

/// Hands a QP to C. Its zeroed mutex and condition are ready for use.
fn hand_over(
    device: &Device,
    qp_base: ibv_qp,
    handle: QpHandle,
    extended: bool,
) -> Result<*mut ibv_qp> {
    let (qp_num, batch) = match &handle {
        QpHandle::Queues(qp) => (qp.qpn().0, qp.batch.data_ptr()),
        QpHandle::XrcReceive(qp) => (qp.qpn.0, std::ptr::null_mut()),
    };
    let qp_base = ibv_qp { context: device.public, handle: qp_num, qp_num, ..qp_base };
    let public = device.adopt(
        VerbsQp { public: ibv_qp_ex { qp_base, ..builders::table() }, private: [0; 2], batch },
        handle,
    );
    // SAFETY: `size` is at most that of our `ibv_qp_ex`. In an older release this overwrites
    // builders that it does not have.
    unsafe {
        let size = driver::library((*device.public).device).qp_ex_size;
        public.byte_add(size).cast::<[u32; 4]>().write([
            if extended { VERBS_QP_EX } else { 0 },
            0,
            0,
            0,
        ]);
        get::<QpHandle>(public)?.events().name(public);
    }
    Ok(public)
}

unsafe fn create(context: *mut ibv_context, attr: &mut ibv_qp_init_attr_ex) -> Result<*mut ibv_qp> {
    const KNOWN: u32 = IBV_QP_INIT_ATTR_PD
        | IBV_QP_INIT_ATTR_XRCD
        | IBV_QP_INIT_ATTR_CREATE_FLAGS
        | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    let ibv_qp_init_attr_ex { comp_mask, qp_context, qp_type, pd, send_cq, .. } = *attr;
    let given = |bit| comp_mask & bit != 0;
    let unknown = if matches!(qp_type, IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER) {
        Errno::OPNOTSUPP
    } else {
        Errno::INVAL
    };
    let kind = QpType::from_verbs(qp_type)
        .ok_or_else(|| because!(unknown, "there are no QPs of type {qp_type}"))?;
    let flags = if given(IBV_QP_INIT_ATTR_CREATE_FLAGS) { attr.create_flags } else { 0 };
    only_bits("comp_mask", comp_mask, KNOWN, Errno::OPNOTSUPP)?;
    only_bits("create_flags", flags, IBV_QP_CREATE_BLOCK_SELF_MCAST_LB, Errno::OPNOTSUPP)?;
    // libibverbs' own `set_qp` copies these whatever the type, and librdmacm counts on it.
    let ibv_qp_init_attr_ex { recv_cq, srq, .. } = *attr;
    let base = ibv_qp { qp_context, qp_type, pd, send_cq, recv_cq, srq, ..Default::default() };
    // SAFETY: C's pointers.
    unsafe {
        let device = Device::of(context)?;
        if kind == QpType::XrcReceive {
            demand!(
                given(IBV_QP_INIT_ATTR_XRCD) && input(attr.xrcd)?.context == context,
                Errno::INVAL,
                "it needs IBV_QP_INIT_ATTR_XRCD, and a domain of this context"
            )?;
            let qp = XrcQp::create(get::<XrcdHandle>(attr.xrcd)?.0.clone())?;
            return hand_over(device, base, QpHandle::XrcReceive(qp), false);
        }
        demand!(
            given(IBV_QP_INIT_ATTR_PD) && input(pd)?.context == context,
            Errno::INVAL,
            "it needs IBV_QP_INIT_ATTR_PD, and a PD of this context"
        )?;
        let receives = kind != QpType::XrcSend;
        let srq = if receives { srq } else { std::ptr::null_mut() };
        let builders = given(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then_some(attr.send_ops_flags);
        let qp = Qp::new(Settings {
            kind,
            pd: get::<PdHandle>(pd)?.0.clone(),
            send_cq: &get::<CqHandle>(send_cq)?.cq,
            receive_cq: receives
                .then(|| get::<CqHandle>(recv_cq))
                .transpose()?
                .map(|handle| &handle.cq),
            srq: get_optional::<SrqHandle>(srq)?.map(|handle| &handle.0),
            cap: attr.cap,
            signal_all: attr.sq_sig_all != 0,
            skips_own_multicast: flags != 0,
            builders,
        })?;
        attr.cap = qp.cap;
        hand_over(device, base, QpHandle::Queues(qp), builders.is_some())
    }
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_create_qp, || unsafe {
        let attr = output(attr)?;
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
            *attr;
        let rest = ibv_qp_init_attr_ex { comp_mask: IBV_QP_INIT_ATTR_PD, pd, ..Default::default() };
        let mut extended = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            ..rest
        };
        create(input(pd)?.context, &mut extended).inspect(|_| attr.cap = extended.cap)
    })
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_create_qp, || unsafe { create(context, output(attr)?) })
}

pub unsafe extern "C" fn open_qp(
    context: *mut ibv_context,
    attr: *const ibv_qp_open_attr,
) -> *mut ibv_qp {
    const NEEDED: u32 = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    // SAFETY: C's pointers.
    pointer(Verb::ibv_open_qp, || unsafe {
        let attr = input(attr)?;
        require(attr.comp_mask < IBV_QP_OPEN_ATTR_RESERVED, Errno::OPNOTSUPP)?;
        demand!(
            attr.comp_mask & NEEDED == NEEDED && attr.qp_type == IBV_QPT_XRC_RECV,
            Errno::INVAL,
            "it needs a number, an XRC domain and the type IBV_QPT_XRC_RECV"
        )?;
        require(input(attr.xrcd)?.context == context, Errno::INVAL)?;
        let qp = XrcQp::open(get::<XrcdHandle>(attr.xrcd)?.0.clone(), Qpn(attr.qp_num))?;
        let qp_context = if attr.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT != 0 {
            attr.qp_context
        } else {
            std::ptr::null_mut()
        };
        let base = ibv_qp {
            qp_context,
            qp_type: attr.qp_type,
            state: IBV_QPS_UNKNOWN,
            ..Default::default()
        };
        hand_over(Device::of(context)?, base, QpHandle::XrcReceive(qp), false)
    })
}

pub unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, attr: *const ibv_qp_attr, mask: u32) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_modify_qp, || unsafe {
        match get::<QpHandle>(qp)? {
            QpHandle::Queues(qp) => qp.modify(input(attr)?, mask),
            QpHandle::XrcReceive(qp) => qp.modify(input(attr)?, mask),
        }
    })
}

pub unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    _mask: u32,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: C's pointers. Programs built before `rate_limit` was added still have padding there.
    status(Verb::ibv_query_qp, || unsafe {
        let (found, signal_all) = match get::<QpHandle>(qp)? {
            QpHandle::Queues(qp) => (qp.describe(), qp.signal_all),
            QpHandle::XrcReceive(qp) => (qp.describe()?, false),
        };
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *qp;
        *output(init)? = ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap: found.cap,
            qp_type,
            sq_sig_all: signal_all.into(),
        };
        *output(attr)? = found;
        Ok(())
    })
}

pub unsafe extern "C" fn attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, _lid: u16) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_attach_mcast, || unsafe { with_queues(qp)?.join(gid_bytes(input(gid)?)) })
}

pub unsafe extern "C" fn detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, _lid: u16) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_detach_mcast, || unsafe { with_queues(qp)?.leave(gid_bytes(input(gid)?)) })
}
