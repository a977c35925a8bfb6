//! `ftw`, `nftw` and `fts_open`, which read folders without calling any function that we can hook.
//! A walk that starts in the view is made there.

use super::resolve::Text;
use super::{Path, Pointer, redirected};
use crate::next::hooks;
use libc::{AT_FDCWD, c_int};
use std::cell::Cell;
use std::ffi::CStr;

/// `struct FTW`.
#[repr(C)]
pub struct Place {
    /// Where the file's name starts in its path.
    base: c_int,
    level: c_int,
}

/// That of `ftw` has no `Place`, and is not harmed by getting one.
type Visit = unsafe extern "C-unwind" fn(Path, Pointer, c_int, *mut Place) -> c_int;

#[derive(Clone, Copy)]
struct Walk {
    visit: Visit,
    /// Where it starts, as the program has named that and as libc has been told.
    named: Path,
    real: Path,
}

thread_local! {
    static WALK: Cell<Option<Walk>> = const { Cell::new(None) };
}

fn without_last_slash(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1)]
}

/// Gives the program's function the path that it expects.
unsafe extern "C-unwind" fn relay<const PLACED: bool>(
    path: Path,
    found: Pointer,
    kind: c_int,
    place: *mut Place,
) -> c_int {
    let Some(walk) = WALK.get() else { return -1 };
    // SAFETY: libc's pointers, and those of the call that is in progress.
    unsafe {
        let [whole, named, real] =
            [path, walk.named, walk.real].map(|it| CStr::from_ptr(it).to_bytes());
        let below = whole.get(without_last_slash(real).len()..).unwrap_or_default();
        let Some(shown) = Text::of(&[without_last_slash(named), below]) else {
            return crate::fail(libc::ENAMETOOLONG, -1);
        };
        let base = shown.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        let mut place =
            Place { base: base as c_int, level: if PLACED { (*place).level } else { 0 } };
        let result = (walk.visit)(shown.as_c_str().as_ptr(), found, kind, &mut place);
        // That may have made a walk of its own.
        WALK.set(Some(walk));
        result
    }
}

/// # Safety
/// `named` is null or a C string.
unsafe fn walk(
    named: Path,
    visit: Visit,
    relay: Visit,
    start: impl Fn(Path, Visit) -> c_int,
) -> c_int {
    let mut buffer = None;
    // SAFETY: the caller's promise.
    let real = unsafe { redirected(AT_FDCWD, named, &mut buffer) };
    if real == named {
        return start(named, visit);
    }
    WALK.set(Some(Walk { visit, named, real }));
    start(real, relay)
}

/// Its entries keep the paths that they have in the view, as libc goes on to use those.
///
/// # Safety
/// `roots` is a list of C strings that ends in null.
unsafe fn start_at(roots: *const Path, start: impl Fn(*const Path) -> Pointer) -> Pointer {
    // SAFETY: the caller's promise. libc copies the paths.
    unsafe {
        let named = || (0..).map(|at| *roots.add(at)).take_while(|root| !root.is_null());
        if named().all(|root| redirected(AT_FDCWD, root, &mut None) == root) {
            return start(roots);
        }
        let mut buffers = vec![None; named().count()];
        let real =
            named().zip(&mut buffers).map(|(root, buffer)| redirected(AT_FDCWD, root, buffer));
        start(real.chain([std::ptr::null()]).collect::<Vec<_>>().as_ptr())
    }
}

hooks! {
    [ftw, ftw64] (path: Path, visit: Visit, most: c_int) -> c_int =
        |real| walk(path, visit, relay::<false>, |path, visit| real(path, visit, most));
    [nftw, nftw64] (path: Path, visit: Visit, most: c_int, flags: c_int) -> c_int =
        |real| walk(path, visit, relay::<true>, |path, visit| real(path, visit, most, flags));
    [fts_open, fts64_open] (roots: *const Path, options: c_int, order: Pointer) -> Pointer =
        |real| start_at(roots, |roots| real(roots, options, order));
}
