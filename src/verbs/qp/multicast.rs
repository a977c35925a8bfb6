//! A UD QP's multicast groups.

use super::Qp;
use crate::debug::reason::{because, demand};
use crate::queue::wqe::{QpType, is_multicast};
use crate::roce::link::Link;
use crate::sys::{Errno, Result};
use softhca_control::command::{Gid, SetMembership};
use std::sync::Arc;

pub struct Membership {
    group: Gid,
    /// On a networked device, what receives the group from the network.
    socket: Option<Arc<Link>>,
}

impl Qp {
    fn set_membership(&self, group: Gid, member: bool) -> Result<()> {
        self.context.node.peers.service.call(&SetMembership {
            group,
            qpn: self.qpn().0,
            member: member.into(),
        })
    }

    fn listen_to(&self, group: Gid) -> Result<Option<Arc<Link>>> {
        let links = &self.context.node.links;
        let Some(port) = links.port(self.context.device) else { return Ok(None) };
        let link = port.joined_to(group)?;
        links.listen(link.clone(), Some(self.qpn())).map(|()| Some(link))
    }

    /// Joining a group twice is the same as joining it once.
    pub fn join(&self, group: Gid) -> Result<()> {
        demand!(
            self.kind == QpType::Ud && is_multicast(&group),
            Errno::INVAL,
            "it takes a UD QP and a multicast GID"
        )?;
        let groups = &mut self.core.lock().groups;
        if groups.iter().all(|joined| joined.group != group) {
            self.set_membership(group, true)?;
            let socket = self
                .listen_to(group)
                .inspect_err(|_| self.end_membership(Membership { group, socket: None }))?;
            groups.push(Membership { group, socket });
        }
        Ok(())
    }

    pub(super) fn end_membership(&self, Membership { group, socket }: Membership) {
        socket.iter().for_each(|link| self.context.node.links.stop_listening(link));
        // If the service is gone, so is the group.
        let _ = self.set_membership(group, false);
    }

    pub fn leave(&self, group: Gid) -> Result<()> {
        let groups = &mut self.core.lock().groups;
        let at = groups
            .iter()
            .position(|joined| joined.group == group)
            .ok_or_else(|| because!(Errno::INVAL, "the QP is not attached to that group"))?;
        self.end_membership(groups.swap_remove(at));
        Ok(())
    }
}
