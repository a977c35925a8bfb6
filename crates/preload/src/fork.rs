//! Fork handlers, registered when the library loads so that they run inside the program's own.

use crate::cm::link;
use std::cell::Cell;
use std::sync::OnceLock;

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

#[used]
#[unsafe(link_section = ".init_array")]
static REGISTER: extern "C" fn() = {
    extern "C" fn register() {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) };
    }
    register
};
