//! The flags of `run` and `env` that make the provider the driver of a virtio device.

use crate::RunOptions;
use anyhow::{Context, Result, bail, ensure};
use softhca_control::fabric::{
    MIRROR_PREFIX, PCI_DEVICES, PCI_VARIABLE, VHOST_USER_VARIABLE, short_hash,
};
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

const UIO: &str = "uio_pci_generic";
const VIRTIO_VENDOR: &str = "0x1af4";
/// virtio-rdma, and virtio-fs as its carrier.
const DEVICE_IDS: [&str; 2] = ["0x106a", "0x105a"];

#[derive(clap::Args)]
#[command(next_help_heading = "Virtio")]
pub struct Driver {
    /// Use the device of the `softhca vhost-user` that listens here, through its virtqueues
    #[arg(long, env = VHOST_USER_VARIABLE, value_name = "PATH", conflicts_with = "pci")]
    vhost_user: Option<PathBuf>,

    /// In a guest, as root: use the device at this PCI address, such as 00:05.0
    #[arg(long, env = PCI_VARIABLE, value_name = "ADDRESS", value_parser = address)]
    pci: Option<String>,
}

/// As sysfs has it.
fn address(text: &str) -> Result<String, &'static str> {
    let parse = || {
        let (slot, function) = text.trim().split_once('.')?;
        let numbers =
            slot.split(':').chain([function]).map(|hex| u16::from_str_radix(hex, 16).ok());
        match numbers.collect::<Option<Vec<_>>>()?[..] {
            [bus, slot, function] => Some(format!("0000:{bus:02x}:{slot:02x}.{function:x}")),
            [domain, bus, slot, function] => {
                Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"))
            }
            _ => None,
        }
    };
    parse().ok_or("use an address as lspci prints it, such as 00:05.0")
}

fn driver_of(device: &Path) -> Option<String> {
    Some(fs::read_link(device.join("driver")).ok()?.file_name()?.to_string_lossy().into())
}

/// Hands a function to `uio_pci_generic`, unless the kernel is using it.
fn bind(address: &str) -> Result<()> {
    let function = Path::new(PCI_DEVICES).join(address);
    let id = |name| fs::read_to_string(function.join(name)).context("there is no such function");
    let is_virtio =
        id("vendor")?.trim() == VIRTIO_VENDOR && DEVICE_IDS.contains(&id("device")?.trim());
    ensure!(is_virtio, "it is neither a virtio RDMA device nor a vhost-user-fs-pci");
    let driver = driver_of(&function);
    if driver.as_deref() == Some(UIO) {
        return Ok(());
    }
    let uio = Path::new("/sys/bus/pci/drivers").join(UIO);
    ensure!(uio.exists(), "its driver is not loaded; run `modprobe {UIO}`");
    let is_virtio_child =
        |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with("virtio");
    let mut children = fs::read_dir(&function)?.flatten().filter(is_virtio_child);
    if let Some(user) = children.find_map(|child| driver_of(&child.path())) {
        bail!("the kernel's {user} has it; keep that module from loading, or run `rmmod {user}`");
    }
    fs::write(function.join("driver_override"), UIO).context("binding it needs root")?;
    if driver.is_some() {
        fs::write(function.join("driver/unbind"), address)?;
    }
    fs::write(uio.join("bind"), address).with_context(|| format!("{UIO} does not take it"))
}

impl Driver {
    pub fn is_chosen(&self) -> bool {
        self.vhost_user.is_some() || self.pci.is_some()
    }

    /// Readies the device, and has `options` choose the fabric that stands for it in this host's
    /// sysfs. Returns the variables for programs.
    pub fn prepare(&self, options: &mut RunOptions) -> Result<Vec<(&'static str, OsString)>> {
        let chosen: (_, OsString) = match (&self.vhost_user, &self.pci) {
            (Some(path), _) => {
                let (is_socket, name) =
                    (fs::metadata(path).is_ok_and(|it| it.file_type().is_socket()), path.display());
                ensure!(
                    is_socket,
                    "{name} is no socket; start `softhca vhost-user --socket {name}`"
                );
                (VHOST_USER_VARIABLE, std::path::absolute(path)?.into())
            }
            (None, Some(address)) => {
                bind(address).with_context(|| format!("cannot use the PCI function {address}"))?;
                (PCI_VARIABLE, address.into())
            }
            (None, None) => return Ok(Vec::new()),
        };
        let is_plain = options.fabric.device_variables().iter().all(|(_, value)| value.is_empty());
        ensure!(
            is_plain && !options.debugging.concerns_traffic(),
            "the back end carries the traffic, so give --netdev, --addr, --wire, --capture and \
             faults other than call= to `softhca vhost-user`; it has no --efa"
        );
        options.fabric.fabric = format!("{MIRROR_PREFIX}{:016x}", short_hash(&chosen.1));
        Ok(vec![chosen])
    }
}
