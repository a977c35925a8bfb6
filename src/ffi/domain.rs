//! Protection, thread, parent and XRC domains, and address handles.

use super::guard::{input, pointer};
use super::object::{ContextHandle, VerbsObject, get, get_optional, get_with_device};
use rustix::fd::BorrowedFd;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_device::Ah;
use softhca_device::{Pd, ThreadDomain, Xrcd};
use softhca_os::buffer::{ALIGNMENT, Allocator, Purpose};
use softhca_types::{Result, require, require_unused};
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Declares a handle that can be closed once nothing else refers to its object.
macro_rules! shared_handle {
    ($name:ident($inner:ty): $public:ty, $noun:literal, $verb:ident) => {
        pub struct $name(pub std::sync::Arc<$inner>);

        impl VerbsObject for $name {
            type Public = $public;
            type Whole = $public;
            const ENDING: (&str, Verb) = ($noun, Verb::$verb);

            fn close(&self, _: *mut $public, _: bool) -> Result<()> {
                require_unused(Arc::strong_count(&self.0) - 1, "object")
            }
        }
    };
}
pub(super) use shared_handle;

shared_handle!(PdHandle(Pd): ibv_pd, "PD", ibv_dealloc_pd);
shared_handle!(TdHandle(ThreadDomain): ibv_td, "thread domain", ibv_dealloc_td);
shared_handle!(XrcdHandle(Xrcd): ibv_xrcd, "XRC domain", ibv_close_xrcd);

impl VerbsObject for Ah {
    type Public = ibv_ah;
    type Whole = ibv_ah;
    const ENDING: (&str, Verb) = ("address handle", Verb::ibv_destroy_ah);

    fn close(&self, _: *mut ibv_ah, _: bool) -> Result<()> {
        Ok(())
    }
}

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    pointer(Verb::ibv_alloc_pd, || {
        // SAFETY: C's pointers.
        let device = unsafe { ContextHandle::of(context) }?;
        let pd = Pd::new(device.context.clone())?;
        Ok(device.adopt(ibv_pd { context, handle: pd.id }, PdHandle(pd)))
    })
}

pub unsafe extern "C" fn alloc_td(
    context: *mut ibv_context,
    attr: *const ibv_td_init_attr,
) -> *mut ibv_td {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_alloc_td, || unsafe {
        require(input(attr)?.comp_mask == 0, Errno::INVAL)?;
        Ok(ContextHandle::of(context)?.adopt(ibv_td { context }, TdHandle(ThreadDomain::new())))
    })
}

/// A parent domain's allocator.
struct Callbacks {
    alloc: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    free: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, *mut c_void, u64),
    /// Relaxed: both are set before the program has the domain.
    pd: AtomicPtr<ibv_pd>,
    pd_context: AtomicPtr<c_void>,
}

// SAFETY: ibv_alloc_parent_domain(3) holds the callbacks to the same.
unsafe impl Allocator for Callbacks {
    fn allocate(&self, size: usize, purpose: Purpose) -> Result<Option<*mut u8>> {
        const USE_DEFAULT: usize = usize::MAX;
        // SAFETY: the program gave the callback for this.
        let start = unsafe {
            (self.alloc)(
                self.pd.load(Relaxed),
                self.pd_context.load(Relaxed),
                size,
                ALIGNMENT,
                purpose as u64,
            )
        };
        require(!start.is_null(), Errno::NOMEM)
            .map(|()| (start.addr() != USE_DEFAULT).then_some(start.cast()))
    }

    unsafe fn free(&self, start: *mut u8, purpose: Purpose) {
        // SAFETY: as above.
        unsafe {
            (self.free)(
                self.pd.load(Relaxed),
                self.pd_context.load(Relaxed),
                start.cast(),
                purpose as u64,
            )
        };
    }
}

pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *const ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    const KNOWN: u32 = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
        | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
        | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
    // SAFETY: C's pointers.
    pointer(Verb::ibv_alloc_parent_domain, || unsafe {
        let attr = input(attr)?;
        let ((pd, device), given) =
            (get_with_device::<PdHandle>(attr.pd)?, |bit| attr.comp_mask & bit != 0);
        require(!given(!KNOWN) && device.public == context, Errno::INVAL)?;
        let mut callbacks = None;
        if given(IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS) {
            let (alloc, free) = attr.alloc.zip(attr.free).ok_or(Errno::INVAL)?;
            let pd_context = if given(IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT) {
                attr.pd_context.into()
            } else {
                AtomicPtr::default()
            };
            callbacks =
                Some(Arc::new(Callbacks { alloc, free, pd: AtomicPtr::default(), pd_context }));
        }
        let thread_domain = get_optional::<TdHandle>(attr.td)?.map(|td| td.0.clone());
        let parent = pd.0.wrap(thread_domain, callbacks.clone().map(|callbacks| callbacks as _))?;
        let public = device.adopt(ibv_pd { context, handle: parent.id }, PdHandle(parent));
        callbacks.inspect(|callbacks| callbacks.pd.store(public, Relaxed));
        Ok(public)
    })
}

pub unsafe extern "C" fn open_xrcd(
    context: *mut ibv_context,
    attr: *const ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    // SAFETY: C's pointers. The kernel checks the descriptor when it is sent.
    pointer(Verb::ibv_open_xrcd, || unsafe {
        let (device, attr) = (ContextHandle::of(context)?, input(attr)?);
        require(attr.comp_mask < IBV_XRCD_INIT_ATTR_RESERVED, Errno::OPNOTSUPP)?;
        require(attr.comp_mask == IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, Errno::INVAL)?;
        let file = (attr.fd != -1).then(|| BorrowedFd::borrow_raw(attr.fd));
        Ok(device.adopt(
            ibv_xrcd { context },
            XrcdHandle(Xrcd::open(device.context.clone(), file, attr.oflags)?),
        ))
    })
}

pub unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attr: *const ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_create_ah, || unsafe {
        let ah = Ah::new(get::<PdHandle>(pd)?.0.clone(), input(attr)?, None)?;
        Ok(ContextHandle::of((*pd).context)?.adopt(ibv_ah::default(), ah))
    })
}
