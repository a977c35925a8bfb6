//! Sees to it that a port's attribute is up to date before it is read.

use crate::errno;
use softhca_control::client::Client;
use softhca_control::command::WatchCounters;
use softhca_control::fabric::{self, DEVICE_PREFIX};
use softhca_os::signals;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

fn has_name(path: &[u8], wanted: impl Fn(&[u8]) -> bool) -> bool {
    path.split(|&byte| byte == b'/').any(wanted)
}

pub fn is_counter(path: &[u8]) -> bool {
    has_name(path, |name| name.ends_with(b"counters"))
}

/// A service follows the port as it changes, but may have gone for want of clients. It counts only
/// for those who ask.
pub fn refresh(path: &[u8]) {
    /// One wait or one complaint is enough. Relaxed: it stands alone.
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    let is_of_port = has_name(path, |name| name == b"ports")
        && has_name(path, |name| name.starts_with(DEVICE_PREFIX.as_bytes()));
    let Some(dir) = super::fabric_dir().filter(|_| is_of_port && !HAS_FAILED.load(Relaxed)) else {
        return;
    };
    let (saved, _uncancellable) = (*errno(), signals::defer_cancellation());
    let found = Client::visit(dir).transpose();
    let service = found.unwrap_or_else(|| Client::connect(dir, &fabric::command()));
    let asked =
        service.map(|mut service| is_counter(path).then(|| service.call(&WatchCounters {})));
    HAS_FAILED.fetch_or(asked.is_err(), Relaxed);
    *errno() = saved;
}
