//! The memory that a device is given to work on.

use softhca_core::{Backing, Translation};
use softhca_types::{Access, Key, Result};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// Returns when every request that began before the call has finished with the device's memory.
pub type Quiesce = Arc<dyn Fn() + Send + Sync>;

/// # Safety
/// The device reads and writes what `check` accepts, behind the compiler's back, until the region
/// is closed.
pub unsafe trait Memory: Send + Sync {
    /// Checks a range of our addresses for `access`.
    fn check(&self, range: Range<usize>, access: Access) -> Result<()>;

    /// Looks after a range that has been checked, until the result is dropped.
    fn register(
        &self,
        _range: Range<usize>,
        _access: Access,
        translation: Translation,
    ) -> Box<dyn Send + Sync> {
        Box::new(translation)
    }

    /// Zeroed pages that peers can always map.
    fn allocate(&self, len: usize) -> Result<Arc<Backing>>;

    /// Whether it makes private memory shareable.
    fn adopts(&self) -> bool {
        false
    }

    /// Wraps all that the progress thread does between two sleeps, but for `tend`.
    fn while_awake(&self, work: &mut dyn FnMut()) {
        work()
    }

    /// The progress thread's call, with the regions that peers have been copying much of. Returns
    /// when to call again at the latest.
    fn tend(&self, _hot_regions: &[Key]) -> Option<Duration> {
        None
    }
}
