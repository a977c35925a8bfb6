//! `softhca cluster`, and the commands that reach and break its nodes.

mod exec;
mod faults;
mod lifetime;
mod mpi;
mod nodes;

use crate::harness::{Cmd, Output, Sandbox, skip};
use serde_json::Value;

/// For every script. `await` waits for a command to succeed, and `pair` runs a perftest program
/// with its server on node1.
const PRELUDE: &str = r#"
await() { until "$@" >/dev/null 2>&1; do sleep 0.02; done; }
listening() { softhca exec "$1" ss -Hltn "sport = $2" | grep -q .; }
pair() {
    softhca exec node1 "$@" -F >server.out &
    await listening node1 18515
    "$@" -F node1 >client.out && wait $!
}
"#;

/// `None`, after a call to [`skip`], where namespaces are not to be had.
pub fn sandbox() -> Option<Sandbox> {
    let sandbox = Sandbox::new();
    let trial = sandbox.command("unshare").args(["-rnpf", "--mount-proc", "true"]).output();
    if !trial.status.success() {
        skip(&format!("cannot make namespaces: {}", trial.stderr.trim()));
    }
    trial.status.success().then_some(sandbox)
}

/// `softhca cluster FLAGS --`.
fn cluster<'a>(sandbox: &'a Sandbox, flags: &str) -> Cmd<'a> {
    sandbox.command("softhca").arg("cluster").args(flags.split_whitespace()).arg("--")
}

/// A shell on node0, which stops at the first failure.
pub fn shell<'a>(sandbox: &'a Sandbox, flags: &str, script: &str) -> Cmd<'a> {
    cluster(sandbox, flags).args(["sh", "-ec", &format!("{PRELUDE}{script}")])
}

/// The script must print these lines, and nothing else.
#[track_caller]
fn check(flags: &str, script: &str, lines: &[&str]) {
    let Some(sandbox) = sandbox() else { return };
    let output = shell(&sandbox, flags, script).succeeds();
    assert_eq!(output.stdout.lines().collect::<Vec<_>>(), lines, "{output}");
}

/// The nodes of each `softhca status --all --json` that a script has printed.
pub fn reports(output: &Output) -> Vec<Value> {
    let lines = output.stdout.lines().filter(|line| line.starts_with(r#"{"nodes""#));
    lines.map(|line| line.parse::<Value>().unwrap()["nodes"].take()).collect()
}

#[track_caller]
pub fn counter(node: &Value, name: &str) -> u64 {
    node["status"]["counters"][name].as_u64().unwrap()
}
