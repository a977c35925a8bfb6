//! Keeps `mlockall(MCL_CURRENT)` from filling our sparse tables, and those of our peers.

use super::page_file::PageFile;
use libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT, c_int};
use rustix::mm;
use softhca_os::maps::Area;
use softhca_os::{heap, maps};
use softhca_shm::FILE_NAME;
use softhca_types::Result;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The start and the end of the private table of keys, or zeros. Relaxed: a stale range only leaves
/// pages unlocked, in a program that opens or closes the device while it calls `mlockall`.
static KEYS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

pub fn set_key_table(range: Range<usize>) {
    KEYS[0].store(range.start, Relaxed);
    KEYS[1].store(range.end, Relaxed);
}

/// Whether it is a part of a segment that is not the program's own memory.
fn is_segment(area: &Area, name: &[u8], pages: Option<PageFile>) -> bool {
    let file = name.strip_prefix(b"/memfd:").and_then(|name| name.strip_suffix(b" (deleted)"));
    file == Some(FILE_NAME.as_bytes()) && !pages.is_some_and(|file| file.backs(area))
}

/// `mlockall`. `pass_on` calls the next definition.
pub fn mlockall(flags: c_int, pass_on: impl Fn(c_int) -> Result<()>) -> Result<()> {
    let private = [heap::reserve(), KEYS[0].load(Relaxed)..KEYS[1].load(Relaxed)];
    if flags & (MCL_CURRENT | MCL_ONFAULT) != MCL_CURRENT || private.iter().all(Range::is_empty) {
        return pass_on(flags);
    }
    // This checks the limit and locks everything, but fills nothing.
    pass_on(flags | MCL_ONFAULT)?;
    // Without the same flags as their neighbours, these become mappings of their own.
    for range in &private {
        // SAFETY: it changes no data.
        let _ = unsafe { mm::munlock(range.start as *mut _, range.len()) };
    }
    let pages = super::with_state(|state| state.file);
    let listed = maps::each_area(|area, name| {
        let is_ours =
            is_segment(&area, name, pages) || private.iter().any(|ours| ours.contains(&area.start));
        let change = if is_ours { mm::munlock } else { mm::mlock };
        // SAFETY: it changes no data. `mlockall` too ignores pages that it cannot fill.
        let _ = unsafe { change(area.start as *mut _, area.len()) };
        true
    });
    match listed {
        Err(_) => pass_on(flags),
        Ok(()) if flags & MCL_FUTURE != 0 => pass_on(MCL_FUTURE),
        Ok(()) => Ok(()),
    }
}
