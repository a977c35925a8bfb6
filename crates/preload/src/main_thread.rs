//! Tells the provider when the main thread calls `pthread_exit`. The provider cannot arrange that
//! itself, because any thread may load it.

use crate::PROVIDER;
use libc::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();
static LIVES: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
extern "C" fn softhca_preload_main_lives() -> bool {
    LIVES.load(SeqCst)
}

unsafe extern "C" fn ended(_: *mut c_void) {
    LIVES.store(false, SeqCst);
    PROVIDER.get().inspect(|provider| (provider.main_ended)());
}

/// Call it on the main thread, which in a new child is the one that forked.
pub fn follow() {
    // SAFETY: the key is ours. Any value but null has its destructor run.
    let set = |&key| unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) } == 0;
    LIVES.store(KEY.get().is_some_and(set), SeqCst);
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn start() {
        let mut key = 0;
        // SAFETY: the destructor is a function of this library, which is never unloaded.
        if unsafe { libc::pthread_key_create(&mut key, Some(ended)) } == 0 {
            KEY.get_or_init(|| key);
            follow();
        }
    }
    start
};
