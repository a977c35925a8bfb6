//! Python wheels carry their own libibverbs and librdmacm, which auditwheel has renamed. A process
//! may have several such copies beside the system's, or no system's at all.

use std::fs;
use std::path::{Path, PathBuf};

use super::prefix_of;
use crate::harness::{Cmd, Port, Sandbox, both_succeed};

const SYSTEM: &str = "libibverbs.so.1";

/// A global libibverbs takes over calls inside the others, such as `ibv_reg_mr`'s to
/// `ibv_reg_mr_iova2`. With any provider, that works only between copies of one layout.
const LOCAL: &[(&str, &str)] = &[("local", "local")];
const ANY_SCOPE: &[(&str, &str)] =
    &[("local", "local"), ("local", "global"), ("global", "local"), ("global", "global")];

/// A sandbox whose `bin_dir` holds renamed libraries.
struct Wheel(Sandbox);

impl Wheel {
    fn new() -> Self {
        Self(Sandbox::new())
    }

    /// The file of a library in a release, or in the system's for `None`.
    fn find(&self, release: Option<u32>, soname: &str) -> Option<PathBuf> {
        let link = match release {
            Some(number) => prefix_of(number)?.join("lib").join(soname),
            None => {
                let asked = self.0.command("cc").arg(format!("-print-file-name={soname}"));
                asked.succeeds().stdout.trim().into()
            }
        };
        Some(fs::canonicalize(link).unwrap())
    }

    fn patch(&self, file: &Path, flags: &[&str]) {
        self.0.command("patchelf").keep_user().args(flags).arg(file).succeeds();
    }

    /// Copies libNAME.so.1.2.3 as libNAME-TAG.so.1.2.3, and returns that name.
    fn rename(&self, file: &Path, tag: &str) -> String {
        let name = file.file_name().unwrap().to_str().unwrap();
        let name = name.replacen(".so", &format!("-{tag}.so"), 1);
        self.patch(&self.0.stage(file, &name), &["--set-soname", &name]);
        name
    }

    /// Adds a libibverbs, and returns its name. Add the system's last: all share the first libnl.
    fn libibverbs(&self, release: Option<u32>, tag: &str) -> Option<String> {
        for soname in ["libnl-3.so.200", "libnl-route-3.so.200"] {
            if !self.0.bin_dir().join(soname).exists() {
                self.0.stage(&self.find(release, soname)?, soname);
            }
        }
        Some(self.rename(&self.find(release, SYSTEM)?, tag))
    }

    /// Puts a file that cannot be loaded in the way of the system's libibverbs.
    fn hide_the_system(&self) {
        fs::write(self.0.bin_dir().join(SYSTEM), "").unwrap();
    }

    fn run(&self, program: impl AsRef<std::ffi::OsStr>) -> Cmd<'_> {
        self.0.run(program).env("LD_LIBRARY_PATH", self.0.bin_dir())
    }

    /// Uses two copies in both orders, with each pair of scopes, and loaded at each time.
    fn use_both(&self, one: &str, other: &str, scopes: &[(&str, &str)]) {
        let program = self.0.compile("loading/copies", &[]);
        for ((first, second), when) in [(one, other), (other, one)]
            .into_iter()
            .flat_map(|order| ["in-turn", "up-front", "at-once"].map(|when| (order, when)))
        {
            for &(first_scope, second_scope) in scopes {
                let command = self.run(&program).args([when, first_scope, first]);
                let output = command.args([second_scope, second]).succeeds();
                assert!(!output.stderr.contains("softhca: "), "{output}");
            }
        }
    }
}

#[test]
fn a_renamed_copy_has_the_device_with_or_without_the_system() {
    for release in [None, Some(56), Some(57), Some(61), Some(63), Some(64), Some(65)] {
        let wheel = Wheel::new();
        let Some(copy) = wheel.libibverbs(release, "1de1263b") else { continue };
        let program = wheel.0.compile("loading/copies", &[]);
        let command = wheel.run(program).args(["in-turn", "local", &copy]);
        command.clone().succeeds();
        wheel.hide_the_system();
        command.succeeds();
    }
}

#[test]
fn a_copy_shares_a_process_with_the_system() {
    for (release, scopes) in [(None, ANY_SCOPE), (Some(65), LOCAL)] {
        let wheel = Wheel::new();
        let Some(copy) = wheel.libibverbs(release, "1de1263b") else { continue };
        wheel.use_both(&copy, SYSTEM, scopes);
    }
}

#[test]
fn copies_of_different_layouts_share_a_process() {
    for (new, old) in [(Some(57), None), (Some(64), Some(61)), (Some(65), Some(63))] {
        let wheel = Wheel::new();
        let copies = wheel.libibverbs(new, "aaaaaaaa").zip(wheel.libibverbs(old, "bbbbbbbb"));
        let Some((new, old)) = copies else { continue };
        wheel.use_both(&new, &old, LOCAL);
    }
}

#[test]
fn a_linked_program_has_the_direct_verbs_through_every_copy() {
    let wheel = Wheel::new();
    let Some(copy) = wheel.libibverbs(Some(65), "1de1263b") else { return };
    let flags = ["-Wl,--no-as-needed", "-lsofthca", "-Wl,--as-needed"];
    let program = wheel.0.compile("loading/copies", &flags);
    let command = wheel.run(program).args(["in-turn", "local", &copy, "local", SYSTEM]);
    command.succeeds().stdout_has("the direct verbs work");
}

#[test]
fn a_copy_that_is_too_new_is_declined_once_and_spoils_no_other() {
    let wheel = Wheel::new();
    let known = wheel.libibverbs(None, "1de1263b").unwrap();
    let new = wheel.0.stage(&wheel.find(None, SYSTEM).unwrap(), "libibverbs.so.1.20.99.0");
    let new = wheel.rename(&new, "aaaaaaaa");
    let program = wheel.0.compile("loading/copies", &[]);
    let command = wheel.run(program).env("LD_PRELOAD", wheel.0.bin_dir().join(&new));
    let output = command.args(["in-turn", "local", &known]).succeeds().stderr_has(&new);
    assert_eq!(output.stderr.matches("softhca: ").count(), 1, "{output}");
}

#[test]
fn a_copy_that_cannot_be_recognised_is_reported() {
    let wheel = Wheel::new();
    let other = wheel.0.stage(&wheel.find(None, SYSTEM).unwrap(), "libother.so.1.14.44.0");
    let other = wheel.rename(&other, "aaaaaaaa");
    // Each of the system's providers would bring the system's libibverbs along.
    wheel.hide_the_system();
    let command = wheel.run(wheel.0.compile("loading/copies", &[]));
    let output = command.args(["in-turn", "local", &other]).output();
    output.stderr_has("softhca: cannot find the libibverbs that loaded the provider");
}

#[test]
fn a_renamed_librdmacm_connects() {
    for release in [None, Some(65)] {
        let wheel = Wheel::new();
        let Some(verbs) = wheel.libibverbs(release, "1de1263b") else { continue };
        let cm = wheel.rename(&wheel.find(release, "librdmacm.so.1").unwrap(), "1de1263b");
        let rping = wheel.0.stage("/usr/bin/rping".as_ref(), "rping");
        wheel.patch(&wheel.0.bin_dir().join(&cm), &["--replace-needed", SYSTEM, &verbs]);
        wheel.patch(&rping, &["--replace-needed", SYSTEM, &verbs]);
        wheel.patch(&rping, &["--replace-needed", "librdmacm.so.1", &cm]);
        wheel.hide_the_system();

        let port = Port::reserve();
        let command = wheel.run(rping).args(["-C", "10", "-V", "-v", "-a", "127.0.0.1", "-p"]);
        let command = command.arg(port.number.to_string());
        let server = command.clone().arg("-s").spawn();
        server.wait_until("the server listens", |_| wheel.0.has_cm_listener(port.number));
        both_succeed(server, command.arg("-c").spawn()).1.stdout_has("rdma-ping-9");
    }
}
