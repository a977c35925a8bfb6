//! `mremap`, for a range that holds regions, or that adoption has cut into several mappings.

use super::pinning::{self, Suspended};
use super::swap::{REMAPS, SWAPS};
use super::{whole_pages, with_state_in_hook};
use libc::{MREMAP_FIXED, MREMAP_MAYMOVE, c_int};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags};
use softhca_control::hooks::Change;
use softhca_os::maps::{self, Area};
use softhca_os::page_size;
use softhca_types::{Result, require};
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

/// The arguments of the call.
#[derive(Clone, Copy)]
pub struct Remap {
    pub old: usize,
    pub old_len: usize,
    pub new_len: usize,
    pub flags: c_int,
    pub target: usize,
}

impl Remap {
    /// In whole pages. `None` for what the kernel will refuse, and for a second view of shared
    /// pages.
    fn checked(self) -> Option<Remap> {
        let [old_len, new_len] = [self.old_len, self.new_len].map(|len| whole_pages(&(0..len)).end);
        let (end, is_fixed) = (self.old.checked_add(old_len)?, self.flags & MREMAP_FIXED != 0);
        let is_apart = || {
            self.target
                .checked_add(new_len)
                .is_some_and(|target_end| end <= self.target || target_end <= self.old)
        };
        let has_target = self.flags & MREMAP_MAYMOVE != 0
            && self.target.is_multiple_of(page_size())
            && is_apart();
        (old_len > 0
            && new_len > 0
            && self.old.is_multiple_of(page_size())
            && (has_target || !is_fixed))
            .then_some(Remap { old_len, new_len, ..self })
    }

    /// The part that lives on.
    fn kept(self) -> Range<usize> {
        self.old..self.old + self.old_len.min(self.new_len)
    }

    /// The mappings to move one by one, if the kernel would refuse them or would grow our file.
    fn parts(self) -> Option<Vec<Area>> {
        let is_shrinking = self.new_len <= self.old_len && self.flags & MREMAP_FIXED == 0;
        (SWAPS.load(SeqCst) > 0
            && !is_shrinking
            && self.flags & !(MREMAP_MAYMOVE | MREMAP_FIXED) == 0)
            .then_some(())?;
        let (file, mut parts) = (with_state_in_hook(|state| state.file), Vec::new());
        maps::each_area_in(self.kept(), |area, _| parts.extend(area.within(&self.kept()))).ok()?;
        let is_ours = |area: &Area| file.is_some_and(|file| file.backs(area));
        let was_one = parts.iter().map(Area::len).sum::<usize>() == self.kept().len()
            && parts.iter().all(|part| {
                part.protection == parts[0].protection && (!part.shared || is_ours(part))
            });
        (was_one && (parts.len() > 1 || is_ours(&parts[0]))).then_some(parts)
    }

    /// # Safety
    /// It must be the program's own call.
    unsafe fn in_parts(
        self,
        parts: &[Area],
        pass_on: impl Fn(Remap) -> Result<usize>,
    ) -> Result<usize> {
        let (end, is_fixed) = (self.old + self.old_len, self.flags & MREMAP_FIXED != 0);
        // SAFETY: only a target that the program has named replaces anything.
        let zeros = |at: usize, len, flags| unsafe {
            mm::mmap_anonymous(at as *mut _, len, parts[0].protection, flags | MapFlags::PRIVATE)
        };
        // SAFETY: the ranges are the tail that the program gives up, and our own zeros.
        let unmap = |at: usize, len| _ = unsafe { mm::munmap(at as *mut _, len) };
        if !is_fixed && zeros(end, self.new_len - self.old_len, MapFlags::FIXED_NOREPLACE).is_ok() {
            return Ok(self.old);
        }
        require(self.flags & MREMAP_MAYMOVE != 0, Errno::NOMEM)?;
        let new = if is_fixed {
            zeros(self.target, self.new_len, MapFlags::FIXED)
        } else {
            zeros(0, self.new_len, MapFlags::empty())
        }?
        .addr();
        let shift = |part: &Area, from: usize, to: usize| {
            let (offset, len) = (part.start - self.old, part.len());
            pass_on(Remap {
                old: from + offset,
                old_len: len,
                new_len: len,
                flags: MREMAP_MAYMOVE | MREMAP_FIXED,
                target: to + offset,
            })
        };
        for (at, part) in parts.iter().enumerate() {
            if let Err(errno) = shift(part, self.old, new) {
                parts[..at].iter().for_each(|part| _ = shift(part, new, self.old));
                unmap(new, self.new_len);
                return Err(errno);
            }
        }
        if self.old_len > self.new_len {
            unmap(self.kept().end, self.old_len - self.new_len);
        }
        Ok(new)
    }

    /// Regions follow their pages, as pinned pages stay theirs. `pass_on` calls the next
    /// definition.
    ///
    /// # Safety
    /// It must be the program's own call.
    pub unsafe fn run(self, pass_on: impl Fn(Remap) -> Result<usize>) -> Result<usize> {
        let Some(remap) = self.checked() else { return pass_on(self) };
        let (kept, mut outcome) = (remap.kept(), Err(Errno::INVAL));
        let mut follow = || {
            let mut held = (self.flags & MREMAP_MAYMOVE != 0)
                .then(|| Suspended::begin(&kept, |_| true, |_, _| {}))
                .flatten();
            REMAPS.fetch_add(1, SeqCst);
            // A swap that has not seen that holds the state.
            with_state_in_hook(|_| {});
            // SAFETY: the caller's promise.
            outcome = remap
                .parts()
                .map_or_else(|| pass_on(self), |parts| unsafe { remap.in_parts(&parts, &pass_on) });
            REMAPS.fetch_sub(1, SeqCst);
            if let (Some(Suspended { runs, moved, .. }), Ok(new)) = (&mut held, outcome) {
                moved.extend(runs.iter().map(|run| {
                    run.clone()
                        .moved_to(run.placement.holder.clone(), new + (run.now().start - self.old))
                }));
            }
            outcome.is_ok()
        };
        let target = if self.flags & MREMAP_FIXED != 0 {
            self.target..self.target + remap.new_len
        } else {
            0..0
        };
        pinning::around(Change::Replace, target, || {
            let mut has_succeeded = false;
            pinning::around(Change::Replace, kept.end..self.old + remap.old_len, || {
                has_succeeded = follow();
                has_succeeded
            });
            has_succeeded
        });
        outcome
    }
}
