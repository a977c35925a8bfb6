//! Looks at each request as it is posted, for `--check` and `--fault`.

use super::{Core, Qp, QpAttributes, Receiving};
use crate::diag::{Claim, Sends};
use crate::objects::cq::Cq;
use softhca_core::{CqBinding, SqProducer};
use softhca_types::{Key, QpState, Qpn, mtu_bytes};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

#[derive(Default)]
pub struct Checks {
    /// With `--check`.
    pub sends: Option<Arc<Sends>>,
    receives: OnceLock<Option<Claim>>,
    // Whether each has been reported.
    pub grh: AtomicBool,
    psn: AtomicBool,
    mtu: AtomicBool,
    rd_atomic: AtomicBool,
}

impl Checks {
    /// `None` unless an option asks for it.
    pub(super) fn new(
        qpn: Qpn,
        QpAttributes { kind, send_cq, .. }: &QpAttributes,
        sending: &CqBinding,
        receiving: Option<&Receiving>,
    ) -> Option<Box<Checks>> {
        let (diag, receives) =
            (send_cq.context.hca.diagnostics(), receiving.map(|one| one.queue.clone()));
        let sends = diag
            .is_checking()
            .then(|| Sends::new(diag.clone(), (qpn, *kind), send_cq.capacity.clone(), receives));
        for binding in receiving.map(|one| &one.binding).into_iter().chain([sending]) {
            sends
                .clone()
                .into_iter()
                .for_each(|sends| binding.observe(Box::new(move |cqe| sends.complete(cqe))));
        }
        let is_needed =
            sends.is_some() || !diag.faults.requests.is_empty() || !diag.faults.calls.is_empty();
        is_needed.then(|| Box::new(Checks { sends, ..Checks::default() }))
    }
}

impl Qp {
    /// For a QP that leaves RESET. Programs make some only to find out the limits.
    pub(super) fn check_queues(&self) {
        let QpAttributes { send_cq, receive_cq, srq, cap, .. } = &self.init;
        let admit = |cq: &Arc<Cq>, name, size| {
            cq.capacity.iter().for_each(|all| all.admit(self.name, name, size))
        };
        admit(send_cq, "max_send_wr", cap.max_send_wr);
        receive_cq.iter().for_each(|cq| admit(cq, "max_recv_wr", cap.max_recv_wr));
        self.checks.iter().filter(|_| srq.is_some()).for_each(|checks| self.check_receive(checks));
    }

    #[cold]
    pub(super) fn check_receive(&self, checks: &Checks) {
        let capacity = self.init.receive_cq.as_ref().and_then(|cq| cq.capacity.as_ref());
        checks.receives.get_or_init(|| Some(capacity?.claim(&self.receiving.as_ref()?.queue)));
    }

    #[cold]
    pub(super) fn check_batch(&self, checks: &Checks, producer: &mut SqProducer) {
        let mut fetches = false;
        producer.review(|request| {
            checks.sends.iter().for_each(|sends| sends.add(request, self.hca.keys()));
            fetches |= request.wqe.opcode.is_rd_atomic();
            match self.hca.diagnostics().count_request() {
                0 => request.wqe.fault,
                injected => injected,
            }
        });
        if let Some(sends) = &checks.sends {
            self.check_destination(
                checks,
                &self.core.lock(),
                if fetches { sends.is_rd_atomic() } else { 0 },
            );
        }
    }

    /// Compares what only packets would show to differ.
    fn check_destination(&self, checks: &Checks, core: &Core, fetches: usize) {
        let (qpn, path, diag) = (self.qpn(), &core.requester.path, self.hca.diagnostics());
        let record =
            self.destination_process(core).and_then(|peer| peer.segment().qp_record(path.dest_qp));
        let Some(theirs) =
            record.filter(|theirs| theirs.dest_qp == qpn && self.state() == QpState::Rts)
        else {
            return;
        };
        if let Some(mismatch) =
            core.failure.psn_mismatch(&theirs).filter(|_| path.kind.is_reliable())
        {
            diag.report_once(&checks.psn, format_args!("{qpn}: the PSNs differ: {mismatch}"));
        }
        let (ours, mtu) = (path.mtu, mtu_bytes(theirs.path_mtu.into()));
        if ours != mtu.into() {
            diag.report_once(
                &checks.mtu,
                format_args!("{qpn}: the path MTU is {ours}, but the peer's is {mtu}"),
            );
        }
        let (most, allowed) = (path.max_rd_atomic, theirs.max_dest_rd_atomic);
        if fetches.min(most.into()) > allowed.into() {
            let ours =
                format!("{fetches} READs or atomics are outstanding and max_rd_atomic is {most}");
            diag.report_once(
                &checks.rd_atomic,
                format_args!("{qpn}: {ours}, but the peer's max_dest_rd_atomic is {allowed}"),
            );
        }
    }

    /// Outstanding work of this QP's own queues that names `key`.
    pub(super) fn find_work(&self, key: Key) -> Option<String> {
        if self.state() == QpState::Error || self.number.context.state().has_failed() {
            return None;
        }
        let send = self.checks.as_ref()?.sends.as_ref()?.user_of(key).map(|wqe| wqe.to_string());
        let receive = || {
            let receiving = self.receiving.as_ref()?;
            receiving.binding.catch_up();
            receiving.queue.user_of(key).map(|wr_id| format!("a receive (wr_id {wr_id:#x})"))
        };
        send.or_else(receive).map(|work| format!("{work} of {}", self.name))
    }
}
