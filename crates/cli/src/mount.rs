//! `softhca run --mount`: shows the fabric's view under /sys and /dev, to programs that make their
//! own system calls.
//!
//! Nothing can be added to a folder of sysfs. So each that should gain an entry is covered by a
//! tmpfs, in which all that it held is mounted again.

use crate::environment;
use crate::options::Options;
use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use softhca_control::command::WatchCounters;
use softhca_control::{fabric, view};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

const NODES: &str = "/dev/infiniband";
/// In a new /dev, the old one.
const OLD_DEV: &str = ".host";

fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only sharing no descriptors would be unsafe, and these flags are for namespaces.
    unsafe { unshare_unsafe(flags) }
}

/// Without privilege that takes a user namespace, in which the user stays who it is.
fn enter_namespace() -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    if unshare(UnshareFlags::NEWNS).is_err() {
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    // Mounts made outside still come in, and ours do not get out.
    Ok(mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

fn entries(dir: &Path) -> BTreeMap<OsString, PathBuf> {
    let found = fs::read_dir(dir).into_iter().flatten().flatten();
    found.map(|entry| (entry.file_name(), entry.path())).collect()
}

fn bind(source: &Path, place: &Path) -> io::Result<()> {
    if source.is_dir() {
        fs::create_dir(place)?
    } else {
        drop(File::create(place)?)
    }
    Ok(mount::mount_bind_recursive(source, place)?)
}

/// Makes `place` show `source`. A link stays a link, so that it leads on from there.
fn repeat(source: &Path, place: &Path) -> io::Result<()> {
    match fs::read_link(source) {
        Ok(target) => symlink(target, place),
        Err(_) => bind(source, place),
    }
}

/// Makes a folder of nodes from the view's links to them.
fn add_nodes(links: &Path, place: &Path) -> io::Result<()> {
    fs::create_dir(place)?;
    fs::set_permissions(place, fs::metadata(links)?.permissions())?;
    entries(links).iter().try_for_each(|(name, link)| bind(link, &place.join(name)))
}

/// Covers `folder` with one that has the view's entries too. It is put together at `stage`.
fn extend(folder: &Path, view: &Path, stage: &Path) -> io::Result<()> {
    let is_own = |name: &OsString| view::is_own(folder.join(name).as_os_str().as_encoded_bytes());
    let (mut all, mut own) =
        (entries(folder), entries(&view.join(folder.strip_prefix("/").unwrap_or(folder))));
    // An outer `--mount` may have put another fabric's there.
    all.retain(|name, _| !is_own(name) && name != OLD_DEV);
    own.retain(|name, _| is_own(name));
    all.extend(own);

    mount::mount("softhca", stage, "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    for (name, source) in all {
        let (shown, place) = (folder.join(&name), stage.join(&name));
        let added = match shown.to_str() {
            Some(NODES) => add_nodes(&source, &place),
            // The kernel looks for `pts` beside this node, in the same mount.
            Some("/dev/ptmx") if !source.is_symlink() => bind(folder, &stage.join(OLD_DEV))
                .and_then(|()| symlink(Path::new(OLD_DEV).join(name), place)),
            Some("/dev/ptmx") if folder.join(OLD_DEV).exists() => {
                bind(&folder.join(OLD_DEV), &stage.join(OLD_DEV))
                    .and_then(|()| repeat(&source, &place))
            }
            _ => repeat(&source, &place),
        };
        // It may have gone since it was listed.
        added.or_else(|error| if source.exists() { Err(error) } else { Ok(()) })?;
    }
    Ok(mount::mount_move(stage, folder)?)
}

/// Moves this process, which has one thread, into a namespace that shows the chosen fabric.
pub fn show(options: &Options) -> Result<()> {
    let (dir, _, mut service) = environment::connect(options, &fabric::runtime_dir()?)?;
    // No hook will ask for the service, or for the counters.
    service.call(&WatchCounters {})?;
    let (view, stage) = (dir.join(view::FOLDER), dir.join("stage"));
    fabric::make_private(&stage)?;
    enter_namespace().context(
        "--mount needs a mount namespace, or else a user namespace, and this system denies them \
         (see user.max_user_namespaces, kernel.apparmor_restrict_unprivileged_userns and a \
         container's seccomp profile); without --mount, dynamically linked programs still see the device",
    )?;
    for folder in view::shared_folders().map(Path::new).filter(|folder| folder.exists()) {
        extend(folder, &view, &stage)
            .with_context(|| format!("--mount cannot add to {}", folder.display()))?;
    }
    Ok(())
}
