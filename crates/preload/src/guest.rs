//! Keeps the device within reach of a process that gives up root: see `softhca_control::guest`.

use crate::next::hooks;
use crate::{PROVIDER, errno, paths};
use libc::{c_int, uid_t};
use softhca_control::guest;
use softhca_os::signals;
use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;

/// Call it before the effective user becomes `user`.
fn prepare(user: uid_t) {
    const UNCHANGED: uid_t = uid_t::MAX;
    let leaves_root = !matches!(user, 0 | UNCHANGED) && rustix::process::geteuid().is_root();
    if let Some(dir) = paths::fabric_dir().filter(|_| leaves_root) {
        let (saved, _uncancellable) = (*errno(), signals::defer_cancellation());
        // The program may never want the device. If it does, it is told why there is none.
        let _ = guest::invite(dir);
        *errno() = saved;
    }
}

/// Loads the provider for a guest's libibverbs, which then has no need to.
pub fn load_provider() {
    let file = PROVIDER.get().is_none().then(guest::provider).flatten();
    if let Some(Ok(file)) = file.map(|file| CString::new(file.into_os_string().into_vec())) {
        // SAFETY: the path is a C string, and libibverbs would load the library at this point too.
        unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW) };
    }
}

hooks! {
    [setuid, seteuid] (user: uid_t) -> c_int = |real| { prepare(user); real(user) };
    [setreuid] (first: uid_t, user: uid_t) -> c_int = |real| { prepare(user); real(first, user) };
    [setresuid] (first: uid_t, user: uid_t, saved: uid_t) -> c_int =
        |real| { prepare(user); real(first, user, saved) };
}
