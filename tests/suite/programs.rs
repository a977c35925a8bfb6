//! The distribution's own RDMA programs run unmodified, as an unprivileged user.

use std::fs;
use std::time::Duration;

use crate::harness::{Output, Sandbox, run_pair};

/// Declares tests for each command line. `two_hosts.rs` runs these programs over UDP.
macro_rules! command_lines {
    ($check:ident: $($name:ident = $line:literal,)+) => {
        $(in_each_mode!([lazy, copied, packets] $name, |mode| $check(mode, $line));)+
    };
}

/// Runs `line` as the server and as the client.
fn run_both_sides(mode: &[&str], line: &str) -> (Output, Output) {
    let sandbox = Sandbox::with_flags(mode);
    // These programs spin, and slow down a lot on a busy machine.
    let command = sandbox.run_line(line).timeout(Duration::from_secs(180));
    remove_xrc_domain_files(line);
    let outputs = run_pair(command.clone(), command);
    remove_xrc_domain_files(line);
    outputs
}

/// XRC programs leave files with fixed names in /tmp, which lock the next user out.
fn remove_xrc_domain_files(line: &str) {
    let names: &[&str] = match line {
        _ if line.contains("xsrq") => &["xrc_domain"],
        _ if line.contains("XRC") => &["xrc_domain_client", "xrc_domain_server"],
        _ => &[],
    };
    for name in names {
        let _ = fs::remove_file(format!("/tmp/{name}"));
    }
}

#[test]
fn ibv_devices_lists_the_device() {
    let output = Sandbox::new().run("ibv_devices").succeeds();
    assert_eq!(output.stdout.matches("softhca0").count(), 1, "{output}");
    assert!(output.stderr.is_empty(), "{output}");
}

#[test]
fn ibv_devinfo_shows_an_active_roce_port() {
    let output = Sandbox::new().run("ibv_devinfo").arg("-v").succeeds();
    let words = output.stdout.split_whitespace().collect::<Vec<_>>();
    for fact in [
        "hca_id: softhca0",
        "phys_port_cnt: 1",
        "atomic_cap: ATOMIC_",
        "state: PORT_ACTIVE",
        "active_mtu: 4096",
        "link_layer: Ethernet",
        "phys_state: LINK_UP",
        "GID[ 0]: ::ffff:127.0.0.1, RoCE v2",
    ] {
        assert!(words.join(" ").contains(fact), "no {fact:?}: {output}");
    }
    assert!(!output.stdout.contains("invalid"), "{output}");
    assert!(output.stderr.is_empty(), "{output}");
}

#[test]
fn ibv_asyncwatch_waits_for_events() {
    let sandbox = Sandbox::new();
    let watcher = sandbox.run("ibv_asyncwatch").spawn();
    watcher.wait_until("it opens the device", |watcher| {
        watcher.stdout().contains("softhca0: async event FD")
    });
    sandbox.run("ibv_devinfo").succeeds();
    assert!(watcher.is_running());
    assert_eq!(watcher.stdout().lines().count(), 1);
}

mod pingpong {
    use super::*;

    fn check(mode: &[&str], line: &str) {
        let (server, client) = run_both_sides(mode, &format!("{line} -n 40"));
        for output in [server, client] {
            // -c reports damage, but does not change the exit status.
            assert!(!output.stdout.contains("invalid data"), "{output}");
            let output = output.stdout_has("40 iters in");
            if line.ends_with(" -t") {
                output.stdout_has("Average receive completion clock cycles");
            }
        }
    }

    fn check_xrc(mode: &[&str], line: &str) {
        let (server, client) = run_both_sides(mode, line);
        server.stdout_has("success");
        client.stdout_has("success");
    }

    command_lines! {
        check:
        rc = "ibv_rc_pingpong -c",
        rc_by_gid = "ibv_rc_pingpong -c -g 0 -s 100000",
        rc_events = "ibv_rc_pingpong -c -e",
        rc_builders = "ibv_rc_pingpong -c -N",
        rc_timestamps = "ibv_rc_pingpong -c -t",
        rc_on_demand = "ibv_rc_pingpong -c -o",
        rc_implicit_on_demand = "ibv_rc_pingpong -c -o -O -P",
        rc_device_memory = "ibv_rc_pingpong -c -j",
        uc = "ibv_uc_pingpong -c",
        ud = "ibv_ud_pingpong -c",
        ud_by_gid = "ibv_ud_pingpong -c -g 0 -e",
        srq = "ibv_srq_pingpong -c",
        srq_events = "ibv_srq_pingpong -c -e",
    }

    command_lines! {
        check_xrc:
        xsrq = "ibv_xsrq_pingpong -n 20",
    }
}

mod perftest {
    use super::*;

    /// The message sizes in the client's table of results.
    fn reported_sizes(mode: &[&str], line: &str) -> Vec<u32> {
        // Without -F, perftest gives up when load disturbs its measurement of the CPU's clock.
        let (_, client) = run_both_sides(mode, &format!("{line} -F"));
        crate::harness::reported_sizes(&client)
    }

    /// Bandwidth runs stay within the receives posted at the start, since UC and UD drop the rest.
    fn check(mode: &[&str], line: &str) {
        let iterations = if line.contains("_lat") { 20 } else { 400 };
        let sizes = reported_sizes(mode, &format!("{line} -n {iterations}"));
        assert_eq!(sizes.len(), 1, "{line}: {sizes:?}");
    }

    // -e is kept apart from -q with -l. perftest polls at most 16 completions for each event, and
    // so hangs if more are left when the last one has been generated.
    command_lines! {
        check:
        send_lat = "ib_send_lat",
        send_lat_events = "ib_send_lat -e",
        send_lat_uc = "ib_send_lat -c UC",
        send_lat_ud = "ib_send_lat -c UD",
        send_lat_xrc = "ib_send_lat -c XRC",
        send_lat_srq = "ib_send_lat --use-srq",
        write_lat = "ib_write_lat",
        write_lat_uc = "ib_write_lat -c UC",
        read_lat = "ib_read_lat",
        read_lat_events = "ib_read_lat -e",
        atomic_lat = "ib_atomic_lat",
        atomic_lat_events = "ib_atomic_lat -e -A CMP_AND_SWAP",
        send_bw = "ib_send_bw",
        send_bw_both_ways = "ib_send_bw -b",
        send_bw_events = "ib_send_bw -e",
        send_bw_4_qps = "ib_send_bw -q 4",
        send_bw_lists = "ib_send_bw -l 8",
        send_bw_uc = "ib_send_bw -c UC",
        send_bw_ud = "ib_send_bw -c UD",
        send_bw_xrc = "ib_send_bw -c XRC",
        send_bw_srq = "ib_send_bw --use-srq",
        send_bw_on_demand = "ib_send_bw --odp",
        write_bw = "ib_write_bw",
        write_bw_both_ways = "ib_write_bw -b",
        write_bw_4_qps = "ib_write_bw -q 4",
        write_bw_lists = "ib_write_bw -l 8",
        write_bw_uc = "ib_write_bw -c UC",
        write_bw_xrc = "ib_write_bw -c XRC",
        write_bw_on_demand = "ib_write_bw --odp",
        read_bw = "ib_read_bw",
        read_bw_events = "ib_read_bw -e",
        read_bw_together = "ib_read_bw -b -q 4 -l 8",
        read_bw_xrc = "ib_read_bw -c XRC",
        read_bw_on_demand = "ib_read_bw --odp",
        atomic_bw = "ib_atomic_bw",
        atomic_bw_events = "ib_atomic_bw -e",
        atomic_bw_together = "ib_atomic_bw -b -q 4 -l 8",
    }

    /// perftest spends a fifth of a second on each size's report, so these run in one mode only.
    macro_rules! all_sizes {
        ($($program:ident),+) => {
            $(#[test]
            fn $program() {
                let sizes = super::reported_sizes(&[], concat!(stringify!($program), " -a -n 5"));
                assert_eq!(sizes, Vec::from_iter((1..=23).map(|power| 1 << power)));
            })+
        };
    }

    mod all_sizes {
        all_sizes!(ib_send_lat, ib_send_bw, ib_write_lat, ib_write_bw, ib_read_lat, ib_read_bw);
    }
}
