//! A UD QP's multicast groups.

use super::Qp;
use crate::queue::wqe::{QpType, is_multicast};
use crate::sys::{Errno, Result, require};
use softhca_control::command::{Gid, SetMembership};

impl Qp {
    pub(super) fn set_membership(&self, group: Gid, member: bool) -> Result<()> {
        self.context.node.peers.service.call(&SetMembership {
            group,
            qpn: self.qpn().0,
            member: member.into(),
        })
    }

    /// Joining a group twice is the same as joining it once.
    pub fn join(&self, group: Gid) -> Result<()> {
        require(self.kind == QpType::Ud && is_multicast(&group), Errno::INVAL)?;
        let groups = &mut self.core.lock().groups;
        if !groups.contains(&group) {
            self.set_membership(group, true)?;
            groups.push(group);
        }
        Ok(())
    }

    pub fn leave(&self, group: Gid) -> Result<()> {
        let groups = &mut self.core.lock().groups;
        groups.swap_remove(groups.iter().position(|joined| *joined == group).ok_or(Errno::INVAL)?);
        // If the service is gone, so is the group.
        let _ = self.set_membership(group, false);
        Ok(())
    }
}
