//! Stock tools find the devices, with the preload and through `--mount`.

use std::fs;

use crate::harness::{Cmd, INTERFACE, Network, Sandbox, run_pair, skip, wait_until};

const CLASS: &str = "/sys/class/infiniband";
const PORT: &str = "/sys/class/infiniband/softhca0/ports/1";

fn shell<'a>(sandbox: &'a Sandbox, script: &str) -> Cmd<'a> {
    sandbox.run("sh").args(["-ec", script])
}

/// What a script prints, with its words one space apart.
fn words(command: Cmd) -> String {
    command.succeeds().stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn check(sandbox: &Sandbox, script: &str, parts: &[&str]) {
    let found = words(shell(sandbox, script));
    assert!(parts.iter().all(|part| found.contains(part)), "{script} printed {found}");
}

#[test]
fn stock_tools_show_the_device_and_its_state() {
    let sandbox = Sandbox::new();
    let holder = sandbox.run("ibv_asyncwatch").spawn();
    holder.wait_until("the device is open", |holder| !holder.stdout().is_empty());
    let guid = words(shell(&sandbox, "ibv_devinfo | awk '/node_guid/ { print $2 }'"));
    let plain = format!("Node GUID: 0x{}", guid.replace(':', ""));

    check(&sandbox, "ibstat", &["CA 'softhca0'", &plain, "State: Active", "Rate: 100"]);
    check(&sandbox, "ibstatus", &["state: 4: ACTIVE", "100 Gb/sec (4X EDR)", "Ethernet"]);
    check(&sandbox, "rdma dev", &["0: softhca0: node_type ca", &format!("node_guid {guid}")]);
    check(&sandbox, "rdma link", &["softhca0/1 state ACTIVE physical_state LINK_UP netdev lo"]);
    check(&sandbox, "rdma statistic show", &["link softhca0/1", "retransmits 0"]);
    check(&sandbox, "lstopo-no-graphics", &["5348:00:00.0 (Ethernet) OpenFabrics \"softhca0\""]);
    check(&sandbox, "lspci -vvs 5348::", &["Speed 16GT/s, Width x16", "driver in use: softhca"]);

    sandbox.command("softhca").args(["port", "down"]).succeeds();
    check(&sandbox, "ibstat", &["State: Down Physical state: Disabled"]);
    check(&sandbox, "rdma link", &["state DOWN physical_state DISABLED"]);
    sandbox.run_line("rdma link delete softhca0").output().stderr_has("not supported");
}

#[test]
fn rdma_lists_a_listener() {
    let sandbox = Sandbox::new();
    let server = sandbox.run_line("rping -s -a 127.0.0.1 -p 7174").spawn();
    wait_until("it listens", || sandbox.has_cm_listener(7174));
    let line =
        format!("state LISTEN ps TCP pid {} comm rping src-addr 127.0.0.1:7174", server.pid());
    check(&sandbox, "rdma res show cm_id; rdma res", &[&line, "cm_id 1"]);
}

#[test]
fn shells_and_find_move_in_and_out_of_the_tree() {
    let sandbox = Sandbox::new();
    let script = "cd /sys/class; cd infiniband/softhca0; cat node_type; cd -P device; /bin/pwd; cd ../..; echo s*m";
    for name in ["sh", "bash"] {
        let found = words(sandbox.run(name).args(["-ec", script]));
        assert_eq!(found, "1: CA /sys/devices/pci5348:00/5348:00:00.0 system");
    }
    // It finds its way back up from deep inside, in each of the tree's two places.
    check(
        &sandbox,
        "find /sys/devices -name rate -o -name cpu0 2>&1 | grep -v denied",
        &["ports/1/rate", "cpu/cpu0"],
    );
    let output =
        shell(&sandbox, "ls -lR /sys/class/infiniband/ /dev/infiniband; rm -r \"$SOFTHCA_DIR\"")
            .succeeds();
    assert!(output.stderr.is_empty() && output.stdout.contains("crw-rw-rw-"), "{output}");
}

#[test]
fn devices_are_in_order_and_each_has_its_own_parent() {
    let flags: Vec<_> = (1..=12).map(|host| format!("--addr=127.0.1.{host}")).collect();
    let Some(host) = Sandbox::isolated(&flags.iter().map(String::as_str).collect::<Vec<_>>())
    else {
        return;
    };
    let names = (0..12).map(|index| format!("softhca{index}")).collect::<Vec<_>>().join(" ");
    for list in ["ibv_devices", "ibv_devinfo -l", "rdma dev", "ls -U /sys/class/infiniband"] {
        assert_eq!(
            words(shell(&host, &format!("{list} | grep -o 'softhca[0-9]*'"))),
            names,
            "{list}"
        );
    }
    // NCCL ignores the last four characters.
    let parents = format!("realpath {CLASS}/*/device | sed 's/....$//' | sort -u | wc -l");
    assert_eq!(words(shell(&host, &parents)), "12");
    let files = format!(
        "cd {CLASS}/softhca11/device; cat vendor class max_link_speed max_link_width; ls net"
    );
    assert_eq!(words(shell(&host, &files)), "0x5348 0x020000 16.0 GT/s PCIe 16 lo");
}

/// The words that each of the first `count` devices has sent and received.
fn traffic(host: &Sandbox, count: usize) -> String {
    let files = |index| {
        ["xmit", "rcv"]
            .map(|way| format!("{CLASS}/softhca{index}/ports/1/counters/port_{way}_data"))
    };
    words(host.run("cat").args((0..count).flat_map(files)))
}

#[test]
fn traffic_is_counted_on_the_devices_that_carried_it_and_outlasts_the_service() {
    let Some(host) = Sandbox::isolated(&["--addr=127.0.1.1,127.0.1.2,127.0.1.3"]) else { return };
    let on = |test: &str, device: &str| {
        host.run_line(&format!("{test} -F -s 1000 -n 8 -x 0 -d {device}"))
    };
    run_pair(on("ib_write_bw", "softhca0"), on("ib_write_bw", "softhca2"));
    assert_eq!(traffic(&host, 3), "0 2000 0 0 2000 0");
    wait_until("the service exits", || host.services().is_empty());
    run_pair(on("ib_read_bw", "softhca1"), on("ib_read_bw", "softhca2"));
    assert_eq!(traffic(&host, 3), "0 2000 2000 0 2000 2000");
}

#[test]
fn counters_are_fresh_however_they_are_opened() {
    let sandbox = Sandbox::new();
    let holder = sandbox.run("ibv_asyncwatch").spawn();
    holder.wait_until("the device is open", |holder| !holder.stdout().is_empty());
    let by_descriptor = "import os, sys; folder = os.open(sys.argv[1], 0); \
                         print(int(os.read(os.open('port_xmit_data', 0, dir_fd=folder), 20)))";
    let ways = [
        format!("cd {PORT}/counters; cat port_xmit_data"),
        format!("python3 -c \"{by_descriptor}\" {PORT}/counters"),
        "cat \"$SYSFS_PATH\"/class/infiniband/softhca0/ports/1/counters/port_xmit_data".into(),
    ];
    let test = || sandbox.run_line("ib_write_bw -F -s 1000 -n 8");
    for (runs, way) in (1..).zip(ways) {
        run_pair(test(), test());
        assert_eq!(words(shell(&sandbox, &way)), (2000 * runs).to_string(), "{way}");
    }
}

#[test]
fn errors_are_counted_on_their_own_device() {
    let Some(host) = Sandbox::isolated(&["--addr=127.0.1.1,127.0.1.2"]) else { return };
    let holder = host.run("ibv_asyncwatch").spawn();
    holder.wait_until("the device is open", |holder| !holder.stdout().is_empty());
    let errors = format!("{CLASS}/softhca?/ports/1/counters/port_rcv_errors");
    let script = format!(
        "echo short >/dev/udp/127.0.1.2/4791; until grep -qx 1 {errors}; do sleep 0.05; done; cat {errors}"
    );
    assert_eq!(words(host.run("bash").args(["-ec", &script])), "0 1");
}

#[test]
fn another_namespaces_dev_is_listed_as_it_is() {
    let Some(sandbox) = with_namespaces() else { return };
    let script =
        "unshare -m sh -ec 'mount -t tmpfs none /dev; mkdir /dev/theirs; echo $$; exec sleep 30' |
                  { read -r other; ls /proc/$other/root/dev; kill $other; }";
    let outer = sandbox.run("unshare").args(["--map-root-user", "sh", "-ec", script]);
    assert_eq!(words(outer), "theirs");
}

#[test]
fn a_copy_of_the_fabric_is_an_ordinary_folder() {
    let sandbox = Sandbox::new();
    let script = r#"mkdir copy; cp -a "$SOFTHCA_DIR" copy; cd copy/*/view/sys/class/infiniband
                    rm softhca0; touch other; ls; /bin/pwd | grep -o /copy/"#;
    assert_eq!(words(shell(&sandbox, script)), "other /copy/");
}

#[test]
fn a_node_leads_to_no_other_file() {
    let sandbox = Sandbox::new();
    let script = r#"echo kept >file; ln -s "$PWD/file" "$SOFTHCA_DIR/view/dev/infiniband/umad0"
                    dd if=/dev/null of=/dev/infiniband/umad0 2>/dev/null || cat file"#;
    assert_eq!(words(shell(&sandbox, script)), "kept");
}

/// A file stands for the attribute of a real device, which the tree has only a link to.
#[test]
fn what_the_tree_only_links_to_can_be_written() {
    let sandbox = Sandbox::new();
    let script = format!(
        r#"mkdir real; touch real/node_desc; ln -s "$PWD/real" "$SOFTHCA_DIR/view{CLASS}/mlx5_0"
           echo mine >{CLASS}/mlx5_0/node_desc; cat real/node_desc"#
    );
    assert_eq!(words(shell(&sandbox, &script)), "mine");
}

#[test]
fn the_tree_follows_the_interface_with_no_service_running() {
    let Some(network) = Network::new() else { return };
    let host = &network.hosts[0];
    let script = format!(
        "cat {PORT}/state; until [ -e go ]; do sleep 0.05; done; cat {PORT}/state; ls {PORT}/../../device/net"
    );
    let shell = shell(host, &script).spawn();
    shell.wait_until("it waits", |shell| !shell.stdout().is_empty());
    wait_until("the service exits", || host.services().is_empty());
    host.configure(&format!("ip link set {INTERFACE} down"));
    fs::write(host.dir().join("go"), "").unwrap();
    assert_eq!(shell.wait().success().stdout, format!("4: ACTIVE\n1: DOWN\n{INTERFACE}\n"));
}

fn with_namespaces() -> Option<Sandbox> {
    let sandbox = Sandbox::new();
    let works = sandbox.command("unshare").args(["-rm", "true"]).output().status.success();
    works.then_some(sandbox).or_else(|| (skip("user namespaces are not available"), None).1)
}

/// With no preload, as a static program has none.
fn mounted<'a>(sandbox: &'a Sandbox, script: &str) -> Cmd<'a> {
    let bare = sandbox.run("env").run_flags(&["--mount"]).args(["-u", "LD_PRELOAD"]);
    bare.args(["busybox", "sh", "-ec", script])
}

#[test]
fn mount_shows_the_tree_to_a_static_program() {
    let Some(sandbox) = with_namespaces() else { return };
    sandbox.run("busybox").args(["ls", CLASS]).output().exits_with(1);
    let script = format!(
        "cat {PORT}/state; realpath {CLASS}/softhca0/device; cat /sys/bus/pci/devices/5348:*/vendor
         stat -c %F /dev/infiniband/*; id -u; softhca port down; cat {PORT}/state"
    );
    let user = words(sandbox.command("id").arg("-u"));
    let nodes = "character special file character special file";
    assert_eq!(
        words(mounted(&sandbox, &script)),
        format!("4: ACTIVE /sys/devices/pci5348:00/5348:00:00.0 0x5348 {nodes} {user} 1: DOWN")
    );
}

#[test]
fn mount_keeps_the_rest_of_the_machine_and_can_be_nested() {
    let Some(sandbox) = with_namespaces() else { return };
    let script = "cat /sys/class/net/lo/type /sys/devices/system/cpu/online; ls /sys/class /dev/ | grep -v infiniband
                  head -c 4 /dev/zero | wc -c; python3 -c 'import os; os.openpty()'; test -w /dev/shm";
    let outside = words(sandbox.command("busybox").args(["sh", "-ec", script]));
    assert_eq!(words(mounted(&sandbox, script)), outside);
    let nested = format!(
        "softhca run --fabric inner --mount -- env -u LD_PRELOAD busybox sh -ec \"$0\"; ls {CLASS}"
    );
    assert_eq!(words(mounted(&sandbox, &nested).arg(script)), outside + " softhca0");
}

#[test]
fn mount_keeps_the_counters_live_and_the_verbs_working() {
    let Some(sandbox) = with_namespaces() else { return };
    let script = format!(
        "echo ready; until grep -qx 2000 {PORT}/counters/port_xmit_data; do sleep 0.05; done"
    );
    let watcher = mounted(&sandbox, &script).spawn();
    watcher.wait_until("it is ready", |watcher| !watcher.stdout().is_empty());
    let test = || sandbox.run_line("ib_write_bw -F -s 1000 -n 8");
    run_pair(test(), test().run_flags(&["--mount"]));
    watcher.wait().success();
}

#[test]
fn mount_says_when_namespaces_are_denied() {
    let Some(sandbox) = with_namespaces() else { return };
    // The limits are those of the test's own user namespace.
    let script = "for kind in mnt user; do echo 0 >/proc/sys/user/max_${kind}_namespaces; done
                  exec softhca run --mount -- true";
    let denied = sandbox.command("unshare").args(["--map-root-user", "sh", "-ec", script]);
    denied.output().exits_with(125).stderr_has("--mount needs a mount namespace");
}
