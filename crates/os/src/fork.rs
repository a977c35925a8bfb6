//! Lets a forked child drop what it inherited and start afresh.

use crate::lock::StaticLock;
use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between the process that loaded us and this one.
#[inline]
pub fn generation() -> u32 {
    // Relaxed: it only changes while the process has one thread.
    GENERATION.load(Relaxed)
}

/// Guards every `ForkSafe`. The fork handlers hold it across a fork.
pub static FORK_SAFE: StaticLock = StaticLock::new();

/// A static that a forked child finds whole and unlocked.
pub struct ForkSafe<T>(UnsafeCell<T>);

// SAFETY: the value is only reached under the lock.
unsafe impl<T: Send> Sync for ForkSafe<T> {}

impl<T> ForkSafe<T> {
    pub const fn new(value: T) -> Self {
        ForkSafe(UnsafeCell::new(value))
    }

    /// `work` must neither allocate nor free: the heap is one of these.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let _held = FORK_SAFE.lock();
        // SAFETY: the lock is held.
        work(unsafe { &mut *self.0.get() })
    }
}

/// Inherited objects are leaked, because their locks may be held.
///
/// # Safety
/// It must run in a new child.
pub unsafe fn start_afresh() {
    GENERATION.fetch_add(1, Relaxed);
}

/// A static that begins again from its default in a forked child.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        PerProcess(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// The value, if this process has made it. It never allocates, so a fork handler may call it.
    pub fn peek(&self) -> Option<&T> {
        // SAFETY: a value that was once stored is never freed. Acquire: pairs with `get`.
        let (born, value) = unsafe { self.0.load(Acquire).as_ref() }?;
        (*born == generation()).then_some(value)
    }

    pub fn get(&self) -> &T {
        loop {
            let current = self.0.load(Acquire);
            if let Some(value) = self.peek() {
                return value;
            }
            let fresh = Box::into_raw(Box::new((generation(), T::default())));
            // Release: the value is built before it is shared.
            let _ = self.0.compare_exchange(current, fresh, AcqRel, Acquire);
        }
    }
}
