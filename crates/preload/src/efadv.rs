//! Stands in for libefa on the devices of `softhca run --efa`, and passes other calls on to it.

use crate::next::find;
use crate::{PROVIDER, fail};
use libc::{EOPNOTSUPP, c_int, c_void};
use softhca_abi::*;
use softhca_control::efadv::*;
use std::ffi::CStr;

/// The context that a function's first argument stands for.
trait HasContext {
    unsafe fn context(self) -> *mut ibv_context;
}

impl HasContext for *mut ibv_context {
    unsafe fn context(self) -> *mut ibv_context {
        self
    }
}

macro_rules! objects {
    ($($object:ty),*) => {$(
        impl HasContext for *mut $object {
            unsafe fn context(self) -> *mut ibv_context {
                // SAFETY: the caller's pointer, and each of these begins with its context.
                unsafe { self.cast::<*mut ibv_context>().as_ref().copied().unwrap_or_default() }
            }
        }
    )*};
}
objects!(ibv_ah, ibv_mr, ibv_pd, ibv_qp, ibv_qp_ex, ibv_cq, ibv_cq_ex);

/// What a function gives if there is no libefa.
trait Unsupported {
    fn of(name: &str) -> Self;
}

impl Unsupported for c_int {
    fn of(name: &str) -> c_int {
        if name.ends_with("_depth") { -EOPNOTSUPP } else { EOPNOTSUPP }
    }
}

impl<T> Unsupported for *mut T {
    fn of(_: &str) -> *mut T {
        fail(EOPNOTSUPP, std::ptr::null_mut())
    }
}

macro_rules! define {
    ($($name:ident($object:ident: $kind:ty $(, $argument:ident: $type:ty)*) -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($object: $kind $(, $argument: $type)*) -> $result {
            type Function = unsafe extern "C" fn($kind $(, $type)*) -> $result;
            // SAFETY: the caller's arguments are passed on, to a function of this name and type.
            unsafe {
                let ours = PROVIDER.get().filter(|hooks| (hooks.efadv.serves)($object.context()));
                // libefa may be loaded and unloaded at any time, so its address is not kept.
                let real = || {
                    let name = CStr::from_bytes_until_nul(concat!(stringify!($name), "\0").as_bytes());
                    std::mem::transmute::<usize, Option<Function>>(name.map_or(0, find))
                };
                match ours.map(|hooks| hooks.efadv.$name).or_else(real) {
                    Some(function) => function($object $(, $argument)*),
                    None => Unsupported::of(stringify!($name)),
                }
            }
        }
    )*};
}
softhca_control::efadv_functions!(define);
