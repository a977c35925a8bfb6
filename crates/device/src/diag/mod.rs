//! The debugging options, and what `--check` keeps track of.

mod capacity;
mod sends;

pub use {capacity::*, sends::*};

use softhca_control::debug::Check;
use softhca_control::debug::fault::Faults;
use softhca_os::log::{Level, Log};
use softhca_types::{Qpn, Wqe, status_name};
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Default)]
pub struct Diagnostics {
    pub log: Log,
    pub check: Check,
    pub faults: Faults,
    pub capture: Option<PathBuf>,
    /// How many send requests `faults` has counted.
    pub requests: AtomicU64,
}

impl Diagnostics {
    pub fn is_checking(&self) -> bool {
        self.check != Check::Off
    }

    /// Reports a use that hardware would not forgive, if `--check` is on.
    pub fn report(&self, message: impl Display) {
        self.check.report(&self.log, message);
    }

    /// The same, unless `reported` says that this object has had a report of this kind.
    pub(crate) fn report_once(&self, reported: &AtomicBool, message: impl Display) {
        if !reported.swap(true, Relaxed) {
            self.report(message);
        }
    }

    /// Prints why a request of QP `qpn` has failed.
    pub(crate) fn explain(&self, qpn: Qpn, wqe: &Wqe, status: u32, why: impl FnOnce() -> String) {
        if self.log.is_on(Level::Error) {
            let why = match wqe.fault {
                0 => why(),
                fault if self.faults.requests.iter().any(|one| one.1 == fault) => {
                    "--fault asked for it".into()
                }
                _ => "it stands for an entry that was refused".into(),
            };
            self.log.error(format_args!("{qpn}: {wqe} failed with {}: {why}", status_name(status)));
        }
    }

    /// Counts a send request, and returns the status that it must fail with, or 0.
    pub(crate) fn count_request(&self) -> u8 {
        let number = self.requests.fetch_add(1, Relaxed) + 1;
        self.faults
            .requests
            .iter()
            .find(|request| request.0 == number)
            .map_or(0, |request| request.1)
    }
}
