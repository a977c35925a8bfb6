//! A QP as its senders see it, and whom it admits.

use super::peer::Peer;
use super::{Origin, Refusal, Result};
use crate::debug::reason::because;
use crate::queue::wqe::QpType;
use crate::shm::Qpn;
use crate::shm::sealed::{Missing, Seal};
use crate::shm::segment::One;
use crate::shm::slot::{Door, NO_SLOT, Slot, SlotRecord};
use crate::sys::require;
use softhca_abi::*;
use softhca_control::limits::PKEYS;
use softhca_control::segment::Counter;
use std::sync::Arc;
use zerocopy::FromZeros;

/// Why two P_Keys do not match. They must be of one partition, and one a full member.
pub fn pkey_clash(sent: u16, own: u16) -> Option<String> {
    const FULL_MEMBER: u16 = 0x8000;
    if (sent ^ own) & !FULL_MEMBER != 0 {
        return Some(format!("P_Key {sent:#x} is of another partition than {own:#x}"));
    }
    ((sent | own) & FULL_MEMBER == 0).then(|| {
        format!("both ends have P_Key {own:#x}, and limited members cannot reach each other")
    })
}

/// Our copy of what a node has published in one slot.
pub(super) struct Published {
    pub peer: Arc<Peer>,
    pub number: Qpn,
    pub slot: One<Slot>,
    pub seal: Seal,
    pub record: SlotRecord,
    /// The remote operations that the QP allows.
    pub rights: u32,
}

impl Published {
    pub fn new(peer: Arc<Peer>, number: Qpn) -> Published {
        let (segment, index) = (peer.segment(), usize::from(number.index()));
        let slot = segment
            .slots
            .one(index)
            .filter(|_| number.0 >> 16 == segment.node.into())
            .unwrap_or(One::from(&NO_SLOT));
        Published {
            peer,
            number,
            slot,
            seal: Seal::NEVER,
            record: SlotRecord::new_zeroed(),
            rights: 0,
        }
    }

    #[inline(always)]
    pub fn is_current(&self) -> bool {
        self.slot.record.seal() == self.seal
    }

    #[cold]
    pub fn refresh(&mut self) -> Result<()> {
        (self.seal, self.record) = self.slot.record.read().map_err(|missing| match missing {
            Missing::Empty => Refusal::Silent,
            Missing::Changing => Refusal::Busy,
        })?;
        let answered = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        self.rights =
            self.record.access & if self.record.max_dest_rd_atomic == 0 { !answered } else { !0 };
        Ok(())
    }

    /// Checks that the QP takes requests from `origin`.
    #[inline(always)]
    pub fn admit(&self, origin: &Origin) -> Result<()> {
        let (record, slot) = (&self.record, &*self.slot);
        require(record.kind == origin.kind as u8, Refusal::Silent)?;
        require(record.partner == origin.qpn || origin.kind == QpType::Ud, Refusal::Silent)?;
        if slot.is_open() && origin.pkey == PKEYS[0] {
            Ok(())
        } else {
            self.admit_unusual(origin, slot)
        }
    }

    #[cold]
    fn admit_unusual(&self, origin: &Origin, slot: &Slot) -> Result<()> {
        let segment = self.peer.segment();
        require(matches!(slot.door(), Door::Listening | Door::Open), Refusal::Silent)?;
        let own = PKEYS[usize::from(self.record.pkey_index) % PKEYS.len()];
        if let Some(why) = pkey_clash(origin.pkey, own) {
            segment.header().count(Counter::PkeyViolations, 1);
            // A reliable sender finds the reason when it times out.
            return Err(match origin.kind.is_reliable() {
                true => Refusal::Silent,
                false => because!(Refusal::Silent, "{why}"),
            });
        }
        if slot.move_door(Door::Listening, Door::Open) {
            segment.call_attention(self.record.object);
        }
        Ok(())
    }
}
