//! What a node publishes about each of its QPs and XRC SRQs.

use super::Qpn;
use super::sealed::Sealed;
use softhca_control::atomic::AtomicU32;
use softhca_control::cards::{FIRST_FAILED_DOOR, QpCard, SlotImage};
use softhca_control::plain;
use softhca_control::segment::{RECORD_WORDS, SLOT_SIZE};
use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;
use zerocopy::FromBytes;

pub use softhca_control::cards::XRC_SRQ;

plain! {
    /// Where a receive ring is.
    struct RingInfo {
        offset: u64,
        /// A power of two; 0 if there is no ring.
        entries: u32,
        max_sge: u16,
        /// Nonzero if several senders take from it.
        shared: u16,
    }

    /// Where a CQ's lanes are.
    struct CqInfo {
        /// Tells this CQ from earlier ones in the same place.
        serial: u64,
        porch: u64,
        /// From the start of each sender's area.
        lane_offset: u64,
        lane_size: u32,
        timestamps: u32,
        /// The region for WRITEs with notify; 0 if there is none.
        notify_key: u32,
        /// The offset bits that its mode keeps.
        notify_mask: u32,
    }

    struct SlotRecord {
        /// The QP that it is connected to.
        partner: Qpn,
        /// Changes when the QP is reset or the slot reused.
        life: u32,
        /// For remote access.
        pd: u32,
        /// For the buffers of its receives. An SRQ may have its own.
        receive_pd: u32,
        access: u32,
        qkey: u32,
        xrcd: u32,
        /// For `Header::call_attention`.
        object: u32,
        /// Its number among the queues of its receive CQ.
        source: u32,
        kind: u8,
        min_rnr_timer: u8,
        pkey_index: u8,
        max_dest_rd_atomic: u8,
        /// The `rq_psn` and `path_mtu` that it was connected with.
        first_psn: u32,
        path_mtu: u32,
        ring: RingInfo,
        cq: CqInfo,
    }
}

/// Whether a QP takes requests. Senders move it from `Listening` to `Open`, and from either to a
/// failure; the owner does the rest.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Door {
    Closed,
    /// In RTR, and nothing has arrived yet.
    Listening,
    Open,
    /// A receive completed in error, which is the only report.
    ReceiveFailed = FIRST_FAILED_DOOR as isize,
    InvalidRequest,
    AccessViolation,
    Broken,
}

#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Slot {
    pub record: Sealed<RECORD_WORDS>,
    door: AtomicU32,
    /// For an XRC receive QP, whose packets any holder may come to answer: the next PSN, below the
    /// id of a node that is in the middle of a message.
    pub sequence: AtomicU32,
    pub card: QpCard,
}

/// Stands for a slot that does not exist.
pub static NO_SLOT: Slot = Slot {
    record: Sealed::empty(),
    door: AtomicU32::new(0),
    sequence: AtomicU32::new(0),
    card: QpCard::empty(),
};

const _: () = assert!(size_of::<Slot>() as u64 == SLOT_SIZE);
const _: () = assert!(offset_of!(Slot, card) == offset_of!(SlotImage, card));
const _: () = assert!(offset_of!(Slot, door) == offset_of!(SlotImage, door));

// Sequentially consistent: senders look after setting their marks, and the owner then waits for those.
impl Slot {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.door.load(SeqCst) == Door::Open as u32
    }

    pub fn door(&self) -> Door {
        use Door::*;
        let all = [Closed, Listening, Open, ReceiveFailed, InvalidRequest, AccessViolation];
        all.get(self.door.load(SeqCst) as usize).copied().unwrap_or(Broken)
    }

    pub fn set_door(&self, door: Door) {
        self.door.store(door as u32, SeqCst);
    }

    pub fn move_door(&self, from: Door, to: Door) -> bool {
        self.door.compare_exchange(from as u32, to as u32, SeqCst, SeqCst).is_ok()
    }
}

impl Door {
    pub fn has_failed(self) -> bool {
        !matches!(self, Door::Closed | Door::Listening | Door::Open)
    }
}
