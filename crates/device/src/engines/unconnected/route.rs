//! Finds where an unconnected request goes, and remembers a little about each peer.

use crate::fabric::{Fabric, JobTable, RuAddress};
use rustc_hash::FxHashMap;
use softhca_abi::*;
use softhca_control::command::FindQp;
use softhca_os::{random, signals};
use softhca_roce::Flow;
use softhca_roce::unconnected::{Channel, UNRESOLVED};
use softhca_types::{
    Address, Envelope, Gid, JobId, Nak, QpType, Qpn, Result, WorkRequest, because, demand, efa,
};
use std::collections::BTreeMap;
use std::sync::Arc;

/// What an unconnected QP was made with.
pub struct Identity {
    pub kind: QpType,
    pub name: Qpn,
    pub pd: u32,
    /// With its key.
    pub job: Option<(u32, Arc<JobTable>)>,
    pub src_id: u32,
    /// Whether its requests to each peer keep their order.
    pub is_ordered: bool,
    /// The longest packet that it may send.
    pub max_pdu: u32,
}

#[derive(Clone, Copy)]
pub struct Target {
    pub address: Address,
    pub envelope: Envelope,
}

/// A peer's GID and name, and the job.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerKey(Gid, u32, u32);

impl Target {
    #[inline(always)]
    pub fn key(&self) -> PeerKey {
        PeerKey(self.address.dgid, self.envelope.to.0, self.envelope.job.0)
    }

    pub fn is_remote(&self) -> bool {
        self.address.is_remote != 0
    }
}

/// All that stays of a peer between requests. One on this host has it only if it is an RU QP.
pub struct Known {
    pub qpn: Qpn,
    pub channel: Option<Channel>,
}

pub struct Router {
    pub identity: Arc<Identity>,
    fabric: Arc<Fabric>,
    /// A hash table would cost over twice as much, with the smaller ones that it has outgrown.
    known: BTreeMap<PeerKey, Known>,
    /// Kept for what they have learnt of their paths.
    flows: FxHashMap<(Gid, u8), Arc<Flow>>,
}

impl Router {
    pub fn new(identity: Arc<Identity>, fabric: Arc<Fabric>) -> Router {
        Router { identity, fabric, known: BTreeMap::new(), flows: FxHashMap::default() }
    }

    /// Makes the checks that need no other process.
    #[inline(always)]
    pub fn target(&self, request: WorkRequest) -> Result<Target, ibv_wc_status> {
        let (&Identity { kind, name: from, src_id, .. }, wqe) = (&*self.identity, request.wqe);
        wqe.check()?;
        let handle = RuAddress {
            address: *request.address.ok_or(IBV_WC_LOC_QP_OP_ERR)?,
            name: wqe.destination,
        };
        let (RuAddress { address, name: to }, job) = if kind.is_efa() {
            let most = if wqe.opcode.is_send() { efa::MAX_MESSAGE } else { efa::MAX_RDMA };
            let fits = wqe.len <= most.into();
            demand!(fits, IBV_WC_LOC_LEN_ERR, "on EFA it can have at most {most} bytes")?;
            // As in EFA's own descriptors, the number has 16 bits.
            (RuAddress { name: Qpn(handle.name.0 & 0xffff), ..handle }, JobId::NONE)
        } else {
            self.in_job(request, handle)?
        };
        demand!(
            address.port_num != 0,
            IBV_WC_LOC_QP_OP_ERR,
            "the address handle is of another PD"
        )?;
        Ok(Target { address, envelope: Envelope { sgid: address.sgid, from, to, job, src_id } })
    }

    #[inline(always)]
    fn in_job(
        &self,
        WorkRequest { wqe, .. }: WorkRequest,
        handle: RuAddress,
    ) -> Result<(RuAddress, JobId), ibv_wc_status> {
        let (key, index) = (wqe.qkey, wqe.destination.0);
        let other;
        let job = match &self.identity.job {
            own if key == 0 || own.as_ref().is_some_and(|own| own.0 == key) => {
                own.as_ref().map(|own| &own.1)
            }
            _ => {
                other = self.fabric.job_keys.find(self.identity.pd, key);
                demand!(other.is_some(), IBV_WC_LOC_PROT_ERR, "the PD has no job key {key:#x}")?;
                other.as_ref()
            }
        };
        let id = job.map_or(JobId::NONE, |job| job.facts.id);
        if !wqe.is_indexed {
            return Ok((handle, id));
        }
        let entry = job.and_then(|job| job.get(index).ok()?);
        let missing = || because!(IBV_WC_LOC_QP_OP_ERR, "{id} has no address at index {index}");
        Ok((entry.ok_or_else(missing)?, id))
    }

    /// The QP's own number. For an RU QP on another host that is `UNRESOLVED` until it has answered.
    pub fn resolve(&mut self, target: &Target) -> Result<Qpn, Nak> {
        let Envelope { to: name, job, .. } = target.envelope;
        if self.identity.kind.is_efa() {
            return Ok(efa::qpn_of(name));
        }
        match self.known.get(&target.key()).map_or(UNRESOLVED, |known| known.qpn) {
            UNRESOLVED if !target.is_remote() => {
                let _uncancellable = signals::defer_cancellation();
                let found =
                    self.fabric.service.call(&FindQp { gid: target.address.dgid, job, name });
                let qpn = found.or(Err(Nak::Silent))?.qpn;
                self.known(target).qpn = qpn;
                Ok(qpn)
            }
            qpn => Ok(qpn),
        }
    }

    pub fn known(&mut self, target: &Target) -> &mut Known {
        self.known.entry(target.key()).or_insert(Known { qpn: UNRESOLVED, channel: None })
    }

    /// A channel that is in use is kept, as each new one costs its receiver memory.
    pub fn forget(&mut self, target: &Target, has_channel: bool) {
        match has_channel {
            true => self.known(target).qpn = UNRESOLVED,
            false => _ = self.known.remove(&target.key()),
        }
    }

    /// The channel to a peer, which is the caller's until `keep`.
    pub fn channel(&mut self, target: &Target) -> Channel {
        let new = || Channel { id: random(), next: 0, has_answered: false };
        self.known(target).channel.take().unwrap_or_else(new)
    }

    pub fn keep(&mut self, target: &Target, channel: Channel, (to, flow): (Qpn, Arc<Flow>)) {
        if let Some(known) = self.known.get_mut(&target.key()) {
            known.channel = Some(channel);
            self.flows.insert((target.address.dgid, to.process()), flow);
        }
    }
}
