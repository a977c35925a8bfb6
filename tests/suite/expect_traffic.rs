//! `softhca run --expect-traffic` fails a command that has moved no data, and no other.

use crate::harness::{Cmd, Sandbox, is_alive, run_pair, wait_until};
use std::os::unix::process::ExitStatusExt;

const FLAG: &str = "--expect-traffic";
const COMPLAINT: &str = "moved no data through the device";

fn script<'a>(sandbox: &'a Sandbox, text: &str) -> Cmd<'a> {
    sandbox.run("sh").args(["-ec", text])
}

#[test]
fn a_command_that_moves_nothing_fails() {
    let sandbox = Sandbox::with_flags(&[FLAG]);
    for line in ["true", "ibv_devinfo"] {
        sandbox.run_line(line).output().exits_with(1).stderr_has(COMPLAINT);
    }
}

/// The server of a one-sided test posts nothing.
#[test]
fn both_ends_of_traffic_pass() {
    for mode in ["--adopt=always", "--adopt=never", "--wire"] {
        let sandbox = Sandbox::with_flags(&[FLAG, mode]);
        for program in ["ib_write_bw", "ib_read_bw"] {
            let side = || sandbox.run(program).args(["-F", "-n", "10"]);
            run_pair(side(), side());
        }
    }
}

#[test]
fn the_traffic_of_others_does_not_count() {
    let sandbox = Sandbox::new();
    let idle = script(&sandbox, "ibv_asyncwatch & until [ -e over ]; do sleep 0.02; done");
    let idle = idle.run_flags(&[FLAG]).spawn();
    idle.wait_until("the device is open", |idle| !idle.stdout().is_empty());
    let side = || sandbox.run_line("ib_send_bw -F -n 10");
    run_pair(side(), side());
    std::fs::write(sandbox.dir().join("over"), "").unwrap();
    idle.wait().exits_with(1).stderr_has(COMPLAINT);
}

/// The pause is longer than an idle service waits.
#[test]
fn early_traffic_of_a_descendant_counts() {
    let sandbox = Sandbox::with_flags(&[FLAG]);
    let line = r#"softhca run --expect-traffic -- ib_send_bw -F -n 10 "$@"; sleep 2.5"#;
    let side = || script(&sandbox, line).arg("sh");
    run_pair(side(), side());
}

#[test]
fn a_failure_and_signals_come_through() {
    let sandbox = Sandbox::with_flags(&[FLAG]);
    assert_eq!(script(&sandbox, "exit 3").output().exits_with(3).stderr, "");
    sandbox.run("no-such").output().exits_with(127);
    let descriptors = |ls: Cmd| ls.arg("/proc/self/fd").output().stdout;
    assert_eq!(descriptors(sandbox.run("ls")), descriptors(sandbox.command("ls")));
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        let process = script(&sandbox, "echo $$; exec sleep 600").spawn();
        process.wait_until("it runs", |process| process.stdout().ends_with('\n'));
        process.signal(signal);
        wait_until("the command ends", || !is_alive(process.stdout().trim().parse().unwrap()));
        assert_eq!(process.wait().status.signal(), Some(signal));
    }
}
