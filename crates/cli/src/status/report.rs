//! One look at a fabric. These types are also the layout of the JSON.

use super::segment::Segment;
use crate::options::Options;
use crate::running;
use anyhow::{Context, Result};
use rustix::io::Errno;
use serde::Serialize;
use softhca_abi::IBV_PORT_ACTIVE;
use softhca_control::client::Client;
use softhca_control::command::{FindProcess, QueryGids, QueryPort, QueryStatus};
use softhca_control::fabric::DEVICE_PREFIX;
use softhca_types::limits::{MAX_PROCESSES, PORT};
use softhca_types::{COUNTER_NAMES, Counter};
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

#[derive(Serialize, Default)]
pub struct Report {
    pub fabric: String,
    pub running: bool,
    pub devices: Vec<Device>,
    pub processes: Vec<Process>,
    pub counters: BTreeMap<&'static str, u64>,
}

#[derive(Serialize)]
pub struct Device {
    pub name: String,
    pub state: &'static str,
    pub mtu: u32,
    pub addresses: Vec<IpAddr>,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    /// Escaped, so that it is printable ASCII.
    pub name: String,
    pub state: &'static str,
    /// Of every QP that it has had.
    pub bytes: u64,
    pub qps: Vec<Qp>,
    pub regions: Vec<Region>,
}

#[derive(Serialize)]
pub struct Qp {
    pub qpn: u32,
    pub device: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub state: Option<&'static str>,
    pub peer: Option<Peer>,
    pub sends_packets: bool,
    pub sends: Option<Queue>,
    pub receives: Option<Queue>,
    pub srq: bool,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct Peer {
    pub qpn: u32,
    /// If it is outside the fabric.
    pub address: Option<IpAddr>,
    /// If it is inside, and still exists.
    pub pid: Option<u32>,
}

#[derive(Serialize)]
pub struct Queue {
    pub waiting: u32,
    pub depth: u32,
}

#[derive(Serialize)]
pub struct Region {
    pub key: u32,
    pub address: u64,
    pub length: u64,
    pub way: &'static str,
    pub reason: String,
    pub mapped_bytes: u64,
}

pub fn address_of(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

fn device(service: &mut Client, device: u32) -> rustix::io::Result<Device> {
    let port = service.call(&QueryPort { device, port: PORT.into() })?.config;
    let gids = service.call(&QueryGids { device })?.gids;
    Ok(Device {
        name: format!("{DEVICE_PREFIX}{device}"),
        state: if port.state == IBV_PORT_ACTIVE { "active" } else { "down" },
        mtu: 128 << port.active_mtu,
        addresses: gids.into_iter().filter(|gid| *gid != [0; 16]).map(address_of).collect(),
    })
}

/// The `bytes` counter of the fabric in `dir`.
pub fn bytes_moved(dir: &Path) -> Result<u64> {
    let mut report = Report::default();
    report.fill(&mut Client::visit(dir)?.context("the fabric has no service")?)?;
    Ok(report.counters[COUNTER_NAMES[Counter::Bytes as usize]])
}

impl Report {
    pub fn gather(options: &Options) -> Result<Report> {
        let mut report = Report { fabric: options.fabric.clone(), ..Report::default() };
        if let Some(mut service) = running::service(options)? {
            report.fill(&mut service).context("cannot question the service")?;
            report.name_peers();
        }
        Ok(report)
    }

    fn fill(&mut self, service: &mut Client) -> rustix::io::Result<()> {
        let mut status = service.call(&QueryStatus {})?;
        self.running = true;
        for index in 0..status.devices {
            self.devices.push(device(service, index)?);
        }
        for process in 1..=MAX_PROCESSES {
            match service.call_with_fds(&FindProcess { process }, &[]) {
                Ok(((), fds)) => {
                    self.processes.extend(Segment::open(process as u8, fds)?.process())
                }
                Err(Errno::SRCH) => {}
                Err(errno) => return Err(errno),
            }
        }
        self.processes.sort_by_key(|process| process.pid);
        // The service has the bytes of the processes that have left.
        let bytes = &mut status.counters[Counter::Bytes as usize];
        *bytes = self.processes.iter().fold(*bytes, |sum, one| sum.saturating_add(one.bytes));
        self.counters = COUNTER_NAMES.iter().copied().zip(status.counters).collect();
        Ok(())
    }

    fn name_peers(&mut self) {
        let owners: BTreeMap<_, _> = (self.processes.iter())
            .flat_map(|process| process.qps.iter().map(|qp| (qp.qpn, process.pid)))
            .collect();
        let qps = self.processes.iter_mut().flat_map(|process| &mut process.qps);
        for peer in qps.filter_map(|qp| qp.peer.as_mut()).filter(|peer| peer.address.is_none()) {
            peer.pid = owners.get(&peer.qpn).copied();
        }
    }
}
