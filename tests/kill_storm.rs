//! Processes are killed and stopped at random moments. `scripts/soak` runs this for much longer.

#[macro_use]
mod harness;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use harness::{Sandbox, wait_until};

fn files_in(dir: &Path) -> BTreeSet<PathBuf> {
    let entries = dir.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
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

in_each_mode!(survivors_carry_on, storm);

c_cases! {
    interruptions;
    each_mode: abandoned_xrc_send_gives_back_its_receive;
    once:
        sender_stops_at_each_instruction,
        arming_behind_a_slow_sender_loses_no_event,
        receive_is_given_back_to_a_stopped_owner_with_a_crowded_cq,
        xrc_holder_stops_at_each_instruction,
        xrc_send_is_whole_after_an_outage,
        closing_an_xrc_qp_waits_for_writes_to_other_processes;
}
