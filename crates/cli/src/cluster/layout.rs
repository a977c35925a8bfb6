//! The names, addresses and paths of a cluster.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub const MAX_NODES: u8 = 250;
pub const MAX_NICS: u8 = 16;
pub const MAX_PORTS: usize = 512;

/// Each node has its own. Every system has the folder, so mounting there leaves no trace.
pub const SHM: &str = "/dev/shm";
/// The cluster's files, which all of its nodes share.
pub const DIR: &str = "/dev/shm/.softhca-cluster";

/// The first two bytes of every address. The range is kept for benchmarks of networks.
const NETWORK: [u8; 2] = [198, 18];
pub const PREFIX_LEN: u8 = 24;

pub fn path(name: impl AsRef<Path>) -> PathBuf {
    Path::new(DIR).join(name)
}

pub fn switch_socket() -> PathBuf {
    path("switch.socket")
}

/// Outside, any user could make the folder.
pub fn is_inside() -> bool {
    softhca_control::fabric::check_private(DIR.as_ref()).is_ok() && switch_socket().exists()
}

pub fn interface(nic: u8) -> String {
    format!("eth{nic}")
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Shape {
    pub nodes: u8,
    pub nics: u8,
}

impl Shape {
    pub fn nodes(self) -> impl Iterator<Item = Node> + Clone {
        (0..self.nodes).map(Node)
    }

    pub fn check(self, node: Node) -> anyhow::Result<()> {
        let last = Node(self.nodes - 1);
        anyhow::ensure!(node <= last, "there is no {node}; the last of this cluster is {last}");
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Node(u8);

impl Node {
    pub const FIRST: Node = Node(0);

    pub fn index(self) -> usize {
        self.0.into()
    }

    /// The last byte of its addresses, IP and Ethernet.
    pub fn host_byte(self) -> u8 {
        self.0 + 1
    }

    pub fn address(self, nic: u8) -> Ipv4Addr {
        Ipv4Addr::new(NETWORK[0], NETWORK[1], nic, self.host_byte())
    }

    pub fn mac(self, nic: u8) -> [u8; 6] {
        [0x02, 0, NETWORK[0], NETWORK[1], nic, self.host_byte()]
    }

    pub fn socket(self) -> PathBuf {
        path(format!("{self}.socket"))
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "node{}", self.0)
    }
}

/// Takes any of a node's names or addresses.
impl FromStr for Node {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Node, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let name = text.split_once("-eth").map_or(&*text, |parts| parts.0);
        let index = match text.parse().map(|address: Ipv4Addr| address.octets()) {
            Ok([network @ .., _, host]) if network == NETWORK => host.checked_sub(1),
            _ => name.strip_prefix("node").and_then(|number| number.parse().ok()),
        };
        let node = index.filter(|&index| index < MAX_NODES).map(Node);
        node.ok_or("name a node of the cluster, such as node1")
    }
}
