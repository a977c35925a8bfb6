//! What makes it unsafe to replace a program's pages. Nothing here allocates.

use super::{SEEN, Verdict};
use rustix::mm::{self, MsyncFlags};
use softhca_os::mapping::READ_WRITE;
use softhca_os::maps::{self, Area};
use softhca_shm::stats::AccessMode;
use softhca_types::require;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

/// Checks that a mapping is private, anonymous and writable.
pub fn check_plain(area: &Area, name: &[u8]) -> Verdict<()> {
    require(name != b"[stack]", AccessMode::STACK)?;
    let is_unnamed = name.is_empty() || name == b"[heap]" || name.starts_with(b"[anon:");
    require(area.is_anonymous() && is_unnamed, AccessMode::NOT_ANONYMOUS)?;
    require(area.protection == READ_WRITE, AccessMode::PROTECTED)
}

pub fn is_locked(area: &Area) -> bool {
    // SAFETY: this changes nothing, and fails for locked pages.
    unsafe {
        mm::msync(area.start as *mut _, area.len(), MsyncFlags::ASYNC | MsyncFlags::INVALIDATE)
    }
    .is_err()
}

/// The stack and the thread data of a thread that swaps pages, which it goes on writing to.
#[derive(Clone, Copy)]
pub struct Caller([usize; 2]);

impl Caller {
    pub fn here() -> Caller {
        let local = 0u8;
        // SAFETY: it has no preconditions.
        Caller([(&raw const local).addr(), unsafe { libc::__errno_location() }.addr()])
    }

    pub fn uses(self, range: &Range<usize>) -> bool {
        let ([stack, thread_data], page) = (self.0, softhca_os::page_size());
        let is_near = |address: usize, reach| {
            range.start < address + reach && address.saturating_sub(reach) < range.end
        };
        is_near(stack, 64 << 10) || is_near(thread_data, page)
    }
}

/// Whether the kernel or a device may write to our pages behind our back.
pub fn has_pinned_io() -> bool {
    let signs: [&[u8]; 5] =
        [b"[aio]", b"[io_uring]", b"/dev/infiniband/", b"/dev/vfio/", b"/dev/nvidia"];
    let mut found = false;
    let areas = maps::each_area(|_, name| {
        found = signs.iter().any(|sign| name.windows(sign.len()).any(|part| part == *sign));
        !found
    });
    let status = maps::each_line(c"/proc/thread-self/status", |line| {
        found |= line.strip_prefix(b"VmPin:").is_some_and(|amount| amount.trim_ascii() != b"0 kB");
        !found
    });
    found || areas.is_err() || status.is_err()
}

pub fn has_userfaultfd() -> bool {
    SEEN.get().is_some_and(|seen| seen.userfaultfd.load(SeqCst))
}

/// Whether userfaultfd watches any of `range`. Replacing it would end that, and would wait for a
/// thread that is paused.
pub fn is_watched(range: &Range<usize>) -> bool {
    let mut found = false;
    has_userfaultfd()
        && (maps::each_flag(range, |flag| found |= matches!(flag, b"um" | b"uw" | b"ui")).is_err()
            || found)
}
