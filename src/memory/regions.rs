//! The registered regions, where their bytes are now, and which of them lie at an address.

use super::overlap;
use rangemap::RangeMap;
use rustc_hash::FxHashMap;
use softhca_core::{Backing, Piece, Translation};
use softhca_os::mapping::Mapping;
use softhca_shm::stats::AccessMode;
use softhca_types::Key;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

/// A region that is broken into more is lost.
const MOST_RUNS: usize = 256;

/// Equal only to its own clones.
pub struct Same<T>(pub Arc<T>);

impl<T> Clone for Same<T> {
    fn clone(&self) -> Self {
        Same(self.0.clone())
    }
}

impl<T> PartialEq for Same<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Eq for Same<T> {}

#[derive(Clone, PartialEq, Eq, Default)]
pub enum Holder {
    #[default]
    Program,
    /// The program has them, and may not let us at them.
    Protected,
    /// A mapping that we made before the program let go.
    Device(Same<Mapping>),
    Nobody,
}

/// Where some of a region's bytes are. Both shifts are added to their registered address, and wrap.
#[derive(Clone, PartialEq, Eq, Default)]
pub struct Placement {
    pub holder: Holder,
    pub shift: usize,
    /// With the shift that gives the offset in it.
    pub backing: Option<(Same<Backing>, usize)>,
}

/// Bytes of one region that have one placement.
#[derive(Clone)]
pub struct Run {
    pub key: Key,
    /// Tells the region from a later one with its key.
    serial: u64,
    pub is_writable: bool,
    /// As registered.
    pub range: Range<usize>,
    pub placement: Placement,
}

impl Run {
    /// Where the bytes are now.
    pub fn now(&self) -> Range<usize> {
        self.range.start.wrapping_add(self.placement.shift)
            ..self.range.end.wrapping_add(self.placement.shift)
    }

    pub fn is_the_programs(&self) -> bool {
        matches!(self.placement.holder, Holder::Program | Holder::Protected)
    }

    /// Whether it is where it was registered, and peers cannot map it.
    pub fn is_plain(&self) -> bool {
        self.placement == Placement::default()
    }

    /// The part that is now in `range`.
    pub fn within(&self, range: &Range<usize>) -> Option<Run> {
        let (part, shift) = (overlap(&self.now(), range)?, self.placement.shift);
        Some(Run {
            range: part.start.wrapping_sub(shift)..part.end.wrapping_sub(shift),
            ..self.clone()
        })
    }

    pub fn backing(&self) -> Option<&Arc<Backing>> {
        self.placement.backing.as_ref().map(|(backing, _)| &backing.0)
    }

    /// Where it lies in its backing's file.
    pub fn offsets(&self) -> Option<Range<u64>> {
        let (Same(backing), shift) = self.placement.backing.as_ref()?;
        let start = backing.record.offset + self.range.start.wrapping_add(*shift) as u64;
        Some(start..start + self.range.len() as u64)
    }

    /// The same bytes, whose first lies at file offset `offset` of `backing`.
    pub fn backed_by(mut self, backing: Arc<Backing>, offset: u64) -> Run {
        let shift = ((offset - backing.record.offset) as usize).wrapping_sub(self.range.start);
        self.placement.backing = Some((Same(backing), shift));
        self
    }

    /// The same bytes, with their first at `address`.
    pub fn moved_to(mut self, holder: Holder, address: usize) -> Run {
        (self.placement.holder, self.placement.shift) =
            (holder, address.wrapping_sub(self.range.start));
        self
    }

    pub fn lost(self) -> Run {
        Run { placement: Placement { holder: Holder::Nobody, ..Placement::default() }, ..self }
    }

    fn piece(&self) -> Piece {
        let Placement { holder, backing, .. } = &self.placement;
        Piece {
            start: self.range.start as u64,
            len: self.range.len() as u64,
            addr: if *holder == Holder::Nobody { 0 } else { self.now().start as u64 },
            is_protected: (*holder == Holder::Protected).into(),
            backing: backing.as_ref().map_or([0; 2], |(backing, _)| backing.0.reference),
            backing_offset: backing
                .as_ref()
                .map_or(0, |(_, shift)| self.range.start.wrapping_add(*shift) as u64),
        }
    }
}

pub struct Region {
    pub range: Range<usize>,
    pub translation: Translation,
    serial: u64,
    is_writable: bool,
    /// While there are any, its pages are being moved and requests wait.
    pub suspensions: u32,
    /// What is missing has the default.
    placements: RangeMap<usize, Placement>,
    /// Where else than in `range` the program has had its bytes.
    elsewhere: Vec<Range<usize>>,
}

impl Region {
    /// They cover it, in order.
    pub fn runs(&self) -> Vec<Run> {
        let (key, &Region { serial, is_writable, .. }) = (self.translation.key(), self);
        let placed =
            self.placements.iter().map(|(range, placement)| (range.clone(), placement.clone()));
        let rest = self.placements.gaps(&self.range).map(|range| (range, Placement::default()));
        let mut runs: Vec<_> = placed
            .chain(rest)
            .map(|(range, placement)| Run { key, serial, is_writable, range, placement })
            .collect();
        runs.sort_unstable_by_key(|run| run.range.start);
        runs
    }

    /// Tells requests, unless it is suspended.
    pub fn publish(&mut self) {
        if self.suspensions > 0 {
            return;
        }
        let mut runs = self.runs();
        if runs.len() > MOST_RUNS {
            runs = vec![Run { range: self.range.clone(), ..runs.swap_remove(0).lost() }];
            self.placements.insert(self.range.clone(), runs[0].placement.clone());
        }
        let pieces: Vec<_> =
            runs.iter().filter(|_| !self.placements.is_empty()).map(Run::piece).collect();
        // SAFETY: each run is the region's own bytes. We keep the mappings that we made, and hear
        // before the program removes one of its own.
        unsafe { self.translation.publish(&pieces) };
        let moved = || runs.iter().any(|run| !run.is_plain()).then_some(AccessMode::MOVED);
        if let Some(mode) =
            runs.iter().find_map(Run::backing).map(|backing| backing.mode).or_else(moved)
        {
            self.translation.set_mode(mode);
        }
    }
}

#[derive(Default)]
pub struct Regions {
    by_key: FxHashMap<Key, Box<Region>>,
    /// The bit length of a range's size, its start, and its region's key.
    by_address: BTreeSet<(u32, usize, u32)>,
    serial: u64,
}

fn entry(range: &Range<usize>, key: Key) -> (u32, usize, u32) {
    (usize::BITS - range.len().leading_zeros(), range.start, key.0)
}

impl Regions {
    pub fn insert(&mut self, range: Range<usize>, is_writable: bool, translation: Translation) {
        self.serial += 1;
        let (key, serial, (suspensions, placements, elsewhere)) =
            (translation.key(), self.serial, Default::default());
        self.by_address.insert(entry(&range, key));
        self.by_key.insert(
            key,
            Box::new(Region {
                range,
                translation,
                serial,
                is_writable,
                suspensions,
                placements,
                elsewhere,
            }),
        );
    }

    pub fn remove(&mut self, key: Key) -> Option<Box<Region>> {
        let region = self.by_key.remove(&key)?;
        for range in region.elsewhere.iter().chain([&region.range]) {
            self.by_address.remove(&entry(range, key));
        }
        Some(region)
    }

    pub fn get(&mut self, key: Key) -> Option<&mut Region> {
        self.by_key.get_mut(&key).map(|region| &mut **region)
    }

    /// The region of a run, unless it has been deregistered.
    pub fn of(&mut self, run: &Run) -> Option<&mut Region> {
        self.get(run.key).filter(|region| region.serial == run.serial)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Region> {
        self.by_key.values().map(|region| &**region)
    }

    /// Notes where a run is. Its region must then be published.
    pub fn place(&mut self, run: &Run) {
        let Some(region) = self.of(run) else { return };
        match run.is_plain() {
            true => region.placements.remove(run.range.clone()),
            false => region.placements.insert(run.range.clone(), run.placement.clone()),
        }
        if run.is_the_programs()
            && run.placement.shift != 0
            && !region.elsewhere.contains(&run.now())
        {
            region.elsewhere.push(run.now());
            self.by_address.insert(entry(&run.now(), run.key));
        }
    }

    /// What the program has of any region in `range`.
    pub fn runs_in(&self, range: &Range<usize>) -> Vec<Run> {
        let (mut keys, mut bits) = (BTreeSet::new(), 0);
        while let Some(&(found, ..)) =
            self.by_address.range((bits, 0, 0)..).next().filter(|_| !range.is_empty())
        {
            let earliest =
                range.start.saturating_sub(1usize.checked_shl(found).unwrap_or(usize::MAX));
            keys.extend(
                self.by_address
                    .range((found, earliest, 0)..(found, range.end, 0))
                    .map(|entry| entry.2),
            );
            bits = found + 1;
        }
        let regions = keys.into_iter().filter_map(|key| self.by_key.get(&Key(key)));
        regions
            .flat_map(|region| region.runs())
            .filter(Run::is_the_programs)
            .filter_map(|run| run.within(range))
            .collect()
    }
}
