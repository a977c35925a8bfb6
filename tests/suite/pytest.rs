//! The pytest plugin, from its sources. scripts/wheel tests it as pip installs it.

use std::collections::HashSet;
use std::fs;

use crate::harness::{Cmd, Sandbox, source_dir};

fn site() -> Sandbox {
    let sandbox = Sandbox::new();
    let sources = ["python/pytest_softhca", "tests/pytest/."].map(|name| source_dir().join(name));
    let copy = r#"cp -r "$@" . && chmod -R a+rX pytest_softhca *.py"#;
    sandbox.command("sh").keep_user().args(["-ec", copy, "sh"]).args(sources).succeeds();
    sandbox
}

fn python(sandbox: &Sandbox) -> Cmd<'_> {
    let command = sandbox.command("/usr/bin/python3").env("TMPDIR", sandbox.dir());
    command.env("PYTEST_PLUGINS", "pytest_softhca.plugin")
}

fn pytest(sandbox: &Sandbox) -> Cmd<'_> {
    python(sandbox).args(["-m", "pytest"])
}

fn noted_fabrics(sandbox: &Sandbox) -> String {
    fs::read_to_string(sandbox.dir().join("fabrics")).unwrap()
}

#[test]
fn the_fixture_works_and_leaves_nothing() {
    let sandbox = site();
    let command = pytest(&sandbox).args(["--softhca", "-n", "2", "test_fixture.py"]);
    command.succeeds().stdout_has("11 passed");
    let names = ["-name", "pytest-*@*", "-o", "-name", "softhca-*.log"];
    assert_eq!(sandbox.command("find").args(names).succeeds().stdout, "");
}

#[test]
fn a_failed_test_shows_the_explanations() {
    let sandbox = site();
    for flags in [&["-s"][..], &["-n", "1"]] {
        let output = pytest(&sandbox).args(["--softhca", "reports.py"]).args(flags).output();
        let output = output.exits_with(1).stdout_has("1 failed, 1 passed");
        output.stdout_has("Captured softhca call").stdout_has("RDMA_WRITE (wr_id");
    }
}

#[test]
fn each_worker_has_a_fabric_of_its_own() {
    let sandbox = site();
    // It becomes a part of each worker's command line.
    let log = sandbox.dir().join("it's $HOME.log");
    let command = pytest(&sandbox).env("PYTEST_ADDOPTS", "--softhca").env("SOFTHCA_LOG_FILE", &log);
    command.args(["reports.py", "-k", "notes", "-n", "2", "--dist=each"]).succeeds();
    let noted = noted_fabrics(&sandbox);
    assert!(noted.lines().all(|line| line.starts_with("pytest-") && !line.ends_with(" 0")));
    assert_eq!(HashSet::<_>::from_iter(noted.lines()).len(), 2, "{noted}");
    assert!(noted.lines().all(|line| line.contains(log.to_str().unwrap())), "{noted}");
}

#[test]
fn without_the_option_nothing_happens() {
    let sandbox = site();
    pytest(&sandbox).arg("reports.py").succeeds().stdout_has("1 passed, 1 skipped");
    assert!(noted_fabrics(&sandbox).starts_with("None "));
    assert_eq!(fs::read_dir(sandbox.runtime_dir()).unwrap().count(), 0);
}

#[test]
fn a_program_that_calls_pytest_is_not_run_twice() {
    let sandbox = site();
    let script = "import pytest; exit(pytest.main(['--softhca', 'reports.py', '-k', 'notes']))";
    let program = python(&sandbox).args(["-c", script]);
    program.clone().output().exits_with(4).stderr_has("put `softhca run --` before it");
    program.launched_by(["softhca", "run", "--"]).succeeds().stdout_has("fabric default");
}

#[test]
fn a_missing_command_is_named() {
    let sandbox = site();
    let output = pytest(&sandbox).arg("--softhca").env("PATH", "/nowhere").output();
    output.exits_with(4).stderr_has("the softhca command is not in PATH");
}
