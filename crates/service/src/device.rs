//! A device and its one port, as the service reports them.

use crate::interfaces::{self, GidEntry};
use crate::port::{Mad, Port};
use crate::processes::Counters;
use anyhow::{Context, Result, bail, ensure};
use softhca_abi::*;
use softhca_control::command::{DeviceConfig, DeviceReply, PortConfig, PortReply};
use softhca_control::command::{History, MirrorDevice};
use softhca_control::fabric::{DEVICES_FILE, EFA_LINE, short_hash};
use softhca_shm::device_stats::MAX_DEVICES;
use softhca_types::limits::{ACK_DELAY, GID_TABLE_LEN, MAX_CQE, MAX_MR, MAX_PD};
use softhca_types::{Counter, Envelope, Gid, Model, Qpn, gid_of, ip_of, mtu_bytes};
use softhca_wire::interface::{self, Link};
use softhca_wire::socket::Place;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use zerocopy::FromZeros;

const CAPABILITIES: u32 = IBV_DEVICE_BAD_PKEY_CNTR
    | IBV_DEVICE_BAD_QKEY_CNTR
    | IBV_DEVICE_CURR_QP_STATE_MOD
    | IBV_DEVICE_PORT_ACTIVE_EVENT
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_RC_RNR_NAK_GEN
    | IBV_DEVICE_MEM_WINDOW
    | IBV_DEVICE_MEM_WINDOW_TYPE_2B
    | IBV_DEVICE_MEM_MGT_EXTENSIONS
    | IBV_DEVICE_XRC;

// Four lanes of 25 Gb/s, and "link up", in InfiniBand's codes. The speed is nominal.
const WIDTH_4X: u8 = 2;
const SPEED_EDR: u16 = 32;
pub const RATE: &str = "100 Gb/sec (4X EDR)";
const LINK_UP: u8 = 5;
const LINK_DISABLED: u8 = 3;
/// What an interface's MTU must leave for headers, as the kernel reckons it.
const HEADER_ROOM: u32 = 96;

pub struct Device {
    pub model: Model,
    pub guid: [u8; 8],
    pub gids: [Option<GidEntry>; GID_TABLE_LEN],
    /// The default device has none.
    pub port: Option<Port>,
    /// The name of its interface, which for the default device is the loopback.
    pub interface: String,
    /// The interface's, in bytes.
    pub mtu: u32,
    pub history: History,
    has_carrier: bool,
    /// Whether it follows a virtio device, and no interface.
    is_mirror: bool,
    /// What `softhca port` has asked for.
    pub is_switched_off: bool,
    pub mtu_limit: u32,
}

/// Where the device of one line of the devices file listens.
fn place_of(line: &str, addresses: &[GidEntry]) -> Result<Place> {
    let (name, address) = match line.split_once(' ') {
        Some(("netdev", name)) => (name, None),
        Some(("addr", text)) => {
            let ip: IpAddr = text.parse()?;
            let gid = gid_of(ip);
            let owner =
                addresses.iter().find(|entry| entry.gid == gid).map(|entry| &*entry.interface);
            let name = owner.or(ip.is_loopback().then_some("lo"));
            (name.with_context(|| format!("no interface has the address {ip}"))?, Some(gid))
        }
        _ => bail!("{line:?} does not describe a device"),
    };
    let interface = interface::index(name).with_context(|| {
        format!("there is no interface {name}; `ip link` lists those that exist")
    })?;
    Ok(Place { address, interface })
}

impl Device {
    /// The devices of the fabric in `dir`.
    pub fn all_of(dir: &Path) -> Result<Vec<Device>> {
        let addresses = interfaces::addresses().context("cannot list the network interfaces")?;
        let lines = std::fs::read_to_string(dir.join(DEVICES_FILE)).unwrap_or_default();
        let (model, lines) = match lines.strip_prefix(EFA_LINE) {
            Some(rest) => (Model::Efa, rest),
            None => (Model::Softhca, &*lines),
        };
        ensure!(lines.lines().count() <= MAX_DEVICES, "a fabric has at most {MAX_DEVICES} devices");
        let open = |line: &str| {
            Port::open(
                place_of(line, &addresses)?,
                line.split_once(' ').map_or(line, |words| words.1),
            )
            .map(Some)
        };
        let mut ports = lines.lines().map(open).collect::<Result<Vec<_>>>()?;
        ports.resize_with(ports.len().max(1), || None);
        let new = |(index, port)| {
            let mut device = Device {
                model,
                guid: [0; 8],
                gids: [const { None }; _],
                port,
                interface: "lo".into(),
                mtu: u32::MAX,
                history: History::new_zeroed(),
                has_carrier: false,
                is_mirror: false,
                is_switched_off: false,
                mtu_limit: u32::MAX,
            };
            let link = device.link().context("cannot query the network interface")?;
            device.mtu = link.as_ref().map_or(device.mtu, |link| link.mtu);
            device.follow(link.as_ref(), &addresses);
            // The same for as long as the fabric's folder lasts, and different on another host.
            let host = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
            device.guid = short_hash((dir, index, host)).to_be_bytes();
            device.guid[0] = 0x02; // locally administered
            Ok(device)
        };
        ports.into_iter().enumerate().map(new).collect()
    }

    pub fn is_networked(&self) -> bool {
        self.port.is_some()
    }

    /// Whether an address handle for `gid` leads here.
    pub fn answers_to(&self, gid: Gid) -> bool {
        !self.is_networked() && ip_of(gid).is_loopback()
            || self.gids.iter().flatten().any(|entry| entry.gid == gid)
    }

    pub fn is_active(&self) -> bool {
        self.history.link_changes % 2 == 1
    }

    /// The largest `ibv_mtu` that fits the interface and the limit.
    pub fn active_mtu(&self) -> ibv_mtu {
        (IBV_MTU_256..=IBV_MTU_4096)
            .rfind(|&code| {
                mtu_bytes(code) <= self.mtu.saturating_sub(HEADER_ROOM).min(self.mtu_limit)
            })
            .unwrap_or(IBV_MTU_256)
    }

    /// The state of the device's interface, if it has one and that still exists.
    pub fn link(&self) -> rustix::io::Result<Option<Link>> {
        let port = self.port.as_ref().filter(|_| self.history.removed == 0);
        port.map_or(Ok(None), |port| interface::link(port.place.interface))
    }

    pub fn set_mtu(&mut self, mtu: u32) {
        self.mtu = mtu;
        let active = self.has_carrier && !self.is_switched_off && mtu >= 256 + HEADER_ROOM;
        self.history.link_changes += u32::from(active != self.is_active());
    }

    pub fn switch(&mut self, up: bool) {
        self.is_switched_off = !up;
        self.set_mtu(self.mtu);
    }

    /// Takes on the interface's carrier and addresses. A GID keeps its index for as long as it
    /// lasts.
    pub fn follow(&mut self, link: Option<&Link>, addresses: &[GidEntry]) {
        if self.is_mirror {
            return;
        }
        let mut wanted: Vec<GidEntry> = match (&self.port, link) {
            (None, _) => [GidEntry::new(Ipv4Addr::LOCALHOST.into(), "lo")]
                .iter()
                .chain(addresses)
                .cloned()
                .collect(),
            (Some(_), None) => Vec::new(),
            (Some(port), Some(link)) => match port.place.address {
                Some(gid)
                    if link.name == "lo" || addresses.iter().any(|entry| entry.gid == gid) =>
                {
                    vec![GidEntry { gid, interface: link.name.clone() }]
                }
                Some(_) => Vec::new(),
                None => {
                    addresses.iter().filter(|entry| entry.interface == link.name).cloned().collect()
                }
            },
        };
        link.into_iter().for_each(|link| self.interface.clone_from(&link.name));
        let (before, room) = (self.gids.clone(), self.model.limits().gids);
        for entry in &mut self.gids {
            entry.take_if(|entry| !wanted.contains(entry));
        }
        for entry in wanted.drain(..).map(Some) {
            if !self.gids.contains(&entry)
                && let Some(vacant) = self.gids[..room].iter_mut().find(|slot| slot.is_none())
            {
                *vacant = entry;
            }
        }
        self.history.gid_changes += u32::from(self.gids != before);
        self.history.removed |= u32::from(self.is_networked() && link.is_none());
        self.has_carrier = link.map_or(!self.is_networked(), |link| link.has_carrier);
        self.set_mtu(self.mtu);
    }

    pub fn mirror(&mut self, &MirrorDevice { guid, is_up, active_mtu, gids }: &MirrorDevice) {
        let entry = |gid: Gid| (gid != [0; 16]).then(|| GidEntry { gid, interface: "lo".into() });
        let before = std::mem::replace(&mut self.gids, gids.map(entry));
        self.history.gid_changes += u32::from(self.gids != before);
        (self.guid, self.has_carrier, self.mtu_limit, self.is_mirror) =
            (guid, is_up != 0, mtu_bytes(active_mtu), true);
        self.set_mtu(self.mtu);
    }

    pub fn send_mad(&self, mad: &Mad) {
        if let Some(port) = self.port.as_ref().filter(|_| !self.is_switched_off) {
            port.send_mad(mad);
        }
    }

    /// The management datagrams that have arrived. Everything else is counted and dropped, and
    /// unconnected senders are told what `find` knows.
    pub fn receive_mads(
        &mut self,
        counters: &mut Counters,
        find: impl Fn(&Envelope) -> Option<Qpn>,
    ) -> Vec<Mad> {
        let (port, find) = (self.port.as_mut(), (!self.is_switched_off).then_some(find));
        let mut mads = port.map_or_else(Vec::new, |port| port.receive_mads(counters, find));
        if self.is_switched_off {
            counters[Counter::Dropped as usize] += mads.drain(..).count() as u64;
        }
        mads
    }

    pub fn describe(&self) -> DeviceReply {
        let (limits, is_efa) = (self.model.limits(), self.model.is_efa());
        let config = DeviceConfig {
            device_cap_flags: if is_efa { 0 } else { CAPABILITIES.into() },
            max_mr_size: u64::MAX,
            page_size_cap: !(rustix::param::page_size() as u64 - 1),
            max_qp_wr: limits.max_send_wr,
            max_send_sge: limits.max_send_sge,
            max_recv_sge: limits.max_recv_sge,
            max_sge_rd: limits.max_sge_rd,
            max_cqe: MAX_CQE,
            max_mr: MAX_MR,
            max_pd: MAX_PD,
            max_qp_rd_atom: limits.max_rd_atomic,
            max_qp_init_rd_atom: limits.max_rd_atomic,
            max_ah: limits.max_ah,
            local_ca_ack_delay: ACK_DELAY,
            ..DeviceConfig::new_zeroed()
        };
        DeviceReply { config, node_guid: self.guid }
    }

    pub fn describe_port(&self, counters: &Counters) -> PortReply {
        let counter =
            |counter: Counter| u32::try_from(counters[counter as usize]).unwrap_or(u32::MAX);
        let (limits, is_efa) = (self.model.limits(), self.model.is_efa());
        let config = PortConfig {
            state: if self.is_active() { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            max_mtu: IBV_MTU_4096,
            active_mtu: self.active_mtu(),
            phys_mtu: if self.is_networked() { self.mtu } else { 4096 },
            gid_tbl_len: limits.gids as u32,
            port_cap_flags: if is_efa { 0 } else { IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS },
            max_msg_sz: limits.max_message,
            bad_pkey_cntr: counter(Counter::PkeyViolations),
            qkey_viol_cntr: counter(Counter::QkeyViolations),
            pkey_tbl_len: limits.pkeys as u16,
            active_speed: SPEED_EDR,
            active_width: WIDTH_4X,
            phys_state: if self.is_active() { LINK_UP } else { LINK_DISABLED },
            reserved: [0; 32],
        };
        PortReply { config, lid: limits.lid, history: self.history }
    }
}
