//! Stock programs on `--efa`: on one node and on two, plainly and with faults.

use crate::cluster::{counter, reports, sandbox, shell};
use crate::harness::{Sandbox, check_reports, run_pair, source_dir};
use std::time::Duration;

const FAULTS: &str = "relaxed,rnr=20%";

/// Runs `script` on a cluster, in which `$LAST` is the last node. The devices must carry `bytes`.
fn carries(bytes: u64, faults: &str, script: &str, prepare: fn(&Sandbox)) {
    let Some(sandbox) = sandbox() else { return };
    prepare(&sandbox);
    for (nodes, faults) in [(1, ""), (2, ""), (1, faults), (2, faults)] {
        let flags = format!("--efa --nodes {nodes} --fault={faults}");
        let script = format!("LAST=node{}; {script}; softhca status --all --json", nodes - 1);
        let job = shell(&sandbox, &flags, &script).env("HOME", sandbox.dir());
        let output = job.timeout(Duration::from_secs(120)).succeeds();
        let report = reports(&output).remove(0);
        let total = |name| (0..nodes).map(|node| counter(&report[node], name)).sum::<u64>();
        assert!(total("bytes") >= bytes, "{output}");
        assert_eq!(total("packets_received") > 0, nodes == 2, "{output}");
        assert!(total("rnr_naks") > 0 || !faults.contains("rnr"), "{output}");
    }
}

/// The server on node0, and once that listens on `port` the client on the last node.
fn pair(line: &str, port: u16) -> String {
    format!(
        "{line} & until ss -Hltn | grep -q :{port}; do kill -0 $!; sleep 0.02; done; \
         softhca exec $LAST {line} node0; wait $!"
    )
}

#[test]
fn perftest_sends() {
    carries(8192 * 200, FAULTS, &pair("ib_send_bw -c SRD -F -x 0 -s 8192 -n 200", 18515), |_| {});
    carries(8 * 200, FAULTS, &pair("ib_send_lat -c SRD -F -x 0 -s 8 -n 200", 18515), |_| {});
}

/// perftest checks nothing, but can keep its buffer in a file. The client reads the server's second
/// half into its own first.
#[test]
fn perftest_reads() {
    let line = "ib_read_bw -c SRD -F -x 0 -s 65536 -n 100 --mmap";
    let script = format!(
        "head -c 131072 /dev/zero | tee server >client; {line}=server & \
         until ss -Hltn | grep -q :18515; do kill -0 $!; sleep 0.02; done; \
         softhca exec $LAST {line}=$PWD/client node0; wait $!; \
         cmp -n 65536 server client 65536 0; if cmp -sn 65536 client /dev/zero; then false; fi"
    );
    carries(65536 * 100, "relaxed", &script, |_| {});
}

#[test]
fn libfabric_carries_small_and_large_messages() {
    for (settings, size, count) in
        [("", 64, 200), ("", 1 << 20, 4), ("FI_EFA_USE_DEVICE_RDMA=1", 1 << 21, 30)]
    {
        let line = format!("env {settings} fi_pingpong -c -p efa -e rdm -S {size} -I {count}");
        carries(2 * size * count, FAULTS, &pair(&line, 47592), |_| {});
    }
}

#[test]
fn libfabric_carries_datagrams() {
    let line = "fi_pingpong -c -p efa -e dgram -S 8192 -I 100";
    carries(2 * 8192 * 100, "relaxed", &pair(line, 47592), |_| {});
}

#[test]
fn open_mpi_runs_over_libfabric() {
    let build = |sandbox: &Sandbox| {
        let source = sandbox.stage(&source_dir().join("examples/mpi_sums.c"), "mpi_sums.c");
        sandbox.command("mpicc.openmpi").args(["-o", "mpi_sums"]).arg(source).succeeds();
    };
    let script = "mpirun.openmpi --host node0,$LAST --oversubscribe -n 2 --mca pml cm --mca mtl ofi \
                  --mca mtl_ofi_provider_include efa ./mpi_sums 0";
    // So many that some messages use up their retries, and libfabric posts them again.
    carries(8 << 16, "relaxed,rnr=60%", script, build);
}

#[test]
fn perftest_needs_no_gid_on_one_host() {
    let sandbox = Sandbox::with_flags(&["--efa"]);
    let side = || sandbox.run_line("ib_send_bw -c SRD -F -s 4096");
    check_reports(run_pair(side(), side()));
}

#[test]
fn failures_are_explained_once_for_each_status() {
    let sandbox = Sandbox::with_flags(&["--efa"]);
    let program = sandbox.compile("unconnected", crate::harness::LIBRARIES);
    let output = sandbox.run(program).arg("an_error_fails_one_request").succeeds();
    for reason in [
        "failed with IBV_WC_REM_ACCESS_ERR: no region has rkey",
        "failed with IBV_WC_REM_INV_RD_REQ_ERR: QP 0x00",
        "failed with IBV_WC_LOC_PROT_ERR: no region has lkey",
        "failed with IBV_WC_REM_INV_REQ_ERR: the receive holds 8 bytes",
        "a receive (wr_id 0x1) failed with IBV_WC_LOC_LEN_ERR: the receive holds 8 bytes",
    ] {
        assert_eq!(output.stderr.matches(reason).count(), 1, "{reason}: {output}");
    }
}

#[test]
fn the_flag_takes_on_and_off_and_chooses_a_fabric_of_its_own() {
    let sandbox = Sandbox::new();
    for (flag, vendor) in [("--efa", "0x1d0f"), ("--efa= On ", "0x1d0f"), ("--efa=off", "0x25348")]
    {
        sandbox.run("ibv_devinfo").run_flags(&[flag]).succeeds().stdout_has(vendor);
    }
    sandbox.run("ibv_devinfo").env("SOFTHCA_EFA", "").succeeds().stdout_has("0x25348");
    sandbox.run("true").run_flags(&["--efa=maybe"]).output().stderr_has("use on or off");
}
