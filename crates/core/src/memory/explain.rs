//! Puts into words why a key does not allow an access.

use super::address_space::{AddressSpace, KeyUse};
use super::keys::{KeyRecord, Salt};
use softhca_shm::stats::AccessMode;
use softhca_types::reason::counted;
use softhca_types::{Access, Key, Sge};
use std::fmt;

impl fmt::Display for KeyRecord {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let is_region = self.access.intersects(Access::LOCAL_READ | Access::NOTIFY);
        write!(f, "{} {:#x}+{}", if is_region { "region" } else { "window" }, self.iova, self.len)
    }
}

impl KeyRecord {
    /// How `what`, which is `len` bytes at `iova`, leaves the key's range.
    pub(super) fn overstep(&self, what: &str, iova: u64, len: u64) -> String {
        let end = |start: u64, len: u64| u128::from(start) + u128::from(len);
        let past = end(iova, len).saturating_sub(end(self.iova, self.len)) as u64;
        if iova < self.iova {
            format!("{what} starts {} before {self}", counted(self.iova - iova, "byte"))
        } else {
            format!("{what} ends {} past {self}", counted(past, "byte"))
        }
    }
}

impl AddressSpace {
    /// A withdrawn key's record stays in the table until its place is used again.
    fn why_unknown(&self, name: &str, key: Key) -> String {
        let entry = self.segment.keys.get(Salt::of(&self.segment).index(key));
        let last = entry.map(|entry| entry.entry.record.last_written::<KeyRecord>());
        match last.filter(|last| last.key != Key(0) && last.key.with_variant(key.0) == key) {
            Some(newer) if newer.key != key => {
                format!("{name} {key} is wrong or out of date; {newer} has {}", newer.key)
            }
            Some(old) if old.access.contains(Access::LOCAL_READ) => {
                format!("{name} {key} was deregistered; it named {old}")
            }
            Some(old) => format!("{name} {key} was invalidated; it named {old}"),
            None => format!("no region has {name} {key}"),
        }
    }

    /// `None` if the key allows it. `what` is what to call it, such as "the write".
    fn objection(
        &self,
        what: &str,
        KeyUse { key, pd, rights, iova, len, through }: KeyUse,
    ) -> Option<String> {
        let name = if through.is_some() { "rkey" } else { "lkey" };
        let Ok(region) = self.look_up(key) else { return Some(self.why_unknown(name, key)) };
        let (record, missing) = (region.record, rights - region.record.access);
        Some(if record.pd != pd {
            format!(
                "{name} {key} belongs to another protection domain: PD {}, not PD {pd}",
                record.pd
            )
        } else if through.is_none()
            && !record.access.intersects(Access::LOCAL_READ | Access::NOTIFY)
        {
            format!("{name} {key} names {record}, and a window is only for remote access")
        } else if let Some(through) = through.filter(|_| region.is_tied_elsewhere(through)) {
            let tie = if record.access.contains(Access::OF_JOB) && record.job != through.job {
                format!("admits only {}, and the request is of {}", record.job, through.job)
            } else if record.access.contains(Access::ATTACHED) {
                "is attached to another QP".into()
            } else {
                format!("was bound through {}", record.qp)
            };
            format!("{name} {key} names {record}, which {tie}")
        } else if !missing.is_empty() {
            format!("{record} lacks {missing}")
        } else if let Some(addr) = record.address_of(iova, len) {
            let (lost, skip, _) = region
                .spans(addr, len)
                .find(|span| span.0.piece.addr == 0 && span.0.piece.start != 0)?;
            let at = lost.piece.start + skip;
            let context = self.segment.keys.get(Salt::of(&self.segment).index(record.region))?;
            if context.stats.facts().mode == AccessMode::GUEST {
                let at = at.wrapping_sub(record.addr).wrapping_add(record.iova);
                return Some(format!("the guest has no memory at {at:#x}, in {record}"));
            }
            format!(
                "the program has freed or unmapped {at:#x}, in {record}, and its pages could not be kept"
            )
        } else {
            record.overstep(what, iova, len)
        })
    }

    #[cold]
    pub(crate) fn why_refused(&self, what: &str, key_use: KeyUse) -> String {
        self.objection(what, key_use).unwrap_or_else(|| unmapped(key_use.iova, key_use.len))
    }

    /// The same for the first `len` bytes of a scatter/gather list.
    #[cold]
    pub(crate) fn why_list_refused(
        &self,
        list: &[Sge],
        (pd, rights): (u32, Access),
        mut left: u64,
    ) -> String {
        let objection = |(at, sge): (usize, &Sge)| {
            let len = left.min(sge.length.into());
            left -= len;
            let key_use = KeyUse { key: sge.lkey, pd, rights, iova: sge.addr, len, through: None };
            (len > 0).then(|| self.objection(&format!("sg_list[{at}]"), key_use))?
        };
        let Sge { addr, length, .. } = list.first().copied().unwrap_or_default();
        list.iter().enumerate().find_map(objection).unwrap_or_else(|| unmapped(addr, length.into()))
    }
}

fn unmapped(iova: u64, len: u64) -> String {
    format!("the key is good, but the pages behind {iova:#x}+{len} are unmapped or protected")
}
