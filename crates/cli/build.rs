//! With the `bundled` feature, builds the two libraries for `src/libraries.rs` to embed.
//!
//! Stable Cargo cannot depend on another package's cdylib, so this runs a second Cargo, with a
//! target folder of its own because the first one holds the lock on its own.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_BUNDLED").is_none() {
        return;
    }

    let folder = build_libraries();
    let mut digest = DefaultHasher::new();
    for name in ["libsofthca.so", "libsofthca_preload.so"] {
        let library = folder.join(name);
        digest.write(&fs::read(&library).expect("the build made both libraries"));
        rerun_if_sources_change(&library);
    }
    println!("cargo::rustc-env=SOFTHCA_BUNDLE_DIR={}", folder.display());
    println!("cargo::rustc-env=SOFTHCA_BUNDLE_DIGEST={:016x}", digest.finish());
}

/// Builds the provider and the preload, and returns the folder that holds them.
fn build_libraries() -> PathBuf {
    let variable = |name| env::var_os(name).expect("Cargo sets this variable");
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("../..");
    let target_dir = Path::new(&variable("OUT_DIR")).join("libraries");
    let status = Command::new(variable("CARGO"))
        .current_dir(workspace)
        .args(["build", "--release", "--locked"])
        .args(["--package", "softhca", "--package", "softhca-preload"])
        .arg("--target")
        .arg(variable("TARGET"))
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        // Under `cargo clippy` this names the linter.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot start Cargo");
    assert!(status.success(), "building the bundled libraries failed");
    target_dir.join(variable("TARGET")).join("release")
}

/// Passes on the sources that Cargo listed, in Makefile syntax, beside `library`.
fn rerun_if_sources_change(library: &Path) {
    let rule = fs::read_to_string(library.with_extension("d")).expect("Cargo lists the sources");
    let (_, sources) = rule.split_once(": ").expect("the list is a Makefile rule");
    for source in sources.replace("\\ ", "\0").split_whitespace() {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
}
