//! `softhca service`: runs a fabric's service in the background.

use anyhow::Result;
use rustix::fs::{Mode, OFlags};
use rustix::process::{self, Pid, Resource, Rlimit};
use softhca_service::Service;
use std::path::Path;
use std::{fs, io};

pub fn descriptors_beyond_streams() -> Vec<i32> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).filter(|&fd| fd > 2).collect()
}

/// Undoes what we inherited from whichever program happened to start us.
fn shed_inheritance() {
    for fd in descriptors_beyond_streams() {
        // SAFETY: nothing in this process uses the inherited descriptors.
        unsafe { libc::close(fd) };
    }
    // SAFETY: no handlers are installed, and a zeroed set is empty.
    unsafe {
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
    }
    suit_a_service();
}

/// Raises the limits that a service needs, and keeps its files private.
pub fn suit_a_service() {
    for resource in [Resource::Nofile, Resource::Fsize, Resource::As] {
        let maximum = process::getrlimit(resource).maximum;
        let _ = process::setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    process::umask(Mode::from_raw_mode(0o077));
}

/// Gives the child's id in the parent, and `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: this process has one thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Leaves the caller's session and lets go of its pipes, which a CI step would wait on.
fn detach() -> io::Result<()> {
    process::setsid()?;
    process::chdir("/")?;
    let null = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

/// Starts a service, unless the fabric has one. Returns when it is listening.
pub fn start(dir: &Path) -> Result<()> {
    shed_inheritance();
    match Service::bind(dir)? {
        Some(service) if fork()?.is_none() => {
            detach().map_err(Into::into).and_then(|()| service.run())
        }
        _ => Ok(()),
    }
}
