//! What the preload calls us for: commands that libibverbs means for the kernel, and `madvise`.

use super::guard;
use crate::memory::advice;
use crate::sys::fork::PerProcess;
use crate::sys::{Errno, event_pipe, global_symbol, require};
use parking_lot::Mutex;
use rustix::fd::IntoRawFd;
use softhca_control::hooks::{self, HasAdvised, Hooks, Register};
use std::ffi::{c_int, c_void};

/// The command descriptors of open contexts.
static COMMAND_FDS: PerProcess<Mutex<Vec<c_int>>> = PerProcess::new();
static HOOKS: Hooks = Hooks { version: softhca_control::VERSION, command, madvise };

/// Returns false if another copy of this library has the preload.
pub fn install() -> bool {
    let (Some(register), Some(has_advised)) =
        (global_symbol(hooks::REGISTER), global_symbol(hooks::HAS_ADVISED))
    else {
        return true;
    };
    // SAFETY: the preload defines these with these types.
    let (register, has_advised) = unsafe {
        (
            std::mem::transmute::<*mut c_void, Register>(register),
            std::mem::transmute::<*mut c_void, HasAdvised>(has_advised),
        )
    };
    match register(&HOOKS) {
        hooks::ACCEPTED => advice::HAS_ADVISED.set(has_advised).is_ok(),
        hooks::TAKEN => false,
        _ => {
            crate::sys::complain("libsofthca and libsofthca_preload are of different releases");
            false
        }
    }
}

pub fn watch_commands(fd: c_int, open: bool) {
    let mut fds = COMMAND_FDS.get().lock();
    fds.retain(|&known| known != fd);
    fds.extend(open.then_some(fd));
}

/// The kernel's `ib_uverbs_cmd_hdr` and `ib_uverbs_create_comp_channel`.
#[repr(C)]
struct CreateChannel {
    command: u32,
    _words: [u16; 2],
    fd: *mut c_int,
}

unsafe extern "C" fn command(fd: c_int, request: *const c_void, len: usize) -> isize {
    const CREATE_COMP_CHANNEL: u32 = 17;
    let answered = guard::run(|| {
        // Any write may come here, even from a signal handler, so most must leave before the lock.
        let is_null_device = || {
            // SAFETY: `fstat` fills in plain data, and reports a bad descriptor.
            unsafe {
                let mut found: libc::stat = std::mem::zeroed();
                libc::fstat(fd, &mut found) == 0 && found.st_rdev == libc::makedev(1, 3)
            }
        };
        require(is_null_device() && COMMAND_FDS.get().lock().contains(&fd), Errno::BADF)?;
        require(len == size_of::<CreateChannel>() && !request.is_null(), Errno::OPNOTSUPP)?;
        // SAFETY: C's pointers.
        unsafe {
            let request = request.cast::<CreateChannel>().read_unaligned();
            require(request.command == CREATE_COMP_CHANNEL, Errno::OPNOTSUPP)?;
            let reply = guard::output(request.fd)?;
            *reply = event_pipe::create()?.into_raw_fd();
        }
        Ok(len as isize)
    });
    answered.unwrap_or(-1)
}

unsafe extern "C" fn madvise(addr: *mut c_void, len: usize, advice: c_int) -> c_int {
    guard::run(|| advice::madvise(addr.addr(), len, advice)).map_or(-1, |()| 0)
}
