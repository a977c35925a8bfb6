//! Verbs that are called from inside our own use of the allocator.
//!
//! A registration cache hooks the allocator's `munmap`, `madvise` and `brk`, and may deregister
//! there, while this thread holds any of our locks. Then the key is withdrawn at once, and the rest
//! waits for the next safe moment. Other verbs that make or destroy something are refused.

use super::object::{destroy, destroy_at, get_with_device};
use parking_lot::Mutex;
use softhca_abi::ibv_mr;
use softhca_device::Mr;
use softhca_os::fork::PerProcess;
use softhca_os::reserve::is_in_allocator;
use softhca_types::Key;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

/// The regions that wait, linked through `addr`, since nothing may be allocated.
static POSTPONED: AtomicPtr<ibv_mr> = AtomicPtr::new(null_mut());
/// Also counts those that are being destroyed. Acquire and release: at 0, their PDs are free.
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

pub unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: C's pointers. The program has given up the struct, and libibverbs has read it.
    unsafe {
        if !is_in_allocator() {
            return destroy::<Mr>(mr);
        }
        if super::object::peek::<Mr>(mr).is_some()
            && let Ok((_, device)) = get_with_device::<Mr>(mr)
        {
            device.context.hca.keys().disable(Key((*mr).lkey));
            UNFINISHED.fetch_add(1, Relaxed);
            let _ = POSTPONED.fetch_update(Release, Relaxed, |first| {
                (*mr).addr = first.cast();
                Some(mr)
            });
        }
    }
    0
}

/// Call it with no lock held.
#[inline]
pub fn finish_postponed() {
    #[cold]
    fn finish() {
        static FINISHING: PerProcess<Mutex<()>> = PerProcess::new();
        let _finishing = FINISHING.get().lock();
        let take_all = || Some(POSTPONED.swap(null_mut(), AcqRel)).filter(|first| !first.is_null());
        while let Some(mut mr) = take_all() {
            while !mr.is_null() {
                // SAFETY: `dereg_mr` linked it. One that a window is bound to stays with its
                // context.
                unsafe {
                    let next = (*mr).addr.cast();
                    let _ = destroy_at::<Mr>(mr.expose_provenance(), true);
                    mr = next;
                }
                UNFINISHED.fetch_sub(1, Release);
            }
        }
    }
    if UNFINISHED.load(Acquire) != 0 {
        finish();
    }
}
