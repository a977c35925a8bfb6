//! Tells hosts apart, and what `softhca run` chose on each.
//!
//! A launcher such as MPICH's sets one host's variables in the processes that it starts on another.
//! So `softhca run` repeats its choices in a variable that is named after the host, which no other
//! host has and so none overwrites. Its folders are named after the host too.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};
use rustix::fs::{Mode, OFlags};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

const PREFIX: &str = "SOFTHCA_HOST_";
const DIGITS: usize = 10;
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'&');

fn boot() -> Option<u64> {
    let path = c"/proc/sys/kernel/random/boot_id";
    let file = rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut digits = [0; 8];
    rustix::io::read(file, &mut digits).ok()?;
    u64::from_str_radix(str::from_utf8(&digits).ok()?, 16).ok()
}

/// Names this network namespace of this running kernel.
pub fn name() -> String {
    let namespace = softhca_os::namespace(c"/proc/self/ns/net").unwrap_or(0) as u32;
    format!("{:0DIGITS$x}", boot().unwrap_or(0) << 8 ^ u64::from(namespace))
}

/// The host whose folder is in `path`. Its name follows an `@`.
pub fn of_path(path: &OsStr) -> Option<&str> {
    let at = path.as_bytes().iter().rposition(|&byte| byte == b'@')?;
    let name = str::from_utf8(path.as_bytes()[at + 1..].get(..DIGITS)?).ok()?;
    name.bytes().all(|digit| digit.is_ascii_hexdigit()).then_some(name)
}

/// The variables as `softhca run` set them on one host.
pub struct Choices {
    pub host: String,
    pub values: Vec<(OsString, OsString)>,
}

impl Choices {
    /// The choices in an environment's entry, if it holds any.
    pub fn parse(name: &OsStr, text: &OsStr) -> Option<Choices> {
        let host = name.to_str()?.strip_prefix(PREFIX)?.into();
        let decode = |part| OsString::from_vec(percent_decode(part).collect());
        let pairs = text.as_bytes().split(|&byte| byte == b'&').map(|pair| {
            let mut parts = pair.splitn(2, |&byte| byte == b'=').map(decode);
            parts.next().zip(parts.next())
        });
        Some(Choices { host, values: pairs.collect::<Option<_>>()? })
    }

    /// Those of every host that this process's environment holds.
    pub fn all() -> impl Iterator<Item = Choices> {
        std::env::vars_os().filter_map(|(name, text)| Choices::parse(&name, &text))
    }

    pub fn variable(&self) -> String {
        format!("{PREFIX}{}", self.host)
    }

    pub fn text(&self) -> String {
        let pair = |(name, value): &(OsString, OsString)| {
            format!("{}={}", name.display(), percent_encode(value.as_bytes(), ESCAPED))
        };
        self.values.iter().map(pair).collect::<Vec<_>>().join("&")
    }

    pub fn include(&self, name: &OsStr, value: &OsStr) -> bool {
        self.values.iter().any(|chosen| chosen.0 == name && chosen.1 == value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_value_survives() {
        let values = [&b""[..], b"a=b&c %41\n\xff"];
        let values = values.map(|value| ("NAME".into(), OsStr::from_bytes(value).into()));
        let choices = Choices { host: name(), values: values.to_vec() };
        let parsed = Choices::parse(choices.variable().as_ref(), choices.text().as_ref()).unwrap();
        assert_eq!((parsed.host, parsed.values), (choices.host, choices.values));
    }
}
