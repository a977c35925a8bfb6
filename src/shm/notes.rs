//! Where a sender that fails a QP leaves the reason for the QP's owner.
//!
//! QPs share the places, so a note can be lost. Notes are mapped only when something has failed.

use super::Qpn;
use super::sealed::Sealed;
use super::segment::{Segment, View};
use softhca_control::mapping::Mapping;
use softhca_control::plain;
use softhca_control::segment::{Header, MIN_SIZE};

const PLACES: usize = 256;
type Place = Sealed<31>;
/// They lie just before the slots.
const SIZE: usize = PLACES * size_of::<Place>();
const _: () = assert!((size_of::<Header>() + SIZE) as u64 <= MIN_SIZE / 16);

plain! {
    struct Note { qpn: Qpn, text: [u8; 244] }
}

fn with_place<T>(segment: &Segment, qpn: Qpn, visit: impl FnOnce(&Place) -> T) -> Option<T> {
    let offset = segment.heap_area().start / 4 - SIZE as u64;
    let places = View::<Place>::whole(Mapping::shared(segment.file(), offset, SIZE).ok()?).ok()?;
    Some(visit(&places[usize::from(qpn.index()) % PLACES]))
}

pub fn leave(segment: &Segment, qpn: Qpn, text: &str) {
    let text = std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0));
    with_place(segment, qpn, |place| place.write(&Note { qpn, text }));
}

/// Removes the note for `qpn`, and returns it as text that is safe to print.
pub fn take(segment: &Segment, qpn: Qpn) -> Option<String> {
    with_place(segment, qpn, |place| {
        let (seal, note) = place.read::<Note>().ok().filter(|(_, note)| note.qpn == qpn)?;
        place.clear_if(seal);
        let printable = |&byte: &u8| if matches!(byte, b' '..=b'~') { byte.into() } else { '?' };
        Some(note.text.iter().take_while(|&&byte| byte != 0).map(printable).collect())
    })?
}
