//! Links the provider as libsofthca.so.1, with symbol versions.

use std::env;
use std::path::Path;

const SONAME: &str = "libsofthca.so.1";
const ABI_NUMBERS: [u32; 5] = [34, 57, 59, 64, 65];

fn main() {
    let variable = |name| env::var(name).unwrap_or_default();
    let link = |argument: &str| println!("cargo::rustc-cdylib-link-arg={argument}");
    println!("cargo::rerun-if-changed=providers.map");
    link(&format!("-Wl,--version-script={}/providers.map", variable("CARGO_MANIFEST_DIR")));
    link(&format!("-Wl,-soname,{SONAME}"));
    // libibverbs keeps pointers into us, and so do the fork handlers.
    link("-Wl,-z,nodelete");
    // Only lld takes our version script beside rustc's own. It is the default on x86-64.
    if variable("CARGO_CFG_TARGET_ARCH") != "x86_64" {
        link("-fuse-ld=lld");
    }

    // The names by which the loader and libibverbs ask for the library, beside it in target/.
    if let Some(dir) = Path::new(&variable("OUT_DIR")).ancestors().nth(3) {
        let drivers = ABI_NUMBERS.map(|abi| format!("libsofthca-rdmav{abi}.so"));
        for name in drivers.iter().map(String::as_str).chain([SONAME]) {
            let _ = std::os::unix::fs::symlink("libsofthca.so", dir.join(name));
        }
    }
}
