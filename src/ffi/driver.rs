//! Registers with each libibverbs, claims our devices, and opens and closes contexts.

use super::library::{self, Library, LoadedFile, NEWEST_RELEASE, OLDEST_RELEASE};
use super::object::{ContextHandle, ContextTail};
use super::{calls, guard, hooks, ops};
use crate::{membership, options};
use parking_lot::Mutex;
use rustix::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use rustix::io::DupFlags;
use rustix::io::Errno;
use softhca_abi::{ibv_context, ibv_device};
use softhca_control::debug::process_log;
use softhca_control::fabric::{DEVICE_PREFIX, DIR_VARIABLE, TRY_NEWER_VARIABLE, tries_newer};
use softhca_control::setting;
use softhca_device::{Context, completion_vectors};
use softhca_os::event_pipe::EventPipe;
use softhca_os::fork::PerProcess;
use softhca_os::{event_pipe, heap, last_errno, signals};
use softhca_types::{Result, require};
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Its address tells this copy of the provider from any other.
static NAME: [u8; 8] = *b"softhca\0";

/// The start of libibverbs' `verbs_sysfs_dev`.
#[repr(C)]
struct SysfsDevice {
    _list_and_match: [usize; 4],
    _flags: u32,
    _uverbs_name: [c_char; 64],
    _cdev: u64,
    name: [c_char; 64],
}

/// libibverbs' `verbs_device`.
#[repr(C)]
struct VerbsDevice {
    public: ibv_device,
    ops: *const DriverOps,
    _private: [usize; 16],
}

/// libibverbs' `verbs_device_ops`.
#[repr(C)]
struct DriverOps {
    name: *const c_char,
    abi_versions: [u32; 2],
    _tables: [usize; 2],
    match_device: unsafe extern "C" fn(*const SysfsDevice) -> bool,
    alloc_context: unsafe extern "C" fn(*mut ibv_device, c_int, *mut c_void) -> *mut u8,
    import_context: *const c_void,
    alloc_device: extern "C" fn(*const SysfsDevice) -> *mut VerbsDevice,
    uninit_device: unsafe extern "C" fn(*mut c_void),
}

const OPS: DriverOps = DriverOps {
    name: NAME.as_ptr().cast(),
    abi_versions: [1, 1],
    _tables: [0; 2],
    match_device,
    alloc_context,
    import_context: null(),
    alloc_device,
    uninit_device,
};

/// What one libibverbs is given. Its devices point here, so each context leads to its own library.
#[repr(C)]
struct Driver {
    ops: DriverOps,
    library: Library,
}

/// The libibverbs that made a device.
///
/// # Safety
/// `device` must be one of ours.
pub unsafe fn library(device: *const ibv_device) -> &'static Library {
    // SAFETY: the caller's promise, and a driver is never freed.
    unsafe { &(*(*device.cast::<VerbsDevice>()).ops.cast::<Driver>()).library }
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = start;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = before_exit;

extern "C" fn before_exit() {
    let _ = std::panic::catch_unwind(membership::before_exit);
}

extern "C" fn start() {
    let _ = std::panic::catch_unwind(|| {
        // If another copy of this file has been loaded, that one serves the devices.
        if !hooks::install() {
            return;
        }
        crate::memory::fork::watch();
        register();
        // A program that is linked with us may load its libibverbs later.
        let file = library::file_of(NAME.as_ptr().cast()).unwrap_or_default();
        let as_driver =
            file.file_name().is_some_and(|name| name.to_string_lossy().contains("-rdmav"));
        if as_driver && known().all(|known| known.address.is_none()) {
            process_log().print(
                "cannot find the libibverbs that loaded the provider, so it has no device; its file must have \"ibverbs\" in its name",
            );
        }
    });
}

/// A file that we have registered with, or declined.
struct Known {
    file: LoadedFile,
    /// An address in its libibverbs, if it has one.
    address: Option<usize>,
    next: Option<&'static Known>,
}

/// A list that only grows, so that reading it takes no lock. `ADDING` is held to add to it.
static KNOWN: AtomicPtr<Known> = AtomicPtr::new(null_mut());
static ADDING: PerProcess<Mutex<()>> = PerProcess::new();

fn known() -> impl Iterator<Item = &'static Known> {
    // SAFETY: an entry is never changed or freed. Acquire: pairs with `examine`.
    std::iter::successors(unsafe { KNOWN.load(Acquire).as_ref() }, |known| known.next)
}

/// Registers with each libibverbs that is new. Only the first to load us runs our constructor, so
/// the preload also calls this whenever one starts to list the devices. That one then holds a lock
/// which a constructor may be waiting for, so known files must not need the loader.
pub extern "C" fn register() {
    let _uncancellable = signals::defer_cancellation();
    let is_new = |file: &LoadedFile| known().all(|known| known.file != *file);
    let _ =
        std::panic::catch_unwind(|| LoadedFile::all().into_iter().filter(is_new).for_each(examine));
}

fn examine(file: LoadedFile) {
    // The loader is never called under our lock, which the constructor takes under the loader's.
    let Some(loaded) = file.open() else { return };
    let (address, library) = (loaded.address(), Library::identify(&loaded));
    let path = address.and_then(|address| library::file_of(address as *const c_void));
    let _adding = ADDING.get().lock();
    if address.is_some() && known().all(|known| known.address != address) {
        register_with(library, path);
        // It must stay in the process.
        std::mem::forget(loaded);
    }
    // Only now, as a thread that finds the entry goes straight on to list the devices.
    let entry = Known { file, address, next: known().next() };
    KNOWN.store(Box::into_raw(Box::new(entry)), Release);
}

fn register_with(library: Option<Library>, file: Option<PathBuf>) {
    let file = file.unwrap_or_default();
    let say = |rest: &str| process_log().print(format_args!("{} {rest}", file.display()));
    let unknown = format!(
        "has a provider layout that softhca does not know; it supports rdma-core {OLDEST_RELEASE} to {NEWEST_RELEASE}"
    );
    let Some(library) = library else { return say(&unknown) };
    if library.is_guess {
        match tries_newer() {
            Ok(true) => say(&format!(
                "is taken for rdma-core {}, as {TRY_NEWER_VARIABLE} asks; suspect that first if the program crashes",
                library.release
            )),
            Ok(false) => return say(&format!("{unknown}. {TRY_NEWER_VARIABLE}=1 tries it anyway")),
            Err(problem) => return say(&format!("{unknown}. {problem}")),
        }
    }
    let driver = Box::into_raw(Box::new(Driver { ops: OPS, library }));
    // SAFETY: the table is never freed, and has the layout that `identify` vouched for.
    unsafe { (library.register_driver)(driver.cast()) };
}

/// The N of a device called softhcaN.
unsafe fn device_index(name: &[c_char]) -> Option<u32> {
    // SAFETY: libibverbs ends its names with a zero.
    unsafe { CStr::from_ptr(name.as_ptr()) }
        .to_str()
        .ok()?
        .strip_prefix(DEVICE_PREFIX)?
        .parse()
        .ok()
}

unsafe extern "C" fn match_device(device: *const SysfsDevice) -> bool {
    // SAFETY: C's pointers.
    unsafe { device_index(&(*device).name).is_some() }
}

extern "C" fn alloc_device(_: *const SysfsDevice) -> *mut VerbsDevice {
    // SAFETY: calloc has no preconditions.
    unsafe { libc::calloc(1, size_of::<VerbsDevice>()).cast() }
}

/// Not `free` itself, which would then have two relocations. UCX replaces malloc by patching only
/// the first for each symbol, and our blocks would go back to the wrong allocator.
unsafe extern "C" fn uninit_device(device: *mut c_void) {
    // SAFETY: it came from `alloc_device`. The barrier keeps this from becoming an alias.
    unsafe { libc::free(std::hint::black_box(device)) }
}

/// Whether this copy of the library serves a device, with its direct verbs.
///
/// # Safety
/// `device` must be null or a device of any provider.
pub unsafe fn serves(device: *mut ibv_device) -> bool {
    static EXPLAINED: std::sync::Once = std::sync::Once::new();
    // SAFETY: every provider's device starts as a `VerbsDevice`, and its ops with their name.
    unsafe {
        let ops = if device.is_null() { null() } else { (*device.cast::<VerbsDevice>()).ops };
        let ours = !ops.is_null() && (*ops).name == OPS.name;
        if !ours && !ops.is_null() && CStr::from_ptr((*ops).name).to_bytes_with_nul() == NAME {
            EXPLAINED.call_once(|| {
                process_log()
                    .print("two copies of libsofthca are loaded, and the other one has the device")
            });
        }
        ours && options::virtio().is_none()
    }
}

unsafe extern "C" fn alloc_context(
    device: *mut ibv_device,
    cmd_fd: c_int,
    _: *mut c_void,
) -> *mut u8 {
    // SAFETY: C's pointers, and the descriptor is now ours.
    let uverbs = unsafe { OwnedFd::from_raw_fd(cmd_fd) };
    if guard::run(|| {
        heap::require_memory().and_then(|()| options::start()).map(|()| calls::start())
    })
    .is_err()
    {
        return std::ptr::null_mut();
    }
    // SAFETY: as above.
    guard::pointer(guard::Verb::ibv_open_device, || unsafe { open(device, uverbs) })
}

/// Joins the fabric of `device`. `events` and `writer` are a pipe for its asynchronous events.
unsafe fn join(device: &ibv_device, events: RawFd, writer: OwnedFd) -> Result<Arc<Context>> {
    // SAFETY: libibverbs ends its strings with a zero.
    let (index, path, events) = unsafe {
        (
            device_index(&device.name),
            CStr::from_ptr(device.ibdev_path.as_ptr()),
            EventPipe::open(events)?,
        )
    };
    // The path is FABRIC/sys/class/infiniband/NAME, unless libibverbs has ignored SYSFS_PATH, as it
    // does when the real and the effective user differ.
    let fabric = match Path::new(OsStr::from_bytes(path.to_bytes())).ancestors().nth(4) {
        Some(fabric) if fabric != Path::new("/") => fabric.into(),
        _ => setting::variable(DIR_VARIABLE).ok_or(Errno::NODEV)?,
    };
    membership::open(fabric.as_ref(), index.ok_or(Errno::NODEV)?, events, writer)
}

/// Opens an inherited context afresh, so that a forked child can make objects of its own in it.
///
/// # Safety
/// `public` must be an open context of ours.
pub unsafe fn reopen(public: *mut ibv_context) -> Result<Box<ContextHandle>> {
    // SAFETY: the caller's promise. The descriptor stays libibverbs' own.
    unsafe {
        // The parent must not read the child's events.
        let mut events = ManuallyDrop::new(OwnedFd::from_raw_fd((*public).async_fd));
        let (fresh, writer) = event_pipe::create()?;
        rustix::fs::fcntl_setfl(&fresh, rustix::fs::fcntl_getfl(&*events)?)?;
        rustix::io::dup3(&fresh, &mut events, DupFlags::CLOEXEC)?;
        Ok(ContextHandle::new(join(&*(*public).device, events.as_raw_fd(), writer)?, public))
    }
}

unsafe fn open(device: *mut ibv_device, uverbs: OwnedFd) -> Result<*mut u8> {
    drop(uverbs);
    let commands = hooks::open_commands()?;
    let (events, writer) = event_pipe::create()?;
    // SAFETY: the pipe is open.
    let context = unsafe { join(&*device, events.as_raw_fd(), writer) }?;

    // SAFETY: the block has room for this release's `verbs_context`, which ends in the
    // `ibv_context` and has its own size just before that. libibverbs takes over both descriptors.
    unsafe {
        let library = library(device);
        // A newer release fills in its own struct before we can see that it has grown.
        let slack = if library.is_guess { 4096 } else { 0 };
        let size = library.context_offset + size_of::<ContextTail>() + slack;
        let block = (library.alloc_context)(device, commands.into_raw_fd(), size, 0, 0);
        require(!block.is_null(), last_errno()).inspect_err(|_| membership::close(&context))?;
        let tail = block.add(library.context_offset).cast::<ContextTail>();
        if tail.cast::<usize>().sub(1).read() != library.context_offset + size_of::<ibv_context>() {
            process_log().print("this libibverbs has a context layout that softhca does not know");
            (library.uninit_context)(block);
            libc::free(block.cast());
            membership::close(&context);
            return Err(Errno::NOSYS);
        }
        (*tail).public.async_fd = events.into_raw_fd();
        (*tail).public.num_comp_vectors = completion_vectors() as c_int;
        let mut ops = ops::table(library.release, context.hca.model());
        // A newer release may read more slots.
        ops.resize(2 * ops.len(), null());
        (*tail).device = Box::into_raw(ContextHandle::new(context, tail.cast())).into();
        (library.set_ops)(block, ops.as_ptr());
        Ok(block)
    }
}

pub unsafe extern "C" fn free_context(public: *mut ibv_context) {
    let _uncancellable = signals::defer_cancellation();
    // SAFETY: C's pointers. The block and the device were allocated in `open`.
    let _ = guard::run(|| unsafe {
        let library = library((*public).device);
        // A forked child only closes its copies of the descriptors.
        let device = (*public.cast::<ContextTail>()).device.load(Acquire);
        // libibverbs closes these two numbers, which may have become the program's.
        if !(*device).has_its_pipe() {
            (*public).async_fd = -1;
        }
        if !hooks::is_for_commands((*public).cmd_fd) {
            (*public).cmd_fd = -1;
        }
        if !(*device).is_inherited() {
            (*device).close();
            drop(Box::from_raw(device));
        }
        let block = public.cast::<u8>().sub(library.context_offset);
        (library.uninit_context)(block);
        libc::free(block.cast());
        Ok(())
    });
}
