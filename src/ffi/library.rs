//! Finds each libibverbs in the process, and looks up its private entry points.
//!
//! Their symbol versions change with the ABI number, and a Python wheel carries a copy under
//! another name, so nothing is imported at link time.

use softhca_abi::{ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_qp, ibv_qp_ex};
use softhca_types::limits::{ABI_NUMBERS, RELEASES};
use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub const OLDEST_RELEASE: u32 = *RELEASES.start();
pub const NEWEST_RELEASE: u32 = *RELEASES.end();

/// The private layouts, newest first: the first release that has each, its ABI number, a symbol
/// that tells it from older ones with that number, and where `ibv_context` is in `verbs_context`.
const LAYOUTS: [(u32, u32, Option<&CStr>, usize); 6] = [
    (65, 65, None, 368),
    (64, 64, None, 368),
    (62, 59, Some(c"ibv_query_port_speed"), 352),
    (59, 59, None, 344),
    (57, 57, None, 320),
    (36, 34, Some(c"ibv_query_qp_data_in_order"), 320),
];

#[derive(Clone, Copy)]
pub struct Library {
    /// The first release with this layout.
    pub release: u32,
    /// A wrong guess would corrupt the program's memory, so only the user may risk one.
    pub is_guess: bool,
    pub context_offset: usize,
    /// Where `verbs_qp` continues after an `ibv_qp_ex`, which has grown within one ABI number.
    pub qp_ex_size: usize,
    pub register_driver: unsafe extern "C" fn(ops: *const c_void),
    pub alloc_context: unsafe extern "C" fn(
        *mut ibv_device,
        cmd_fd: c_int,
        size: usize,
        offset: usize,
        driver: u32,
    ) -> *mut u8,
    pub set_ops: unsafe extern "C" fn(context: *mut u8, ops: *const *const ()),
    pub uninit_context: unsafe extern "C" fn(context: *mut u8),
    pub init_cq:
        unsafe extern "C" fn(*mut ibv_cq, *mut ibv_context, *mut ibv_comp_channel, *mut c_void),
}

/// The bit of `verbs_qp.comp_mask` that makes `ibv_qp_to_qp_ex` succeed.
pub const VERBS_QP_EX: u32 = 1 << 1;

/// Finds `verbs_qp.comp_mask` by asking `ibv_qp_to_qp_ex` about each place in turn.
fn probe_qp_ex_size(
    to_qp_ex: unsafe extern "C" fn(*mut ibv_qp) -> *mut ibv_qp_ex,
) -> Option<usize> {
    (offset_of!(ibv_qp_ex, wr_atomic_write)..=size_of::<ibv_qp_ex>()).step_by(8).find(|&offset| {
        let mut scratch = [0u64; 2 * size_of::<ibv_qp_ex>() / 8];
        // SAFETY: `offset` is inside `scratch`, and the call only reads that one field.
        unsafe {
            scratch.as_mut_ptr().byte_add(offset).cast::<u32>().write(VERBS_QP_EX);
            !to_qp_ex(scratch.as_mut_ptr().cast()).is_null()
        }
    })
}

/// The name by which the file that holds `address` was loaded.
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` fills in plain data, with a name that lives as long as the library.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| CStr::from_ptr(info.dli_fname))?
    };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

/// The release in the library's real name, such as 44 in libibverbs-1de1263b.so.1.14.44.0.
fn release_in_name(symbol: *mut c_void) -> Option<u32> {
    let path = std::fs::canonicalize(file_of(symbol)?).ok()?;
    path.file_name()?.to_str()?.split_once(".so.1.")?.1.split('.').nth(1)?.parse().ok()
}

/// A file in the process that may be a libibverbs.
#[derive(PartialEq)]
pub struct LoadedFile {
    base: u64,
    name: CString,
}

/// The loader's handle of one.
pub struct Loaded {
    handle: *mut c_void,
}

impl LoadedFile {
    /// Every one, whether or not its symbols are global.
    pub fn all() -> Vec<LoadedFile> {
        unsafe extern "C" fn note(
            object: *mut libc::dl_phdr_info,
            _: usize,
            files: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes a C string, and the vector below.
            let (base, name, files) = unsafe {
                let files = &mut *files.cast::<Vec<LoadedFile>>();
                ((*object).dlpi_addr, CStr::from_ptr((*object).dlpi_name), files)
            };
            let file = Path::new(OsStr::from_bytes(name.to_bytes())).file_name();
            if file.is_some_and(|file| file.to_string_lossy().contains("ibverbs")) {
                files.push(LoadedFile { base, name: name.into() });
            }
            0
        }
        // They are opened afterwards, since `dlopen` takes the loader's locks in the other order.
        let mut files = Vec::<LoadedFile>::new();
        // SAFETY: `note` expects this vector.
        unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut files).cast()) };
        files
    }

    pub fn open(&self) -> Option<Loaded> {
        // SAFETY: RTLD_NOLOAD loads nothing. `dlerror` clears the error that a miss leaves.
        let (handle, _) = unsafe {
            (libc::dlopen(self.name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD), libc::dlerror())
        };
        (!handle.is_null()).then(|| Loaded { handle })
    }
}

impl Loaded {
    /// An address that tells its libibverbs from other copies. `None` if it has none.
    pub fn address(&self) -> Option<usize> {
        self.symbol(c"verbs_set_ops").map(|symbol| symbol.addr())
    }

    fn symbol(&self, name: &CStr) -> Option<*mut c_void> {
        // SAFETY: the handle is open. `dlerror` clears the error that a miss leaves.
        let (found, _) = unsafe { (libc::dlsym(self.handle, name.as_ptr()), libc::dlerror()) };
        (!found.is_null()).then_some(found)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and ours.
        unsafe { libc::dlclose(self.handle) };
    }
}

impl Library {
    /// `None` for a layout that we do not know. A release that is too new is taken for the newest
    /// that we do, and marked as a guess.
    #[expect(clippy::missing_transmute_annotations, reason = "the fields give the types")]
    pub fn identify(loaded: &Loaded) -> Option<Library> {
        use std::mem::transmute;
        let symbol = |name: &CStr| loaded.symbol(name);
        let (newest, newest_abi, _, newest_offset) = LAYOUTS[0];
        let later =
            (newest_abi + 1..=*ABI_NUMBERS.end()).map(|abi| (newest, abi, None, newest_offset));
        let (release, abi, register, context_offset) =
            LAYOUTS.into_iter().chain(later).find_map(|(release, abi, sign, offset)| {
                let register = symbol(&CString::new(format!("verbs_register_driver_{abi}")).ok()?)?;
                sign.is_none_or(|sign| symbol(sign).is_some())
                    .then_some((release, abi, register, offset))
            })?;
        // Layouts have changed without a new ABI number before.
        let is_guess = abi > newest_abi
            || release_in_name(register).is_some_and(|named| named > NEWEST_RELEASE);
        // SAFETY: these functions have had the same signatures in every known release.
        unsafe {
            Some(Library {
                release,
                is_guess,
                context_offset,
                qp_ex_size: probe_qp_ex_size(transmute(symbol(c"ibv_qp_to_qp_ex")?))?,
                register_driver: transmute(register),
                alloc_context: transmute(symbol(c"_verbs_init_and_alloc_context")?),
                set_ops: transmute(symbol(c"verbs_set_ops")?),
                uninit_context: transmute(symbol(c"verbs_uninit_context")?),
                init_cq: transmute(symbol(c"verbs_init_cq")?),
            })
        }
    }
}
