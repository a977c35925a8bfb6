//! What a node is, and that its devices reach those of the others.

use super::{check, cluster, counter, reports, sandbox, shell};
use crate::harness::Sandbox;
use std::collections::HashSet;

#[test]
fn each_has_its_own_namespaces_and_identity() {
    let Some(sandbox) = sandbox() else { return };
    let identity = "for kind in net uts ipc pid mnt; do readlink /proc/self/ns/$kind; done
                    cat /proc/sys/kernel/random/boot_id; hostname; stat -c %d /dev/shm";
    let script = r#"for node in $(cat "$SOFTHCA_HOSTFILE"); do softhca exec $node "$WHO"; done"#;
    let inside = shell(&sandbox, "--nodes 3", script).env("WHO", identity).succeeds();
    let outside = sandbox.command("sh").args(["-c", identity]).succeeds();
    let facts: HashSet<_> = inside.stdout.lines().chain(outside.stdout.lines()).collect();
    assert_eq!(facts.len(), 4 * 8, "{inside}{outside}");
}

#[test]
fn names_resolve_and_lead_to_the_devices() {
    check(
        "--nodes 3 --nics 2",
        r#"hostname; cat "$SOFTHCA_HOSTFILE"
           for name in node2 node2-eth1; do getent ahostsv4 $name | head -1 | cut -d' ' -f1; done
           softhca exec node2 'echo $SOFTHCA_NODE /sys/class/net/eth*; softhca status | grep mtu'"#,
        &[
            "node0",
            "node0",
            "node1",
            "node2",
            "198.18.0.3",
            "198.18.1.3",
            "node2 /sys/class/net/eth0 /sys/class/net/eth1",
            "softhca0 active mtu 4096 198.18.0.3",
            "softhca1 active mtu 4096 198.18.1.3",
        ],
    );
}

#[test]
fn commands_keep_their_user_and_gain_nothing() {
    let Some(sandbox) = sandbox() else { return };
    let who = "id -u; id -g; grep CapEff /proc/self/status; ls -A /sys/fs/cgroup; pwd; umask";
    let outside = sandbox.command("sh").args(["-c", who]).succeeds().stdout;
    let script = r#"sh -c "$WHO"; softhca exec node1 "$WHO""#;
    let inside = shell(&sandbox, "", script).env("WHO", who).succeeds();
    assert_eq!((inside.stdout, &*inside.stderr), (outside.repeat(2), ""));
}

/// `pgrep -f` and `pkill -f` must not take the cluster's processes for the user's.
#[test]
fn its_own_processes_do_not_show_the_command() {
    check("", "softhca exec node1 cat /proc/1/cmdline | tr -d '\\0'", &["softhca cluster"]);
}

#[test]
fn every_nic_reaches_every_other() {
    let Some(sandbox) = sandbox() else { return };
    let script = "
        for there in 0 1; do for here in 0 1; do
            softhca exec node1 ibv_rc_pingpong -e -c -n 10 -s 5000 -g 0 -d softhca$there &
            await listening node1 18515
            ibv_rc_pingpong -e -c -n 10 -s 5000 -g 0 -d softhca$here node1
            wait $!
        done; done
        softhca status --all --json";
    let output = shell(&sandbox, "--nics 2", script).succeeds();
    assert!(!output.stdout.contains("invalid data"), "{output}");
    for node in reports(&output)[0].as_array().unwrap() {
        assert_eq!(counter(node, "bytes"), 4 * 10 * 5000, "{output}");
        assert!(counter(node, "packets_received") >= 4 * 10 * 5, "{output}");
    }
}

#[test]
fn perftest_and_rping_reach_a_node_by_name() {
    let Some(sandbox) = sandbox() else { return };
    let script = r#"
        pair ib_write_bw -s 65536 -n 100
        softhca status --all --json
        for name in node1 node1-eth1; do
            softhca exec node1 rping -s -C 5 -V &
            await sh -c 'ls "$SOFTHCA_RUNTIME_DIR"/*/cm/listeners/*:7174'
            rping -c -C 5 -V -v -a $name
            wait $!
        done
        softhca status --all --json"#;
    let output = shell(&sandbox, "--nics 2", script).succeeds();
    let reports = reports(&output);
    assert_eq!(counter(&reports[0][0], "bytes"), 100 * 65536, "{output}");
    assert!(counter(&reports[0][1], "packets_received") >= 100 * 16, "{output}");
    assert_eq!(output.stdout.matches("ping data: rdma-ping-").count(), 10, "{output}");
    assert!(counter(&reports[1][1], "bytes") > 0, "{output}");
}

#[test]
fn the_last_of_64_is_reached() {
    let Some(sandbox) = sandbox() else { return };
    let script = "softhca exec node63 ib_send_bw -F -n 10 -s 1000 &
                  await listening node63 18515
                  ib_send_bw -F -n 10 -s 1000 node63; wait $!
                  softhca status --all --json";
    let nodes = reports(&shell(&sandbox, "--nodes 64", script).succeeds()).remove(0);
    assert_eq!(nodes.as_array().unwrap().len(), 64);
    assert!(counter(&nodes[63], "packets_received") >= 10);
}

#[test]
fn flags_reach_every_node_and_outer_devices_do_not() {
    let Some(sandbox) = sandbox() else { return };
    let line = "softhca cluster --log=debug -- softhca exec node1 printenv SOFTHCA_LOG";
    let output = sandbox.run_line(line).args(["SOFTHCA_NETDEV", "SOFTHCA_ADDR"]);
    assert_eq!(output.succeeds().stdout, "debug\neth0\n\n");
    let devices =
        cluster(&sandbox, "").env("SOFTHCA_ADDR", "127.0.0.2").args(["softhca", "status"]);
    devices.succeeds().stdout_has("softhca0 active mtu 4096 198.18.0.1\n\n");
}

#[test]
fn a_wrong_shape_is_refused() {
    let sandbox = Sandbox::new();
    for (flags, code, words) in [
        ("--nodes 0", 2, "from 1 to 250"),
        ("--nodes 99999999999", 2, "from 1 to 250"),
        ("--nodes=", 2, "from 1 to 250"),
        ("--nics two", 2, "from 1 to 16"),
        ("--nodes 200 --nics 3", 125, "at most 512"),
        ("--netdev lo", 125, "use --nics"),
    ] {
        cluster(&sandbox, flags).arg("true").output().exits_with(code).stderr_has(words);
    }
}

#[test]
fn denied_namespaces_are_explained() {
    let Some(sandbox) = sandbox() else { return };
    for kind in ["net", "pid", "uts"] {
        let script = format!("echo 0 >/proc/sys/user/max_{kind}_namespaces; softhca cluster true");
        let output = sandbox.command("unshare").args(["-r", "sh", "-ec", &script]).output();
        output.exits_with(125).stderr_has("cannot make a namespace").stderr_has("sysctl");
    }
}

#[test]
fn traffic_is_expected_on_any_node() {
    let Some(sandbox) = sandbox() else { return };
    let far = "softhca exec node1 ib_write_bw -F -n 10 & await listening node1 18515
               softhca exec node2 ib_write_bw -F -n 10 node1; wait $!
               softhca run --expect-traffic -- true || echo earlier traffic does not count
               softhca kill node2";
    let flags = "--nodes 3 --expect-traffic";
    shell(&sandbox, flags, far).succeeds().stdout_has("earlier traffic does not count");
    cluster(&sandbox, flags).arg("true").output().exits_with(1).stderr_has("moved no data");
}
