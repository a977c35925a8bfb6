//! A shared word that the kernel clears when a process dies, before its parent can learn of it.

use crate::last_errno;
use rustix::io::Result;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

const THREAD_ID: u32 = 0x3fff_ffff;

/// The thread that holds a word, or 0.
#[inline]
pub fn thread_id(word: &AtomicU32) -> i32 {
    (word.load(SeqCst) & THREAD_ID) as i32
}

/// The kernel's `robust_list_head`, and our one entry.
#[repr(C)]
struct RobustList {
    first: usize,
    futex_offset: usize,
    pending: usize,
    entry: usize,
}

fn set_robust_list(list: *const RobustList) -> Result<()> {
    // SAFETY: the kernel only reads the list, at thread exit, and survives a bad one.
    let failed = unsafe { libc::syscall(libc::SYS_set_robust_list, list, 3 * size_of::<usize>()) };
    if failed == 0 { Ok(()) } else { Err(last_errno()) }
}

/// Keeps `word` alive while `body` runs, by holding it as a robust futex. This replaces the
/// thread's robust list, so the thread must be our own.
pub fn while_alive(word: &AtomicU32, body: impl FnOnce()) {
    let mut list = RobustList { first: 0, futex_offset: 0, pending: 0, entry: 0 };
    list.first = (&raw const list.entry).expose_provenance();
    list.entry = (&raw const list).expose_provenance();
    list.futex_offset = word.as_ptr().addr().wrapping_sub(list.first);
    // Where this is refused, the service clears the word a moment after the death instead.
    let _ = set_robust_list(&list);
    word.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, SeqCst);
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    word.store(0, SeqCst);
    let _ = set_robust_list(std::ptr::null());
}

pub fn thread_exists(pid: i32, thread: u32) -> bool {
    // SAFETY: signal 0 sends nothing.
    unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, 0) == 0 }
}
