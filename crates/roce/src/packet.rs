//! InfiniBand transport headers, as RoCEv2 carries them. The opcodes are those of Linux's
//! ib_pack.h.

use crate::{icrc, unconnected};
use softhca_abi::*;
use softhca_types::{Key, Opcode, Psn, Qpn, Transport, Wqe};

const BTH_LEN: usize = 12;
/// The longest headers, padding and ICRC around a payload.
pub const MAX_OVERHEAD: usize = BTH_LEN + 4 + 28 + 3 + icrc::LEN;

/// The first of the opcodes that are left to manufacturers. Ours are RC WRITEs with notify.
const OURS: u8 = 0xc0;
/// RoCEv2's congestion notification, which belongs to no transport.
const CNP: u8 = 0x81;
/// The backward congestion bit, in the BTH's word for the QP number.
const BECN: u32 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Kind {
    /// A packet that cannot show its message's variety is a plain `Send` or `Write`.
    Request(Opcode),
    ReadResponse,
    Ack,
    AtomicAck,
    Cnp,
    /// The payloads of these two begin with the headers in `unconnected`.
    Unconnected,
    Answer,
}

const MIDDLE: (bool, bool) = (false, false);
const FIRST: (bool, bool) = (true, false);
const LAST: (bool, bool) = (false, true);
const ONLY: (bool, bool) = (true, true);

/// The low five bits of each opcode, what it is, and whether it starts and ends its message.
const OPCODES: [(u8, Kind, (bool, bool)); 31] = {
    use Kind::*;
    use Opcode::*;
    [
        (0x00, Request(Send), FIRST),
        (0x01, Request(Send), MIDDLE),
        (0x02, Request(Send), LAST),
        (0x03, Request(SendImm), LAST),
        (0x04, Request(Send), ONLY),
        (0x05, Request(SendImm), ONLY),
        (0x06, Request(Write), FIRST),
        (0x07, Request(Write), MIDDLE),
        (0x08, Request(Write), LAST),
        (0x09, Request(WriteImm), LAST),
        (0x0a, Request(Write), ONLY),
        (0x0b, Request(WriteImm), ONLY),
        (0x0c, Request(Read), ONLY),
        (0x0d, ReadResponse, FIRST),
        (0x0e, ReadResponse, MIDDLE),
        (0x0f, ReadResponse, LAST),
        (0x10, ReadResponse, ONLY),
        (0x11, Ack, ONLY),
        (0x12, AtomicAck, ONLY),
        (0x13, Request(CompareSwap), ONLY),
        (0x14, Request(FetchAdd), ONLY),
        (0x16, Request(SendInv), LAST),
        (0x17, Request(SendInv), ONLY),
        (0x1c, Request(Flush), ONLY),
        (0x1d, Request(AtomicWrite), ONLY),
        (CNP, Cnp, ONLY),
        // The first has the notify too, so that a bad one writes nothing.
        (OURS | 0x06, Request(WriteNotify), FIRST),
        (OURS | 0x09, Request(WriteNotify), LAST),
        (OURS | 0x0b, Request(WriteNotify), ONLY),
        (Transport::Unconnected as u8, Unconnected, ONLY),
        (Transport::Unconnected as u8 | 1, Answer, ONLY),
    ]
};

/// What an acknowledgement says.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Syndrome {
    Ack,
    /// With a `min_rnr_timer` code.
    Rnr(u8),
    Sequence,
    InvalidRequest,
    Access,
    Operational,
}

impl Syndrome {
    fn encode(self) -> u8 {
        match self {
            // We give no end-to-end credits.
            Syndrome::Ack => 0x1f,
            Syndrome::Rnr(timer) => 0x20 | timer & 0x1f,
            Syndrome::Sequence => 0x60,
            Syndrome::InvalidRequest => 0x61,
            Syndrome::Access => 0x62,
            Syndrome::Operational => 0x63,
        }
    }

    fn decode(byte: u8) -> Option<Syndrome> {
        use Syndrome::*;
        match byte & 0x7f {
            0x00..0x20 => Some(Ack),
            0x20..0x40 => Some(Rnr(byte & 0x1f)),
            code => [Sequence, InvalidRequest, Access, Operational]
                .get(usize::from(code.checked_sub(0x60)?))
                .copied(),
        }
    }
}

/// All of a packet's headers. Its opcode says which fields are on the wire.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Header {
    pub transport: Transport,
    pub kind: Kind,
    pub first: bool,
    pub last: bool,
    pub solicited: bool,
    pub wants_ack: bool,
    pub pkey: u16,
    pub qpn: Qpn,
    pub psn: Psn,
    /// A datagram's source QP, or an XRC request's SRQ.
    pub other: Qpn,
    pub qkey: u32,
    pub addr: u64,
    pub rkey: Key,
    pub len: u32,
    /// As in a WQE. For a flush, bit 4 says that it covers the whole region.
    pub imm: u32,
    /// As in a WQE. In an atomic's acknowledgement, the first is the old value.
    pub operands: [u64; 2],
    pub syndrome: Syndrome,
    pub msn: u32,
}

/// Reads or writes big-endian fields, so that one description of the headers does both.
trait Fields {
    fn bytes<const N: usize>(&mut self, value: [u8; N]) -> Option<[u8; N]>;

    fn word(&mut self, value: &mut u32) -> Option<()> {
        self.bytes(value.to_be_bytes()).map(|bytes| *value = u32::from_be_bytes(bytes))
    }

    fn long(&mut self, value: &mut u64) -> Option<()> {
        self.bytes(value.to_be_bytes()).map(|bytes| *value = u64::from_be_bytes(bytes))
    }
}

impl Fields for &[u8] {
    fn bytes<const N: usize>(&mut self, _: [u8; N]) -> Option<[u8; N]> {
        self.split_off(..N)?.try_into().ok()
    }
}

impl Fields for arrayvec::ArrayVec<u8, MAX_OVERHEAD> {
    fn bytes<const N: usize>(&mut self, value: [u8; N]) -> Option<[u8; N]> {
        self.try_extend_from_slice(&value).ok().map(|()| value)
    }
}

impl Header {
    /// A message of one packet, with every other field empty.
    pub fn new(transport: Transport, kind: Kind, pkey: u16, qpn: Qpn, psn: Psn) -> Header {
        let (solicited, wants_ack, other, qkey, addr, rkey, len, imm, operands, msn) =
            Default::default();
        Header {
            transport,
            kind,
            first: true,
            last: true,
            solicited,
            wants_ack,
            pkey,
            qpn,
            psn,
            other,
            qkey,
            addr,
            rkey,
            len,
            imm,
            operands,
            syndrome: Syndrome::Ack,
            msn,
        }
    }

    /// The request that a message's first packet describes, as far as it does.
    pub fn wqe(&self) -> Option<Wqe> {
        let Header { kind: Kind::Request(opcode), addr: remote_addr, rkey, qkey, imm, len, .. } =
            *self
        else {
            return None;
        };
        let (len, imm, operands) = match opcode {
            Opcode::Flush => (0, imm & 0xf, [len.into(), (imm & 0x30).into()]),
            _ => (if opcode.is_atomic() { 8 } else { len.into() }, imm, self.operands),
        };
        let flags = if self.solicited { IBV_SEND_SOLICITED } else { 0 };
        Some(Wqe { remote_addr, rkey, qkey, len, imm, operands, ..Wqe::new(opcode, 0, flags) })
    }

    /// The headers that follow the BTH.
    fn extensions(&mut self, fields: &mut impl Fields) -> Option<()> {
        use Opcode::*;
        if self.transport == Transport::Unconnected {
            return Some(());
        }
        if self.kind == Kind::Cnp {
            return fields.bytes([0; 16]).map(drop);
        }
        let Kind::Request(opcode) = self.kind else {
            if self.first || self.last {
                let mut aeth = u32::from(self.syndrome.encode()) << 24 | self.msn & 0xff_ffff;
                fields.word(&mut aeth)?;
                (self.syndrome, self.msn) =
                    (Syndrome::decode((aeth >> 24) as u8)?, aeth & 0xff_ffff);
            }
            return if self.kind == Kind::AtomicAck {
                fields.long(&mut self.operands[0])
            } else {
                Some(())
            };
        };
        if self.transport == Transport::Ud {
            fields.word(&mut self.qkey)?;
        }
        if matches!(self.transport, Transport::Ud | Transport::Xrc) {
            fields.word(&mut self.other.0)?;
            self.other = Qpn::truncate(self.other.0);
        }
        if opcode == Flush {
            fields.word(&mut self.imm)?;
        }
        if self.first && !opcode.is_send() {
            fields.long(&mut self.addr)?;
            fields.word(&mut self.rkey.0)?;
            match (opcode, &mut self.operands) {
                (CompareSwap, [compare, swap]) => {
                    fields.long(swap).and_then(|()| fields.long(compare))?
                }
                (FetchAdd, [add, _]) => fields.long(add).and_then(|()| fields.long(&mut 0))?,
                _ => fields.word(&mut self.len)?,
            }
        }
        match opcode {
            // The program gives immediate data in network order already.
            SendImm | WriteImm => fields
                .bytes(self.imm.to_ne_bytes())
                .map(|bytes| self.imm = u32::from_ne_bytes(bytes)),
            SendInv | WriteNotify => fields.word(&mut self.imm),
            _ => Some(()),
        }
    }

    /// The headers of a packet with `payload` bytes, and the length of the whole packet.
    pub fn encode(mut self, payload: usize) -> (arrayvec::ArrayVec<u8, MAX_OVERHEAD>, usize) {
        let position = (self.first, self.last);
        let find = |kind| OPCODES.iter().find(|entry| (entry.1, entry.2) == (kind, position));
        let plain = match self.kind {
            Kind::Request(Opcode::SendImm | Opcode::SendInv) => Opcode::Send,
            _ => Opcode::Write,
        };
        let &(code, kind, _) = find(self.kind)
            .or_else(|| find(Kind::Request(plain)))
            .expect("WRITE has every position");
        self.kind = kind;
        let padding = payload.next_multiple_of(4) - payload;
        // The second bit is MigReq, which is set when no other path is armed.
        let flags = u8::from(self.solicited) << 7 | 0x40 | (padding as u8) << 4;
        let mut bytes = arrayvec::ArrayVec::new();
        let (opcode, becn) =
            if code == CNP { (CNP, BECN) } else { (code | self.transport as u8, 0) };
        bytes.word(&mut (u32::from(opcode) << 24 | u32::from(flags) << 16 | u32::from(self.pkey)));
        bytes.word(&mut (becn | self.qpn.0));
        bytes.word(&mut (u32::from(self.wants_ack) << 31 | self.psn.get()));
        self.extensions(&mut bytes);
        let len = bytes.len() + payload + padding + icrc::LEN;
        (bytes, len)
    }

    /// Splits a packet into its headers and payload. `None` if it is not one that could be valid.
    pub fn decode(packet: &[u8]) -> Option<(Header, &[u8])> {
        let mut rest = packet
            .split_last_chunk::<{ icrc::LEN }>()
            .filter(|_| packet.len().is_multiple_of(4))?
            .0;
        let [opcode, flags, pkey @ ..] = rest.bytes([0; 4])?;
        let (mut qpn, mut psn) = (0, 0);
        rest.word(&mut qpn).and(rest.word(&mut psn))?;
        let (transport, code) = match opcode & 0xe0 {
            bits if bits == OURS || opcode == CNP => (Transport::Rc, opcode),
            bits if bits == Transport::Unconnected as u8 => (Transport::Unconnected, opcode),
            bits => (Transport::from_repr(bits)?, opcode & 0x1f),
        };
        let &(_, kind, (first, last)) = OPCODES.iter().find(|entry| entry.0 == code)?;
        let exists = match kind {
            Kind::Request(opcode) => {
                transport.opcodes() & opcode.bit() != 0
                    && (transport != Transport::Ud || first && last)
            }
            _ => transport.is_reliable(),
        };
        let bare = Header::new(
            transport,
            kind,
            u16::from_be_bytes(pkey),
            Qpn::truncate(qpn),
            Psn::new(psn),
        );
        let mut header =
            Header { first, last, solicited: flags >> 7 != 0, wants_ack: psn >> 31 != 0, ..bare };
        header.extensions(&mut rest).filter(|()| exists && flags & 0xf == 0)?;
        let payload = rest.get(..rest.len().checked_sub(usize::from(flags >> 4 & 3))?)?;
        (payload.len() >= header.prefix()).then_some((header, payload))
    }

    /// How many bytes of the payload are further headers.
    #[inline]
    pub fn prefix(&self) -> usize {
        match self.kind {
            Kind::Unconnected => size_of::<unconnected::Request>(),
            Kind::Answer => size_of::<unconnected::Answer>(),
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 50_000, ..softhca_types::seeded!() })]

        #[test]
        fn whatever_decodes_encodes_to_the_same_packet(mut bytes in prop::collection::vec(any::<u8>(), 0..80), tidy: bool) {
            if tidy && bytes.len() > 1 {
                bytes[1] &= 0xf0;
                bytes.truncate(bytes.len() / 4 * 4);
            }
            if let Some((header, payload)) = Header::decode(&bytes) {
                let (start, len) = header.encode(payload.len());
                let mut again = [&start, payload].concat();
                again.resize(len, 0);
                prop_assert_eq!((len, again[0]), (bytes.len(), bytes[0]));
                prop_assert_eq!(Header::decode(&again), Some((header, payload)));
            }
        }
    }
}
