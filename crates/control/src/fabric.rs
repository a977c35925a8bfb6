//! Where a fabric keeps its socket, lock and sysfs tree, and the variables that point there.

use crate::debug::process_log;
use crate::setting::{switch, variable};
use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The fabric's own folder.
pub const DIR_VARIABLE: &str = "SOFTHCA_DIR";
/// The `softhca` executable, for restarting the service.
pub const COMMAND_VARIABLE: &str = "SOFTHCA_COMMAND";
/// Where libibverbs looks for devices, and for providers.
pub const SYSFS_VARIABLE: &str = "SYSFS_PATH";
pub const DRIVERS_VARIABLE: &str = "RDMAV_DRIVERS";
pub const RUNTIME_DIR_VARIABLE: &str = "SOFTHCA_RUNTIME_DIR";
pub const FABRIC_VARIABLE: &str = "SOFTHCA_FABRIC";
pub const NETDEV_VARIABLE: &str = "SOFTHCA_NETDEV";
pub const ADDR_VARIABLE: &str = "SOFTHCA_ADDR";
pub const ADOPT_VARIABLE: &str = "SOFTHCA_ADOPT";
pub const WIRE_VARIABLE: &str = "SOFTHCA_WIRE";
pub const EFA_VARIABLE: &str = "SOFTHCA_EFA";
/// The socket of a vhost-user back end, and a PCI function's address. Either makes the provider a
/// virtio driver.
pub const VHOST_USER_VARIABLE: &str = "SOFTHCA_VHOST_USER";
pub const PCI_VARIABLE: &str = "SOFTHCA_PCI";
/// How the name begins of a fabric that stands for such a device.
pub const MIRROR_PREFIX: &str = "virtio-";
pub const PCI_DEVICES: &str = "/sys/bus/pci/devices";
/// Has the provider take an rdma-core that is newer than it knows for the newest that it does.
pub const TRY_NEWER_VARIABLE: &str = "SOFTHCA_TRY_NEWER_RDMA_CORE";
/// The tags of each `--expect-traffic` that a program runs under, with commas between them.
pub const TAGS_VARIABLE: &str = "SOFTHCA_TRAFFIC_TAGS";
/// The sysfs tree, inside the fabric's view. The fabric's folder has a link to it.
pub const SYSFS: &str = "sys";
/// Device N is this followed by N.
pub const DEVICE_PREFIX: &str = "softhca";

/// The command with which a program restarts the service.
pub fn command() -> PathBuf {
    variable(COMMAND_VARIABLE).map_or("/usr/bin/softhca".into(), PathBuf::from)
}

/// Whether a value of `--wire` turns it on. Any word that does not mean off does, with a warning
/// if it is unknown.
pub fn wants_wire(word: &str) -> bool {
    switch(word).unwrap_or_else(|| {
        process_log()
            .print(format_args!("{WIRE_VARIABLE}: {word:?} is taken for on; use on or off"));
        true
    })
}

/// Whether `TRY_NEWER_VARIABLE` is on. A word that means neither on nor off is an error.
pub fn tries_newer() -> Result<bool, String> {
    let word = variable(TRY_NEWER_VARIABLE).unwrap_or_default();
    switch(&word.to_string_lossy())
        .ok_or_else(|| format!("{TRY_NEWER_VARIABLE}: {word:?} is neither on nor off"))
}

fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn about(dir: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", dir.display()))
}

/// Refuses a folder that another user could have planted or could look into.
pub fn check_private(dir: &Path) -> io::Result<()> {
    let found = fs::symlink_metadata(dir).map_err(|error| about(dir, error))?;
    if found.is_dir() && found.uid() == uid() && found.mode() & 0o077 == 0 {
        return Ok(());
    }
    let problem = "must be a folder, not a link, that belongs to this user and has mode 0700; \
                   remove it, or set SOFTHCA_RUNTIME_DIR to another place";
    Err(about(dir, io::Error::new(ErrorKind::PermissionDenied, problem)))
}

pub fn make_private(dir: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(dir) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(about(dir, error)),
        _ => check_private(dir),
    }
}

/// This user's folder of fabrics, created if it is missing.
pub fn runtime_dir() -> io::Result<PathBuf> {
    let make = |dir: PathBuf| make_private(&dir).map(|()| dir);
    if let Some(dir) = variable(RUNTIME_DIR_VARIABLE) {
        return make(std::path::absolute(dir)?);
    }
    // After su or sudo the variable may still name another user's folder.
    let session = variable("XDG_RUNTIME_DIR").map(PathBuf::from);
    if let Some(dir) = session.filter(|dir| dir.is_absolute() && check_private(dir).is_ok()) {
        return make(dir.join("softhca"));
    }
    let names = crate::owner::folder_names();
    let make_in = |parent: &str| {
        let mut tries = names.iter().map(|name| make(Path::new(parent).join(name)));
        let first = tries.next().unwrap_or(Err(ErrorKind::NotFound.into()));
        first.or_else(|error| tries.find_map(Result::ok).ok_or(error))
    };
    match make_in("/tmp") {
        Err(error)
            if matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::NotFound) =>
        {
            make_in("/dev/shm")
        }
        result => result,
    }
}

/// In the fabric's folder: a line for each networked device, after `EFA_LINE` if they stand for EFA.
pub const DEVICES_FILE: &str = "devices";
pub const EFA_LINE: &str = "efa\n";

pub fn short_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
