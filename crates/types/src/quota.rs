//! Counts one kind of object against its limit.

use crate::demand;
use crate::error::Result;
use crate::reason::counted;
use rustix::io::Errno;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Default)]
pub struct Quota(Arc<AtomicU32>);

/// One object's share of a quota. Relaxed: the count orders nothing.
pub struct Share(Quota);

impl Quota {
    pub fn take(&self, limit: u32) -> Result<Share> {
        let (taken, share) = (self.0.fetch_add(1, Relaxed), Share(self.clone()));
        demand!(
            taken < limit,
            Errno::NOMEM,
            "the process already has {limit} of them, which is the limit"
        )?;
        Ok(share)
    }

    pub fn taken(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

/// Refuses to close an object that has `users`, each of which is a `noun`.
pub fn require_unused(users: usize, noun: &str) -> Result<()> {
    demand!(users == 0, Errno::BUSY, "it is still in use by {}", counted(users as u64, noun))
}
