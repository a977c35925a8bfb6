//! The system calls that make a cluster's processes. Each of those has one thread.

use crate::daemon;
use anyhow::{Context, Result};
use rustix::fd::AsFd;
use rustix::io::{self, retry_on_intr};
use rustix::process::{Pid, Signal, WaitOptions, getegid, geteuid, kill_process, waitpid};
use rustix::thread::{self, CapabilitySet, UnshareFlags};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

/// Follows any refusal that a policy of the system may have caused.
pub const ADVICE: &str = "a cluster needs user namespaces, which this system denies or limits.\n  \
     Ubuntu 24.04: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0\n  \
     Docker: --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
     --security-opt systempaths=unconfined\n  \
     Elsewhere: see sysctl user.max_user_namespaces and its neighbours";

pub trait Advise<T> {
    /// Like `context`, with the usual cures after the cause.
    fn or_advise(self, action: &str) -> Result<T>;
}

impl<T, E: std::fmt::Display> Advise<T> for Result<T, E> {
    fn or_advise(self, action: &str) -> Result<T> {
        self.map_err(|cause| anyhow::anyhow!("cannot {action}: {cause}; {ADVICE}"))
    }
}

pub fn unshare(namespaces: UnshareFlags) -> Result<()> {
    // SAFETY: the descriptor table is not among them, and there is no other thread.
    unsafe { thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }
        .or_advise("make a namespace")
}

/// Enters a user namespace with our own user and group, unless we need none. Commands lose the
/// capabilities as they start, so they run as they would outside.
pub fn gain_privileges() -> Result<()> {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN;
    if thread::capabilities(None)?.effective.contains(needed) {
        return Ok(());
    }
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| fs::write("/proc/self/uid_map", format!("{user} {user} 1")))
        .and_then(|()| fs::write("/proc/self/gid_map", format!("{group} {group} 1")))
        .or_advise("map this user in a namespace")
}

/// Gives the child's id in the parent, and `None` in the child.
pub fn fork() -> Result<Option<Pid>> {
    daemon::fork().context("cannot start a process")
}

/// Forks the first process of a new PID namespace.
pub fn fork_init() -> Result<Option<Pid>> {
    unshare(UnshareFlags::NEWPID)?;
    fork()
}

/// Allows another [`fork_init`].
pub fn leave_childs_namespace() -> Result<()> {
    let own = File::open("/proc/self/ns/pid")?;
    thread::move_into_link_name_space(own.as_fd(), None).context("cannot leave a PID namespace")
}

/// Returns when the child and everything in its PID namespace have gone.
pub fn end(init: Pid) {
    let _: io::Result<_> = kill_process(init, Signal::KILL)
        .and_then(|()| retry_on_intr(|| waitpid(Some(init), WaitOptions::empty())));
}

/// Takes the user's command out of our command line, where `pgrep -f` would find it on every node.
pub fn shorten_command_line() -> Option<()> {
    // Fields 48 and 49 are the bounds of the arguments. The name, field 2, may hold spaces.
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let mut bounds = stat.rsplit_once(") ")?.1.split(' ').skip(48 - 3).map(str::parse::<u64>);
    let (start, end) = (bounds.next()?.ok()?, bounds.next()?.ok()?);
    let mut line = b"softhca cluster".to_vec();
    line.resize(end.checked_sub(start + 1)? as usize, 0);
    File::options().write(true).open("/proc/self/mem").ok()?.write_all_at(&line, start).ok()
}

pub fn set_variable(name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) {
    // SAFETY: there is no other thread.
    unsafe { std::env::set_var(name, value) };
}

/// Keeps the descriptors that we inherited from the commands that we start.
pub fn withhold_descriptors() {
    for fd in daemon::descriptors_beyond_streams() {
        // SAFETY: it only sets a flag.
        unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}
