//! What the driver needs of its way to the device.

use crate::arena::Arena;
use rustix::fd::BorrowedFd;
use softhca_types::Result;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

pub enum Place {
    /// Of a vhost-user back end.
    Socket(PathBuf),
    /// A function's folder in sysfs.
    Pci(PathBuf),
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (Place::Socket(path) | Place::Pci(path)) = self;
        path.display().fmt(f)
    }
}

/// The device's addresses of some 4 KiB pages, which hold until this is dropped.
pub struct Pages {
    pub list: Vec<u64>,
    pub(crate) _hold: Box<dyn Send + Sync>,
}

/// Memory that has been moved into a file: each run's offsets there, in order.
pub struct Shared<'a> {
    pub file: BorrowedFd<'a>,
    pub runs: Vec<Range<u64>>,
}

pub trait Transport: Send + Sync {
    fn arena(&self) -> &Arc<Arena>;

    /// The device's address of each page in a part of the arena. They hold for ever.
    fn expose(&self, offsets: Range<usize>) -> Result<Vec<u64>>;

    /// Lets the device reach a range of the program's memory. `shared` finds it in a file.
    fn pin<'a>(
        self: Arc<Self>,
        range: Range<usize>,
        shared: &dyn Fn() -> Result<Shared<'a>>,
    ) -> Result<Pages>;

    fn kick(&self, queue: usize);

    /// Readable at an interrupt, or when the device has gone.
    fn interrupts(&self) -> Vec<BorrowedFd<'_>>;

    /// Readies it for the next interrupt.
    fn acknowledge(&self);

    fn is_gone(&self) -> bool;

    /// After how long without an answer the device counts as gone.
    fn patience(&self) -> std::time::Duration;

    /// The device lets go of all memory.
    fn stop(&self);
}
