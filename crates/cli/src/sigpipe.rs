//! Gives the command that we run the disposition of SIGPIPE that we were given.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Rust ignores SIGPIPE before `main`, so what our caller chose must be read before that.
static SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static READ_SIGPIPE: extern "C" fn() = {
    extern "C" fn read() {
        // SAFETY: there is one thread, and Rust is about to ignore the signal anyway.
        let before = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        SIGPIPE_IGNORED.store(before == libc::SIG_IGN, Relaxed);
    }
    read
};

pub fn pass_on(command: &mut Command) {
    if SIGPIPE_IGNORED.load(Relaxed) {
        // SAFETY: `signal` is async-signal-safe.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
}
