//! Two hosts on one wire: sandboxes in network namespaces of their own, joined by a veth pair.

use std::process::Command;

use super::{Output, Sandbox, build, run_apart, run_pair_at, wait_until};

/// Each host's end of the wire.
pub const INTERFACE: &str = "eth0";
/// Of a lossy wire.
pub const LOSS_PERCENT: u32 = 2;

/// Each host's addresses, from the ranges kept for documentation. They are its GIDs 0 and 1.
pub const IPV4: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
pub const IPV6: [&str; 2] = ["2001:db8::1", "2001:db8::2"];

/// Room for a path MTU of 4096.
pub(super) const MTU: u32 = 4200;

#[derive(Clone, Copy)]
pub enum Family {
    Ipv4,
    Ipv6,
}

pub struct Network {
    /// In each, `run` gives a device on [`INTERFACE`].
    pub hosts: [Sandbox; 2],
}

impl Network {
    /// How many packets [`Self::lose`] has dropped.
    pub fn lost_packets(&self) -> u64 {
        self.hosts.iter().flat_map(Sandbox::filter_counts).sum()
    }

    /// `None`, after a call to [`super::skip`], where namespaces are not to be had.
    pub fn new() -> Option<Self> {
        let host = || Sandbox::isolated(&["--netdev", INTERFACE]);
        let hosts = [host()?, host()?];

        let mut ip = Command::new("ip");
        ip.args(["link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE]);
        ip.args(["netns", "/proc/self/fd/0"]).stdin(hosts[1].namespace().unwrap().as_stdin());
        hosts[0].namespace().unwrap().enter(&mut ip, true);
        build::run(ip.env("PATH", super::command::SYSTEM_PATH));

        hosts[0].address_interface(0);
        hosts[1].address_interface(1);
        hosts.iter().for_each(Sandbox::wait_for_carrier);
        Some(Self { hosts })
    }

    /// Removes the hosts' other addresses, so that GID 0 is of this family.
    pub fn keep_only(&self, family: Family) {
        let other = match family {
            Family::Ipv4 => "-6",
            Family::Ipv6 => "-4",
        };
        for host in &self.hosts {
            host.configure(&format!("ip {other} address flush dev {INTERFACE}"));
        }
    }

    /// Makes each host lose this share of the RoCE packets that reach it.
    pub fn lose(&self, percent: u32) {
        for host in &self.hosts {
            // A batch would otherwise cross a veth pair, and be lost, as one packet.
            host.configure(&format!("ip link set {INTERFACE} gso_max_segs 1"));
            host.filter(&format!("udp dport 4791 numgen random mod 100 < {percent} counter drop"));
        }
    }

    /// Runs `line` as the server on the first host and as the client on the second.
    #[track_caller]
    pub fn run_both_sides(&self, line: &str) -> (Output, Output) {
        let [server, client] = self.hosts.each_ref().map(|host| host.run_line(line));
        run_pair_at(server, client, IPV4[0])
    }

    /// Runs a C case with its first peer on the second host.
    #[track_caller]
    pub fn run_case(&self, program: &str, case: &str) {
        run_apart(self.hosts[0].side(program, case), self.hosts[1].side(program, case));
    }
}

impl Sandbox {
    /// The first host alone: its [`INTERFACE`] has a carrier but leads nowhere.
    pub fn lone_host(run_flags: &[&str]) -> Option<Self> {
        let host = Self::isolated(run_flags)?;
        host.configure(&format!(
            "ip link add {INTERFACE} type veth peer name nowhere
             ip link set nowhere addrgenmode none up"
        ));
        host.address_interface(0);
        host.wait_for_carrier();
        Some(host)
    }

    /// Runs shell commands, which must succeed, as the administrator of an isolated sandbox.
    #[track_caller]
    pub fn configure(&self, script: &str) -> Output {
        assert!(self.namespace().is_some(), "this would change the machine's own network");
        self.command("sh").args(["-ec", script]).keep_user().succeeds()
    }

    /// Brings [`INTERFACE`] up with the addresses of host `index`.
    pub(super) fn address_interface(&self, index: usize) {
        let (ipv4, ipv6) = (IPV4[index], IPV6[index]);
        // No link-local address and no duplicate detection: both would change GIDs later.
        self.configure(&format!(
            "ip link set {INTERFACE} mtu {MTU} addrgenmode none
             ip address add {ipv4}/24 dev {INTERFACE}
             ip address add {ipv6}/64 dev {INTERFACE} nodad
             ip link set {INTERFACE} up"
        ));
    }

    pub(super) fn wait_for_carrier(&self) {
        let link = || self.configure(&format!("ip link show {INTERFACE}")).stdout;
        wait_until("the link is up", || link().contains("state UP"));
    }

    /// Adds an nftables rule for incoming packets.
    #[track_caller]
    pub fn filter(&self, rule: &str) {
        self.configure(&format!(
            "nft 'add table inet test
                  add chain inet test incoming {{ type filter hook prerouting priority 0; }}
                  add rule inet test incoming {rule}'"
        ));
    }

    /// How many packets each [`Self::filter`] rule with a counter has matched.
    pub fn filter_counts(&self) -> Vec<u64> {
        let rules = self.configure("nft list table inet test").stdout;
        let counters = rules.split("counter packets ").skip(1);
        counters.map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect()
    }
}
