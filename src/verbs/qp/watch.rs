//! Looks at each request as it is posted, for `--check` and `--fault`.

use super::explain::psn_mismatch;
use super::states::State;
use super::{Core, Qp};
use crate::debug::{self, calls};
use crate::queue::send::Poster;
use crate::shm::Qpn;
use crate::verbs::audit::{Claim, Once, Sends};
use crate::verbs::context::mtu_bytes;
use crate::verbs::cq::Cq;
use std::sync::{Arc, OnceLock};

#[derive(Default)]
pub struct Watch {
    /// With `--check`.
    pub sends: Option<Arc<Sends>>,
    receives: OnceLock<Option<Claim>>,
    pub grh: Once,
    psn: Once,
    mtu: Once,
    fetches: Once,
}

impl Watch {
    /// `None` unless an option asks for it.
    pub fn new(qpn: Qpn, send_cq: &Cq) -> Option<Box<Watch>> {
        let sends = debug::is_checking().then(|| Sends::new(qpn, send_cq.capacity.clone()));
        let faults = debug::faults();
        (sends.is_some() || !faults.requests.is_empty() || !faults.calls.is_empty())
            .then(|| Box::new(Watch { sends, ..Watch::default() }))
    }
}

impl Qp {
    /// For a new QP.
    pub(super) fn start_watching(&self) {
        if let Some(sends) = self.watch.as_ref().and_then(|watch| watch.sends.as_ref()) {
            self.sending.report_to(sends.clone());
            if let Some(receiving) = &self.receiving {
                receiving.outlet.report_to(sends.clone());
                sends.receives.get_or_init(|| receiving.queue.clone());
            }
        }
    }

    /// For a QP that leaves RESET. Programs make some only to find out the limits.
    pub(super) fn check_queues(&self) {
        if let Some(capacity) = &self.sending.cq.capacity {
            capacity.admit(self.qpn(), "max_send_wr", self.cap.max_send_wr);
        }
        match (&self.receiving, &self.watch) {
            (Some(receiving), Some(watch)) if receiving.srq.is_some() => self.watch_receive(watch),
            (Some(receiving), _) => (receiving.outlet.cq.capacity.iter()).for_each(|capacity| {
                capacity.admit(self.qpn(), "max_recv_wr", self.cap.max_recv_wr)
            }),
            _ => {}
        }
    }

    #[cold]
    pub(super) fn watch_receive(&self, watch: &Watch) {
        watch.receives.get_or_init(|| {
            let receiving = self.receiving.as_ref()?;
            Some(receiving.outlet.cq.capacity.as_ref()?.claim(&receiving.queue))
        });
    }

    #[cold]
    pub(super) fn watch_batch(&self, watch: &Watch, poster: &mut Poster) {
        let mut fetches = false;
        poster.review(|request| {
            watch.sends.iter().for_each(|sends| sends.add(request, &self.context.node.keys));
            fetches |= request.wqe.opcode.fetches();
            calls::count_request()
        });
        if let Some(sends) = &watch.sends {
            self.check_partner(watch, &self.core.lock(), if fetches { sends.fetches() } else { 0 });
        }
    }

    /// Compares what only packets would show to differ.
    fn check_partner(&self, watch: &Watch, core: &Core, fetches: usize) {
        let Some(partner) = self.partner_record(core).filter(|_| self.state() == State::Rts) else {
            return;
        };
        let qpn = self.qpn();
        if let Some(mismatch) = psn_mismatch(core, &partner).filter(|_| self.kind.is_reliable()) {
            watch.psn.report(format_args!("{qpn}: the PSNs differ: {mismatch}"));
        }
        let [ours, theirs] = [core.attributes.path_mtu, partner.path_mtu % 8].map(mtu_bytes);
        if ours != theirs {
            watch
                .mtu
                .report(format_args!("{qpn}: the path MTU is {ours}, but the peer's is {theirs}"));
        }
        let (most, allowed) = (core.attributes.max_rd_atomic, partner.max_dest_rd_atomic);
        if fetches.min(most.into()) > allowed.into() {
            watch.fetches.report(format_args!(
                "{qpn}: {fetches} READs or atomics are outstanding and max_rd_atomic is {most}, \
                 but the peer's max_dest_rd_atomic is {allowed}"
            ));
        }
    }

    /// Outstanding work of this QP's own queues that names `key`.
    pub(super) fn find_work(&self, key: u32) -> Option<String> {
        let door = self.number.slot().door();
        if self.state() == State::Error || door.has_failed() {
            return None;
        }
        let send = self.watch.as_ref()?.sends.as_ref()?.user_of(key).map(|wqe| wqe.to_string());
        let receive = || {
            let receiving = self.receiving.as_ref()?;
            receiving.outlet.catch_up();
            receiving.queue.user_of(key).map(|wr_id| format!("a receive (wr_id {wr_id:#x})"))
        };
        send.or_else(receive).map(|work| format!("{work} of {}", self.qpn()))
    }
}
