//! Writes the fabric's view of /sys and /dev (`softhca_control::view`), which outlives the service.

mod attributes;
mod counters;
mod pci;
mod tree;
mod watchers;

use crate::device::Device;
use crate::processes::Processes;
use crate::usage::Usage;
use softhca_control::fabric::{DEVICE_PREFIX, SYSFS};
use softhca_control::view;
use std::fs;
use std::io::Result;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Instant;
use tree::Tree;

const CLASS: &str = "/sys/class/infiniband";
const VERBS: &str = "/sys/class/infiniband_verbs";
const NODES: &str = "/dev/infiniband";
/// Stands for each device node. libibverbs compares its numbers with those in sysfs.
const NULL: &str = "/dev/null";

pub struct Sysfs {
    view: PathBuf,
    counters: counters::Counters,
    pub watchers: watchers::Watchers,
}

fn device_folder(index: usize) -> PathBuf {
    pci::folder(index).join(format!("infiniband/{DEVICE_PREFIX}{index}"))
}

/// Keeps the machine's real devices listed, and returns the names of their nodes. The machine's
/// folders may show another fabric, if `--mount` has put one there.
fn add_real_devices(tree: &mut Tree) -> Vec<std::ffi::OsString> {
    let entries = |dir| fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names = Vec::new();
    for class in [CLASS, VERBS, "/sys/class/infiniband_mad"] {
        for entry in entries(class) {
            let real = fs::canonicalize(entry.path()).ok();
            if let Some(real) = real.filter(|it| !view::is_own(it.as_os_str().as_encoded_bytes())) {
                tree.link_out(entry.path(), real);
                names.push(entry.file_name());
            }
        }
    }
    for node in entries(NODES).filter(|node| names.contains(&node.file_name())) {
        tree.link_out(node.path(), node.path());
    }
    names
}

/// The character device by which libibverbs finds and opens a device.
fn add_uverbs(tree: &mut Tree, index: usize, name: &str, numbers: &str) {
    let dir = pci::folder(index).join("infiniband_verbs").join(name);
    tree.line(dir.join("dev"), numbers);
    tree.line(dir.join("abi_version"), 1);
    tree.line(dir.join("ibdev"), format_args!("{DEVICE_PREFIX}{index}"));
    tree.link(dir.join("device"), pci::folder(index));
    tree.link(dir.join("subsystem"), VERBS);
    tree.link_out(Path::new(NODES).join(name), NULL);
    tree.link(Path::new(VERBS).join(name), dir);
}

impl Sysfs {
    pub fn new(fabric: &Path) -> Result<Sysfs> {
        let (short, target) = (fabric.join(SYSFS), Path::new(view::FOLDER).join(SYSFS));
        if !short.is_symlink() {
            let _ = fs::remove_dir_all(&short);
            symlink(target, short)?;
        }
        let (counters, watchers) = Default::default();
        Ok(Sysfs { view: fabric.join(view::FOLDER), counters, watchers })
    }

    pub fn write(&mut self, devices: &[Device], processes: &Processes) -> Result<()> {
        let (mut tree, null) = (Tree::default(), fs::metadata(NULL)?.rdev());
        let numbers = format!("{}:{}", libc::major(null), libc::minor(null));
        tree.folder(CLASS);
        tree.line(Path::new(VERBS).join("abi_version"), 6);
        tree.line("/sys/class/misc/rdma_cm/abi_version", 4);
        tree.line("/sys/class/misc/rdma_cm/dev", &numbers);
        tree.link_out(Path::new(NODES).join("rdma_cm"), NULL);
        let taken = add_real_devices(&mut tree);
        let names = (0..).map(|number| format!("uverbs{number}"));
        let names = names.filter(|name| !taken.contains(&name.into()));
        let all = devices.iter().zip(Usage::of_each(devices, processes)).zip(names).enumerate();
        for (index, ((device, usage), uverbs)) in all {
            if device.history.removed != 0 {
                continue;
            }
            let (dir, name) = (device_folder(index), format!("{DEVICE_PREFIX}{index}"));
            pci::add(&mut tree, index, device.model, &device.interface);
            attributes::add(&mut tree, &dir, device);
            self.counters.add(&mut tree, &self.view, &attributes::port_folder(&dir), &usage, false);
            tree.line(dir.join("uevent"), format_args!("NAME={name}"));
            tree.link(dir.join("device"), pci::folder(index));
            tree.link(dir.join("subsystem"), CLASS);
            tree.link(Path::new(CLASS).join(name), dir);
            add_uverbs(&mut tree, index, &uverbs, &numbers);
        }
        ["/dev", "/sys"].iter().try_for_each(|dir| tree.prune(&self.view, dir))?;
        tree.write(&self.view)
    }

    pub fn hw_counters(&self, device: usize, usage: &Usage) -> Vec<(String, u64)> {
        self.counters.of_driver(&attributes::port_folder(&device_folder(device)), usage)
    }

    pub fn write_counters(&mut self, devices: &[Device], processes: &Processes) -> Result<()> {
        let (mut tree, start) = (Tree::default(), Instant::now());
        for (index, usage) in Usage::of_each(devices, processes).iter().enumerate() {
            if devices[index].history.removed == 0 {
                let port = attributes::port_folder(&device_folder(index));
                self.counters.add(&mut tree, &self.view, &port, usage, true);
            }
        }
        self.watchers.served(start.elapsed());
        tree.write(&self.view)
    }
}
