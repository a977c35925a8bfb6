//! The flags that choose a fabric and how programs use it.

use clap::{Args, ValueEnum};
use softhca_control::fabric::ADOPT_VARIABLE;

pub const FABRIC_VARIABLE: &str = "SOFTHCA_FABRIC";

#[derive(Args)]
pub struct Options {
    /// Join this fabric; programs in different fabrics do not see each other
    #[arg(long, env = FABRIC_VARIABLE, value_name = "NAME", default_value = "default", value_parser = fabric_name)]
    pub fabric: String,

    /// Whether registered memory may be moved into shared pages, for speed
    #[arg(long, env = ADOPT_VARIABLE, value_name = "WHEN", value_enum, default_value = "auto")]
    pub adopt: Adopt,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Adopt {
    /// Wherever it is safe
    Auto,
    /// Leave the program's pages alone, and copy through the kernel
    Never,
}

fn fabric_name(name: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=64).contains(&name.len()) && name.chars().all(allowed) && !name.starts_with('.') {
        Ok(name.into())
    } else {
        Err("use 1 to 64 letters, digits, dots, dashes and underscores, and no dot first")
    }
}
