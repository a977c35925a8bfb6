//! Keeps a QP's card up to date, for `softhca status`.

use super::attributes::Attributes;
use super::states::State;
use super::{Core, Qp};
use crate::queue::wqe::QpType;
use crate::verbs::context::Context;
use softhca_control::cards::QpFacts;
use zerocopy::FromZeros;

/// What every kind of QP has.
pub fn facts(context: &Context, kind: QpType, state: State, attributes: &Attributes) -> QpFacts {
    let Attributes { address, dest_qp_num: peer, .. } = *attributes;
    QpFacts {
        peer_gid: address.dgid,
        peer,
        device: context.device,
        kind: kind as u8,
        state: state as u8,
        is_remote: (address.is_remote != 0).into(),
        ..QpFacts::new_zeroed()
    }
}

impl Qp {
    pub(super) fn show_state(&self, core: &Core) {
        let mut facts = facts(&self.context, self.kind, self.state(), &core.attributes);
        facts.send_depth = self.cap.max_send_wr;
        if let Some(receiving) = &self.receiving {
            facts.ring = receiving.queue.facts(receiving.srq.is_some());
        }
        self.number.slot().card.set_facts(facts);
    }

    /// A doorbell that finishes its work at once has nothing to show.
    pub(super) fn show_work(&self, core: &Core) {
        self.number.slot().card.set_work(core.requester.queue.pending(), core.sends_packets());
    }
}
