//! Just enough of libibverbs for one RDMA write, through `dlopen`: the command must start, and say
//! what is wrong, where there is no libibverbs. A probe exits when done, so nothing is destroyed.

use super::finding::{Failure, REPORT_IT};
use softhca_abi::*;
use softhca_types::Result;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, ptr, thread};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const DEVICE: &str = "softhca0";
const PORT: u8 = 1;

/// Calls a function of a [`Library`], given as `name(argument => type, ...) -> type`.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let address = $library.symbol(stringify!($name))?;
        mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> $result>(address)($($argument),*)
    }};
}

/// As [`call`], for a function that returns an object or sets errno.
macro_rules! create {
    ($library:expr, $name:ident $arguments:tt -> $result:ty) => {{
        let object = call!($library, $name $arguments -> *mut $result);
        if object.is_null() {
            return Err(failed(stringify!($name), io::Error::last_os_error()));
        }
        object
    }};
}

fn failed(name: &str, error: io::Error) -> Failure {
    Failure::new(format!("{name}: {error}"), REPORT_IT)
}

fn check(name: &str, errno: c_int) -> Result<(), Failure> {
    match errno {
        0 => Ok(()),
        _ => Err(failed(name, io::Error::from_raw_os_error(errno))),
    }
}

#[derive(Clone, Copy)]
pub struct Library(*mut c_void);

impl Library {
    /// Loads libibverbs, or returns the loader's complaint.
    pub fn open() -> Result<Self, String> {
        Self::load(Path::new("libibverbs.so.1"))
    }

    fn load(path: &Path) -> Result<Self, String> {
        let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: `path` is a C string, and so is what dlerror gives after a failure.
        unsafe {
            let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            if handle.is_null() {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
            }
            Ok(Self(handle))
        }
    }

    fn symbol(self, name: &str) -> Result<*mut c_void, Failure> {
        let c_name = CString::new(name).expect("an identifier has no NUL");
        // SAFETY: the handle is open and `c_name` is a C string.
        let address = unsafe { libc::dlsym(self.0, c_name.as_ptr()) };
        if address.is_null() {
            return Err(Failure::new(format!("{name} is missing"), "reinstall its library"));
        }
        Ok(address)
    }

    /// The real path of libibverbs.
    pub fn path(self) -> Result<PathBuf, Failure> {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: dladdr fills `info` for any address that dlsym gave.
        let name = unsafe {
            libc::dladdr(self.symbol("ibv_get_device_list")?, info.as_mut_ptr());
            CStr::from_ptr(info.assume_init().dli_fname)
        };
        let path = Path::new(OsStr::from_bytes(name.to_bytes()));
        path.canonicalize().map_err(|error| failed("realpath", error))
    }

    pub fn open_device(self) -> Result<Device, Failure> {
        // SAFETY: the prototypes are those of verbs.h, and the list has `count` entries.
        unsafe {
            let mut count = 0;
            let list =
                call!(self, ibv_get_device_list(&mut count => *mut c_int) -> *mut *mut ibv_device);
            for index in 0..count as usize {
                let device = *list.add(index);
                if CStr::from_ptr((*device).name.as_ptr()).to_bytes() == DEVICE.as_bytes() {
                    let context =
                        create!(self, ibv_open_device(device => *mut ibv_device) -> ibv_context);
                    return Ok(Device { library: self, context });
                }
            }
        }
        Err(Failure::new(
            format!("libibverbs does not list {DEVICE}"),
            "reinstall softhca on a file system that is not mounted noexec, and do not run it set-user-ID",
        ))
    }
}

pub struct Device {
    library: Library,
    context: *mut ibv_context,
}

/// What a peer must know to connect to an endpoint and write to its buffer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    gid: [u8; 16],
    pub buffer: u64,
    rkey: u32,
    qp_num: u32,
}

impl Device {
    /// Memory from the `softhcadv_alloc` of `provider`, which libibverbs has already loaded.
    pub fn allocate(&self, provider: &Path, size: usize) -> Result<*mut u8, Failure> {
        let provider =
            Library::load(provider).map_err(|problem| Failure::new(problem, REPORT_IT))?;
        // SAFETY: the prototype is that of softhcadv.h, and the context is open.
        Ok(unsafe {
            create!(provider, softhcadv_alloc(self.context => *mut ibv_context, size => usize) -> u8)
        })
    }

    /// Registers a buffer and makes an RC queue pair.
    ///
    /// # Safety
    /// The buffer must stay valid for writing until the process exits.
    pub unsafe fn endpoint(&self, buffer: *mut u8, size: usize) -> Result<Endpoint, Failure> {
        let Self { library, context } = *self;
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        let none = ptr::null_mut();
        // SAFETY: the prototypes are those of verbs.h, and each object is checked before its use.
        unsafe {
            let pd = create!(library, ibv_alloc_pd(context => *mut ibv_context) -> ibv_pd);
            let mr = create!(library, ibv_reg_mr(
                pd => *mut ibv_pd, buffer => *mut u8, size => usize, access => u32) -> ibv_mr);
            let cq = create!(library, ibv_create_cq(
                context => *mut ibv_context, 1 => c_int, none => *mut c_void, none => *mut c_void,
                0 => c_int) -> ibv_cq);
            let mut attr = ibv_qp_init_attr {
                qp_type: IBV_QPT_RC,
                send_cq: cq,
                recv_cq: cq,
                cap: ibv_qp_cap { max_send_wr: 1, max_send_sge: 1, ..Default::default() },
                sq_sig_all: 1,
                ..Default::default()
            };
            let qp = create!(library, ibv_create_qp(
                pd => *mut ibv_pd, &mut attr => *mut ibv_qp_init_attr) -> ibv_qp);
            let mut gid = ibv_gid::default();
            if call!(library, ibv_query_gid(
                context => *mut ibv_context, PORT => u8, 0 => c_int, &mut gid => *mut ibv_gid) -> c_int)
                != 0
            {
                return Err(failed("ibv_query_gid", io::Error::last_os_error()));
            }
            let address = Address {
                gid: gid.raw,
                buffer: buffer as u64,
                rkey: (*mr).rkey,
                qp_num: (*qp).qp_num,
            };
            Ok(Endpoint { library, qp, lkey: (*mr).lkey, address })
        }
    }
}

pub struct Endpoint {
    library: Library,
    qp: *mut ibv_qp,
    lkey: u32,
    pub address: Address,
}

impl Endpoint {
    pub fn connect(&self, peer: &Address) -> Result<(), Failure> {
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: peer.gid },
            hop_limit: 64,
            ..Default::default()
        };
        let mut attr = ibv_qp_attr {
            port_num: PORT,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
            ah_attr: ibv_ah_attr { grh, is_global: 1, port_num: PORT, ..Default::default() },
            path_mtu: IBV_MTU_1024,
            dest_qp_num: peer.qp_num,
            timeout: 16,
            retry_cnt: 7,
            ..Default::default()
        };
        let to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let to_rtr = path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let to_rts = retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
        for (state, mask) in [(IBV_QPS_INIT, to_init), (IBV_QPS_RTR, to_rtr), (IBV_QPS_RTS, to_rts)]
        {
            attr.qp_state = state;
            // SAFETY: the prototype is that of verbs.h, and the queue pair is live.
            let errno = unsafe {
                call!(self.library, ibv_modify_qp(
                    self.qp => *mut ibv_qp, &mut attr => *mut ibv_qp_attr, IBV_QP_STATE | mask => u32) -> c_int)
            };
            check("ibv_modify_qp", errno)?;
        }
        Ok(())
    }

    /// Writes the start of our buffer to `offset` in the peer's, and waits for the completion.
    pub fn write(&self, length: usize, peer: &Address, offset: usize) -> Result<(), Failure> {
        let mut sge = ibv_sge { addr: self.address.buffer, length: length as u32, lkey: self.lkey };
        let mut wr = ibv_send_wr {
            opcode: IBV_WR_RDMA_WRITE,
            sg_list: &mut sge,
            num_sge: 1,
            ..Default::default()
        };
        wr.wr.rdma.remote_addr = peer.buffer + offset as u64;
        wr.wr.rdma.rkey = peer.rkey;
        let mut wc = ibv_wc::default();

        // SAFETY: these are the bodies of verbs.h's inline ibv_post_send and ibv_poll_cq.
        unsafe {
            let ops = &(*(*self.qp).context).ops;
            let post_send = ops.post_send.expect("libibverbs fills every op");
            let poll_cq = ops.poll_cq.expect("libibverbs fills every op");
            check("ibv_post_send", post_send(self.qp, &mut wr, &mut ptr::null_mut()))?;
            while poll_cq((*self.qp).send_cq, 1, &mut wc) == 0 {
                thread::yield_now();
            }
        }
        if wc.status == IBV_WC_SUCCESS {
            return Ok(());
        }
        // SAFETY: the prototype is that of verbs.h, and the result a static C string.
        let status = unsafe {
            CStr::from_ptr(
                call!(self.library, ibv_wc_status_str(wc.status => ibv_wc_status) -> *const c_char),
            )
        };
        Err(Failure::new(format!("the write failed: {}", status.to_string_lossy()), REPORT_IT))
    }
}
