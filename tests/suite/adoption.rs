//! The rules by which ordinary memory is made shareable, and memory that is shared already.

use crate::harness::{Sandbox, skip};

const LEFT_ALONE: &str = "nothing_is_adopted";

#[test]
fn nothing_is_adopted_when_turned_off() {
    crate::harness::run_case("adoption_choice", LEFT_ALONE, &["--adopt=never"]);
}

#[test]
fn nothing_is_adopted_under_valgrind() {
    let sandbox = Sandbox::with_flags(&["--adopt=always"]);
    let probe = sandbox.command("sh").args(["-c", "command -v valgrind"]);
    if !probe.output().status.success() {
        return skip("valgrind is not installed");
    }
    sandbox
        .run("valgrind")
        .args(["--quiet", "--tool=none"])
        .arg(sandbox.compile("adoption_choice", &[]))
        .arg(LEFT_ALONE)
        .succeeds();
}

#[test]
fn nothing_is_adopted_under_address_sanitizer() {
    let sandbox = Sandbox::with_flags(&["--adopt=always"]);
    sandbox
        .run(sandbox.compile("adoption_choice", &["-fsanitize=address"]))
        .env("ASAN_OPTIONS", "detect_leaks=0:verify_asan_link_order=0")
        .arg(LEFT_ALONE)
        .succeeds();
}

#[test]
fn file_size_limit_from_the_start_is_respected() {
    let sandbox = Sandbox::with_flags(&["--adopt=always"]);
    sandbox
        .command("prlimit")
        .args(["--fsize=67108864", "softhca", "run", "--adopt=always", "--"])
        .arg(sandbox.compile("adoption_choice", &[]))
        .arg("file_size_limit_is_respected")
        .succeeds();
}

#[test]
fn jemalloc_calloc_is_zero() {
    let sandbox = Sandbox::with_flags(&["--adopt=always"]);
    let output = sandbox
        .run(sandbox.compile("adoption_lifetime", &[]))
        .env("LD_PRELOAD", "libjemalloc.so.2")
        .env("MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0")
        .arg("jemalloc_calloc_is_zero")
        .output();
    if output.stderr.contains("jemalloc is not installed") {
        return skip("jemalloc is not installed");
    }
    output.success();
}
