//! For `--check`: Linux refuses commands from any process but the one that opened the channel.

use super::link;
use softhca_control::debug::process_log;
use softhca_control::debug::{CHECK_VARIABLE, Check, from_variable};
use std::sync::OnceLock;

/// Notes that this process needs no report about `channel`, and returns how to make the one that it
/// needed until now.
fn note(channel: u64) -> Check {
    // The provider reports a wrong value.
    static CHECK: OnceLock<Check> = OnceLock::new();
    let read = || from_variable(CHECK_VARIABLE).unwrap_or_default();
    // Inside the link, where no signal handler can come back here.
    let check = *CHECK.get().unwrap_or_else(|| link::with(|_| CHECK.get_or_init(read)));
    let is_new = check != Check::Off && link::with(|link| link.channels.insert(channel));
    if is_new { check } else { Check::Off }
}

pub fn opened(channel: u64) {
    note(channel);
}

pub fn used(channel: u64) {
    note(channel).report(
        process_log(),
        "an rdma_cm event channel is used by another process than the one that created it, \
         which Linux refuses with EACCES",
    );
}
