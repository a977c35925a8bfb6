//! `softhca port`: changes the ports of a running fabric.

use crate::options::Options;
use crate::running;
use anyhow::{Context, Result, bail};
use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use softhca_control::command::{LimitMtu, SwitchPorts};

#[derive(Subcommand)]
pub enum Change {
    /// Take the ports down, as if their cables were pulled
    Down(Options),
    /// Bring them up again
    Up(Options),
    /// Set their active MTU, as far as their interfaces allow
    Mtu {
        #[arg(value_parser = PossibleValuesParser::new(["256", "512", "1024", "2048", "4096"]).try_map(|text| text.parse::<u32>()))]
        bytes: u32,
        #[command(flatten)]
        options: Options,
    },
}

pub fn apply(change: &Change) -> Result<()> {
    let (Change::Down(options) | Change::Up(options) | Change::Mtu { options, .. }) = change;
    let Some(mut service) = running::service(options)? else { bail!(running::absence(options)?) };
    match *change {
        Change::Down(_) => service.call(&SwitchPorts { up: 0 }),
        Change::Up(_) => service.call(&SwitchPorts { up: 1 }),
        Change::Mtu { bytes, .. } => service.call(&LimitMtu { bytes }),
    }
    .context("cannot change the ports")
}
