//! One member of a fabric, which all of its open contexts share.

use super::aliases::AliasTable;
use crate::diag::Diagnostics;
use crate::fabric::{Fabric, Service};
use crate::memory::{Memory, Quiesce};
use crate::runtime::{ProgressThread, Runtime};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fd::BorrowedFd;
use softhca_core::Keys;
use softhca_shm::Heaps;
use softhca_types::{Key, Model, Qpn, Quota, Result};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub struct Config {
    /// Whether to use packets with everyone.
    pub wire: bool,
    pub diagnostics: Arc<Diagnostics>,
    /// Wraps the whole of the progress thread.
    pub thread_scope: fn(&mut dyn FnMut()),
}

impl Default for Config {
    fn default() -> Config {
        Config { wire: false, diagnostics: Arc::default(), thread_scope: |run| run() }
    }
}

#[derive(Default)]
pub(super) struct Quotas {
    pub pds: Quota,
    pub mrs: Quota,
    pub mws: Quota,
    pub ahs: Quota,
    pub cqs: Quota,
    pub qps: Quota,
    pub srqs: Quota,
    pub jobs: Quota,
    pub job_keys: Quota,
    pub device_memory: Mutex<u64>,
    pub last_pd: AtomicU32,
}

pub struct Hca {
    pub(super) fabric: Arc<Fabric>,
    pub(super) runtime: Arc<Runtime>,
    pub memory: Arc<dyn Memory>,
    pub(super) heaps: Heaps,
    pub(super) quotas: Quotas,
    pub(super) aliases: Arc<AliasTable>,
    /// The regions that are attached to RU QPs. It is held while one's key changes.
    pub(super) attachments: Mutex<FxHashMap<Key, Qpn>>,
    thread: Mutex<Option<ProgressThread>>,
}

impl Hca {
    /// Joins the fabric of `service`. `memory` is told where it may put what peers should see.
    pub fn join<M: Memory + 'static>(
        service: Service,
        config: Config,
        memory: impl FnOnce(&Heaps, Quiesce) -> Result<M>,
    ) -> Result<Arc<Hca>> {
        softhca_os::heap::check_malloc()?;
        softhca_os::lock::enable_bias();
        let fabric = Fabric::join(service, config.wire, config.diagnostics)?;
        let (runtime, heaps) = (Runtime::new(&fabric), Heaps::new(fabric.segment.clone()));
        let its = runtime.clone();
        let memory: Arc<dyn Memory> = Arc::new(memory(&heaps, Arc::new(move || its.quiesce()))?);
        let thread = ProgressThread::start(runtime.clone(), memory.clone(), config.thread_scope)?;
        let (quotas, thread) = (Quotas::default(), Mutex::new(Some(thread)));
        let (aliases, attachments) = (AliasTable::new(heaps.clone()), Mutex::default());
        Ok(Arc::new(Hca { fabric, runtime, memory, heaps, quotas, aliases, attachments, thread }))
    }

    /// Ends the progress thread and leaves the fabric, as dropping it does.
    pub fn leave(&self) {
        if let Some(thread) = self.thread.lock().take() {
            thread.stop(&self.fabric.segment);
            // A forked child may still have the socket.
            let _ = rustix::net::shutdown(self.service().socket(), rustix::net::Shutdown::Both);
        }
    }

    pub fn service(&self) -> &Service {
        &self.fabric.service
    }

    pub fn model(&self) -> Model {
        self.fabric.model
    }

    pub fn keys(&self) -> &Keys {
        &self.fabric.keys
    }

    pub fn diagnostics(&self) -> &Arc<Diagnostics> {
        &self.fabric.diag
    }

    /// Has the progress thread wake when `fd` is readable, and call `watcher` whenever it is awake.
    /// There can be one.
    pub fn watch(&self, fd: BorrowedFd, watcher: Box<dyn Fn() + Send + Sync>) -> Result<()> {
        self.runtime.watch(fd, watcher)
    }

    pub fn wake(&self) {
        self.fabric.segment.wake();
    }

    pub fn raise_fatal(&self) {
        self.runtime.lose_service();
    }

    /// The file that holds its shared pages.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.fabric.segment.file()
    }

    /// Whether it has raised DEVICE_FATAL.
    pub fn has_failed(&self) -> bool {
        self.service().is_lost.load(Relaxed)
    }

    /// Completes what has reached QP `qpn`, so that no disconnection overtakes it. It is
    /// async-signal-safe, and gives up after [`CATCH_UP_WAIT`](crate::CATCH_UP_WAIT).
    pub fn catch_up(&self, qpn: Qpn) {
        self.runtime.catch_up(qpn);
    }

    /// Sends the packets that are being held back, as the process exits.
    pub fn before_exit(&self) {
        if self.fabric.links.any_in_use() {
            self.runtime.scheduler.take_turns(usize::MAX);
            self.fabric.links.release(Duration::MAX);
        }
    }
}

impl Drop for Hca {
    fn drop(&mut self) {
        self.leave();
    }
}
