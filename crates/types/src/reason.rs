//! Carries the reason for a failure from the rule that finds it to whoever reports it.
//!
//! Like errno it is kept for each thread, so results stay as small as they are without it.

use crate::error::{Nak, Result};
use rustix::io::Errno;
use softhca_abi::*;
use std::cell::Cell;
use std::fmt::Display;
use std::fmt::{Arguments, Write};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// What a reason is the reason for.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Call(Errno),
    Work(ibv_wc_status),
}

impl From<Errno> for Cause {
    fn from(errno: Errno) -> Cause {
        Cause::Call(errno)
    }
}

impl From<ibv_wc_status> for Cause {
    fn from(status: ibv_wc_status) -> Cause {
        Cause::Work(status)
    }
}

impl From<Nak> for Cause {
    fn from(nak: Nak) -> Cause {
        Cause::Work(nak.status())
    }
}

/// Whether the reasons for refused calls are worth putting into words. Programs post until a queue
/// is full as a matter of course.
pub static EXPLAINS_CALLS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Not a `String`: glibc ends the process if it has no memory to note a destructor.
    static LATEST: Cell<Option<(Cause, arrayvec::ArrayString<512>)>> = const { Cell::new(None) };
}

#[cold]
#[inline(never)]
pub fn give(cause: Cause, reason: Arguments) {
    if matches!(cause, Cause::Work(_)) || EXPLAINS_CALLS.load(Relaxed) {
        let mut text = arrayvec::ArrayString::new();
        let _ = text.write_fmt(reason);
        LATEST.set(Some((cause, text)));
    }
}

/// The thread's latest reason, if that was given for `cause`.
pub fn take(cause: impl Into<Cause>) -> Option<String> {
    let (given_for, reason) = LATEST.take()?;
    (given_for == cause.into()).then(|| reason.to_string())
}

/// Evaluates to the error, and records the formatted reason.
#[macro_export]
macro_rules! because {
    ($error:expr, $($reason:tt)+) => {{
        let error = $error;
        $crate::reason::give(error.into(), format_args!($($reason)+));
        error
    }};
}

/// As `require`, with a reason.
#[macro_export]
macro_rules! demand {
    ($condition:expr, $error:expr, $($reason:tt)+) => {
        if $condition { Ok(()) } else { Err($crate::because!($error, $($reason)+)) }
    };
}

/// Fails with EINVAL unless the argument called `name` lies in `range`.
pub fn in_range<T: PartialOrd + Display>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    let (least, most) = (range.start(), range.end());
    demand!(
        range.contains(&value),
        Errno::INVAL,
        "{name} is {value}, and must be {least} to {most}"
    )
}

/// Fails with `errno` if the argument called `name` has a bit that is not in `known`.
pub fn only_bits<T: Into<u64>>(
    name: &str,
    bits: T,
    known: impl Into<u64>,
    errno: Errno,
) -> Result<()> {
    let others = bits.into() & !known.into();
    demand!(others == 0, errno, "{name} has the bits {others:#x}, which are not supported")
}

/// "1 byte" or "2 bytes".
pub fn counted(number: impl Into<u64>, noun: &str) -> String {
    match number.into() {
        1 => format!("1 {noun}"),
        number if noun.ends_with("ry") => format!("{number} {}ies", &noun[..noun.len() - 1]),
        number => format!("{number} {noun}s"),
    }
}
