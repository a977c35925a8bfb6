//! A QP as its senders see it, and whom it admits.

use crate::peer::Peer;
use softhca_shm::ProcessHeader;
use softhca_shm::{Checksum, Missing, NO_QP, QpContext, QpRecord, ResponderState, Shared};
use softhca_types::{Access, Counter, Nak, Origin, Qpn, Result, because, require};
use std::sync::Arc;
use zerocopy::FromZeros;

/// Why two P_Keys do not match. They must be of one partition, and one a full member: see
/// `pkey_match` in Linux's rxe_verbs.h.
pub fn pkey_clash(sent: u16, own: u16) -> Option<String> {
    const FULL_MEMBER: u16 = 0x8000;
    if (sent ^ own) & !FULL_MEMBER != 0 {
        return Some(format!("P_Key {sent:#x} is of another partition than {own:#x}"));
    }
    ((sent | own) & FULL_MEMBER == 0).then(|| {
        format!("both ends have P_Key {own:#x}, and limited members cannot reach each other")
    })
}

/// Our copy of what a process has published about one QP or XRC SRQ.
pub(super) struct QpView {
    pub peer: Arc<Peer>,
    pub number: Qpn,
    pub process: Shared<ProcessHeader>,
    pub context: Shared<QpContext>,
    pub checksum: Checksum,
    pub record: QpRecord,
    /// The remote operations that the QP allows.
    pub rights: Access,
}

impl QpView {
    pub fn new((peer, number): (Arc<Peer>, Qpn)) -> QpView {
        let (process, record) = (peer.segment().process_header(), QpRecord::new_zeroed());
        let context = peer.segment().qp_context(number).unwrap_or(Shared::from(&NO_QP));
        QpView {
            peer,
            number,
            process,
            context,
            checksum: Checksum::NEVER,
            record,
            rights: Access(0),
        }
    }

    pub fn refresh(&mut self) -> Result<(), Nak> {
        if self.context.record.checksum() != self.checksum {
            let nak = |missing| if missing == Missing::Changing { Nak::Busy } else { Nak::Silent };
            (self.checksum, self.record) = self.context.record.read().map_err(nak)?;
            self.rights = self.record.access;
            if self.record.max_dest_rd_atomic == 0 {
                self.rights -= Access::REMOTE_READ | Access::REMOTE_ATOMIC;
            }
        }
        Ok(())
    }

    /// Whether it has not been reset or destroyed since our copy. It may be in `ibv_modify_qp`.
    pub fn is_same_generation(&self) -> bool {
        self.context.record.checksum() != Checksum::EMPTY
            && self.context.generation() == self.record.generation
    }

    /// Checks that the QP takes requests from `origin`. Says whether this is the first that it
    /// gets.
    pub fn admit(&self, origin: &Origin) -> Result<bool, Nak> {
        let QpView { record, context, peer, .. } = self;
        let is_connected = record.dest_qp == origin.qpn || origin.responder.has_many_peers();
        require(
            record.kind == origin.responder as u8
                && is_connected
                && context.state().takes_requests(),
            Nak::Silent,
        )?;
        if let Some(why) = pkey_clash(origin.pkey, record.pkey) {
            peer.segment().header().count(Counter::PkeyViolations, 1);
            // A reliable sender finds the reason when it times out.
            return Err(if origin.responder.is_reliable() && !origin.responder.has_many_peers() {
                Nak::Silent
            } else {
                because!(Nak::Silent, "{why}")
            });
        }
        let is_first = !context.is_open()
            && context.move_state(ResponderState::Listening, ResponderState::Open);
        if is_first {
            peer.segment().interrupt(record.object);
        }
        Ok(is_first)
    }
}
