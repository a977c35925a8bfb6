//! Handles of Ultra Ethernet jobs, and the keys that tie a job to a PD.

use super::context::Context;
use super::domain::Pd;
use crate::fabric::{JobFacts, JobTable, RuAddress};
use rustix::fd::{BorrowedFd, OwnedFd};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::command::QueryDevice;
use softhca_shm::Alias;
use softhca_types::limits::{MAX_JOB_KEYS, MAX_JOBS};
use softhca_types::reason::in_range;
use softhca_types::{JobId, Qpn, Result, Share, VERSION, because, demand, is_multicast};
use std::sync::Arc;

pub struct Job {
    pub context: Arc<Context>,
    pub(super) table: Arc<JobTable>,
    _share: Share,
}

impl Context {
    pub fn require_ru(&self) -> Result<()> {
        demand!(!self.hca.model().is_efa(), Errno::OPNOTSUPP, "a device made with --efa has no RU")
    }

    fn guid(&self) -> Result<[u8; 8]> {
        Ok(self.hca.service().call(&QueryDevice { device: self.port.device })?.node_guid)
    }

    pub(super) fn resolve_ru(&self, attr: &ibv_ah_attr, name: Qpn) -> Result<RuAddress> {
        self.require_ru()?;
        demand!(name.is_ru_name(), Errno::INVAL, "remote_qpn {:#x} has reserved bits", name.0)?;
        let address = self.port.resolve(attr)?;
        demand!(!is_multicast(&address.dgid), Errno::INVAL, "RU has no multicast")?;
        Ok(RuAddress { address, name })
    }
}

impl Job {
    fn new(context: Arc<Context>, table: JobTable) -> Result<Arc<Job>> {
        let _share = context.hca.quotas.jobs.take(MAX_JOBS)?;
        Ok(Arc::new(Job { context, table: Arc::new(table), _share }))
    }

    pub fn allocate(
        context: Arc<Context>,
        id: JobId,
        entries: u32,
        sgid_index: u8,
    ) -> Result<Arc<Job>> {
        context.require_ru()?;
        in_range("id", id.0, 0..=JobId::MAX.0)?;
        context.port.gid(sgid_index)?;
        let table = JobTable::create(JobFacts {
            version: VERSION,
            id,
            entries,
            sgid_index: sgid_index.into(),
            node_guid: context.guid()?,
            token: context.token()?,
            process: context.hca.fabric.segment.process.into(),
        });
        Job::new(context, table?)
    }

    pub fn import(context: Arc<Context>, fd: BorrowedFd) -> Result<Arc<Job>> {
        context.require_ru()?;
        let table = JobTable::import(fd)?;
        let JobFacts { node_guid, token, process, .. } = table.facts;
        demand!(node_guid == context.guid()?, Errno::INVAL, "the job is of another device")?;
        let is_open = match context.hca.fabric.peer(process as u8) {
            Ok(peer) => {
                peer.segment().is_alive() && peer.find_alias(Alias::of_context(token)).is_some()
            }
            Err(Errno::SRCH) => false,
            Err(errno) => return Err(errno),
        };
        demand!(is_open, Errno::IO, "the context that allocated the job is closed")?;
        Job::new(context, table)
    }

    pub fn export(&self) -> Result<OwnedFd> {
        self.table.export()
    }

    pub fn facts(&self) -> &JobFacts {
        &self.table.facts
    }

    pub fn insert(&self, index: u32, attr: &ibv_ah_attr, name: Qpn) -> Result<()> {
        self.table.set(index, Some(&self.context.resolve_ru(attr, name)?))
    }

    pub fn remove(&self, index: u32) -> Result<()> {
        self.table.set(index, None)
    }

    pub fn address(&self, index: u32) -> Result<RuAddress> {
        self.table.get(index)?.ok_or_else(|| because!(Errno::NOENT, "index {index} is empty"))
    }
}

pub struct JobKey {
    pub key: u32,
    pub pd: Arc<Pd>,
    pub job: Arc<Job>,
    _share: Share,
}

impl JobKey {
    pub fn new(pd: Arc<Pd>, job: Arc<Job>) -> Result<Arc<JobKey>> {
        let agree = Arc::ptr_eq(&pd.context, &job.context);
        demand!(agree, Errno::INVAL, "the job belongs to another context than the PD")?;
        let _share = pd.context.hca.quotas.job_keys.take(MAX_JOB_KEYS)?;
        let key = pd.context.hca.fabric.job_keys.add(pd.id, job.table.clone());
        Ok(Arc::new(JobKey { key, pd, job, _share }))
    }

    pub(super) fn id_in(&self, pd: &Pd) -> Result<JobId> {
        demand!(self.pd.id == pd.id, Errno::INVAL, "the job key belongs to another PD")?;
        Ok(self.job.facts().id)
    }
}

impl Drop for JobKey {
    fn drop(&mut self) {
        self.pd.context.hca.fabric.job_keys.remove(self.key);
    }
}
