//! Lists the view's folders in the order of their names, which libibverbs keeps, and adds our
//! entries to the machine's folders that should have them.

use super::resolve::{self, Text};
use super::{Path, fabric, redirected};
use crate::next::hooks;
use crate::{errno, fail};
use libc::{AT_FDCWD, DIR, c_int, c_long, c_void, dirent64};
use rustix::fd::{AsFd, AsRawFd, BorrowedFd};
use rustix::fs::{CWD, Dir, DirEntry, FileType, Mode, OFlags, fstat, openat, stat};
use rustix::io::Result;
use softhca_control::view::{is_own, shared_folders};
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

struct Listing {
    /// As the program sees it.
    folder: Text,
    entries: Vec<dirent64>,
    next: usize,
}

/// The streams that have a listing. Any more at once are read as the kernel gives them. There is no
/// lock for `fork` to catch. Relaxed: a stream has one user at a time, who has synchronized with
/// its opener.
static OPEN: [(AtomicPtr<DIR>, AtomicPtr<Listing>); 64] =
    [const { (AtomicPtr::new(null_mut()), AtomicPtr::new(null_mut())) }; _];
/// How many of them have ever been used.
static USED: AtomicUsize = AtomicUsize::new(0);

fn slot_of(stream: *mut DIR) -> Option<&'static (AtomicPtr<DIR>, AtomicPtr<Listing>)> {
    let used = OPEN.iter().take(USED.load(Relaxed));
    used.filter(|_| !stream.is_null()).find(|slot| slot.0.load(Relaxed) == stream)
}

/// # Safety
/// Nothing else may use `stream` while the result lives.
unsafe fn listing_of<'a>(stream: *mut DIR) -> Option<&'a mut Listing> {
    // SAFETY: the caller's promise, and a listing lives as long as its stream.
    unsafe { slot_of(stream)?.1.load(Relaxed).as_mut() }
}

/// # Safety
/// `stream` stays open while the result lives.
unsafe fn fd_of<'a>(stream: *mut DIR) -> BorrowedFd<'a> {
    // SAFETY: the caller's promise.
    unsafe { BorrowedFd::borrow_raw(libc::dirfd(stream)) }
}

/// Puts softhca9 before softhca10.
fn sort_key(name: &[u8]) -> (Vec<u8>, usize, Vec<u8>) {
    let digits = name.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    (name[..name.len() - digits].to_vec(), digits, name.to_vec())
}

fn read(dir: BorrowedFd, folder: &CStr) -> Result<Vec<DirEntry>> {
    Dir::new(openat(dir, folder, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)?.collect()
}

impl Listing {
    /// `None` if the open folder needs none, or if that cannot be made.
    fn of(fd: BorrowedFd) -> Option<Listing> {
        let real = fabric().and_then(|_| resolve::path_of(fd.as_raw_fd()))?;
        let own = resolve::is_marked(real.as_c_str()).then(|| resolve::shown(&real)).flatten();
        let folder = own.unwrap_or(&real);
        // Another mount namespace's has the same path.
        let is_here = || Some(resolve::is_same(&fstat(fd).ok()?, &stat(real.as_c_str()).ok()?));
        let is_shared = own.is_none()
            && shared_folders().any(|it| it.as_bytes() == folder)
            && is_here() == Some(true);
        let folder = (is_shared || is_own(folder)).then(|| Text::of(&[folder]))??;
        softhca_os::heap::check_malloc().ok()?;
        let mut listing = Listing { folder, entries: Vec::new(), next: 0 };
        listing.rewind(fd).map(|()| listing)
    }

    /// If it fails, the old entries stay.
    fn rewind(&mut self, fd: BorrowedFd) -> Option<()> {
        self.next = 0;
        let is_ours = |entry: &DirEntry| {
            Text::of(&[&self.folder, b"/", entry.file_name().to_bytes()])
                .is_some_and(|it| is_own(&it))
        };
        let mut found = read(fd, c".").ok()?;
        if !is_own(&self.folder) {
            let view = read(CWD, resolve::in_view(&self.folder)?.as_c_str()).ok()?;
            found.extend(view.into_iter().filter(is_ours));
        }
        found.sort_by_cached_key(|entry| sort_key(entry.file_name().to_bytes()));
        found.dedup_by(|a, b| a.file_name() == b.file_name());
        let has_nodes = self.folder.starts_with(b"/dev/");
        let convert = |(at, entry): (usize, &DirEntry)| {
            let (name, kind) = (entry.file_name().to_bytes(), entry.file_type());
            let kind =
                if has_nodes && kind.is_symlink() { FileType::CharacterDevice } else { kind };
            dirent64 {
                d_ino: entry.ino(),
                d_off: at as i64 + 1,
                d_reclen: size_of::<dirent64>() as u16,
                d_type: if kind == FileType::Unknown {
                    0
                } else {
                    (kind.as_raw_mode() >> 12) as u8
                },
                d_name: std::array::from_fn(|at| name.get(at).map_or(0, |&byte| byte as _)),
            }
        };
        self.entries = found.iter().enumerate().map(convert).collect();
        Some(())
    }

    fn read(&mut self) -> *mut dirent64 {
        let entry = self.entries.get_mut(self.next).map_or(null_mut(), std::ptr::from_mut);
        self.next += usize::from(!entry.is_null());
        entry
    }
}

/// # Safety
/// `stream` is null or has just been opened.
#[inline(never)]
unsafe fn opened(stream: *mut DIR) -> *mut DIR {
    let saved = *errno();
    // SAFETY: the caller's promise.
    let listing = (!stream.is_null()).then(|| Listing::of(unsafe { fd_of(stream) })).flatten();
    // Acquire: pairs with `closing`.
    let claim =
        |at: &usize| OPEN[*at].0.compare_exchange(null_mut(), stream, Acquire, Relaxed).is_ok();
    if let Some(listing) = listing
        && let Some(at) = (0..OPEN.len()).find(claim)
    {
        OPEN[at].1.store(Box::into_raw(Box::new(listing)), Relaxed);
        USED.fetch_max(at + 1, Relaxed);
    }
    fail(saved, stream)
}

/// # Safety
/// `stream` is about to be closed.
unsafe fn closing(stream: *mut DIR) {
    if let Some((key, listing)) = slot_of(stream) {
        // SAFETY: it came from `opened`, and the caller is the stream's last user.
        drop(unsafe { Box::from_raw(listing.load(Relaxed)) });
        // Release: the next to claim the slot writes it after we have read it.
        key.store(null_mut(), Release);
    }
}

/// Whether it is libibverbs that opens `path`, to list the devices. It ignores SYSFS_PATH if the
/// real and the effective user differ.
fn starts_device_list(path: &CStr) -> bool {
    path.to_bytes().strip_suffix(b"/sys/class/infiniband_verbs").is_some_and(|root| {
        Some(root) == fabric()
            || root.is_empty() && rustix::process::getuid() != rustix::process::geteuid()
    })
}

type Filter = Option<unsafe extern "C-unwind" fn(*const dirent64) -> c_int>;
type Compare = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;
type List = *mut *mut *mut dirent64;

/// Does the work of `scandirat` for a folder that needs a listing.
///
/// # Safety
/// As for `scandirat`.
unsafe fn scan(
    dir: c_int,
    path: Path,
    list: List,
    filter: Filter,
    order: Compare,
) -> Option<c_int> {
    // SAFETY: the caller's promise. The program frees what it is given, so that comes from malloc.
    unsafe {
        let (mut buffer, flags) = (None, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC);
        (!path.is_null() && dir != -1 && fabric().is_some()).then_some(())?;
        let path = CStr::from_ptr(redirected(dir, path, &mut buffer));
        let folder = openat(BorrowedFd::borrow_raw(dir), path, flags, Mode::empty());
        let mut entries = Listing::of(folder.ok()?.as_fd())?.entries;
        entries.retain(|entry| filter.is_none_or(|filter| filter(entry) != 0));
        let array = libc::calloc(entries.len() + 1, size_of::<usize>()).cast::<*mut dirent64>();
        let copy = |(at, entry): (usize, &dirent64)| {
            let place = array
                .as_mut()
                .and(libc::malloc(size_of::<dirent64>()).cast::<dirent64>().as_mut())?;
            std::ptr::write(place, *entry);
            array.add(at).write(place);
            Some(())
        };
        if array.is_null() || entries.iter().enumerate().try_for_each(copy).is_none() {
            let made = (0..entries.len()).filter(|_| !array.is_null());
            made.for_each(|at| libc::free(array.add(at).read().cast()));
            libc::free(array.cast());
            return Some(fail(libc::ENOMEM, -1));
        }
        if order.is_some() {
            libc::qsort(array.cast(), entries.len(), size_of::<usize>(), order);
        }
        list.write(array);
        Some(entries.len() as c_int)
    }
}

hooks! {
    [opendir] (path: Path) -> *mut DIR = |real| {
        if !path.is_null() && starts_device_list(CStr::from_ptr(path)) && !super::may_list_devices() {
            return fail(libc::ENOENT, null_mut());
        }
        opened(real(redirected(AT_FDCWD, path, &mut None)))
    };
    [fdopendir] (fd: c_int) -> *mut DIR = |real| opened(real(fd));
    [closedir] (stream: *mut DIR) -> c_int = |real| { closing(stream); real(stream) };
    [readdir, readdir64] (stream: *mut DIR) -> *mut dirent64 =
        |real| listing_of(stream).map_or_else(|| real(stream), Listing::read);
    [readdir_r, readdir64_r] (stream: *mut DIR, room: *mut dirent64, result: *mut *mut dirent64) -> c_int =
        |real| listing_of(stream).map_or_else(|| real(stream, room, result), |listing| {
            let entry = listing.read().as_ref();
            // The room may end with the name, without the padding of a whole entry.
            let len = |entry: &dirent64| std::mem::offset_of!(dirent64, d_name) + libc::strlen(entry.d_name.as_ptr()) + 1;
            result.write(entry.map_or(null_mut(), |entry| libc::memcpy(room.cast(), std::ptr::from_ref(entry).cast(), len(entry)).cast()));
            0
        });
    [rewinddir] (stream: *mut DIR) -> () = |real| { listing_of(stream).and_then(|it| it.rewind(fd_of(stream))); real(stream) };
    [telldir] (stream: *mut DIR) -> c_long =
        |real| listing_of(stream).map_or_else(|| real(stream), |listing| listing.next as c_long);
    [seekdir] (stream: *mut DIR, place: c_long) -> () =
        |real| listing_of(stream).map_or_else(|| real(stream, place), |listing| listing.next = place as usize);
    [scandir, scandir64] (path: Path, list: List, filter: Filter, order: Compare) -> c_int =
        |real| scan(AT_FDCWD, path, list, filter, order)
            .unwrap_or_else(|| real(redirected(AT_FDCWD, path, &mut None), list, filter, order));
    [scandirat, scandirat64] (dir: c_int, path: Path, list: List, filter: Filter, order: Compare) -> c_int =
        |real| scan(dir, path, list, filter, order)
            .unwrap_or_else(|| real(dir, redirected(dir, path, &mut None), list, filter, order));
}
