//! Answers the questions of `rdma`, as Linux's drivers/infiniband/core/nldev.c does.

use super::message::{Attributes, Request};
use crate::device::Device;
use crate::fabric::Fabric;
use crate::processes::Process;
use crate::usage::Usage;
use rustix::io::{Errno, Result};
use softhca_abi::*;
use softhca_cm::{IdState, Summary};
use softhca_control::cm::abi::Address;
use softhca_control::fabric::DEVICE_PREFIX;
use softhca_shm::device_stats::Resource;
use softhca_shm::{QpContext, QpRecord, XRC_SRQ};
use softhca_types::limits::PORT;
use softhca_types::{QpType, Qpn, require};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

/// From <rdma/rdma_netlink.h>.
mod command {
    const NLDEV: u16 = 5 << 10;
    pub const GET: u16 = NLDEV | 1;
    pub const PORT_GET: u16 = NLDEV | 5;
    pub const SYS_GET: u16 = NLDEV | 6;
    pub const RES_GET: u16 = NLDEV | 9;
    pub const RES_QP_GET: u16 = NLDEV | 10;
    pub const RES_CM_ID_GET: u16 = NLDEV | 11;
    pub const STAT_GET: u16 = NLDEV | 17;
}

const DEV_INDEX: u16 = 1;
const DEV_NAME: u16 = 2;
const PORT_INDEX: u16 = 3;
const CAP_FLAGS: u16 = 4;
const FW_VERSION: u16 = 5;
const NODE_GUID: u16 = 6;
const SYS_IMAGE_GUID: u16 = 7;
const PORT_STATE: u16 = 12;
const PORT_PHYS_STATE: u16 = 13;
const DEV_NODE_TYPE: u16 = 14;
const RES_SUMMARY: [u16; 2] = [15, 16];
const RES_SUMMARY_ENTRY_NAME: u16 = 17;
const RES_SUMMARY_ENTRY_CURR: u16 = 18;
const RES_QP: [u16; 2] = [19, 20];
const RES_LQPN: u16 = 21;
const RES_RQPN: u16 = 22;
const RES_RQ_PSN: u16 = 23;
const RES_SQ_PSN: u16 = 24;
const RES_TYPE: u16 = 26;
const RES_STATE: u16 = 27;
const RES_PID: u16 = 28;
const RES_CM_ID: [u16; 2] = [30, 31];
const RES_PS: u16 = 32;
const RES_SRC_ADDR: u16 = 33;
const RES_DST_ADDR: u16 = 34;
const NDEV_INDEX: u16 = 50;
const NDEV_NAME: u16 = 51;
const RES_PDN: u16 = 60;
const RES_CM_IDN: u16 = 63;
const SYS_NETNS_MODE: u16 = 66;
const DEV_PROTOCOL: u16 = 67;
const STAT_RES: u16 = 75;
const STAT_HWCOUNTERS: [u16; 2] = [80, 81];
const STAT_HWCOUNTER_ENTRY_NAME: u16 = 82;
const STAT_HWCOUNTER_ENTRY_VALUE: u16 = 83;

/// A device that a request is about.
struct Subject<'a> {
    fabric: &'a Fabric,
    index: u32,
    device: &'a Device,
}

impl Subject<'_> {
    fn handle(&self) -> Attributes {
        let name = format!("{DEVICE_PREFIX}{}", self.index);
        Attributes::default().put(DEV_INDEX, self.index).text(DEV_NAME, &name)
    }

    fn with_port(&self) -> Attributes {
        self.handle().put(PORT_INDEX, u32::from(PORT))
    }

    fn describe(&self) -> Vec<Attributes> {
        let (guid, is_efa) = (u64::from_be_bytes(self.device.guid), self.device.model.is_efa());
        let described = (self.with_port())
            .put(CAP_FLAGS, self.device.describe().config.device_cap_flags)
            .text(FW_VERSION, env!("CARGO_PKG_VERSION"))
            .put(NODE_GUID, guid)
            .put(SYS_IMAGE_GUID, guid)
            .put(DEV_NODE_TYPE, if is_efa { IBV_NODE_UNSPECIFIED } else { IBV_NODE_CA } as u8);
        vec![if is_efa { described } else { described.text(DEV_PROTOCOL, "roce") }]
    }

    fn describe_port(&self) -> Vec<Attributes> {
        let (port, name) =
            (self.device.describe_port(&Default::default()).config, &self.device.interface);
        let described = (self.with_port())
            .put(PORT_STATE, port.state as u8)
            .put(PORT_PHYS_STATE, port.phys_state);
        vec![match softhca_wire::interface::index(name) {
            Some(index) => described.put(NDEV_INDEX, index).text(NDEV_NAME, name),
            None => described,
        }]
    }

    fn usage(&self) -> Usage {
        Usage::of_each(&self.fabric.devices, &self.fabric.processes)
            .swap_remove(self.index as usize)
    }

    fn summarize(&self) -> Vec<Attributes> {
        let resources = self.usage().resources;
        let counts = [
            ("pd", resources[Resource::Pd as usize]),
            ("cq", resources[Resource::Cq as usize]),
            ("qp", self.qps().count() as u64),
            ("cm_id", self.cm_ids().count() as u64),
            ("mr", resources[Resource::Mr as usize]),
            ("ctx", resources[Resource::Context as usize]),
            ("srq", resources[Resource::Srq as usize]),
        ];
        let entry = |(name, count)| {
            Attributes::default()
                .text(RES_SUMMARY_ENTRY_NAME, name)
                .put(RES_SUMMARY_ENTRY_CURR, count)
        };
        vec![self.handle().table(RES_SUMMARY, counts.map(entry))]
    }

    fn list(&self, kinds: [u16; 2], entries: impl Iterator<Item = Attributes>) -> Vec<Attributes> {
        entries.map(|entry| self.handle().table(kinds, [entry])).collect()
    }

    fn qps(&self) -> impl Iterator<Item = Attributes> {
        self.fabric.processes.iter().flat_map(move |(id, process)| {
            let describe = move |(at, context)| self.qp(process, Qpn::new(id, at), &context);
            process.qp_contexts().filter_map(describe)
        })
    }

    fn qp(&self, process: &Process, qpn: Qpn, context: &QpContext) -> Option<Attributes> {
        let (facts, kind) = (context.stats.facts(), u32::from(context.stats.facts().kind));
        let exists = match kind {
            0 => false,
            // Others may hold it after its creator has gone.
            IBV_QPT_XRC_RECV => self.fabric.domains.has_qp(qpn),
            _ => !process.left && facts.kind != XRC_SRQ,
        };
        (exists && u32::from(facts.device) == self.index).then_some(())?;
        let state = if context.state().has_failed() { IBV_QPS_ERR as u8 } else { facts.state };
        let (record, pid): (QpRecord, _) =
            (context.record.last_written(), &process.header.process.pid);
        let unconnected = QpType::from_repr(facts.kind).filter(|kind| kind.is_unconnected());
        let (name, shown) = unconnected.map_or((qpn.0, kind), |kind| (facts.peer, kind.shown()));
        let mut entry = Attributes::default().put(RES_LQPN, name).put(RES_PID, pid.load(Relaxed));
        // A QP gets its port on the way to INIT, but `rdma` lists only those that have one.
        entry = entry.put(PORT_INDEX, u32::from(PORT));
        if let IBV_QPT_RC | IBV_QPT_UC = kind {
            entry = entry.put(RES_RQPN, facts.peer).put(RES_RQ_PSN, record.first_psn);
        }
        if kind != IBV_QPT_XRC_RECV {
            entry = entry.put(RES_PDN, record.pd);
        }
        Some(entry.put(RES_SQ_PSN, facts.sq_psn).put(RES_TYPE, shown as u8).put(RES_STATE, state))
    }

    fn cm_ids(&self) -> impl Iterator<Item = Attributes> {
        // A listener with no address listens on every device.
        let on_device = |id: &Summary| {
            id.device.map_or(id.state == IdState::Listen, |it| it == self.index as usize)
        };
        self.fabric.cm.summaries().filter(move |(_, id)| on_device(id)).map(|(pid, id)| {
            let mut entry = (Attributes::default().put(RES_CM_IDN, id.number).put(RES_PID, pid))
                .put(RES_PS, u32::from(id.space))
                .put(RES_STATE, id.state as u8)
                .put(PORT_INDEX, u32::from(PORT));
            if id.qpn.0 != 0 {
                entry = entry.put(RES_LQPN, id.qpn.0).put(RES_TYPE, id.qp_type as u8);
            }
            let addresses = [(RES_SRC_ADDR, id.source), (RES_DST_ADDR, id.destination)];
            addresses.into_iter().fold(entry, |entry, (kind, address)| match address {
                Some(address) => entry.put(kind, storage(address)),
                None => entry,
            })
        })
    }

    fn statistics(&self) -> Vec<Attributes> {
        let counters = self.fabric.sysfs.hw_counters(self.index as usize, &self.usage());
        let entry = |(name, count): (String, u64)| {
            let entry = Attributes::default().text(STAT_HWCOUNTER_ENTRY_NAME, &name);
            entry.put(STAT_HWCOUNTER_ENTRY_VALUE, count)
        };
        vec![self.with_port().table(STAT_HWCOUNTERS, counters.into_iter().map(entry))]
    }
}

/// As a `sockaddr_storage`.
fn storage(address: SocketAddr) -> [u8; 128] {
    let address = Address::from(Some(address));
    std::array::from_fn(|at| address.as_bytes().get(at).copied().unwrap_or(0))
}

/// The bodies of the messages that answer a request.
pub fn answer(fabric: &Fabric, request: &Request) -> Result<Vec<Attributes>> {
    let (kind, is_dump) = (request.header.kind, request.is_dump());
    let describe: fn(&Subject) -> Vec<Attributes> = match kind {
        // A fabric belongs to one network namespace, which the kernel calls exclusive mode.
        command::SYS_GET => return Ok(vec![Attributes::default().put(SYS_NETNS_MODE, 0u8)]),
        command::GET => |it| it.describe(),
        command::PORT_GET => |it| it.describe_port(),
        command::RES_GET => |it| it.summarize(),
        command::RES_QP_GET if is_dump => |it| it.list(RES_QP, it.qps()),
        command::RES_CM_ID_GET if is_dump => |it| it.list(RES_CM_ID, it.cm_ids()),
        command::STAT_GET if request.number(STAT_RES)?.is_none() => |it| it.statistics(),
        _ => return Err(Errno::OPNOTSUPP),
    };
    let (wanted, port) = (request.number(DEV_INDEX)?, request.number(PORT_INDEX)?);
    let is_for_all = is_dump && matches!(kind, command::GET | command::RES_GET);
    let subjects: Vec<_> = ((0..).zip(&fabric.devices))
        .filter(|(index, device)| {
            device.history.removed == 0 && (is_for_all || wanted == Some(*index))
        })
        .map(|(index, device)| Subject { fabric, index, device })
        .collect();
    require(is_for_all || !subjects.is_empty(), Errno::INVAL)?;
    require(port.is_none_or(|port| port == u32::from(PORT)), Errno::INVAL)?;
    Ok(subjects.iter().flat_map(describe).collect())
}
