//! Starts the service from inside someone else's process, which must see no SIGCHLD and no child.

use libc::{c_char, c_int, c_void};
use softhca_os::mapping::Mapping;
use softhca_os::signals;
use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;

const CANNOT_RUN: c_int = 127;

/// The middle process: runs the command and reaps it. It cannot exec the command itself, because
/// exec would make its exit raise SIGCHLD after all.
extern "C" fn run_and_reap(argv: *mut c_void) -> c_int {
    let argv: *const *mut c_char = argv.cast();
    let no_environment = [std::ptr::null_mut()];
    let (mut pid, mut status) = (0, 0);
    // SAFETY: `argv` is a null-terminated list that the suspended caller keeps alive.
    unsafe {
        if libc::posix_spawn(&mut pid, *argv, null(), null(), argv, no_environment.as_ptr()) != 0 {
            return CANNOT_RUN;
        }
        libc::syscall(libc::SYS_wait4, pid, &raw mut status, 0, 0);
    }
    c_int::from(status != 0)
}

/// Runs `command service DIR`, which returns once a service is listening or another holds the lock.
pub fn start_service(command: &Path, dir: &Path) -> io::Result<()> {
    let program = CString::new(command.as_os_str().as_bytes())?;
    let dir = CString::new(dir.as_os_str().as_bytes())?;
    let mut argv = [program.as_ptr(), c"service".as_ptr(), dir.as_ptr(), null()];
    let stack = Mapping::anonymous(128 << 10)?;
    let mut status = 0;
    let _blocked = signals::block();
    // SAFETY: CLONE_VFORK suspends this thread while the child uses `stack` and `argv`, and no
    // handler can run in the child. With no exit signal, only a __WCLONE wait sees it.
    unsafe {
        let top = stack.start().add(stack.size()).cast();
        let flags = libc::CLONE_VM | libc::CLONE_VFORK;
        let pid = libc::clone(run_and_reap, top, flags, argv.as_mut_ptr().cast());
        if pid < 0 {
            return Err(io::Error::last_os_error());
        }
        libc::syscall(libc::SYS_wait4, pid, &raw mut status, libc::__WALL, 0);
    }
    match libc::WEXITSTATUS(status) {
        0 => Ok(()),
        CANNOT_RUN => Err(io::Error::other(format!("cannot run {}", command.display()))),
        _ => Err(io::Error::other("the service could not start")),
    }
}
