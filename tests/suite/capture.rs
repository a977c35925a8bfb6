//! `--capture` writes what Wireshark decodes as RoCEv2.

use crate::harness::{IPV4, IPV6, Network, Port, Sandbox, both_succeed, run_pair};
use serde_json::Value;
use std::collections::BTreeSet;
use std::path::Path;

/// What tshark makes of one packet.
#[derive(Debug)]
struct Packet {
    /// Empty for IPv4.
    source: String,
    psn: String,
    summary: String,
}

/// Every packet must be RoCEv2, with nothing for Wireshark to complain of.
fn decode(sandbox: &Sandbox, file: &Path) -> Vec<Packet> {
    // Wireshark guesses at the protocol above, and would take some payloads for a broken one.
    let line = "-n -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE \
                --disable-protocol rpcordma -T fields \
                -e frame.protocols -e _ws.expert -e ipv6.src -e infiniband.bth.psn \
                -e _ws.col.Info -r";
    let tshark = sandbox.command("tshark").args(line.split(' ')).arg(file);
    let output = tshark.env("HOME", sandbox.dir()).succeeds();
    let packet = |line: &str| {
        let [layers, complaint, source, psn, summary] = line.split('\t').collect::<Vec<_>>()[..]
        else {
            panic!("{line}");
        };
        assert!(layers.contains(":udp:infiniband") && complaint.is_empty(), "{line}");
        Packet { source: source.into(), psn: psn.into(), summary: summary.into() }
    };
    output.stdout.lines().map(packet).collect()
}

fn count(packets: &[Packet], text: &str) -> usize {
    packets.iter().filter(|packet| packet.summary.contains(text)).count()
}

fn retransmits(host: &Sandbox) -> usize {
    let output = host.run_line("softhca status --json").succeeds();
    output.stdout.parse::<Value>().unwrap()["counters"]["retransmits"].as_u64().unwrap() as usize
}

/// Runs three rounds of rping, with `--capture` on the sides that have a file. Returns how many
/// packets were sent again: a side that waits for a core gets probes.
fn rping(hosts: [&Sandbox; 2], files: [Option<&Path>; 2], address: &str) -> usize {
    let port = Port::reserve();
    let side = |at: usize, role| {
        let command =
            hosts[at].run_line(&format!("rping -C 3 -p {} -a {address} {role}", port.number));
        let flags = files[at].map(|file| format!("--capture={}", file.display()));
        command.run_flags(flags.as_deref().as_slice()).spawn()
    };
    let server = side(0, "-s");
    server.wait_until("the server listens", |_| hosts[0].has_cm_listener(port.number));
    both_succeed(server, side(1, "-c"));
    retransmits(hosts[0]) + if std::ptr::eq(hosts[0], hosts[1]) { 0 } else { retransmits(hosts[1]) }
}

/// Each step of the connection is there in order, and once for each time that it was sent.
#[track_caller]
fn check_rping(packets: &[Packet], resent: usize) {
    let steps =
        ["ConnectRequest", "ConnectReply", "ReadyToUse", "Read Request", "DisconnectRequest"];
    let places = steps.map(|step| packets.iter().position(|packet| packet.summary.contains(step)));
    assert!(places[0] == Some(0) && places.is_sorted(), "{packets:#?}");
    let distinct = BTreeSet::from_iter(packets.iter().map(|packet| (&packet.summary, &packet.psn)));
    let kinds = ["ConnectRequest", "Send Only", "Read Request", "Write Only", "Read Response"];
    let found = kinds.map(|kind| distinct.iter().filter(|packet| packet.0.contains(kind)).count());
    assert_eq!(found, [1, 12, 3, 3, 3], "{packets:#?}");
    let repeats: usize = (0..4).map(|at| count(packets, kinds[at]) - found[at]).sum();
    assert!(repeats <= resent, "{resent} were sent again: {packets:#?}");
}

#[test]
fn one_fabric_shows_its_connection_set_up() {
    let Some(host) = Sandbox::lone_host(&[]) else { return };
    let file = host.dir().join("rping.pcapng");
    let resent = rping([&host; 2], [Some(&file); 2], IPV4[0]);
    check_rping(&decode(&host, &file), resent);
}

#[test]
fn one_host_records_both_directions() {
    let Some(Network { hosts }) = &Network::new() else { return };
    let file = hosts[0].dir().join("rping.pcapng");
    let resent = rping(hosts.each_ref(), [Some(&file), None], IPV6[0]);
    let packets = decode(&hosts[0], &file);
    check_rping(&packets, resent);
    assert_eq!([&packets[0].source, &packets[1].source], [IPV6[1], IPV6[0]]);
}

#[test]
fn two_hosts_share_a_file_and_repeat_nothing() {
    let Some(Network { hosts }) = &Network::new() else { return };
    let file = hosts[0].dir().join("rping.pcapng");
    let resent = rping(hosts.each_ref(), [Some(&file); 2], IPV4[0]);
    check_rping(&decode(&hosts[0], &file), resent);
}

#[test]
fn a_new_run_replaces_the_file_and_shows_its_faults() {
    let sandbox = Sandbox::with_flags(&["--capture=ud.pcapng"]);
    let pingpong = sandbox.run_line("ibv_ud_pingpong -e -n 5 -s 101");
    run_pair(pingpong.clone(), pingpong);
    let case =
        sandbox.run(sandbox.compile("faulty_link", &[])).arg("print_the_datagrams_that_arrive");
    let arrived = case.run_flags(&["--fault=drop=0.5"]).succeeds().stdout.lines().count();
    let packets = decode(&sandbox, &sandbox.dir().join("ud.pcapng"));
    assert_eq!(count(&packets, "UD Send Only"), packets.len());
    // A receiver records them again if their sender has closed the device before they are read.
    assert!([arrived, 2 * arrived].contains(&packets.len()), "{arrived} arrived: {packets:#?}");
    assert!((30..70).contains(&arrived));
}

#[test]
fn an_unfit_file_is_refused() {
    let sandbox = Sandbox::new();
    for (file, cause) in [("missing/file", "No such file"), (".", "not a regular file")] {
        let output = sandbox.run("true").run_flags(&["--capture", file]).output();
        assert!(!output.status.success());
        output.stderr_has("cannot capture to").stderr_has(cause);
    }
}
