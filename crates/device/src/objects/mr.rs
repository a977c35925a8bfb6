//! Memory regions.

use super::aliases::HeldAlias;
use super::census::Counted;
use super::device_memory::DeviceMemory;
use super::domain::Pd;
use super::hca::Hca;
use super::job::JobKey;
use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_core::{KeyRecord, Translation};
use softhca_os::maps;
use softhca_os::page_size;
use softhca_shm::Alias;
use softhca_shm::device_stats::Resource;
use softhca_shm::stats::AccessMode;
use softhca_types::limits::MAX_MR;
use softhca_types::reason::only_bits;
use softhca_types::{
    Access, JobId, Key, Quota, Result, Sge, Share, demand, require, require_unused,
};
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use zerocopy::FromZeros;

/// Checks a registration's flags as ibv_reg_mr(3) says, and returns those of its key.
fn check_access(access: u32) -> Result<Access> {
    /// Hints such as relaxed ordering, which a device may ignore.
    const OPTIONAL: u32 = 0x3ff << 20;
    only_bits("access", access & !OPTIONAL, 2 * IBV_ACCESS_FLUSH_PERSISTENT - 1, Errno::INVAL)?;
    let (access, writes) = (Access(access & !OPTIONAL), Access(access) & Access::WRITES);
    let is_complete = writes.is_empty() || writes.contains(Access::LOCAL_WRITE);
    demand!(is_complete, Errno::INVAL, "{writes} also needs IBV_ACCESS_LOCAL_WRITE")?;
    demand!(
        !access.contains(Access::FLUSH_PERSISTENT),
        Errno::OPNOTSUPP,
        "no memory is persistent"
    )?;
    Ok(access | Access::LOCAL_READ)
}

/// A key, and the memory behind it.
pub(super) struct Registration {
    pub record: KeyRecord,
    /// `None` once it has ended.
    memory: Option<Box<dyn Send + Sync>>,
    hca: Arc<Hca>,
}

/// Settles a record's `iova`, and has the device's memory check its range.
fn check_record(hca: &Hca, record: &mut KeyRecord) -> Result<()> {
    record.iova = if record.access.contains(Access::ZERO_BASED) { 0 } else { record.iova };
    let (end, wraps) = record.addr.overflowing_add(record.len);
    let wraps = wraps || record.iova.checked_add(record.len.saturating_sub(1)).is_none();
    demand!(!wraps, Errno::INVAL, "{record} runs past the end of the address space")?;
    match record.access.contains(Access::NULL) {
        true => Ok(()),
        false => hca.memory.check(record.addr as usize..end as usize, record.access),
    }
}

impl Registration {
    pub fn new(hca: Arc<Hca>, mut record: KeyRecord) -> Result<Registration> {
        check_record(&hca, &mut record)?;
        let mut key = hca.keys().reserve()?;
        // A chosen rkey would hide it.
        while hca.aliases.contains(Alias::of_rkey(record.pd, key.0.into())) {
            hca.keys().release(key);
            key = hca.keys().reserve()?;
        }
        let mut registration =
            Registration { record: KeyRecord { key, region: key, ..record }, memory: None, hca };
        registration.publish();
        Ok(registration)
    }

    /// The record must have been checked.
    fn publish(&mut self) {
        let (record @ KeyRecord { addr, len, access, pd, key, .. }, hca) =
            (&self.record, &self.hca);
        let is_null = access.contains(Access::NULL);
        let mode = if is_null { AccessMode::NULL } else { AccessMode::COLD };
        // SAFETY: the key is not published yet, and `Memory` answers for the addresses.
        let translation = unsafe {
            Translation::new(hca.fabric.keys.clone(), hca.heaps.main.clone(), record, mode)
        };
        self.memory = Some(match is_null {
            true => Box::new(translation),
            false => {
                hca.memory.register(*addr as usize..(addr + len) as usize, *access, translation)
            }
        });
        // SAFETY: the memory has accepted the range, and `withdraw` does the rest.
        unsafe { hca.keys().publish(record) };
        hca.diagnostics().log.debug(format_args!(
            "{record}: registered in PD {pd} with key {key}, {}",
            hca.keys().facts(*key)
        ));
    }

    /// When this returns, nobody touches the memory through the key.
    fn withdraw(&mut self) -> Result<()> {
        self.hca.keys().withdraw(self.record.key)?;
        self.hca.runtime.quiesce();
        self.memory = None;
        self.hca.diagnostics().log.debug(format_args!("{}: deregistered", self.record));
        Ok(())
    }

    pub fn end(&mut self) -> Result<()> {
        if self.memory.is_some() {
            self.withdraw()?;
            self.hca.keys().release(self.record.key);
        }
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.end().is_err() {
            // A window still leads to the memory.
            std::mem::forget(self.memory.take());
        }
    }
}

pub struct Mr {
    state: Mutex<(Arc<Pd>, Registration)>,
    device_memory: Option<Arc<DeviceMemory>>,
    /// The regions that are derived from it.
    children: Quota,
    restricted: Option<Box<Restricted>>,
    _share: (Share, Counted),
}

/// What Ultra Ethernet adds to a registration.
pub struct Restrictions<'a> {
    pub job_key: Option<Arc<JobKey>>,
    pub rkey: Option<NonZeroU64>,
    pub parent: Option<&'a Mr>,
}

struct Restricted {
    rkey: Option<(NonZeroU64, HeldAlias)>,
    _uses: (Option<Arc<JobKey>>, Option<Share>),
}

impl Mr {
    fn with_record(pd: Arc<Pd>, range: (u64, u64), iova: u64, access: Access) -> Result<Mr> {
        Mr::of_job(pd, range, iova, access, None)
    }

    fn of_job(
        pd: Arc<Pd>,
        (addr, len): (u64, u64),
        iova: u64,
        mut access: Access,
        job: Option<JobId>,
    ) -> Result<Mr> {
        access.set(Access::OF_JOB, job.is_some());
        let counted = Counted::new(&pd.context.port, Resource::Mr);
        let share = (pd.context.hca.quotas.mrs.take(MAX_MR)?, counted);
        let (job, blank) = (job.unwrap_or_default(), KeyRecord::new_zeroed());
        let record = KeyRecord { pd: pd.id, access, iova, len, addr, job, ..blank };
        let registration = Registration::new(pd.context.hca.clone(), record)?;
        let (state, (device_memory, children, restricted)) =
            (Mutex::new((pd, registration)), Default::default());
        Ok(Mr { state, device_memory, children, restricted, _share: share })
    }

    /// Address 0 and the greatest length, on demand, stand for the whole address space.
    pub fn new(pd: Arc<Pd>, addr: u64, len: u64, iova: u64, access: u32) -> Result<Mr> {
        let access = Mr::check(&pd, (addr, len), iova, access)?;
        Mr::with_record(pd, (addr, len), iova, access)
    }

    pub fn restricted(
        pd: Arc<Pd>,
        range: (u64, u64),
        iova: u64,
        access: u32,
        Restrictions { job_key, rkey, parent }: Restrictions,
    ) -> Result<Mr> {
        pd.context.require_ru()?;
        let (hca, id, access) =
            (pd.context.hca.clone(), pd.id, Mr::check(&pd, range, iova, access)?);
        let mut job = job_key.as_ref().map(|key| key.id_in(&pd)).transpose()?;
        let parent = parent.map(|parent| parent.lend(id, range, access, &mut job)).transpose()?;
        let region = Mr::of_job(pd, range, iova, access, job)?;
        let name = |rkey: NonZeroU64| {
            let same = rkey.get().try_into().ok().and_then(|key| hca.keys().find(Key(key)));
            let is_free = same.is_none_or(|same| same.pd != id || same.key == region.key());
            demand!(is_free, Errno::EXIST, "another region of the PD has that rkey")?;
            Ok((rkey, hca.aliases.hold(Alias::of_rkey(id, rkey.get()), Some(region.key().0))?))
        };
        let restricted = Restricted { rkey: rkey.map(name).transpose()?, _uses: (job_key, parent) };
        Ok(Mr { restricted: Some(Box::new(restricted)), ..region })
    }

    /// Checks a region that is to be derived from this one, and gives it this one's job.
    fn lend(
        &self,
        pd: u32,
        (addr, len): (u64, u64),
        access: Access,
        job: &mut Option<JobId>,
    ) -> Result<Share> {
        let record = self.state.lock().1.record;
        let is_plain = self.device_memory.is_none() && !record.access.contains(Access::NULL);
        demand!(
            is_plain && record.pd == pd,
            Errno::INVAL,
            "the parent is no plain region of this PD"
        )?;
        let is_inside = KeyRecord { iova: record.addr, ..record }.address_of(addr, len).is_some();
        demand!(is_inside, Errno::INVAL, "{addr:#x}+{len} does not lie inside the parent")?;
        let excess = access - record.access - Access::ZERO_BASED;
        demand!(excess.is_empty(), Errno::INVAL, "the parent lacks {excess}")?;
        let agree =
            !record.access.contains(Access::OF_JOB) || *job.get_or_insert(record.job) == record.job;
        demand!(agree, Errno::INVAL, "the parent admits only {}", record.job)?;
        self.children.take(u32::MAX)
    }

    fn check(pd: &Pd, (addr, len): (u64, u64), iova: u64, access: u32) -> Result<Access> {
        demand!(len > 0, Errno::INVAL, "the length is 0")?;
        // Hardware translates whole pages.
        demand!(
            (addr ^ iova).is_multiple_of(page_size() as u64) || access & IBV_ACCESS_ZERO_BASED != 0,
            Errno::INVAL,
            "iova {iova:#x} and address {addr:#x} lie differently in their pages"
        )?;
        let access = check_access(access)?;
        if pd.context.hca.model().is_efa() {
            // As `efa_alloc_mr` in Linux's efa_verbs.c.
            let known = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
            only_bits("access", (access - Access::LOCAL_READ).0, known.0, Errno::OPNOTSUPP)?;
        }
        Ok(access)
    }

    /// ConnectX takes its key as an rkey too, and perftest's --use-null-mr depends on that.
    pub fn null(pd: Arc<Pd>) -> Result<Mr> {
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        Mr::with_record(pd, (0, u64::MAX), 0, Access::NULL | Access::LOCAL_READ | access)
    }

    pub fn on_device(
        pd: Arc<Pd>,
        memory: Arc<DeviceMemory>,
        offset: u64,
        len: usize,
        access: u32,
    ) -> Result<Mr> {
        demand!(
            access & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND) == IBV_ACCESS_ZERO_BASED,
            Errno::INVAL,
            "device memory needs IBV_ACCESS_ZERO_BASED, and cannot be on demand"
        )?;
        let addr = memory.locate(offset, len).or(Err(Errno::INVAL))?;
        Ok(Mr {
            device_memory: Some(memory),
            ..Mr::with_record(pd, (addr as u64, len as u64), 0, check_access(access)?)?
        })
    }

    pub fn key(&self) -> Key {
        self.state.lock().1.record.key
    }

    pub fn rkey64(&self) -> u64 {
        let chosen = self.restricted.as_ref().and_then(|restricted| restricted.rkey.as_ref());
        chosen.map_or_else(|| self.key().0.into(), |chosen| chosen.0.get())
    }

    /// Has `change` look at its record, while nothing else ends or changes the region.
    pub(super) fn while_registered(
        &self,
        change: impl FnOnce(&KeyRecord) -> Result<()>,
    ) -> Result<()> {
        let (_, registration) = &*self.state.lock();
        require(registration.memory.is_some(), Errno::INVAL)?;
        change(&registration.record)
    }

    fn require_free(&self, Registration { record, hca, .. }: &Registration) -> Result<()> {
        require_unused(self.children.taken() as usize, "derived region")?;
        let is_attached = hca.attachments.lock().contains_key(&record.key);
        demand!(!is_attached, Errno::BUSY, "the region is attached to a QP")
    }

    /// Changes what is given and keeps the key. A range comes with its iova. On failure the region
    /// is as it was.
    pub fn change(
        &self,
        new_pd: Option<Arc<Pd>>,
        range: Option<((u64, u64), u64)>,
        access: Option<u32>,
    ) -> Result<()> {
        demand!(self.device_memory.is_none(), Errno::OPNOTSUPP, "the region is of device memory")?;
        demand!(self.restricted.is_none(), Errno::INVAL, "softhcadv_reg_mr made the region")?;
        let (pd, registration) = &mut *self.state.lock();
        self.require_free(registration)?;
        let (hca, mut record) = (pd.context.hca.clone(), registration.record);
        demand!(
            new_pd.as_ref().is_none_or(|new| Arc::ptr_eq(&new.context, &pd.context)),
            Errno::INVAL,
            "the new PD belongs to another context"
        )?;
        record.pd = new_pd.as_ref().unwrap_or(pd).id;
        record.access = access.map_or(Ok(record.access), check_access)?;
        if let Some(((addr, len), iova)) = range {
            (record.addr, record.iova, record.len) = (addr, iova, len);
        }
        require(registration.memory.is_some(), Errno::INVAL)?;
        check_record(&hca, &mut record)?;
        registration.withdraw()?;
        registration.record = record;
        registration.publish();
        new_pd.into_iter().for_each(|new| *pd = new);
        Ok(())
    }

    /// For `--check`, before the program deregisters it.
    pub fn check_idle(&self) {
        let (_, Registration { record, hca, .. }) = &*self.state.lock();
        let (objects, diag) = (&hca.runtime.objects, hca.diagnostics());
        let work = |number| objects.get(number)?.work_on(record.key);
        if diag.is_checking()
            && let Some(work) = objects.numbers().into_iter().find_map(work)
        {
            diag.report(format_args!("{record} is deregistered while {work} is outstanding"));
        }
    }

    pub fn close(&self) -> Result<()> {
        let (_, registration) = &mut *self.state.lock();
        self.require_free(registration).and_then(|()| registration.end())
    }
}

/// `ibv_advise_mr`. The work is always done at once, but only a `flush` reports missing pages.
pub fn advise(pd: &Pd, advice: u32, flush: bool, list: &[Sge]) -> Result<()> {
    require(advice <= IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, Errno::OPNOTSUPP)?;
    let writing = advice == IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    let range_of = |sge: &Sge| -> Result<Range<usize>> {
        let region = pd.context.hca.keys().find(sge.lkey).ok_or(Errno::FAULT)?;
        let needed = Access::ON_DEMAND | Access::LOCAL_READ;
        demand!(region.access.contains(needed), Errno::INVAL, "{region} is not on demand")?;
        demand!(
            region.pd == pd.id && (!writing || region.access.contains(Access::LOCAL_WRITE)),
            Errno::PERM,
            "{region} is in another PD, or may not be written"
        )?;
        let addr = region.address_of(sge.addr, sge.length.into()).ok_or(Errno::FAULT)? as usize;
        Ok(addr..addr + sge.length as usize)
    };
    for range in list.iter().map(range_of).collect::<Result<Vec<_>>>()? {
        let faults = advice != IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT && !range.is_empty();
        require(!faults || maps::fault_in(range, writing).is_ok() || !flush, Errno::FAULT)?;
    }
    Ok(())
}
