//! Routes each datagram, which may take either engine, and copies it for a multicast group.

use super::{local, roce};
use crate::fabric::Port;
use softhca_abi::*;
use softhca_core::{Buffers, Requester};
use softhca_types::{Psn, QpPath, Qpn, Result, Stop, WorkRequest, Wqe, demand, is_multicast};
use std::sync::Arc;

pub struct Engine {
    pub(super) local: local::Engine,
    port: Arc<Port>,
    /// The members of the oldest request's group, and how many of them have been served.
    audience: Option<(Arc<[Qpn]>, usize)>,
    /// For `--fault relaxed`: the request that has gone ahead of its turn.
    ahead: Option<u32>,
    psn: Psn,
}

/// A Q_Key with its top bit set stands for the QP's own, as in `set_ud_wqe` of rdma-core's hns
/// provider.
fn with_qkey(wqe: &Wqe, path: &QpPath) -> Wqe {
    Wqe { qkey: if wqe.qkey >> 31 == 0 { wqe.qkey } else { path.qkey }, ..*wqe }
}

impl Engine {
    pub fn new(local: local::Engine, port: Arc<Port>) -> Engine {
        Engine { local, port, audience: None, ahead: None, psn: Psn::default() }
    }

    pub fn send_oldest(&mut self, requester: &mut Requester) -> Result<(), Stop> {
        if self.ahead.take_if(|number| *number == requester.queue.oldest()).is_some() {
            return Ok(());
        }
        if self.port.fabric.diag.faults.relaxed && self.ahead.is_none() && !self.local.has_started()
        {
            self.ahead = self.overtake(requester);
        }
        let Requester { queue, buffers, path } = requester;
        let (request, mtu) = (queue.current().ok_or(Stop::Idle)?, self.port.mtu());
        let (wqe, address) =
            (&with_qkey(request.wqe, path), request.address.ok_or(IBV_WC_LOC_QP_OP_ERR)?);
        let request = WorkRequest { wqe, ..request };
        wqe.check()?;
        demand!(
            wqe.len <= mtu,
            IBV_WC_LOC_LEN_ERR,
            "a datagram can have at most the MTU of {mtu} bytes"
        )?;
        if address.is_remote != 0 || !is_multicast(&address.dgid) {
            return self.send(path, buffers, request, wqe.destination);
        }
        buffers.check(request, wqe.len)?;
        if wqe.destination != Qpn::MULTICAST {
            return Ok(());
        }
        let (members, served) =
            self.audience.take().unwrap_or_else(|| (self.port.fabric.members(&address.dgid), 0));
        for (at, &member) in members.iter().enumerate().skip(served) {
            if !(path.skips_own_multicast && member == path.qpn) {
                let sent = self.send(path, buffers, request, member);
                sent.inspect_err(|_| self.audience = Some((members.clone(), at)))?;
            }
        }
        Ok(())
    }

    fn send(
        &mut self,
        path: &QpPath,
        buffers: &mut Buffers,
        request: WorkRequest,
        to: Qpn,
    ) -> Result<(), Stop> {
        let is_remote = request.address.is_some_and(|address| address.is_remote != 0);
        match if is_remote {
            Err(Stop::NeedsPackets)
        } else {
            self.local.send(path, buffers, request, to)
        } {
            Err(Stop::NeedsPackets) => self.psn = self.psn.plus(1),
            outcome => return outcome,
        }
        roce::send_datagram(&self.port, path, buffers, request, to, self.psn)
    }

    /// Sends the second datagram before the first, and returns its number.
    #[cold]
    fn overtake(&mut self, Requester { queue, buffers, path }: &mut Requester) -> Option<u32> {
        let is_plain = |WorkRequest { wqe, address, .. }: &WorkRequest| {
            let is_local = address.is_some_and(|to| to.is_remote == 0 && !is_multicast(&to.dgid));
            is_local && wqe.len <= self.port.mtu() && wqe.check().is_ok()
        };
        let number = queue.oldest().wrapping_add(1);
        let (first, second) =
            (queue.current().filter(is_plain)?, queue.startable(number).filter(is_plain)?);
        // Whatever follows a request that fails must be flushed.
        self.local.reachable(path, first.wqe)?;
        buffers.check(first, first.wqe.len).ok()?;
        let wqe = &with_qkey(second.wqe, path);
        self.local.send_out_of_turn(path, buffers, WorkRequest { wqe, ..second }).map(|()| number)
    }
}
