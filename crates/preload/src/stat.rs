//! The `stat` family. Before 2.33, glibc has only `__xstat` and its kin, which take the version of
//! the structure first. Programs built against such a release go on calling those.

use crate::paths::{Path, redirected};
use crate::{cm, fail, next};
use libc::c_int;

type Found = *mut libc::stat;

/// `_STAT_VER`.
const VERSION: c_int =
    cfg!(any(target_arch = "x86_64", target_arch = "powerpc64", target_arch = "s390x")) as c_int;

/// Hooks pairs of names: `[new or old] (arguments; which is a path, from where) fills which,
/// of which descriptor`.
macro_rules! stat_hooks {
    ($([$($new:ident or $old:ident),+] $signature:tt fills $found:ident of $fd:expr;)*) => {
        $($(stat_hooks!(@pair $new $old $signature $found ($fd));)+)*
    };
    (@pair $new:ident $old:ident ($($argument:ident: $type:ty),+ $(; $path:ident from $dir:expr)?) $found:ident $fd:tt) => {
        stat_hooks!(@one $new ($($argument: $type),+ $(; $path from $dir)?) $found $fd, $old(VERSION, $($argument),+));
        stat_hooks!(@one $old (version: c_int, $($argument: $type),+ $(; $path from $dir)?) $found $fd, fail(libc::ENOSYS, -1));
    };
    (@one $name:ident ($($argument:ident: $type:ty),+ $(; $path:ident from $dir:expr)?) $found:ident $fd:expr, $if_missing:expr) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),+) -> c_int {
            // SAFETY: the caller's arguments are passed on, and success fills the structure.
            unsafe {
                let Some(real) = next!($name: fn($($type),+) -> c_int) else { return $if_missing };
                $(let mut buffer = None;
                let $path = redirected($dir, $path, &mut buffer);)?
                let result = real($($argument),+);
                // librdmacm insists on a character device.
                if result == 0 && cm::is_channel($fd, (*$found).st_mode) {
                    (*$found).st_mode = libc::S_IFCHR | 0o666;
                }
                result
            }
        }
    };
}

stat_hooks! {
    [stat or __xstat, stat64 or __xstat64, lstat or __lxstat, lstat64 or __lxstat64]
        (path: Path, found: Found; path from libc::AT_FDCWD) fills found of -1;
    [fstatat or __fxstatat, fstatat64 or __fxstatat64]
        (dir: c_int, path: Path, found: Found, flags: c_int; path from dir) fills found of dir;
    [fstat or __fxstat, fstat64 or __fxstat64] (fd: c_int, found: Found) fills found of fd;
}
