//! What only RU QPs have: names within jobs, and attached regions.

use super::{Qp, QpAttributes};
use crate::engines::Identity;
use crate::objects::hca::Hca;
use crate::objects::job::JobKey;
use crate::objects::mr::Mr;
use crate::runtime::OwnedQpn;
use rustix::io::Errno;
use softhca_control::command::NameQp;
use softhca_shm::Pause;
use softhca_types::{Access, JobId, Key, Qpn, Result, because, demand, efa};
use std::sync::Arc;
use std::time::Duration;

#[derive(Default)]
pub struct RuAttributes {
    pub job_key: Option<Arc<JobKey>>,
    pub name: Option<Qpn>,
    pub src_id: u32,
    pub is_ordered: bool,
    /// 0 for the port's MTU.
    pub max_pdu: u32,
    pub has_narrow_immediates: bool,
    /// Whether a WRITE with immediate data uses no receive.
    pub spares_receives: bool,
}

/// Takes the name away when dropped.
pub(super) struct OwnedName(NameQp, Arc<Hca>);

impl Drop for OwnedName {
    fn drop(&mut self) {
        // Only a service that has gone refuses it.
        let _ = self.1.service().call(&NameQp { is_named: 0, ..self.0 });
    }
}

impl QpAttributes {
    pub(super) fn job(&self) -> JobId {
        self.ru.job_key.as_ref().map_or(JobId::NONE, |key| key.job.facts().id)
    }

    /// A number for the QP, and the name by which programs know it.
    pub(super) fn take_number(&self) -> Result<(OwnedQpn, Qpn, Option<OwnedName>)> {
        let (RuAttributes { job_key, name: chosen, .. }, hca) = (&self.ru, &self.pd.context.hca);
        if !self.kind.has_jobs() {
            let number = hca.runtime.qpns.take()?;
            let name = if self.kind.is_efa() { efa::name_of(number.qpn) } else { number.qpn };
            return Ok((number, name, None));
        }
        job_key.iter().try_for_each(|key| key.id_in(&self.pd).map(drop))?;
        demand!(chosen.is_none_or(Qpn::is_ru_name), Errno::INVAL, "source_qpn has reserved bits")?;
        let is_placed = job_key.is_some() || chosen.is_some_and(Qpn::is_absolute);
        demand!(is_placed, Errno::INVAL, "a QP with a relative number needs a job key")?;
        // Numbers that someone has chosen as names are kept, so that each is tried once.
        let mut passed_over = Vec::new();
        loop {
            let (number, device) = (hca.runtime.qpns.take()?, self.pd.context.port.device);
            let (job, name, qpn) = (self.job(), chosen.unwrap_or(number.qpn), number.qpn);
            let request = NameQp { device, job, name, qpn, is_named: 1 };
            match hca.service().call(&request) {
                Ok(()) => return Ok((number, name, Some(OwnedName(request, hca.clone())))),
                Err(Errno::EXIST) if chosen.is_none() => passed_over.push(number),
                Err(Errno::EXIST) => {
                    return Err(because!(Errno::EXIST, "the device already has {name}"));
                }
                Err(errno) => return Err(errno),
            }
        }
    }

    pub(super) fn identity(&self, name: Qpn) -> Option<Arc<Identity>> {
        let RuAttributes { ref job_key, src_id, is_ordered, max_pdu, .. } = self.ru;
        let job = job_key.as_ref().map(|key| (key.key, key.job.table.clone()));
        let (kind, pd, max_pdu) =
            (self.kind, self.pd.id, if max_pdu == 0 { u32::MAX } else { max_pdu });
        let identity = || Arc::new(Identity { kind, name, pd, job, src_id, is_ordered, max_pdu });
        kind.is_unconnected().then(identity)
    }
}

impl Hca {
    /// When this returns, only requests through `qp` reach the regions, or with `None` those of any.
    fn tie(&self, keys: &[Key], qp: Option<Qpn>) {
        /// A sender that is stopped inside a copy is waited for with the others let in.
        const LONGEST_PAUSE: Duration = Duration::from_millis(50);
        let _pause = loop {
            let (pause, mut inside) = Pause::begin(&self.fabric.segment);
            if inside.wait_for(LONGEST_PAUSE) {
                break pause;
            }
            drop(pause);
            inside.wait();
        };
        self.runtime.inline.place_all(&self.runtime.objects);
        // SAFETY: senders are kept out, and no inline payload waits. An attached region cannot end.
        keys.iter().for_each(|&key| unsafe { self.keys().restrict(key, qp) });
    }
}

impl Qp {
    pub fn attach(&self, region: &Mr) -> Result<()> {
        demand!(self.init.kind.has_jobs(), Errno::INVAL, "only an RU QP takes regions")?;
        region.while_registered(|record| {
            demand!(record.pd == self.init.pd.id, Errno::INVAL, "{record} belongs to another PD")?;
            let agree = !record.access.contains(Access::OF_JOB) || record.job == self.init.job();
            demand!(agree, Errno::INVAL, "{record} admits only {}", record.job)?;
            let has_windows = record.access.contains(Access::MW_BIND);
            demand!(!has_windows, Errno::INVAL, "a window could open {record} to other QPs")?;
            let mut attachments = self.hca.attachments.lock();
            let is_free = !attachments.contains_key(&record.key);
            demand!(is_free, Errno::BUSY, "{record} is attached already")?;
            attachments.insert(record.key, self.qpn());
            self.hca.tie(&[record.key], Some(self.qpn()));
            Ok(())
        })
    }

    pub fn detach(&self, region: &Mr) -> Result<()> {
        region.while_registered(|record| {
            let mut attachments = self.hca.attachments.lock();
            let is_ours = attachments.get(&record.key) == Some(&self.qpn());
            demand!(is_ours, Errno::INVAL, "{record} is not attached to {}", self.name)?;
            attachments.remove(&record.key);
            self.hca.tie(&[record.key], None);
            Ok(())
        })
    }

    pub(super) fn detach_all(&self) {
        let mut attachments = self.hca.attachments.lock();
        let ours = attachments.extract_if(|_, qpn| *qpn == self.qpn());
        let keys: Vec<_> = ours.map(|(key, _)| key).collect();
        if !keys.is_empty() {
            self.hca.tie(&keys, None);
        }
    }
}
