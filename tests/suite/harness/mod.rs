//! What the integration tests share: the built product, a private fabric for each test, C programs
//! compiled on demand, and processes that are bounded in time and never outlive their test.

mod apart;
mod back_end;
mod build;
#[macro_use]
mod cases;
mod checker;
mod command;
mod guest;
mod namespace;
mod network;
mod pair;
mod process;
mod reports;
mod sandbox;

use std::path::Path;
use std::time::{Duration, Instant};

pub use apart::run_apart;
pub use back_end::FRONT_END;
pub use build::{cache_dir, product_dir};
pub use cases::{LIBRARIES, MODES, flags_of, run_case};
pub use checker::Checker;
pub use command::Cmd;
pub use guest::{Guest, with_guest, with_virtio_guest};
pub use network::{Family, INTERFACE, IPV4, IPV6, LOSS_PERCENT, Network};
pub use pair::{Port, both_succeed, run_pair, run_pair_at};
pub use process::{Output, Process, is_alive};
pub use reports::{check_reports, reported_sizes};
pub use sandbox::Sandbox;

/// How long anything may take unless a test says otherwise. Only a hang should reach it.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// The top of the source tree.
pub fn source_dir() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn is_root() -> bool {
    // SAFETY: geteuid has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// Says why a test cannot run here, after which it should return. In CI that is a failure.
#[track_caller]
pub fn skip(reason: &str) {
    use std::io::Write;

    assert!(std::env::var_os("CI").is_none(), "cannot run: {reason}");
    // Not eprintln!, whose output is hidden when the test passes.
    let _ = writeln!(std::io::stderr(), "SKIPPED: {reason}");
}

/// Waits for `condition`, and fails the test if it does not come within [`TIMEOUT`].
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(holds_within(TIMEOUT, condition), "timed out until {what}");
}

/// Polls `condition` until it holds or `limit` has passed.
pub fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}
