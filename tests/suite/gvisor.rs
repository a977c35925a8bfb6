//! Under gVisor, whose kernel lacks much of Linux. scripts/gvisor runs the C cases there.

use crate::harness::{Output, Sandbox, skip};

/// Runs a script in one gVisor sandbox, which has only a loopback interface.
fn under_gvisor(script: &str) -> Option<Output> {
    let sandbox = Sandbox::new();
    let runsc = ["runsc", "--root=state", "--rootless", "--network=none", "--ignore-cgroups", "do"];
    let script = format!("PATH=$PWD/bin:$PATH SOFTHCA_RUNTIME_DIR=/dev/shm/run\n{script}");
    let shell = sandbox.command("sh").launched_by(runsc).arg("-ec");
    let trial = shell.clone().arg("true").output();
    if !trial.status.success() {
        skip(&format!("gVisor does not start: {trial}"));
        return None;
    }
    Some(shell.arg(script).succeeds())
}

/// rping checks its data, and needs the connection manager.
fn rping(flags: [&str; 2], addresses: [&str; 2]) {
    let ([server_flags, client_flags], [server, client]) = (flags, addresses);
    let script = format!(
        r#"softhca run {server_flags} -- rping -s -V -C 3 -a {server} &
        softhca run {server_flags} -- sh -c \
            'until test -e "$SOFTHCA_DIR"/cm/listeners/*:7174; do sleep 0.1; done'
        softhca run --expect-traffic {client_flags} -- rping -c -V -v -C 3 -a {server} -I {client}
        wait $!"#
    );
    under_gvisor(&script).map(|output| output.stdout_has("rdma-ping-2"));
}

#[test]
fn the_doctor_passes() {
    under_gvisor("softhca doctor")
        .map(|output| output.stdout_has("to memory from softhcadv_alloc"));
}

#[test]
fn adopted_pages_are_given_back() {
    let script = "softhca run --adopt=always -- ibv_rc_pingpong -g 0 -c -n 5 &
        tries=0
        until softhca run --adopt=always -- ibv_rc_pingpong -g 0 -c -n 5 127.0.0.1; do
            test $((tries += 1)) -lt 100; sleep 0.1
        done
        wait $!";
    under_gvisor(script).map(|output| output.stdout_has("5 iters in"));
}

#[test]
fn processes_share_a_fabric() {
    rping(["", ""], ["127.0.0.1", "127.0.0.1"]);
}

#[test]
fn the_service_relays_between_addresses() {
    rping(["--addr=127.0.0.2", "--addr=127.0.0.3"], ["127.0.0.2", "127.0.0.3"]);
}

#[test]
fn a_killed_listener_frees_its_port() {
    let script = r#"softhca run -- sh -ec '
        listens() { test -e "$SOFTHCA_DIR"/cm/listeners/*:7174; }
        rping -s -a 127.0.0.1 &
        until listens; do sleep 0.1; done
        kill -KILL $!
        for try in $(seq 100); do listens || exec echo freed; sleep 0.1; done'"#;
    under_gvisor(script).map(|output| output.stdout_has("freed"));
}
