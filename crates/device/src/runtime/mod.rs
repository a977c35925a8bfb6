//! Does the work that no doorbell has finished, on any thread that polls or else on our own.

mod catch_up;
mod inline;
mod intake;
mod objects;
mod qpns;
mod scheduler;
mod spin;
mod thread;

pub use {catch_up::CATCH_UP_WAIT, objects::*, qpns::*, spin::Spin, thread::ProgressThread};

use crate::fabric::Fabric;
use intake::Intake;
use scheduler::Scheduler;
use softhca_shm::{Checksum, QpRecord};
use softhca_types::{QpType, Qpn};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

pub struct Runtime {
    pub scheduler: Arc<Scheduler>,
    pub fabric: Arc<Fabric>,
    pub objects: Arc<Objects>,
    pub qpns: Arc<Qpns>,
    pub inline: inline::InlineWatch,
    /// What the progress thread calls whenever it is awake.
    watcher: std::sync::OnceLock<Box<dyn Fn() + Send + Sync>>,
    intake: Intake,
    catch_up_request: AtomicU32,
}

impl Runtime {
    pub fn new(fabric: &Arc<Fabric>) -> Arc<Runtime> {
        let objects = Arc::<Objects>::default();
        let scheduler = Scheduler::new(fabric.segment.clone(), objects.clone());
        let qpns = Qpns::new(fabric.segment.clone(), fabric.is_networked, fabric.model);
        let (inline, watcher, intake, catch_up_request) = Default::default();
        Arc::new(Runtime {
            scheduler,
            fabric: fabric.clone(),
            objects,
            qpns,
            inline,
            watcher,
            intake,
            catch_up_request,
        })
    }

    /// Whether a poll that finds nothing could make something happen.
    #[inline]
    pub fn needs_help(&self) -> bool {
        self.scheduler.any() || self.fabric.links.any_in_use()
    }

    #[inline(never)]
    pub fn help(&self) {
        self.scheduler.help();
        if self.fabric.links.any_in_use() {
            self.poll_sockets();
        }
        self.run_timers(true);
        self.scheduler.serve_woken();
    }

    /// Called when a CQ is armed: the polling is probably about to stop.
    pub fn hand_over(&self) {
        self.scheduler.hand_over();
        if self.fabric.links.any_in_use() {
            self.need_thread();
        }
    }

    /// Returns when every request that began before the call has finished with our memory.
    pub fn quiesce(&self) {
        self.fabric.grace_period().wait();
        self.inline.place_all(&self.objects);
    }

    /// What answers the packets of QP `qpn`.
    pub fn object_of(&self, qpn: Qpn) -> Option<Arc<dyn Object>> {
        // A record that `ibv_modify_qp` is rewriting keeps its object, and the object checks `qpn`.
        let context = self.fabric.segment.qp_context(qpn);
        let own = (context.filter(|context| context.record.checksum() != Checksum::EMPTY))
            .map(|context| context.record.last_written::<QpRecord>())
            .filter(|record| record.kind != QpType::XrcRecv as u8);
        let first_handle = || self.objects.xrc_handles.lock().get(&qpn)?.first().copied();
        self.objects.get(own.map(|record| record.object).or_else(first_handle)?)
    }
}
