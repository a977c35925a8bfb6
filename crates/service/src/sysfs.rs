//! The sysfs tree that libibverbs finds through SYSFS_PATH.
//!
//! The tree outlives the service and is updated in place, because libibverbs takes a device folder
//! with a new modification time for a new device.

use crate::device::Device;
use softhca_control::fabric::{DEVICE_PREFIX, SYSFS};
use softhca_types::limits::{PKEYS, PORT};
use std::fs;
use std::io::{ErrorKind, Result};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

const VERBS: &str = "class/infiniband_verbs";

struct Tree {
    root: PathBuf,
}

impl Tree {
    /// Writes one line, so that a reader sees all of the old one or all of the new one.
    fn put(&self, path: impl AsRef<Path>, line: &str) -> Result<()> {
        let (path, text) = (self.root.join(path), format!("{line}\n"));
        if fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        fs::create_dir_all(path.parent().unwrap_or(&self.root))?;
        let draft = self.root.join("draft");
        fs::write(&draft, text)?;
        fs::rename(draft, path)
    }

    fn put_only_folder(&self, parent: &Path, name: &str) -> Result<()> {
        let parent = self.root.join(parent);
        fs::create_dir_all(parent.join(name))?;
        let mut others = fs::read_dir(parent)?.flatten().filter(|entry| entry.file_name() != name);
        others.try_for_each(|entry| fs::remove_dir(entry.path()))
    }

    /// Keeps the machine's real devices listed.
    fn link_real_devices(&self) -> Result<()> {
        for class in ["class/infiniband", VERBS, "class/infiniband_mad"] {
            let real = fs::read_dir(Path::new("/sys").join(class)).into_iter().flatten().flatten();
            for entry in real {
                let dir = self.root.join(class);
                fs::create_dir_all(&dir)?;
                match symlink(entry.path(), dir.join(entry.file_name())) {
                    Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn put_device(&self, name: &str, uverbs: &Path, device: &Device) -> Result<()> {
        let dir = Path::new("class/infiniband").join(name);
        self.put(dir.join("node_type"), "1: CA")?;
        self.put(dir.join("node_guid"), &hex_groups(&device.guid))?;
        self.put(dir.join("sys_image_guid"), &hex_groups(&device.guid))?;
        self.put(dir.join("node_desc"), "softhca")?;
        self.put(dir.join("fw_ver"), env!("CARGO_PKG_VERSION"))?;
        self.put(dir.join("device/numa_node"), "-1")?;
        if let Some(entry) = device.gids.iter().flatten().next() {
            self.put_only_folder(&dir.join("device/net"), &entry.interface)?;
        }

        let port = dir.join(format!("ports/{PORT}"));
        self.put(port.join("link_layer"), "Ethernet")?;
        for (index, pkey) in PKEYS.iter().enumerate() {
            self.put(port.join(format!("pkeys/{index}")), &format!("{pkey:#06x}"))?;
        }
        for (index, entry) in device.gids.iter().enumerate() {
            let (gid, interface) =
                entry.as_ref().map_or(([0; 16], "lo"), |e| (e.gid, &e.interface));
            self.put(port.join(format!("gid_attrs/types/{index}")), "RoCE v2")?;
            self.put(port.join(format!("gid_attrs/ndevs/{index}")), interface)?;
            self.put(port.join(format!("gids/{index}")), &hex_groups(&gid))?;
        }

        // The preload opens /dev/null for the device node, and libibverbs compares the numbers.
        let null = fs::metadata("/dev/null")?.rdev();
        self.put(uverbs.join("dev"), &format!("{}:{}", libc::major(null), libc::minor(null)))?;
        self.put(uverbs.join("abi_version"), "1")?;
        self.put(uverbs.join("ibdev"), name)
    }
}

fn hex_groups(bytes: &[u8]) -> String {
    let groups: Vec<_> =
        bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect();
    groups.join(":")
}

pub fn write_tree(fabric: &Path, devices: &[Device]) -> Result<()> {
    let tree = Tree { root: fabric.join(SYSFS) };
    tree.put(Path::new(VERBS).join("abi_version"), "6")?;
    let unused = (0..)
        .map(|number| Path::new(VERBS).join(format!("uverbs{number}")))
        .filter(|uverbs| !Path::new("/sys").join(uverbs).exists());
    for (index, (device, uverbs)) in devices.iter().zip(unused).enumerate() {
        if device.history.removed == 0 {
            tree.put_device(&format!("{DEVICE_PREFIX}{index}"), &uverbs, device)?;
        } else {
            let _ = fs::remove_dir_all(tree.root.join(uverbs));
        }
    }
    tree.link_real_devices()
}
