//! A QP's multicast groups.

use super::Qp;
use crate::engines::Arrival;
use crate::fabric::Link;
use rustix::io::Errno;
use softhca_control::command::SetMembership;
use softhca_types::{Gid, Qpn, Result, because, demand, is_multicast};
use std::sync::Arc;

pub struct Membership {
    group: Gid,
    /// On a networked device, what receives the group from the network.
    socket: Option<Arc<Link>>,
}

impl Qp {
    fn set_membership(&self, group: Gid, member: bool) -> Result<()> {
        self.hca.service().call(&SetMembership { group, qpn: self.qpn(), member: member.into() })
    }

    fn listen_to(&self, group: Gid) -> Result<Option<Arc<Link>>> {
        let links = &self.hca.fabric.links;
        let Some(port) = links.port(self.init.pd.context.port.device) else { return Ok(None) };
        let link = port.joined_to(group)?;
        links.listen(link.clone(), Some(self.qpn())).map(|()| Some(link))
    }

    /// Joining a group twice is the same as joining it once.
    pub fn join(&self, group: Gid) -> Result<()> {
        let is_valid = self.init.kind.is_datagram() && is_multicast(&group);
        demand!(is_valid, Errno::INVAL, "it takes a UD QP and a multicast GID")?;
        let groups = &mut self.core.lock().groups;
        if groups.iter().all(|joined| joined.group != group) {
            self.set_membership(group, true)?;
            let socket =
                self.listen_to(group).inspect_err(|_| _ = self.set_membership(group, false))?;
            groups.push(Membership { group, socket });
        }
        Ok(())
    }

    pub(super) fn end_membership(&self, Membership { group, socket }: Membership) {
        socket.iter().for_each(|link| self.hca.fabric.links.stop_listening(link));
        // If the service is gone, so is the group.
        let _ = self.set_membership(group, false);
    }

    pub fn leave(&self, group: Gid) -> Result<()> {
        let groups = &mut self.core.lock().groups;
        let at = groups.iter().position(|joined| joined.group == group);
        let at =
            at.ok_or_else(|| because!(Errno::INVAL, "the QP is not attached to that group"))?;
        self.end_membership(groups.swap_remove(at));
        Ok(())
    }

    /// Whether the network has brought back what this QP sent to a group.
    pub(super) fn is_own_multicast(&self, Arrival { packets, route, .. }: &Arrival) -> bool {
        packets.iter().all(|(header, _)| (header.qpn, header.other) == (Qpn::MULTICAST, self.qpn()))
            && self
                .hca
                .fabric
                .gid_tables()
                .is_ok_and(|all| all.as_flattened().contains(&route.source))
    }
}
