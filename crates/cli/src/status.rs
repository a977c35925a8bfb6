//! `softhca status`: a fabric's devices and counters.

use crate::environment;
use crate::options::Options;
use anyhow::Result;
use softhca_abi::IBV_PORT_ACTIVE;
use softhca_control::command::{QueryGids, QueryPort, QueryStatus};
use softhca_control::fabric::{DEVICE_PREFIX, runtime_dir};
use softhca_control::limits::PORT;
use softhca_control::segment::COUNTER_NAMES;
use std::io::Write;
use std::net::Ipv6Addr;

pub fn print(options: &Options) -> Result<()> {
    let (_, _, mut service) = environment::connect(options, &runtime_dir()?)?;
    let (status, mut out) = (service.call(&QueryStatus {})?, std::io::stdout().lock());
    for device in 0..status.devices {
        let port = service.call(&QueryPort { device, port: PORT.into() })?.config;
        let state = if port.state == IBV_PORT_ACTIVE { "active" } else { "down" };
        write!(out, "{DEVICE_PREFIX}{device} {state} mtu {}", 128 << port.active_mtu)?;
        for gid in
            service.call(&QueryGids { device })?.gids.into_iter().filter(|gid| *gid != [0; 16])
        {
            write!(out, " {}", Ipv6Addr::from(gid).to_canonical())?;
        }
        writeln!(out)?;
    }
    writeln!(out, "processes {}", status.nodes)?;
    for (name, value) in COUNTER_NAMES.iter().zip(status.counters) {
        writeln!(out, "{name} {value}")?;
    }
    Ok(())
}
