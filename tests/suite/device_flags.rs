//! Which devices `--netdev`, `--addr` and `--wire` give, which ports they open, and their errors.

use crate::harness::{Cmd, INTERFACE, Network, Process, Sandbox, check_reports, run_pair};

/// How `softhca run` reports a failure of its own.
const FAILED: i32 = 125;

/// Keeps the device open.
fn hold(asyncwatch: Cmd) -> Process {
    let holder = asyncwatch.spawn();
    holder.wait_until("the device is open", |holder| !holder.stdout().is_empty());
    holder
}

/// The local address of each TCP, UDP and raw socket.
fn sockets(host: &Sandbox) -> Vec<String> {
    let table = host.command("ss").arg("-Hantuw").succeeds().stdout;
    table.lines().map(|line| line.split_whitespace().nth(4).unwrap().into()).collect()
}

/// The words that `ibv_devinfo -v` prints, one space apart.
fn describe(devinfo: Cmd) -> String {
    devinfo.arg("-v").succeeds().stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn default_device_opens_no_port() {
    for flags in [&[][..], &["--wire"]] {
        let Some(host) = Sandbox::isolated(flags) else { return };
        host.filter("meta l4proto udp counter");
        let _holder = hold(host.run("ibv_asyncwatch"));
        let pingpong = host.run_line("ibv_rc_pingpong -c -e -n 10 -g 0");
        check_reports(run_pair(pingpong.clone(), pingpong));

        // The pingpong's own TCP connection lingers.
        assert_eq!(host.command("ss").arg("-Hanuw").succeeds().stdout, "");
        assert_eq!(host.command("ss").arg("-Hlnt").succeeds().stdout, "");
        assert_eq!(host.filter_counts(), [0]);
    }
}

#[test]
fn peers_in_one_fabric_send_packets_only_with_wire() {
    for wire in [false, true] {
        let Some(host) = Sandbox::isolated(&["--addr", "127.0.0.2"]) else { return };
        host.filter("udp dport 4791 counter");
        let mut pingpong = host.run_line("ibv_rc_pingpong -c -e -n 10 -g 0");
        if wire {
            pingpong = pingpong.env("SOFTHCA_WIRE", "1");
        }
        check_reports(run_pair(pingpong.clone(), pingpong));
        assert_eq!(host.filter_counts()[0] > 0, wire);
    }
}

#[test]
fn addr_listens_on_that_address_alone() {
    let Some(host) = Sandbox::isolated(&["--addr", "127.1.2.3"]) else { return };
    let _holder = hold(host.run("ibv_asyncwatch"));
    let sockets = sockets(&host);
    assert!(!sockets.is_empty());
    for socket in sockets {
        assert_eq!(socket.replace("%lo", ""), "127.1.2.3:4791");
    }
    let device = describe(host.run("ibv_devinfo"));
    assert!(device.contains("GID[ 0]: ::ffff:127.1.2.3, RoCE v2"), "{device}");
    assert_eq!(device.matches("GID[").count(), 1, "{device}");
}

#[test]
fn each_interface_gives_a_device() {
    let Some(Network { hosts: [host, _other] }) = Network::new() else { return };
    host.configure(
        "ip link add eth1 mtu 1500 type veth peer name eth2
         ip address add 198.51.100.1/24 dev eth1",
    );
    let both = format!("{INTERFACE},eth1");
    let by_flags = host.run("ibv_devinfo").run_flags(&["--netdev", "eth1"]);
    let by_variable = host.command("softhca").args(["run", "--", "ibv_devinfo"]);
    for devinfo in [by_flags, by_variable.env("SOFTHCA_NETDEV", both)] {
        let first = describe(devinfo.clone().args(["-d", "softhca0"]));
        for fact in ["PORT_ACTIVE", "GID[ 0]: ::ffff:192.0.2.1,", "GID[ 1]: 2001:db8::1,"] {
            assert!(first.contains(fact), "no {fact:?}: {first}");
        }
        let second = describe(devinfo.args(["-d", "softhca1"]));
        for fact in ["PORT_DOWN", "active_mtu: 1024"] {
            assert!(second.contains(fact), "no {fact:?}: {second}");
        }
        assert!(!second.contains("192.0.2.1"), "{second}");
    }
}

#[test]
fn missing_interface_is_named() {
    let Some(host) = Sandbox::isolated(&["--netdev", "eth7"]) else { return };
    host.run("true").output().exits_with(FAILED).stderr_has("interface").stderr_has("eth7");
}

#[test]
fn address_of_no_interface_is_named() {
    let Some(host) = Sandbox::isolated(&["--addr", "192.0.2.77"]) else { return };
    host.run("true").output().exits_with(FAILED).stderr_has("192.0.2.77");
}

#[test]
fn malformed_address_is_a_usage_error() {
    Sandbox::new().run("true").run_flags(&["--addr", "127.0.0"]).output().exits_with(2);
}

#[test]
fn taken_port_is_explained_and_can_be_had_later() {
    let Some(host) = Sandbox::isolated(&["--addr", "127.0.0.2"]) else { return };
    let in_fabric = |name, program| host.run(program).run_flags(&["--fabric", name]);

    let holder = hold(in_fabric("first", "ibv_asyncwatch"));
    let refusal = in_fabric("second", "true").output().exits_with(FAILED);
    refusal.stderr_has("4791").stderr_has("Soft-RoCE");

    drop(holder);
    crate::harness::wait_until("the port is free", || sockets(&host).is_empty());
    in_fabric("second", "ibv_devinfo").succeeds().stdout_has("PORT_ACTIVE");
}
