//! `softhca serve` holds a fabric for programs that come and go, in containers too.

use crate::harness::{Cmd, Process, Sandbox, run_pair, skip, wait_until};
use serde_json::Value;
use std::time::Duration;

/// As in a pod: its own processes and mounts, and the network of the others.
const CONTAINER: [&str; 6] =
    ["unshare", "--map-current-user", "--pid", "--fork", "--mount-proc", "--kill-child"];

fn status(sandbox: &Sandbox) -> Value {
    sandbox.command("softhca").args(["status", "--json"]).succeeds().stdout.parse().unwrap()
}

fn start<'a>(sandbox: &'a Sandbox, softhca: Cmd<'a>) -> Process<'a> {
    let serve = softhca.arg("serve").spawn();
    serve.wait_until("it serves", |_| status(sandbox)["running"] == true);
    serve
}

#[test]
fn it_outlasts_its_containers_and_stops_on_request() {
    let sandbox = Sandbox::new();
    if !sandbox.command("true").launched_by(CONTAINER).output().status.success() {
        return skip("cannot make namespaces");
    }
    let serve = start(&sandbox, sandbox.command("softhca").launched_by(CONTAINER));
    let side = || sandbox.run_line("ibv_rc_pingpong -e -c -n 10 -s 1000").launched_by(CONTAINER);
    run_pair(side(), side());
    // Longer than an idle service waits.
    std::thread::sleep(Duration::from_millis(2500));
    assert_eq!(status(&sandbox)["counters"]["bytes"], 2 * 10 * 1000);

    let children = format!("/proc/{0}/task/{0}/children", serve.pid());
    let first = std::fs::read_to_string(children).unwrap();
    sandbox.command("sh").arg("-c").arg(format!("kill -TERM {first}")).succeeds();
    assert_eq!(serve.wait().success().stdout, "");
    assert_eq!(status(&sandbox)["running"], false);
}

#[test]
fn it_follows_an_idle_service_but_not_a_busy_one() {
    let sandbox = Sandbox::new();
    sandbox.run("true").succeeds();
    let serve = sandbox.command("softhca").arg("serve").spawn();
    wait_until("it takes over", || sandbox.services() == [serve.pid()]);
    let second = sandbox.command("softhca").arg("serve").output();
    second.exits_with(125).stderr_has("already has a service");
    serve.signal(libc::SIGINT);
    serve.wait().success().stderr_has("serving fabric default");
}
