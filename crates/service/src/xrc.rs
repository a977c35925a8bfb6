//! XRC domains, which processes share by naming a file, and the receive QPs in them.

use rustix::fd::OwnedFd;
use rustix::io::{Errno, Result};
use softhca_control::command::SharedQp;
use softhca_types::{Qpn, require};
use std::collections::BTreeMap;
use zerocopy::FromZeros;

/// A process id for each reference that the process holds, oldest first.
type Holders = Vec<u8>;

fn release(holders: &mut Holders, process: u8) -> Result<()> {
    holders.remove(holders.iter().rposition(|&holder| holder == process).ok_or(Errno::INVAL)?);
    Ok(())
}

struct Domain {
    /// The file's device and inode, and a descriptor that keeps the inode from being reused.
    file: Option<((u64, u64), OwnedFd)>,
    holders: Holders,
}

pub struct ReceiveQp {
    domain: u32,
    pub holders: Holders,
    pub stored: SharedQp,
}

#[derive(Default)]
pub struct Domains {
    domains: BTreeMap<u32, Domain>,
    qps: BTreeMap<Qpn, ReceiveQp>,
    /// The QPs whose packets go to another process than their number names.
    pub moved: BTreeMap<Qpn, u8>,
    last_id: u32,
}

impl Domains {
    pub fn open(&mut self, process: u8, file: Option<OwnedFd>, flags: i32) -> Result<u32> {
        let identify =
            |file| rustix::fs::fstat(&file).map(|found| ((found.st_dev, found.st_ino), file));
        let file = file.map(identify).transpose()?;
        let same_file =
            |domain: &Domain| matches!((&domain.file, &file), (Some(a), Some(b)) if a.0 == b.0);
        match self.domains.iter_mut().find(|(_, domain)| same_file(domain)) {
            // These two are the kernel's answers.
            Some(_) if flags & libc::O_EXCL != 0 => Err(Errno::INVAL),
            Some((&id, domain)) => {
                domain.holders.push(process);
                Ok(id)
            }
            None if flags & libc::O_CREAT == 0 => Err(Errno::AGAIN),
            None => {
                self.last_id = self.last_id.checked_add(1).ok_or(Errno::NOMEM)?;
                self.domains.insert(self.last_id, Domain { file, holders: vec![process] });
                Ok(self.last_id)
            }
        }
    }

    pub fn close(&mut self, process: u8, id: u32) -> Result<()> {
        release(&mut self.domains.get_mut(&id).ok_or(Errno::INVAL)?.holders, process)?;
        self.domains.retain(|_, domain| !domain.holders.is_empty());
        Ok(())
    }

    pub fn has_qp(&self, qpn: Qpn) -> bool {
        self.qps.contains_key(&qpn)
    }

    pub fn qp(&mut self, qpn: Qpn) -> Result<&mut ReceiveQp> {
        self.qps.get_mut(&qpn).ok_or(Errno::INVAL)
    }

    pub fn hold_qp(&mut self, process: u8, qpn: Qpn, domain: u32, create: bool) -> Result<()> {
        if create && qpn.process() == process {
            self.qps.insert(
                qpn,
                ReceiveQp { domain, holders: Vec::new(), stored: SharedQp::new_zeroed() },
            );
        }
        let qp = self.qp(qpn)?;
        require(qp.domain == domain, Errno::ACCESS)?;
        qp.holders.push(process);
        Ok(())
    }

    pub fn release_qp(&mut self, process: u8, qpn: Qpn) -> Result<()> {
        release(&mut self.qp(qpn)?.holders, process)
    }

    /// Returns the QPs that the process held.
    pub fn leave(&mut self, process: u8) -> Vec<Qpn> {
        let held = self.qps.iter().filter(|(_, qp)| qp.holders.contains(&process));
        let held = held.map(|(&qpn, _)| qpn).collect();
        let domains = self.domains.values_mut().map(|domain| &mut domain.holders);
        for holders in domains.chain(self.qps.values_mut().map(|qp| &mut qp.holders)) {
            holders.retain(|&holder| holder != process);
        }
        self.domains.retain(|_, domain| !domain.holders.is_empty());
        held
    }

    /// Removes a QP that nobody holds. Says whether `moved` has changed.
    pub fn settle(&mut self, qpn: Qpn) -> bool {
        let responder = self.qps.get(&qpn).and_then(|qp| qp.holders.first().copied());
        if responder.is_none() {
            self.qps.remove(&qpn);
        }
        match responder.filter(|&process| process != qpn.process()) {
            Some(heir) => self.moved.insert(qpn, heir) != Some(heir),
            None => self.moved.remove(&qpn).is_some(),
        }
    }

    pub fn holds_qp_of(&self, process: u8) -> bool {
        self.qps.range(Qpn::new(process, 0)..=Qpn::new(process, u16::MAX)).next().is_some()
    }
}
