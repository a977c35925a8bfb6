//! Protection domains, and the thread and parent domains that wrap them.

use super::context::Context;
use super::table::Share;
use crate::debug::reason::demand;
use crate::sys::buffer::Allocator;
use crate::sys::{Errno, Result};
use softhca_control::limits::MAX_PD;
use std::sync::Arc;

/// Refuses to close an object that others hold a reference to.
pub fn require_unused<T>(object: &Arc<T>) -> Result<()> {
    let users = Arc::strong_count(object) - 1;
    demand!(
        users == 0,
        Errno::BUSY,
        "it is still in use by {}",
        crate::debug::count(users as u64, "object")
    )
}

/// The program's promise to use certain objects from one thread at a time.
pub struct ThreadDomain;

pub struct Pd {
    pub context: Arc<Context>,
    /// A parent domain has the id of the domain that it wraps.
    pub id: u32,
    pub allocator: Option<Arc<dyn Allocator>>,
    thread_domain: Option<Arc<ThreadDomain>>,
    wrapped: Option<Arc<Pd>>,
    _share: Option<Share>,
}

impl Pd {
    pub fn new(context: Arc<Context>) -> Result<Arc<Pd>> {
        let (id, share) = (context.node.serial(), context.node.quotas.pds.take(MAX_PD)?);
        Ok(Arc::new(Pd {
            context,
            id,
            allocator: None,
            thread_domain: None,
            wrapped: None,
            _share: Some(share),
        }))
    }

    pub fn wrap(
        self: &Arc<Pd>,
        thread_domain: Option<Arc<ThreadDomain>>,
        allocator: Option<Arc<dyn Allocator>>,
    ) -> Result<Arc<Pd>> {
        demand!(!self.is_parent(), Errno::INVAL, "a parent domain cannot wrap another")?;
        let (context, wrapped) = (self.context.clone(), Some(self.clone()));
        Ok(Arc::new(Pd { context, id: self.id, allocator, thread_domain, wrapped, _share: None }))
    }

    pub fn is_parent(&self) -> bool {
        self.wrapped.is_some()
    }

    pub fn is_single_threaded(&self) -> bool {
        self.thread_domain.is_some()
    }
}
