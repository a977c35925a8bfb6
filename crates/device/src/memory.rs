//! The memory that a device is given to work on.

use softhca_core::{Backed, Backing};
use softhca_types::{Access, Result};
use std::ops::Range;
use std::sync::Arc;

/// # Safety
/// The device reads and writes what `register` accepts, behind the compiler's back, until the
/// region is closed.
pub unsafe trait Memory: Send + Sync {
    /// Checks a range of our addresses for `access`, and finds shared memory behind it if it can.
    fn register(&self, range: Range<usize>, access: Access) -> Result<Backed>;

    /// Zeroed pages that peers can always map.
    fn allocate(&self, len: usize) -> Result<Arc<Backing>>;

    /// Whether `register` makes private memory shareable.
    fn adopts(&self) -> bool {
        false
    }

    /// Wraps all that the progress thread does between two sleeps.
    fn while_awake(&self, work: &mut dyn FnMut()) {
        work()
    }
}
