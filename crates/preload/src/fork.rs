//! Fork handlers, registered when the library loads so that they run inside the program's own.

use crate::cm::link::{self, Link};
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::{MutexGuard, OnceLock};

struct Handlers {
    prepare: extern "C" fn(),
    parent: extern "C" fn(),
    child: extern "C" fn(),
}

/// The provider's handlers are noted here because it may be loaded in the middle of a fork.
type Prepared = (MutexGuard<'static, Link>, Option<&'static Handlers>);

static PROVIDER: OnceLock<Handlers> = OnceLock::new();

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<Prepared>>> = const { Cell::new(None) };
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
    let provider = PROVIDER.get();
    FORKING.set(Some(ManuallyDrop::new((link::lock(), provider))));
    provider.inspect(|provider| (provider.prepare)());
}

extern "C" fn parent() {
    if let Some((_link, Some(provider))) = FORKING.take().map(ManuallyDrop::into_inner) {
        (provider.parent)();
    }
}

extern "C" fn child() {
    if let Some((mut link, provider)) = FORKING.take().map(ManuallyDrop::into_inner) {
        provider.inspect(|provider| (provider.child)());
        link.close();
    }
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
