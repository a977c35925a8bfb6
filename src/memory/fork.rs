//! Gives a forked child its own copy of the pages that we have made shared.
//!
//! Those pages are marked "don't fork", or the child would write into its parent. Before a fork
//! they are copied aside, and the child moves each copy into the hole where it belongs.

use super::adopt::OWN_THREAD;
use super::advice::Flags;
use super::page_file::{PageFile, SWAPPING};
use super::{advice, give_back};
use rustix::mm::{self, MremapFlags};
use softhca_control::hooks::{AT_FORK, AtFork};
use softhca_os::fork;
use softhca_os::fork::FORK_SAFE;
use softhca_os::lock::StaticLock;
use softhca_os::mapping::Mapping;
use softhca_os::maps::Area;
use softhca_os::page_size;
use softhca_os::signals::Blocked;
use softhca_os::{global_symbol, maps, signals};
use softhca_types::Result;
use std::cell::UnsafeCell;

/// Held from before a fork until after it, so that no pages are given back in between.
pub static FORKING: StaticLock = StaticLock::new();

/// The end of a snapshot's mapping. The list cannot be on the heap, which may have holes in the
/// child.
struct Snapshot {
    area: Area,
    mapping: Mapping,
    next: *mut Snapshot,
}

struct Pending {
    first: *mut Snapshot,
    /// A handler must not run in the child while it has holes.
    _signals: Blocked,
}

struct Shelf(UnsafeCell<Option<Pending>>);
// SAFETY: it is only used while `FORKING` is held.
unsafe impl Sync for Shelf {}
static PENDING: Shelf = Shelf(UnsafeCell::new(None));

fn snapshot(file: PageFile, area: Area, next: *mut Snapshot) -> Result<*mut Snapshot> {
    let mapping = Mapping::anonymous(area.len() + page_size())?;
    // SAFETY: the mapping is fresh, and has a page to spare after the copy.
    unsafe {
        if file.is_open() {
            give_back::read_into(file, area, mapping.start())?;
        } else if area.protection.contains(mm::ProtFlags::READ) {
            mapping.start().copy_from_nonoverlapping(area.start as *const u8, area.len());
        }
        let end = mapping.start().add(area.len()).cast::<Snapshot>();
        end.write(Snapshot { area, mapping, next });
        Ok(end)
    }
}

/// Passes each snapshot to `visit`, and then unblocks signals.
///
/// # Safety
/// `prepare` must have run on this thread.
unsafe fn take_snapshots(mut visit: impl FnMut(Area, Mapping)) {
    // SAFETY: we hold `FORKING`, and each link was written by `snapshot` and is read once.
    unsafe {
        let Some(pending) = (*PENDING.0.get()).take() else { return };
        let mut link = pending.first;
        while !link.is_null() {
            let Snapshot { area, mapping, next } = link.read();
            visit(area, mapping);
            link = next;
        }
    }
}

extern "C" fn prepare() {
    std::mem::forget(FORKING.lock());
    copy_pages_aside();
    std::mem::forget(FORK_SAFE.lock());
}

fn copy_pages_aside() {
    let _swapping = SWAPPING.lock();
    let Some(file) = PageFile::in_use() else { return };
    let mut pending = Pending { first: std::ptr::null_mut(), _signals: signals::block() };
    let mut copied = true;
    let listed = maps::each_area(|area, _| {
        if file.backs(&area) && !advice::is_unforked(area) {
            copied &=
                snapshot(file, area, pending.first).map(|first| pending.first = first).is_ok();
        }
        true
    });
    if listed.is_err() || !copied {
        let warning = b"softhca: out of descriptors or memory: the forked child will lack registered memory\n";
        // SAFETY: a closed stderr only makes the write fail.
        let _ = rustix::io::write(unsafe { rustix::fd::BorrowedFd::borrow_raw(2) }, warning);
    }
    // SAFETY: we hold `FORKING`.
    unsafe { *PENDING.0.get() = Some(pending) };
}

extern "C" fn in_parent() {
    FORK_SAFE.release();
    // SAFETY: libc runs `prepare` first.
    unsafe { take_snapshots(|_, _| {}) };
    FORKING.release();
}

extern "C" fn in_child() {
    // SAFETY: libc runs `prepare` first, and each copy goes into the hole that its pages left.
    unsafe {
        take_snapshots(|area, mapping| {
            let (start, len) = (mapping.start(), area.len());
            if mm::mremap_fixed(start.cast(), len, len, MremapFlags::MAYMOVE, area.start as *mut _)
                .is_ok()
            {
                let _ = give_back::dress(area, Flags::default());
                std::mem::forget(mapping);
                drop(Mapping::own(start.add(len), page_size()));
            }
        });
    }
    PageFile::forget();
    advice::forget_all();
    for lock in [&FORK_SAFE, &FORKING, &SWAPPING, &OWN_THREAD] {
        lock.release();
    }
    fork::start_afresh();
}

/// Installs the fork handlers. Call it once.
pub fn watch() {
    // SAFETY: the preload defines that symbol with that type, and this library is never unloaded.
    unsafe {
        match global_symbol(AT_FORK) {
            // The program's own handlers may touch the pages, so ours must be the innermost.
            Some(at_fork) => std::mem::transmute::<*mut libc::c_void, AtFork>(at_fork)(
                prepare, in_parent, in_child,
            ),
            None => _ = libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)),
        }
    }
}
