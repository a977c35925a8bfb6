//! The commands that librdmacm writes to /dev/infiniband/rdma_cm, and their responses.
//!
//! These are the layouts of the kernel's `rdma_user_cm.h`, version 4, without the optional fields
//! at their ends. Commands that only serve AF_IB are left out.

use rustix::io::{Errno, Result};
use softhca_types::{Gid, Psn, Qpn, plain};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use zerocopy::{FromBytes, FromZeros};

pub const CREATE_ID: u32 = 0;
pub const DESTROY_ID: u32 = 1;
pub const BIND_IP: u32 = 2;
pub const RESOLVE_IP: u32 = 3;
pub const RESOLVE_ROUTE: u32 = 4;
pub const QUERY_ROUTE: u32 = 5;
pub const CONNECT: u32 = 6;
pub const LISTEN: u32 = 7;
pub const ACCEPT: u32 = 8;
pub const REJECT: u32 = 9;
pub const DISCONNECT: u32 = 10;
pub const INIT_QP_ATTR: u32 = 11;
pub const GET_EVENT: u32 = 12;
pub const SET_OPTION: u32 = 14;
pub const NOTIFY: u32 = 15;
pub const JOIN_IP_MCAST: u32 = 16;
pub const LEAVE_MCAST: u32 = 17;
pub const MIGRATE_ID: u32 = 18;
pub const WRITE_CM_EVENT: u32 = 24;

/// `rdma_cm_event_type`.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum EventType {
    AddrResolved = 0,
    AddrError = 1,
    RouteResolved = 2,
    RouteError = 3,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    TimewaitExit = 15,
    User = 18,
    Internal = 19,
}

plain! {
    struct Header { command: u32, len: u16, room: u16 }

    /// A `sockaddr_in` or a `sockaddr_in6`.
    struct Address { family: u16, port: [u8; 2], ipv4_or_flow: [u8; 4], ipv6: Gid, scope: u32 }

    struct CreateId { uid: u64, response: u64, port_space: u16, qp_type: u8, reserved: [u8; 5] }
    /// Every command that has a response and names an id or a group. `value` is the QP state of
    /// INIT_QP_ATTR and the old descriptor of MIGRATE_ID.
    struct Query { response: u64, id: u32, value: u32 }
    /// `value` is a time-out, a backlog or an asynchronous event.
    struct Simple { id: u32, value: u32 }
    struct Bind { unused: u64, address: Address, id: u32 }
    struct Resolve { source: Address, destination: Address, id: u32, timeout_ms: u32 }
    struct Connect { parameters: Parameters, id: u32, reserved: u32 }
    struct Accept { uid: u64, parameters: Parameters, id: u32, reserved: u32 }
    struct Reject { id: u32, data_len: u8, reason: u8, reserved: [u8; 2], data: [u8; 256] }
    struct SetOption { value: u64, id: u32, level: u32, name: u32, len: u32 }
    struct Join { response: u64, uid: u64, address: Address, id: u32 }
    struct WriteEvent { id: u32, reserved: u32, event: u32, status: i32, argument: [u8; 8] }

    struct Parameters {
        qpn: Qpn,
        qkey: u32,
        data: [u8; 256],
        data_len: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }

    struct DatagramParameters {
        qpn: Qpn,
        qkey: u32,
        address: AddressVector,
        data: [u8; 256],
        data_len: u8,
        reserved: [u8; 7],
    }

    /// `parameters` starts with `Parameters` or with `DatagramParameters`.
    struct Event { uid: u64, id: u32, event: u32, status: i32, parameters: [u8; 304], reserved: u32 }

    struct AddressVector {
        dgid: Gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved: u8,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        padding: u8,
    }

    struct PathRecord {
        dgid: Gid,
        sgid: Gid,
        lids: [u16; 2],
        raw_traffic: u32,
        flow_label: [u8; 4],
        reversible: u32,
        mtu: u32,
        pkey: u16,
        hop_limit: u8,
        traffic_class: u8,
        path_count: u8,
        sl: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        lifetime_selector: u8,
        lifetime: u8,
        preference: u8,
    }

    struct Route {
        node_guid: [u8; 8],
        paths: [PathRecord; 2],
        source: Address,
        destination: Address,
        path_count: u32,
        port_num: u8,
        reserved: [u8; 3],
    }

    struct QpAttributes {
        mask: u32,
        state: u32,
        current_state: u32,
        path_mtu: u32,
        migration_state: u32,
        qkey: u32,
        rq_psn: Psn,
        sq_psn: Psn,
        dest_qpn: Qpn,
        access: u32,
        address: AddressVector,
        alternate_address: AddressVector,
        capacities: [u32; 5],
        pkey_indexes: [u16; 2],
        draining: [u8; 2],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_count: u8,
        rnr_retry: u8,
        reserved: [u8; 7],
    }
}

const _: () = assert!(size_of::<Event>() == 328 && size_of::<Route>() == 200);
const _: () = assert!(size_of::<QpAttributes>() == 144 && size_of::<Accept>() == 288);

/// One `write` to the device.
#[derive(Clone, Copy)]
pub struct Written<'a> {
    pub command: u32,
    body: &'a [u8],
    /// Where the response goes, in the writer's memory. `None` if the command has none.
    pub response: Option<u64>,
}

impl<'a> Written<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Written<'a>> {
        let (header, rest) = Header::read_from_prefix(bytes).map_err(|_| Errno::INVAL)?;
        let body = rest.get(..header.len.into()).ok_or(Errno::INVAL)?;
        let written = Written { command: header.command, body, response: None };
        let (response, len) = match header.command {
            CREATE_ID => (written.read::<CreateId>()?.response, size_of::<u32>()),
            DESTROY_ID | JOIN_IP_MCAST | LEAVE_MCAST | MIGRATE_ID => {
                (written.read()?, size_of::<u32>())
            }
            QUERY_ROUTE => (written.read()?, size_of::<Route>()),
            INIT_QP_ATTR => (written.read()?, size_of::<QpAttributes>()),
            GET_EVENT => (written.read()?, size_of::<Event>()),
            _ => return Ok(written),
        };
        match response {
            _ if usize::from(header.room) < len => Err(Errno::NOSPC),
            0 => Err(Errno::FAULT),
            _ => Ok(Written { response: Some(response), ..written }),
        }
    }

    pub fn read<T: FromBytes>(&self) -> Result<T> {
        T::read_from_prefix(self.body).map(|(value, _)| value).map_err(|_| Errno::INVAL)
    }
}

impl Address {
    /// `None` stands for AF_UNSPEC.
    pub fn get(&self) -> Result<Option<SocketAddr>> {
        let port = u16::from_be_bytes(self.port);
        match self.family.into() {
            libc::AF_UNSPEC => Ok(None),
            libc::AF_INET => Ok(Some((Ipv4Addr::from(self.ipv4_or_flow), port).into())),
            libc::AF_INET6 => {
                Ok(Some(SocketAddrV6::new(Ipv6Addr::from(self.ipv6), port, 0, self.scope).into()))
            }
            _ => Err(Errno::AFNOSUPPORT),
        }
    }
}

impl From<Option<SocketAddr>> for Address {
    fn from(address: Option<SocketAddr>) -> Address {
        let port = address.map_or(0, |address| address.port()).to_be_bytes();
        let blank = Address { port, ..Address::new_zeroed() };
        match address {
            None => blank,
            Some(SocketAddr::V4(v4)) => {
                Address { family: libc::AF_INET as u16, ipv4_or_flow: v4.ip().octets(), ..blank }
            }
            Some(SocketAddr::V6(v6)) => {
                let (ipv6, scope) = (v6.ip().octets(), v6.scope_id());
                Address { family: libc::AF_INET6 as u16, ipv6, scope, ..blank }
            }
        }
    }
}
