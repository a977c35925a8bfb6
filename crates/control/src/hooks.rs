//! What the provider registers with the preload, which cannot look into a dlopened library.

use core::ffi::{CStr, c_int, c_void};
use core::sync::atomic::AtomicBool;
use softhca_types::Qpn;

#[repr(C)]
pub struct Hooks {
    pub version: u32,
    /// Offered each `write` that failed with EBADF. Returns what `write` should, setting errno.
    pub command: unsafe extern "C" fn(fd: c_int, request: *const c_void, len: usize) -> isize,
    /// Called when a libibverbs starts to list the devices.
    pub listing: extern "C" fn(),
    /// Wraps `madvise`, whose next definition comes last. It may be called from inside malloc.
    pub madvise: unsafe extern "C" fn(*mut c_void, usize, c_int, Madvise) -> c_int,
    /// Finishes what a NIC would have by now: packets that have arrived, acknowledgements that are
    /// owed, and the completions that another thread is writing for QP `qpn`, unless that is 0.
    /// It may be called from a signal handler.
    pub catch_up: extern "C" fn(qpn: Qpn),
    /// Wraps `mlockall` in the same way.
    pub mlockall: unsafe extern "C" fn(c_int, Mlockall) -> c_int,
    /// Runs on the main thread if that ends before the process does.
    pub main_ended: extern "C" fn(),
    /// Wraps a call that changes a range of addresses. It calls `call(data)` once, which says
    /// whether that has succeeded. It may be called from inside malloc.
    pub change:
        unsafe extern "C" fn(Change, start: usize, len: usize, call: Call, data: *mut c_void),
    /// Wraps `mremap`, as `madvise` is wrapped.
    pub mremap: unsafe extern "C" fn(usize, usize, usize, c_int, usize, Mremap) -> isize,
    pub is_registered: extern "C" fn(start: usize, len: usize) -> bool,
    pub marks: &'static softhca_os::pause::Marks,
    pub efadv: &'static crate::efadv::Efadv,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub enum Change {
    /// The pages will go.
    Unmap,
    /// They will go if the call succeeds.
    Replace,
    /// Some may go, or have gone.
    MayUnmap,
    /// With the PROT_ flags.
    Protect(u32),
}

pub type Call = unsafe extern "C" fn(data: *mut c_void) -> bool;
pub type Mremap = unsafe extern "C-unwind" fn(usize, usize, usize, c_int, usize) -> isize;

pub type Madvise = unsafe extern "C-unwind" fn(*mut c_void, usize, c_int) -> c_int;
pub type Mlockall = unsafe extern "C-unwind" fn(c_int) -> c_int;

pub const ACCEPTED: c_int = 0;
/// Another copy of the provider came first.
pub const TAKEN: c_int = 1;
pub const WRONG_VERSION: c_int = 2;

pub type Register = extern "C" fn(hooks: &'static Hooks) -> c_int;
pub const REGISTER: &CStr = c"softhca_preload_register";

/// What the program has ever done, even before the provider was loaded.
#[repr(C)]
pub struct Seen {
    /// Advice that stays with a mapping as a flag.
    pub lasting_advice: AtomicBool,
    pub userfaultfd: AtomicBool,
}

pub type GetSeen = extern "C" fn() -> &'static Seen;
pub const GET_SEEN: &CStr = c"softhca_preload_seen";

/// Whether `main_ended` is still to come.
pub type MainLives = extern "C" fn() -> bool;
pub const MAIN_LIVES: &CStr = c"softhca_preload_main_lives";

/// Installs fork handlers that run inside all of the program's: before a fork, in the parent, in
/// the child.
pub type AtFork = extern "C" fn(extern "C" fn(), extern "C" fn(), extern "C" fn());
pub const AT_FORK: &CStr = c"softhca_preload_atfork";
