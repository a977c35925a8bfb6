//! The ways of moving data, and how a C case runs in one.

use super::{Checker, Sandbox};

/// What a C case may use beside libibverbs. The linker leaves out those that it does not.
pub const LIBRARIES: &[&str] = &["-lsofthca", "-lrdmacm", "-lefa"];

/// The flags for `softhca run` that choose each way of moving data.
pub const MODES: [(&str, &[&str]); 4] = [
    ("mapped", &["--adopt=always"]),
    ("copied", &["--adopt=never"]),
    ("packets", &["--wire"]),
    ("udp", &["--wire", "--addr=127.0.0.1"]),
];

/// `None`, after a call to [`super::skip`], if the mode cannot run here. `lazy` has no flags.
pub fn flags_of(mode: &str) -> Option<&'static [&'static str]> {
    let (_, flags) =
        MODES.into_iter().chain([("lazy", &[][..])]).find(|one| one.0 == mode).unwrap();
    Sandbox::can_take(flags).then_some(flags)
}

/// Declares a module `$name` with one test for each of [`MODES`], or for those listed first.
/// `$test` is called with the flags for `softhca run`.
macro_rules! in_each_mode {
    ($name:ident, $test:expr) => {
        in_each_mode!([mapped, copied, packets, udp] $name, $test);
    };
    ([$($mode:ident),+] $name:ident, $test:expr) => {
        mod $name {
            use super::*;

            $(#[test]
            fn $mode() {
                let test: fn(&[&str]) = $test;
                if let Some(flags) = $crate::harness::flags_of(stringify!($mode)) {
                    test(flags);
                }
            })+
        }
    };
}

/// Runs one case in a fabric of its own. Cases report on stderr, and the device must leave stdout
/// to the program, so anything there is a failure.
pub fn run_case(program: &str, case: &str, run_flags: &[&str]) {
    let sandbox = Sandbox::with_flags(run_flags);
    let output = Checker::chosen().command(&sandbox, program, LIBRARIES).arg(case).output();
    let output = output.success_or_skip();
    assert!(output.stdout.is_empty(), "wrote to stdout: {output}");
}
