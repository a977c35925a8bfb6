//! Tells the preload's hooks which system calls a pause has cut short, so that they go on.

use crate::mapping::Mapping;
use rustix::io::Result;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicU64};

/// The kernel's PID_MAX_LIMIT.
const THREAD_IDS: usize = 1 << 22;
const SLOTS: usize = 1024;

#[repr(C)]
pub struct Marks {
    /// Odd during a pause.
    pub(super) epoch: AtomicU32,
    /// The tracer's id. The kernel clears it when that ends, before the threads run again.
    pub(super) tracer: AtomicU32,
    /// Whether a thread has been interrupted, and the tracer has yet to restart its call.
    pub(super) is_unrepaired: AtomicBool,
    /// Threads that are in a receive with MSG_WAITALL that a hook would finish. One that has lost
    /// its slot to another only puts a pause off.
    whole_receives: [AtomicI32; SLOTS],
    /// A bit for each thread whose call may have been cut short. A static would count against
    /// RLIMIT_MEMLOCK after `mlockall`.
    threads: AtomicPtr<[AtomicU64; THREAD_IDS / 64]>,
}

impl Marks {
    pub(super) const fn new() -> Marks {
        let (epoch, tracer, is_unrepaired) =
            (AtomicU32::new(0), AtomicU32::new(0), AtomicBool::new(false));
        Marks {
            epoch,
            tracer,
            is_unrepaired,
            whole_receives: [const { AtomicI32::new(0) }; SLOTS],
            threads: AtomicPtr::new(std::ptr::null_mut()),
        }
    }

    /// Call it before each pause.
    pub(super) fn prepare(&self) -> Result<()> {
        if self.threads.load(SeqCst).is_null() {
            let bits = ManuallyDrop::new(Mapping::anonymous(THREAD_IDS / 8)?);
            self.threads.store(bits.start().cast(), SeqCst);
        }
        Ok(())
    }

    /// Returns what the mark was.
    pub(super) fn set(&self, thread: i32, is_marked: bool) -> bool {
        // SAFETY: it is never unmapped.
        let Some(threads) = (unsafe { self.threads.load(SeqCst).as_ref() }) else { return false };
        let (word, bit) = (&threads[thread as usize % THREAD_IDS / 64], 1 << (thread % 64));
        bit & if is_marked { word.fetch_or(bit, SeqCst) } else { word.fetch_and(!bit, SeqCst) } != 0
    }

    pub(super) fn was_aborted(&self) -> bool {
        self.is_unrepaired.load(SeqCst) && self.tracer.load(SeqCst) == 0
    }

    /// Wraps a receive with MSG_WAITALL that goes on if it is cut short.
    pub fn finishing<T>(&self, receive: impl FnOnce() -> T) -> T {
        let thread = rustix::thread::gettid().as_raw_nonzero().get();
        let slot = &self.whole_receives[thread as usize % SLOTS];
        slot.store(thread, SeqCst);
        let result = receive();
        let _ = slot.compare_exchange(thread, 0, SeqCst, SeqCst);
        result
    }

    pub(super) fn is_finishing(&self, thread: i32) -> bool {
        self.whole_receives[thread as usize % SLOTS].load(SeqCst) == thread
    }

    /// Take it before a call.
    #[inline]
    pub fn epoch(&self) -> u32 {
        self.epoch.load(SeqCst)
    }

    /// Whether this thread's call, which began in `epoch`, may have moved less because of a pause.
    #[inline]
    pub fn has_cut_short(&self, epoch: u32) -> bool {
        (epoch % 2 == 1 || epoch != self.epoch())
            && self.set(rustix::thread::gettid().as_raw_nonzero().get(), false)
    }

    /// The same for its EINTR, which only a tracer that is killed leaves behind.
    pub fn has_interrupted(&self, epoch: u32) -> bool {
        self.was_aborted() && self.has_cut_short(epoch)
    }
}
