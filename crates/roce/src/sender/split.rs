//! Chooses the WRITEs that travel as one WRITE Only for each packet.
//!
//! One system call takes packets of one length, and a WRITE's first packet is longer than the rest.
//! Split, a stream of WRITEs fills every call. But the responder no longer checks the whole range
//! before the first byte, so a WRITE is split only inside a range that it has accepted before.

use super::MAX_IN_FLIGHT;
use softhca_types::{Key, Opcode, Qpn, Wqe};
use std::ops::Range;

#[derive(Default)]
pub(super) struct Splitter {
    /// The last key that was written to, with its XRC SRQ. A region has no holes, so all between
    /// two WRITEs that have succeeded is good too.
    accepted: Option<((Key, Qpn), Range<u64>)>,
    /// A bit for each WQE in flight, as one that is sent again must keep its form.
    chosen: [u64; MAX_IN_FLIGHT as usize / 64],
}

fn target(wqe: &Wqe) -> Option<((Key, Qpn), Range<u64>)> {
    // A SEND's address may be uninitialised, and the key of an empty WRITE is not checked.
    if wqe.opcode != Opcode::Write || wqe.len == 0 {
        return None;
    }
    Some(((wqe.rkey, wqe.destination), wqe.remote_addr..wqe.remote_addr.checked_add(wqe.len)?))
}

fn place(number: u32) -> (usize, u32) {
    (number as usize % MAX_IN_FLIGHT as usize / 64, number % 64)
}

impl Splitter {
    pub fn note_success(&mut self, wqe: &Wqe) {
        let Some((key, range)) = target(wqe) else { return };
        let known = self.accepted.take().filter(|known| known.0 == key);
        let known = known.map_or(range.clone(), |known| known.1);
        self.accepted = Some((key, known.start.min(range.start)..known.end.max(range.end)));
    }

    /// For a WQE whose first packet is about to go for the first time.
    pub fn choose(&mut self, number: u32, wqe: &Wqe) {
        let splits =
            self.accepted.as_ref().zip(target(wqe)).is_some_and(|(known, (key, range))| {
                known.0 == key && known.1.start <= range.start && range.end <= known.1.end
            });
        let (word, bit) = place(number);
        self.chosen[word] = self.chosen[word] & !(1 << bit) | u64::from(splits) << bit;
    }

    pub fn splits(&self, number: u32) -> bool {
        let (word, bit) = place(number);
        self.chosen[word] >> bit & 1 != 0
    }
}
