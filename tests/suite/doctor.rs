//! `softhca doctor` passes a sound installation, and names the cure for each broken one.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::harness::{Cmd, Output, Sandbox};

fn doctor(sandbox: &Sandbox) -> Cmd<'_> {
    sandbox.command("softhca").arg("doctor")
}

/// The doctor must fail at `check` and at no other, and say `cure`.
#[track_caller]
fn fails(command: Cmd, check: &str, cure: &str) -> Output {
    let output = command.output().exits_with(1);
    assert_eq!(output.stdout.matches("FAILED").count(), 1, "{output}");
    output.stdout_has(&format!("FAILED {check}")).stdout_has(cure)
}

#[test]
fn a_sound_installation_moves_bytes_each_way() {
    let sandbox = Sandbox::new();
    let output = doctor(&sandbox).succeeds();
    assert!(output.stdout.lines().all(|line| line.starts_with("ok ")), "{output}");
    assert!(output.stderr.is_empty(), "{output}");
    output
        .stdout_has("rdma-core ")
        .stdout_has("to memory from softhcadv_alloc")
        .stdout_has("to adopted pages")
        .stdout_has("by process_vm_writev");
}

#[test]
fn its_flags_are_those_of_run() {
    let sandbox = Sandbox::new();
    let output = doctor(&sandbox).args(["--adopt=never", "--fabric", "other"]).succeeds();
    assert!(!output.stdout.contains("adopt"), "{output}");
    output.stdout_has("fabric other");
}

#[test]
fn a_runtime_folder_that_others_can_write() {
    let sandbox = Sandbox::new();
    fs::set_permissions(sandbox.runtime_dir(), Permissions::from_mode(0o777)).unwrap();
    fails(doctor(&sandbox), "runtime folder", "SOFTHCA_RUNTIME_DIR");
}

#[test]
fn a_missing_library() {
    let sandbox = Sandbox::new();
    fs::remove_file(sandbox.bin_dir().join("libsofthca_preload.so")).unwrap();
    fails(doctor(&sandbox), "libraries", "--features bundled");
    sandbox.run("true").output().exits_with(125).stderr_has("--features bundled");
}

#[test]
fn a_damaged_provider() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.bin_dir().join("libsofthca.so"), "").unwrap();
    fails(doctor(&sandbox), "device", "reinstall softhca").stdout_has("couldn't load driver");
}

#[test]
fn a_libibverbs_that_does_not_load() {
    let sandbox = Sandbox::new();
    let folder = sandbox.make_dir("broken");
    fs::write(folder.join("libibverbs.so.1"), "").unwrap();
    fails(doctor(&sandbox).env("LD_LIBRARY_PATH", folder), "libibverbs", "install libibverbs");
}

#[test]
fn a_libibverbs_that_is_too_new() {
    let sandbox = Sandbox::new();
    let real = sandbox.command("cc").arg("-print-file-name=libibverbs.so.1").succeeds().stdout;
    let copy = sandbox.stage(real.trim().as_ref(), "new/libibverbs.so.1.20.99.0");
    symlink(&copy, copy.with_file_name("libibverbs.so.1")).unwrap();
    let command = doctor(&sandbox).env("LD_LIBRARY_PATH", copy.parent().unwrap());
    fails(command, "libibverbs", "from 36 to 65").stdout_has("rdma-core 99");
}

#[test]
fn a_seccomp_filter_that_denies_copies() {
    let sandbox = Sandbox::new();
    let filtered = sandbox.command(sandbox.compile("loading/deny_copies", &[]));
    fails(filtered.args(["softhca", "doctor"]), "copied way", "seccomp");
}
