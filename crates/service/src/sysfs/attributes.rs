//! A device's and its port's attributes, in the formats of Linux's drivers/infiniband/core/sysfs.c.

use super::tree::Tree;
use crate::device::Device;
use softhca_abi::IBV_PORT_ACTIVE;
use softhca_types::limits::{PKEYS, PORT};
use std::path::{Path, PathBuf};

/// A file that anyone can open and whose `read` gives EINVAL, as that of an empty GID entry's
/// attribute does.
const UNREADABLE: &str = "/proc/thread-self/ns/uts";

fn hex_groups(bytes: &[u8]) -> String {
    let groups: Vec<_> =
        bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect();
    groups.join(":")
}

pub fn port_folder(device: &Path) -> PathBuf {
    device.join(format!("ports/{PORT}"))
}

pub fn add(tree: &mut Tree, dir: &Path, device: &Device) {
    tree.line(
        dir.join("node_type"),
        if device.model.is_efa() { "7: unspecified" } else { "1: CA" },
    );
    tree.line(dir.join("node_guid"), hex_groups(&device.guid));
    tree.line(dir.join("sys_image_guid"), hex_groups(&device.guid));
    tree.line(dir.join("node_desc"), "softhca");
    tree.line(dir.join("fw_ver"), env!("CARGO_PKG_VERSION"));
    // Most drivers add these two, and ibstat shows them.
    tree.line(dir.join("hca_type"), "softhca");
    tree.line(dir.join("hw_rev"), format_args!("{:x}", device.describe().config.hw_ver));
    add_port(tree, &port_folder(dir), device);
}

fn add_port(tree: &mut Tree, dir: &Path, device: &Device) {
    let port = device.describe_port(&Default::default());
    let (config, lid) = (port.config, port.lid);
    let (state, phys_state) = match config.state {
        IBV_PORT_ACTIVE => ("ACTIVE", "LinkUp"),
        _ => ("DOWN", "Disabled"),
    };
    tree.line(dir.join("state"), format_args!("{}: {state}", { config.state }));
    tree.line(dir.join("phys_state"), format_args!("{}: {phys_state}", config.phys_state));
    tree.line(dir.join("rate"), crate::device::RATE);
    tree.line(dir.join("lid"), format_args!("{lid:#x}"));
    tree.line(dir.join("lid_mask_count"), 0);
    tree.line(dir.join("sm_lid"), "0x0");
    tree.line(dir.join("sm_sl"), 0);
    tree.line(dir.join("cap_mask"), format_args!("{:#010x}", { config.port_cap_flags }));
    let (limits, is_efa) = (device.model.limits(), device.model.is_efa());
    tree.line(dir.join("link_layer"), if is_efa { "Unknown" } else { "Ethernet" });
    for (index, pkey) in PKEYS[..limits.pkeys].iter().enumerate() {
        tree.line(dir.join(format!("pkeys/{index}")), format_args!("{pkey:#06x}"));
    }
    for (index, entry) in device.gids[..limits.gids].iter().enumerate() {
        let [gid, kind, ndev] = ["gids", "gid_attrs/types", "gid_attrs/ndevs"]
            .map(|table| dir.join(format!("{table}/{index}")));
        // In an order that never shows a GID without its attributes.
        if let Some(entry) = entry {
            if is_efa {
                tree.line(kind, "IB/RoCE v1");
                tree.link_out(ndev, UNREADABLE);
            } else {
                tree.line(kind, "RoCE v2");
                tree.line(ndev, &entry.interface);
            }
            tree.line(gid, hex_groups(&entry.gid));
        } else {
            tree.line(gid, hex_groups(&[0; 16]));
            tree.link_out(kind, UNREADABLE);
            tree.link_out(ndev, UNREADABLE);
        }
    }
}
