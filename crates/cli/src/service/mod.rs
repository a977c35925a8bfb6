//! The service: one process per fabric that answers control commands and notices deaths. No data
//! passes through it.

mod cm;
mod commands;
mod device;
mod interfaces;
mod multicast;
mod pipes;
mod port;
mod processes;
mod server;
mod sysfs;
mod xrc;

use anyhow::{Context, Result};
use rustix::fd::OwnedFd;
use rustix::fs::{FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{self, Resource, Rlimit};
use softhca_control::command::ConfMtu;
use softhca_control::{fabric, socket};
use softhca_shm::notice;
use softhca_types::{Counter, Qpn};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use zerocopy::IntoBytes;

/// In the fabric's folder: a line for each networked device.
pub const DEVICES_FILE: &str = "devices";

/// Everything that the service knows.
pub struct Fabric {
    dir: PathBuf,
    /// Readable when an interface has changed.
    watcher: Option<OwnedFd>,
    /// Whether the devices or the tree still lack a change, because something failed.
    is_behind: bool,
    devices: Vec<device::Device>,
    processes: processes::Processes,
    domains: xrc::Domains,
    groups: multicast::Groups,
    pipes: pipes::Pipes,
    cm: cm::ConnectionManager,
}

impl Fabric {
    /// Brings the devices into line with their interfaces.
    fn follow_interfaces(&mut self) {
        self.watcher.iter().for_each(interfaces::drain);
        let mut changed = std::mem::replace(&mut self.is_behind, true);
        let Ok(addresses) = interfaces::addresses() else { return };
        self.is_behind = false;
        for index in 0..self.devices.len() {
            let device = &mut self.devices[index];
            let (before, Ok(link)) = (device.history, device.link()) else {
                self.is_behind = true;
                continue;
            };
            device.follow(link.as_ref(), &addresses);
            changed |= device.history.as_bytes() != before.as_bytes();
            if let Some(mtu) = link.map(|link| link.mtu).filter(|&mtu| mtu != device.mtu) {
                let _ = commands::issue(self, &ConfMtu { device: index as u32, mtu });
            }
        }
        if changed {
            // A program that gets the event goes on to read the tree.
            self.is_behind |= sysfs::write_tree(&self.dir, &self.devices).is_err();
            self.processes.announce_change(notice::PORT_CHANGED);
            self.cm.serve(&self.devices);
        }
    }

    /// Takes the packets on a device's port that are for no process.
    fn receive(&mut self, device: usize) {
        let mads = self.devices[device].receive_mads(&mut self.processes.counters);
        let foreign = self.cm.receive(&self.devices, device, &mads);
        self.processes.counters[Counter::Misaddressed as usize] += foreign;
    }

    /// Releases all that a process held.
    fn leave(&mut self, process: u8) {
        self.devices
            .iter_mut()
            .flat_map(|device| &mut device.port)
            .for_each(|port| port.release(process));
        let released = self.domains.leave(process);
        if self.groups.leave(process) {
            self.processes.announce_change(0);
        }
        self.processes.leave(process);
        self.settle(&released);
    }

    /// Ends or hands on XRC QPs that have lost a holder, and frees the ids of departed processes
    /// that have none.
    fn settle(&mut self, released: &[Qpn]) {
        let mut has_moved = false;
        for &qpn in released {
            has_moved |= self.domains.settle(qpn);
            if self.domains.qp(qpn).is_err() {
                self.processes.clear_qp_record(qpn);
            }
        }
        if has_moved {
            let ports = self.devices.iter_mut().flat_map(|device| &mut device.port);
            ports.for_each(|port| port.divert(&self.domains.moved));
            self.processes.announce_change(0);
        }
        self.processes.reap(|process| self.domains.holds_qp_of(process));
    }
}

/// Undoes what we inherited from whichever program happened to start us.
fn shed_inheritance() {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = entries.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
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
    for resource in [Resource::Nofile, Resource::Fsize, Resource::As] {
        let maximum = process::getrlimit(resource).maximum;
        let _ = process::setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    process::umask(Mode::from_raw_mode(0o077));
}

/// Forks, and returns true in the child.
fn fork() -> io::Result<bool> {
    // SAFETY: this process has one thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(pid == 0),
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

/// Starts a service in the background, unless the fabric has one. Returns when it is listening.
pub fn start(dir: &Path) -> Result<()> {
    shed_inheritance();
    fabric::check_private(dir)?;
    let mut lock = File::options().create(true).append(true).open(dir.join("lock"))?;
    match rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => return Ok(()),
        result => result.context("cannot lock the fabric")?,
    }

    let fabric = Fabric {
        dir: dir.into(),
        // Before the devices, so that no change is missed.
        watcher: interfaces::watch().ok(),
        is_behind: false,
        devices: device::Device::all_of(dir)?,
        processes: processes::Processes::new()?,
        domains: xrc::Domains::default(),
        groups: multicast::Groups::default(),
        pipes: pipes::Pipes::new()?,
        cm: cm::ConnectionManager::new(dir).context("cannot start the connection manager")?,
    };
    sysfs::write_tree(dir, &fabric.devices)
        .with_context(|| format!("cannot write the sysfs tree in {}", dir.display()))?;
    let socket_path = dir.join(socket::FILE_NAME);
    let _ = fs::remove_file(&socket_path);
    let listener = socket::listen(dir).context("cannot make the service's socket")?;

    if !fork()? {
        return Ok(());
    }
    detach()?;
    // This is only for people to read, so a full folder is no reason to stop.
    let _ = lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id()));
    let outcome = server::serve(&listener, fabric);
    // The lock is still ours, so this cannot be the next service's socket.
    let _ = fs::remove_file(socket_path);
    let _ = fs::remove_file(dir.join(softhca_control::cm::FOLDER).join(socket::FILE_NAME));
    let _ = lock.set_len(0);
    Ok(outcome?)
}
