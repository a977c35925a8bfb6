//! Keeps the program's signal handlers, or its `pthread_cancel`, off this thread for a while.

use std::ffi::c_int;
use std::mem::zeroed;
use std::ptr::null_mut;

/// Blocks every signal until dropped. Threads and children started meanwhile inherit the mask.
/// A clone gives the old mask to the thread that drops it.
#[derive(Clone)]
pub struct Blocked(libc::sigset_t);

pub fn block() -> Blocked {
    // SAFETY: both sets are plain data that the calls fill in.
    unsafe {
        let (mut all, mut old) = (zeroed(), zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old);
        Blocked(old)
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: restores the mask that `block` saved.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, null_mut()) };
    }
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Holds back cancellation until dropped. Even closing a descriptor would act on it otherwise.
pub struct Uncancellable(c_int);

pub fn defer_cancellation() -> Uncancellable {
    const DISABLE: c_int = 1;
    let mut old = 0;
    // SAFETY: it fills in `old`.
    unsafe { pthread_setcancelstate(DISABLE, &mut old) };
    Uncancellable(old)
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        // SAFETY: restores the state that `defer_cancellation` saved.
        unsafe { pthread_setcancelstate(self.0, &mut 0) };
    }
}
