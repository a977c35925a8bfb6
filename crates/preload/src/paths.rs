//! Sends RDMA paths under /dev and /sys to the fabric's own files.

use crate::{cm, errno, fail, next};
use libc::{c_char, c_int, c_uint, c_void};
use softhca_control::fabric::{SYSFS, check_private};
use std::ffi::{CStr, OsStr};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;

pub type Path = *const c_char;
type Buffer = [MaybeUninit<u8>; 1024];

pub fn fabric() -> Option<&'static [u8]> {
    // SAFETY: getenv returns null or a C string that stays valid while we use it.
    unsafe {
        let dir = libc::getenv(c"SOFTHCA_DIR".as_ptr());
        (!dir.is_null()).then(|| CStr::from_ptr(dir).to_bytes()).filter(|dir| !dir.is_empty())
    }
}

/// The path in the fabric's sysfs tree that `parts` spell.
fn in_tree(parts: [&[u8]; 2], buffer: &mut Buffer) -> Option<Path> {
    let mut room = buffer.iter_mut();
    for part in [fabric()?, b"/", SYSFS.as_bytes(), parts[0], parts[1], b"\0"] {
        for &byte in part {
            room.next()?.write(byte);
        }
    }
    Some(buffer.as_ptr().cast())
}

/// Our devices are folders in the tree; real ones are links.
fn is_folder(path: Path) -> bool {
    let saved = *errno();
    let mut found = MaybeUninit::<libc::stat>::uninit();
    let (here, flags) = (libc::AT_FDCWD, libc::AT_SYMLINK_NOFOLLOW);
    // SAFETY: `path` is a C string, and `found` is read only after the kernel has filled it.
    let folder = unsafe {
        libc::syscall(libc::SYS_newfstatat, here, path, found.as_mut_ptr(), flags) == 0
            && found.assume_init().st_mode & libc::S_IFMT == libc::S_IFDIR
    };
    fail(saved, folder)
}

/// Variables can outlive the runtime folder, and another user can then put one in its place. If
/// libibverbs found a device there, it would load that user's drivers.
fn is_planted(dir: &[u8]) -> bool {
    let dir = std::path::Path::new(OsStr::from_bytes(dir));
    let checked = dir.parent().into_iter().chain([dir]).try_for_each(check_private);
    checked.inspect_err(|error| cm::say(format_args!("{error}"))).is_err()
}

fn redirect(path: &[u8], buffer: &mut Buffer) -> Option<Path> {
    if let Some(dir) = path.strip_suffix(b"/sys/class/infiniband_verbs")
        && Some(dir) == fabric()
    {
        if let Some(provider) = crate::PROVIDER.get() {
            (provider.listing)();
        }
        return is_planted(dir).then_some(c"".as_ptr());
    }
    if path == b"/dev/userfaultfd" {
        crate::SEEN.userfaultfd.store(true, std::sync::atomic::Ordering::SeqCst);
    }
    if path == cm::DEVICE {
        return fabric().map(|_| c"/dev/null".as_ptr());
    }
    if let Some(name) = path.strip_prefix(b"/dev/infiniband/") {
        let entry = in_tree([b"/class/infiniband_verbs/", name], buffer)?;
        return (name.starts_with(b"uverbs") && is_folder(entry)).then_some(c"/dev/null".as_ptr());
    }
    let rest = path.strip_prefix(b"/sys/class/")?;
    match rest.split(|&byte| byte == b'/').next()? {
        b"infiniband" | b"infiniband_verbs" => in_tree([b"/class/", rest], buffer),
        _ => None,
    }
}

/// The path to use in place of `path`, which may be written to `buffer`.
///
/// # Safety
/// `path` is null or a C string.
pub unsafe fn redirected(path: Path, buffer: &mut Buffer) -> Path {
    // SAFETY: the caller's promise.
    let bytes = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
    bytes.and_then(|bytes| redirect(bytes, buffer)).unwrap_or(path)
}

/// Hooks functions that take a path: `[names] (arguments before; after) -> result = failure`.
/// `opens flags` after the arguments marks those that can open the connection manager's device.
///
/// The mode of the variadic `open` calls is declared as a plain argument, which is passed the same
/// way on 64-bit Linux.
macro_rules! path_hooks {
    ($([$($name:ident),+] $signature:tt -> $result:ty = $failure:expr;)*) => {
        $($(path_hooks!(@one $name $signature -> $result = $failure);)+)*
    };
    (@one $name:ident($($before:ident: $b:ty),*; $($after:ident: $a:ty),* $(; opens $flags:ident)?) -> $result:ty = $failure:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($before: $b,)* path: Path, $($after: $a),*) -> $result {
            let mut buffer = [MaybeUninit::uninit(); _];
            // SAFETY: a path is null or a C string; the other arguments are passed on unchanged.
            unsafe {
                $(if !path.is_null() && CStr::from_ptr(path).to_bytes() == cm::DEVICE && fabric().is_some() {
                    return cm::open($flags);
                })?
                let path = redirected(path, &mut buffer);
                match next!($name: fn($($b,)* Path $(, $a)*) -> $result) {
                    Some(real) => real($($before,)* path, $($after),*),
                    None => fail(libc::ENOSYS, $failure),
                }
            }
        }
    };
}

path_hooks! {
    [open, open64] (; flags: c_int, mode: c_uint; opens flags) -> c_int = -1;
    [openat, openat64] (dir: c_int; flags: c_int, mode: c_uint; opens flags) -> c_int = -1;
    [__open_2, __open64_2] (; flags: c_int; opens flags) -> c_int = -1;
    [access, eaccess, euidaccess] (; mode: c_int) -> c_int = -1;
    [faccessat] (dir: c_int; mode: c_int, flags: c_int) -> c_int = -1;
    [fopen, fopen64] (; mode: Path) -> *mut c_void = null_mut();
    [opendir] (;) -> *mut c_void = null_mut();
    [statx] (dir: c_int; flags: c_int, mask: c_uint, found: *mut c_void) -> c_int = -1;
    [readlink] (; target: *mut c_char, len: usize) -> isize = -1;
    [realpath] (; resolved: *mut c_char) -> *mut c_char = null_mut();
    [__realpath_chk] (; resolved: *mut c_char, len: usize) -> *mut c_char = null_mut();
}
