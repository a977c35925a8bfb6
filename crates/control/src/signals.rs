//! Keeps the program's signal handlers from running on this thread for a while.

use std::mem::zeroed;
use std::ptr::null_mut;

/// Blocks every signal until dropped. Threads and children started meanwhile inherit the mask.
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
