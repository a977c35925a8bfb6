//! The report, for people.

use super::report::{Peer, Process, Qp, Queue, Region, Report};
use std::fmt::{Display, Formatter, Result};

/// Writes indented rows under a heading, with each column as wide as it needs.
fn table<const N: usize>(f: &mut Formatter, heading: [&str; N], rows: Vec<[String; N]>) -> Result {
    if rows.is_empty() {
        return Ok(());
    }
    let rows: Vec<_> = std::iter::once(heading.map(String::from)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0));
    for row in rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}"));
        writeln!(f, "{}", cells.collect::<String>().trim_end())?;
    }
    Ok(())
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

impl Display for Peer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match (self.address, self.pid) {
            (Some(address), _) => write!(f, "{:#08x} at {address}", self.qpn),
            (_, Some(pid)) => write!(f, "{:#08x} in {pid}", self.qpn),
            _ => write!(f, "{:#08x} (missing)", self.qpn),
        }
    }
}

impl Display for Queue {
    fn fmt(&self, f: &mut Formatter) -> Result {
        write!(f, "{}/{}", self.waiting, self.depth)
    }
}

fn qp_row(qp: &Qp) -> [String; 8] {
    [
        format!("{:#08x}", qp.qpn),
        qp.device.clone(),
        qp.kind.into(),
        or_dash(qp.state),
        or_dash(qp.peer.as_ref()),
        or_dash(qp.sends.as_ref()) + if qp.sends_packets { " packets" } else { "" },
        or_dash(qp.receives.as_ref()) + if qp.srq { " SRQ" } else { "" },
        qp.bytes.to_string(),
    ]
}

fn region_row(region: &Region) -> [String; 4] {
    let mut way = format!("{}: {}", region.way, region.reason);
    if (1..region.length).contains(&region.mapped_bytes) {
        way += &format!(" ({} bytes are copied)", region.length - region.mapped_bytes);
    }
    [
        format!("{:#010x}", region.key),
        format!("{:#x}", region.address),
        region.length.to_string(),
        way,
    ]
}

impl Display for Process {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "process {} \"{}\" {}", self.pid, self.name, self.state)?;
        let heading = ["QP", "DEVICE", "TYPE", "STATE", "PEER", "SENDS", "RECEIVES", "BYTES"];
        table(f, heading, self.qps.iter().map(qp_row).collect())?;
        table(f, ["KEY", "ADDRESS", "LENGTH", "WAY"], self.regions.iter().map(region_row).collect())
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter) -> Result {
        for device in &self.devices {
            write!(f, "{} {} mtu {}", device.name, device.state, device.mtu)?;
            device.addresses.iter().try_for_each(|address| write!(f, " {address}"))?;
            writeln!(f)?;
        }
        self.processes.iter().try_for_each(|process| write!(f, "\n{process}"))?;
        writeln!(f, "\nprocesses {}", self.processes.len())?;
        self.counters.iter().try_for_each(|(name, value)| writeln!(f, "{name} {value}"))
    }
}
