//! For `--fault relaxed`: keeps only the order that the QP's type promises.
//!
//! WRITEs and SENDs overtake unfenced READs, a datagram overtakes the one before it, and the end of
//! a WRITE lands before the rest. Completions stay in order. An atomic also reads, so it keeps its place.

use super::transfer::Transfer;
use super::{Engine, SHARE};
use crate::memory::copy::Pieces;
use crate::queue::send::Request;
use crate::queue::wqe::{Opcode, QpType, is_multicast};
use crate::requester::{Buffers, Path, Requester};
use crate::responder::Responder;
use crate::shm::Qpn;
use softhca_abi::*;
use std::sync::atomic::Ordering::Relaxed;

/// How many requests behind a READ are considered.
const REACH: u32 = 32;

impl Engine {
    /// The responder for a request that could be tried out of turn.
    fn reachable(&mut self, path: &Path, request: Request) -> Option<&mut Responder> {
        let (wqe, mtu) = (request.wqe, self.directory.mtu());
        let to: Qpn = if matches!(path.kind, QpType::Rc | QpType::Uc) {
            path.partner
        } else {
            wqe.destination
        };
        let is_ordinary = request.address().is_none_or(|address| {
            address.is_remote == 0 && !is_multicast(&address.dgid) && wqe.len <= mtu
        });
        if !is_ordinary || path.is_remote || wqe.check().is_err() {
            return None;
        }
        if self.current.as_ref().is_none_or(|current| current.number() != to) {
            self.select(path, to);
        }
        let responder = self.current.as_deref_mut()?;
        (!responder.peer().needs_packets.load(Relaxed) && responder.enter(&path.origin).is_ok())
            .then_some(responder)
    }

    /// Carries out a request ahead of its turn. If that fails, it finds out why in its turn.
    fn overtake(
        &mut self,
        path: &Path,
        buffers: &mut Buffers,
        request: Request,
        number: u32,
    ) -> Option<()> {
        if !self.ahead.contains(&number) {
            let responder = self.reachable(path, request).filter(|_| request.wqe.len <= SHARE)?;
            let mut transfer = Transfer::default();
            transfer.place_end_first(buffers, request, responder);
            transfer.run(path, buffers, request, responder).ok()?;
            self.ahead.push_back(number);
        }
        Some(())
    }

    /// Lets the requests behind the oldest overtake it, as far as they may.
    fn reorder(
        &mut self,
        Requester { queue, buffers, path, hold_at }: &mut Requester,
    ) -> Option<()> {
        let numbers = (0..REACH).map(|ahead| queue.oldest().wrapping_add(ahead));
        let mut requests = (numbers.take_while(|&number| *hold_at != Some(number)))
            .map_while(|number| Some((number, queue.get(number)?)));
        let mut reads = 0;
        if path.kind == QpType::Ud {
            let ((_, oldest), (number, next)) = (requests.next()?, requests.next()?);
            // Whatever follows a request that fails must be flushed.
            self.reachable(path, oldest)?;
            super::check_buffers(buffers, oldest).ok()?;
            return self.overtake(path, buffers, next, number);
        }
        for (number, request) in requests {
            let wqe = request.wqe;
            match wqe.opcode {
                _ if reads > 0 && wqe.has(IBV_SEND_FENCE) => return None,
                Opcode::Read if reads < path.max_fetches.max(1) => {
                    let remote = (wqe.rkey, wqe.remote_addr, wqe.len);
                    (self.reachable(path, request)?)
                        .locate_remote(IBV_ACCESS_REMOTE_READ, remote, 0..0, &mut Pieces::default())
                        .ok()?;
                    reads += 1;
                }
                Opcode::Write
                | Opcode::WriteImm
                | Opcode::WriteNotify
                | Opcode::Send
                | Opcode::SendImm
                    if reads > 0 =>
                {
                    self.overtake(path, buffers, request, number)?
                }
                _ => return None,
            }
        }
        Some(())
    }

    /// Call it before the oldest WQE is tried. Says whether that has been carried out already.
    #[cold]
    pub(super) fn relax(&mut self, requester: &mut Requester) -> bool {
        if self.ahead.front() == Some(&requester.queue.oldest()) {
            return self.ahead.pop_front().is_some();
        }
        if !self.has_started() {
            self.reorder(requester);
            let Requester { queue, buffers, path, .. } = requester;
            if let Some(request) = queue.current().filter(|request| request.wqe.opcode.writes())
                && self.reachable(path, request).is_some()
                && let Some(responder) = &mut self.current
            {
                self.transfer.place_end_first(buffers, request, responder);
            }
        }
        false
    }
}
