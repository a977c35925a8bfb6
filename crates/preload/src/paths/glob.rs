//! `glob` reads folders without calling any function that we can hook, unless it is handed some.
//!
//! It has two versions, and both are defined here: the newer calls a function that programs built
//! for the older do not set.

use super::{Path, resolve};
use crate::next::next;
use libc::{GLOB_ALTDIRFUNC, c_char, c_int, c_void};
use std::ffi::CStr;

/// `glob_t`, whose functions the libc crate hides.
#[repr(C)]
struct Found {
    count: usize,
    paths: *mut *mut c_char,
    offset: usize,
    flags: c_int,
    /// `closedir`, `readdir`, `opendir`, `lstat` and `stat`.
    functions: [*const c_void; 5],
}

const LSTAT: usize = 3;
const STAT: usize = 4;

type Glob = unsafe extern "C-unwind" fn(Path, c_int, *mut c_void, *mut Found) -> c_int;

fn may_concern_us(pattern: &CStr) -> bool {
    let in_folder = |start: &[u8]| [&b"/sys"[..], b"/dev"].iter().any(|top| start.starts_with(top));
    let starts_there = || {
        resolve::path_of(libc::AT_FDCWD).is_some_and(|here| {
            &*here == b"/" || in_folder(&here) || resolve::shown(&here).is_some()
        })
    };
    let bytes = pattern.to_bytes();
    super::fabric().is_some()
        && (resolve::is_marked(pattern)
            || in_folder(bytes)
            || !bytes.starts_with(b"/") && starts_there())
}

/// # Safety
/// As for `glob`.
unsafe fn search(
    real: Option<Glob>,
    (pattern, flags, on_error, found): (Path, c_int, *mut c_void, *mut Found),
    is_old: bool,
) -> c_int {
    let Some(real) = real else { return libc::GLOB_ABORTED };
    // SAFETY: the caller's promise. Its functions are put back as they were, set or not.
    unsafe {
        if found.is_null() || pattern.is_null() {
            return real(pattern, flags, on_error, found);
        }
        let functions = (&raw mut (*found).functions).cast::<std::mem::MaybeUninit<_>>();
        let theirs = functions.read();
        if flags & GLOB_ALTDIRFUNC == 0 {
            if !is_old && !may_concern_us(CStr::from_ptr(pattern)) {
                return real(pattern, flags, on_error, found);
            }
            use {super::listing as dir, crate::stat};
            (*found).functions = [
                dir::closedir as _,
                dir::readdir as _,
                dir::opendir as _,
                stat::lstat as _,
                stat::stat as _,
            ];
        }
        if is_old {
            (*found).functions[LSTAT] = (*found).functions[STAT];
        }
        let result = real(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
        functions.write(theirs as std::mem::MaybeUninit<[*const c_void; 5]>);
        if result == 0 {
            (*found).flags &= flags | !GLOB_ALTDIRFUNC;
        }
        result
    }
}

macro_rules! versions {
    ($($name:ident: $hook:ident, $is_old:literal, $version:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $hook(pattern: Path, flags: c_int, on_error: *mut c_void, found: *mut Found) -> c_int {
            // SAFETY: the caller's arguments are passed on.
            unsafe {
                let real = next!($name: fn(Path, c_int, *mut c_void, *mut Found) -> c_int);
                search(real, (pattern, flags, on_error, found), $is_old)
            }
        }
        std::arch::global_asm!(concat!(".symver ", stringify!($hook), ", ", stringify!($name), $version));
    )*};
}

versions! {
    glob: softhca_glob, false, "@@GLIBC_2.27";
    glob64: softhca_glob64, false, "@@GLIBC_2.27";
    glob: softhca_old_glob, true, concat!("@", env!("FIRST_GLIBC"));
    glob64: softhca_old_glob64, true, concat!("@", env!("FIRST_GLIBC"));
}
