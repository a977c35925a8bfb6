//! Reads this process's memory map. Nothing here allocates, so it may run inside malloc.

use crate::page_size;
use crate::{require, signals};
use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::ioctl::{Updater, ioctl, opcode};
use rustix::mm::ProtFlags;
use std::ffi::CStr;
use std::ops::Range;

const MAPS: &CStr = c"/proc/thread-self/maps";

#[derive(Clone, Copy, PartialEq, Debug)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl FileId {
    pub fn of(file: impl rustix::fd::AsFd) -> Result<FileId> {
        rustix::fs::fstat(file).map(|found| FileId { device: found.st_dev, inode: found.st_ino })
    }
}

/// One mapping, or a part of it.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Area {
    pub start: usize,
    pub end: usize,
    pub protection: ProtFlags,
    pub shared: bool,
    /// The file offset of `start`.
    pub offset: u64,
    pub file: FileId,
}

impl Area {
    pub fn range(&self) -> Range<usize> {
        self.start..self.end
    }

    pub fn offsets(&self) -> Range<u64> {
        self.offset..self.offset + self.len() as u64
    }

    /// The part that maps `offsets`, which lie in it.
    pub fn at_offsets(&self, offsets: Range<u64>) -> Area {
        let [start, end] =
            [offsets.start, offsets.end].map(|offset| self.start + (offset - self.offset) as usize);
        Area { start, end, offset: offsets.start, ..*self }
    }

    /// Whether it is private memory with no file behind it.
    pub fn is_anonymous(&self) -> bool {
        self.file.inode == 0 && !self.shared
    }

    #[expect(clippy::len_without_is_empty, reason = "none is empty")]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    /// The part that lies in `range`.
    pub fn within(&self, range: &Range<usize>) -> Option<Area> {
        let (start, end) = (self.start.max(range.start), self.end.min(range.end));
        (start < end).then(|| Area {
            start,
            end,
            offset: self.offset + (start - self.start) as u64,
            ..*self
        })
    }
}

pub fn open(path: &CStr) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty())
}

/// Calls `visit` with each line, cut to a few thousand bytes, until it returns false.
pub fn each_line(path: &CStr, mut visit: impl FnMut(&[u8]) -> bool) -> Result<()> {
    let _uncancellable = signals::defer_cancellation();
    let file = open(path)?;
    let (mut buffer, mut held, mut skipping) = ([0; 2048], 0, false);
    loop {
        let got = rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut buffer[held..]))?;
        if got == 0 {
            return Ok(());
        }
        let (mut start, end) = (0, held + got);
        while let Some(len) = buffer[start..end].iter().position(|&byte| byte == b'\n') {
            if !std::mem::take(&mut skipping) && !visit(&buffer[start..start + len]) {
                return Ok(());
            }
            start += len + 1;
        }
        if end - start == buffer.len() {
            if !std::mem::replace(&mut skipping, true) && !visit(&buffer) {
                return Ok(());
            }
            start = end;
        }
        buffer.copy_within(start..end, 0);
        held = end - start;
    }
}

fn protection(read: bool, write: bool, execute: bool) -> ProtFlags {
    ProtFlags::from_bits_retain(u32::from(read) | u32::from(write) << 1 | u32::from(execute) << 2)
}

/// Parses "start-end perms offset major:minor inode name".
fn parse(line: &[u8]) -> Option<(Area, &[u8])> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = field()?.split_once('-')?;
    let &[read, write, execute, sharing] = field()?.as_bytes() else { return None };
    let offset = hex(field()?)?;
    let (major, minor) = field()?.split_once(':')?;
    let device = rustix::fs::makedev(hex(major)? as u32, hex(minor)? as u32);
    let area = Area {
        start: hex(start)? as usize,
        end: hex(end)? as usize,
        protection: protection(read == b'r', write == b'w', execute == b'x'),
        shared: sharing == b's',
        offset,
        file: FileId { device, inode: field()?.parse().ok()? },
    };
    Some((area, fields.next().unwrap_or_default().trim_ascii_start()))
}

/// Calls `visit` with every mapping and its name, in order, until it returns false.
pub fn each_area(mut visit: impl FnMut(Area, &[u8]) -> bool) -> Result<()> {
    each_line(MAPS, |line| parse(line).is_none_or(|(area, name)| visit(area, name)))
}

/// The kernel's `struct procmap_query`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    permissions: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    major: u32,
    minor: u32,
    name_size: u32,
    build_id_size: u32,
    name: u64,
    build_id: u64,
}

/// The first mapping that ends after `address`, by PROCMAP_QUERY (Linux 6.11).
fn query<'a>(maps: &OwnedFd, address: usize, name: &'a mut [u8]) -> Result<(Area, &'a [u8])> {
    const COVERING_OR_NEXT: u64 = 0x10;
    let mut query = Query {
        size: size_of::<Query>() as u64,
        flags: COVERING_OR_NEXT,
        address: address as u64,
        name_size: name.len() as u32,
        name: name.as_mut_ptr() as u64,
        ..Query::default()
    };
    // SAFETY: this ioctl takes a `Query`, and writes at most `name_size` bytes to `name`.
    unsafe {
        ioctl(maps, Updater::<{ opcode::read_write::<Query>(b'f', 17) }, _>::new(&mut query))?
    };
    let may = |bit: u64| query.permissions & bit != 0;
    let area = Area {
        start: query.start as usize,
        end: query.end as usize,
        protection: protection(may(1), may(2), may(4)),
        shared: may(8),
        offset: query.offset,
        file: FileId { device: rustix::fs::makedev(query.major, query.minor), inode: query.inode },
    };
    Ok((area, &name[..query.name_size.saturating_sub(1) as usize]))
}

/// Calls `visit` with each whole mapping that overlaps `range`, in order.
pub fn each_area_in(range: Range<usize>, mut visit: impl FnMut(Area, &[u8])) -> Result<()> {
    let _uncancellable = signals::defer_cancellation();
    let (maps, mut name, mut next) = (open(MAPS)?, [0; 256], range.start);
    while next < range.end {
        match query(&maps, next, &mut name) {
            Ok((area, name)) if area.start < range.end => {
                visit(area, name);
                next = area.end;
            }
            Ok(_) | Err(Errno::NOENT) => break,
            Err(_) => {
                drop(maps);
                return each_area(|area, name| {
                    if area.within(&(next..range.end)).is_some() {
                        visit(area, name);
                    }
                    area.end < range.end
                });
            }
        }
    }
    Ok(())
}

/// Calls `visit` with the mappings of `range`. Returns the first address that lacks the access, if
/// any.
pub fn survey(
    range: &Range<usize>,
    writing: bool,
    mut visit: impl FnMut(Area, &[u8]),
) -> Result<Option<usize>> {
    let needed = if writing { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
    let mut covered = range.start;
    each_area_in(range.clone(), |area, name| {
        if area.start <= covered && area.protection.contains(needed) {
            covered = area.end;
            visit(area, name);
        }
    })?;
    Ok((covered < range.end).then_some(covered))
}

/// Makes pages present, or fails where touching them would raise a signal.
pub fn fault_in(range: Range<usize>, writing: bool) -> Result<()> {
    let start = range.start / page_size() * page_size();
    let advice = if writing {
        rustix::mm::Advice::LinuxPopulateWrite
    } else {
        rustix::mm::Advice::LinuxPopulateRead
    };
    // SAFETY: this advice changes no data.
    match unsafe { rustix::mm::madvise(start as *mut _, range.end - start, advice) } {
        Ok(()) => Ok(()),
        // Either the access is not allowed, or Linux is older than 5.14.
        Err(Errno::INVAL) => require(survey(&range, writing, |_, _| {})?.is_none(), Errno::FAULT),
        Err(_) => Err(Errno::FAULT),
    }
}

/// Reads our own memory through the kernel, which reports what is not mapped.
pub fn read_own(address: u64, to: &mut [u8]) -> Result<()> {
    let local = libc::iovec { iov_base: to.as_mut_ptr().cast(), iov_len: to.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: to.len() };
    // SAFETY: it writes only to `to`.
    let moved = unsafe {
        libc::process_vm_readv(
            rustix::thread::gettid().as_raw_nonzero().get(),
            &local,
            1,
            &remote,
            1,
            0,
        )
    };
    require(moved >= 0, crate::last_errno()).and(require(moved as usize == to.len(), Errno::FAULT))
}

pub fn area_at(address: usize) -> Option<Area> {
    let mut found = None;
    each_area_in(address..address + 1, |area, _| found = Some(area)).ok().and(found)
}

/// Whether looking at one address costs the same however many mappings there are.
pub fn can_query() -> bool {
    static CAN: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        open(MAPS).map_or(true, |maps| query(&maps, 0, &mut [0; 4096]).is_ok())
    });
    *CAN
}

/// Calls `visit` with each two-letter flag of the mappings that overlap `range`. This is slow.
pub fn each_flag(range: &Range<usize>, mut visit: impl FnMut(&[u8])) -> Result<()> {
    let mut last = None::<Area>;
    each_line(c"/proc/thread-self/smaps", |line| {
        last = parse(line).map(|(area, _)| area).or(last);
        let (Some(flags), Some(area)) = (line.strip_prefix(b"VmFlags:"), last) else { return true };
        if area.within(range).is_some() {
            flags.split(|&byte| byte == b' ').for_each(&mut visit);
        }
        area.end < range.end
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_and_the_query_agree() {
        let address = code_is_flagged_executable_and_not_writable as fn() as usize;
        let (mut queried, mut parsed) = (Vec::new(), Vec::new());
        let mut name = [0; 256];
        match query(&open(MAPS).unwrap(), address, &mut name) {
            Ok((area, name)) => queried.push((area, name.to_vec())),
            // Before Linux 6.11. In CI, a test that cannot run fails.
            Err(Errno::NOTTY) if std::env::var_os("CI").is_none() => {
                return eprintln!("SKIPPED: the kernel has no PROCMAP_QUERY");
            }
            Err(errno) => panic!("PROCMAP_QUERY failed: {errno}"),
        }
        each_area(|area, name| {
            parsed.extend(area.within(&(address..address + 1)).map(|_| (area, name.to_vec())));
            true
        })
        .unwrap();
        assert_eq!(queried.len(), 1);
        assert_eq!(queried, parsed);
    }

    #[test]
    fn code_is_flagged_executable_and_not_writable() {
        let mut flags = Vec::new();
        let code = open as fn(_) -> _ as usize;
        each_flag(&(code..code + 1), |flag| flags.push(flag.to_vec())).unwrap();
        assert!(flags.contains(&b"ex".to_vec()) && !flags.contains(&b"wr".to_vec()));
    }
}
