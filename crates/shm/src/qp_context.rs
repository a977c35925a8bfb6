//! What a process publishes about each of its QPs and XRC SRQs.

use crate::header::QP_CONTEXT_SIZE;
use crate::seqlock::SeqLock;
use crate::shareable;
use crate::stats::QpStats;
use softhca_abi::*;
use softhca_os::atomic::AtomicU32;
use softhca_types::limits::RECORD_WORDS;
use softhca_types::{Access, JobId, Key, Psn, Qpn, plain};
use std::sync::atomic::Ordering::SeqCst;
use zerocopy::FromZeros;

/// The `kind` of an XRC SRQ. Other kinds are `QpType`s.
pub const XRC_SRQ: u8 = 0x80;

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

    /// Where a CQ's CQE rings are.
    struct CqInfo {
        /// Tells this CQ from earlier ones in the same place.
        serial: u64,
        shared_state: u64,
        /// From the start of each sender's area.
        ring_offset: u64,
        ring_size: u32,
        timestamps: u32,
        /// The region for WRITEs with notify; 0 if there is none.
        notify_key: Key,
        /// The offset bits that its mode keeps.
        notify_mask: u32,
    }

    struct QpRecord {
        /// The QP that it is connected to.
        dest_qp: Qpn,
        /// Changes when the QP is reset or the context reused.
        generation: u32,
        /// For remote access.
        pd: u32,
        /// For the buffers of its receives. An SRQ may have its own.
        receive_pd: u32,
        access: Access,
        qkey: u32,
        xrcd: u32,
        /// For `SegmentHeader::interrupt`.
        object: u32,
        /// Its number among the queues of its receive CQ.
        source: u32,
        kind: u8,
        min_rnr_timer: u8,
        max_dest_rd_atomic: u8,
        /// The `path_mtu` and `rq_psn` that it was connected with.
        path_mtu: u8,
        first_psn: Psn,
        pkey: u16,
        /// Nonzero if the receives of an unconnected QP complete with notes.
        wants_notes: u8,
        /// Nonzero if a WRITE with immediate data uses no receive.
        spares_receives: u8,
        /// The number by which programs know it.
        name: Qpn,
        job: JobId,
        ring: RingInfo,
        cq: CqInfo,
    }
}

/// Whether a QP takes requests. Senders move it from `Listening` to `Open`, and from either to a
/// failure; the owner does the rest.
#[derive(Clone, Copy, PartialEq, Eq, Debug, strum::FromRepr)]
#[repr(u32)]
pub enum ResponderState {
    Closed,
    /// In RTR, and nothing has arrived yet.
    Listening,
    Open,
    /// A receive completed in error, which is the only report.
    ReceiveFailed,
    InvalidRequest,
    AccessViolation,
    Broken,
}

shareable! {
    #[repr(align(64))]
    pub struct QpContext {
        pub record: SeqLock<RECORD_WORDS>,
        state: AtomicU32,
        /// For an XRC receive QP, whose packets any holder may come to answer: the next PSN, below
        /// the id of a process that is in the middle of a message.
        pub sequence: AtomicU32,
        pub stats: QpStats,
    }
}

/// Stands for a QP that does not exist.
pub static NO_QP: QpContext = QpContext {
    record: SeqLock::empty(),
    state: AtomicU32::new(0),
    sequence: AtomicU32::new(0),
    stats: QpStats::empty(),
};

const _: () = assert!(size_of::<QpContext>() as u64 == QP_CONTEXT_SIZE);

// Sequentially consistent: senders look after setting their guards, and the owner then waits for
// those.
impl QpContext {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.state.load(SeqCst) == ResponderState::Open as u32
    }

    pub fn state(&self) -> ResponderState {
        ResponderState::from_repr(self.state.load(SeqCst)).unwrap_or(ResponderState::Broken)
    }

    pub fn set_state(&self, state: ResponderState) {
        self.state.store(state as u32, SeqCst);
    }

    pub fn move_state(&self, from: ResponderState, to: ResponderState) -> bool {
        self.state.compare_exchange(from as u32, to as u32, SeqCst, SeqCst).is_ok()
    }

    /// Fails the QP, if it takes requests.
    pub fn set_broken(&self) {
        let _ = [ResponderState::Listening, ResponderState::Open]
            .map(|from| self.move_state(from, ResponderState::Broken));
    }

    /// Keeps senders from finding it. Then wait for a grace period.
    pub fn withdraw(&self) {
        self.set_state(ResponderState::Closed);
        self.record.clear();
    }

    /// That of the last record, even while it is being rewritten.
    pub fn generation(&self) -> u32 {
        self.record.last_written::<QpRecord>().generation
    }
}

impl QpRecord {
    pub fn new(kind: u8, pd: u32, object: u32) -> QpRecord {
        QpRecord { kind, pd, object, ..QpRecord::new_zeroed() }
    }
}

impl ResponderState {
    pub fn takes_requests(self) -> bool {
        matches!(self, ResponderState::Listening | ResponderState::Open)
    }

    pub fn has_failed(self) -> bool {
        !self.takes_requests() && self != ResponderState::Closed
    }

    /// The event that reports why a sender failed the QP: see ibv_get_async_event(3).
    pub fn event(self) -> Option<ibv_event_type> {
        match self {
            ResponderState::InvalidRequest => Some(IBV_EVENT_QP_REQ_ERR),
            ResponderState::AccessViolation => Some(IBV_EVENT_QP_ACCESS_ERR),
            ResponderState::Broken => Some(IBV_EVENT_QP_FATAL),
            _ => None,
        }
    }
}
