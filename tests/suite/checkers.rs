//! A few C cases under valgrind and AddressSanitizer. `scripts/soak` runs the rest.

use crate::harness::{Checker, Sandbox, skip};

/// This case uses the most kinds of object and request, and frees all that it makes.
fn runs_clean(checker: Checker, flag: &str) {
    let sandbox = Sandbox::with_flags(&[flag]);
    let probe = sandbox.command("sh").args(["-c", "command -v valgrind"]);
    if matches!(checker, Checker::Valgrind) && !probe.output().status.success() {
        return skip("valgrind is not installed");
    }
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

#[test]
fn address_sanitizer_finds_nothing_in_the_local_engine() {
    runs_clean(Checker::AddressSanitizer, "--adopt=auto");
}

#[test]
fn address_sanitizer_finds_nothing_in_the_roce_engine() {
    runs_clean(Checker::AddressSanitizer, "--wire");
}
