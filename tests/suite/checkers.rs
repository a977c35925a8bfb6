//! A few C cases under valgrind and AddressSanitizer. `scripts/soak` runs the rest.

use crate::harness::{Checker, Sandbox, skip};

fn sandbox_for(checker: Checker, flag: &str) -> Option<Sandbox> {
    let sandbox = Sandbox::with_flags(&[flag]);
    let probe = sandbox.command("sh").args(["-c", "command -v valgrind"]);
    if matches!(checker, Checker::Valgrind) && !probe.output().status.success() {
        skip("valgrind is not installed");
        return None;
    }
    Some(sandbox)
}

/// This case uses the most kinds of object and request, and frees all that it makes.
fn runs_clean(checker: Checker, flag: &str) {
    let Some(sandbox) = sandbox_for(checker, flag) else { return };
    let case = checker.finding_leaks(&sandbox, "threads").arg("eight_at_once");
    case.env("SOFTHCA_TEST_ROUNDS", "4").succeeds();
}

#[test]
fn valgrind_finds_nothing_in_the_local_engine() {
    runs_clean(Checker::Valgrind, "--adopt=auto");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn valgrind_finds_nothing_in_the_roce_engine() {
    runs_clean(Checker::Valgrind, "--wire");
}

/// This case sends with `rdma_post_send`, which leaves the request's remote address unset.
#[test]
fn valgrind_sees_no_use_of_fields_that_a_send_lacks() {
    let Some(sandbox) = sandbox_for(Checker::Valgrind, "--wire") else { return };
    let program = Checker::Valgrind.command(&sandbox, "deadlocks", &["-lrdmacm"]);
    program.arg("a_handler_ends_a_connection_inside_a_poll").succeeds();
}

/// Linked to the sanitizer's `glob`, a program names no version of it.
#[test]
fn address_sanitizer_leaves_a_program_the_newer_glob() {
    let sandbox = Sandbox::new();
    let program = Checker::AddressSanitizer.command(&sandbox, "path_hooks", &["-lrdmacm"]);
    program.arg("glob_serves_programs_built_for_its_first_version").succeeds();
}

#[test]
fn address_sanitizer_finds_nothing_in_the_local_engine() {
    runs_clean(Checker::AddressSanitizer, "--adopt=auto");
}

#[test]
fn address_sanitizer_finds_nothing_in_the_roce_engine() {
    runs_clean(Checker::AddressSanitizer, "--wire");
}
