//! `softhca completions`: prints the script that completes this command in a shell.

use clap::Command;
use clap_complete::Shell;
use std::io::{self, Write};

pub fn shell(name: &str) -> Result<Shell, &'static str> {
    name.trim().to_lowercase().parse().or(Err("use bash, zsh, fish, elvish or powershell"))
}

pub fn print(shell: Shell, whole: &Command) -> io::Result<()> {
    // The generators would offer the hidden commands too.
    let shown = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = Command::new("softhca").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "softhca", &mut script);
    io::stdout().write_all(&script)
}
