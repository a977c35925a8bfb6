//! The flags that choose a fabric and how programs use it.

use crate::environment::choices_elsewhere;
use clap::builder::FalseyValueParser;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, ValueEnum};
use softhca_control::fabric::{ADOPT_VARIABLE, WIRE_VARIABLE};
use std::env;
use std::net::IpAddr;

pub const FABRIC_VARIABLE: &str = "SOFTHCA_FABRIC";
const NETDEV_VARIABLE: &str = "SOFTHCA_NETDEV";
const ADDR_VARIABLE: &str = "SOFTHCA_ADDR";

#[derive(Args)]
pub struct Options {
    /// Join this fabric; programs in different fabrics do not see each other
    #[arg(long, env = FABRIC_VARIABLE, value_name = "NAME", default_value = "default", value_parser = fabric_name)]
    pub fabric: String,

    /// Whether registered memory may be moved into shared pages, for speed
    #[arg(long, env = ADOPT_VARIABLE, value_name = "WHEN", value_enum, default_value = "auto")]
    pub adopt: Adopt,

    /// Make a device that speaks RoCEv2 on this interface (repeatable)
    #[arg(long, env = NETDEV_VARIABLE, value_name = "IF", value_delimiter = ',')]
    netdev: Vec<String>,

    /// Make a device that speaks RoCEv2 on this one address (repeatable)
    #[arg(long, env = ADDR_VARIABLE, value_name = "IP", value_delimiter = ',', value_parser = address)]
    addr: Vec<String>,

    /// Send packets even to programs on this host
    #[arg(long, env = WIRE_VARIABLE, value_parser = FalseyValueParser::new())]
    pub wire: bool,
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

/// An empty value stands for none, as it does in the variable.
fn address(text: &str) -> Result<String, &'static str> {
    match text.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
        Ok(ip) if !ip.is_unspecified() && !ip.is_multicast() => Ok(ip.to_string()),
        _ if text.is_empty() => Ok(String::new()),
        _ => Err("use one of this machine's IPv4 or IPv6 addresses, such as 127.0.0.2"),
    }
}

/// A device flag replaces the devices that were chosen for another host, of either kind.
///
/// # Safety
/// The process must have one thread.
pub unsafe fn forget_forwarded_devices(mut matches: &ArgMatches) {
    while let Some((_, inner)) = matches.subcommand() {
        matches = inner;
    }
    let mut devices = matches.ids().filter(|&id| id == "netdev" || id == "addr");
    if devices.any(|id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine)) {
        for name in [NETDEV_VARIABLE, ADDR_VARIABLE] {
            let value = env::var_os(name).unwrap_or_default();
            if choices_elsewhere().any(|theirs| theirs.include(name.as_ref(), &value)) {
                // SAFETY: by the caller's promise.
                unsafe { env::remove_var(name) };
            }
        }
    }
}

impl Options {
    /// A line for each networked device, as the service reads them.
    pub fn devices(&self) -> String {
        let lines = |kind, values: &[String]| -> String {
            values
                .iter()
                .filter(|value| !value.is_empty())
                .map(|value| format!("{kind} {value}\n"))
                .collect()
        };
        lines("netdev", &self.netdev) + &lines("addr", &self.addr)
    }

    /// The variables that make a nested `softhca` choose the same devices.
    pub fn device_variables(&self) -> [(&'static str, String); 3] {
        let wire = if self.wire { "1" } else { "" };
        [
            (NETDEV_VARIABLE, self.netdev.join(",")),
            (ADDR_VARIABLE, self.addr.join(",")),
            (WIRE_VARIABLE, wire.into()),
        ]
    }
}
