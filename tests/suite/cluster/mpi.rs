//! MPI jobs that are given only the host file, and the job of docs/cluster.md.

use super::{cluster, counter, reports, sandbox, shell};
use crate::harness::{Cmd, Sandbox};
use std::path::Path;
use std::time::Duration;

/// Leaves `mpi_sums` in the sandbox's folder.
fn build(sandbox: &Sandbox, compiler: &str) {
    let source = sandbox.stage(&example("mpi_sums.c"), "mpi_sums.c");
    sandbox.command(compiler).args(["-Wall", "-Werror", "-o", "mpi_sums"]).arg(source).succeeds();
}

fn example(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name)
}

fn at_home<'a>(sandbox: &Sandbox, command: Cmd<'a>) -> Cmd<'a> {
    command.env("HOME", sandbox.dir()).timeout(Duration::from_secs(120))
}

fn spreads(compiler: &str, launcher: &str) {
    let Some(sandbox) = sandbox() else { return };
    build(&sandbox, compiler);
    let script =
        format!("{launcher} $SOFTHCA_HOSTFILE -n 3 ./mpi_sums 0; softhca status --all --json");
    let output = at_home(&sandbox, shell(&sandbox, "--nodes 3", &script)).succeeds();
    let nodes = reports(&output).remove(0);
    for node in 0..3 {
        assert!(
            output.stdout.contains(&format!("rank {node} on node{node} checked 1")),
            "{output}"
        );
        // A third of the vector is the least that a rank can send.
        assert!(counter(&nodes[node], "bytes") > (8 << 16) / 3, "{output}");
    }
}

#[test]
fn open_mpi_spreads_over_the_nodes() {
    spreads("mpicc.openmpi", "mpirun.openmpi --hostfile");
}

#[test]
fn mpich_spreads_over_the_nodes() {
    spreads("mpicc.mpich", "mpirun.mpich -f");
}

fn pull_cable<'a>(sandbox: &'a Sandbox, out_for: &str, run_for: &str) -> Cmd<'a> {
    build(sandbox, "mpicc");
    let script = sandbox.stage(&example("pull_cable.sh"), "pull_cable.sh");
    let job =
        cluster(sandbox, "--expect-traffic").arg(script).args([out_for, "./mpi_sums", run_for]);
    at_home(sandbox, job)
}

#[test]
fn a_job_outlasts_a_short_loss_of_its_nic() {
    let Some(sandbox) = sandbox() else { return };
    let output = pull_cable(&sandbox, "1", "4").succeeds();
    let after = output.stdout.split_once("the cable is back\n").unwrap_or_default().1;
    assert_eq!(after.matches(" checked ").count(), 2, "{output}");
}

#[test]
fn a_job_that_loses_its_nic_for_good_is_told_why() {
    let Some(sandbox) = sandbox() else { return };
    // The shortest of UCX's retries that a busy machine still meets.
    let output = pull_cable(&sandbox, "600", "600").env("UCX_RC_TIMEOUT", "250ms").output();
    assert!(!output.status.success(), "{output}");
    let causes = ["RETRY_EXC_ERR: the port is down", "at 198.18.0.2 did not answer"];
    assert!(causes.iter().any(|cause| output.stderr.contains(cause)), "{output}");
}
