//! Carries the reason for a failure from the rule that finds it to whoever reports it.
//!
//! Like errno it is kept for each thread, so results stay as small as they are without it.

use crate::sys::Errno;
use arrayvec::ArrayString;
use softhca_abi::ibv_wc_status;
use softhca_control::debug::log::{self, Level};
use std::cell::Cell;
use std::fmt::{Arguments, Write};

/// What a reason is the reason for.
#[derive(Clone, Copy, PartialEq)]
pub enum Failure {
    Call(Errno),
    Work(ibv_wc_status),
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Failure {
        Failure::Call(errno)
    }
}

impl From<ibv_wc_status> for Failure {
    fn from(status: ibv_wc_status) -> Failure {
        Failure::Work(status)
    }
}

thread_local! {
    /// Not a `String`: glibc ends the process if it has no memory to note a destructor.
    static LATEST: Cell<Option<(Failure, ArrayString<512>)>> = const { Cell::new(None) };
}

#[cold]
#[inline(never)]
pub fn give(failure: Failure, reason: Arguments) {
    // A peer may want the reason for failed work, even if this process does not.
    if matches!(failure, Failure::Work(_)) || log::is_on(Level::Info) {
        let mut text = ArrayString::new();
        let _ = text.write_fmt(reason);
        LATEST.set(Some((failure, text)));
    }
}

/// The thread's latest reason, if that was given for `failure`.
pub fn take(failure: impl Into<Failure>) -> Option<String> {
    let (given_for, reason) = LATEST.take()?;
    (given_for == failure.into()).then(|| reason.to_string())
}

/// Evaluates to the failure, and records the formatted reason.
macro_rules! because {
    ($failure:expr, $($reason:tt)+) => {{
        let failure = $failure;
        $crate::debug::reason::give(failure.into(), format_args!($($reason)+));
        failure
    }};
}

/// As `require`, with a reason.
macro_rules! demand {
    ($condition:expr, $failure:expr, $($reason:tt)+) => {
        if $condition { Ok(()) } else { Err($crate::debug::reason::because!($failure, $($reason)+)) }
    };
}

pub(crate) use {because, demand};

/// Fails with EINVAL unless the argument called `name` lies in `range`.
pub fn in_range<T: PartialOrd + std::fmt::Display>(
    name: &str,
    value: T,
    range: std::ops::RangeInclusive<T>,
) -> Result<(), Errno> {
    let (least, most) = (range.start(), range.end());
    demand!(
        range.contains(&value),
        Errno::INVAL,
        "{name} is {value}, and must be {least} to {most}"
    )
}

/// Fails with `errno` if the argument called `name` has a bit that is not in `known`.
pub fn only_bits(
    name: &str,
    bits: impl Into<u64>,
    known: impl Into<u64>,
    errno: Errno,
) -> Result<(), Errno> {
    let others = bits.into() & !known.into();
    demand!(others == 0, errno, "{name} has the bits {others:#x}, which are not supported")
}

/// The names of the bits of `mask`, given those of bit 0 and up.
pub fn bit_names(prefix: &str, names: &[&str], mask: u32) -> String {
    let name = |bit: usize| match names.get(bit).filter(|name| !name.is_empty()) {
        Some(name) => format!("{prefix}{name}"),
        None => format!("{:#x}", 1u32 << bit),
    };
    softhca_control::segment::ones(mask.into()).map(name).collect::<Vec<_>>().join(" | ")
}
