//! Memory regions, memory windows and device memory.

use super::census::Counted;
use super::context::Context;
use super::domain::Pd;
use super::hca::Hca;
use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_core::{Backing, KeyRecord, Translation};
use softhca_os::maps;
use softhca_os::page_size;
use softhca_shm::device_stats::Resource;
use softhca_shm::stats::AccessMode;
use softhca_types::limits::{MAX_DEVICE_MEMORY, MAX_MR, MAX_MW};
use softhca_types::reason::{in_range, only_bits};
use softhca_types::{Access, Key, Result, Sge, Share, demand, require};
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
        let key = hca.keys().reserve()?;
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
    _share: (Share, Counted),
}

impl Mr {
    fn with_record(pd: Arc<Pd>, (addr, len): (u64, u64), iova: u64, access: Access) -> Result<Mr> {
        let counted = Counted::new(&pd.context.port, Resource::Mr);
        let share = (pd.context.hca.quotas.mrs.take(MAX_MR)?, counted);
        let record = KeyRecord { pd: pd.id, access, iova, len, addr, ..KeyRecord::new_zeroed() };
        let registration = Registration::new(pd.context.hca.clone(), record)?;
        Ok(Mr { state: Mutex::new((pd, registration)), device_memory: None, _share: share })
    }

    /// Address 0 and the greatest length, on demand, stand for the whole address space.
    pub fn new(pd: Arc<Pd>, addr: u64, len: u64, iova: u64, access: u32) -> Result<Mr> {
        demand!(len > 0, Errno::INVAL, "the length is 0")?;
        // Hardware translates whole pages.
        demand!(
            (addr ^ iova).is_multiple_of(page_size() as u64) || access & IBV_ACCESS_ZERO_BASED != 0,
            Errno::INVAL,
            "iova {iova:#x} and address {addr:#x} lie differently in their pages"
        )?;
        Mr::with_record(pd, (addr, len), iova, check_access(access)?)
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

    /// Changes what is given and keeps the key. On failure the region is as it was.
    pub fn change(
        &self,
        new_pd: Option<Arc<Pd>>,
        range: Option<(u64, u64)>,
        access: Option<u32>,
    ) -> Result<()> {
        demand!(self.device_memory.is_none(), Errno::OPNOTSUPP, "the region is of device memory")?;
        let (pd, registration) = &mut *self.state.lock();
        let (hca, mut record) = (pd.context.hca.clone(), registration.record);
        demand!(
            new_pd.as_ref().is_none_or(|new| Arc::ptr_eq(&new.context, &pd.context)),
            Errno::INVAL,
            "the new PD belongs to another context"
        )?;
        record.pd = new_pd.as_ref().unwrap_or(pd).id;
        record.access = access.map_or(Ok(record.access), check_access)?;
        if let Some((addr, len)) = range {
            (record.addr, record.iova, record.len) = (addr, addr, len);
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
        self.state.lock().1.end()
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

pub struct Mw {
    /// The first of its keys.
    pub key: Key,
    pd: Arc<Pd>,
    _share: Share,
}

impl Mw {
    pub fn new(pd: Arc<Pd>, kind: ibv_mw_type) -> Result<Mw> {
        in_range("the type", kind, IBV_MW_TYPE_1..=IBV_MW_TYPE_2)?;
        let hca = &pd.context.hca;
        let share = hca.quotas.mws.take(MAX_MW)?;
        Ok(Mw { key: hca.keys().add_window(pd.id, kind == IBV_MW_TYPE_2)?, pd, _share: share })
    }

    pub fn close(&self) {
        let hca = &self.pd.context.hca;
        hca.keys().remove_window(self.key);
        hca.fabric.grace_period().wait();
    }
}

/// Memory that the program reaches only by copying, and through zero-based regions.
pub struct DeviceMemory {
    context: Arc<Context>,
    backing: Arc<Backing>,
    len: usize,
}

impl DeviceMemory {
    pub fn new(context: Arc<Context>, len: usize, log_alignment: u32) -> Result<Arc<DeviceMemory>> {
        in_range("length", len as u64, 1..=MAX_DEVICE_MEMORY)?;
        in_range("log_align_req", log_alignment, 0..=page_size().ilog2())?;
        let mut used = context.hca.quotas.device_memory.lock();
        demand!(
            *used + len as u64 <= MAX_DEVICE_MEMORY,
            Errno::NOMEM,
            "{used} of the {MAX_DEVICE_MEMORY} bytes are taken"
        )?;
        let backing = context.hca.memory.allocate(len)?;
        *used += len as u64;
        drop(used);
        Ok(Arc::new(DeviceMemory { context, backing, len }))
    }

    /// The address for a copy, which hardware does in whole 32-bit words.
    pub fn locate_words(&self, offset: u64, len: usize) -> Result<usize> {
        demand!(
            (offset | len as u64).is_multiple_of(4),
            Errno::INVAL,
            "the offset and length must be multiples of 4"
        )?;
        self.locate(offset, len)
    }

    /// The address of a range that is inside it.
    fn locate(&self, offset: u64, len: usize) -> Result<usize> {
        let inside = (offset as usize).checked_add(len).is_some_and(|end| end <= self.len);
        inside.then(|| self.backing.range.start + offset as usize).ok_or(Errno::FAULT)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        *self.context.hca.quotas.device_memory.lock() -= self.len as u64;
    }
}
