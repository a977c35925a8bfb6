//! Which QPs belong to which multicast groups.

use rustix::io::{Errno, Result};
use softhca_control::command::Group;
use softhca_types::limits::{MAX_MULTICAST_GROUPS, MAX_MULTICAST_MEMBERS};
use softhca_types::{Gid, Qpn};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Groups(BTreeMap<Gid, Vec<Qpn>>);

impl Groups {
    pub fn set(&mut self, group: Gid, qpn: Qpn, member: bool) -> Result<()> {
        if !member {
            self.remove(|gid, member| *gid == group && member == qpn);
            return Ok(());
        }
        if !self.0.contains_key(&group) && self.0.len() >= MAX_MULTICAST_GROUPS as usize {
            return Err(Errno::NOMEM);
        }
        let members = self.0.entry(group).or_default();
        if !members.contains(&qpn) {
            if members.len() >= MAX_MULTICAST_MEMBERS {
                return Err(Errno::NOMEM);
            }
            members.push(qpn);
        }
        Ok(())
    }

    /// Removes a process's QPs, and says whether it had any.
    pub fn leave(&mut self, process: u8) -> bool {
        self.remove(|_, member| member.process() == process)
    }

    fn remove(&mut self, unwanted: impl Fn(&Gid, Qpn) -> bool) -> bool {
        let mut removed = 0;
        self.0.retain(|gid, members| {
            removed += members.extract_if(.., |member| unwanted(gid, *member)).count();
            !members.is_empty()
        });
        removed > 0
    }

    pub fn members(&self, group: &Gid) -> Group {
        let members = self.0.get(group).map_or(&[][..], Vec::as_slice);
        let qpns = std::array::from_fn(|at| members.get(at).copied().unwrap_or_default());
        Group { len: members.len() as u32, qpns }
    }
}
