//! The flags that choose a fabric and how programs use it.

use clap::{ArgAction, Args};
use softhca_control::fabric::{ADDR_VARIABLE, FABRIC_VARIABLE, NETDEV_VARIABLE};
use softhca_control::fabric::{ADOPT_VARIABLE, EFA_LINE, EFA_VARIABLE, WIRE_VARIABLE, wants_wire};
use softhca_control::setting::{Adopt, switch};
use softhca_types::Result;
use std::collections::HashSet;
use std::net::IpAddr;

#[derive(Args)]
pub struct Options {
    /// Join this fabric; programs in different fabrics do not see each other
    #[arg(long, env = FABRIC_VARIABLE, value_name = "NAME", default_value = "default", value_parser = fabric_name)]
    pub fabric: String,

    /// When to move registered memory into shared pages, for speed: auto (once it is used enough),
    /// always (as it is registered) or never (copy through the kernel)
    #[arg(long, env = ADOPT_VARIABLE, value_name = "WHEN", default_value = "auto")]
    pub adopt: Adopt,

    /// Make a device that speaks RoCEv2 on this interface (repeatable)
    #[arg(long, env = NETDEV_VARIABLE, value_name = "IF", value_delimiter = ',', value_parser = interface)]
    pub netdev: Vec<String>,

    /// Make a device that speaks RoCEv2 on this one address (repeatable)
    #[arg(long, env = ADDR_VARIABLE, value_name = "IP", value_delimiter = ',', value_parser = address)]
    addr: Vec<String>,

    /// Send packets even to programs on this host: on or off
    #[arg(long, env = WIRE_VARIABLE, value_name = "WHEN", default_value = "off")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "on")]
    wire: String,

    /// Make the devices stand for Amazon's EFA, with UD and SRD: on or off
    #[arg(long, env = EFA_VARIABLE, value_name = "WHEN", default_value = "off", value_parser = on_or_off)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "on", action = ArgAction::Set)]
    pub efa: bool,
}

fn on_or_off(word: &str) -> Result<bool, &'static str> {
    switch(word).ok_or("use on or off")
}

fn fabric_name(name: &str) -> Result<String, &'static str> {
    let name = name.trim();
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=64).contains(&name.len()) && name.chars().all(allowed) && !name.starts_with('.') {
        Ok(name.into())
    } else {
        Err("use 1 to 64 letters, digits, dots, dashes and underscores, and no dot first")
    }
}

/// An empty value stands for none, as it does in the variable.
fn address(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    match text.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
        Ok(ip) if !ip.is_unspecified() && !ip.is_multicast() => Ok(ip.to_string()),
        _ if text.is_empty() => Ok(String::new()),
        _ => Err("use one of this machine's IPv4 or IPv6 addresses, such as 127.0.0.2"),
    }
}

fn interface(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        name if name.contains(char::is_whitespace) => Err("put commas between interfaces"),
        name => Ok(name.into()),
    }
}

/// The values that are not empty, once each.
fn distinct(values: &[String]) -> Vec<&str> {
    let mut seen = HashSet::from([""]);
    values.iter().map(String::as_str).filter(|&value| seen.insert(value)).collect()
}

impl Options {
    /// The devices, as the service reads them.
    pub fn devices(&self) -> String {
        (if self.efa { EFA_LINE } else { "" }).to_string() + &self.networked_devices()
    }

    pub fn networked_devices(&self) -> String {
        let lines = |kind, values: &[String]| -> String {
            distinct(values).iter().map(|value| format!("{kind} {value}\n")).collect()
        };
        lines("netdev", &self.netdev) + &lines("addr", &self.addr)
    }

    /// The variables that make a nested `softhca` choose the same devices.
    pub fn device_variables(&self) -> [(&'static str, String); 4] {
        let wire = if wants_wire(&self.wire) { "1" } else { "" };
        [
            (NETDEV_VARIABLE, distinct(&self.netdev).join(",")),
            (ADDR_VARIABLE, distinct(&self.addr).join(",")),
            (WIRE_VARIABLE, wire.into()),
            (EFA_VARIABLE, if self.efa { "1" } else { "" }.into()),
        ]
    }
}
