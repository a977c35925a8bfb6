//! Where a sender that fails a QP leaves the reason for the QP's owner.
//!
//! QPs share the places, so a detail can be lost. They are mapped only when something has failed.

use crate::header::{MIN_SIZE, SegmentHeader};
use crate::segment::Segment;
use crate::seqlock::SeqLock;
use crate::shared::Shared;
use softhca_types::{Qpn, plain};

const PLACES: usize = 256;
type Place = SeqLock<31>;
/// They lie just before the QP contexts.
const SIZE: usize = PLACES * size_of::<Place>();
const _: () = assert!((size_of::<SegmentHeader>() + SIZE) as u64 <= MIN_SIZE / 16);

plain! {
    struct Detail { qpn: Qpn, text: [u8; 244] }
}

fn with_place<T>(segment: &Segment, qpn: Qpn, visit: impl FnOnce(&Place) -> T) -> Option<T> {
    let offset = segment.heap_area().start / 4 - SIZE as u64;
    let places = Shared::<[Place]>::of_file(segment.file(), offset..offset + SIZE as u64).ok()?;
    Some(visit(&places[usize::from(qpn.index()) % PLACES]))
}

pub fn leave(segment: &Segment, qpn: Qpn, text: &str) {
    let text = std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0));
    with_place(segment, qpn, |place| place.write(&Detail { qpn, text }));
}

/// Removes the detail for `qpn`, and returns it as text that is safe to print.
pub fn take(segment: &Segment, qpn: Qpn) -> Option<String> {
    with_place(segment, qpn, |place| {
        let (checksum, detail) =
            place.read::<Detail>().ok().filter(|(_, detail)| detail.qpn == qpn)?;
        place.clear_if(checksum);
        let printable = |&byte: &u8| if matches!(byte, b' '..=b'~') { byte.into() } else { '?' };
        Some(detail.text.iter().take_while(|&&byte| byte != 0).map(printable).collect())
    })?
}
