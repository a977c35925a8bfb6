//! A device's parent: a PCI function, by which programs place a NIC and tell it from others.

use super::tree::Tree;
use softhca_control::view::PCI_DOMAIN;
use softhca_types::Model;
use softhca_types::limits::{PART_ID, VENDOR_ID};
use std::fs;
use std::path::{Path, PathBuf};

const ETHERNET_CONTROLLER: u32 = 0x02_0000;
/// Sixteen lanes of PCIe 4.0, which is nominal and does not limit the port's rate.
const GENERATION: u16 = 4;
const SPEED: &str = "16.0 GT/s PCIe";
const LANES: u16 = 16;
const DRIVERS: &str = "/sys/bus/pci/drivers";

/// The bus of device `index`, and its function there. NCCL takes functions that share a bus for
/// parts of one NIC.
fn address(index: usize) -> (String, String) {
    let bus = format!("{PCI_DOMAIN}:{:02x}", index % 256);
    (bus.clone(), format!("{bus}:{:02x}.0", index / 256))
}

pub fn folder(index: usize) -> PathBuf {
    let (bus, function) = address(index);
    format!("/sys/devices/pci{bus}/{function}").into()
}

/// A type 0 header with one capability, PCI Express.
fn config_space(vendor: u16, device: u16) -> [u8; 256] {
    const EXPRESS: usize = 0x40;
    let link = GENERATION | LANES << 4;
    let words = [
        (0x00, vendor),
        (0x02, device),
        (0x04, 0x0004), // a bus master
        (0x06, 0x0010), // with capabilities
        (0x0a, (ETHERNET_CONTROLLER >> 8) as u16),
        (0x2c, vendor),
        (0x2e, device),
        (0x34, EXPRESS as u16),
        (EXPRESS, 0x0010),
        (EXPRESS + 0x02, 0x0002), // version 2, an endpoint
        (EXPRESS + 0x0c, link),   // at most
        (EXPRESS + 0x12, link),   // now
    ];
    let mut space = [0; 256];
    words.iter().for_each(|&(at, word)| space[at..at + 2].copy_from_slice(&word.to_le_bytes()));
    space
}

/// A list such as "0-3,8" as the kernel's mask of `width` bits.
fn cpu_mask(list: &str, width: usize) -> String {
    let mut words = vec![0u32; width.div_ceil(32)];
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for cpu in first.parse().unwrap_or(width)..=last.parse().unwrap_or(0).min(width - 1) {
            words[cpu / 32] |= 1 << (cpu % 32);
        }
    }
    let digits = |at: usize| (width - 32 * at).min(32).div_ceil(4);
    let words = words.iter().enumerate().rev();
    words.map(|(at, word)| format!("{word:00$x}", digits(at))).collect::<Vec<_>>().join(",")
}

/// The device is as near to one CPU as to another, so it has a NUMA node only where all do.
fn add_locality(tree: &mut Tree, dir: &Path, bus: &Path) {
    let system = |name| fs::read_to_string(Path::new("/sys/devices/system").join(name));
    let node = system("node/online").ok().and_then(|nodes| nodes.trim().parse::<i32>().ok());
    tree.line(dir.join("numa_node"), node.unwrap_or(-1));
    let (Ok(online), Ok(possible)) = (system("cpu/online"), system("cpu/possible")) else { return };
    let last = possible.trim().rsplit(['-', ',']).next().and_then(|last| last.parse().ok());
    let (list, mask) = (online.trim(), cpu_mask(online.trim(), last.unwrap_or(0usize) + 1));
    tree.line(dir.join("local_cpulist"), list);
    tree.line(dir.join("local_cpus"), &mask);
    tree.line(bus.join("cpulistaffinity"), list);
    tree.line(bus.join("cpuaffinity"), &mask);
}

pub fn add(tree: &mut Tree, index: usize, model: Model, interface: &str) {
    let (vendor, device) = (model.limits().vendor_id as u16, model.limits().part_id as u16);
    let driver = if model.is_efa() { "efa" } else { "softhca" };
    let ((bus, function), dir) = (address(index), folder(index));
    for (name, id) in [("vendor", vendor), ("device", device)] {
        tree.line(dir.join(name), format_args!("{id:#06x}"));
        tree.line(dir.join(format!("subsystem_{name}")), format_args!("{id:#06x}"));
    }
    tree.line(dir.join("class"), format_args!("{ETHERNET_CONTROLLER:#08x}"));
    tree.line(dir.join("revision"), "0x00");
    tree.line(dir.join("irq"), 0);
    tree.line(dir.join("enable"), 1);
    tree.bytes(dir.join("config"), config_space(vendor, device));
    tree.bytes(dir.join("resource"), format!("{0:#018x} {0:#018x} {0:#018x}\n", 0).repeat(7));
    for when in ["current", "max"] {
        tree.line(dir.join(format!("{when}_link_speed")), SPEED);
        tree.line(dir.join(format!("{when}_link_width")), LANES);
    }
    let [_, class, subclass, programming] = ETHERNET_CONTROLLER.to_be_bytes();
    // With EFA's ids here, libibverbs would give the device to libefa.
    let [maker, part] = [VENDOR_ID, PART_ID].map(|id| id as u16);
    let alias = format!(
        "pci:v{maker:08X}d{part:08X}sv{maker:08X}sd{part:08X}\
         bc{class:02X}sc{subclass:02X}i{programming:02X}"
    );
    let ids = format!("{vendor:04X}:{device:04X}");
    let uevent = format!(
        "DRIVER={driver}\nPCI_CLASS={ETHERNET_CONTROLLER:X}\nPCI_ID={ids}\nPCI_SUBSYS_ID={ids}\n\
         PCI_SLOT_NAME={function}\nMODALIAS={alias}"
    );
    tree.line(dir.join("modalias"), alias);
    tree.line(dir.join("uevent"), uevent);

    let net = dir.join("net").join(interface);
    tree.folder(&net);
    for name in ["address", "dev_id", "dev_port", "ifindex", "mtu", "operstate", "statistics"] {
        let real = Path::new("/sys/class/net").join(interface).join(name);
        real.exists().then(|| tree.link_out(net.join(name), real));
    }

    let bus_dir = dir.with_file_name("pci_bus").join(&bus);
    add_locality(tree, &dir, &bus_dir);
    tree.folder(&bus_dir);
    tree.link(Path::new("/sys/class/pci_bus").join(bus), bus_dir);
    tree.link(dir.join("subsystem"), "/sys/bus/pci");
    tree.link(dir.join("driver"), Path::new(DRIVERS).join(driver));
    tree.link(Path::new(DRIVERS).join(driver).join(&function), &dir);
    tree.link(Path::new("/sys/bus/pci/devices").join(function), dir);
}

#[test]
fn masks_are_written_as_the_kernel_writes_them() {
    assert_eq!(cpu_mask("0-1", 2), "3");
    assert_eq!(cpu_mask("0,2-3", 12), "00d");
    assert_eq!(cpu_mask("0-3,32-35", 40), "0f,0000000f");
}
