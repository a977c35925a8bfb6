//! The control commands.
//!
//! A request is a `u32` command number followed by that command's struct. A reply is a `u32` errno
//! followed, if it is 0, by the reply struct. Both are one message, in native byte order.

use softhca_types::limits::{GID_TABLE_LEN, MAX_MULTICAST_MEMBERS, RECORD_WORDS};
use softhca_types::{COUNTER_NAMES, Gid, JobId, Plain, Qpn, plain};

pub trait Command: Plain {
    const NUMBER: u32;
    type Reply: Plain;
}

/// No request or reply is longer.
pub const MAX_MESSAGE_LEN: usize = 2048;

/// The `device` of `SwitchPorts` and `LimitMtu` that stands for each of them.
pub const ALL_DEVICES: u32 = u32::MAX;

macro_rules! commands {
    ($($number:literal: $request:ty => $reply:ty,)*) => {$(
        impl Command for $request {
            const NUMBER: u32 = $number;
            type Reply = $reply;
        }
    )*};
}

// Numbers below 64 belong to DPDK's vhost_user_rdma example.
commands! {
    0: QueryDevice => DeviceReply,
    1: QueryPort => PortReply,
    64: Hello => Hello,
    65: Join => Joined,
    66: FindProcess => (),
    67: QueryGids => GidTable,
    68: OpenXrcd => XrcdId,
    69: CloseXrcd => (),
    70: HoldQp => (),
    71: ReleaseQp => (),
    72: SetMembership => (),
    73: QueryGroup => Group,
    74: QuerySharedQp => SharedQp,
    75: SharedQp => (),
    76: NotifyHolders => (),
    77: OpenPort => PortSocket,
    78: ConfMtu => (),
    79: QueryStatus => Status,
    80: SwitchPorts => (),
    81: LimitMtu => (),
    82: HoldPipe => (),
    83: FindResponder => FindProcess,
    84: AddTag => (),
    85: QueryTraffic => Traffic,
    86: WatchCounters => (),
    87: ServeNetlink => (),
    88: NameQp => (),
    89: FindQp => FoundQp,
    90: MirrorDevice => (),
}

plain! {
    /// The first exchange on a connection. Its number and layout never change.
    struct Hello { version: u32 }

    struct QueryDevice { device: u32 }

    /// The reply of DPDK's example.
    struct DeviceConfig {
        device_cap_flags: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        hw_ver: u32,
        max_qp_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_sge_rd: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_ah: u32,
        local_ca_ack_delay: u8,
        padding: [u8; 3],
        reserved: [u32; 14],
    }

    struct DeviceReply { config: DeviceConfig, node_guid: [u8; 8] }

    struct QueryPort { device: u32, port: u32 }

    /// The reply of DPDK's example. States, MTUs, widths and speeds are InfiniBand codes.
    #[repr(packed)]
    struct PortConfig {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        phys_mtu: u32,
        gid_tbl_len: u32,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        active_speed: u16,
        active_width: u8,
        phys_state: u8,
        reserved: [u32; 32],
    }

    struct History {
        /// How often the port has come up or gone down. It starts down.
        link_changes: u32,
        gid_changes: u32,
        removed: u32,
    }

    struct PortReply { config: PortConfig, lid: u16, history: History }

    /// Tells a device its interface's MTU, in bytes.
    struct ConfMtu { device: u32, mtu: u32 }

    /// Takes a device's port down, or lets it follow its interface again.
    struct SwitchPorts { device: u32, up: u32 }
    /// Keeps a device's active MTU at or below this.
    struct LimitMtu { device: u32, bytes: u32 }

    /// From now on the first device shows what a driver has heard from its virtio device.
    struct MirrorDevice { guid: [u8; 8], is_up: u32, active_mtu: u32, gids: [Gid; GID_TABLE_LEN] }

    /// Makes the caller's process part of a command whose traffic someone will ask about.
    struct AddTag { tag: u64 }
    /// Asks whether any process with the tag has moved data, and forgets the tag.
    struct QueryTraffic { tag: u64 }
    struct Traffic { has_moved: u32 }

    /// The reply carries the caller's own socket on the device's UDP port.
    struct OpenPort { device: u32 }
    struct PortSocket { interface: u32 }

    struct QueryStatus {}
    /// The bytes are those of the processes that have left. The others' are on their stats.
    struct Status { counters: [u64; COUNTER_NAMES.len()], devices: u32, processes: u32 }

    /// Brings the counters in sysfs up to date, and keeps them so while the caller's process lives.
    struct WatchCounters {}
    /// Carries a socket on which to answer NETLINK_RDMA. Its other end has the address `port`.
    struct ServeNetlink { port: u32 }

    struct QueryGids { device: u32 }

    /// Empty entries are zero.
    struct GidTable { gids: [Gid; GID_TABLE_LEN] }

    /// Makes the caller a process. The reply carries what `FindProcess`'s would, and then its
    /// inbox.
    struct Join {}

    /// The reply carries that process's segment, its wake-up eventfd and the way into its inbox.
    struct FindProcess { process: u32 }

    struct Joined {
        /// The top byte of the process's QP numbers.
        process: u32,
        devices: u32,
        /// Nonzero if the devices have UDP ports.
        networked: u32,
        /// Nonzero if they stand for EFA.
        efa: u32,
    }

    /// May carry the descriptor of the file that names the domain.
    struct OpenXrcd { open_flags: i32 }
    struct XrcdId { id: u32 }
    struct CloseXrcd { id: u32 }

    /// Takes a reference to an XRC receive QP, which outlives its creator while others hold it.
    struct HoldQp { qpn: Qpn, xrcd: u32, create: u32 }
    struct ReleaseQp { qpn: Qpn }
    struct QuerySharedQp { qpn: Qpn }
    /// An XRC receive QP's `ibv_qp_attr`, which the service keeps for its holders, and its QP
    /// context's record. The service writes that, as a holder could die halfway or meet another.
    struct SharedQp { qpn: Qpn, attributes: [u8; 144], record: [u8; 8 * RECORD_WORDS] }
    /// Has the holders of an XRC receive QP look at its state.
    struct NotifyHolders { qpn: Qpn }
    /// Asks which process answers an XRC receive QP's packets: the one that has held it longest.
    struct FindResponder { qpn: Qpn }

    /// Carries the writing end of a pipe, which the service keeps open while it has a reader.
    struct HoldPipe {}

    /// Gives one of the caller's RU QPs its name within a job, or takes that away.
    struct NameQp { device: u32, job: JobId, name: Qpn, qpn: Qpn, is_named: u32 }
    /// Gives ENOENT if the device that has `gid` has no RU QP that such a request would reach.
    struct FindQp { gid: Gid, job: JobId, name: Qpn }
    struct FoundQp { qpn: Qpn }

    struct SetMembership { group: Gid, qpn: Qpn, member: u32 }
    struct QueryGroup { group: Gid }
    struct Group { len: u32, qpns: [Qpn; MAX_MULTICAST_MEMBERS] }
}

const _: () = assert!(size_of::<DeviceConfig>() == 128 && size_of::<PortConfig>() == 170);
