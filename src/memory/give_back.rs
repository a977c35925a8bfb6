//! Turns adopted pages back into private memory.
//!
//! The program may have unmapped, moved, grown or protected them, so they are found by inode and
//! offset, never by the address that they once had.

use super::advice;
use super::advice::Flags;
use super::fork::FORKING;
use super::page_file::{PageFile, SWAPPING};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MsyncFlags};
use softhca_os::mapping::READ_WRITE;
use softhca_os::maps;
use softhca_os::maps::Area;
use softhca_types::{Result, require};
use std::ops::Range;

/// Calls `visit` with the offset into `area` and the length of each run of pages that hold data.
fn each_extent(
    file: PageFile,
    area: Area,
    mut visit: impl FnMut(usize, usize) -> Result<()>,
) -> Result<()> {
    let (mut next, end) = (area.offset, area.offset + area.len() as u64);
    while next < end {
        let start = match rustix::fs::seek(file.fd(), SeekFrom::Data(next)) {
            Ok(start) if start < end => start,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(errno) => return Err(errno),
        };
        next = rustix::fs::seek(file.fd(), SeekFrom::Hole(start))?.min(end);
        visit((start - area.offset) as usize, (next - start) as usize)?;
    }
    Ok(())
}

/// Reads the contents of `area` from the file.
///
/// # Safety
/// `to` must be zeroed, writable and as long as `area`.
pub unsafe fn read_into(file: PageFile, area: Area, to: *mut u8) -> Result<()> {
    each_extent(file, area, |mut at, len| {
        let end = at + len;
        while at < end {
            // SAFETY: the caller's promise.
            let part = unsafe { std::slice::from_raw_parts_mut(to.add(at), end - at) };
            let got = rustix::io::pread(file.fd(), part, area.offset + at as u64)?;
            require(got > 0, Errno::IO)?;
            at += got;
        }
        Ok(())
    })
}

/// Gives an area the protection and the flags that the program had chosen.
///
/// # Safety
/// The area must be the program's memory that these came from.
pub unsafe fn dress(area: Area, flags: Flags) -> Result<()> {
    flags.apply(area);
    if area.protection == READ_WRITE {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe {
        mm::mprotect(
            area.start as *mut _,
            area.len(),
            MprotectFlags::from_bits_retain(area.protection.bits()),
        )
    }
}

fn area_at(address: usize) -> Option<Area> {
    let mut found = None;
    maps::each_area_in(address..address + 1, |area, _| found = Some(area)).ok().and(found)
}

/// Maps anonymous memory over the area and fills it. This merges with its neighbours again.
///
/// # Safety
/// Nothing else may run in the process. The pages are blank for a moment, and may be heap.
#[inline(never)]
unsafe fn replace_with_anonymous(file: PageFile, area: Area) -> Result<()> {
    let (start, len) = (area.start as *mut _, area.len());
    // SAFETY: the program finds the same bytes afterwards, even if reading fails.
    unsafe {
        // It merges only with memory of its own kind, and allocators often use MAP_NORESERVE.
        let mut mapped = Ok(start);
        for kind in [MapFlags::empty(), MapFlags::NORESERVE, MapFlags::empty()] {
            mapped = mm::mmap_anonymous(
                start,
                len,
                READ_WRITE,
                kind | MapFlags::PRIVATE | MapFlags::FIXED,
            );
            if mapped.is_err() || area_at(area.start).is_none_or(|whole| whole.len() > len) {
                break;
            }
        }
        let filled = mapped.and_then(|_| read_into(file, area, start.cast()));
        if filled.is_err() {
            mm::mmap(
                start,
                len,
                area.protection,
                MapFlags::SHARED | MapFlags::FIXED,
                file.fd(),
                area.offset,
            )?;
            mm::madvise(start, len, Advice::LinuxDontFork)?;
        }
        filled
    }
}

/// Maps the file privately over the area, which loses no write of another thread. Says whether
/// every page was then copied, so that the file's may go.
fn replace_with_private(file: PageFile, area: Area) -> Result<bool> {
    let start = area.start as *mut u8;
    // SAFETY: the program finds the same bytes at every moment.
    unsafe {
        mm::mmap(
            start.cast(),
            area.len(),
            READ_WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED,
            file.fd(),
            area.offset,
        )?;
        Ok(each_extent(file, area, |at, len| {
            mm::madvise(start.add(at).cast(), len, Advice::LinuxPopulateWrite)
        })
        .is_ok())
    }
}

/// Gives back whatever is still mapped of `offsets`, and frees that part of the file. `alone` says
/// that signals are blocked and no other thread or device can touch the pages.
pub fn restore(file: PageFile, offsets: Range<u64>, alone: bool) -> Result<()> {
    let _forking = FORKING.lock();
    let _swapping = SWAPPING.lock();
    require(file.is_open(), Errno::BADF)?;
    let (mut copied, mut changed_at) = (true, None);
    loop {
        let mut found = None;
        maps::each_area(|area, _| {
            found = Some(area).filter(|area| file.backs(area) && offsets.contains(&area.offset));
            found.is_none()
        })?;
        let Some(area) = found else { break };
        let flags = Flags::of_adopted(area);
        // Another thread may have unmapped it while we read all that.
        if !alone
            && area_at(area.start).is_none_or(|now| {
                (now.end, now.offset, now.file) != (area.end, area.offset, area.file)
            })
        {
            require(changed_at.replace(area) != Some(area), Errno::AGAIN)?;
            continue;
        }
        let (start, len) = (area.start as *mut _, area.len());
        // SAFETY: the area is still ours, and the caller vouches for `alone`.
        unsafe {
            let locked = mm::msync(start, len, MsyncFlags::ASYNC | MsyncFlags::INVALIDATE).is_err();
            if alone {
                replace_with_anonymous(file, area)?;
            } else {
                copied &= replace_with_private(file, area)?;
            }
            let _ = dress(area, flags);
            if locked {
                let _ = mm::mlock(start, len);
            }
        }
    }
    advice::forget(offsets.start);
    if copied {
        file.punch(offsets);
    }
    Ok(())
}
