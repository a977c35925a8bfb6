//! Reads the stats of a whole process from its segment's file.

use crate::header::{QP_CONTEXT_SIZE, key_area, qp_context_offset};
use crate::key_context::KeyContext;
use crate::qp_context::QpContext;
use crate::stats::RegionFacts;
use rustix::fd::BorrowedFd;
use softhca_os::first_data;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::FromBytes;

/// The entries of a sparse table that have ever been written, with their indexes. Reading them
/// through a mapping would fill the holes.
fn written<T: FromBytes>(file: BorrowedFd, table: Range<u64>) -> impl Iterator<Item = (u64, T)> {
    const MOST: u64 = 1 << 20;
    let (size, mut next) = (size_of::<T>() as u64, table.start);
    let run = move || {
        let Range { start, end } = first_data(file, next..table.end).ok()??;
        next = end.min(start + MOST);
        let mut bytes = vec![0; (next - start) as usize];
        rustix::io::pread(file, &mut bytes, start).ok()?;
        let entries =
            bytes.chunks(size as usize).filter_map(|entry| T::read_from_bytes(entry).ok());
        Some(((start - table.start) / size..).zip(entries).collect::<Vec<_>>())
    };
    std::iter::from_fn(run).flatten()
}

pub fn qp_contexts(file: BorrowedFd, segment_size: u64) -> impl Iterator<Item = (u16, QpContext)> {
    let start = qp_context_offset(segment_size, 0);
    written(file, start..start + start.min(QP_CONTEXT_SIZE << 16))
        .map(|(at, context)| (at as u16, context))
}

pub fn regions(file: BorrowedFd, segment_size: u64) -> impl Iterator<Item = RegionFacts> {
    written::<KeyContext>(file, key_area(segment_size))
        .map(|(_, context)| context.stats.facts())
        .filter(|facts| facts.key != 0)
}

/// All the bytes that a process's requests have moved.
pub fn bytes_moved(file: BorrowedFd, segment_size: u64) -> u64 {
    qp_contexts(file, segment_size)
        .fold(0, |sum, (_, context)| sum.saturating_add(context.stats.bytes.load(Relaxed)))
}
