//! One bridge, and a veth pair from it to each NIC. Any NIC reaches any other, and those with the
//! same number share a subnet.

use super::filter;
use super::layout::{self, MAX_NICS, Node, PREFIX_LEN, Shape};
use super::namespaces::{self, Advise};
use super::netlink::{CREATE, Netlink, attribute, link, nested, text};
use super::protocol::Fault;
use anyhow::{Context, Result, ensure};
use libc::{IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, RTM_NEWLINK};
use rustix::fd::AsRawFd;
use rustix::thread::UnshareFlags;
use std::fs::File;
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

/// Room for the largest path MTU.
const MTU: u32 = 9000;
const CARRIER_TIMEOUT: Duration = Duration::from_secs(20);

// Interface indexes. The kernel may have put tunnels in the first few. A link whose peer has the
// same index gets its carrier up to a second late.
const LOOPBACK: u32 = 1;
const BRIDGE: u32 = 100;
const NICS: u32 = 100;
const PORTS: u32 = 1000;

const VETH_INFO_PEER: u16 = 1;
const IFLA_BR_MCAST_SNOOPING: u16 = 23;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;
const GSO_MAX_SEGS: u32 = 65535;

fn nic_index(nic: u8) -> u32 {
    NICS + u32::from(nic)
}

fn port_index(node: Node, nic: u8) -> u32 {
    PORTS + node.index() as u32 * u32::from(MAX_NICS) + u32::from(nic)
}

/// Without a link-local address, which would come late and change the GIDs.
fn bring_up(netlink: &Netlink, index: u32) -> rustix::io::Result<()> {
    let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &IN6_ADDR_GEN_MODE_NONE);
    let ipv6 = nested(libc::IFLA_AF_SPEC, &[nested(libc::AF_INET6 as u16, &[mode])]);
    // The kernel may have no IPv6.
    let _ = netlink.set_link(index, ipv6);
    netlink.switch_link(index, true)
}

pub struct Network {
    shape: Shape,
    namespace: File,
    switch: Netlink,
    nodes: Vec<Netlink>,
}

impl Network {
    /// Moves us into the switch's network namespace.
    pub fn new(shape: Shape) -> Result<Network> {
        namespaces::unshare(UnshareFlags::NEWNET)?;
        let (namespace, switch) = (File::open("/proc/self/ns/net")?, Netlink::open()?);
        let floods = nested(IFLA_INFO_DATA, &[attribute(IFLA_BR_MCAST_SNOOPING, &0u8)]);
        let kind = nested(IFLA_LINKINFO, &[text(IFLA_INFO_KIND, "bridge"), floods]);
        (switch.change(RTM_NEWLINK, CREATE, &[link(BRIDGE, None), kind]))
            .and_then(|()| bring_up(&switch, BRIDGE))
            .or_advise("make a bridge (the kernel's module `bridge`)")?;
        Ok(Network { shape, namespace, switch, nodes: Vec::new() })
    }

    /// Moves us into a new network namespace for the next node, whose links are then up.
    pub fn add(&mut self, node: Node) -> Result<()> {
        namespaces::unshare(UnshareFlags::NEWNET)?;
        let own = Netlink::open()?;
        own.switch_link(LOOPBACK, true)?;
        for nic in 0..self.shape.nics {
            self.plug(&own, node, nic).context("cannot make a NIC (the kernel's module `veth`)")?;
            self.address(&own, node, nic).context("cannot give a NIC its address")?;
        }
        let deadline = Instant::now() + CARRIER_TIMEOUT;
        for nic in 0..self.shape.nics {
            while !(own.is_running(nic_index(nic))?
                && self.switch.is_running(port_index(node, nic))?)
            {
                ensure!(Instant::now() < deadline, "the links of {node} do not come up");
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        self.nodes.push(own);
        Ok(())
    }

    fn plug(&self, own: &Netlink, node: Node, nic: u8) -> rustix::io::Result<()> {
        let (name, port) = (layout::interface(nic), port_index(node, nic));
        let peer = [
            link(port, None),
            text(libc::IFLA_IFNAME, &format!("{node}-{name}")),
            attribute(libc::IFLA_MTU, &MTU),
            attribute(libc::IFLA_NET_NS_FD, &self.namespace.as_raw_fd()),
        ];
        let peer = nested(IFLA_INFO_DATA, &[nested(VETH_INFO_PEER, &peer)]);
        let pair = [
            link(nic_index(nic), None),
            text(libc::IFLA_IFNAME, &name),
            attribute(libc::IFLA_MTU, &MTU),
            attribute(libc::IFLA_ADDRESS, &node.mac(nic)),
            nested(IFLA_LINKINFO, &[text(IFLA_INFO_KIND, "veth"), peer]),
        ];
        own.change(RTM_NEWLINK, CREATE, &pair)?;
        self.switch.set_link(port, attribute(libc::IFLA_MASTER, &BRIDGE))?;
        bring_up(&self.switch, port)?;
        bring_up(own, nic_index(nic))
    }

    /// Also lists the subnet's other NICs for good. All namespaces share the limit on what ARP
    /// learns, which by default fits 32 nodes.
    fn address(&self, own: &Netlink, node: Node, nic: u8) -> rustix::io::Result<()> {
        let (family, index) = (libc::AF_INET as u8, nic_index(nic));
        let ifaddrmsg = [&[family, PREFIX_LEN, 0, 0], index.as_bytes()].concat();
        let local = attribute(libc::IFA_LOCAL, &node.address(nic).octets());
        own.change(libc::RTM_NEWADDR, CREATE, &[ifaddrmsg, local])?;
        self.shape.nodes().filter(|&other| other != node).try_for_each(|other| {
            let state = [libc::NUD_PERMANENT, 0];
            let neighbour = [
                [&[family, 0, 0, 0], index.as_bytes(), state.as_bytes()].concat(),
                attribute(libc::NDA_DST, &other.address(nic).octets()),
                attribute(libc::NDA_LLADDR, &other.mac(nic)),
            ];
            own.change(libc::RTM_NEWNEIGH, CREATE, &neighbour)
        })
    }

    /// After this its kernel cannot answer for it, or tell anyone that it has died.
    pub fn unplug(&self, node: Node) -> Result<()> {
        let unplug = |nic| self.switch.switch_link(port_index(node, nic), false);
        (0..self.shape.nics).try_for_each(unplug).context("cannot take a link down")
    }

    /// Replaces the faults of the paths between `node` and the others.
    pub fn set_faults(&self, node: Node, faults: &[(Node, Fault)]) -> Result<()> {
        // A batch would otherwise cross the switch, and be lost, as one packet.
        let segments =
            if faults.iter().any(|(_, fault)| fault.loss > 0.0) { 1 } else { GSO_MAX_SEGS };
        for nic in 0..self.shape.nics {
            let limit = attribute(libc::IFLA_GSO_MAX_SEGS, &segments);
            self.nodes[node.index()].set_link(nic_index(nic), limit)?;
            filter::attach(&self.switch, port_index(node, nic), faults).context(
                "cannot filter packets (the kernel's modules `sch_ingress` and `cls_bpf`)",
            )?;
        }
        Ok(())
    }
}
