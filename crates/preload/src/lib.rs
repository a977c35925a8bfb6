//! Stands in for the kernel's RDMA interfaces by interposing a few libc functions.
//!
//! It hooks libc and not `ibv_*`, because many programs reach libibverbs through `dlopen`. A hook
//! passes every call on, without calling malloc. Hooks are
//! "C-unwind" and own nothing where they wait, so that thread cancellation can pass through them.

mod cm;
mod efadv;
mod fork;
mod forwarded;
mod guest;
mod interrupted;
mod main_thread;
mod malloc;
mod mappings;
mod netlink;
mod next;
mod paths;
mod stat;

use libc::{c_int, c_void};
use next::next;
use softhca_control::hooks::{ACCEPTED, Hooks, Seen, TAKEN, WRONG_VERSION};
use softhca_types::VERSION;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

static PROVIDER: OnceLock<&Hooks> = OnceLock::new();
static SEEN: Seen =
    Seen { lasting_advice: AtomicBool::new(false), userfaultfd: AtomicBool::new(false) };

fn errno() -> &'static mut c_int {
    // SAFETY: libc gives each thread its own errno, and callers use the reference at once.
    unsafe { &mut *libc::__errno_location() }
}

fn fail<T>(code: c_int, result: T) -> T {
    *errno() = code;
    result
}

#[unsafe(no_mangle)]
extern "C" fn softhca_preload_register(hooks: &'static Hooks) -> c_int {
    if hooks.version != VERSION {
        return WRONG_VERSION;
    }
    PROVIDER.set(hooks).map_or(TAKEN, |()| ACCEPTED)
}

#[unsafe(no_mangle)]
extern "C" fn softhca_preload_seen() -> &'static Seen {
    &SEEN
}

/// librdmacm writes all its commands straight to the kernel, and libibverbs some. Their
/// descriptors are read-only here, so only writes that have already failed need a second look.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn write(fd: c_int, data: *const c_void, len: usize) -> isize {
    // SAFETY: the caller's arguments are passed on unchanged.
    unsafe {
        let Some(real) = next!(write: fn(c_int, *const c_void, usize) -> isize) else {
            return fail(libc::ENOSYS, -1);
        };
        let saved = *errno();
        let result = interrupted::transfer(
            len,
            || true,
            |done| real(fd, data.wrapping_byte_add(done), len - done),
        );
        if result != -1 || *errno() != libc::EBADF {
            return result;
        }
        match (cm::channel(fd), PROVIDER.get()) {
            (Some(channel), _) => {
                *errno() = saved;
                cm::write(fd, channel, data, len)
            }
            (None, Some(provider)) => (provider.command)(fd, data, len),
            (None, None) => result,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(addr: *mut c_void, len: usize, advice: c_int) -> c_int {
    use libc::{MADV_DONTDUMP, MADV_DONTFORK, MADV_HUGEPAGE, MADV_NOHUGEPAGE};
    use libc::{MADV_MERGEABLE, MADV_WIPEONFORK};
    if let MADV_DONTFORK | MADV_DONTDUMP | MADV_HUGEPAGE | MADV_NOHUGEPAGE | MADV_MERGEABLE
    | MADV_WIPEONFORK = advice
    {
        SEEN.lasting_advice.store(true, SeqCst);
    }
    // SAFETY: the caller's arguments are passed on unchanged.
    unsafe {
        match (next!(madvise: fn(*mut c_void, usize, c_int) -> c_int), PROVIDER.get()) {
            (Some(real), Some(provider)) => (provider.madvise)(addr, len, advice, real),
            (Some(real), None) => real(addr, len, advice),
            (None, _) => fail(libc::ENOSYS, -1),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlockall(flags: c_int) -> c_int {
    // SAFETY: the call takes a plain number.
    unsafe {
        match (next!(mlockall: fn(c_int) -> c_int), PROVIDER.get()) {
            (Some(real), Some(provider)) => (provider.mlockall)(flags, real),
            (Some(real), None) => real(flags),
            (None, _) => fail(libc::ENOSYS, -1),
        }
    }
}
