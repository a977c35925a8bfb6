//! The table of objects that other threads than their user's may call on.

use crate::engines::{Arrival, Status};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use slab::Slab;
use softhca_os::wait_until;
use softhca_shm::MAX_OBJECTS;
use softhca_types::{Key, Qpn, Result, require};
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub trait Object: Send + Sync {
    /// A sender has asked for a look at it, or a peer has left. The call may be spurious.
    fn on_interrupt(self: Arc<Self>);

    /// Its turn among those that wait. It stays in their list if this returns `Waiting` or more.
    fn take_turn(&self) -> Status {
        Status::Idle
    }

    /// Returns when the thread that is carrying out its requests, if any, has done so.
    fn wait_for_doorbell(&self) {}

    fn as_cq(&self) -> Option<&softhca_core::CompletionQueue> {
        None
    }

    /// For `--check`: outstanding work that names `key`.
    fn work_on(&self, _key: Key) -> Option<String> {
        None
    }

    /// Takes packets for QP `qpn`, unless it is not that QP or is not listening.
    fn take_packets(self: Arc<Self>, _qpn: Qpn, _arrival: &Arrival) -> Option<()> {
        None
    }
}

#[derive(Default)]
pub struct Objects {
    table: Mutex<Slab<Option<Weak<dyn Object>>>>,
    /// The handles of each XRC receive QP, oldest first.
    pub xrc_handles: Mutex<FxHashMap<Qpn, Vec<u32>>>,
}

/// A number in `Objects`, which is freed when dropped.
pub struct ObjectId {
    pub number: u32,
    objects: Arc<Objects>,
}

impl Objects {
    pub fn reserve(self: &Arc<Self>) -> Result<ObjectId> {
        let mut table = self.table.lock();
        require(table.vacant_key() < MAX_OBJECTS, Errno::NOMEM)?;
        Ok(ObjectId { number: table.insert(None) as u32, objects: self.clone() })
    }

    pub fn get(&self, number: u32) -> Option<Arc<dyn Object>> {
        self.table.lock().get(number as usize)?.as_ref()?.upgrade()
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.table.lock().iter().map(|(number, _)| number as u32).collect()
    }
}

impl ObjectId {
    pub fn open<T: Object + 'static>(&self, object: Arc<T>) {
        self.objects.table.lock()[self.number as usize] = Some(Arc::<T>::downgrade(&object));
    }

    /// Returns when `object` is the last reference.
    pub fn close<T>(&self, object: &Arc<T>) {
        self.objects.table.lock()[self.number as usize] = None;
        wait_until(Duration::MAX, || Arc::strong_count(object) == 1);
        // Pairs with the release of the last other reference.
        fence(Acquire);
    }
}

impl Drop for ObjectId {
    fn drop(&mut self) {
        self.objects.table.lock().remove(self.number as usize);
    }
}
