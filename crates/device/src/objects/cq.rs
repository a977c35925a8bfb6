//! Completion queues, as objects of a context.

use super::census::Counted;
use super::context::{Context, completion_vectors};
use super::domain::Pd;
use crate::diag::Capacity;
use crate::runtime::{Object, ObjectId, Runtime, Spin};
use softhca_core::{CompletionQueue, CqSettings, Events};
use softhca_os::event_pipe::EventPipe;
use softhca_shm::CqInfo;
use softhca_shm::device_stats::Resource;
use softhca_types::limits::MAX_CQ;
use softhca_types::reason::in_range;
use softhca_types::{Cqe, Key, Model, Note, Result, Share, efa, require_unused};
use std::sync::Arc;

#[derive(Default)]
pub struct CqAttributes {
    pub depth: u32,
    pub vector: u32,
    pub channel: Option<EventPipe>,
    pub timestamps: bool,
    pub ignore_overrun: bool,
    /// Whether the receives of unconnected QPs complete with notes.
    pub notes: bool,
    pub parent: Option<Arc<Pd>>,
    /// The notify region's key, and the offset bits that its mode keeps.
    pub notify: Option<(Arc<Key>, u32)>,
}

pub struct Cq {
    pub queue: Arc<CompletionQueue>,
    runtime: Arc<Runtime>,
    spin: Spin,
    pub context: Arc<Context>,
    pub(super) info: CqInfo,
    pub(super) notes: bool,
    /// With `--check`, unless it may overrun.
    pub(super) capacity: Option<Arc<Capacity>>,
    object: ObjectId,
    _uses: (CqAttributes, Share, Counted),
}

impl Cq {
    pub fn new(context: Arc<Context>, attributes: CqAttributes) -> Result<Arc<Cq>> {
        let (hca, CqAttributes { depth, timestamps, ignore_overrun, .. }) =
            (&context.hca, &attributes);
        in_range("comp_vector", attributes.vector, 0..=completion_vectors() - 1)?;
        let (share, object) = (hca.quotas.cqs.take(MAX_CQ)?, hca.runtime.objects.reserve()?);
        let (diag, runtime) = (hca.diagnostics(), hca.runtime.clone());
        let settings = CqSettings {
            depth: *depth,
            channel: attributes.channel.clone().map(Events::of_completions),
            async_events: context.events(),
            timestamps: *timestamps,
            ignore_overrun: *ignore_overrun,
            allocator: attributes.parent.as_ref().and_then(|pd| pd.allocator.clone()),
            object: object.number,
        };
        let queue =
            CompletionQueue::new(&hca.heaps, hca.fabric.keys.clone(), diag.log.clone(), settings)?;
        let (notify_key, notify_mask) =
            attributes.notify.as_ref().map_or((Key(0), 0), |(key, mask)| (**key, *mask));
        let info = CqInfo { notify_key, notify_mask, ..queue.info };
        let capacity =
            (diag.is_checking() && !ignore_overrun).then(|| Capacity::new(diag.clone(), *depth));
        let counted = Counted::new(&context.port, Resource::Cq);
        let cq = Arc::new(Cq {
            queue,
            runtime,
            spin: Spin::default(),
            context,
            info,
            notes: attributes.notes,
            capacity,
            object,
            _uses: (attributes, share, counted),
        });
        cq.object.open(cq.clone());
        Ok(cq)
    }

    /// Hands up to `most` entries to `take`, and counts them.
    #[inline(always)]
    pub fn poll(&self, most: usize, mut take: impl FnMut(usize, &Cqe, &Note)) -> usize {
        let helper = || self.runtime.needs_help().then_some(|| self.runtime.help());
        let found = self.queue.poll(most, helper, |at, cqe, note| match cqe.has_failed() {
            true => take(at, &self.show_failure(cqe), note),
            false => take(at, cqe, note),
        });
        self.spin.note_poll(found);
        found
    }

    /// EFA fills in the other fields of a failure too, and libfabric reads them.
    #[cold]
    fn show_failure(&self, cqe: &Cqe) -> Cqe {
        let fabric = &self.runtime.fabric;
        match (fabric.model, cqe.vendor_err) {
            (Model::Efa, 0) => Cqe { vendor_err: efa::vendor_err(cqe.status.into()), ..*cqe },
            (Model::Softhca, _) if fabric.diag.is_checking() => cqe.poisoned(),
            _ => *cqe,
        }
    }

    pub fn arm(&self, solicited_only: bool) {
        if self.queue.settings.channel.is_some() {
            self.queue.arm(solicited_only);
            self.runtime.hand_over();
        }
    }

    pub fn resize(&self, depth: u32) -> Result<()> {
        self.queue.resize(depth)?;
        self.capacity.iter().for_each(|capacity| capacity.set_depth(depth));
        Ok(())
    }

    pub fn close(self: &Arc<Cq>) -> Result<()> {
        require_unused(self.queue.users(), "queue").map(|()| self.object.close(self))
    }
}

impl Object for Cq {
    fn on_interrupt(self: Arc<Cq>) {
        if self.queue.on_interrupt() {
            self.runtime.inline.watch(self.object.number, &self.queue);
        }
    }

    fn as_cq(&self) -> Option<&CompletionQueue> {
        Some(&self.queue)
    }
}
