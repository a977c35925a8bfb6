//! The names of RU QPs, by which senders find them.

use rustix::io::{Errno, Result};
use softhca_control::command::NameQp;
use softhca_types::{JobId, Qpn, require};
use std::collections::HashMap;

#[derive(Default)]
pub struct Names(HashMap<(u32, JobId, Qpn), Qpn>);

impl Names {
    pub fn set(&mut self, NameQp { device, job, name, qpn, is_named }: NameQp) -> Result<()> {
        let key = (device, job.scope_of(name), name);
        if is_named == 0 {
            require(self.0.get(&key) == Some(&qpn), Errno::NOENT)?;
            self.0.remove(&key);
            return Ok(());
        }
        require(*self.0.entry(key).or_insert(qpn) == qpn, Errno::EXIST)
    }

    pub fn find(&self, device: usize, job: JobId, name: Qpn) -> Option<Qpn> {
        self.0.get(&(device as u32, job.scope_of(name), name)).copied()
    }

    pub fn leave(&mut self, process: u8) {
        self.0.retain(|_, qpn| qpn.process() != process);
    }
}
