//! The send work request, which both posting APIs build and every engine reads.

use crate::access::Access;
use crate::address::Address;
use crate::error::{Result, require};
use crate::ids::{Key, Qpn};
use crate::limits::MAX_MESSAGE;
use crate::opcode::Opcode;
use crate::qp_type::Addressing;
use crate::reason::counted;
use crate::{demand, plain};
use softhca_abi::*;
use std::fmt;
use zerocopy::FromBytes;

/// A work request without its data.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Wqe {
    pub wr_id: u64,
    pub remote_addr: u64,
    /// Compare or add, then swap. For a flush: its length, then whether it covers the whole region.
    /// For RU: the upper halves of the rkey and of the immediate data.
    pub operands: [u64; 2],
    pub len: u64,
    pub rkey: Key,
    /// Immediate data, the key to invalidate, a flush's placement types or a notify word.
    pub imm: u32,
    /// A datagram's QP, or an XRC request's SRQ.
    pub destination: Qpn,
    /// For RU it is the job key, or 0.
    pub qkey: u32,
    pub sges: u16,
    pub opcode: Opcode,
    pub addressing: Addressing,
    /// `ibv_send_flags`.
    pub flags: u8,
    pub is_inline: bool,
    /// Whether `destination` is an index in its job's table.
    pub is_indexed: bool,
    /// The status that it must fail with, or 0: `--fault` has chosen it, or a guest has spoilt it.
    pub fault: u8,
}

impl Wqe {
    #[inline(always)]
    pub fn new(opcode: Opcode, wr_id: u64, flags: u32) -> Wqe {
        let (remote_addr, operands, len, rkey, imm, destination, qkey) = Default::default();
        Wqe {
            wr_id,
            remote_addr,
            operands,
            len,
            rkey,
            imm,
            destination,
            qkey,
            sges: 0,
            opcode,
            addressing: Addressing::Connection,
            flags: flags as u8,
            is_inline: false,
            is_indexed: false,
            fault: 0,
        }
    }

    /// Makes it describe `list`, and returns that. One of more than `most` elements will be
    /// refused, and may not be there to be read, so it counts as empty.
    #[inline(always)]
    pub fn set_list<'a>(&mut self, list: &'a [Sge], most: u32) -> &'a [Sge] {
        (self.sges, self.is_inline) = (list.len().try_into().unwrap_or(u16::MAX), false);
        let list = if list.len() <= most as usize { list } else { &[] };
        self.len = list.iter().map(|sge| u64::from(sge.length)).sum();
        list
    }

    /// How many bytes of a `WorkRequest`'s `data` it has.
    #[inline(always)]
    pub fn data_len(&self) -> usize {
        match self.opcode {
            Opcode::Bind => size_of::<Binding>(),
            _ if self.is_inline => self.len as usize,
            _ => usize::from(self.sges) * size_of::<Sge>(),
        }
    }

    /// What an engine checks before it looks at any memory.
    pub fn check(&self) -> Result<(), ibv_wc_status> {
        const WRONG: ibv_wc_status = IBV_WC_LOC_LEN_ERR;
        require(self.fault == 0, u32::from(self.fault))?;
        demand!(
            !self.opcode.is_atomic() || self.len == 8,
            WRONG,
            "an atomic takes exactly 8 bytes"
        )?;
        let most = MAX_MESSAGE.into();
        demand!(self.len <= most, WRONG, "a message can have at most {most} bytes")
    }

    #[inline]
    pub fn rkey64(&self) -> u64 {
        self.operands[0] << 32 | u64::from(self.rkey.0)
    }

    #[inline]
    pub fn has(&self, flag: ibv_send_flags) -> bool {
        u32::from(self.flags) & flag != 0
    }
}

impl fmt::Display for Wqe {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} (wr_id {:#x}", self.opcode, self.wr_id)?;
        if self.opcode.has_buffers() {
            write!(f, ", {}", counted(self.len, "byte"))?;
        }
        if !self.opcode.is_local() && !self.opcode.is_send() {
            write!(f, " at {:#x}", self.remote_addr)?;
        }
        f.write_str(")")
    }
}

plain! {
    /// `ibv_sge`, at any alignment.
    #[derive(Default)]
    #[repr(packed)]
    struct Sge { addr: u64, length: u32, lkey: Key }

    /// The data of a bind request.
    struct Binding {
        iova: u64,
        len: u64,
        /// Any key that the window has had.
        window: Key,
        new_key: Key,
        region_key: Key,
        access: Access,
    }
}

#[derive(Clone, Copy)]
pub struct WorkRequest<'a> {
    pub wqe: &'a Wqe,
    /// Its scatter/gather list, its inline bytes or its `Binding`.
    pub data: &'a [u8],
    /// A datagram's.
    pub address: Option<&'a Address>,
}

impl<'a> WorkRequest<'a> {
    #[inline(always)]
    pub fn list(self) -> &'a [Sge] {
        let is_list = !self.wqe.is_inline && self.wqe.opcode.has_buffers();
        <[Sge]>::ref_from_bytes(self.data).ok().filter(|_| is_list).unwrap_or_default()
    }
}

/// The bytes of a message that one step moves.
#[derive(Clone, Copy)]
pub struct Part {
    pub offset: u64,
    pub len: u64,
    /// Whether the message is complete after it.
    pub is_last: bool,
}

impl Part {
    #[inline(always)]
    pub fn whole(len: u64) -> Part {
        Part { offset: 0, len, is_last: true }
    }

    #[inline(always)]
    pub fn end(self) -> u64 {
        self.offset.saturating_add(self.len)
    }
}

/// The word that a WRITE with notify carries.
#[derive(Clone, Copy)]
pub struct Notify(pub u32);

impl Notify {
    pub const OFFSET_BITS: u32 = 0xff_fffc;

    pub fn new(offset: u32, value: u8) -> Notify {
        Notify(u32::from(value) << 24 | offset & Notify::OFFSET_BITS)
    }

    /// The bytes that are stored.
    pub fn value(self) -> [u8; 4] {
        (self.0 >> 24).to_ne_bytes()
    }
}
