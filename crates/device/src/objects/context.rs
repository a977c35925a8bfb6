//! An open device.

use super::aliases::HeldAlias;
use super::census::Counted;
use super::hca::Hca;
use super::notify::NotifyTable;
use crate::fabric::Port;
use parking_lot::Mutex;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::command::{PortReply, QueryDevice};
use softhca_core::{Backing, Events};
use softhca_os::event_pipe::EventPipe;
use softhca_shm::Alias;
use softhca_shm::device_stats::Resource;
use softhca_types::limits::{
    MAX_CQ, MAX_DEVICE_MEMORY, MAX_MULTICAST_GROUPS, MAX_MULTICAST_MEMBERS, MAX_MW, MAX_SRQ,
};
use softhca_types::{Result, require};
use std::collections::BTreeMap;
use std::sync::Arc;

pub struct Context {
    pub hca: Arc<Hca>,
    pub port: Arc<Port>,
    pub notify: NotifyTable,
    /// From `allocate`, by address.
    allocations: Mutex<BTreeMap<usize, Arc<Backing>>>,
    /// By which importers of its jobs see that it is open.
    token: Mutex<Option<(u64, HeldAlias)>>,
    _counted: Counted,
}

/// The number of completion vectors: one for each CPU.
pub fn completion_vectors() -> u32 {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as u32
}

impl Context {
    /// Opens one of the fabric's devices. `async_pipe` takes its asynchronous events.
    pub fn open(hca: Arc<Hca>, device: u32, async_pipe: EventPipe) -> Result<Arc<Context>> {
        let (port, (notify, allocations, token)) =
            (Port::open(&hca.fabric, device, async_pipe)?, Default::default());
        let _counted = Counted::new(&port, Resource::Context);
        Ok(Arc::new(Context { hca, port, notify, allocations, token, _counted }))
    }

    /// Call it when the context's objects are gone.
    pub fn close(&self) {
        self.notify.clear();
        self.allocations.lock().clear();
        *self.token.lock() = None;
        self.port.close();
    }

    pub(super) fn token(&self) -> Result<u64> {
        let (mut token, new) = (self.token.lock(), softhca_os::random());
        if token.is_none() {
            *token = Some((new, self.hca.aliases.hold(Alias::of_context(new), None)?));
        }
        Ok(token.as_ref().map_or(new, |token| token.0))
    }

    /// The asynchronous events of a new object.
    pub(super) fn events(&self) -> Events {
        Events::asynchronous(self.port.async_pipe.clone())
    }

    pub fn describe_port(&self, port: u8) -> Result<ibv_port_attr> {
        let PortReply { config, lid, .. } = self.port.query(port)?;
        let is_efa = self.hca.model().is_efa();
        Ok(ibv_port_attr {
            state: config.state,
            max_mtu: config.max_mtu,
            active_mtu: config.active_mtu,
            gid_tbl_len: config.gid_tbl_len as i32,
            port_cap_flags: config.port_cap_flags,
            max_msg_sz: config.max_msg_sz,
            bad_pkey_cntr: config.bad_pkey_cntr,
            qkey_viol_cntr: config.qkey_viol_cntr,
            pkey_tbl_len: config.pkey_tbl_len,
            lid,
            max_vl_num: 1,
            active_width: config.active_width,
            active_speed: config.active_speed as u8,
            phys_state: config.phys_state,
            link_layer: if is_efa { IBV_LINK_LAYER_UNSPECIFIED } else { IBV_LINK_LAYER_ETHERNET }
                as u8,
            ..Default::default()
        })
    }

    pub fn describe(&self) -> Result<ibv_device_attr_ex> {
        let reply = self.hca.service().call(&QueryDevice { device: self.port.device })?;
        let (config, guid) = (reply.config, u64::from_ne_bytes(reply.node_guid));
        let version = env!("CARGO_PKG_VERSION").as_bytes();
        let limits = self.hca.model().limits();
        let common = ibv_device_attr {
            fw_ver: std::array::from_fn(|at| version.get(at).map_or(0, |&byte| byte as _)),
            node_guid: guid,
            sys_image_guid: guid,
            max_mr_size: config.max_mr_size,
            page_size_cap: config.page_size_cap,
            vendor_id: limits.vendor_id,
            vendor_part_id: limits.part_id,
            hw_ver: config.hw_ver,
            max_qp: limits.max_qp as i32,
            max_qp_wr: config.max_qp_wr as i32,
            device_cap_flags: config.device_cap_flags as u32,
            max_sge: config.max_send_sge.min(config.max_recv_sge) as i32,
            max_sge_rd: config.max_sge_rd as i32,
            max_cq: MAX_CQ as i32,
            max_cqe: config.max_cqe as i32,
            max_mr: config.max_mr as i32,
            max_pd: config.max_pd as i32,
            max_qp_rd_atom: config.max_qp_rd_atom as i32,
            max_res_rd_atom: (config.max_qp_rd_atom * limits.max_qp) as i32,
            max_qp_init_rd_atom: config.max_qp_init_rd_atom as i32,
            max_ah: config.max_ah as i32,
            max_pkeys: limits.pkeys as u16,
            local_ca_ack_delay: config.local_ca_ack_delay,
            phys_port_cnt: 1,
            ..Default::default()
        };
        if self.hca.model().is_efa() {
            let (orig_attr, phys_port_cnt_ex) = (common, 1);
            return Ok(ibv_device_attr_ex { orig_attr, phys_port_cnt_ex, ..Default::default() });
        }
        let members = MAX_MULTICAST_MEMBERS as i32;
        let orig_attr = ibv_device_attr {
            // Atomics are global in fact, but UCX uses them only if they are reported so.
            atomic_cap: IBV_ATOMIC_HCA,
            max_mw: MAX_MW as i32,
            max_mcast_grp: MAX_MULTICAST_GROUPS as i32,
            max_mcast_qp_attach: members,
            max_total_mcast_qp_attach: MAX_MULTICAST_GROUPS as i32 * members,
            max_srq: MAX_SRQ as i32,
            max_srq_wr: config.max_qp_wr as i32,
            max_srq_sge: config.max_recv_sge as i32,
            ..common
        };
        let ud = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
        let uc = ud | IBV_ODP_SUPPORT_WRITE;
        let rc = uc
            | IBV_ODP_SUPPORT_READ
            | IBV_ODP_SUPPORT_ATOMIC
            | IBV_ODP_SUPPORT_FLUSH
            | IBV_ODP_SUPPORT_ATOMIC_WRITE;
        Ok(ibv_device_attr_ex {
            orig_attr,
            odp_caps: ibv_odp_caps {
                general_caps: (IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT).into(),
                per_transport_caps: ibv_odp_caps__bindgen_ty_1 {
                    rc_odp_caps: rc,
                    uc_odp_caps: uc,
                    ud_odp_caps: ud,
                },
            },
            xrc_odp_caps: rc & !IBV_ODP_SUPPORT_RECV,
            completion_timestamp_mask: u64::MAX,
            // In kHz: a tick is a nanosecond.
            hca_core_clock: 1_000_000,
            device_cap_flags_ex: config.device_cap_flags,
            max_dm_size: MAX_DEVICE_MEMORY,
            phys_port_cnt_ex: 1,
            ..Default::default()
        })
    }

    /// Zeroed, page-aligned memory that peers always map. Returns its address.
    pub fn allocate(&self, size: usize) -> Result<usize> {
        let backing = self.hca.memory.allocate(size)?;
        let start = backing.range.start;
        self.allocations.lock().insert(start, backing);
        Ok(start)
    }

    /// Memory that is still registered is refused, or with `deferring` freed with its last region.
    pub fn free(&self, start: usize, deferring: bool) -> Result<()> {
        let mut allocations = self.allocations.lock();
        require(
            Arc::strong_count(allocations.get(&start).ok_or(Errno::INVAL)?) == 1 || deferring,
            Errno::BUSY,
        )?;
        allocations.remove(&start);
        Ok(())
    }
}
