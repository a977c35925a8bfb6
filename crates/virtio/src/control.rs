//! The config space, and the commands of the control queue.
//!
//! A chain has a byte with the command's number and then its request, to be read, and a status byte
//! and then its reply, to be written.

use crate::{AhAttributes, ModifyQp, QpAttributes, QpCap};
pub use softhca_control::command::{DeviceConfig, PortConfig};
use softhca_types::{Gid, Plain, plain};

pub const GOOD: u8 = 0;
pub const FAILED: u8 = 1;
/// `ConfigSpace::extensions` of a device that has the commands from 64 to 69.
pub const EXTENSIONS: u8 = 1;

pub const NOTIFY_SOLICITED: u32 = 1;
/// The draft specification has 2 for this, which is taken too.
pub const NOTIFY_ANY: u32 = 4;

pub const QP_GSI: u8 = 1;

pub trait Command: Plain {
    const NUMBER: u8;
    type Reply: Plain;
}

macro_rules! commands {
    ($($number:literal: $request:ty => $reply:ty,)*) => {$(
        impl Command for $request {
            const NUMBER: u8 = $number;
            type Reply = $reply;
        }
    )*};
}

commands! {
    0: QueryDevice => DeviceConfig,
    1: QueryPort => PortConfig,
    2: CreateCq => u32,
    3: DestroyCq => (),
    4: CreatePd => u32,
    5: DestroyPd => (),
    6: GetDmaMr => NewMr,
    7: AllocMr => NewMr,
    8: MapMrSg => u32,
    9: RegUserMr => NewMr,
    10: DeregMr => (),
    11: CreateQp => NewQp,
    12: ModifyQp => (),
    13: QueryQp => QpAttributes,
    14: DestroyQp => (),
    15: QueryPkey => u16,
    16: AddGid => (),
    17: DelGid => (),
    18: ReqNotifyCq => (),
    64: QueryConfig => ConfigSpace,
    65: QueryError => Refusal,
    66: QueryGid => Gid,
    67: CreateAh => u32,
    68: DestroyAh => (),
    69: NextEvent => Event,
}

plain! {
    struct ConfigSpace {
        phys_port_cnt: u32,
        padding: u32,
        sys_image_guid: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        more_padding: u32,
        max_mr_size: u64,
        page_size_cap: u64,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: u64,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        atomic_cap: u32,
        max_mw: u32,
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_ah: u32,
        max_fast_reg_page_list_len: u32,
        max_pi_fast_reg_page_list_len: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        /// The first of the example's reserved bytes.
        extensions: u8,
        reserved: [u8; 68],
    }

    struct QueryDevice {}
    struct QueryPort {}
    struct CreateCq { cqe: u32 }
    struct DestroyCq { cqn: u32 }
    struct CreatePd {}
    struct DestroyPd { pdn: u32 }

    /// A region of all the guest's memory, by physical address.
    struct GetDmaMr { pdn: u32, access: u32 }
    /// A region that has no memory until `MapMrSg`.
    struct AllocMr { pdn: u32, access: u32, max_num_sg: u32 }
    /// `pages` is the physical address of the page list.
    struct MapMrSg { mrn: u32, npages: u32, start: u64, length: u64, pages: u64 }
    /// The page list follows.
    struct RegUserMr { pdn: u32, access: u32, virt_addr: u64, length: u64, npages: u32, padding: u32 }
    struct NewMr { mrn: u32, lkey: u32, rkey: u32 }
    struct DeregMr { mrn: u32 }

    struct CreateQp {
        pdn: u32,
        /// `QP_GSI`, or an `ibv_qp_type`.
        qp_type: u8,
        sq_sig_all: u8,
        padding: u16,
        max_send_wr: u32,
        max_send_sge: u32,
        send_cqn: u32,
        max_recv_wr: u32,
        max_recv_sge: u32,
        recv_cqn: u32,
        max_inline_data: u32,
    }
    /// `qpn` is the handle. `number` is what peers use, and is left out if there is no room for it.
    struct NewQp { qpn: u32, number: u32 }
    struct QueryQp { qpn: u32, attr_mask: u32 }
    struct DestroyQp { qpn: u32 }

    struct QueryPkey {}
    struct AddGid { gid: Gid, gid_type: u32, index: u16, padding: u16, port: u32 }
    struct DelGid { index: u16, padding: u16, port: u32 }
    struct ReqNotifyCq { cqn: u32, flags: u32 }

    /// For a carrier that has a config space of its own.
    struct QueryConfig {}
    /// Asks why the last command that failed did so.
    struct QueryError {}
    /// The reason is UTF-8, padded with zeros.
    struct Refusal { errno: u32, reason: [u8; 252] }
    /// An empty entry is zero.
    struct QueryGid { index: u32 }
    struct CreateAh { pdn: u32, attributes: AhAttributes }
    struct DestroyAh { ahn: u32 }
    /// The device keeps the chain until there is an event.
    struct NextEvent {}
    /// An `ibv_event_type`, and the handle of its CQ or QP, or its port.
    struct Event { kind: u32, handle: u32 }
}

impl CreateQp {
    pub fn cap(&self) -> QpCap {
        let CreateQp { max_send_wr, max_send_sge, max_recv_wr, max_recv_sge, .. } = *self;
        let max_inline_data = self.max_inline_data;
        QpCap { max_send_wr, max_send_sge, max_recv_wr, max_recv_sge, max_inline_data }
    }
}

const _: () = assert!(size_of::<ConfigSpace>() == 208 && size_of::<CreateQp>() == 36);
