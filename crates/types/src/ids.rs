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

    /// In the name of an RU QP: it takes requests of any job.
    const ABSOLUTE: u32 = 1 << 31;

    #[inline]
    pub fn is_absolute(self) -> bool {
        self.0 & Qpn::ABSOLUTE != 0
    }

    /// Whether an RU QP could have it as its name.
    pub fn is_ru_name(self) -> bool {
        self.0 & !(Qpn::ABSOLUTE | BITS_24) == 0
    }

    #[inline]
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

/// The id of an Ultra Ethernet job.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(transparent)]
pub struct JobId(pub u32);

impl JobId {
    pub const MAX: JobId = JobId(BITS_24);
    pub const NONE: JobId = JobId(u32::MAX);

    /// The job within which a request of this one looks for the QP called `name`.
    pub fn scope_of(self, name: Qpn) -> JobId {
        if name.is_absolute() { JobId::NONE } else { self }
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if *self == JobId::NONE { f.write_str("no job") } else { write!(f, "job {}", self.0) }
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
