//! What a program lives through, beside the C cases: patched imports, unloading and shortages.

use crate::harness::{INTERFACE, Sandbox, skip, wait_until};

/// UCX replaces malloc by patching the first relocation of each symbol, and misses any other.
#[test]
fn each_imported_function_has_one_relocation() {
    let sandbox = Sandbox::new();
    for library in ["libsofthca.so", "libsofthca_preload.so"] {
        let listing = sandbox.command("readelf").arg("-rW").arg(sandbox.bin_dir().join(library));
        let listing = listing.succeeds().stdout_has("malloc@").stdout;
        let mut seen = std::collections::HashSet::new();
        // The compiler's start files name this one twice.
        let imports = listing
            .split(' ')
            .filter(|word| word.contains('@') && !word.starts_with("__cxa_finalize"));
        assert_eq!(imports.filter(|&name| !seen.insert(name)).collect::<Vec<_>>(), [""; 0]);
    }
}

#[test]
fn libibverbs_can_be_unloaded() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("loading/dlopened", &[]);
    sandbox.run(program).arg("reload").succeeds();
}

#[test]
fn the_service_catches_up_with_an_address_that_it_had_no_descriptors_for() {
    let Some(host) = Sandbox::lone_host(&[]) else { return };
    let holder = host.run("ibv_asyncwatch").spawn();
    holder.wait_until("the device is open", |holder| !holder.stdout().is_empty());
    let limit = |soft: u32| {
        let flags = [format!("--pid={}", host.services()[0]), format!("--nofile={soft}:")];
        host.command("prlimit").args(flags).succeeds();
    };
    let has_gid = || host.run_line("ibv_devinfo -v").succeeds().stdout.contains("192.0.2.77");
    limit(3);
    host.configure(&format!("ip address add 192.0.2.77/24 dev {INTERFACE}"));
    limit(1024);
    wait_until("the address has a GID", has_gid);
}

/// `fill` uses up the runtime folder's blocks or inodes, leaving $1 of them.
const FULL_FOLDER: &str = r#"
    cd "$SOFTHCA_RUNTIME_DIR"
    works() { softhca run -- ibv_devinfo | grep -q PORT_ACTIVE; }
    stop_service() { kill -KILL $(cat */lock); flock */lock true; }
    fill() {
        mkdir filler
        for i in $(seq $1); do echo >filler/spare$i; done
        i=0; while echo 2>/dev/null >filler/$i; do i=$((i + 1)); done 2>/dev/null
        rm -f filler/spare*
    }
    for left in 0 3 60 150; do
        fill $left
        if softhca run -- true 2>../errors; then echo "started with $left left"; exit 1; fi
        grep 'No space left' ../errors
        rm -r filler
        works
        fill 0
        works
        stop_service
        rm -r ./*
    done
    # The service starts again without new space, although it cannot note its process id.
    works
    stop_service
    : >$(echo */lock)
    fill 0
    [ $1 = nr_inodes=600 ] || works
"#;

#[test]
fn a_full_runtime_folder_is_reported_and_outlived() {
    let sandbox = Sandbox::new();
    let with_own_mounts = |script: &str| {
        let unshare = sandbox.command("unshare");
        unshare.args([
            "--map-root-user",
            "--mount",
            "--pid",
            "--fork",
            "--mount-proc",
            "sh",
            "-ec",
            script,
        ])
    };
    if !with_own_mounts("true").output().status.success() {
        return skip("user namespaces are not available");
    }
    let script =
        format!("mount -t tmpfs -o mode=700,$1 none \"$SOFTHCA_RUNTIME_DIR\"{FULL_FOLDER}");
    for limit in ["nr_blocks=400", "nr_inodes=600"] {
        with_own_mounts(&script).args(["sh", limit]).succeeds();
    }
}
