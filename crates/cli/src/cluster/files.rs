//! The cluster's own files, and the mounts by which a node looks like a machine of its own.

use super::layout::{self, DIR, Node, SHM, Shape, path};
use super::namespaces::{self, Advise};
use anyhow::{Context, Result, ensure};
use rustix::fd::AsRawFd;
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::thread::UnshareFlags;
use softhca_control::fabric::make_private;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

pub const HOSTFILE: &str = "hostfile";
/// First in the PATH.
pub const BIN: &str = "bin";
/// Holds every node's fabric.
pub const RUNTIME: &str = "run";

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const CGROUPS: &str = "/sys/fs/cgroup";
const NSSWITCH: &str = "/etc/nsswitch.conf";

fn mount_new(kind: &str, target: &str, flags: MountFlags) -> Result<()> {
    let flags = flags | MountFlags::NOSUID | MountFlags::NODEV;
    mount::mount(kind, target, kind, flags, None).or_advise(&format!("mount {target}"))
}

fn bind(source: impl AsRef<Path>, target: &str) -> Result<()> {
    mount::mount_bind_recursive(source.as_ref(), target)
        .with_context(|| format!("cannot mount over {target}"))
}

/// Brings back a folder that a mount has covered since it was opened.
fn uncover(folder: &File, target: &str) -> Result<()> {
    bind(format!("/proc/self/fd/{}", folder.as_raw_fd()), target)
}

fn hosts(shape: Shape) -> String {
    let mut text = String::from("127.0.0.1 localhost\n::1 localhost\n");
    for node in shape.nodes() {
        for nic in 0..shape.nics {
            let short = if nic == 0 { format!("{node} ") } else { String::new() };
            text += &format!("{} {short}{node}-{}\n", node.address(nic), layout::interface(nic));
        }
    }
    text
}

/// A resolver outside the cluster knows nothing of it.
fn nsswitch() -> String {
    let old = fs::read_to_string(NSSWITCH).unwrap_or_default();
    let others = old.lines().filter(|line| !line.trim_start().starts_with("hosts"));
    others.chain(["hosts: files\n"]).collect::<Vec<_>>().join("\n")
}

/// Moves us into the cluster's mount namespace, and fills the cluster's folder.
pub fn make_shared(shape: Shape) -> Result<()> {
    let command = std::env::current_exe().context("cannot find this executable")?;
    ensure!(!command.starts_with(SHM), "each node has its own {SHM}; move softhca out of there");
    namespaces::unshare(UnshareFlags::NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .or_advise("keep mounts inside the cluster")?;
    mount_new("tmpfs", SHM, MountFlags::empty())?;
    [DIR.into(), path(BIN), path(RUNTIME)].iter().try_for_each(|dir| make_private(dir))?;
    for name in ["softhca", super::ssh::NAME] {
        symlink(&command, path(BIN).join(name))?;
    }
    fs::write(path(HOSTFILE), shape.nodes().map(|node| format!("{node}\n")).collect::<String>())?;
    fs::write(path("hosts"), hosts(shape))?;
    fs::write(path("nsswitch.conf"), nsswitch())?;
    bind(path("hosts"), "/etc/hosts")?;
    if Path::new(NSSWITCH).exists() {
        bind(path("nsswitch.conf"), NSSWITCH)?;
    }
    // Once, before the nodes could race to unpack them.
    crate::libraries::find(&path(RUNTIME)).map(drop)
}

/// Call it in the node's own namespaces.
pub fn mount_own(node: Node) -> Result<()> {
    let (shared, cgroups) = (File::open(DIR)?, File::open(CGROUPS));
    mount_new("proc", "/proc", MountFlags::NOEXEC)?;
    // It lists the interfaces of whoever mounts it. In a container it must stay read-only.
    mount_new("sysfs", "/sys", MountFlags::NOEXEC)
        .or_else(|_| mount_new("sysfs", "/sys", MountFlags::NOEXEC | MountFlags::RDONLY))?;
    cgroups.iter().try_for_each(|cgroups| uncover(cgroups, CGROUPS))?;
    mount_new("tmpfs", SHM, MountFlags::empty())?;
    fs::create_dir(DIR)?;
    uncover(&shared, DIR)?;

    // Stacks choose shared memory for a peer that has their boot id or their host name.
    let new_id = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
    let own = [("boot_id", BOOT_ID, new_id), ("hostname", "/etc/hostname", format!("{node}\n"))];
    for (name, target, text) in own.into_iter().filter(|file| Path::new(file.1).exists()) {
        let source = path(format!("{node}.{name}"));
        fs::write(&source, text)?;
        bind(source, target)?;
    }
    Ok(())
}
