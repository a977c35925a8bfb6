//! What the preload calls us for: commands that libibverbs means for the kernel, and hooks.

use super::guard;
use crate::memory::{MADVISE, SEEN, advice, locking, pinning, remap::Remap};
use crate::{last_thread, membership};
use rustix::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use softhca_control::debug::process_log;
use softhca_control::hooks;
use softhca_control::hooks::{
    Call, Change, GetSeen, Hooks, Madvise, MainLives, Mlockall, Mremap, Register,
};
use softhca_os::descriptor::off_stdio;
use softhca_os::{global_symbol, last_errno};
use softhca_types::{Qpn, Result, VERSION, require};
use std::ffi::{c_int, c_void};

/// These make no sense for reading, and so tell our descriptors from any of the program's.
const COMMAND_FLAGS: OFlags = OFlags::RDONLY.union(OFlags::APPEND).union(OFlags::SYNC);
static HOOKS: Hooks = Hooks {
    version: VERSION,
    command,
    listing: super::driver::register,
    madvise,
    catch_up,
    mlockall,
    main_ended: last_thread::review,
    change,
    mremap,
    is_registered,
    marks: &softhca_os::pause::MARKS,
    efadv: &super::efadv::TABLE,
};

/// Returns false if another copy of this library has the preload.
pub fn install() -> bool {
    let (Some(register), Some(seen)) =
        (global_symbol(hooks::REGISTER), global_symbol(hooks::GET_SEEN))
    else {
        return true;
    };
    // SAFETY: the preload defines these with these types.
    let (register, seen) = unsafe {
        (
            std::mem::transmute::<*mut c_void, Register>(register),
            std::mem::transmute::<*mut c_void, GetSeen>(seen),
        )
    };
    match register(&HOOKS) {
        hooks::ACCEPTED => {
            if let Some(lives) = global_symbol(hooks::MAIN_LIVES) {
                // SAFETY: as above.
                let lives = unsafe { std::mem::transmute::<*mut c_void, MainLives>(lives) };
                last_thread::MAIN_LIVES.get_or_init(|| lives);
            }
            MADVISE.get_or_init(|| global_symbol(c"madvise").map_or(0, |found| found.addr()));
            SEEN.set(seen()).is_ok()
        }
        hooks::TAKEN => false,
        _ => {
            process_log().print("libsofthca and libsofthca_preload are of different releases");
            false
        }
    }
}

/// A descriptor for libibverbs' commands. Writing to it fails, unless the preload has us answer.
pub fn open_commands() -> Result<OwnedFd> {
    rustix::fs::open("/dev/null", COMMAND_FLAGS | OFlags::CLOEXEC, Mode::empty())
        .and_then(off_stdio)
}

pub fn is_for_commands(fd: c_int) -> bool {
    // SAFETY: the calls report a descriptor that is not open.
    let Some(fd) = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) }) else { return false };
    rustix::fs::fcntl_getfl(fd).is_ok_and(|flags| flags.contains(COMMAND_FLAGS))
        && rustix::fs::fstat(fd).is_ok_and(|found| found.st_rdev == libc::makedev(1, 3))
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
        require(is_for_commands(fd), Errno::BADF)?;
        require(len == size_of::<CreateChannel>() && !request.is_null(), Errno::OPNOTSUPP)?;
        // SAFETY: C's pointers.
        unsafe {
            let request = request.cast::<CreateChannel>().read_unaligned();
            require(request.command == CREATE_COMP_CHANNEL, Errno::OPNOTSUPP)?;
            let reply = guard::output(request.fd)?;
            *reply = guard::call(guard::Verb::ibv_create_comp_channel, membership::create_channel)
                .map_err(Errno::from_raw_os_error)?
                .into_raw_fd();
        }
        Ok(len as isize)
    });
    answered.unwrap_or(-1)
}

extern "C" fn catch_up(qpn: Qpn) {
    let _ = std::panic::catch_unwind(|| membership::catch_up(qpn));
}

fn outcome(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(last_errno()) }
}

unsafe extern "C" fn madvise(addr: *mut c_void, len: usize, advice: c_int, next: Madvise) -> c_int {
    // SAFETY: it is the program's own call.
    let pass_on = || outcome(unsafe { next(addr, len, advice) });
    guard::run(|| advice::madvise(addr.addr(), len, advice, pass_on)).map_or(-1, |()| 0)
}

unsafe extern "C" fn mlockall(flags: c_int, next: Mlockall) -> c_int {
    // SAFETY: the call takes a plain number.
    let pass_on = |flags| outcome(unsafe { next(flags) });
    guard::run(|| locking::mlockall(flags, pass_on)).map_or(-1, |()| 0)
}

unsafe extern "C" fn change(
    change: Change,
    start: usize,
    len: usize,
    call: Call,
    data: *mut c_void,
) {
    let mut is_called = false;
    // SAFETY: it is the program's own call.
    let mut call = || !std::mem::replace(&mut is_called, true) && unsafe { call(data) };
    let _ = guard::run(|| {
        pinning::around(change, start..start.saturating_add(len), &mut call);
        Ok(())
    });
    // In case of a panic before it.
    call();
}

unsafe extern "C" fn mremap(
    old: usize,
    old_len: usize,
    new_len: usize,
    flags: c_int,
    target: usize,
    next: Mremap,
) -> isize {
    let _uncancellable = softhca_os::signals::defer_cancellation();
    // SAFETY: it is the program's own call, or a part of that.
    let pass_on = |Remap { old, old_len, new_len, flags, target }| match unsafe {
        next(old, old_len, new_len, flags, target)
    } {
        -1 => Err(last_errno()),
        new => Ok(new as usize),
    };
    // SAFETY: as above.
    guard::run(|| unsafe { Remap { old, old_len, new_len, flags, target }.run(pass_on) })
        .map_or(-1, |new| new as isize)
}

extern "C" fn is_registered(start: usize, len: usize) -> bool {
    guard::run(|| Ok(pinning::is_registered(&(start..start.saturating_add(len))))) == Ok(true)
}
