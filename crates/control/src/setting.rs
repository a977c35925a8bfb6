//! Reads options as people type them, in the same way for the command and inside programs.

use softhca_types::Result;
use std::ffi::{OsStr, OsString};
use std::str::FromStr;

/// A variable's value. A blank one counts as missing.
pub fn variable(name: impl AsRef<OsStr>) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.as_encoded_bytes().trim_ascii().is_empty())
}

/// The value of an option's variable, or its default.
pub fn from_variable<T: FromStr<Err = String> + Default>(name: &str) -> Result<T, String> {
    let Some(text) = variable(name) else { return Ok(T::default()) };
    text.to_string_lossy().parse().map_err(|problem| format!("{name}: {problem}"))
}

/// Finds `word` among `choices`, or says what could stand in its place.
pub(crate) fn choose<'a, T>(
    what: &str,
    word: &str,
    choices: impl Iterator<Item = (&'a str, T)> + Clone,
) -> Result<T, String> {
    let found = choices.clone().find(|choice| choice.0.eq_ignore_ascii_case(word.trim()));
    found.map(|choice| choice.1).ok_or_else(|| {
        let names: Vec<_> = choices.map(|choice| choice.0).collect();
        format!("{word:?} is not {what}; use one of {}", names.join(", "))
    })
}

/// Whether `word` means on or off, if it means either.
pub fn switch(word: &str) -> Option<bool> {
    match word.trim().to_ascii_lowercase().as_str() {
        "1" | "y" | "yes" | "t" | "true" | "on" | "always" | "enable" | "enabled" => Some(true),
        "" | "0" | "n" | "no" | "f" | "false" | "off" | "never" | "none" | "disable"
        | "disabled" => Some(false),
        _ => None,
    }
}

/// Whether registered memory may be moved into shared pages.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub enum Adopt {
    #[default]
    /// Once copying it has cost enough.
    Auto,
    /// As it is registered.
    Always,
    Never,
}

impl Adopt {
    pub fn name(self) -> &'static str {
        match self {
            Adopt::Auto => "auto",
            Adopt::Always => "always",
            Adopt::Never => "never",
        }
    }
}

impl FromStr for Adopt {
    type Err = String;

    fn from_str(word: &str) -> Result<Adopt, String> {
        let named = [Adopt::Auto, Adopt::Always, Adopt::Never].map(|adopt| (adopt.name(), adopt));
        choose("a time to adopt", word, named.into_iter())
    }
}
