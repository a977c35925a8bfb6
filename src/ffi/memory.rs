//! Regions, windows, device memory and buffers.

use super::domain::{PdHandle, shared_handle};
use super::guard::{input, list, output, pointer, status};
use super::object::{ContextHandle, VerbsObject, get, get_with_device};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_device::{Context, Pd, advise};
use softhca_device::{DeviceMemory, Mr, Mw};
use softhca_types::require_unused;
use softhca_types::{Result, require};
use std::ffi::{c_int, c_void};
use std::sync::Arc;

/// libibverbs' `verbs_mr`.
#[repr(C)]
pub struct VerbsMr {
    pub public: ibv_mr,
    pub kind: u32,
    pub access: u32,
}

impl VerbsObject for Mr {
    type Public = ibv_mr;
    type Whole = VerbsMr;
    const ENDING: (&str, Verb) = ("region", Verb::ibv_dereg_mr);

    fn close(&self, _: *mut ibv_mr, forced: bool) -> Result<()> {
        if !forced {
            self.check_idle();
        }
        self.close()
    }
}

impl VerbsObject for Mw {
    type Public = ibv_mw;
    type Whole = ibv_mw;
    const ENDING: (&str, Verb) = ("window", Verb::ibv_dealloc_mw);

    fn close(&self, _: *mut ibv_mw, _: bool) -> Result<()> {
        self.close();
        Ok(())
    }
}

shared_handle!(DmHandle(DeviceMemory): ibv_dm, "device memory block", ibv_free_dm);

// For `VerbsMr::kind`. libibverbs keeps no account of a null region's pages, and refuses to change it.
pub const PLAIN: u32 = 0;
pub const LIKE_NULL: u32 = 1;

/// Makes a region of `length` bytes with `make`, and hands it to C.
///
/// # Safety
/// C's pointers.
pub unsafe fn new_mr(
    verb: Verb,
    pd: *mut ibv_pd,
    length: usize,
    (kind, access): (u32, u32),
    make: impl FnOnce(Arc<Pd>) -> Result<Mr>,
) -> *mut ibv_mr {
    pointer(verb, || {
        // SAFETY: C's pointers.
        let (domain, device) = unsafe { get_with_device::<PdHandle>(pd) }?;
        let region = make(domain.0.clone())?;
        let (key, is_null) = (region.key().0, verb == Verb::ibv_alloc_null_mr);
        let rkey = if is_null { 0 } else { key };
        let public = ibv_mr {
            context: device.public,
            pd,
            length,
            handle: key,
            lkey: key,
            rkey,
            ..Default::default()
        };
        Ok(device.adopt(VerbsMr { public, kind, access }, region))
    })
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    len: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: C's pointers.
    unsafe {
        new_mr(Verb::ibv_reg_mr, pd, len, (PLAIN, access), |pd| {
            Mr::new(pd, addr as u64, len as u64, iova, access)
        })
    }
}

pub unsafe extern "C" fn reg_mr_ex(pd: *mut ibv_pd, attr: *const ibv_mr_init_attr) -> *mut ibv_mr {
    // SAFETY: C's pointers.
    super::guard::run(|| unsafe {
        let attr = input(attr)?;
        let given = |bits: u32| attr.comp_mask & u64::from(bits) != 0;
        require(
            attr.comp_mask & !u64::from(IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA) == 0,
            Errno::OPNOTSUPP,
        )?;
        require(given(IBV_REG_MR_MASK_ADDR), Errno::INVAL)?;
        let iova = if given(IBV_REG_MR_MASK_IOVA) { attr.iova } else { attr.addr as u64 };
        let reg_mr =
            if crate::options::virtio().is_some() { super::virtio::reg_mr } else { reg_mr };
        Ok(reg_mr(pd, attr.addr, attr.length, iova, attr.access as u32))
    })
    .unwrap_or(std::ptr::null_mut())
}

pub unsafe extern "C" fn alloc_null_mr(pd: *mut ibv_pd) -> *mut ibv_mr {
    // SAFETY: C's pointers.
    unsafe { new_mr(Verb::ibv_alloc_null_mr, pd, usize::MAX, (LIKE_NULL, 0), Mr::null) }
}

pub unsafe extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    dm: *mut ibv_dm,
    offset: u64,
    len: usize,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: C's pointers.
    unsafe {
        new_mr(Verb::ibv_reg_dm_mr, pd, len, (PLAIN, access), |pd| {
            Mr::on_device(pd, get::<DmHandle>(dm)?.0.clone(), offset, len, access)
        })
    }
}

pub unsafe extern "C" fn rereg_mr(
    mr: *mut VerbsMr,
    flags: u32,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    len: usize,
    access: u32,
) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_rereg_mr, || unsafe {
        require(flags != 0, Errno::INVAL)?;
        let pd = (flags & IBV_REREG_MR_CHANGE_PD != 0).then(|| get::<PdHandle>(pd)).transpose()?;
        let range = ((addr as u64, len as u64), addr as u64);
        let range = (flags & IBV_REREG_MR_CHANGE_TRANSLATION != 0).then_some(range);
        let access = (flags & IBV_REREG_MR_CHANGE_ACCESS != 0).then_some(access);
        get::<Mr>(mr.cast())?.change(pd.map(|pd| pd.0.clone()), range, access)?;
        (*mr).access = access.unwrap_or((*mr).access);
        Ok(())
    })
}

pub unsafe extern "C" fn advise_mr(
    pd: *mut ibv_pd,
    advice: u32,
    flags: u32,
    sges: *const ibv_sge,
    count: u32,
) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_advise_mr, || unsafe {
        require(flags & !IB_UVERBS_ADVISE_MR_FLAG_FLUSH == 0 && count > 0, Errno::INVAL)?;
        advise(&get::<PdHandle>(pd)?.0, advice, flags != 0, list(sges.cast(), count as usize)?)
    })
}

pub unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, kind: ibv_mw_type) -> *mut ibv_mw {
    pointer(Verb::ibv_alloc_mw, || {
        // SAFETY: C's pointers.
        let (domain, device) = unsafe { get_with_device::<PdHandle>(pd) }?;
        let window = Mw::new(domain.0.clone(), kind)?;
        Ok(device.adopt(
            ibv_mw {
                context: device.public,
                pd,
                rkey: window.key.0,
                handle: window.key.0,
                type_: kind,
            },
            window,
        ))
    })
}

pub unsafe extern "C" fn alloc_dm(
    context: *mut ibv_context,
    attr: *const ibv_alloc_dm_attr,
) -> *mut ibv_dm {
    pointer(Verb::ibv_alloc_dm, || {
        // SAFETY: C's pointers.
        let (device, attr) = unsafe { (ContextHandle::of(context)?, input(attr)?) };
        require(attr.comp_mask == 0, Errno::INVAL)?;
        let memory = DeviceMemory::new(device.context.clone(), attr.length, attr.log_align_req)?;
        let public = ibv_dm {
            context,
            memcpy_to_dm: Some(copy_to_dm),
            memcpy_from_dm: Some(copy_from_dm),
            ..Default::default()
        };
        Ok(device.adopt(public, DmHandle(memory)))
    })
}

unsafe extern "C" fn copy_to_dm(
    dm: *mut ibv_dm,
    offset: u64,
    from: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: C's pointers, and `locate_words` checks the range.
    status(Verb::ibv_memcpy_to_dm, || unsafe {
        get::<DmHandle>(dm)?
            .0
            .locate_words(offset, len)
            .map(|to| (to as *mut c_void).copy_from(from, len))
    })
}

unsafe extern "C" fn copy_from_dm(
    to: *mut c_void,
    dm: *mut ibv_dm,
    offset: u64,
    len: usize,
) -> c_int {
    // SAFETY: C's pointers, and `locate_words` checks the range.
    status(Verb::ibv_memcpy_from_dm, || unsafe {
        get::<DmHandle>(dm)?
            .0
            .locate_words(offset, len)
            .map(|from| to.copy_from(from as *const c_void, len))
    })
}

/// libibverbs' `ibv_buf`.
#[repr(C)]
pub struct VerbsBuf {
    addr: usize,
    size: usize,
    pd: *mut ibv_pd,
    dmabuf_fd: c_int,
}

pub struct Buf(Arc<Context>, usize);

impl VerbsObject for Buf {
    type Public = VerbsBuf;
    type Whole = VerbsBuf;
    const ENDING: (&str, Verb) = ("buffer", Verb::ibv_free_buf);

    /// `ibv_free_buf` cannot refuse, so a buffer that is still registered goes with its last
    /// region.
    fn close(&self, _: *mut VerbsBuf, _: bool) -> Result<()> {
        self.0.free(self.1, true)
    }
}

pub unsafe extern "C" fn alloc_buf(
    pd: *mut ibv_pd,
    size: usize,
    buf: *mut *mut VerbsBuf,
) -> *mut c_void {
    pointer(Verb::ibv_alloc_buf, || {
        // SAFETY: C's pointers.
        let ((_, device), buf) = unsafe { (get_with_device::<PdHandle>(pd)?, output(buf)?) };
        let addr = device.context.allocate(size)?;
        *buf = device
            .adopt(VerbsBuf { addr, size, pd, dmabuf_fd: -1 }, Buf(device.context.clone(), addr));
        Ok(addr as *mut c_void)
    })
}
