//! Fork handlers, registered first so that they run inside all others. Those may wait for a thread
//! that is in a verb, and so must not find the provider's locks held.

use crate::cm::link;
use crate::next;
use libc::{c_int, c_void};
use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

struct Handlers {
    prepare: extern "C" fn(),
    parent: extern "C" fn(),
    child: extern "C" fn(),
}

static PROVIDER: OnceLock<Handlers> = OnceLock::new();

thread_local! {
    /// The provider's handlers are noted here because it may be loaded in the middle of a fork.
    static PREPARED: Cell<Option<&'static Handlers>> = const { Cell::new(None) };
}

#[unsafe(no_mangle)]
extern "C" fn softhca_preload_atfork(
    prepare: extern "C" fn(),
    parent: extern "C" fn(),
    child: extern "C" fn(),
) {
    let _ = PROVIDER.set(Handlers { prepare, parent, child });
}

extern "C" fn prepare() {
    PREPARED.set(PROVIDER.get().inspect(|provider| (provider.prepare)()));
}

extern "C" fn parent() {
    PREPARED.take().inspect(|provider| (provider.parent)());
}

extern "C" fn child() {
    PREPARED.take().inspect(|provider| (provider.child)());
    crate::main_thread::follow();
    // SAFETY: this is a new child.
    unsafe { link::start_afresh() };
}

type Handler = Option<unsafe extern "C" fn()>;

/// Registers ours before any others. libc then runs them closest to the fork.
extern "C" fn register_ours() {
    // Not a `Once`: libc may allocate here, and an allocator may register handlers as it starts.
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Relaxed) {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { __register_atfork(Some(prepare), Some(parent), Some(child), null_mut()) };
    }
}

/// What `pthread_atfork` calls, perhaps from a constructor that runs before ours.
#[unsafe(no_mangle)]
unsafe extern "C" fn __register_atfork(
    prepare: Handler,
    parent: Handler,
    child: Handler,
    library: *mut c_void,
) -> c_int {
    register_ours();
    // SAFETY: the caller's arguments are passed on unchanged.
    unsafe {
        next!(__register_atfork: fn(Handler, Handler, Handler, *mut c_void) -> c_int)
            .map_or(libc::ENOSYS, |real| real(prepare, parent, child, library))
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = register_ours;
