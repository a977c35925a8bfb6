//! The line that goes with a QP's first error completion.

use super::states::State;
use super::{Core, Qp};
use crate::debug::{count, duration, reason, tell};
use crate::queue::wqe::QpType;
use crate::responder::peer::Peer;
use crate::responder::pkey_clash;
use crate::roce::MIN_ACK_TIMEOUT;
use crate::shm::notes;
use crate::shm::slot::{Door, SlotRecord};
use softhca_abi::*;
use softhca_control::debug::log::{self, Level};
use softhca_control::debug::status_name;
use softhca_control::limits::PKEYS;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// What a QP remembers, since it was last reset, in order to explain itself.
#[derive(Default)]
pub struct Story {
    told: bool,
    /// Why a sender failed the QP, until something is flushed for it.
    untold: Option<String>,
    /// The process that had the partner when the QP was connected.
    partner_pid: Option<u32>,
    pub first_psn: u32,
}

fn pid_of(peer: &Peer) -> u32 {
    peer.segment().header().gate.pid.load(Relaxed)
}

impl Qp {
    /// The living node of this fabric that has the QP's partner.
    fn partner_node(&self, core: &Core) -> Option<Arc<Peer>> {
        let path = &core.requester.path;
        let peer =
            (!path.is_remote).then(|| self.context.node.peers.peer(path.partner.node()))??;
        let is_same = core.story.partner_pid.is_none_or(|pid| pid == pid_of(&peer));
        (peer.segment().is_alive() && is_same).then_some(peer)
    }

    /// What the partner has published, if it is in this fabric and connected to us.
    pub(super) fn partner_record(&self, core: &Core) -> Option<SlotRecord> {
        let peer = self.partner_node(core)?;
        let slot = peer.segment().slots.get(usize::from(core.requester.path.partner.index()))?;
        slot.record
            .read::<SlotRecord>()
            .ok()
            .map(|read| read.1)
            .filter(|record| record.partner == self.qpn())
    }

    pub(super) fn meet_partner(&self, core: &mut Core) {
        if self.kind != QpType::Ud {
            core.story.partner_pid = self.partner_node(core).as_deref().map(pid_of);
        }
    }

    /// What can be seen of a partner in this fabric that does not answer.
    fn why_silent(&self, core: &Core) -> Option<String> {
        let (path, partner) = (&core.requester.path, core.requester.path.partner);
        let Some(peer) = self.partner_node(core) else {
            return Some(match core.story.partner_pid {
                Some(pid) => format!("the peer's process ({pid}) exited or closed the device"),
                None => format!("no process of this fabric has {partner}"),
            });
        };
        let slot = peer.segment().slots.get(usize::from(partner.index()))?;
        let facts = slot.card.facts();
        let state = State::from_verbs(facts.state.into()).filter(|_| facts.kind != 0);
        let state = state.map(|state| if slot.door().has_failed() { State::Error } else { state });
        let record = match (state, slot.record.read::<SlotRecord>()) {
            (Some(state @ (State::Reset | State::Init)), _) => {
                return Some(format!("the peer {partner} is still in {state}"));
            }
            (Some(State::Error), _) => return Some(format!("the peer {partner} is in ERR")),
            (Some(_), Ok((_, record))) => record,
            _ => return Some(format!("the peer {partner} was destroyed, or never existed")),
        };
        let pkey = PKEYS[usize::from(record.pkey_index) % PKEYS.len()];
        if record.kind != path.origin.kind as u8 {
            Some(format!("the peer {partner} is not of type {}", path.origin.kind))
        } else if record.partner != self.qpn() {
            Some(format!("the peer {partner} is connected to {}", record.partner))
        } else {
            pkey_clash(path.origin.pkey, pkey)
                .or_else(|| psn_mismatch(core, &record).filter(|_| core.sends_packets()))
        }
    }

    /// For failures that come of waiting, or of a NAK, and so have no reason of their own.
    fn infer_reason(&self, core: &Core, status: ibv_wc_status) -> String {
        let path = &core.requester.path;
        let host = Ipv6Addr::from({ core.attributes.address }.dgid).to_canonical();
        match status {
            IBV_WC_RNR_RETRY_EXC_ERR => {
                format!("the peer had no receive posted after {}", count(path.rnr_retry, "retry"))
            }
            IBV_WC_RETRY_EXC_ERR if self.context.node.segment.header().gate.is_port_down() => {
                "the port is down".into()
            }
            IBV_WC_RETRY_EXC_ERR => {
                (!path.is_remote).then(|| self.why_silent(core)).flatten().unwrap_or_else(|| {
                    let (tries, wait) = (count(path.retry_count + 1, "try"), path.ack_timeout());
                    let wait = duration(wait.unwrap_or(0).max(MIN_ACK_TIMEOUT));
                    if !core.sends_packets() {
                        format!(
                            "{} is ready, but this process cannot map or reach it",
                            path.partner
                        )
                    } else if self.context.node.service_lost.load(Relaxed) {
                        format!("the fabric's service has gone, and {host} did not answer")
                    } else {
                        format!("{} at {host} did not answer {tries} of {wait}", path.partner)
                    }
                })
            }
            IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR => {
                format!(
                    "{} at {host} refused it; if that is on softhca, its process says why",
                    path.partner
                )
            }
            IBV_WC_BAD_RESP_ERR => format!(
                "the response of {} does not fit the request; do the path MTUs differ?",
                path.partner
            ),
            IBV_WC_LOC_QP_OP_ERR | IBV_WC_LOC_LEN_ERR => {
                "its packets are too long for the interface's MTU".into()
            }
            _ => "its buffers are unmapped or protected".into(),
        }
    }

    /// Call it just before the oldest WQE fails with `status`.
    pub(super) fn explain_request(&self, core: &mut Core, status: ibv_wc_status) {
        let given = reason::take(status);
        let is_first = !std::mem::replace(&mut core.story.told, true);
        let Some(wqe) = core.requester.queue.current().map(|request| request.wqe) else { return };
        if !is_first || !log::is_on(Level::Error) {
            return;
        }
        let mut why = match wqe.fault {
            0 => given.unwrap_or_else(|| self.infer_reason(core, status)),
            _ => "--fault asked for it".into(),
        };
        let is_elsewhere = core.requester.path.is_remote
            || core.requester.path.partner.node() != self.qpn().node();
        if let Some(own) = self.context.node.keys.find(wqe.rkey)
            && status == IBV_WC_REM_ACCESS_ERR
            && is_elsewhere
        {
            why += &format!("; the rkey is that of this process's own {own}");
        }
        let (qpn, status) = (self.qpn(), status_name(status));
        tell(Level::Error, format_args!("{qpn}: {wqe} failed with {status}: {why}"));
    }

    /// Call it when a sender has failed the QP. The CQ explains a receive that failed.
    pub(super) fn note_failure(&self, core: &mut Core, door: Door) {
        if door != Door::ReceiveFailed && self.state() != State::Error {
            let note = notes::take(&self.context.node.segment, self.qpn());
            core.story.untold = Some(match (door, note) {
    (Door::Broken, Some(note)) => format!("could not take a message: {note}"),
    (Door::Broken, None) => "is broken: the program has closed the device's descriptors, or shared memory is damaged".into(),
    (_, note) => note.unwrap_or_else(|| "refused a request".into()),
});
        }
    }

    /// Call it just before something is flushed. A flush that the program asked for needs no words.
    pub(super) fn explain_flush(&self, core: &mut Core) {
        if let Some(why) = core.story.untold.take()
            && !std::mem::replace(&mut core.story.told, true)
            && !why.is_empty()
        {
            tell(Level::Error, format_args!("{}: its work is flushed, as it {why}", self.qpn()));
        }
    }
}

pub fn psn_mismatch(core: &Core, partner: &SlotRecord) -> Option<String> {
    let (ours, theirs) = (core.story.first_psn, partner.first_psn);
    (ours != theirs).then(|| format!("sq_psn is {ours:#x}, but the peer's rq_psn is {theirs:#x}"))
}
