//! Ends the process when the program's last thread has ended, which libc does not while ours run.
//!
//! That cannot have happened while the main thread lives, or one that started a thread of ours, and
//! we hear when those end. Only from then on does a watcher count the threads.

use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;
use softhca_control::hooks::MainLives;
use softhca_os::fork::{PerProcess, generation};
use softhca_os::signals::Blocked;
use softhca_os::{signals, thread_key};
use softhca_types::{Result, require};
use std::ffi::c_void;
use std::ptr::{null, null_mut, without_provenance};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Set once the preload has taken our hooks.
pub static MAIN_LIVES: OnceLock<MainLives> = OnceLock::new();
static THREADS: PerProcess<(Mutex<Threads>, Condvar)> = PerProcess::new();

#[derive(Default)]
struct Threads {
    ours: usize,
    /// The program's threads whose end we will hear of, but for the main one.
    followed: usize,
    has_watcher: bool,
}

impl Threads {
    fn need_watching(&self) -> bool {
        self.ours > 0 && self.followed == 0 && !MAIN_LIVES.get().is_some_and(|lives| lives())
    }

    /// Whether all that is left is ours, the watcher, and the main thread's zombie.
    fn are_all_ours(&self) -> bool {
        // The link goes with the main thread. A folder has two links of its own.
        rustix::fs::readlinkat_raw(rustix::fs::CWD, c"/proc/self/cwd", &mut [0u8])
            == Err(Errno::NOENT)
            && rustix::fs::stat(c"/proc/self/task")
                .is_ok_and(|tasks| tasks.st_nlink as usize == 2 + self.ours + 2)
    }
}

/// Held by a thread of ours while it runs.
pub struct OwnThread(());

pub fn own_thread() -> OwnThread {
    THREADS.get().0.lock().ours += 1;
    OwnThread(())
}

impl Drop for OwnThread {
    fn drop(&mut self) {
        let (threads, changed) = THREADS.get();
        threads.lock().ours -= 1;
        changed.notify_one();
    }
}

/// For a thread of the program that starts one of ours.
pub fn follow_caller() -> Result<()> {
    // A forked child inherits the value, but not the count.
    let mark = || without_provenance::<c_void>(generation() as usize + 1);
    unsafe extern "C" fn ended(mark: *mut c_void) {
        if mark.addr() == generation() as usize + 1 {
            THREADS.get().0.lock().followed -= 1;
            review();
        }
    }
    static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| thread_key(Some(ended)));
    let key = KEY.ok_or(Errno::AGAIN)?;
    // SAFETY: the key is ours.
    unsafe {
        if libc::pthread_getspecific(key).cast_const() != mark() {
            require(libc::pthread_setspecific(key, mark()) == 0, Errno::NOMEM)?;
            THREADS.get().0.lock().followed += 1;
        }
    }
    Ok(())
}

/// Runs on a thread of the program that is ending.
pub extern "C" fn review() {
    let Some(mut threads) = THREADS.peek().map(|(threads, _)| threads.lock()) else { return };
    if threads.has_watcher || !threads.need_watching() {
        return;
    }
    let blocked = signals::block();
    let (mask, mut watcher) = (Box::into_raw(Box::new(blocked.clone())), 0);
    // SAFETY: `watch` takes over the box. Exit handlers get a stack of the program's usual size.
    unsafe {
        threads.has_watcher = libc::pthread_create(&mut watcher, null(), watch, mask.cast()) == 0;
        if threads.has_watcher {
            libc::pthread_detach(watcher);
        } else {
            drop(Box::from_raw(mask));
            softhca_control::debug::process_log().print(
                "cannot start a thread: the process must call exit or close the device to end",
            );
        }
    }
}

extern "C" fn watch(mask: *mut c_void) -> *mut c_void {
    // SAFETY: `review` made the box.
    let mask = std::mem::ManuallyDrop::new(*unsafe { Box::from_raw(mask.cast::<Blocked>()) });
    let (threads, changed) = THREADS.get();
    let (mut threads, mut pause) = (threads.lock(), Duration::from_millis(1));
    while threads.need_watching() {
        if threads.are_all_ours() {
            // This is now the program's last thread, and exit handlers may use the device.
            drop((threads, std::mem::ManuallyDrop::into_inner(mask)));
            // SAFETY: it is what libc does for a last thread.
            unsafe { libc::exit(0) };
        }
        changed.wait_for(&mut threads, pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
    threads.has_watcher = false;
    null_mut()
}
