//! Lets a forked child drop what it inherited and start afresh.

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

static GENERATION: AtomicU32 = AtomicU32::new(0);
/// Our descriptors, with their inodes.
static DESCRIPTORS: PerProcess<Mutex<FxHashMap<RawFd, u64>>> = PerProcess::new();

/// How many forks lie between the process that loaded us and this one.
#[inline]
pub fn generation() -> u32 {
    // Relaxed: it only changes while the process has one thread.
    GENERATION.load(Relaxed)
}

/// Runs in a new child. Inherited objects are leaked, because their locks may be held.
pub fn start_afresh() {
    if let Some(descriptors) = DESCRIPTORS.get().try_lock() {
        for (&fd, &inode) in descriptors.iter() {
            // SAFETY: the inode shows that the program has not reused the number, and the
            // descriptor's owner is never dropped in this process.
            unsafe {
                if rustix::fs::fstat(BorrowedFd::borrow_raw(fd))
                    .is_ok_and(|found| found.st_ino == inode)
                {
                    rustix::io::close(fd);
                }
            }
        }
    }
    GENERATION.fetch_add(1, Relaxed);
}

/// A static that begins again from its default in a forked child.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        PerProcess(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> &T {
        loop {
            // Acquire and release: the value is built before it is shared.
            let current = self.0.load(Acquire);
            // SAFETY: a value that was once stored is never freed.
            if let Some((born, value)) = unsafe { current.as_ref() }
                && *born == generation()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((generation(), T::default())));
            let _ = self.0.compare_exchange(current, fresh, AcqRel, Acquire);
        }
    }
}

/// A descriptor that forked children close.
pub struct Uninherited<T: AsFd>(T);

impl<T: AsFd> Uninherited<T> {
    pub fn new(owner: T) -> Self {
        if let Ok(found) = rustix::fs::fstat(&owner) {
            DESCRIPTORS.get().lock().insert(owner.as_fd().as_raw_fd(), found.st_ino);
        }
        Uninherited(owner)
    }

    pub fn get_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: AsFd> AsFd for Uninherited<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        DESCRIPTORS.get().lock().remove(&self.as_fd().as_raw_fd());
    }
}
