//! Adapts clap to the ways in which people type flags and set variables.

use crate::environment::choices_elsewhere;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, Parser};
use softhca_control::debug::Check;
use softhca_control::setting;
use std::env;
use std::ffi::{OsStr, OsString};

/// Has `command` and its subcommands take no notice of some variables.
fn ignoring(command: Command, is_ignored: &impl Fn(&Arg, &OsStr) -> bool) -> Command {
    command.mut_subcommands(|inner| ignoring(inner, is_ignored)).mut_args(|arg| {
        if arg.get_env().is_some_and(|name| is_ignored(&arg, name)) { arg.env(None) } else { arg }
    })
}

/// Whether `words` give any of these arguments.
fn have_any(command: &Command, words: &[OsString], ids: &[&str]) -> bool {
    let Ok(matches) = command.clone().ignore_errors(true).try_get_matches_from(words) else {
        return false;
    };
    let is_typed = |level: &ArgMatches, id| {
        ids.contains(&id) && level.value_source(id) == Some(ValueSource::CommandLine)
    };
    std::iter::successors(Some(&matches), |level| Some(level.subcommand()?.1))
        .any(|level| level.ids().any(|id| is_typed(level, id.as_str())))
}

/// Whether the word after a flag is its optional value, rather than the program to run.
fn is_value(flag: &OsStr, rest: &[OsString]) -> Option<bool> {
    let word = rest.first()?.to_str()?;
    let is_valid = match flag.to_str()? {
        "--check" => word.parse::<Check>().is_ok(),
        "--wire" => setting::switch(word).is_some(),
        _ => return None,
    };
    let path = env::var_os("PATH").unwrap_or_default();
    let is_other = word.starts_with('-')
        || word.contains('/')
        || env::split_paths(&path).any(|dir| dir.join(word).is_file());
    let ends_flags = rest.get(1).is_some_and(|next| next == "--");
    Some(if is_other { is_valid && ends_flags } else { is_valid || ends_flags })
}

pub fn parse<P: Parser>() -> P {
    let is_blank = |_: &Arg, name: &OsStr| setting::variable(name).is_none();
    let mut command = ignoring(P::command(), &is_blank);

    let mut words: Vec<_> = env::args_os().collect();
    for at in 1..words.len() {
        if let Some([flag, rest @ ..]) = words.get(at..)
            && is_value(flag, rest) == Some(true)
            && !have_any(&command, &words[..=at], &["command"])
        {
            let value = words.remove(at + 1);
            words[at].extend([OsStr::new("="), &value]);
        }
    }

    // A device flag replaces the devices that were chosen for another host, of either kind.
    const DEVICES: [&str; 2] = ["netdev", "addr"];
    if have_any(&command, &words, &DEVICES) {
        command = ignoring(command, &|arg, name| {
            let value = env::var_os(name).unwrap_or_default();
            DEVICES.contains(&arg.get_id().as_str())
                && choices_elsewhere().any(|theirs| theirs.include(name, &value))
        });
    }
    P::from_arg_matches(&command.get_matches_from(words)).unwrap_or_else(|error| error.exit())
}
