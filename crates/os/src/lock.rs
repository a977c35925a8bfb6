//! The lock of the data path: a mutex that costs no atomic instruction while one thread uses it.
//!
//! The first thread to take it many times in a row becomes its home. That thread then enters by
//! setting a flag. Any other thread takes the real mutex, withdraws the privilege and issues a
//! `membarrier`, which stands in for the fence that the home thread left out.

use crate::atomic::heavy_barrier;
use crate::wait_until;
use parking_lot::lock_api::{self, GuardNoSend, RawMutex};
use rustix::thread::{MembarrierCommand, futex, membarrier};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, compiler_fence};
use std::time::Duration;

pub type Lock<T> = lock_api::Mutex<Biased, T>;
pub type Guard<'a, T> = lock_api::MutexGuard<'a, Biased, T>;

/// How many turns in a row earn the privilege.
const STREAK: u32 = 256;
static HAVE_BARRIER: AtomicBool = AtomicBool::new(false);

/// Turns the privilege on. Registering is quickest while the process has one thread.
pub fn enable_bias() {
    HAVE_BARRIER.store(membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(), Relaxed);
}

/// A lock that excludes nothing if the program has promised to make one call at a time.
///
/// # Safety
/// With `single_threaded`, it must never be locked while it is locked.
pub unsafe fn unless_single_threaded<T>(single_threaded: bool, value: T) -> Lock<T> {
    Lock::from_raw(
        Biased { skip: single_threaded, away: single_threaded.into(), ..Biased::INIT },
        value,
    )
}

#[inline]
fn this_thread() -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI keeps the thread pointer at fs:0.
    unsafe {
        let pointer;
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, readonly, preserves_flags));
        pointer
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::pthread_self() as usize
    }
}

pub struct Biased {
    /// The home thread while it has the privilege, else 0.
    privileged: AtomicUsize,
    /// Set once, so that only one thread ever writes `inside`.
    home: AtomicUsize,
    inside: AtomicBool,
    skip: bool,
    /// Whether the lock is held through the mutex, or skipped. Only its holder looks.
    away: AtomicBool,
    mutex: parking_lot::RawMutex,
    // Guarded by `mutex`.
    last: AtomicUsize,
    streak: AtomicU32,
}

impl Biased {
    #[inline(always)]
    fn enter_at_home(&self) -> bool {
        let me = this_thread();
        if self.privileged.load(Relaxed) != me || self.inside.load(Relaxed) {
            return false;
        }
        self.inside.store(true, Relaxed);
        // `withdraw` makes this a full fence when it matters.
        compiler_fence(SeqCst);
        if self.privileged.load(Relaxed) == me {
            return true;
        }
        // Release: a visitor that reads this store must see what our last turn wrote.
        self.inside.store(false, Release);
        false
    }

    /// With the mutex held: afterwards the home thread is either visibly inside or kept out.
    fn withdraw(&self) {
        if self.privileged.load(Relaxed) != 0 {
            self.privileged.store(0, SeqCst);
            if !heavy_barrier(MembarrierCommand::PrivateExpedited) {
                HAVE_BARRIER.store(false, Relaxed);
            }
        }
    }

    /// The privilege is granted here, on leaving, or its holder could enter a second time.
    #[cold]
    unsafe fn unlock_away(&self) {
        self.away.store(false, Relaxed);
        self.count_turn();
        // SAFETY: the caller holds the mutex.
        unsafe { self.mutex.unlock() };
    }

    fn count_turn(&self) {
        let me = this_thread();
        let streak = if self.last.load(Relaxed) == me { self.streak.load(Relaxed) + 1 } else { 1 };
        self.last.store(me, Relaxed);
        self.streak.store(streak % STREAK, Relaxed);
        let home = self.home.load(Relaxed);
        if streak == STREAK
            && (home == 0 || home == me)
            && HAVE_BARRIER.load(Relaxed)
            && !NEVER_HOME.get()
        {
            self.home.store(me, Relaxed);
            self.privileged.store(me, Relaxed);
        }
    }

    #[cold]
    fn lock_away(&self) {
        self.mutex.lock();
        self.withdraw();
        // Acquire: pairs with the home thread's unlock.
        wait_until(Duration::MAX, || !self.inside.load(Acquire));
        self.away.store(true, Relaxed);
    }

    #[cold]
    fn try_lock_away(&self) -> bool {
        if self.inside.load(Relaxed) || !self.mutex.try_lock() {
            return false;
        }
        self.withdraw();
        // Acquire: pairs with the home thread's unlock.
        if self.inside.load(Acquire) {
            // SAFETY: it was locked just above.
            unsafe { self.mutex.unlock() };
            return false;
        }
        self.away.store(true, Relaxed);
        true
    }
}

/// Locks that can be tried at the least cost.
pub trait AtHome<T> {
    /// `None` unless this thread has the privilege, or the lock excludes nothing.
    fn lock_at_home(&self) -> Option<HomeGuard<'_, T>>;
}

pub struct HomeGuard<'a, T>(&'a Lock<T>, std::marker::PhantomData<*mut T>);

impl<T> AtHome<T> for Lock<T> {
    #[inline(always)]
    fn lock_at_home(&self) -> Option<HomeGuard<'_, T>> {
        // SAFETY: the guard undoes the locking.
        let raw = unsafe { self.raw() };
        (raw.enter_at_home() || raw.skip).then(|| HomeGuard(self, std::marker::PhantomData))
    }
}

impl<T> std::ops::Deref for HomeGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.0.data_ptr() }
    }
}

impl<T> std::ops::DerefMut for HomeGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.0.data_ptr() }
    }
}

impl<T> Drop for HomeGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the unlocking. Release: as in `unlock`.
        unsafe { self.0.raw() }.inside.store(false, Release);
    }
}

thread_local! {
    /// Set on our own thread, which must leave the privilege to the program's.
    pub static NEVER_HOME: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

// SAFETY: the home thread and a holder of the mutex exclude each other as in Dekker's algorithm.
// With `skip`, the program's promise does.
unsafe impl RawMutex for Biased {
    const INIT: Biased = Biased {
        privileged: AtomicUsize::new(0),
        home: AtomicUsize::new(0),
        inside: AtomicBool::new(false),
        skip: false,
        away: AtomicBool::new(false),
        mutex: parking_lot::RawMutex::INIT,
        last: AtomicUsize::new(0),
        streak: AtomicU32::new(0),
    };

    type GuardMarker = GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.enter_at_home() && !self.skip {
            self.lock_away();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.enter_at_home() || self.skip || self.try_lock_away()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        if !self.away.load(Relaxed) {
            // Release: hands the data to whoever waits for `inside` to clear.
            self.inside.store(false, Release);
        } else if !self.skip {
            // SAFETY: the caller holds the lock, and not by the privilege.
            unsafe { self.unlock_away() };
        }
    }
}

/// A bare futex. Waiting for it touches no other memory, and a forked child can reset it.
pub struct StaticLock(AtomicU32);

pub struct StaticGuard(&'static StaticLock);

impl StaticLock {
    const FREE: u32 = 0;
    const HELD: u32 = 1;
    const WANTED: u32 = 2;

    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> StaticLock {
        StaticLock(AtomicU32::new(Self::FREE))
    }

    pub fn lock(&'static self) -> StaticGuard {
        // Acquire and release, as in any lock.
        if self.0.compare_exchange(Self::FREE, Self::HELD, Acquire, Relaxed).is_err() {
            while self.0.swap(Self::WANTED, Acquire) != Self::FREE {
                let _ = futex::wait(&self.0, futex::Flags::PRIVATE, Self::WANTED, None);
            }
        }
        StaticGuard(self)
    }

    /// Unlocks it without a guard: after a fork, or after the guard was forgotten.
    ///
    /// # Safety
    /// Its holder, if there is one, must have finished with it.
    pub unsafe fn release(&self) {
        if self.0.swap(Self::FREE, Release) == Self::WANTED {
            let _ = futex::wake(&self.0, futex::Flags::PRIVATE, 1);
        }
    }
}

impl Drop for StaticGuard {
    fn drop(&mut self) {
        // SAFETY: we hold it.
        unsafe { self.0.release() };
    }
}

/// A mutex for code that hooks and signal handlers may enter again. As for `StaticLock`, a forked
/// child can unlock it.
pub struct StaticMutex<T> {
    /// One instruction takes the lock and names its holder, so a handler cannot come between.
    holder: AtomicUsize,
    /// A futex: 1 if a thread may be waiting.
    is_wanted: AtomicU32,
    value: std::cell::UnsafeCell<T>,
}

// SAFETY: the value is only reached under the lock.
unsafe impl<T: Send> Sync for StaticMutex<T> {}

pub struct StaticMutexGuard<T: 'static>(&'static StaticMutex<T>, std::marker::PhantomData<*mut T>);

impl<T> StaticMutex<T> {
    pub const fn new(value: T) -> Self {
        let (holder, is_wanted) = (AtomicUsize::new(0), AtomicU32::new(0));
        StaticMutex { holder, is_wanted, value: std::cell::UnsafeCell::new(value) }
    }

    /// `None` if this thread holds it already.
    pub fn lock(&'static self) -> Option<StaticMutexGuard<T>> {
        self.lock_unless(|| false)
    }

    /// Also `None` once `is_hopeless`, which is asked now and then while it waits.
    pub fn lock_unless(
        &'static self,
        is_hopeless: impl Fn() -> bool,
    ) -> Option<StaticMutexGuard<T>> {
        const NAP: futex::Timespec = futex::Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        // Sequentially consistent: either the holder sees our wish, or we see that it has left.
        while let Err(holder) = self.holder.compare_exchange(0, this_thread(), SeqCst, SeqCst) {
            (holder != this_thread() && !is_hopeless()).then_some(())?;
            self.is_wanted.store(1, SeqCst);
            if self.holder.load(SeqCst) != 0 {
                let _ = futex::wait(&self.is_wanted, futex::Flags::PRIVATE, 1, Some(&NAP));
            }
        }
        Some(StaticMutexGuard(self, std::marker::PhantomData))
    }
}

impl<T> std::ops::Deref for StaticMutexGuard<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> std::ops::DerefMut for StaticMutexGuard<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for StaticMutexGuard<T> {
    fn drop(&mut self) {
        self.0.holder.store(0, SeqCst);
        if self.0.is_wanted.load(SeqCst) != 0 {
            self.0.is_wanted.store(0, SeqCst);
            let _ = futex::wake(&self.0.is_wanted, futex::Flags::PRIVATE, i32::MAX as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_visitor_never_overlaps_the_home_thread() {
        enable_bias();
        let (count, done) = (Lock::new(0u64), AtomicBool::new(false));
        let add = || {
            let mut count = count.lock();
            *count = std::hint::black_box(*count) + 1;
        };
        let at_home = std::thread::scope(|scope| {
            let home = scope.spawn(|| {
                (0..).take_while(|_| !done.load(Relaxed)).inspect(|_: &u64| add()).count()
            });
            for _ in 0..500 {
                std::thread::sleep(Duration::from_micros(50));
                add();
            }
            done.store(true, Relaxed);
            home.join().unwrap()
        });
        assert_eq!(*count.lock(), at_home as u64 + 500);
    }

    #[test]
    fn the_home_thread_cannot_enter_twice() {
        enable_bias();
        let lock = Lock::new(());
        for _ in 0..2 * STREAK {
            let _held = lock.lock();
            assert!(lock.try_lock().is_none());
        }
    }
}
