//! What `--check` keeps track of. None of it exists otherwise.

mod capacity;
mod sends;

pub use capacity::{Capacity, Claim};
pub use sends::Sends;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Reports one kind of hazard of one object, the first time.
#[derive(Default)]
pub struct Once(AtomicBool);

impl Once {
    pub fn report(&self, message: impl std::fmt::Display) {
        if !self.0.swap(true, Relaxed) {
            crate::debug::hazard(message);
        }
    }
}
