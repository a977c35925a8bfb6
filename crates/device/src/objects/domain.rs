//! Protection domains, the thread and parent domains that wrap them, and address handles.

use super::aliases::HeldAlias;
use super::census::Counted;
use super::context::Context;
use super::hca::Quotas;
use crate::diag::Diagnostics;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_core::SqProducer;
use softhca_os::buffer::Allocator;
use softhca_shm::Alias;
use softhca_shm::device_stats::Resource;
use softhca_types::limits::MAX_PD;
use softhca_types::{Address, Qpn, Result, Share, demand};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// The program's promise to use certain objects from one thread at a time.
pub struct ThreadDomain(());

impl ThreadDomain {
    /// # Safety
    /// Only one call at a time may post to a QP of this domain, reset it or hold its producer: see
    /// ibv_alloc_td(3).
    pub unsafe fn new() -> Arc<ThreadDomain> {
        Arc::new(ThreadDomain(()))
    }
}

pub struct Pd {
    pub context: Arc<Context>,
    /// A parent domain has the id of the domain that it wraps.
    pub id: u32,
    pub(super) allocator: Option<Arc<dyn Allocator>>,
    thread_domain: Option<Arc<ThreadDomain>>,
    wrapped: Result<Arc<Pd>, (Share, Counted)>,
}

impl Pd {
    pub fn new(context: Arc<Context>) -> Result<Arc<Pd>> {
        let Quotas { pds, last_pd, .. } = &context.hca.quotas;
        // The notify regions are in PD 0.
        let id = last_pd.fetch_add(1, Relaxed).wrapping_add(1).max(1);
        let wrapped = Err((pds.take(MAX_PD)?, Counted::new(&context.port, Resource::Pd)));
        Ok(Arc::new(Pd { context, id, allocator: None, thread_domain: None, wrapped }))
    }

    pub fn wrap(
        self: &Arc<Pd>,
        thread_domain: Option<Arc<ThreadDomain>>,
        allocator: Option<Arc<dyn Allocator>>,
    ) -> Result<Arc<Pd>> {
        demand!(!self.is_parent(), Errno::INVAL, "a parent domain cannot wrap another")?;
        let (context, wrapped) = (self.context.clone(), Ok(self.clone()));
        Ok(Arc::new(Pd { context, id: self.id, allocator, thread_domain, wrapped }))
    }

    pub fn is_parent(&self) -> bool {
        self.wrapped.is_ok()
    }

    pub fn is_single_threaded(&self) -> bool {
        self.thread_domain.is_some()
    }
}

/// For `--check`. `reported` belongs to the object that has the address.
pub(super) fn check_grh(address: &Address, diag: &Diagnostics, reported: &AtomicBool) {
    if address.is_global == 0 {
        let advice = "set is_global and grh.dgid";
        diag.report_once(
            reported,
            format_args!("an address has no GRH, which RoCE hardware refuses; {advice}"),
        );
    }
}

pub struct Ah {
    pub address: Address,
    /// The RU QP that it names, if any.
    pub name: Option<Qpn>,
    /// On EFA, a PD's handles for one GID share it.
    number: Option<HeldAlias>,
    pd: Arc<Pd>,
    _share: Share,
}

impl Ah {
    pub fn new(pd: Arc<Pd>, attr: &ibv_ah_attr, name: Option<Qpn>) -> Result<Ah> {
        let (context, hca) = (&pd.context, &pd.context.hca);
        let _share = hca.quotas.ahs.take(hca.model().limits().max_ah)?;
        let address = match name {
            Some(name) => context.resolve_ru(attr, name)?.address,
            None => context.port.resolve(attr)?,
        };
        check_grh(&address, hca.diagnostics(), &false.into());
        let alias = hca.model().is_efa().then(|| Alias::of_address(pd.id, address.dgid));
        let number = alias.map(|alias| hca.aliases.hold(alias, None)).transpose()?;
        Ok(Ah { address, name, number, pd, _share })
    }

    pub fn number(&self) -> Option<u16> {
        self.number.as_ref().map(|held| held.number as u16)
    }

    /// As a request of a QP takes it. That of an unconnected one fails if it has no port.
    #[inline]
    pub fn address_for(&self, producer: &SqProducer) -> Address {
        let is_usable = self.pd.id == producer.pd || !producer.kind.is_unconnected();
        Address { port_num: if is_usable { self.address.port_num } else { 0 }, ..self.address }
    }
}
