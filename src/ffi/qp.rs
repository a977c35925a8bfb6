//! Queue pairs: everything but posting.

use super::builders::Builder;
use super::cq::CqHandle;
use super::domain::{PdHandle, XrcdHandle};
use super::guard::{input, output, pointer, status};
use super::library::VERBS_QP_EX;
use super::object::await_acks_in;
use super::object::{ContextHandle, VerbsObject, get, get_optional, peek};
use super::srq::SrqHandle;
use super::{builders, driver};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_core::{Events, SqProducer};
use softhca_device::{Qp, QpAttributes, RuAttributes, XrcQp};
use softhca_os::lock::Lock;
use softhca_types::reason::only_bits;
use softhca_types::{Model, QpType, Qpn, Result, because, demand, require};
use std::ffi::c_int;
use std::sync::Arc;

/// Room for libibverbs' `verbs_qp`, whose own two fields follow its release's `ibv_qp_ex`.
#[repr(C)]
pub struct VerbsQp {
    public: ibv_qp_ex,
    private: [u64; 2],
    /// For the builders. Null if the QP has none.
    pub builder: *mut Builder,
    pub producer: *mut SqProducer,
}

pub enum QpHandle {
    /// The builder is guarded by the lock of the QP's producer.
    Queues(Arc<Qp>, Option<Box<std::cell::UnsafeCell<Builder>>>),
    XrcRecv(Arc<XrcQp>),
    Virtio(Box<softhca_driver::Qp>, Option<Box<std::cell::UnsafeCell<Builder>>>),
}

impl QpHandle {
    fn events(&self) -> &Events {
        match self {
            QpHandle::Queues(qp, _) => &qp.events,
            QpHandle::XrcRecv(qp) => &qp.events,
            QpHandle::Virtio(qp, _) => qp.events(),
        }
    }
}

impl VerbsObject for QpHandle {
    type Public = ibv_qp;
    type Whole = VerbsQp;
    const ENDING: (&str, Verb) = ("QP", Verb::ibv_destroy_qp);

    fn close(&self, public: *mut ibv_qp, forced: bool) -> Result<()> {
        match self {
            QpHandle::Queues(qp, _) => qp.close(forced)?,
            QpHandle::XrcRecv(qp) => qp.close(),
            QpHandle::Virtio(qp, _) => qp.close(),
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
        QpHandle::Queues(qp, _) => Ok(qp),
        _ => Err(because!(Errno::INVAL, "an XRC receive QP has no queues")),
    }
}

/// The lock of the send queue, in a QP of either kind that has one.
///
/// # Safety
/// C's pointers.
pub unsafe fn producer_of<'a>(qp: *mut ibv_qp) -> Result<&'a Lock<SqProducer>> {
    // SAFETY: the caller's promise.
    unsafe {
        match get::<QpHandle>(qp)? {
            QpHandle::Virtio(qp, _) => Ok(&qp.producer),
            _ => Ok(&with_queues(qp)?.producer),
        }
    }
}

/// As `with_queues`, for the fast path, which leaves every failure to the slow one.
///
/// # Safety
/// C's pointers.
#[inline(always)]
pub unsafe fn peek_queues<'a>(qp: *mut ibv_qp) -> Option<&'a Qp> {
    // SAFETY: the caller's promise.
    if let QpHandle::Queues(qp, _) = unsafe { peek::<QpHandle>(qp) }? { Some(qp) } else { None }
}

/// Hands a QP to C. Its zeroed mutex and condition are ready for use.
fn hand_over(device: &ContextHandle, qp_base: ibv_qp, handle: QpHandle) -> Result<*mut ibv_qp> {
    let (qp_num, builder, producer) = match &handle {
        QpHandle::Queues(qp, Some(builder)) => (qp.name.0, builder.get(), qp.producer.data_ptr()),
        QpHandle::Queues(qp, None) => (qp.name.0, std::ptr::null_mut(), std::ptr::null_mut()),
        QpHandle::XrcRecv(qp) => (qp.qpn.0, std::ptr::null_mut(), std::ptr::null_mut()),
        QpHandle::Virtio(qp, builder) => {
            let builder = builder.as_ref().map_or(std::ptr::null_mut(), |builder| builder.get());
            (qp.number().0, builder, qp.producer.data_ptr())
        }
    };
    let comp_mask = if builder.is_null() { 0 } else { VERBS_QP_EX };
    let qp_base = ibv_qp { context: device.public, handle: qp_num, qp_num, ..qp_base };
    let public = device.adopt(
        VerbsQp {
            public: ibv_qp_ex { qp_base, ..builders::table() },
            private: [0; 2],
            builder,
            producer,
        },
        handle,
    );
    // SAFETY: `size` is at most that of our `ibv_qp_ex`. In an older release this overwrites
    // builders that it does not have.
    unsafe {
        let size = driver::library((*device.public).device).qp_ex_size;
        public.byte_add(size).cast::<[u32; 4]>().write([comp_mask, 0, 0, 0]);
        get::<QpHandle>(public)?.events().name(public);
    }
    Ok(public)
}

/// The type that a standard verb means by `number`.
pub fn qp_type(model: Model, number: ibv_qp_type) -> Result<QpType> {
    let kind = number.try_into().ok().and_then(QpType::standard);
    let exists = kind.is_some() || matches!(number, IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER);
    let errno = if exists { Errno::OPNOTSUPP } else { Errno::INVAL };
    let kind = if model.is_efa() { (number == IBV_QPT_UD).then_some(QpType::EfaUd) } else { kind };
    kind.ok_or_else(|| because!(errno, "there are no QPs of type {number}"))
}

/// What the direct verbs add to a QP.
#[derive(Default)]
pub struct Extras {
    pub kind: Option<QpType>,
    pub writes_inline: bool,
    pub ru: RuAttributes,
}

/// # Safety
/// C's pointers.
pub unsafe fn create(
    context: *mut ibv_context,
    attr: &mut ibv_qp_init_attr_ex,
    Extras { kind, writes_inline, ru }: Extras,
) -> Result<*mut ibv_qp> {
    const KNOWN: u32 = IBV_QP_INIT_ATTR_PD
        | IBV_QP_INIT_ATTR_XRCD
        | IBV_QP_INIT_ATTR_CREATE_FLAGS
        | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    let ibv_qp_init_attr_ex { comp_mask, qp_context, qp_type, pd, send_cq, .. } = *attr;
    let given = |bit| comp_mask & bit != 0;
    // SAFETY: the caller's promise.
    let device = unsafe { ContextHandle::of(context) }?;
    let kind = kind.map_or_else(|| self::qp_type(device.context.hca.model(), qp_type), Ok)?;
    let qp_type = kind.shown();
    let flags = if given(IBV_QP_INIT_ATTR_CREATE_FLAGS) { attr.create_flags } else { 0 };
    only_bits("comp_mask", comp_mask, KNOWN, Errno::OPNOTSUPP)?;
    let has_groups = !kind.is_unconnected() && device.driver.is_none();
    let known = if has_groups { IBV_QP_CREATE_BLOCK_SELF_MCAST_LB } else { 0 };
    only_bits("create_flags", flags, known, Errno::OPNOTSUPP)?;
    // libibverbs' own `set_qp` copies these whatever the type, and librdmacm counts on it.
    let ibv_qp_init_attr_ex { recv_cq, srq, .. } = *attr;
    let base = ibv_qp { qp_context, qp_type, pd, send_cq, recv_cq, srq, ..Default::default() };
    // SAFETY: C's pointers.
    unsafe {
        if !kind.traits().sends && device.driver.is_none() {
            demand!(
                given(IBV_QP_INIT_ATTR_XRCD) && input(attr.xrcd)?.context == context,
                Errno::INVAL,
                "it needs IBV_QP_INIT_ATTR_XRCD, and a domain of this context"
            )?;
            let qp = XrcQp::new(get::<XrcdHandle>(attr.xrcd)?.0.clone(), None)?;
            return hand_over(device, base, QpHandle::XrcRecv(qp));
        }
        demand!(
            given(IBV_QP_INIT_ATTR_PD) && input(pd)?.context == context,
            Errno::INVAL,
            "it needs IBV_QP_INIT_ATTR_PD, and a PD of this context"
        )?;
        let receives = kind.traits().receives;
        let srq = if receives { srq } else { std::ptr::null_mut() };
        let builders = given(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then_some(attr.send_ops_flags);
        // An RU QP has no other way to post.
        let builders = builders.or(kind.has_jobs().then_some(0));
        let builder = builders.map(|_| Box::new(Builder::new().into()));
        if device.driver.is_some() {
            let qp = super::virtio::new_qp(kind, attr, builders.unwrap_or(0))?;
            attr.cap = qp.cap;
            return hand_over(device, base, QpHandle::Virtio(Box::new(qp), builder));
        }
        let qp = Qp::new(QpAttributes {
            kind,
            pd: get::<PdHandle>(pd)?.0.clone(),
            send_cq: get::<CqHandle>(send_cq)?.cq.clone(),
            receive_cq: receives
                .then(|| get::<CqHandle>(recv_cq))
                .transpose()?
                .map(|handle| handle.cq.clone()),
            srq: get_optional::<SrqHandle>(srq)?.map(|handle| handle.0.clone()),
            cap: attr.cap,
            signal_all: attr.sq_sig_all != 0,
            skips_own_multicast: flags != 0,
            builders: builders.unwrap_or(0),
            writes_inline,
            ru,
        })?;
        attr.cap = qp.init.cap;
        hand_over(device, base, QpHandle::Queues(qp, builder))
    }
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_create_qp, || unsafe { create_in(pd, attr, Extras::default()) })
}

/// # Safety
/// C's pointers.
pub unsafe fn create_in(
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
    extras: Extras,
) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    unsafe {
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
        create(input(pd)?.context, &mut extended, extras).inspect(|_| attr.cap = extended.cap)
    }
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_create_qp, || unsafe { create(context, output(attr)?, Extras::default()) })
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
        let qp = XrcQp::new(get::<XrcdHandle>(attr.xrcd)?.0.clone(), Some(Qpn(attr.qp_num)))?;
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
        hand_over(ContextHandle::of(context)?, base, QpHandle::XrcRecv(qp))
    })
}

pub unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, attr: *const ibv_qp_attr, mask: u32) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_modify_qp, || unsafe {
        match get::<QpHandle>(qp)? {
            QpHandle::Queues(qp, _) => qp.modify(input(attr)?, mask),
            QpHandle::XrcRecv(qp) => qp.modify(input(attr)?, mask),
            QpHandle::Virtio(qp, _) => qp.modify(input(attr)?, mask),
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
            QpHandle::Queues(qp, _) => (qp.describe(), qp.init.signal_all),
            QpHandle::XrcRecv(qp) => (qp.describe()?, false),
            QpHandle::Virtio(qp, _) => (qp.describe()?, qp.signal_all),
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
    status(Verb::ibv_attach_mcast, || unsafe { with_queues(qp)?.join(input(gid)?.bytes()) })
}

pub unsafe extern "C" fn detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, _lid: u16) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_detach_mcast, || unsafe { with_queues(qp)?.leave(input(gid)?.bytes()) })
}
