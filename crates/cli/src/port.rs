//! `softhca port`: changes the ports of a running fabric.

use crate::cluster::exec;
use crate::cluster::layout::Node;
use crate::options::Options;
use crate::running;
use anyhow::{Context, Result, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use rustix::io::Errno;
use softhca_control::command::{ALL_DEVICES, LimitMtu, SwitchPorts};
use softhca_control::fabric::DEVICE_PREFIX;
use softhca_shm::SWITCHABLE_DEVICES;

#[derive(Subcommand)]
pub enum Change {
    /// Take the ports down, as if their cables were pulled
    Down(Ports),
    /// Bring them up again
    Up(Ports),
    /// Set their active MTU, as far as their interfaces allow
    Mtu {
        #[arg(value_parser = PossibleValuesParser::new(["256", "512", "1024", "2048", "4096"]).try_map(|text| text.parse::<u32>()))]
        bytes: u32,
        #[command(flatten)]
        ports: Ports,
    },
}

#[derive(Args)]
pub struct Ports {
    /// Only this device's, such as softhca1
    #[arg(long, value_parser = device)]
    device: Option<u32>,

    /// In a cluster, this node's
    #[arg(long)]
    node: Option<Node>,

    #[command(flatten)]
    options: Options,
}

fn device(name: &str) -> Result<u32, String> {
    let name = name.trim().to_ascii_lowercase();
    let index = name.strip_prefix(DEVICE_PREFIX).unwrap_or(&name).parse().ok();
    index.filter(|&index| index < SWITCHABLE_DEVICES).ok_or_else(|| {
        format!("name a device, from {DEVICE_PREFIX}0 to {DEVICE_PREFIX}{}", SWITCHABLE_DEVICES - 1)
    })
}

fn apply_on(node: Node, change: &Change, device: Option<u32>) -> Result<()> {
    let action = match change {
        Change::Down(_) => "down".into(),
        Change::Up(_) => "up".into(),
        Change::Mtu { bytes, .. } => format!("mtu {bytes}"),
    };
    let choice = device.map(|device| format!("--device={device}"));
    let words = ["port"].into_iter().chain(action.split(' ')).chain(choice.as_deref());
    exec::ask(node, &words.collect::<Vec<_>>()).map(drop)
}

pub fn apply(change: &Change) -> Result<()> {
    let (Change::Down(ports) | Change::Up(ports) | Change::Mtu { ports, .. }) = change;
    if let Some(node) = ports.node {
        return apply_on(node, change, ports.device);
    }
    let (options, device) = (&ports.options, ports.device.unwrap_or(ALL_DEVICES));
    let Some(mut service) = running::service(options)? else { bail!(running::absence(options)?) };
    let changed = match *change {
        Change::Down(_) => service.call(&SwitchPorts { device, up: 0 }),
        Change::Up(_) => service.call(&SwitchPorts { device, up: 1 }),
        Change::Mtu { bytes, .. } => service.call(&LimitMtu { device, bytes }),
    };
    if changed == Err(Errno::NODEV) {
        bail!("there is no {DEVICE_PREFIX}{device}; `softhca status` lists the devices");
    }
    changed.context("cannot change the ports")
}
