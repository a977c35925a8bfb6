//! Protection domains, regions, address handles and CQs. Each pairs the device's object with what
//! this process keeps of it.

use crate::device::Device;
use crate::transport::{Pages, Shared};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_core::CompletionQueue;
use softhca_device::Context;
use softhca_types::limits::LID;
use softhca_types::reason::only_bits;
use softhca_types::{Address, Key, Result, demand, require};
use softhca_virtio::control::*;
use softhca_virtio::work::Completion;
use softhca_virtio::{MAX_CQ, PAGE, completion_queue};
use std::sync::Arc;
use zerocopy::{FromZeros, IntoBytes};

pub struct Pd {
    pub device: Arc<Device>,
    pub(crate) local: Arc<softhca_device::Pd>,
    pub handle: u32,
}

impl Pd {
    pub fn new(device: Arc<Device>, context: Arc<Context>) -> Result<Arc<Pd>> {
        let (local, handle) = (softhca_device::Pd::new(context)?, device.call(&CreatePd {})?);
        Ok(Arc::new(Pd { device, local, handle }))
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        let _ = self.device.call(&DestroyPd { pdn: self.handle });
    }
}

pub struct Mr {
    pub keys: NewMr,
    _pages: Pages,
    /// It keeps the pages as they are, whatever the program does to their addresses.
    _local: softhca_device::Mr,
    pd: Arc<Pd>,
}

impl Mr {
    /// `shared` finds the pages of one of our own HCA's regions in its file.
    pub fn new<'a>(
        pd: Arc<Pd>,
        (addr, length): (u64, u64),
        iova: u64,
        access: u32,
        shared: impl Fn(Key) -> Result<Shared<'a>>,
    ) -> Result<Mr> {
        const RIGHTS: u32 = 2 * IBV_ACCESS_REMOTE_ATOMIC - 1;
        const NOT_IN_ABI: u32 =
            IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_FLUSH_GLOBAL;
        let (device, most) = (&pd.device, pd.device.config.max_mr_size);
        only_bits("access", access, !NOT_IN_ABI, Errno::OPNOTSUPP)?;
        demand!(length <= most, Errno::INVAL, "a region has at most {most} bytes")?;
        let local = softhca_device::Mr::new(pd.local.clone(), addr, length, iova, access)?;
        let range = addr as usize..(addr + length) as usize;
        let pages = device.transport.clone().pin(range, &|| shared(local.key()))?;
        require(pages.list.len() as u64 == softhca_virtio::pages_in(iova, length), Errno::FAULT)?;
        let (pdn, access, npages) = (pd.handle, access & RIGHTS, pages.list.len() as u32);
        let request = RegUserMr { pdn, access, virt_addr: iova, length, npages, padding: 0 };
        let keys = device.call_with(&request, pages.list.as_bytes())?;
        Ok(Mr { keys, _pages: Pages { list: Vec::new(), ..pages }, _local: local, pd })
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        let _ = self.pd.device.call(&DeregMr { mrn: self.keys.mrn });
    }
}

pub(crate) fn check_address(attr: &ibv_ah_attr) -> Result<()> {
    let (is_valid, dlid) = (attr.is_global != 0 || attr.dlid == LID, attr.dlid);
    demand!(is_valid, Errno::INVAL, "the address has no GRH, and dlid {dlid} is not the port's LID")
}

pub struct Ah {
    handle: u32,
    pd: Arc<Pd>,
}

impl Ah {
    pub fn new(pd: Arc<Pd>, attr: &ibv_ah_attr) -> Result<Ah> {
        check_address(attr)?;
        let handle = pd.device.call(&CreateAh { pdn: pd.handle, attributes: (*attr).into() })?;
        Ok(Ah { handle, pd })
    }

    /// What a request carries through the send queue: only the handle, where `handle_in` finds it.
    pub fn address(&self) -> Address {
        Address { flow_label: self.handle, ..Address::new_zeroed() }
    }

    pub(crate) fn handle_in(address: &Address) -> u32 {
        address.flow_label
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        let _ = self.pd.device.call(&DestroyAh { ahn: self.handle });
    }
}

/// The device's CQ, which feeds one of our own HCA's.
pub struct Cq {
    device: Arc<Device>,
    pub(crate) context: Arc<Context>,
    pub(crate) local: Arc<CompletionQueue>,
    pub(crate) handle: u32,
}

impl Cq {
    pub fn new(device: Arc<Device>, local: &softhca_device::Cq) -> Result<Cq> {
        let (context, local) = (local.context.clone(), local.queue.clone());
        let settings = &local.settings;
        let is_plain = !settings.timestamps && !settings.ignore_overrun;
        demand!(is_plain, Errno::OPNOTSUPP, "the device has no timestamps, and heeds overruns")?;
        let handle = device.call(&CreateCq { cqe: settings.depth })?;
        require(handle < MAX_CQ, Errno::PROTO)?;
        let cq = Cq { device, context, local, handle };
        cq.device
            .prepare_ring(completion_queue(handle), size_of::<Completion>().next_power_of_two())?;
        *cq.device.cqs[handle as usize].lock() = Some(cq.local.clone());
        Ok(cq)
    }

    /// No event reaches it afterwards.
    pub fn close(&self) {
        *self.device.cqs[self.handle as usize].lock() = None;
    }

    /// Call it before each poll.
    #[inline(never)]
    pub fn feed(&self) {
        self.device.pump(self.handle);
    }

    pub fn arm(&self, solicited_only: bool) {
        if self.local.settings.channel.is_some() {
            self.feed();
            self.local.arm(solicited_only);
            self.device.arm(self.handle, solicited_only);
        }
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        self.close();
        let _ = self.device.call(&DestroyCq { cqn: self.handle });
    }
}

impl Device {
    pub fn describe(&self, own: ibv_device_attr) -> ibv_device_attr {
        let config = &self.config;
        macro_rules! with_limits {
            ($($field:ident)*) => {
                ibv_device_attr {
                    fw_ver: own.fw_ver,
                    node_guid: config.sys_image_guid,
                    page_size_cap: own.page_size_cap & !(PAGE - 1),
                    // The first two handles are not for programs.
                    max_qp: config.max_qp as i32 - 2,
                    max_sge: config.max_send_sge.min(config.max_recv_sge) as i32,
                    $($field: config.$field as _,)*
                    ..Default::default()
                }
            };
        }
        with_limits!(sys_image_guid max_mr_size vendor_id vendor_part_id hw_ver max_qp_wr
            device_cap_flags max_sge_rd max_cq max_cqe max_mr max_pd max_qp_rd_atom max_res_rd_atom
            max_qp_init_rd_atom atomic_cap max_ah max_pkeys local_ca_ack_delay phys_port_cnt)
    }
}
