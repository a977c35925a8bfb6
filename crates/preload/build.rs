//! Gives the preload the symbol versions that `src/paths/glob.rs` defines.

use std::{env, fs};

fn main() {
    let variable = |name| env::var(name).unwrap_or_default();
    let link = |argument: &str| println!("cargo::rustc-cdylib-link-arg={argument}");
    let architecture = variable("CARGO_CFG_TARGET_ARCH");
    let first = match &*architecture {
        "x86_64" => "GLIBC_2.2.5",
        "s390x" => "GLIBC_2.2",
        _ => "GLIBC_2.17",
    };
    let script = format!("{}/versions.map", variable("OUT_DIR"));
    // A reference with no version, as a sanitizer leaves, is bound to the first node.
    let nodes = format!("GLIBC_2.27 {{ }};\n{first} {{ }};\n");
    fs::write(&script, nodes).expect("OUT_DIR is writable");
    println!("cargo::rustc-env=FIRST_GLIBC={first}");
    println!("cargo::rerun-if-changed=build.rs");
    link(&format!("-Wl,--version-script={script}"));
    // Only lld takes our version script beside rustc's own. It is the default on x86-64.
    if architecture != "x86_64" {
        link("-fuse-ld=lld");
    }
}
