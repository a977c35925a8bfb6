//! Shows the fabric's view (`softhca_control::view`) under /sys and /dev, to every function of libc
//! that looks at a path.

mod glob;
mod listing;
mod live;
mod resolve;
mod walk;
mod working_folder;

use crate::next::hooks;
use crate::{cm, fail, guest};
use libc::{AT_FDCWD, c_char, c_int, c_uint, c_void};
use resolve::{Text, backing, locate};
use softhca_control::fabric::check_private;
use softhca_control::view::is_own;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;

pub type Path = *const c_char;
type Pointer = *mut c_void;
/// Room for a path. It needs no dropping, so a thread can be cancelled while it has one.
type Buffer = Option<Text>;

pub fn fabric() -> Option<&'static [u8]> {
    // SAFETY: getenv returns null or a C string that stays valid while we use it.
    unsafe {
        let dir = libc::getenv(c"SOFTHCA_DIR".as_ptr());
        (!dir.is_null()).then(|| CStr::from_ptr(dir).to_bytes()).filter(|dir| !dir.is_empty())
    }
}

pub fn fabric_dir() -> Option<&'static std::path::Path> {
    fabric().map(|dir| OsStr::from_bytes(dir).as_ref())
}

fn is_guest() -> bool {
    fabric_dir().and_then(softhca_control::guest::entrance).is_some()
}

/// Variables can outlive the runtime folder, and another user can then put one in its place. If
/// libibverbs found a device there, it would load that user's drivers.
fn is_planted(dir: &std::path::Path) -> bool {
    let checked = dir.parent().into_iter().chain([dir]).try_for_each(check_private);
    checked.inspect_err(|error| cm::say(format_args!("{error}"))).is_err()
}

/// Readies the provider for a libibverbs that starts to list the devices, and says whether it may.
#[cold]
fn may_list_devices() -> bool {
    let is_guest = is_guest();
    is_guest.then(guest::load_provider);
    crate::PROVIDER.get().inspect(|provider| (provider.listing)());
    is_guest || !fabric_dir().is_some_and(is_planted)
}

/// `None` for an ordinary path, at the cost of little stack and no system call.
///
/// # Safety
/// `path` is null or a C string.
#[inline(never)]
unsafe fn suspect<'a>(dir: c_int, path: Path) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    if path == c"/dev/userfaultfd" {
        crate::SEEN.userfaultfd.store(true, std::sync::atomic::Ordering::SeqCst);
    }
    resolve::may_go_astray(dir, path).then_some(path)
}

/// The path that the program means, if that needs our help. One by way of SYSFS_PATH does when it
/// is a guest's, or a counter's.
fn meant(dir: c_int, path: &CStr) -> Option<Text> {
    let in_fabric =
        || path.to_bytes().strip_prefix(fabric()?).filter(|it| it.starts_with(b"/sys/"));
    match resolve::contains(path, c"/sys/class/").then(in_fabric).flatten() {
        Some(rest) if is_own(rest) && (live::is_counter(rest) || is_guest()) => Text::of(&[rest]),
        Some(_) => None,
        None => locate(dir, path),
    }
}

fn keep(file: Option<Text>, buffer: &mut Buffer) -> Option<Path> {
    Some(buffer.insert(file?).as_c_str().as_ptr())
}

/// The path to use in place of `path`, which may be written to `buffer`.
///
/// # Safety
/// `path` is null or a C string.
pub unsafe fn redirected(dir: c_int, path: Path, buffer: &mut Buffer) -> Path {
    // SAFETY: the caller's promise.
    unsafe { suspect(dir, path) }.and_then(|path| redirect(dir, path, buffer)).unwrap_or(path)
}

#[inline(never)]
fn redirect(dir: c_int, path: &CStr, buffer: &mut Buffer) -> Option<Path> {
    keep(backing(&meant(dir, path)?), buffer)
}

enum Opening {
    File(Path),
    Channel,
    Refused,
}

/// As `redirected`, for a file that is about to be opened.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn opening(dir: c_int, path: Path, writes: bool, buffer: &mut Buffer) -> Opening {
    // SAFETY: the caller's promise.
    let suspect = unsafe { suspect(dir, path) };
    suspect.and_then(|path| prepare(dir, path, writes, buffer)).unwrap_or(Opening::File(path))
}

#[inline(never)]
fn prepare(dir: c_int, path: &CStr, writes: bool, buffer: &mut Buffer) -> Option<Opening> {
    let meant = meant(dir, path)?;
    if &*meant == cm::DEVICE {
        return Some(Opening::Channel);
    }
    if is_own(&meant) && meant.starts_with(b"/sys/") {
        // No attribute of ours can be set, even by root. A link may lead to a real one.
        if writes && resolve::canonical(&meant).is_none_or(|file| is_own(&file)) {
            return Some(Opening::Refused);
        }
        live::refresh(&meant);
    }
    keep(backing(&meant), buffer).map(Opening::File)
}

/// # Safety
/// `path` is null or a C string.
unsafe fn open_with(dir: c_int, path: Path, flags: c_int, real: impl Fn(Path) -> c_int) -> c_int {
    let (writes, mut buffer) =
        (flags & (libc::O_ACCMODE | libc::O_TRUNC | libc::O_CREAT) != 0, None);
    // SAFETY: the caller's promise.
    match unsafe { opening(dir, path, writes, &mut buffer) } {
        Opening::File(path) => real(path),
        Opening::Channel => cm::open(flags),
        Opening::Refused => fail(libc::EACCES, -1),
    }
}

/// # Safety
/// `path` is null or a C string, and `mode` is a C string.
unsafe fn fopen_with(path: Path, mode: Path, real: impl Fn(Path) -> Pointer) -> Pointer {
    let mut buffer = None;
    // SAFETY: the caller's promise.
    unsafe {
        let writes = *mode as u8 != b'r' || resolve::contains(CStr::from_ptr(mode), c"+");
        match opening(AT_FDCWD, path, writes, &mut buffer) {
            Opening::File(path) => real(path),
            // A stream's writes would pass our hook by.
            Opening::Channel => real(c"/dev/null".as_ptr()),
            Opening::Refused => fail(libc::EACCES, null_mut()),
        }
    }
}

/// # Safety
/// As for `realpath`.
unsafe fn realpath_with(
    path: Path,
    to: *mut c_char,
    real: impl Fn(Path) -> *mut c_char,
) -> *mut c_char {
    // SAFETY: the caller's promise. `to` has room for PATH_MAX bytes, and a `Text` is shorter.
    unsafe {
        let meant = suspect(AT_FDCWD, path).and_then(|path| meant(AT_FDCWD, path));
        match meant.and_then(|meant| resolve::canonical(&meant)) {
            Some(found) if to.is_null() => libc::strdup(found.as_c_str().as_ptr()),
            Some(found) => libc::strcpy(to, found.as_c_str().as_ptr()),
            None => show(real(redirected(AT_FDCWD, path, &mut None))),
        }
    }
}

/// Shortens a path in the view to what the program should see.
///
/// # Safety
/// `path` is null or a C string that we may change.
unsafe fn show(path: *mut c_char) -> *mut c_char {
    // SAFETY: the caller's promise. What is moved is the end of the string, with its zero.
    unsafe {
        let real = (!path.is_null()).then(|| CStr::from_ptr(path));
        let shown =
            real.filter(|it| resolve::is_marked(it)).and_then(|it| resolve::shown(it.to_bytes()));
        if let Some(len) = shown.filter(|shown| is_own(shown)).map(<[u8]>::len) {
            path.add(libc::strlen(path) - len).copy_to(path, len + 1);
        }
    }
    path
}

/// Hooks functions that only need another path: `[names] (before; after) from dir -> result`.
macro_rules! path_hooks {
    ($([$($name:ident),+] ($($before:ident: $b:ty),*; $($after:ident: $a:ty),*) from $dir:ident -> $result:ty;)*) => {
        hooks! {$(
            [$($name),+] ($($before: $b,)* path: Path $(, $after: $a)*) -> $result =
                |real| real($($before,)* redirected($dir, path, &mut None) $(, $after)*);
        )*}
    };
}

path_hooks! {
    [access, eaccess, euidaccess] (; mode: c_int) from AT_FDCWD -> c_int;
    [faccessat] (dir: c_int; mode: c_int, flags: c_int) from dir -> c_int;
    [statx] (dir: c_int; flags: c_int, mask: c_uint, found: Pointer) from dir -> c_int;
    [statfs, statfs64, statvfs, statvfs64] (; found: Pointer) from AT_FDCWD -> c_int;
    [pathconf] (; name: c_int) from AT_FDCWD -> i64;
    [readlink] (; target: Pointer, len: usize) from AT_FDCWD -> isize;
    [readlinkat] (dir: c_int; target: Pointer, len: usize) from dir -> isize;
    [__readlink_chk] (; target: Pointer, len: usize, room: usize) from AT_FDCWD -> isize;
    [__readlinkat_chk] (dir: c_int; target: Pointer, len: usize, room: usize) from dir -> isize;
    [getxattr, lgetxattr] (; name: Path, value: Pointer, len: usize) from AT_FDCWD -> isize;
    [listxattr, llistxattr] (; names: Pointer, len: usize) from AT_FDCWD -> isize;
    [inotify_add_watch] (fd: c_int; mask: u32) from AT_FDCWD -> c_int;
}

// The mode of the variadic `open` calls is declared as a plain argument, which is passed the same
// way on 64-bit Linux.
hooks! {
    [open, open64] (path: Path, flags: c_int, mode: c_uint) -> c_int =
        |real| open_with(AT_FDCWD, path, flags, |path| real(path, flags, mode));
    [openat, openat64] (dir: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int =
        |real| open_with(dir, path, flags, |path| real(dir, path, flags, mode));
    [__open_2, __open64_2] (path: Path, flags: c_int) -> c_int =
        |real| open_with(AT_FDCWD, path, flags, |path| real(path, flags));
    [__openat_2, __openat64_2] (dir: c_int, path: Path, flags: c_int) -> c_int =
        |real| open_with(dir, path, flags, |path| real(dir, path, flags));
    [fopen, fopen64] (path: Path, mode: Path) -> Pointer =
        |real| fopen_with(path, mode, |path| real(path, mode));
    [freopen, freopen64] (path: Path, mode: Path, stream: Pointer) -> Pointer =
        |real| fopen_with(path, mode, |path| real(path, mode, stream));
    [realpath] (path: Path, to: *mut c_char) -> *mut c_char =
        |real| realpath_with(path, to, |path| real(path, to));
    [__realpath_chk] (path: Path, to: *mut c_char, room: usize) -> *mut c_char =
        |real| match room < libc::PATH_MAX as usize {
            true => real(path, to, room),
            false => realpath_with(path, to, |path| real(path, to, room)),
        };
    [canonicalize_file_name] (path: Path) -> *mut c_char = |real| realpath_with(path, null_mut(), |path| real(path));
    [getcwd] (to: *mut c_char, len: usize) -> *mut c_char = |real| show(real(to, len));
    [__getcwd_chk] (to: *mut c_char, len: usize, room: usize) -> *mut c_char = |real| show(real(to, len, room));
    [get_current_dir_name] () -> *mut c_char = |real| show(real());
}
