//! A connection manager id, and how it is described to librdmacm: its route and its QP's
//! attributes.

use super::exchange::Name;
use super::host::{Host, Local, Path};
use super::mad::DEFAULT_PKEY;
use softhca_abi::*;
use softhca_control::cm::Description;
use softhca_control::cm::abi::{AddressVector, PathRecord, QpAttributes, Route};
use softhca_types::Gid;
use softhca_types::limits::{MAX_RD_ATOMIC, PORT};
use std::net::SocketAddr;
use std::time::Instant;
use zerocopy::FromZeros;

/// The number by which librdmacm names an id or a multicast membership.
pub type Handle = usize;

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
    pub receive_psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    /// The peer's QP, and the PSN that it expects first.
    pub peer: Option<(u32, u32)>,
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
    pub qp_type: u32,
    pub stage: Stage,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    pub local: Option<Local>,
    pub path: Option<Path>,
    pub terms: Terms,
    /// As given when connecting or accepting.
    pub qpn: u32,
    pub qkey: u32,
    pub reuse_address: bool,
    /// `None` until the program sets it.
    pub one_family: Option<bool>,
    pub groups: Vec<Handle>,
    pub events_waiting: u32,
    pub events_reported: u32,
}

impl Id {
    pub fn new(channel: u64, uid: u64, space: u16, qp_type: u32, now: Instant) -> Id {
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
            qpn: 0,
            qkey: DEFAULT_QKEY,
            reuse_address: false,
            one_family: None,
            groups: Vec::new(),
            events_waiting: 0,
            events_reported: 0,
        }
    }

    pub fn is_datagram(&self) -> bool {
        self.qp_type == IBV_QPT_UD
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
            pkey: DEFAULT_PKEY,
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

    fn for_init(&self) -> Option<QpAttributes> {
        self.local?;
        let mut attributes = attributes(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT);
        attributes.mask |= if self.is_datagram() { IBV_QP_QKEY } else { IBV_QP_ACCESS_FLAGS };
        attributes.qkey = self.qkey;
        if let Stage::Connecting(_) = self.stage {
            attributes.access = IBV_ACCESS_REMOTE_WRITE;
            if self.terms.responder_resources > 0 {
                attributes.access |=
                    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_FLUSH_GLOBAL;
            }
        }
        Some(attributes)
    }

    fn for_rtr(&self, host: &Host) -> Option<QpAttributes> {
        let mut mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        if let IBV_QPT_RC | IBV_QPT_XRC_RECV = self.qp_type {
            mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        }
        Some(QpAttributes {
            dest_qpn: self.terms.peer?.0,
            address: self.address_vector(host, self.path?.remote)?,
            path_mtu: self.terms.mtu.into(),
            rq_psn: self.terms.receive_psn,
            max_dest_rd_atomic: self.terms.responder_resources.min(MAX_RD_ATOMIC as u8),
            ..attributes(IBV_QPS_RTR, mask)
        })
    }

    fn for_rts(&self) -> Option<QpAttributes> {
        let mask = match self.qp_type {
            IBV_QPT_UC => 0,
            IBV_QPT_XRC_RECV => IBV_QP_TIMEOUT,
            _ => IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
        };
        Some(QpAttributes {
            sq_psn: self.terms.peer?.1,
            timeout: self.terms.ack_timeout(),
            retry_count: self.terms.retry_count,
            rnr_retry: self.terms.rnr_retry_count,
            max_rd_atomic: self.terms.initiator_depth.min(MAX_RD_ATOMIC as u8),
            ..attributes(IBV_QPS_RTS, IBV_QP_SQ_PSN | mask)
        })
    }

    pub fn describe(&self, handle: Handle, host: &Host) -> Description {
        let attributes = [self.for_init(), self.for_rtr(host), self.for_rts()];
        let attributes = attributes.map(|known| known.unwrap_or(QpAttributes::new_zeroed()));
        Description {
            id: handle as u32,
            valid: 1,
            qpn: self.qpn.into(),
            route: self.route(host),
            attributes,
        }
    }
}

fn attributes(state: u32, mask: u32) -> QpAttributes {
    QpAttributes { state, mask: mask | IBV_QP_STATE, port_num: PORT, ..QpAttributes::new_zeroed() }
}
