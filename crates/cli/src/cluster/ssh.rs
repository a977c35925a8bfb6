//! Stands in for `ssh` inside a cluster, so that launchers need no settings.

use super::exec;
use anyhow::{Context, Result, ensure};
use rustix::fd::AsFd;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::Path;
use std::process::ExitCode;

pub const NAME: &str = "ssh";

/// Flags that take a value, as ssh(1) lists them.
const WITH_VALUE: &str = "BbcDEeFIiJLlmOoPpQRSWw";
/// Flags whose work a caller would miss: tunnels, subsystems, queries and going to the background.
const REFUSED: &str = "DfGLNOQRsVWw";

pub fn is_our_name() -> bool {
    std::env::args_os().next().is_some_and(|own| Path::new(&own).file_name() == Some(NAME.as_ref()))
}

pub fn main() -> Result<ExitCode> {
    let mut words = std::env::args_os().skip(1).peekable();
    let (mut host, mut has_input, mut takes_flags) = (None, true, true);
    // Flags may stand on both sides of the host.
    while let Some(word) = words
        .next_if(|word| host.is_none() || takes_flags && word.as_encoded_bytes().starts_with(b"-"))
    {
        let word = word.to_string_lossy();
        match word.strip_prefix('-').filter(|_| takes_flags) {
            None => host = word.rsplit('@').next().map(String::from),
            Some("-") => takes_flags = false,
            Some(letters) => {
                let end = letters.find(|letter| WITH_VALUE.contains(letter)).map(|at| at + 1);
                for letter in letters[..end.unwrap_or(letters.len())].chars() {
                    ensure!(!REFUSED.contains(letter), "a cluster's {NAME} has no -{letter}");
                    has_input &= letter != 'n';
                }
                if end == Some(letters.len()) {
                    words.next();
                }
            }
        }
    }
    let mut host = host.context("usage: ssh NODE [COMMAND]")?;
    if ["localhost", "127.0.0.1", "::1"].contains(&&*host.to_ascii_lowercase()) {
        host = rustix::system::uname().nodename().to_string_lossy().into();
    }
    let command: Vec<OsString> = words.collect();
    let words = exec::in_shell((!command.is_empty()).then(|| command.join(OsStr::new(" "))));
    let null = if has_input { None } else { Some(File::open("/dev/null")?) };
    Ok(exec::run(&host, words, null.as_ref().map_or(rustix::stdio::stdin(), File::as_fd)))
}
