//! The receiving side of a QP: every check that a request must pass, and what it then does.
//!
//! This code runs in whichever process has the request in hand. It sees the QP only through what
//! the owner has published, so the owner need not run at all.
//!
//! With `FAST`, a function handles only what is mapped and was valid the last time. It gives up on
//! anything else without a reason, having done nothing that the general case would not do again.

mod delegate;
mod execute;
mod keys;
mod nak;
mod receives;
mod unconnected;
mod view;

pub use {delegate::answer_delegated, execute::apply_atomic, nak::Side, view::pkey_clash};

use crate::memory::RegionCache;
use crate::peer::Peer;
use delegate::DelegatedAtomic;
use receives::Receives;
use softhca_os::wait_until;
use softhca_shm::{AccessGuard, Checksum, ReaderSlot, XRC_SRQ};
use softhca_types::{JobId, Nak, Opcode, Origin, Qpn, Result, Wqe, because, require};
use std::sync::Arc;
use std::time::Duration;
use view::QpView;

/// One destination of one sender: a QP, or an XRC SRQ behind its QP.
pub struct Responder {
    reader_slot: Option<ReaderSlot>,
    /// How often a guard has been set without one.
    visits: u32,
    /// The destination's process, and for XRC the QP's, for whoever closes that.
    peer: Arc<Peer>,
    xrc_peer: Option<Arc<Peer>>,
    target: Target,
}

/// The QP as its requests see it.
struct View {
    origin: Origin,
    /// What has the receives and the memory: the QP, or an XRC SRQ.
    dest: QpView,
    /// For XRC, the QP. It may belong to another process, even one that has exited.
    xrc_qp: Option<QpView>,
    /// That of the request in hand.
    job: JobId,
}

impl View {
    #[inline(always)]
    fn qp<const FAST: bool>(&self) -> &QpView {
        self.xrc_qp.as_ref().filter(|_| !FAST).unwrap_or(&self.dest)
    }
}

struct Target {
    view: View,
    /// The record under which we were last admitted. For XRC there is never one.
    admitted: Checksum,
    regions: RegionCache,
    notify_region: RegionCache<1>,
    receives: Receives,
    delegated: Option<DelegatedAtomic>,
    /// Whether we have changed the state of an XRC QP, which its holders are yet to be told.
    has_changed_xrc: bool,
    told_of_drop: bool,
}

/// The right to touch a destination's memory.
pub struct Admitted<'a> {
    guard: AccessGuard<'a>,
    _xrc_guard: Option<AccessGuard<'a>>,
    target: &'a mut Target,
}

impl Responder {
    /// `xrc_qp` is given if `dest` is an XRC SRQ.
    pub fn new(
        origin: Origin,
        dest: (Arc<Peer>, Qpn),
        xrc_qp: Option<(Arc<Peer>, Qpn)>,
    ) -> Box<Responder> {
        let (peer, xrc_peer) = (dest.0.clone(), xrc_qp.as_ref().map(|qp| qp.0.clone()));
        let (dest, xrc_qp) = (QpView::new(dest), xrc_qp.map(QpView::new));
        let view = View { origin, dest, xrc_qp, job: JobId::NONE };
        let (regions, notify_region, receives, delegated, has_changed_xrc, told_of_drop) =
            Default::default();
        let admitted = Checksum::NEVER;
        let target = Target {
            view,
            admitted,
            regions,
            notify_region,
            receives,
            delegated,
            has_changed_xrc,
            told_of_drop,
        };
        Box::new(Responder { reader_slot: None, visits: 0, peer, xrc_peer, target })
    }

    #[inline]
    pub fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }

    /// The number of the QP, or of the XRC SRQ.
    #[inline]
    pub fn number(&self) -> Qpn {
        self.target.view.dest.number
    }

    /// Asks for the cache line on which the destination may be spinning, so that it crosses while
    /// the request is being checked.
    #[inline(always)]
    pub fn prefetch(&self, wqe: &Wqe) {
        match wqe.opcode {
            Opcode::Write => self.target.regions.prefetch_for_write(wqe.rkey, wqe.remote_addr),
            Opcode::Send | Opcode::SendImm | Opcode::WriteImm => self.target.receives.prefetch(),
            _ => {}
        }
    }

    pub fn min_rnr_timer(&self) -> u8 {
        self.target.view.qp::<false>().record.min_rnr_timer
    }

    /// For packets, each of which says anew who it is from.
    pub fn set_origin(&mut self, origin: Origin) {
        if std::mem::replace(&mut self.target.view.origin, origin) != origin {
            self.target.admitted = Checksum::NEVER;
        }
    }

    /// Whether an atomic is in the hands of the destination's process. It must not happen twice.
    pub fn has_delegated(&self) -> bool {
        self.target.delegated.is_some()
    }

    pub fn holds_receive(&self) -> bool {
        self.target.receives.is_held
    }

    /// Whether the destination's CQ must be polled before another message can complete.
    pub fn lacks_room(&self) -> bool {
        self.target.receives.lacks_room()
    }

    /// Has unreliable messages stop waiting for room in the CQ, until there is some.
    pub fn stop_waiting_for_room(&mut self) {
        self.target.receives.cq_stays_full = true;
    }

    /// An XRC QP whose holders must be told that its state has changed.
    pub fn take_changed_xrc_qp(&mut self) -> Option<Qpn> {
        std::mem::take(&mut self.target.has_changed_xrc)
            .then(|| self.target.view.qp::<false>().number)
    }

    /// Sets the guards, and checks nothing.
    #[inline(always)]
    fn guard<const FAST: bool>(&mut self) -> Result<Admitted<'_>, Nak> {
        if self.reader_slot.is_none() {
            self.count_visit();
        }
        let hint = usize::from(self.target.view.origin.qpn.index());
        let guard = match &mut self.reader_slot {
            Some(slot) => slot.guard(),
            None => self.peer.guard(hint).ok_or(Nak::Busy)?,
        };
        let xrc = self.xrc_peer.as_ref().filter(|_| !FAST);
        let _xrc_guard = xrc.map(|peer| peer.guard(hint + 1).ok_or(Nak::Busy)).transpose()?;
        Ok(Admitted { guard, _xrc_guard, target: &mut self.target })
    }

    #[inline(never)]
    fn count_visit(&mut self) {
        const VISITS_FOR_A_SLOT: u32 = 1024;
        self.visits = (self.visits + 1) % VISITS_FOR_A_SLOT;
        if self.visits == 0 {
            self.reader_slot = self.peer.reader_slot();
        }
    }

    /// Checks that the destination takes our requests. One that finds nothing changed since the
    /// last time is not checked again.
    #[inline(always)]
    pub fn enter<const FAST: bool>(&mut self) -> Result<Admitted<'_>, Nak> {
        let visit = self.guard::<FAST>()?;
        let QpView { process, context, .. } = &visit.target.view.dest;
        let is_open = process.is_alive() && process.is_wide_open() && context.is_open();
        if !(is_open && context.record.checksum() == visit.target.admitted) {
            require(!FAST, Nak::Busy)?;
            visit.target.admit()?;
        }
        Ok(visit)
    }

    /// Has the owner post again a shared receive that was taken for a message that will not come
    /// this way. Nobody else can, while we live.
    #[cold]
    pub fn give_back_receive(&mut self) {
        const GUARD_WAIT: Duration = Duration::from_secs(1);
        let give_back =
            |Admitted { target: Target { view, receives, .. }, guard, .. }: Admitted| {
                receives.give_back(&guard, &view.dest)
            };
        wait_until(GUARD_WAIT, || {
            !self.holds_receive() || self.guard::<false>().map(give_back).is_ok()
        });
        self.target.receives.is_held = false;
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.give_back_receive();
    }
}

impl Admitted<'_> {
    /// Changes when the QP is reset or replaced, which ends any message that was under way.
    pub fn generation(&self) -> u32 {
        self.target.view.dest.record.generation
    }
}

impl Target {
    #[inline(never)]
    fn admit(&mut self) -> Result<(), Nak> {
        self.admitted = Checksum::NEVER;
        let Some(qp) = &mut self.view.xrc_qp else {
            self.refresh_dest()?;
            self.view.dest.admit(&self.view.origin)?;
            self.admitted = self.view.dest.checksum;
            return Ok(());
        };
        qp.refresh()?;
        self.has_changed_xrc |= qp.admit(&self.view.origin)?;
        let (domain, found) = (qp.record.xrcd, self.refresh_dest());
        let QpView { process, record, number, .. } = &self.view.dest;
        match found {
            Ok(()) if record.kind == XRC_SRQ && record.xrcd == domain => Ok(()),
            Err(Nak::Busy) => found,
            // If the QP has died with the SRQ, the service may be yet to withdraw it.
            Err(_) if !process.is_alive() || !process.opens_soon() => Err(Nak::Silent),
            _ => Err(because!(Nak::InvalidRequest, "the XRC domain has no SRQ {:#x}", number.0)),
        }
    }

    /// Checks that the destination's process is open, and brings our copy of its record up to date.
    fn refresh_dest(&mut self) -> Result<(), Nak> {
        let (dest, generation) = (&mut self.view.dest, self.receives.generation);
        require(dest.process.is_alive(), Nak::Silent)?;
        if !dest.process.is_open() {
            return Err(if dest.process.opens_soon() { Nak::Busy } else { Nak::Silent });
        }
        dest.refresh()?;
        if dest.record.generation != generation {
            self.receives.renew(dest.record.generation);
        }
        Ok(())
    }
}
