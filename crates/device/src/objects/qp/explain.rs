//! The line that goes with a QP's first error completion.

use super::{Core, Qp};
use softhca_abi::*;
use softhca_core::{Peer, Requester, pkey_clash};
use softhca_roce::MIN_ACK_TIMEOUT;
use softhca_shm::{QpRecord, ResponderState, error_detail};
use softhca_types::reason::counted;
use softhca_types::{Psn, QpPath, QpState, WorkRequest, reason};
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// What a QP remembers, since it was last reset, in order to explain itself.
#[derive(Default)]
pub struct FailureLog {
    told: bool,
    /// Why a sender failed the QP, until something is flushed for it.
    untold: Option<String>,
    /// The process that had the destination QP when this one was connected.
    dest_pid: Option<u32>,
    pub first_psn: Psn,
}

impl FailureLog {
    pub fn psn_mismatch(&self, theirs: &QpRecord) -> Option<String> {
        let (ours, theirs) = (self.first_psn.get(), theirs.first_psn.get());
        (ours != theirs)
            .then(|| format!("sq_psn is {ours:#x}, but the peer's rq_psn is {theirs:#x}"))
    }
}

fn pid_of(peer: &Peer) -> u32 {
    peer.segment().header().process.pid.load(Relaxed)
}

impl Qp {
    /// The living process of this fabric that has the destination QP.
    pub(super) fn destination_process(&self, core: &Core) -> Option<Arc<Peer>> {
        let path = Some(&core.requester.path).filter(|path| !path.is_remote())?;
        let peer = self.hca.fabric.peer(path.dest_qp.process()).ok()?;
        let is_same = core.failure.dest_pid.is_none_or(|pid| pid == pid_of(&peer));
        (peer.segment().is_alive() && is_same).then_some(peer)
    }

    pub(super) fn note_destination(&self, core: &mut Core) {
        core.failure.dest_pid = self.destination_process(core).as_deref().map(pid_of);
    }

    /// What can be seen of a destination in this fabric that does not answer.
    fn why_silent(&self, core: &Core) -> Option<String> {
        let (origin, dest_qp) = (core.requester.path.origin(), core.requester.path.dest_qp);
        let Some(peer) = self.destination_process(core) else {
            return Some(match core.failure.dest_pid {
                Some(pid) => format!("the peer's process ({pid}) exited or closed the device"),
                None => format!("no process of this fabric has {dest_qp}"),
            });
        };
        let context = peer.segment().qp_context(dest_qp)?;
        let (facts, has_failed) = (context.stats.facts(), context.state().has_failed());
        let state = QpState::from_repr(facts.state).filter(|_| facts.kind != 0);
        let is = match (
            state.map(|state| if has_failed { QpState::Error } else { state }),
            peer.segment().qp_record(dest_qp),
        ) {
            (Some(state @ (QpState::Reset | QpState::Init)), _) => format!("is still in {state}"),
            (Some(QpState::Error), _) => "is in ERR".into(),
            (None, _) | (_, None) => "was destroyed, or never existed".into(),
            (_, Some(theirs)) if theirs.kind != origin.responder as u8 => {
                format!("is not of type {}", origin.responder)
            }
            (_, Some(theirs)) if theirs.dest_qp != origin.qpn => {
                format!("is connected to {}", theirs.dest_qp)
            }
            (_, Some(theirs)) => {
                let psn_mismatch =
                    core.failure.psn_mismatch(&theirs).filter(|_| core.engines.sends_packets());
                return pkey_clash(origin.pkey, theirs.pkey).or(psn_mismatch);
            }
        };
        Some(format!("the peer {dest_qp} {is}"))
    }

    /// For failures that come of waiting, or of a NAK, and so have no reason of their own.
    fn infer_reason(&self, core: &Core, status: ibv_wc_status) -> String {
        let QpPath { dest_qp, address, retry, .. } = core.requester.path;
        let host = Ipv6Addr::from(address.dgid).to_canonical();
        let unanswered = || match (core.engines.sends_packets(), self.hca.has_failed()) {
            (false, _) => format!("{dest_qp} is ready, but this process cannot map or reach it"),
            (_, true) => format!("the fabric's service has gone, and {host} did not answer"),
            _ => {
                let wait = retry.ack_timeout().unwrap_or_default().max(MIN_ACK_TIMEOUT);
                format!(
                    "{dest_qp} at {host} did not answer {} of {wait:.1?}",
                    counted(retry.retry_cnt + 1, "try")
                )
            }
        };
        let own = &self.hca.fabric.segment.header().process;
        let device = self.init.pd.context.port.device;
        match status {
            IBV_WC_RNR_RETRY_EXC_ERR => format!(
                "the peer had no receive posted after {}",
                counted(retry.rnr_retry, "retry")
            ),
            IBV_WC_RETRY_EXC_ERR if own.is_port_down(Some(device)) => "the port is down".into(),
            IBV_WC_RETRY_EXC_ERR if address.is_remote != 0 => unanswered(),
            IBV_WC_RETRY_EXC_ERR => self.why_silent(core).unwrap_or_else(unanswered),
            IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR => format!(
                "{dest_qp} at {host} refused it; if that is on softhca, its process says why"
            ),
            IBV_WC_BAD_RESP_ERR => format!(
                "the response of {dest_qp} does not fit the request; do the path MTUs differ?"
            ),
            IBV_WC_LOC_QP_OP_ERR | IBV_WC_LOC_LEN_ERR => {
                "its packets are too long for the interface's MTU".into()
            }
            _ => "its buffers are unmapped or protected".into(),
        }
    }

    /// Call it just before the oldest request fails with `status`.
    pub(super) fn explain_request(&self, core: &mut Core, status: ibv_wc_status) {
        let (given, diag) = (reason::take(status), self.hca.diagnostics());
        let is_first = !std::mem::replace(&mut core.failure.told, true);
        let (Requester { queue, path, .. }, qpn) = (&core.requester, self.qpn());
        let Some(WorkRequest { wqe, .. }) = queue.current().filter(|_| is_first) else { return };
        diag.explain(qpn, wqe, status, || {
            let why = given.unwrap_or_else(|| self.infer_reason(core, status));
            let is_elsewhere = path.is_remote() || path.dest_qp.process() != qpn.process();
            match self.hca.keys().find(wqe.rkey) {
                Some(own) if status == IBV_WC_REM_ACCESS_ERR && is_elsewhere => {
                    format!("{why}; the rkey is that of this process's own {own}")
                }
                _ => why,
            }
        });
    }

    /// Call it when a sender has failed the QP. The CQ explains a receive that failed.
    pub(super) fn note_failure(&self, core: &mut Core, state: ResponderState) {
        const BROKEN: &str = "is broken: the program has closed the device's descriptors, or shared memory is damaged";
        if state != ResponderState::ReceiveFailed && self.state() != QpState::Error {
            core.failure.untold =
                Some(match (state, error_detail::take(&self.hca.fabric.segment, self.qpn())) {
                    (ResponderState::Broken, Some(why)) => {
                        format!("could not take a message: {why}")
                    }
                    (ResponderState::Broken, None) => BROKEN.into(),
                    (_, why) => why.unwrap_or_else(|| "refused a request".into()),
                });
        }
    }

    /// Call it just before something is flushed. A flush that the program asked for needs no words.
    pub(super) fn explain_flush(&self, core: &mut Core) {
        if let Some(why) = core.failure.untold.take()
            && !std::mem::replace(&mut core.failure.told, true)
            && !why.is_empty()
        {
            self.hca
                .diagnostics()
                .log
                .error(format_args!("{}: its work is flushed, as it {why}", self.name));
        }
    }
}
