//! Puts into words why a key does not allow an access.

use super::keys::{KeyRecord, Salt, kind};
use super::space::Space;
use crate::debug::count;
use crate::debug::reason::bit_names;
use crate::shm::Qpn;
use softhca_abi::*;
use std::fmt::{self, Display};

pub fn access_names(rights: u32) -> String {
    #[rustfmt::skip]
    const NAMES: [&str; 10] = [
        "LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC", "MW_BIND", "ZERO_BASED",
        "ON_DEMAND", "HUGETLB", "FLUSH_GLOBAL", "FLUSH_PERSISTENT",
    ];
    bit_names("IBV_ACCESS_", &NAMES, rights)
}

impl Display for KeyRecord {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let noun =
            if self.access & (kind::LOCAL_READ | kind::NOTIFY) == 0 { "window" } else { "region" };
        write!(f, "{noun} {:#x}+{}", self.iova, self.len)
    }
}

impl KeyRecord {
    /// How `what`, which is `len` bytes at `iova`, leaves the key's range.
    pub fn overstep(&self, what: &str, iova: u64, len: u64) -> String {
        let past = (u128::from(iova) + u128::from(len))
            .saturating_sub(u128::from(self.iova) + u128::from(self.len));
        if iova < self.iova {
            format!("{what} starts {} before {self}", count(self.iova - iova, "byte"))
        } else {
            format!("{what} ends {} past {self}", count(past as u64, "byte"))
        }
    }
}

/// An access that has been refused.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    /// What to call it, such as "the write".
    pub what: &'a str,
    /// "lkey" or "rkey", and the key.
    pub key: (&'a str, u32),
    pub pd: u32,
    pub rights: u32,
    pub iova: u64,
    pub len: u64,
    /// The QP that a remote access comes through.
    pub through: Option<Qpn>,
}

impl Space {
    /// A withdrawn key's record stays in the table until its place is used again.
    fn why_unknown(&self, name: &str, key: u32) -> String {
        let entry = self.segment.keys.get(Salt::of(&self.segment).index(key));
        match entry.and_then(|entry| entry.last_written::<KeyRecord>()) {
            Some(old) if old.key == key && key != 0 && old.access & kind::LOCAL_READ != 0 => {
                format!("{name} {key:#x} was deregistered; it named {old}")
            }
            Some(old) if old.key == key && key != 0 => {
                format!("{name} {key:#x} was invalidated; it named {old}")
            }
            Some(newer) if newer.key >> 8 == key >> 8 && newer.key != 0 => {
                format!("{name} {key:#x} is wrong or out of date; {newer} has {:#x}", newer.key)
            }
            _ => format!("no region has {name} {key:#x}"),
        }
    }

    /// `None` if the key allows it.
    fn objection(&self, access: Access) -> Option<String> {
        let Access { what, key: (name, key), pd, rights, iova, len, through } = access;
        let Some(region) = self.look_up(key) else { return Some(self.why_unknown(name, key)) };
        let (record, missing) = (region.record, rights & !region.record.access);
        Some(if record.pd != pd {
            format!(
                "{name} {key:#x} belongs to another protection domain: PD {}, not PD {pd}",
                record.pd
            )
        } else if rights != 0 && through.is_none() && record.access & kind::LOCAL_READ == 0 {
            format!("{name} {key:#x} names {record}, and a window is only for remote access")
        } else if through.is_some_and(|qpn| !region.serves(qpn)) {
            format!("{name} {key:#x} names {record}, which was bound through {}", record.qp)
        } else if missing != 0 {
            format!("{record} lacks {}", access_names(missing))
        } else if record.address_of(iova, len).is_none() {
            record.overstep(what, iova, len)
        } else {
            return None;
        })
    }

    #[cold]
    pub fn why_refused(&self, access: Access) -> String {
        self.objection(access).unwrap_or_else(|| unmapped(access.iova, access.len))
    }

    /// The same for the first `len` bytes of a scatter/gather list.
    #[cold]
    pub fn why_list_refused(
        &self,
        list: &[ibv_sge],
        (pd, rights): (u32, u32),
        mut len: u64,
    ) -> String {
        let objection = |(at, sge): (usize, &ibv_sge)| {
            let (what, used) = (format!("sg_list[{at}]"), len.min(sge.length.into()));
            len -= used;
            let key = ("lkey", sge.lkey);
            let access =
                Access { what: &what, key, pd, rights, iova: sge.addr, len: used, through: None };
            (used > 0).then(|| self.objection(access))?
        };
        let first = list.first().map_or((0, 0), |sge| (sge.addr, sge.length.into()));
        list.iter().enumerate().find_map(objection).unwrap_or_else(|| unmapped(first.0, first.1))
    }
}

fn unmapped(iova: u64, len: u64) -> String {
    format!("the key is good, but the pages behind {iova:#x}+{len} are unmapped or protected")
}
