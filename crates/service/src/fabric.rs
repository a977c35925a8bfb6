//! Everything that the service knows.

use crate::usage::add_up;
use crate::{cm, device, interfaces, multicast, names, nldev, pipes, processes, sysfs, tags, xrc};
use anyhow::{Context, Result};
use rustix::fd::OwnedFd;
use softhca_shm::notice;
use softhca_types::{Counter, Envelope, Qpn};
use std::path::{Path, PathBuf};

pub struct Fabric {
    pub dir: PathBuf,
    /// Readable when an interface has changed.
    pub watcher: Option<OwnedFd>,
    /// Whether the devices or the tree still lack a change, because something failed.
    pub is_behind: bool,
    pub devices: Vec<device::Device>,
    pub processes: processes::Processes,
    pub sysfs: sysfs::Sysfs,
    pub domains: xrc::Domains,
    pub groups: multicast::Groups,
    pub names: names::Names,
    pub pipes: pipes::Pipes,
    pub tags: tags::Tags,
    pub netlink: nldev::Netlink,
    pub cm: cm::ConnectionManager,
}

impl Fabric {
    pub fn new(dir: &Path) -> Result<Fabric> {
        let cannot_write = || format!("cannot write the sysfs tree in {}", dir.display());
        // Before the devices, so that no change is missed.
        let (watcher, devices) = (interfaces::watch().ok(), device::Device::all_of(dir)?);
        let mut fabric = Fabric {
            dir: dir.into(),
            watcher,
            is_behind: false,
            processes: processes::Processes::new(devices.len())?,
            devices,
            sysfs: sysfs::Sysfs::new(dir).with_context(cannot_write)?,
            domains: xrc::Domains::default(),
            groups: multicast::Groups::default(),
            names: names::Names::default(),
            pipes: pipes::Pipes::new()?,
            tags: tags::Tags::default(),
            netlink: nldev::Netlink::new()?,
            cm: cm::ConnectionManager::new(dir).context("cannot start the connection manager")?,
        };
        fabric.sysfs.write(&fabric.devices, &fabric.processes).with_context(cannot_write)?;
        Ok(fabric)
    }

    /// Tells everyone that a device has changed.
    pub fn announce_devices(&mut self) {
        // A program that gets the event goes on to read the tree.
        self.is_behind |= self.sysfs.write(&self.devices, &self.processes).is_err();
        self.processes.announce_change(notice::PORT_CHANGED);
    }

    pub fn write_counters(&mut self) {
        self.is_behind |= self.sysfs.write_counters(&self.devices, &self.processes).is_err();
    }

    /// Takes the packets on a device's port that are for no process.
    pub fn receive(&mut self, device: usize) {
        let mut counts = processes::Counters::default();
        let find = |to: &Envelope| self.names.find(device, to.job, to.to);
        let mads = self.devices[device].receive_mads(&mut counts, find);
        counts[Counter::Misaddressed as usize] += self.cm.receive(&self.devices, device, &mads);
        add_up(&mut self.processes.counters, counts);
        add_up(&mut self.processes.past_usage[device].counters, counts);
    }

    /// Releases all that a process held.
    pub fn leave(&mut self, process: u8) {
        self.tags.before_leaving(process, &self.processes);
        self.devices
            .iter_mut()
            .flat_map(|device| &mut device.port)
            .for_each(|port| port.release(process));
        self.names.leave(process);
        let released = self.domains.leave(process);
        if self.groups.leave(process) {
            self.processes.announce_change(0);
        }
        self.processes.leave(process);
        self.settle(&released);
    }

    /// Ends or hands on XRC QPs that have lost a holder, and frees the ids of departed processes
    /// that have none.
    pub fn settle(&mut self, released: &[Qpn]) {
        let mut has_moved = false;
        for &qpn in released {
            has_moved |= self.domains.settle(qpn);
            if self.domains.qp(qpn).is_err() {
                self.processes.clear_qp_record(qpn);
            }
        }
        if has_moved {
            let ports = self.devices.iter_mut().flat_map(|device| &mut device.port);
            ports.for_each(|port| port.divert(&self.domains.moved));
            self.processes.announce_change(0);
        }
        self.processes.reap(|process| self.domains.holds_qp_of(process));
    }
}
