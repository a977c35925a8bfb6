//! rdma-core's own Python tests. `rdma_core/must_pass.txt` names those that may not skip.

use std::time::Duration;

use crate::harness::{Sandbox, source_dir};

/// The distribution's interpreter, which is the one that has pyverbs.
const PYTHON: &str = "/usr/bin/python3";

in_each_mode!(passes, |mode| run(mode, &[]));
in_each_mode!(passes_on_efa, |mode| run(&[mode, &["--efa"]].concat(), &["--efa"]));

#[test]
fn passes_on_efa_with_faults() {
    run(&["--efa", "--fault=relaxed,rnr=10%"], &["--efa"]);
}

fn run(mode: &[&str], arguments: &[&str]) {
    let sandbox = Sandbox::with_flags(mode);
    let [runner, _list] = ["run.py", "must_pass.txt"]
        .map(|name| sandbox.stage(&source_dir().join("tests/rdma_core").join(name), name));
    sandbox
        .run(PYTHON)
        .arg(runner)
        .args(arguments)
        .env("TMPDIR", sandbox.dir())
        .timeout(Duration::from_secs(300))
        .output()
        .success_or_skip();
}
