//! The service starts, is shared and ends by itself, and fabrics are apart.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use crate::harness::{Cmd, Process, Sandbox, holds_within, is_alive, run_pair, wait_until};

/// Longer than the service waits for another client.
const IDLE_TIME: Duration = Duration::from_secs(3);

/// Starts a program that keeps the device open.
fn hold_device(sandbox: &Sandbox) -> Process<'_> {
    sandbox.run("ibv_asyncwatch").spawn()
}

fn wait_for_device(holder: &Process) {
    holder.wait_until("the device is open", |holder| !holder.stdout().is_empty());
}

fn only_service(sandbox: &Sandbox) -> u32 {
    let services = sandbox.services();
    assert_eq!(services.len(), 1, "{services:?}");
    services[0]
}

fn pingpong(sandbox: &Sandbox) -> Cmd<'_> {
    sandbox.run("ibv_rc_pingpong").args(["-e", "-n", "10"])
}

#[test]
fn twenty_programs_at_once_share_one_service() {
    let sandbox = Sandbox::new();
    let holders: Vec<_> = (0..20).map(|_| hold_device(&sandbox)).collect();
    holders.iter().for_each(wait_for_device);
    only_service(&sandbox);
    run_pair(pingpong(&sandbox), pingpong(&sandbox));
    assert!(holders.iter().all(Process::is_running));
}

#[test]
fn lives_as_long_as_its_clients() {
    let sandbox = Sandbox::new();
    let holder = hold_device(&sandbox);
    wait_for_device(&holder);
    let service = only_service(&sandbox);
    assert!(!holds_within(IDLE_TIME, || !is_alive(service)));
    drop(holder);
    wait_until("the service exits", || !is_alive(service));
}

/// As in a shell that ran `eval "$(softhca env)"` long ago: no `softhca run` starts it again.
#[test]
fn a_program_restarts_it_after_an_idle_exit() {
    let sandbox = Sandbox::new();
    let script = "ibv_devinfo; echo waiting; until [ -e go ]; do sleep 0.05; done; ibv_devinfo";
    let shell = sandbox.run("sh").args(["-ec", script]).spawn();
    shell.wait_until("it waits", |shell| shell.stdout().contains("waiting"));
    wait_until("the service exits", || sandbox.services().is_empty());
    fs::write(sandbox.dir().join("go"), "").unwrap();

    let output = shell.wait().success();
    let (before, after) = output.stdout.split_once("waiting\n").unwrap();
    assert_eq!(before, after);
}

#[test]
fn starts_again_after_being_killed() {
    let sandbox = Sandbox::new();
    let holder = hold_device(&sandbox);
    wait_for_device(&holder);
    let service = only_service(&sandbox);
    let kill = format!("kill -KILL {service}");
    sandbox.command("sh").args(["-c", &kill]).succeeds();
    wait_until("the service dies", || !is_alive(service));
    run_pair(pingpong(&sandbox), pingpong(&sandbox));
}

/// A CI step ends only when every writer of its pipes has gone.
#[test]
fn keeps_nothing_of_the_program_that_started_it() {
    let sandbox = Sandbox::new();
    let script = "exec softhca run -- ibv_asyncwatch 7>log-inherited";
    let starter =
        (sandbox.command("sh").args(["-c", script])).env("LD_PRELOAD", "libanl.so.1").spawn();
    wait_for_device(&starter);

    let service = only_service(&sandbox);
    for fd in fs::read_dir(format!("/proc/{service}/fd")).unwrap() {
        let file = fs::read_link(fd.unwrap().path()).unwrap_or_default();
        assert!(!file.to_string_lossy().contains("/log-"), "holds {file:?}");
    }
    let maps = fs::read_to_string(format!("/proc/{service}/maps")).unwrap();
    assert!(!maps.contains("libanl") && !maps.contains("preload"), "{maps}");
    let cwd = fs::read_link(format!("/proc/{service}/cwd")).unwrap();
    assert_ne!(cwd, sandbox.dir());
    // SAFETY: getsid touches no memory.
    let [own, its] = [0, service as i32].map(|pid| unsafe { libc::getsid(pid) });
    assert_ne!(own, its);
}

#[test]
fn each_fabric_has_its_own() {
    let sandbox = Sandbox::new();
    let holders = ["red", "blue", "red"].map(|name| {
        let holder = sandbox.run("ibv_asyncwatch");
        holder.run_flags(&["--fabric", name]).spawn()
    });
    holders.iter().for_each(wait_for_device);
    assert_eq!(BTreeSet::from_iter(sandbox.services()).len(), 2);
}

#[test]
fn traffic_does_not_cross_fabrics() {
    let sandbox = Sandbox::new();
    let port = crate::harness::Port::reserve();
    let side = |fabric| {
        let pingpong = pingpong(&sandbox).run_flags(&["--fabric", fabric]);
        pingpong.args(["-p", &port.number.to_string()])
    };
    let server = side("red").spawn();
    server.wait_until("the server listens", |server| port.is_listening(server));
    let client = side("blue").arg("127.0.0.1").output();
    client.exits_with(1).stderr_has("retry counter exceeded");
    assert!(server.is_running());
}
