//! A device and its one port, as the service reports them.

use super::nodes::Violations;
use crate::environment::short_hash;
use anyhow::{Context, Result};
use softhca_abi::*;
use softhca_control::command::{DeviceConfig, DeviceReply, Gid, PortConfig, PortReply};
use softhca_control::limits::*;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use zerocopy::FromZeros;

const CAPABILITIES: u32 = IBV_DEVICE_BAD_PKEY_CNTR
    | IBV_DEVICE_BAD_QKEY_CNTR
    | IBV_DEVICE_CURR_QP_STATE_MOD
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_RC_RNR_NAK_GEN
    | IBV_DEVICE_MEM_WINDOW
    | IBV_DEVICE_MEM_WINDOW_TYPE_2B
    | IBV_DEVICE_MEM_MGT_EXTENSIONS
    | IBV_DEVICE_XRC;

// Four lanes of 25 Gb/s, and "link up", in InfiniBand's codes. The speed is nominal.
const WIDTH_4X: u8 = 2;
const SPEED_EDR: u16 = 32;
const LINK_UP: u8 = 5;

pub struct GidEntry {
    pub gid: Gid,
    pub interface: String,
}

impl GidEntry {
    fn new(address: IpAddr, interface: &str) -> GidEntry {
        let address = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        // An IPv4 alias is labelled "eth0:1".
        let interface = interface.split(':').next().unwrap_or(interface);
        GidEntry { gid: address.octets(), interface: interface.into() }
    }
}

pub struct Device {
    pub guid: [u8; 8],
    pub gids: [Option<GidEntry>; GID_TABLE_LEN],
}

impl Device {
    /// The default device: every local address, 127.0.0.1 first, and no network port.
    pub fn host_only(fabric: &Path) -> Result<Device> {
        let mut found = if_addrs::get_if_addrs().context("cannot list the network interfaces")?;
        found.retain(|interface| interface.ip() != Ipv4Addr::LOCALHOST);
        found.sort_by_key(|interface| interface.ip().is_ipv6());
        let mut entries = std::iter::once(GidEntry::new(Ipv4Addr::LOCALHOST.into(), "lo"))
            .chain(found.iter().map(|interface| GidEntry::new(interface.ip(), &interface.name)));
        let mut guid = short_hash(fabric).to_be_bytes();
        guid[0] = 0x02; // locally administered
        Ok(Device { guid, gids: std::array::from_fn(|_| entries.next()) })
    }

    pub fn describe(&self) -> DeviceReply {
        let config = DeviceConfig {
            device_cap_flags: CAPABILITIES.into(),
            max_mr_size: u64::MAX,
            page_size_cap: !(rustix::param::page_size() as u64 - 1),
            max_qp_wr: MAX_WR,
            max_send_sge: MAX_SGE,
            max_recv_sge: MAX_SGE,
            max_sge_rd: MAX_SGE,
            max_cqe: MAX_CQE,
            max_mr: MAX_MR,
            max_pd: MAX_PD,
            max_qp_rd_atom: MAX_RD_ATOMIC,
            max_qp_init_rd_atom: MAX_RD_ATOMIC,
            max_ah: MAX_AH,
            local_ca_ack_delay: 15,
            ..DeviceConfig::new_zeroed()
        };
        DeviceReply { config, node_guid: self.guid }
    }

    pub fn describe_port(&self, violations: Violations) -> PortReply {
        let config = PortConfig {
            state: IBV_PORT_ACTIVE,
            max_mtu: IBV_MTU_4096,
            active_mtu: IBV_MTU_4096,
            phys_mtu: 4096,
            gid_tbl_len: GID_TABLE_LEN as u32,
            port_cap_flags: IBV_PORT_IP_BASED_GIDS,
            max_msg_sz: MAX_MESSAGE,
            bad_pkey_cntr: violations.pkey,
            qkey_viol_cntr: violations.qkey,
            pkey_tbl_len: PKEYS.len() as u16,
            active_speed: SPEED_EDR,
            active_width: WIDTH_4X,
            phys_state: LINK_UP,
            reserved: [0; 32],
        };
        PortReply { config, lid: LID }
    }
}
