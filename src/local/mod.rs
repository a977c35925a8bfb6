//! The local engine: the posting thread itself moves the bytes into the other process.
//!
//! WQEs run one at a time and to the end, which gives every order that a QP promises.

pub mod mailbox;
mod relaxed;
mod transfer;

use crate::debug;
use crate::debug::reason::demand;
use crate::memory::copy::Pieces;
use crate::queue::send::Request;
use crate::queue::wqe::{QpType, is_multicast};
use crate::requester::{Buffers, Path, Requester, Stop, rnr_delay};
use crate::responder::peer::Peer;
use crate::responder::{Refusal, Responder, Side};
use crate::shm::Qpn;
use crate::sys::{now, require};
use rustc_hash::FxHashMap;
use softhca_abi::*;
use softhca_control::command::Gid;
use softhca_control::debug::log::Level;
use softhca_control::segment::Counter;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use transfer::{Halt, Transfer};

/// About how many bytes one call moves.
const SHARE: u64 = 1 << 20;
/// How many destinations a UD or XRC QP remembers.
const MAX_DESTINATIONS: usize = 4096;
/// How long an unreliable message waits for a busy receiver before it is dropped.
const UNRELIABLE_PATIENCE: u64 = 1_000_000_000;

/// What the engine needs to know of the fabric.
pub trait Directory: Send + Sync {
    fn peer(&self, node: u8) -> Option<Arc<Peer>>;
    fn members(&self, group: &Gid) -> Arc<[Qpn]>;
    /// The port's active MTU, which limits datagrams.
    fn mtu(&self) -> u64;
    /// Has the holders of an XRC QP look at its state.
    fn notify_holders(&self, qpn: Qpn);
    /// Sends a datagram that this engine cannot deliver.
    fn send_packet(
        &self,
        path: &Path,
        buffers: &mut Buffers,
        request: Request,
        to: Qpn,
    ) -> Result<(), Stop>;
}

pub struct Engine {
    directory: Arc<dyn Directory>,
    current: Option<Box<Responder>>,
    others: FxHashMap<Qpn, Box<Responder>>,
    /// Whether `current` is the QP's one partner, and no WQE is half done.
    is_straight: bool,
    /// The last destination that had no node.
    told_of_absence: Option<Qpn>,
    is_relaxed: bool,
    /// Whether `--fault` needs every WQE to go the long way.
    is_meddled_with: bool,
    /// The WQEs that have been carried out ahead of their turn.
    ahead: VecDeque<u32>,
    // The rest is about the oldest WQE.
    transfer: Transfer,
    /// Why it is being refused, and since when.
    refused: Option<(Refusal, u64)>,
    /// The members of its multicast group, and how many of them have been served.
    audience: Option<(Arc<[Qpn]>, usize)>,
}

impl Engine {
    pub fn new(directory: Arc<dyn Directory>) -> Engine {
        let ((others, transfer, ahead), faults) = (Default::default(), debug::faults());
        Engine {
            directory,
            current: None,
            others,
            is_straight: false,
            told_of_absence: None,
            is_relaxed: faults.relaxed,
            is_meddled_with: faults.relaxed || !faults.requests.is_empty(),
            ahead,
            transfer,
            refused: None,
            audience: None,
        }
    }

    /// Abandons the oldest WQE, and lets go of every destination.
    pub fn reset(&mut self) {
        *self = Engine::new(self.directory.clone());
    }

    /// Whether the oldest WQE has been tried.
    pub fn has_started(&self) -> bool {
        self.transfer.has_started() || self.refused.is_some()
    }

    /// Finds a connected QP's partner ahead of its first request.
    pub fn connect(&mut self, path: &Path) {
        if matches!(path.kind, QpType::Rc | QpType::Uc) && !path.is_remote {
            self.select(path, path.partner);
        }
    }

    /// Lets go of the segments of nodes that have exited.
    pub fn forget_the_dead(&mut self) {
        self.others.retain(|_, responder| responder.peer().segment().is_alive());
        self.current.take_if(|responder| !responder.peer().segment().is_alive());
    }

    /// Makes `destination` the current responder, or leaves none if its node is not there.
    #[cold]
    fn select(&mut self, path: &Path, destination: Qpn) {
        // A new responder holds no receive with the start of the message in it.
        self.transfer.start_over();
        if self.others.len() >= MAX_DESTINATIONS {
            self.others.clear();
        }
        if let Some(mut old) = self.current.take() {
            old.leave();
            self.others.insert(old.number(), old);
        }
        let known =
            self.others.remove(&destination).filter(|known| known.peer().segment().is_alive());
        self.current = known.or_else(|| {
            let peer = self.directory.peer(destination.node());
            if path.kind != QpType::XrcSend {
                return Some(Box::new(Responder::new(peer?, destination)));
            }
            // With no node for the SRQ, it is still the QP that refuses the request.
            let qp = self.directory.peer(path.partner.node())?;
            Some(Box::new(
                Responder::new(peer.unwrap_or(qp.clone()), destination).through(qp, path.partner),
            ))
        });
    }

    fn leave(&mut self) {
        self.current.iter_mut().for_each(|responder| responder.leave());
    }

    /// Runs WQEs until one cannot go on.
    #[inline(never)]
    pub fn advance(&mut self, requester: &mut Requester) -> Stop {
        let mut moved = 0;
        loop {
            let Requester { queue, buffers, path, hold_at } = requester;
            let request = match queue.current().filter(|_| *hold_at != Some(queue.oldest())) {
                None => return Stop::Idle,
                Some(_) if moved >= SHARE => return Stop::Yield,
                Some(request) => request,
            };
            moved += request.wqe.len;
            if self.send_mapped(path, buffers, request).is_some() {
                queue.retire(IBV_WC_SUCCESS);
                continue;
            }
            let outcome = self.send_any(requester);
            self.leave();
            if let Err(stop) = outcome {
                return stop;
            }
        }
    }

    /// The short way for a connected QP's usual request. `send_any` does whatever this gives up on.
    #[inline(always)]
    pub fn send_mapped(
        &mut self,
        path: &Path,
        buffers: &mut Buffers,
        request: Request,
    ) -> Option<()> {
        let responder = self.current.as_mut().filter(|_| self.is_straight)?;
        // SAFETY: the mark ends with this call.
        let _mark = unsafe { responder.visit(&path.origin) }?;
        transfer::run_mapped(path, buffers, request, responder)
    }

    #[inline(never)]
    fn send_any(&mut self, requester: &mut Requester) -> Result<(), Stop> {
        let is_done = self.is_relaxed && self.relax(requester);
        let Requester { queue, buffers, path, .. } = requester;
        let request = queue.current().ok_or(Stop::Idle)?;
        let outcome = match path.kind {
            _ if is_done => Ok(()),
            _ if request.wqe.opcode.is_local() => Err(Stop::Local),
            _ if path.is_remote => Err(Stop::Wire),
            QpType::Ud => self.send_datagram(path, buffers, request),
            QpType::XrcSend => self.send(path, buffers, request, request.wqe.destination),
            _ => self.send(path, buffers, request, path.partner),
        };
        self.is_straight = matches!(path.kind, QpType::Rc | QpType::Uc)
            && !self.has_started()
            && !self.is_meddled_with
            && self.current.as_ref().is_some_and(|one| !one.peer().needs_packets.load(Relaxed));
        outcome.map(|()| _ = queue.retire(IBV_WC_SUCCESS))
    }

    /// Sends to one destination. An unreliable request also succeeds by being dropped.
    fn send(
        &mut self,
        path: &Path,
        buffers: &mut Buffers,
        request: Request,
        to: Qpn,
    ) -> Result<(), Stop> {
        request.wqe.check().map_err(Stop::Failed)?;
        if self.current.as_ref().is_none_or(|current| current.number() != to) {
            self.select(path, to);
        }
        let outcome = match &mut self.current {
            // What has begun goes on here if it can: an atomic must not happen twice.
            Some(responder)
                if responder.peer().needs_packets.load(Relaxed) && !self.transfer.has_started() =>
            {
                Err(Halt::Stop(Stop::Wire))
            }
            Some(responder) => self.transfer.run(path, buffers, request, responder),
            None => {
                if !path.kind.is_reliable() && self.told_of_absence.replace(to) != Some(to) {
                    debug::tell(
                        Level::Info,
                        format_args!("a message for {to} was dropped: no process has that QP"),
                    );
                }
                Err(Halt::Refused(Refusal::Silent))
            }
        };
        match outcome {
            Ok(()) => {
                self.refused = None;
                if self.current.as_mut().is_some_and(|one| std::mem::take(&mut one.has_opened_xrc))
                {
                    self.leave();
                    self.directory.notify_holders(path.partner);
                }
                Ok(())
            }
            Err(Halt::Stop(Stop::Wire)) => {
                if let Some(responder) = &mut self.current {
                    responder.give_back_receive();
                    responder.peer().needs_packets.store(true, Relaxed);
                    // Its node id may come back as another process.
                    if !responder.peer().segment().is_alive() {
                        self.current = None;
                        return self.halted(Refusal::Silent.into(), path, buffers, request);
                    }
                }
                require(path.kind == QpType::Ud, Stop::Wire)?;
                self.directory.send_packet(path, buffers, request, to)
            }
            Err(halt) => self.halted(halt, path, buffers, request),
        }
    }

    fn send_datagram(
        &mut self,
        path: &Path,
        buffers: &mut Buffers,
        request: Request,
    ) -> Result<(), Stop> {
        let mtu = self.directory.mtu();
        request
            .wqe
            .check()
            .and_then(|()| {
                demand!(
                    request.wqe.len <= mtu,
                    IBV_WC_LOC_LEN_ERR,
                    "a datagram can have at most the MTU of {mtu} bytes"
                )
            })
            .map_err(Stop::Failed)?;
        if request.address().is_some_and(|address| address.is_remote != 0) {
            return self.directory.send_packet(path, buffers, request, request.wqe.destination);
        }
        let Some(group) =
            request.address().map(|address| &address.dgid).filter(|gid| is_multicast(gid))
        else {
            return self.send(path, buffers, request, request.wqe.destination);
        };
        check_buffers(buffers, request).map_err(Stop::Failed)?;
        if request.wqe.destination != Qpn::MULTICAST {
            return Ok(());
        }
        // The directory may have to ask the service, which no holder of a mark should wait for.
        self.leave();
        let (members, served) =
            self.audience.take().unwrap_or_else(|| (self.directory.members(group), 0));
        for (at, &member) in members.iter().enumerate().skip(served) {
            if !(path.skips_own_multicast && member == path.origin.qpn) {
                self.send(path, buffers, request, member)
                    .inspect_err(|_| self.audience = Some((members.clone(), at)))?;
            }
        }
        Ok(())
    }

    #[cold]
    fn halted(
        &mut self,
        halt: Halt,
        path: &Path,
        buffers: &mut Buffers,
        request: Request,
    ) -> Result<(), Stop> {
        let refusal = match halt {
            Halt::Refused(refusal) => refusal,
            Halt::Stop(stop) => {
                self.refused = None;
                return Err(stop);
            }
        };
        let mut rnr_timer = 0;
        if let Some(responder) = &mut self.current {
            rnr_timer = responder.min_rnr_timer();
            let failed = responder.refuse(refusal, path.kind, Side::Sender);
            responder.leave();
            if failed && path.kind == QpType::XrcSend {
                self.directory.notify_holders(path.partner);
            }
            // Its node id may come back as another process.
            if refusal == Refusal::Silent
                && (path.kind == QpType::XrcSend || !responder.peer().segment().is_alive())
            {
                self.current = None;
            }
        }
        // Hardware reads what it sends before it hears from the other side.
        if self.refused.is_none() && !request.wqe.opcode.fetches() {
            check_buffers(buffers, request).map_err(Stop::Failed)?;
        }
        let patience = match (refusal, path.kind.is_reliable()) {
            (Refusal::Busy, true) => None,
            (Refusal::Busy, false) => Some(UNRELIABLE_PATIENCE),
            (Refusal::Silent, true) => {
                path.ack_timeout().map(|wait| wait * (u64::from(path.retry_count) + 1))
            }
            (Refusal::NotReady, true) => {
                path.rnr_retries().map(|retries| u64::from(retries) * rnr_delay(rnr_timer))
            }
            _ => Some(0),
        };
        let now = now();
        let since =
            self.refused.filter(|earlier| earlier.0 == refusal).map_or(now, |earlier| earlier.1);
        let counters = buffers.node.segment().header();
        let is_rnr = refusal == Refusal::NotReady && path.kind.is_reliable();
        counters.count(Counter::RnrNaks, (is_rnr && since == now).into());
        if patience.is_none_or(|patience| now - since < patience) {
            self.refused = Some((refusal, since));
            return Err(Stop::Wait);
        }
        (self.refused, self.transfer) = Default::default();
        counters.count(Counter::Dropped, (!path.kind.is_reliable()).into());
        self.current
            .iter_mut()
            .for_each(|responder| responder.is_clogged |= refusal == Refusal::Busy);
        if path.kind.is_reliable() { Err(Stop::Failed(refusal.status())) } else { Ok(()) }
    }
}

fn check_buffers(buffers: &mut Buffers, request: Request) -> Result<(), ibv_wc_status> {
    buffers.locate(request, 0..request.wqe.len.min(SHARE), &mut Pieces::default())
}
