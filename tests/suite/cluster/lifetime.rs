//! The cluster behaves as its command would, and leaves nothing behind.

use super::{cluster, sandbox, shell};
use crate::harness::{Process, Sandbox, is_alive, wait_until};
use std::fs;
use std::os::unix::process::ExitStatusExt;

fn descendants(pid: u32) -> Vec<u32> {
    let list = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    let children = list.split_whitespace().map(|child| child.parse().unwrap());
    children.flat_map(|child| descendants(child).into_iter().chain([child])).collect()
}

/// Starts a script, and waits until it prints `ready`.
fn start<'a>(sandbox: &'a Sandbox, script: &str) -> Process<'a> {
    let process = shell(sandbox, "--nodes 3", script).spawn();
    process.wait_until("it is ready", |process| process.stdout().contains("ready"));
    process
}

#[test]
fn it_ends_as_its_command_does_and_says_nothing() {
    let Some(sandbox) = sandbox() else { return };
    let output = shell(&sandbox, "", "echo out; echo err >&2; exit 42").output().exits_with(42);
    assert_eq!((&*output.stdout, &*output.stderr), ("out\n", "err\n"));
    let output = shell(&sandbox, "", "kill -USR1 $$").output();
    assert_eq!((output.status.signal(), &*output.stderr), (Some(libc::SIGUSR1), ""));
    cluster(&sandbox, "").arg("no-such").output().exits_with(127).stderr_has("cannot run no-such");
    cluster(&sandbox, "").arg("/").output().exits_with(126);
}

#[test]
fn its_command_inherits_what_it_would_outside() {
    let Some(sandbox) = sandbox() else { return };
    let run = |launcher: &str| {
        let script = format!(
            "trap '' HUP; exec 7</dev/null; echo input | {launcher} cat
             {launcher} grep '^Sig[BI]' /proc/self/status; {launcher} ls /proc/self/fd"
        );
        sandbox.command("sh").args(["-ec", &script]).succeeds().stdout
    };
    assert_eq!(run("softhca cluster"), run(""));
}

#[test]
fn signals_reach_its_command() {
    let Some(sandbox) = sandbox() else { return };
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGRTMIN() + 1] {
        let process = start(&sandbox, &format!("trap 'exit 9' {signal}; echo ready; await false"));
        process.signal(signal);
        process.wait().exits_with(9);
    }
}

/// Types Ctrl-C at a command that counts its interruptions.
const TERMINAL: &str = r#"
import os, pty, sys
COUNT = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", open("/dev/tty").isatty(), flush=True)
signal.sigwait([signal.SIGINT])
print("again" if signal.sigtimedwait([signal.SIGINT], 0.3) else "once")
"""
pid, terminal = pty.fork()
if pid == 0:
    os.execvp(sys.argv[1], sys.argv[1:] + ["python3", "-c", COUNT])
with open(terminal, "rb", closefd=False) as lines:
    print(lines.readline().decode().strip())
    os.write(terminal, b"\x03")
    print(lines.readline().decode().strip())
print(os.waitpid(pid, 0)[1])
"#;

#[test]
fn its_command_has_the_terminal() {
    let Some(sandbox) = sandbox() else { return };
    let output = sandbox.command("python3").args(["-c", TERMINAL, "softhca", "cluster"]).succeeds();
    assert_eq!(output.stdout, "ready True\n^Conce\n0\n");
}

#[test]
fn an_interactive_shell_gives_the_terminal_back() {
    let Some(sandbox) = sandbox() else { return };
    let caller = "
import os, pty, subprocess
pid, terminal = pty.fork()
if pid == 0:
    subprocess.run(['softhca', 'cluster', 'bash', '--norc', '-ic', 'true; true'], check=True)
    os._exit(os.tcgetpgrp(0) != os.getpgrp())
print(os.waitpid(pid, 0)[1])";
    assert_eq!(sandbox.command("python3").args(["-c", caller]).succeeds().stdout, "0\n");
}

#[test]
fn nothing_is_left_behind() {
    let Some(sandbox) = sandbox() else { return };
    let script = "trap 'exit 0' TERM
                  softhca exec node2 'touch /dev/shm/left-behind; setsid -f ibv_asyncwatch'
                  setsid -f sleep 600; echo ready; await false";
    let mounts = || fs::read_to_string("/proc/self/mounts").unwrap().matches("/dev/shm").count();
    let before = mounts();
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        let process = start(&sandbox, script);
        let all = descendants(process.pid());
        assert!(all.len() >= 10, "the switch, three inits and services, and the commands");
        process.signal(signal);
        // Before `wait`, which would end the process group.
        wait_until("all have gone", || !all.iter().any(|&pid| is_alive(pid)));
        process.wait();
        assert_eq!((fs::read_dir(sandbox.runtime_dir()).unwrap().count(), mounts()), (0, before));
        for file in ["/dev/shm/left-behind", "/dev/shm/.softhca-cluster"] {
            assert!(!fs::exists(file).unwrap());
        }
    }
}

#[test]
fn two_clusters_do_not_meet() {
    let Some(sandbox) = sandbox() else { return };
    let first = start(&sandbox, "softhca kill node1; echo ready; await false");
    shell(&sandbox, "--expect-traffic", "pair ib_write_bw -n 10").succeeds();
    assert!(first.is_running());
}
