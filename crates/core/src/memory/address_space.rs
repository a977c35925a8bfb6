//! Turns a process's keys into places that this process can read and write.

use super::backing::Attachment;
use super::iovec::Place;
use super::keys::{KeyRecord, Keys, Salt};
use super::translation::{Piece, Reached, add_heat};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use softhca_os::maps;
use softhca_shm::{Checksum, KeyEntry, Missing, NO_KEY, SUSPENDED, Segment, Shared};
use softhca_types::{Access, JobId, Key, Qpn, Quota, Result, require};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use zerocopy::FromZeros;

/// The part of a transfer that is worth mapping, when the rest needs a system call anyway.
const WORTH_SPLITTING: u64 = 16 << 10;
/// How many pieces are searched for the one that the fast path starts with.
const WORTH_COMPARING: usize = 64;

/// The registered memory of one process: a peer's, or our own.
pub struct AddressSpace {
    pub segment: Arc<Segment>,
    reach: Reach,
    attachments: Mutex<Attachments>,
}

enum Reach {
    Own(Arc<Keys>),
    /// Our own, with the regions that are withdrawn or suspended: those wait for inline payloads.
    Inline(Arc<Keys>),
    /// With the thread by which the kernel finds its memory, or 0. Its main thread may have exited.
    /// The budget of mappings is shared among peers.
    Peer(i32, Quota),
}

#[derive(Default)]
struct Attachments {
    /// By the offset of their backing record.
    backings: FxHashMap<u64, Arc<Attachment>>,
    /// By the region's index, with its version.
    translations: FxHashMap<usize, (u64, Arc<[Reached]>)>,
    /// How many of both there must be before the stale ones are dropped.
    sweep_at: usize,
}

/// Why a key leads to no memory.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Miss {
    Refused,
    /// Its pages are being moved.
    Busy,
}

/// What a request asks of a key.
#[derive(Clone, Copy)]
pub struct KeyUse {
    pub key: Key,
    pub pd: u32,
    pub rights: Access,
    pub iova: u64,
    pub len: u64,
    pub through: Option<Through>,
}

/// The QP that a remote access comes through, and the job that it belongs to.
#[derive(Clone, Copy)]
pub struct Through {
    pub qpn: Qpn,
    pub job: JobId,
}

impl AddressSpace {
    pub fn of_peer(segment: Arc<Segment>, thread: i32, mappings: Quota) -> AddressSpace {
        AddressSpace {
            segment,
            reach: Reach::Peer(thread, mappings),
            attachments: Mutex::default(),
        }
    }

    pub fn own(keys: Arc<Keys>) -> AddressSpace {
        AddressSpace {
            segment: keys.segment.clone(),
            reach: Reach::Own(keys),
            attachments: Mutex::default(),
        }
    }

    pub(super) fn for_inline(keys: Arc<Keys>) -> AddressSpace {
        AddressSpace { reach: Reach::Inline(keys.clone()), ..AddressSpace::own(keys) }
    }

    /// Whether it is another process, which we may copy to and from.
    pub fn is_reachable_peer(&self) -> bool {
        matches!(self.reach, Reach::Peer(1.., _))
    }

    /// A peer's pieces, mapped as far as they can be.
    fn attach(&self, index: usize, version: u64, budget: &Quota) -> Option<Arc<[Reached]>> {
        let (Attachments { backings, translations, sweep_at }, keys) =
            (&mut *self.attachments.lock(), &self.segment.keys);
        if let Some((_, known)) = translations.get(&index).filter(|known| known.0 == version) {
            return Some(known.clone());
        }
        if backings.len() + translations.len() >= *sweep_at {
            translations.retain(|&index, known| keys[index].entry.version.load(SeqCst) == known.0);
            backings.retain(|_, attachment| attachment.is_current());
            *sweep_at = 2 * (backings.len() + translations.len()) + 4;
        }
        let mut map = |[offset, checksum]: [u64; 2]| {
            if backings.get(&offset).is_none_or(|known| known.checksum.0 != checksum) {
                backings.insert(
                    offset,
                    Arc::new(Attachment::new(&self.segment, offset, Checksum(checksum), budget)?),
                );
            }
            backings.get(&offset).cloned()
        };
        let reach = |piece: Piece| {
            let _attachment = (piece.backing[0] != 0).then(|| map(piece.backing)).flatten();
            let here = _attachment.as_ref().and_then(|found| {
                let start = found.range.start.checked_add(piece.backing_offset)?;
                (start.checked_add(piece.len)? <= found.range.end).then_some(start)
            });
            Reached { piece, here, _attachment }
        };
        let pieces: Arc<[_]> =
            Piece::read_all(&self.segment, &keys[index], version)?.into_iter().map(reach).collect();
        translations.insert(index, (version, pieces.clone()));
        Some(pieces)
    }

    pub(super) fn look_up(&self, key: Key) -> Result<Region, Miss> {
        let own = if let Reach::Own(keys) | Reach::Inline(keys) = &self.reach {
            Some(keys)
        } else {
            None
        };
        let salt = own.map_or_else(|| Salt::of(&self.segment), |keys| keys.salt);
        let shared = |key| {
            Some(self.segment.keys.element(salt.index(key))?.project(|context| &context.entry))
        };
        let trusted = |key| {
            own.map_or_else(|| shared(key), |keys| keys.private.element(salt.index(key)))
                .ok_or(Miss::Refused)
        };
        let miss = |is_changing| if is_changing { Miss::Busy } else { Miss::Refused };
        let source = trusted(key)?;
        let (checksum, record) =
            source.record.read::<KeyRecord>().map_err(|why| miss(why == Missing::Changing))?;
        let is_inline = matches!(self.reach, Reach::Inline(_));
        let entry = if is_inline { trusted(key)? } else { shared(key).ok_or(Miss::Refused)? };
        require(record.key == key, Miss::Refused)?;
        let published = entry.record.checksum();
        if published != checksum {
            return Err(miss(
                published == Checksum::WRITING || source.record.checksum() != checksum,
            ));
        }

        let (home, index) = (trusted(record.region)?, salt.index(record.region));
        let version = home.version.load(SeqCst);
        require(version != SUSPENDED || is_inline, Miss::Busy)?;
        let pieces = match &self.reach {
            _ if version == 0 => None,
            Reach::Peer(_, budget) => self.attach(index, version, budget),
            Reach::Own(keys) | Reach::Inline(keys) => keys.translations.lock().get(&index).cloned(),
        };
        require(is_inline || home.version.load(SeqCst) == version, Miss::Busy)?;
        require(is_inline || version == 0 || pieces.is_some(), Miss::Refused)?;
        let is_direct =
            own.is_some() && !record.access.intersects(Access::NULL | Access::ON_DEMAND);
        let piece =
            Piece { start: record.addr, len: record.len, addr: record.addr, ..Piece::default() };
        let whole = Reached { piece, here: is_direct.then_some(record.addr), _attachment: None };
        let version = if version == SUSPENDED { Checksum::NEVER.0 } else { version };
        let mut region = Region {
            record,
            checksum,
            entry,
            version,
            home,
            direct: Span::default(),
            whole,
            pieces,
        };
        region.direct = region
            .spans(record.addr, record.len)
            .take(WORTH_COMPARING)
            .filter_map(|(reached, ..)| region.span_of(reached))
            .max_by_key(|span| span.len)
            .unwrap_or_default();
        Ok(region)
    }

    /// Appends the places of a checked range. Fails if its pages are lost, or are ours and cannot
    /// be faulted in.
    pub(super) fn push_places(
        &self,
        region: &Region,
        addr: u64,
        len: u64,
        rights: Access,
        places: &mut Vec<(Place, usize)>,
    ) -> Option<()> {
        let is_mapped = region.spans(addr, len).all(|(reached, ..)| reached.here.is_some());
        let mut covered = 0;
        for (Reached { piece, here, .. }, skip, part) in region.spans(addr, len) {
            let there = piece.addr.wrapping_add(skip);
            let place = match (here, &self.reach) {
                (Some(here), reach)
                    if is_mapped
                        || part >= WORTH_SPLITTING
                        || !matches!(reach, Reach::Peer(..)) =>
                {
                    Place::Here(here.wrapping_add(skip) as usize)
                }
                _ if region.record.access.contains(Access::NULL) => Place::Nowhere,
                _ if piece.addr != piece.start && piece.addr == 0 => return None,
                (_, &Reach::Peer(thread, _)) => {
                    let key = region.record.region;
                    if here.is_none() && !region.record.access.contains(Access::ON_DEMAND) {
                        let context = self.segment.keys.get(Salt::of(&self.segment).index(key))?;
                        add_heat(&self.segment, context, key, piece.start + skip, part);
                    }
                    Place::There(thread, there)
                }
                _ => {
                    maps::fault_in(
                        there as usize..there.checked_add(part)? as usize,
                        rights.intersects(Access::WRITES),
                    )
                    .ok()?;
                    Place::Here(there as usize)
                }
            };
            places.push((place, part as usize));
            covered += part;
        }
        (covered == len).then_some(())
    }
}

/// A copy of a key's record, and where its memory is.
pub struct Region {
    pub record: KeyRecord,
    checksum: Checksum,
    entry: Shared<KeyEntry>,
    /// The version of its translation, and the entry that has that.
    version: u64,
    home: Shared<KeyEntry>,
    /// The mapped piece that was used last.
    pub(super) direct: Span,
    /// Stands for `pieces` if there are none.
    whole: Reached,
    pub(super) pieces: Option<Arc<[Reached]>>,
}

/// A range of the addresses in requests that is mapped here.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    start: u64,
    len: u64,
    /// Our address of `start`.
    here: u64,
}

impl Span {
    #[inline(always)]
    pub fn locate(&self, start: u64, len: u64) -> Option<*mut u8> {
        let offset = start.wrapping_sub(self.start);
        (offset < self.len && len <= self.len - offset)
            .then(|| self.here.wrapping_add(offset) as *mut u8)
    }
}

impl Region {
    pub(super) fn none() -> Region {
        let (record, entry, (version, direct, pieces)) =
            (KeyRecord::new_zeroed(), Shared::from(&NO_KEY), Default::default());
        let whole = Reached { piece: Piece::default(), here: None, _attachment: None };
        Region {
            record,
            checksum: Checksum::NEVER,
            home: entry.clone(),
            entry,
            version,
            direct,
            whole,
            pieces,
        }
    }

    #[inline(always)]
    pub(super) fn is_current(&self) -> bool {
        self.entry.record.checksum() == self.checksum
            && self.home.version.load(SeqCst) == self.version
    }

    /// The pieces that a range of registered addresses meets. With each come how much of it lies
    /// before the range, and how much inside.
    #[inline]
    pub(super) fn spans(&self, addr: u64, len: u64) -> impl Iterator<Item = (&Reached, u64, u64)> {
        let all = self.pieces.as_deref().unwrap_or(std::slice::from_ref(&self.whole));
        let (first, end) =
            (all.partition_point(|one| one.piece.range().end <= addr), addr.saturating_add(len));
        all[first..].iter().take_while(move |one| one.piece.start < end).filter_map(
            move |reached| {
                let range = reached.piece.range();
                let (from, to) = (addr.max(range.start), end.min(range.end));
                (from < to).then(|| (reached, from - range.start, to - from))
            },
        )
    }

    /// As much of a mapped piece as the key allows.
    pub(super) fn span_of(&self, Reached { piece, here, .. }: &Reached) -> Option<Span> {
        let KeyRecord { addr, iova, len, .. } = self.record;
        let (from, to) = (addr.max(piece.start), addr.saturating_add(len).min(piece.range().end));
        let (start, here) =
            ((from - addr).wrapping_add(iova), (*here)?.wrapping_add(from - piece.start));
        Some(Span { start, len: to.checked_sub(from)?, here })
    }

    /// Invalidates a window for its owner.
    pub(crate) fn invalidate(&self) {
        self.entry.record.clear_if(self.checksum);
    }

    /// Whether it is tied to another QP or another job than those of a remote access.
    #[inline(always)]
    pub(super) fn is_tied_elsewhere(&self, through: Option<Through>) -> bool {
        const OF_QP: Access = Access::TYPE_2.union(Access::ATTACHED);
        let KeyRecord { access, qp, job, .. } = &self.record;
        through.is_some_and(|through| {
            access.intersects(OF_QP | Access::OF_JOB)
                && (access.intersects(OF_QP) && *qp != through.qpn
                    || access.contains(Access::OF_JOB) && *job != through.job)
        })
    }

    #[inline(always)]
    pub(super) fn allows(&self, KeyUse { pd, rights, through, .. }: KeyUse) -> bool {
        self.record.pd == pd
            && self.record.access.contains(rights)
            && !self.is_tied_elsewhere(through)
    }

    /// The registered address, if the domain, every right and the range are as the key allows.
    pub(crate) fn check(&self, key_use: KeyUse) -> Option<u64> {
        self.record.address_of(key_use.iova, key_use.len).filter(|_| self.allows(key_use))
    }
}
