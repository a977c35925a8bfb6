//! libefa's direct verbs, for a device that stands for EFA. The preload calls them, and only on such
//! a device.

use super::cq::CqHandle;
use super::guard::{call, fill, input, list, output, pointer, run, status};
use super::object::{ContextHandle, get};
use super::{cq, driver, qp};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_control::efadv::*;
use softhca_device::{Ah, Mr};
use softhca_types::limits::MAX_WR;
use softhca_types::reason::{in_range, only_bits};
use softhca_types::{Limits, Model, Plain, QpType, Result, demand, efa, require};
use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ptr::null_mut;
use zerocopy::FromZeros;

const LIMITS: Limits = Model::Efa.limits();
/// RDMA_READ, RNR_RETRY, CQ_WITH_SGID and RDMA_WRITE.
const CAPABILITIES: u32 = 0b1111;
const TYPE_SRD: u32 = 0;
const QP_INLINE_WRITE: u16 = 1 << 1;
const WR_PROCESSING_HINTS: u64 = 1;
const WC_WITH_SGID: u64 = 1;

macro_rules! table {
    ($($name:ident $arguments:tt -> $result:ty;)*) => {
        pub static TABLE: Efadv = Efadv { serves, $($name),* };
    };
}
softhca_control::efadv_functions!(table);

unsafe extern "C" fn serves(context: *mut ibv_context) -> bool {
    // SAFETY: C's pointers.
    let model = || unsafe {
        let is_ours = context.as_ref().is_some_and(|context| driver::serves(context.device));
        is_ours.then(|| ContextHandle::of(context).map(|it| it.context.hca.model())).transpose()
    };
    run(model) == Ok(Some(Model::Efa))
}

/// A caller's struct, which may be of an older or a newer release. It must have `least` bytes.
unsafe fn read<T: Plain>(from: *const T, len: u32, least: usize) -> Result<T> {
    // SAFETY: the caller's promise.
    let (bytes, mut value) = (unsafe { list(from.cast::<u8>(), len as usize) }?, T::new_zeroed());
    let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
    demand!(known.len() >= least, Errno::INVAL, "inlen is {len}, which is too short")?;
    value.as_mut_bytes()[..known.len()].copy_from_slice(known);
    let is_plain = known[..size_of::<u64>()].iter().chain(newer).all(|&byte| byte == 0);
    demand!(is_plain, Errno::INVAL, "comp_mask or a field that is not known is set").map(|()| value)
}

unsafe fn write<T>(to: *mut T, len: u32, least: usize, value: &T) -> Result<()> {
    demand!(len as usize >= least, Errno::INVAL, "inlen is {len}, which is too short")?;
    // SAFETY: the caller's promise.
    unsafe { fill(to, len as usize, value) }
}

unsafe extern "C" fn efadv_query_device(
    _: *mut ibv_context,
    attr: *mut efadv_device_attr,
    len: u32,
) -> c_int {
    let found = efadv_device_attr {
        comp_mask: 0,
        max_sq_wr: LIMITS.max_send_wr,
        max_rq_wr: MAX_WR,
        max_sq_sge: LIMITS.max_send_sge as u16,
        max_rq_sge: LIMITS.max_recv_sge as u16,
        inline_buf_size: LIMITS.max_inline as u16,
        inline_buf_size_ex: LIMITS.max_inline as u16,
        device_caps: CAPABILITIES,
        max_rdma_size: efa::MAX_RDMA,
    };
    let least = offset_of!(efadv_device_attr, device_caps);
    // SAFETY: C's pointers.
    status(Verb::efadv_query_device, || unsafe { write(attr, len, least, &found) })
}

fn depth(check: impl FnOnce() -> Result<()>, depth: u32) -> c_int {
    call(Verb::efadv_query_device, check).map_or_else(|errno| -errno, |()| depth as c_int)
}

unsafe extern "C" fn efadv_get_max_sq_depth(
    _: *mut ibv_context,
    attr: *const efadv_sq_depth_attr,
    len: u32,
) -> c_int {
    let check = || {
        // SAFETY: C's pointers.
        let attr = unsafe { read(attr, len, size_of::<efadv_sq_depth_attr>()) }?;
        in_range("max_send_sge", attr.max_send_sge, 0..=LIMITS.max_send_sge)?;
        in_range("max_rdma_sge", attr.max_rdma_sge, 0..=LIMITS.max_sge_rd)?;
        in_range("max_inline_data", attr.max_inline_data, 0..=LIMITS.max_inline)
    };
    depth(check, LIMITS.max_send_wr)
}

unsafe extern "C" fn efadv_get_max_rq_depth(
    _: *mut ibv_context,
    attr: *const efadv_rq_depth_attr,
    len: u32,
) -> c_int {
    // SAFETY: C's pointers.
    let attr = || unsafe { read(attr, len, offset_of!(efadv_rq_depth_attr, padding)) };
    depth(|| in_range("max_recv_sge", attr()?.max_recv_sge, 0..=LIMITS.max_recv_sge), MAX_WR)
}

unsafe extern "C" fn efadv_query_ah(ah: *mut ibv_ah, attr: *mut efadv_ah_attr, len: u32) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::efadv_query_ah, || unsafe {
        let found = efadv_ah_attr {
            ahn: get::<Ah>(ah)?.number().ok_or(Errno::INVAL)?,
            ..FromZeros::new_zeroed()
        };
        write(attr, len, offset_of!(efadv_ah_attr, reserved), &found)
    })
}

/// No region has an interconnect id.
unsafe extern "C" fn efadv_query_mr(mr: *mut ibv_mr, attr: *mut efadv_mr_attr, len: u32) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::efadv_query_mr, || unsafe {
        get::<Mr>(mr)?;
        write(attr, len, size_of::<efadv_mr_attr>(), &FromZeros::new_zeroed())
    })
}

fn srd(qp_type: ibv_qp_type, driver_qp_type: u32, writes_inline: bool) -> Result<qp::Extras> {
    demand!(qp_type == IBV_QPT_DRIVER, Errno::INVAL, "qp_type must be IBV_QPT_DRIVER")?;
    demand!(driver_qp_type == TYPE_SRD, Errno::OPNOTSUPP, "driver_qp_type must be SRD")?;
    Ok(qp::Extras { kind: Some(QpType::Srd), writes_inline, ..Default::default() })
}

unsafe extern "C" fn efadv_create_driver_qp(
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
    kind: u32,
) -> *mut ibv_qp {
    // SAFETY: C's pointers.
    pointer(Verb::efadv_create_qp, || unsafe {
        qp::create_in(pd, attr, srd(input(attr)?.qp_type, kind, false)?)
    })
}

unsafe extern "C" fn efadv_create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
    efa: *const efadv_qp_init_attr,
    len: u32,
) -> *mut ibv_qp {
    // SAFETY: C's pointers.
    pointer(Verb::efadv_create_qp, || unsafe {
        let (attr, efa) = (output(attr)?, read(efa, len, offset_of!(efadv_qp_init_attr, flags))?);
        require(efa.reserved == 0, Errno::INVAL)?;
        only_bits("flags", efa.flags, QP_INLINE_WRITE, Errno::OPNOTSUPP)?;
        only_bits("wr_flags", efa.wr_flags, WR_PROCESSING_HINTS, Errno::OPNOTSUPP)?;
        let extras = srd(attr.qp_type, efa.driver_qp_type, efa.flags != 0)?;
        qp::create(context, attr, extras)
    })
}

/// The hints are about speed alone, and are ignored.
extern "C" fn efadv_qp_from_ibv_qp_ex(_: *mut ibv_qp_ex) -> *mut efadv_qp {
    extern "C" fn wr_set_processing_hints(_: *mut efadv_qp, _: u32) {}
    static BUILDERS: efadv_qp = efadv_qp { comp_mask: 0, wr_set_processing_hints };
    (&raw const BUILDERS).cast_mut()
}

// There are no rings for a program to drive itself, and no counters.

extern "C" fn efadv_query_qp_wqs(_: *mut ibv_qp, _: *mut c_void, _: *mut c_void, _: u32) -> c_int {
    libc::EOPNOTSUPP
}

extern "C" fn efadv_query_cq(_: *mut ibv_cq, _: *mut c_void, _: u32) -> c_int {
    libc::EOPNOTSUPP
}

extern "C" fn efadv_create_comp_cntr(
    _: *mut ibv_context,
    _: *mut c_void,
    _: *mut c_void,
    _: u32,
) -> *mut c_void {
    run(|| Err(Errno::OPNOTSUPP)).unwrap_or(null_mut())
}

unsafe extern "C" fn efadv_create_cq(
    context: *mut ibv_context,
    attr: *const ibv_cq_init_attr_ex,
    efa: *const efadv_cq_init_attr,
    len: u32,
) -> *mut ibv_cq_ex {
    // SAFETY: C's pointers.
    pointer(Verb::efadv_create_cq, || unsafe {
        let efa = read(efa, len, offset_of!(efadv_cq_init_attr, flags))?;
        only_bits("wc_flags", efa.wc_flags, WC_WITH_SGID, Errno::OPNOTSUPP)?;
        only_bits("flags", efa.flags, 0u64, Errno::OPNOTSUPP)?;
        cq::create_directly(
            context,
            input(attr)?,
            cq::Extras { notify: None, notes: efa.wc_flags != 0 },
        )
    })
}

unsafe extern "C" fn efadv_cq_from_ibv_cq_ex(cq: *mut ibv_cq_ex) -> *mut efadv_cq {
    // SAFETY: C's pointers.
    let handle = run(|| unsafe { get::<CqHandle>(cq.cast()) });
    // From the whole handle, which `wc_read_sgid` goes back to.
    let field = |handle: &CqHandle| {
        std::ptr::from_ref(handle).wrapping_byte_add(offset_of!(CqHandle, efadv))
    };
    handle.map_or(null_mut(), |handle| field(handle).cast_mut().cast())
}

pub const CQ_READERS: efadv_cq = efadv_cq { comp_mask: 0, wc_read_sgid, wc_is_unsolicited };

/// A message has a note only if there was no address handle for its sender.
unsafe extern "C" fn wc_read_sgid(cq: *mut efadv_cq, sgid: *mut ibv_gid) -> c_int {
    // SAFETY: C's pointers. This one lies in a `CqHandle`, whose entry is current.
    let (note, sgid) = unsafe {
        ((*cq.byte_sub(offset_of!(CqHandle, efadv)).cast::<CqHandle>()).current().1, sgid.as_mut())
    };
    let Some((note, sgid)) = note.zip(sgid) else { return -libc::ENOENT };
    sgid.raw = zerocopy::transmute!(*note);
    0
}

extern "C" fn wc_is_unsolicited(_: *mut efadv_cq) -> bool {
    false
}
