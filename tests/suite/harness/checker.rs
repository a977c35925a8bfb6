//! Runs a C program under a memory checker, which fails it at the first error.

use super::{Cmd, Sandbox, TIMEOUT};

#[derive(Clone, Copy)]
pub enum Checker {
    None,
    Valgrind,
    /// It sees the device's allocations and its calls to `memcpy`, but not its other accesses.
    AddressSanitizer,
}

impl Checker {
    /// The one that SOFTHCA_TEST_CHECKER names for every case.
    pub fn chosen() -> Checker {
        match std::env::var("SOFTHCA_TEST_CHECKER").unwrap_or_default().as_str() {
            "" => Checker::None,
            "valgrind" => Checker::Valgrind,
            "address" => Checker::AddressSanitizer,
            other => panic!("SOFTHCA_TEST_CHECKER must be valgrind or address, not {other:?}"),
        }
    }

    /// `softhca run` of `tests/c/PROGRAM.c`. Cases need not free what they make, so only those that
    /// do are searched for leaks: see [`Self::finding_leaks`].
    pub fn command<'a>(self, sandbox: &'a Sandbox, program: &str, flags: &[&str]) -> Cmd<'a> {
        self.start(sandbox, program, flags, false)
    }

    pub fn finding_leaks<'a>(self, sandbox: &'a Sandbox, program: &str) -> Cmd<'a> {
        self.start(sandbox, program, &[], true)
    }

    fn start<'a>(
        self,
        sandbox: &'a Sandbox,
        program: &str,
        flags: &[&str],
        leaks: bool,
    ) -> Cmd<'a> {
        match self {
            Checker::None => sandbox.run(sandbox.compile(program, flags)),
            Checker::Valgrind => sandbox
                .run_line("valgrind --quiet --error-exitcode=99 --exit-on-first-error=yes")
                // Otherwise a thread that polls can keep the others waiting for seconds.
                .args(["--fair-sched=yes", "--read-inline-info=no", "--show-leak-kinds=definite"])
                .args([
                    "--errors-for-leak-kinds=definite",
                    if leaks { "--leak-check=full" } else { "--leak-check=no" },
                ])
                .arg(sandbox.compile(program, flags))
                .env("SOFTHCA_TEST_SLOW", "1")
                .timeout(5 * TIMEOUT),
            Checker::AddressSanitizer => sandbox
                .run(sandbox.compile(program, &[flags, &["-fsanitize=address"]].concat()))
                .env("ASAN_OPTIONS", format!("verify_asan_link_order=0:detect_leaks={leaks}")),
        }
    }
}
