//! Network namespaces with no way out. Root makes them directly, anyone else in a user namespace.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};

use rustix::process::{getegid, geteuid};
use rustix::thread::{self, CapabilitySet};

use super::is_root;

/// Lasts as long as this handle or any process inside.
pub(super) struct Namespace(Arc<File>);

impl Namespace {
    pub fn new() -> io::Result<Self> {
        let user = user_namespace()?;
        let mut holder = Command::new("cat");
        // SAFETY: the closure only makes system calls.
        unsafe {
            holder.pre_exec(move || {
                user.map_or(Ok(()), join)?;
                unshare(libc::CLONE_NEWNET)
            });
        }
        while_running(holder, |proc| File::open(format!("{proc}/ns/net")))
            .map(|file| Self(Arc::new(file)))
    }

    /// Makes `command` start inside. Unless it is `privileged`, exec drops whatever capabilities
    /// the user namespace gave.
    pub fn enter(&self, command: &mut Command, privileged: bool) {
        let (user, net) = (user_namespace().unwrap(), self.0.clone());
        // SAFETY: the closure only makes system calls.
        unsafe {
            command.pre_exec(move || {
                user.map_or(Ok(()), join)?;
                join(&net)?;
                if privileged && user.is_some() { keep_net_admin() } else { Ok(()) }
            });
        }
    }

    /// The handle, as another process's standard input.
    pub fn as_stdin(&self) -> Stdio {
        self.0.try_clone().unwrap().into()
    }
}

/// One for the whole test process, so that a veth pair may join any two network namespaces.
fn user_namespace() -> io::Result<Option<&'static File>> {
    static USER: OnceLock<io::Result<File>> = OnceLock::new();
    if is_root() {
        return Ok(None);
    }
    let user = USER.get_or_init(make_user_namespace).as_ref();
    user.map(Some).map_err(|error| io::Error::new(error.kind(), error.to_string()))
}

fn make_user_namespace() -> io::Result<File> {
    let mut holder = Command::new("cat");
    // SAFETY: the closure only makes a system call.
    unsafe { holder.pre_exec(|| unshare(libc::CLONE_NEWUSER)) };
    while_running(holder, |proc| {
        fs::write(format!("{proc}/setgroups"), "deny")?;
        fs::write(format!("{proc}/uid_map"), format!("{0} {0} 1", geteuid().as_raw()))?;
        fs::write(format!("{proc}/gid_map"), format!("{0} {0} 1", getegid().as_raw()))?;
        File::open(format!("{proc}/ns/user"))
    })
}

/// Gives `inspect` the /proc folder of `holder`, which must run until its input ends.
fn while_running<T>(
    mut holder: Command,
    inspect: impl FnOnce(&str) -> io::Result<T>,
) -> io::Result<T> {
    let mut holder = holder.stdin(Stdio::piped()).spawn()?;
    let result = inspect(&format!("/proc/{}", holder.id()));
    holder.wait()?;
    result
}

fn join(namespace: &File) -> io::Result<()> {
    Ok(thread::move_into_link_name_space(namespace.as_fd(), None)?)
}

fn unshare(kind: libc::c_int) -> io::Result<()> {
    // SAFETY: a new user or network namespace changes no memory or descriptor.
    if unsafe { libc::unshare(kind) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn keep_net_admin() -> io::Result<()> {
    let mut sets = thread::capabilities(None)?;
    sets.inheritable = CapabilitySet::NET_ADMIN;
    thread::set_capabilities(None, sets)?;
    Ok(thread::configure_capability_in_ambient_set(CapabilitySet::NET_ADMIN, true)?)
}
