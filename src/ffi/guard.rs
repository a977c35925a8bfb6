//! Turns results into C's conventions, and a panic into EIO. Also checks C's pointers for null.

use super::calls;
use rustix::io::Errno;
pub use softhca_control::debug::Verb;
use softhca_os::heap;
use softhca_os::signals::defer_cancellation;
use softhca_types::{Result, because, require};
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs an entry point. On failure it sets errno and returns it.
#[inline(always)]
pub fn run<T>(body: impl FnOnce() -> Result<T>) -> std::result::Result<T, c_int> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno::IO)).map_err(set_errno)
}

#[cold]
fn set_errno(errno: Errno) -> c_int {
    // SAFETY: libc gives each thread its own errno.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    errno.raw_os_error()
}

#[inline(always)]
fn is_data_path(verb: Verb) -> bool {
    use Verb::*;
    matches!(verb, ibv_post_send | ibv_wr_complete | ibv_post_recv | ibv_post_srq_recv)
        || matches!(verb, ibv_poll_cq | ibv_start_poll | ibv_req_notify_cq | ibv_query_rt_values)
}

/// The same for a verb, whose failure is explained, and which `--fault` can fail.
#[inline(always)]
pub fn call<T>(verb: Verb, body: impl FnOnce() -> Result<T>) -> std::result::Result<T, c_int> {
    #[cold]
    fn refuse(verb: Verb, errno: Errno) -> c_int {
        let _ = catch_unwind(|| calls::refused(verb, errno));
        set_errno(errno)
    }
    // Cancellation cannot unwind through us. On the data path, the few slow steps where it
    // would act hold it back themselves.
    let _uncancellable = (!is_data_path(verb)).then(defer_cancellation);
    let body = AssertUnwindSafe(|| calls::begin(verb).and_then(|()| body()));
    catch_unwind(body).unwrap_or(Err(Errno::IO)).map_err(|errno| refuse(verb, errno))
}

#[cold]
pub fn null() -> Errno {
    because!(Errno::INVAL, "a pointer that it needs is NULL")
}

/// For calls that return 0 or an errno.
#[inline(always)]
pub fn status(verb: Verb, body: impl FnOnce() -> Result<()>) -> c_int {
    call(verb, body).err().unwrap_or(0)
}

/// For calls that make an object, and return NULL on failure.
#[inline(always)]
pub fn pointer<T>(verb: Verb, body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    call(verb, || heap::require_memory().and_then(|()| body())).unwrap_or(std::ptr::null_mut())
}

/// # Safety
/// `pointer` must be null or valid for `'a`.
#[inline]
pub unsafe fn input<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(null)
}

/// # Safety
/// `pointer` must be null or valid, and not otherwise used, for `'a`.
#[inline]
pub unsafe fn output<'a, T>(pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_mut() }.ok_or_else(null)
}

/// A C array. A length that no real list has, such as a negative one, is refused.
///
/// # Safety
/// `start` must be null or valid for `len` elements.
#[inline]
pub unsafe fn list<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        // SAFETY: the caller's promise.
        1..0x8000_0000 if !start.is_null() => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
        _ => Err(because!(Errno::INVAL, "a list is NULL, or its length is negative")),
    }
}

/// Stores `value` in a caller's struct of `len` bytes, which may be of an older or a newer release.
///
/// # Safety
/// `to` must be null or valid for `len` bytes.
pub unsafe fn fill<T>(to: *mut T, len: usize, value: &T) -> Result<()> {
    require(!to.is_null(), Errno::INVAL)?;
    // SAFETY: the caller's promise.
    unsafe {
        to.cast::<u8>().write_bytes(0, len);
        to.cast::<u8>()
            .copy_from_nonoverlapping((&raw const *value).cast(), len.min(size_of::<T>()));
    }
    Ok(())
}
