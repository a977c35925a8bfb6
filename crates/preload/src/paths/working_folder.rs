//! Remembers roughly where the working folder is, so that a relative path costs no system call.

use super::{Path, fabric, redirected};
use crate::next::hooks;
use libc::{AT_FDCWD, c_int};
use rustix::fs::{CWD, readlinkat_raw};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

#[derive(Clone, Copy)]
pub enum Place {
    /// In what looks like a view.
    Inside = 1,
    /// Elsewhere in /sys or /dev.
    Near,
    Far,
}

/// A count of changes, above a `Place` or 0.
static KNOWN: AtomicU32 = AtomicU32::new(0);
const PLACE: u32 = 3;

#[inline(never)]
fn look() -> Place {
    let mut bytes = [0; 1024];
    let len = readlinkat_raw(CWD, c"/proc/thread-self/cwd", &mut bytes[..]).unwrap_or(0);
    let is_top = |path: &[u8]| path.starts_with(b"/sys") || path.starts_with(b"/dev");
    let starts_view = |part: &[u8]| part.strip_prefix(b"/view").is_some_and(is_top);
    match &bytes[..len] {
        path if path.windows("/view/sys".len()).any(starts_view) => Place::Inside,
        path if is_top(path) => Place::Near,
        _ => Place::Far,
    }
}

pub fn place() -> Place {
    let known = KNOWN.load(SeqCst);
    let places = [None, Some(Place::Inside), Some(Place::Near), Some(Place::Far)];
    places[(known & PLACE) as usize].unwrap_or_else(|| {
        let place = fabric().map_or(Place::Far, |_| look());
        // Unless it has changed meanwhile.
        let _ = KNOWN.compare_exchange(known, known | place as u32, SeqCst, SeqCst);
        place
    })
}

fn changed(result: c_int) -> c_int {
    let _ = KNOWN.fetch_update(SeqCst, SeqCst, |known| Some((known | PLACE).wrapping_add(1)));
    result
}

hooks! {
    [chdir] (path: Path) -> c_int = |real| changed(real(redirected(AT_FDCWD, path, &mut None)));
    [fchdir] (fd: c_int) -> c_int = |real| changed(real(fd));
}
