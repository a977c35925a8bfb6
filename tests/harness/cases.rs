//! Turns the cases of a C program into tests. Import the macros with `#[macro_use] mod harness;`.

use super::{Checker, Sandbox};

/// Declares a module `$name` with one test for each way of moving data, or for those listed first.
/// `$test` is called with the flags for `softhca run`. This is the only list of the modes.
macro_rules! in_each_mode {
    (@flags mapped) => { ["--adopt=auto"] };
    (@flags copied) => { ["--adopt=never"] };
    (@flags packets) => { ["--wire"] };
    (@flags udp) => { ["--wire", "--addr=127.0.0.1"] };
    ($name:ident, $test:expr) => {
        in_each_mode!([mapped, copied, packets, udp] $name, $test);
    };
    ([$($mode:ident),+] $name:ident, $test:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            $(#[test]
            fn $mode() {
                let (test, flags): (fn(&[&str]), _) = ($test, in_each_mode!(@flags $mode));
                if $crate::harness::Sandbox::can_take(&flags) {
                    test(&flags);
                }
            })+
        }
    };
}

/// Declares the cases of `tests/c/$program.c`, and a test that none was left out. Every part after
/// the program's name is optional.
///
/// ```ignore
/// c_cases! {
///     transfer;
///     flags: "-lsofthca";
///     each_mode: send, write;
///     [mapped, copied]: stopped_target;
///     once: query_port;
///     elsewhere: needs_its_own_set_up;
/// }
/// ```
macro_rules! c_cases {
    (
        $program:ident;
        $(flags: $($flag:literal),+;)?
        $(each_mode: $($each:ident),+;)?
        $([$($mode:ident),+]: $some:ident;)*
        $(once: $($once:ident),+;)?
        $(elsewhere: $($elsewhere:ident),+;)?
    ) => {
        mod $program {
            const PROGRAM: &str = stringify!($program);
            const FLAGS: &[&str] = &[$($($flag),+)?];

            $($(in_each_mode!($each, |mode| {
                $crate::harness::run_case(PROGRAM, FLAGS, stringify!($each), mode)
            });)+)?

            $(in_each_mode!([$($mode),+] $some, |mode| {
                $crate::harness::run_case(PROGRAM, FLAGS, stringify!($some), mode)
            });)*

            $($(#[test]
            fn $once() {
                $crate::harness::run_case(PROGRAM, FLAGS, stringify!($once), &[])
            })+)?

            #[test]
            fn every_case_is_listed() {
                let listed = [
                    $($(stringify!($each),)+)?
                    $(stringify!($some),)*
                    $($(stringify!($once),)+)?
                    $($(stringify!($elsewhere),)+)?
                ];
                $crate::harness::check_case_list(PROGRAM, FLAGS, &listed);
            }
        }
    };
}

/// Declares a module `$program` with a test for each case, which calls `$run(program, case)`.
macro_rules! cases_run_by {
    ($run:ident: $($program:ident: $($case:ident),+;)+) => {
        $(mod $program {
            $(#[test]
            fn $case() {
                super::$run(stringify!($program), stringify!($case))
            })+
        })+
    };
}

/// Runs one case in a fabric of its own. Cases report on stderr, and the device must leave stdout
/// to the program, so anything there is a failure.
pub fn run_case(program: &str, compiler_flags: &[&str], case: &str, run_flags: &[&str]) {
    let sandbox = Sandbox::with_flags(run_flags);
    let output = Checker::chosen().command(&sandbox, program, compiler_flags).arg(case).output();
    let output = output.success_or_skip();
    assert!(output.stdout.is_empty(), "wrote to stdout: {output}");
}

pub fn check_case_list(program: &str, compiler_flags: &[&str], listed: &[&str]) {
    let sandbox = Sandbox::new();
    let program = sandbox.compile(program, compiler_flags);
    let output = sandbox.command(program).arg("--list").succeeds();
    let unlisted = output.stdout.lines().filter(|case| !listed.contains(case));
    assert_eq!(unlisted.collect::<Vec<_>>(), [""; 0], "cases never run");
}
