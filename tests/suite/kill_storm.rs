//! Processes are killed and stopped at random moments. `scripts/soak` runs this for much longer.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::harness::{Sandbox, wait_until};

fn files_in(dir: &Path) -> BTreeSet<PathBuf> {
    let entries = dir.read_dir().into_iter().flatten().filter(|_| !dir.is_symlink());
    let entries = entries.map(|entry| entry.unwrap().path());
    entries.flat_map(|path| files_in(&path).into_iter().chain([path])).collect()
}

fn storm(flags: &[&str]) {
    let sandbox = Sandbox::with_flags(flags);
    sandbox.run("true").succeeds();
    let mut files = files_in(&sandbox.runtime_dir());
    files.retain(|path| !path.ends_with("socket"));

    // Only packets can time out while their target lives.
    let ack_timeout = if flags.contains(&"--wire") { "16" } else { "12" };
    let storm = sandbox.run(sandbox.compile("kill_storm", &[])).arg("storm");
    storm.env("ACK_TIMEOUT", ack_timeout).run_flags(&["--log=off"]).succeeds();

    wait_until("the service exits", || sandbox.services().is_empty());
    let left = &files_in(&sandbox.runtime_dir()) - &files;
    assert!(left.is_empty(), "left behind: {left:?}");
}

in_each_mode!([lazy, mapped, copied, packets, udp] survivors_carry_on, storm);
