//! InfiniBand's connection management datagrams (volume 1, chapter 12), and the IP header that
//! opens the private data of a request (annex A11).

use softhca_types::{Gid, Qpn};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub type Bytes = [u8; 256];

/// Base version 1, the CM class, class version 2, the method Send.
const PREAMBLE: [u8; 4] = [1, 7, 2, 3];
const HEADER_LEN: usize = 24;
const IP_HEADER_LEN: usize = 36;

/// Reasons for a rejection.
pub mod reason {
    pub const TIMEOUT: u16 = 4;
    pub const INVALID_COMM_ID: u16 = 6;
    pub const INVALID_SERVICE_ID: u16 = 8;
    pub const INVALID_TRANSPORT: u16 = 9;
    pub const INVALID_GID: u16 = 12;
    pub const INVALID_MTU: u16 = 26;
    pub const CONSUMER: u16 = 28;
    pub const VENDOR_OPTION: u16 = 35;
}

/// Results of a service lookup.
pub mod status {
    pub const FOUND: u8 = 0;
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECTED: u8 = 2;
}

/// Which message an MRA or a REJ answers.
pub mod about {
    pub const REQUEST: u8 = 0;
    pub const REPLY: u8 = 1;
    pub const OTHER: u8 = 2;
}

#[derive(Clone, Copy, PartialEq, Eq, Debug, strum::FromRepr, strum::VariantArray)]
pub enum Kind {
    Req = 0x10,
    Mra,
    Rej,
    Rep,
    Rtu,
    Dreq,
    Drep,
    SidrReq,
    SidrRep,
}

impl Kind {
    /// Where the consumer's private data starts. It runs to the end of the datagram.
    fn data_start(self) -> usize {
        HEADER_LEN
            + match self {
                Kind::Req => 140 + IP_HEADER_LEN,
                Kind::Mra => 10,
                Kind::Rej => 84,
                Kind::Rep => 36,
                Kind::Rtu | Kind::Drep => 8,
                Kind::Dreq => 12,
                Kind::SidrReq => 16 + IP_HEADER_LEN,
                Kind::SidrRep => 96,
            }
    }
}

/// A big-endian field: its byte after the common header, its first bit there, and its width.
#[derive(Clone, Copy)]
pub struct Field(usize, usize, usize);

/// The sender's and the receiver's names for the connection. A request and both lookup messages
/// have only the first, and in a lookup's answer it is the asker's.
pub const SENDER: Field = Field(0, 0, 32);
pub const RECEIVER: Field = Field(4, 0, 32);

/// What a REQ and a REP both say about their sender's QP.
pub struct Offer {
    pub guid: Field,
    pub qpn: Field,
    pub psn: Field,
    pub responder_resources: Field,
    pub initiator_depth: Field,
    pub flow_control: Field,
    pub rnr_retry_count: Field,
    pub srq: Field,
}

pub mod req {
    use super::*;
    pub const OFFER: Offer = Offer {
        guid: Field(16, 0, 64),
        qpn: Field(32, 0, 24),
        psn: Field(44, 0, 24),
        responder_resources: Field(35, 0, 8),
        initiator_depth: Field(39, 0, 8),
        flow_control: Field(43, 7, 1),
        rnr_retry_count: Field(50, 5, 3),
        srq: Field(51, 4, 1),
    };
    pub const SERVICE: Field = Field(8, 0, 64);
    pub const REMOTE_TIMEOUT: Field = Field(43, 0, 5);
    pub const TRANSPORT: Field = Field(43, 5, 2);
    pub const LOCAL_TIMEOUT: Field = Field(47, 0, 5);
    pub const RETRY_COUNT: Field = Field(47, 5, 3);
    pub const PKEY: Field = Field(48, 0, 16);
    pub const MTU: Field = Field(50, 0, 4);
    pub const CM_RETRIES: Field = Field(51, 0, 4);
    pub const EXTENDED_TRANSPORT: Field = Field(51, 5, 3);
    pub const LIDS: Field = Field(52, 0, 32);
    pub const FLOW_LABEL: Field = Field(88, 0, 20);
    pub const TRAFFIC_CLASS: Field = Field(92, 0, 8);
    pub const HOP_LIMIT: Field = Field(93, 0, 8);
    pub const ACK_TIMEOUT: Field = Field(95, 0, 5);
}

pub mod rep {
    use super::*;
    pub const OFFER: Offer = Offer {
        guid: Field(28, 0, 64),
        qpn: Field(12, 0, 24),
        psn: Field(20, 0, 24),
        responder_resources: Field(24, 0, 8),
        initiator_depth: Field(25, 0, 8),
        flow_control: Field(26, 7, 1),
        rnr_retry_count: Field(27, 0, 3),
        srq: Field(27, 3, 1),
    };
    /// XRC names its QP here.
    pub const XRC_QPN: Field = Field(16, 0, 24);
    pub const ACK_DELAY: Field = Field(26, 0, 5);
}

pub mod mra {
    use super::Field;
    pub const ABOUT: Field = Field(8, 0, 2);
    pub const TIMEOUT: Field = Field(9, 0, 5);
}

pub mod rej {
    use super::Field;
    pub const ABOUT: Field = Field(8, 0, 2);
    pub const INFO_LEN: Field = Field(9, 0, 7);
    pub const REASON: Field = Field(10, 0, 16);
    /// With `reason::TIMEOUT`, by which the receiver finds a request that it has not answered.
    pub const GUID: Field = Field(12, 0, 64);
}

pub mod dreq {
    pub const QPN: super::Field = super::Field(8, 0, 24);
}

pub mod sidr {
    use super::Field;
    pub const PKEY: Field = Field(4, 0, 16);
    pub const SERVICE: Field = Field(8, 0, 64);
    pub const STATUS: Field = Field(4, 0, 8);
    pub const QPN: Field = Field(8, 0, 24);
    pub const FOUND_SERVICE: Field = Field(12, 0, 64);
    pub const QKEY: Field = Field(20, 0, 32);
}

impl Field {
    /// The eight bytes that hold the field, how far from their low end it lies, and its mask.
    fn place(self) -> (std::ops::Range<usize>, usize, u64) {
        let Field(byte, bit, width) = self;
        (HEADER_LEN + byte..HEADER_LEN + byte + 8, 64 - bit - width, u64::MAX >> (64 - width))
    }
}

#[derive(Clone, Copy)]
pub struct Message {
    pub kind: Kind,
    pub bytes: Bytes,
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl Message {
    pub fn new(kind: Kind) -> Message {
        let mut bytes = [0; _];
        bytes[..4].copy_from_slice(&PREAMBLE);
        bytes[17] = kind as u8;
        Message { kind, bytes }
    }

    pub fn parse(bytes: &Bytes) -> Option<Message> {
        let kind = Kind::from_repr(number(&bytes[16..18]) as usize)?;
        bytes.starts_with(&PREAMBLE).then_some(Message { kind, bytes: *bytes })
    }

    pub fn get(&self, field: Field) -> u64 {
        let (bytes, shift, mask) = field.place();
        number(&self.bytes[bytes]) >> shift & mask
    }

    pub fn qpn(&self, field: Field) -> Qpn {
        Qpn(self.get(field) as u32)
    }

    /// For a REP.
    pub fn replied_qpn(&self) -> Qpn {
        self.qpn(if self.get(rep::OFFER.qpn) == 0 { rep::XRC_QPN } else { rep::OFFER.qpn })
    }

    /// Bits of `value` that do not fit are dropped.
    pub fn with(mut self, field: Field, value: impl Into<u64>) -> Message {
        let (bytes, shift, mask) = field.place();
        let bytes = &mut self.bytes[bytes];
        let merged = number(bytes) & !(mask << shift) | (value.into() & mask) << shift;
        bytes.copy_from_slice(&merged.to_be_bytes());
        self
    }

    pub fn transaction(&self) -> u64 {
        number(&self.bytes[8..16])
    }

    pub fn with_transaction(mut self, transaction: u64) -> Message {
        self.bytes[8..16].copy_from_slice(&transaction.to_be_bytes());
        self
    }

    /// Addresses this message to the sender of `question`, for when we keep no connection.
    pub fn answering(self, question: &Message) -> Message {
        let answer = self.with_transaction(question.transaction());
        match question.kind {
            Kind::SidrReq => answer.with(SENDER, question.get(SENDER)),
            Kind::Req => answer.with(RECEIVER, question.get(SENDER)),
            _ => answer.with(RECEIVER, question.get(SENDER)).with(SENDER, question.get(RECEIVER)),
        }
    }

    pub fn data(&self) -> &[u8] {
        &self.bytes[self.kind.data_start()..]
    }

    /// `None` if it does not fit.
    pub fn with_data(mut self, data: &[u8]) -> Option<Message> {
        self.bytes[self.kind.data_start()..].get_mut(..data.len())?.copy_from_slice(data);
        Some(self)
    }

    /// For a REQ.
    pub fn with_gids(mut self, sender: Gid, receiver: Gid) -> Message {
        self.bytes[HEADER_LEN + 56..][..32].copy_from_slice([sender, receiver].as_flattened());
        self
    }

    fn service_field(&self) -> Field {
        if self.kind == Kind::Req { req::SERVICE } else { sidr::SERVICE }
    }

    /// For a request or a lookup: the port space, the source and the destination.
    pub fn addresses(&self) -> Option<(u16, SocketAddr, SocketAddr)> {
        let service = u32::try_from(self.get(self.service_field())).ok()?;
        let header = &self.bytes[self.kind.data_start() - IP_HEADER_LEN..];
        let ip = |bytes: &[u8]| match (header[0], header[1] >> 4) {
            (0, 4) => Some(IpAddr::from(Ipv4Addr::from(*bytes.last_chunk::<4>()?))),
            (0, 6) => Some(IpAddr::from(Ipv6Addr::from(*bytes.last_chunk::<16>()?))),
            _ => None,
        };
        let source = SocketAddr::new(ip(&header[4..20])?, number(&header[2..4]) as u16);
        let destination = SocketAddr::new(ip(&header[20..36])?, service as u16);
        Some(((service >> 16) as u16, source, destination))
    }

    pub fn with_addresses(mut self, space: u16, from: SocketAddr, to: SocketAddr) -> Message {
        let octets = |address: SocketAddr| match address.ip().to_canonical() {
            IpAddr::V4(ip) => ip.to_ipv6_compatible().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let header = &mut self.bytes[self.kind.data_start() - IP_HEADER_LEN..];
        header[1] = if to.ip().to_canonical().is_ipv4() { 4 << 4 } else { 6 << 4 };
        header[2..4].copy_from_slice(&from.port().to_be_bytes());
        header[4..36].copy_from_slice([octets(from), octets(to)].as_flattened());
        self.with(self.service_field(), u32::from(space) << 16 | u32::from(to.port()))
    }
}
