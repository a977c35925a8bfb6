//! Memory regions, memory windows and device memory.

use super::context::Context;
use super::domain::Pd;
use super::node::Node;
use super::table::Share;
use crate::debug::reason::{demand, in_range, only_bits};
use crate::debug::{self, tell};
use crate::memory::explain::access_names;
use crate::memory::keys::{KeyRecord, kind};
use crate::memory::pages::{self, Backed, Backing};
use crate::sys::{Errno, Result, page_size, require};
use parking_lot::Mutex;
use softhca_abi::*;
use softhca_control::cards::Way;
use softhca_control::debug::log::Level;
use softhca_control::limits::{MAX_DEVICE_MEMORY, MAX_MR, MAX_MW};
use std::ops::Range;
use std::sync::Arc;
use zerocopy::FromZeros;

const WRITES: u32 = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
const KNOWN: u32 = 2 * IBV_ACCESS_FLUSH_PERSISTENT - 1;
/// Hints such as relaxed ordering, which a device may ignore.
const OPTIONAL: u32 = 0x3ff << 20;

/// Checks a registration's flags, and returns those of its key.
fn check_access(access: u32) -> Result<u32> {
    let access = access & !OPTIONAL;
    only_bits("access", access, KNOWN, Errno::INVAL)?;
    demand!(
        access & WRITES == 0 || access & IBV_ACCESS_LOCAL_WRITE != 0,
        Errno::INVAL,
        "{} also needs IBV_ACCESS_LOCAL_WRITE",
        access_names(access & WRITES)
    )?;
    demand!(
        access & IBV_ACCESS_FLUSH_PERSISTENT == 0,
        Errno::OPNOTSUPP,
        "no memory is persistent"
    )?;
    Ok(access | kind::LOCAL_READ)
}

/// A key, and the shared memory behind it.
pub struct Registration {
    pub record: KeyRecord,
    backing: Backed,
}

impl Registration {
    /// Checks the record's memory and finds its backing. Nothing is published yet.
    pub fn prepare(node: &Node, mut record: KeyRecord) -> Result<Registration> {
        let (end, wraps) = record.addr.overflowing_add(record.len);
        let wraps = wraps || record.iova.checked_add(record.len.saturating_sub(1)).is_none();
        demand!(!wraps, Errno::INVAL, "{record} runs past the end of the address space")?;
        let backing = match record.access & (IBV_ACCESS_ON_DEMAND | kind::NULL) {
            0 => {
                let writable = record.access & (WRITES | IBV_ACCESS_MW_BIND | kind::NOTIFY) != 0;
                node.pages.prepare(record.addr as usize..end as usize, writable)?
            }
            kind::NULL => Err(Way::NULL),
            _ => Err(Way::ON_DEMAND),
        };
        (record.backing, record.backing_seal) =
            backing.as_ref().map_or((0, 0), |backing| backing.reference);
        Ok(Registration { record, backing })
    }

    pub fn new(node: &Node, record: KeyRecord) -> Result<Registration> {
        let mut registration = Registration::prepare(node, record)?;
        registration.record.key = node.keys.reserve()?;
        node.keys.publish_region(&registration.record, &registration.backing);
        let record = registration.record;
        let way = registration
            .backing
            .as_ref()
            .map_or_else(|why| format!("copied: {why}"), |_| "mapped".into());
        tell(
            Level::Debug,
            format_args!(
                "{record}: registered in PD {} with key {:#x}, {way}",
                record.pd, record.key
            ),
        );
        Ok(registration)
    }

    /// When this returns, nobody touches the memory through the key again.
    pub fn end(&mut self, node: &Node) -> Result<()> {
        node.keys.withdraw(self.record.key)?;
        node.peers.grace().wait();
        node.keys.release(self.record.key);
        tell(Level::Debug, format_args!("{}: deregistered", self.record));
        self.backing = Err(Way::NULL);
        Ok(())
    }
}

pub struct Mr {
    state: Mutex<(Arc<Pd>, Registration)>,
    device_memory: Option<Arc<DeviceMemory>>,
    _share: Share,
}

impl Mr {
    fn with_record(pd: Arc<Pd>, (addr, len): (u64, u64), iova: u64, access: u32) -> Result<Mr> {
        let node = &pd.context.node;
        let share = node.quotas.mrs.take(MAX_MR)?;
        let iova = if access & IBV_ACCESS_ZERO_BASED != 0 { 0 } else { iova };
        let registration = Registration::new(
            node,
            KeyRecord { pd: pd.id, access, iova, len, addr, ..KeyRecord::new_zeroed() },
        )?;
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
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
        Mr::with_record(pd, (0, u64::MAX), 0, kind::NULL | kind::LOCAL_READ | access)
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

    pub fn key(&self) -> u32 {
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
        let (node, mut record) = (pd.context.node.clone(), registration.record);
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
        if record.access & IBV_ACCESS_ZERO_BASED != 0 {
            record.iova = 0;
        }
        let changed = Registration::prepare(&node, record)?;
        node.keys.withdraw(record.key)?;
        node.keys.publish_region(&changed.record, &changed.backing);
        node.peers.grace().wait();
        *registration = changed;
        new_pd.into_iter().for_each(|new| *pd = new);
        Ok(())
    }

    /// For `--check`, before the program deregisters it.
    pub fn check_idle(&self) {
        if debug::is_checking() {
            let (pd, Registration { record, .. }) = &*self.state.lock();
            let objects = &pd.context.node.objects;
            let work = |number| objects.get(number)?.work_on(record.key);
            if let Some(work) = objects.numbers().into_iter().find_map(work) {
                debug::hazard(format_args!("{record} is deregistered while {work} is outstanding"));
            }
        }
    }

    pub fn close(&self) -> Result<()> {
        let (pd, registration) = &mut *self.state.lock();
        registration.end(&pd.context.node)
    }
}

/// `ibv_advise_mr`. The work is always done at once, but only a `flush` reports missing pages.
pub fn prefetch(pd: &Pd, advice: u32, flush: bool, list: &[ibv_sge]) -> Result<()> {
    require(advice <= IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, Errno::OPNOTSUPP)?;
    let writing = advice == IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    let range_of = |sge: &ibv_sge| -> Result<Range<usize>> {
        let region = pd.context.node.keys.find(sge.lkey).ok_or(Errno::FAULT)?;
        let needed = IBV_ACCESS_ON_DEMAND | kind::LOCAL_READ;
        demand!(region.access & needed == needed, Errno::INVAL, "{region} is not on demand")?;
        demand!(
            region.pd == pd.id && (!writing || region.access & IBV_ACCESS_LOCAL_WRITE != 0),
            Errno::PERM,
            "{region} is in another PD, or may not be written"
        )?;
        let addr = region.address_of(sge.addr, sge.length.into()).ok_or(Errno::FAULT)? as usize;
        Ok(addr..addr + sge.length as usize)
    };
    for range in list.iter().map(range_of).collect::<Result<Vec<_>>>()? {
        let faults = advice != IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT && !range.is_empty();
        require(!faults || pages::fault_in(range, writing).is_ok() || !flush, Errno::FAULT)?;
    }
    Ok(())
}

pub struct Mw {
    /// The first of its keys.
    pub key: u32,
    pd: Arc<Pd>,
    _share: Share,
}

impl Mw {
    pub fn new(pd: Arc<Pd>, kind: ibv_mw_type) -> Result<Mw> {
        in_range("the type", kind, IBV_MW_TYPE_1..=IBV_MW_TYPE_2)?;
        let node = &pd.context.node;
        let share = node.quotas.mws.take(MAX_MW)?;
        Ok(Mw { key: node.keys.add_window(pd.id, kind == IBV_MW_TYPE_2)?, pd, _share: share })
    }

    pub fn close(&self) {
        let node = &self.pd.context.node;
        node.keys.remove_window(self.key);
        node.peers.grace().wait();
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
        let mut used = context.node.device_memory_used.lock();
        demand!(
            *used + len as u64 <= MAX_DEVICE_MEMORY,
            Errno::NOMEM,
            "{used} of the {MAX_DEVICE_MEMORY} bytes are taken"
        )?;
        let backing = context.node.pages.allocate(len)?;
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
        inside.then(|| self.backing.start + offset as usize).ok_or(Errno::FAULT)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        *self.context.node.device_memory_used.lock() -= self.len as u64;
    }
}
