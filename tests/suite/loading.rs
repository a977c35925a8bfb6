//! One binary serves every private layout of libibverbs, however a program loads it, and declines
//! those that it does not know. scripts/get-rdma-core fetches the releases.

mod copies;

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::harness::{Cmd, Sandbox, cache_dir, run_pair, skip};

/// Where a release is installed. `None`, after a call to [`skip`], if it is not.
fn prefix_of(number: u32) -> Option<PathBuf> {
    let prefix = cache_dir().with_file_name("rdma-core").join(number.to_string());
    if !prefix.join("complete").exists() {
        skip(&format!("no rdma-core {number}; run scripts/get-rdma-core, which needs micromamba"));
        return None;
    }
    Some(prefix)
}

/// A sandbox whose commands use one release of rdma-core.
struct Release {
    sandbox: Sandbox,
    /// The whole release, and the part of it that an unprivileged user can read. `None` for the
    /// system's own.
    prefixes: Option<(PathBuf, PathBuf)>,
}

impl Release {
    fn get(number: Option<u32>) -> Option<Self> {
        let sandbox = Sandbox::new();
        let Some(number) = number else {
            return Some(Self { sandbox, prefixes: None });
        };
        let whole = prefix_of(number)?;
        let staged = sandbox.make_dir("rdma-core");
        let copy =
            r#"cd "$1" && cp -d --parents bin/ibv_* lib/libibverbs.so* lib/libnl-*.so* "$2""#;
        sandbox
            .command("sh")
            .keep_user()
            .args(["-c", copy, "sh"])
            .args([&whole, &staged])
            .succeeds();

        let release = Self { sandbox, prefixes: Some((whole, staged)) };
        release.run("softhca").arg("doctor").succeeds().stdout_has(&format!("rdma-core {number},"));
        Some(release)
    }

    fn run(&self, program: impl AsRef<std::ffi::OsStr>) -> Cmd<'_> {
        let command = self.sandbox.run(program);
        match &self.prefixes {
            Some((_, staged)) => command.libibverbs(staged),
            None => command,
        }
    }

    /// Builds tests/c/loading/NAME.c against this release's own headers and library.
    fn compile(&self, name: &str) -> PathBuf {
        let flags = self.prefixes.iter().flat_map(|(whole, _)| {
            let whole = whole.display();
            [format!("-isystem{whole}/include"), format!("{whole}/lib/libibverbs.so")]
        });
        let flags: Vec<_> = flags.collect();
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        self.sandbox.compile(&format!("loading/{name}"), &flags)
    }
}

fn pingpongs(release: &Release) {
    let runs: [(&str, &[&str]); 7] = [
        ("ibv_rc_pingpong", &[]),
        ("ibv_rc_pingpong", &["-e"]),
        ("ibv_rc_pingpong", &["-t"]),
        ("ibv_rc_pingpong", &["-N"]),
        ("ibv_uc_pingpong", &["-e"]),
        ("ibv_ud_pingpong", &["-e"]),
        ("ibv_srq_pingpong", &["-e"]),
    ];
    for (program, flags) in runs {
        let command = release.run(program).args(["-d", "softhca0", "-g", "0", "-c", "-n", "50"]);
        let command = command.args(flags);
        let (server, client) = run_pair(command.clone(), command);
        assert!(!server.stdout.contains("invalid data"), "{server}");
        client.stdout_has("50 iters in");
    }
}

fn op_table(release: &Release) {
    // Programs outlive the release that they were built for, so try an old one and a new one.
    let case = "every_op_is_in_its_slot";
    release.run(release.sandbox.compile("loading/op_table", &[])).arg(case).succeeds();
    release.run(release.compile("op_table")).arg(case).succeeds();
}

fn linked(release: &Release) {
    for order in [["-lsofthca", "-libverbs"], ["-libverbs", "-lsofthca"]] {
        let program = release.sandbox.compile("loading/linked", &order);
        release.run(program).arg("has_one_working_device").succeeds();
    }
}

fn dlopened(release: &Release) {
    release.run(release.sandbox.compile("loading/dlopened", &[])).arg("send").succeeds();
}

fn alloc_buf(release: &Release) {
    let command = release.run(release.compile("alloc_buf")).run_flags(&["--adopt=never"]);
    command.arg("buffers_are_mapped").succeeds();
}

macro_rules! release {
    ($module:ident, $number:expr $(, $extra:ident)*) => {
        mod $module {
            release!(@tests $number; pingpongs, op_table, linked, dlopened $(, $extra)*);
        }
    };
    (@tests $number:expr; $($test:ident),+) => {$(
        #[test]
        fn $test() {
            if let Some(release) = super::Release::get($number) {
                super::$test(&release);
            }
        }
    )+};
}

release!(system, None);
release!(v56, Some(56));
release!(v57, Some(57));
release!(v61, Some(61));
release!(v63, Some(63));
release!(v64, Some(64), alloc_buf);
release!(v65, Some(65), alloc_buf);

#[test]
fn a_linked_program_started_plainly_has_no_device() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("loading/linked", &["-lsofthca", "-libverbs"]);
    let output = sandbox.command(program).arg("has_no_device").succeeds();
    assert!(!output.stderr.contains("softhca"), "{output}");
}

#[test]
fn a_program_linked_to_another_copy_has_one_device() {
    let sandbox = Sandbox::new();
    let copy = sandbox.stage(&sandbox.bin_dir().join("libsofthca.so"), "other/libsofthca.so.1");
    let program = sandbox.compile("loading/linked", &["-lsofthca", "-libverbs"]);
    let command = sandbox.run(program).env("LD_LIBRARY_PATH", copy.parent().unwrap());
    command.arg("has_one_working_device").succeeds();
}

const TRY_NEWER: &str = "SOFTHCA_TRY_NEWER_RDMA_CORE";

/// Lists the devices through a mock libibverbs with this ABI number and this release in its name.
fn list_through_mock(abi: u32, release: u32, try_newer: &str) -> crate::harness::Output {
    let sandbox = Sandbox::new();
    let (abi_flag, release_flag) = (format!("-DABI={abi}"), format!("-DRELEASE={release}"));
    let flags = ["-shared", "-fPIC", "-Wl,-soname,libibverbs.so.1", &abi_flag, &release_flag];
    let name = format!("libibverbs.so.1.14.{release}.0");
    let mock =
        sandbox.stage(&sandbox.compile("loading/mock_libibverbs", &flags), &format!("mock/{name}"));
    symlink(name, mock.with_file_name("libibverbs.so.1")).unwrap();
    let command = sandbox.run(sandbox.compile("loading/dlopened", &[])).env(TRY_NEWER, try_newer);
    command.env("LD_LIBRARY_PATH", mock.parent().unwrap()).arg("count").succeeds()
}

#[test]
fn an_unknown_layout_gets_one_line_and_no_device() {
    // A new ABI number, a release too new and one too old for their numbers to be trusted.
    for (abi, release) in [(70, 70), (70, 65), (65, 66), (34, 35), (25, 28)] {
        let output = list_through_mock(abi, release, "").stdout_has("0 devices");
        assert_eq!(output.stderr.lines().count(), 1, "{output}");
        assert!(output.stderr.starts_with("softhca: "), "{output}");
        output.stderr_has("36").stderr_has("65");
    }
}

#[test]
fn the_override_tries_only_newer_layouts() {
    list_through_mock(70, 70, " Yes ").stdout_has("1 devices").stderr_has("taken for rdma-core 65");
    list_through_mock(65, 66, "1").stdout_has("1 devices");
    list_through_mock(65, 66, "off").stdout_has("0 devices").stderr_has(TRY_NEWER);
    list_through_mock(65, 66, "66").stdout_has("0 devices").stderr_has("neither on nor off");
    list_through_mock(34, 35, "1").stdout_has("0 devices");
}

#[test]
fn the_override_moves_data_where_the_layout_has_not_changed() {
    let Some(prefix) = prefix_of(65) else { return };
    let sandbox = Sandbox::new();
    let copy = sandbox.stage(&prefix.join("lib/libibverbs.so.1"), "new/libibverbs.so.1.20.66.0");
    symlink(&copy, copy.with_file_name("libibverbs.so.1")).unwrap();
    let doctor = sandbox.command("softhca").arg("doctor");
    let doctor = doctor.env("LD_LIBRARY_PATH", copy.parent().unwrap());
    doctor.clone().output().exits_with(1).stdout_has(&format!("{TRY_NEWER}=1"));
    let output = doctor.env(TRY_NEWER, "1").succeeds();
    output.stdout_has("rdma-core 66").stdout_has("taken for 65").stdout_has("wrote 256 KiB");
}

#[test]
fn the_same_mock_is_accepted_as_a_known_release() {
    for (abi, release) in [(34, 36), (34, 44), (57, 58)] {
        let output = list_through_mock(abi, release, "").stdout_has("1 devices");
        assert!(output.stderr.is_empty(), "{output}");
    }
}
