//! A connection manager id, and how it is described to librdmacm: its route and its QP's
//! attributes.

use crate::exchange::{Handle, Name};
use crate::host::{Host, Local, Path};
use softhca_abi::IBV_QP_STATE;
use softhca_control::cm::Description;
use softhca_control::cm::abi::{AddressVector, PathRecord, QpAttributes, Route};
use softhca_types::QpState::{self, *};
use softhca_types::limits::{MAX_RD_ATOMIC, PKEYS, PORT};
use softhca_types::{Access, Gid, Psn, QpType, Qpn, move_attributes};
use std::net::SocketAddr;
use std::time::Instant;
use zerocopy::FromZeros;

/// librdmacm's RDMA_UDP_QKEY.
pub const DEFAULT_QKEY: u32 = 0x0123_4567;
pub const HOP_LIMIT: u8 = 64;
/// Linux's value for RoCE: 0.54 s.
const ACK_TIMEOUT: u8 = 17;
/// A path record's selector for "exactly", and its code for 100 Gb/s.
const EXACTLY: u8 = 2;
const RATE: u8 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// With when it was made, and then when it was bound.
    Idle(Instant),
    Bound(Instant),
    /// With how many more requests may wait to be read.
    Listening(u32),
    AddressResolved,
    RouteResolved,
    /// For the rest of the id's life, even when the connection has ended.
    Connecting(Name),
}

/// What the two ends have agreed, as this end's QP needs it.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub mtu: u8,
    pub flow_label: u32,
    pub traffic_class: u8,
    pub ack_timeout: Option<u8>,
    pub receive_psn: Psn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    /// The peer's QP, and the PSN that it expects first.
    pub peer: Option<(Qpn, Psn)>,
}

impl Terms {
    pub fn ack_timeout(&self) -> u8 {
        self.ack_timeout.unwrap_or(ACK_TIMEOUT)
    }
}

pub struct Id {
    pub channel: u64,
    /// librdmacm's pointer. 0 until a new connection is accepted.
    pub uid: u64,
    pub space: u16,
    pub qp_type: QpType,
    pub stage: Stage,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    pub local: Option<Local>,
    pub path: Option<Path>,
    pub terms: Terms,
    /// As given when connecting or accepting.
    pub qpn: Qpn,
    pub qkey: u32,
    pub reuse_address: bool,
    /// `None` until the program sets it.
    pub one_family: Option<bool>,
    pub groups: Vec<Handle>,
    pub events_waiting: u32,
    pub events_reported: u32,
}

impl Id {
    pub fn new(channel: u64, uid: u64, space: u16, qp_type: QpType, now: Instant) -> Id {
        Id {
            channel,
            uid,
            space,
            qp_type,
            stage: Stage::Idle(now),
            source: None,
            destination: None,
            local: None,
            path: None,
            terms: Terms::default(),
            qpn: Qpn(0),
            qkey: DEFAULT_QKEY,
            reuse_address: false,
            one_family: None,
            groups: Vec::new(),
            events_waiting: 0,
            events_reported: 0,
        }
    }

    /// `None` if the id has no device, or the device has lost the id's address.
    pub fn address_vector(&self, host: &Host, dgid: Gid) -> Option<AddressVector> {
        Some(AddressVector {
            dgid,
            flow_label: self.terms.flow_label,
            sgid_index: host.gid_index(self.local?)?,
            hop_limit: HOP_LIMIT,
            traffic_class: self.terms.traffic_class,
            is_global: 1,
            port_num: PORT,
            ..AddressVector::new_zeroed()
        })
    }

    fn route(&self, host: &Host) -> Route {
        let (source, destination) = (self.source.into(), self.destination.into());
        let mut route = Route { source, destination, ..Route::new_zeroed() };
        let Some(local) = self.local else { return route };
        (route.node_guid, route.port_num) = (host.ports[local.device].guid, PORT);
        route.path_count = matches!(self.stage, Stage::RouteResolved | Stage::Connecting(_)).into();
        route.paths[0] = PathRecord {
            dgid: self.path.map_or([0; 16], |path| path.remote),
            sgid: local.gid,
            flow_label: self.terms.flow_label.to_be_bytes(),
            reversible: 1,
            mtu: self.terms.mtu.into(),
            pkey: PKEYS[0],
            hop_limit: HOP_LIMIT,
            traffic_class: self.terms.traffic_class,
            path_count: 1,
            mtu_selector: EXACTLY,
            rate_selector: EXACTLY,
            rate: RATE,
            lifetime_selector: EXACTLY,
            lifetime: self.terms.ack_timeout().saturating_sub(1),
            ..PathRecord::new_zeroed()
        };
        route
    }

    /// The mask of a move is what the state table requires for it.
    fn attributes(&self, from: QpState, to: QpState) -> Option<QpAttributes> {
        let mask = move_attributes(self.qp_type, from, to)?.0 | IBV_QP_STATE;
        Some(QpAttributes { state: to as u32, mask, port_num: PORT, ..QpAttributes::new_zeroed() })
    }

    fn for_init(&self) -> Option<QpAttributes> {
        self.local?;
        let fetches = Access::REMOTE_READ | Access::REMOTE_ATOMIC | Access::FLUSH_GLOBAL;
        let Access(access) = match (self.stage, self.terms.responder_resources) {
            (Stage::Connecting(_), 0) => Access::REMOTE_WRITE,
            (Stage::Connecting(_), _) => Access::REMOTE_WRITE | fetches,
            _ => Access::empty(),
        };
        Some(QpAttributes { qkey: self.qkey, access, ..self.attributes(Reset, Init)? })
    }

    fn for_rtr(&self, host: &Host) -> Option<QpAttributes> {
        Some(QpAttributes {
            dest_qpn: self.terms.peer?.0,
            address: self.address_vector(host, self.path?.remote)?,
            path_mtu: self.terms.mtu.into(),
            rq_psn: self.terms.receive_psn,
            max_dest_rd_atomic: self.terms.responder_resources.min(MAX_RD_ATOMIC as u8),
            ..self.attributes(Init, Rtr)?
        })
    }

    fn for_rts(&self) -> Option<QpAttributes> {
        Some(QpAttributes {
            sq_psn: self.terms.peer?.1,
            timeout: self.terms.ack_timeout(),
            retry_count: self.terms.retry_count,
            rnr_retry: self.terms.rnr_retry_count,
            max_rd_atomic: self.terms.initiator_depth.min(MAX_RD_ATOMIC as u8),
            ..self.attributes(Rtr, Rts)?
        })
    }

    pub fn describe(&self, handle: Handle, host: &Host) -> Description {
        let attributes = [self.for_init(), self.for_rtr(host), self.for_rts()];
        let attributes = attributes.map(|known| known.unwrap_or(QpAttributes::new_zeroed()));
        Description {
            id: handle as u32,
            valid: 1,
            qpn: self.qpn,
            route: self.route(host),
            attributes,
        }
    }
}
