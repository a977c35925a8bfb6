//! Finds out which libibverbs has loaded us, and looks up its private entry points.
//!
//! Their symbol versions change with the ABI number, so nothing is imported at link time.

use softhca_abi::{ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_qp, ibv_qp_ex};
use softhca_control::limits::RELEASES;
use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;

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

pub struct Library {
    /// The first release with this layout.
    pub release: u32,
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

/// The release in the library's real name, such as 44 in libibverbs.so.1.14.44.0.
fn release_in_name(symbol: *mut c_void) -> Option<u32> {
    // SAFETY: `dladdr` fills in plain data, with a name that lives as long as the library.
    let path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(symbol, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| CStr::from_ptr(info.dli_fname))?
    };
    let path = std::fs::canonicalize(OsStr::from_bytes(path.to_bytes())).ok()?;
    path.file_name()?.to_str()?.strip_prefix("libibverbs.so.1.")?.split('.').nth(1)?.parse().ok()
}

/// The loaded libibverbs, whether or not its symbols are global.
pub fn handle() -> Option<*mut c_void> {
    // SAFETY: RTLD_NOLOAD loads nothing and runs nothing.
    let handle =
        unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) };
    (!handle.is_null()).then_some(handle)
}

impl Library {
    /// `None` for a layout that we do not know. A guess would corrupt the program's memory.
    #[expect(clippy::missing_transmute_annotations, reason = "the fields give the types")]
    pub fn identify(handle: *mut c_void) -> Option<Library> {
        use std::mem::transmute;
        let symbol = |name: &CStr| {
            // SAFETY: the handle is open. `dlerror` clears the error that a miss leaves.
            let (found, _) = unsafe { (libc::dlsym(handle, name.as_ptr()), libc::dlerror()) };
            (!found.is_null()).then_some(found)
        };
        let (release, register, context_offset) =
            LAYOUTS.into_iter().find_map(|(release, abi, sign, offset)| {
                let register = symbol(&CString::new(format!("verbs_register_driver_{abi}")).ok()?)?;
                sign.is_none_or(|sign| symbol(sign).is_some())
                    .then_some((release, register, offset))
            })?;
        // Layouts have changed without a new ABI number before.
        if release_in_name(register).is_some_and(|named| named > NEWEST_RELEASE) {
            return None;
        }
        // SAFETY: these functions have had the same signatures in every known release.
        unsafe {
            Some(Library {
                release,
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
