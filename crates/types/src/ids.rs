//! The numbers that name QPs, packets and memory.

use std::fmt;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub type Gid = [u8; 16];

const BITS_24: u32 = 0xff_ffff;

/// A QP number. Its top byte is the id that its process has in the fabric.
#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Debug,
    Default,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
)]
#[repr(transparent)]
pub struct Qpn(pub u32);

impl Qpn {
    pub const MULTICAST: Qpn = Qpn(BITS_24);

    pub fn new(process: u8, index: u16) -> Qpn {
        Qpn(u32::from(process) << 16 | u32::from(index))
    }

    /// The 24 bits of `word` that a packet has room for.
    #[inline]
    pub fn truncate(word: u32) -> Qpn {
        Qpn(word & BITS_24)
    }

    #[inline]
    pub fn process(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline]
    pub fn index(self) -> u16 {
        self.0 as u16
    }
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "QP {:#08x}", self.0)
    }
}

/// A packet sequence number: 24 bits that wrap.
#[derive(
    Clone, Copy, PartialEq, Eq, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(transparent)]
pub struct Psn(u32);

impl Psn {
    pub fn new(count: impl Into<u64>) -> Psn {
        Psn(count.into() as u32 & BITS_24)
    }

    pub fn get(self) -> u32 {
        self.0
    }

    pub fn plus(self, count: u64) -> Psn {
        Psn::new(u64::from(self.0).wrapping_add(count))
    }

    pub fn previous(self) -> Psn {
        self.plus(u64::MAX)
    }

    /// How far this lies after `other`; negative if before.
    pub fn since(self, other: Psn) -> i32 {
        (self.0.wrapping_sub(other.0) << 8) as i32 >> 8
    }
}

/// An lkey or an rkey.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(transparent)]
pub struct Key(pub u32);

impl Key {
    /// The same key with the low byte of `variant`, which is the part that a bind may choose.
    pub fn with_variant(self, variant: u32) -> Key {
        Key(self.0 & !0xff | variant & 0xff)
    }

    /// As ibv_inc_rkey(3).
    pub fn next_variant(self) -> Key {
        self.with_variant(self.0.wrapping_add(1))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

#[test]
fn sequence_numbers_wrap() {
    let (before, after) = (Psn(0xff_fffe), Psn(0xff_fffe).plus(5));
    assert_eq!((after, after.since(before), before.since(after)), (Psn(3), 5, -5));
    assert_eq!(Psn(0).previous(), Psn(0xff_ffff));
}
