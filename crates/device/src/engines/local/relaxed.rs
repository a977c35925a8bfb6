//! For `--fault relaxed`: keeps only the order that the QP's type promises.
//!
//! WRITEs and SENDs overtake unfenced READs, and the end of a WRITE lands before the rest.
//! Completions stay in order. An atomic also reads, so it keeps its place.

use super::{Engine, SHARE, Transfer};
use softhca_abi::*;
use softhca_core::{Buffers, IoVec, Requester, Responder};
use softhca_os::sleep;
use softhca_types::{Opcode, Part, QpPath, WorkRequest, Wqe};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How many requests behind a READ are considered.
const REACH: u32 = 32;

/// Moves the last word of a valid WRITE, and gives the other side time to notice.
fn place_end_first(
    responder: &mut Responder,
    buffers: &mut Buffers,
    request: WorkRequest,
) -> Option<Transfer> {
    let WorkRequest { wqe, .. } = request;
    let part = (wqe.opcode.is_write() && wqe.len > 8).then(|| Part {
        offset: wqe.len - 8,
        len: 8,
        is_last: false,
    })?;
    buffers.check(request, wqe.len.min(SHARE)).ok()?;
    let (mut visit, wqe) =
        (responder.enter::<false>().ok()?, &Wqe { opcode: Opcode::Write, ..*wqe });
    let write = WorkRequest { wqe, ..request };
    visit
        .execute::<false>(write, part, |guard| {
            // SAFETY: the responder is this QP's.
            unsafe { buffers.locate::<false>(guard, request, part) }
        })
        .ok()?;
    sleep(Duration::from_micros(50));
    Some(Transfer { done: 0, generation: visit.generation(), early: 8 })
}

impl Engine {
    /// The responder for a request that could be tried out of turn.
    pub fn reachable(&mut self, path: &QpPath, wqe: &Wqe) -> Option<&mut Responder> {
        wqe.check().ok()?;
        self.select(path, path.destination(wqe));
        let is_unplugged = self.tally.is_unplugged(&self.fabric);
        let responder = self.current.as_deref_mut().filter(|_| !is_unplugged)?;
        let is_ready =
            !responder.peer().needs_packets.load(Relaxed) && responder.enter::<false>().is_ok();
        is_ready.then_some(responder)
    }

    /// If this fails, the request finds out why in its turn.
    pub fn send_out_of_turn(
        &mut self,
        path: &QpPath,
        buffers: &mut Buffers,
        request: WorkRequest,
    ) -> Option<()> {
        let responder = self.reachable(path, request.wqe).filter(|_| request.wqe.len <= SHARE)?;
        let mut transfer = place_end_first(responder, buffers, request).unwrap_or_default();
        transfer.step(responder, buffers, request).ok().inspect(|()| self.tally.add(request.wqe))
    }

    /// Lets the requests behind the oldest overtake it, as far as they may.
    fn reorder(&mut self, Requester { queue, buffers, path }: &mut Requester) -> Option<()> {
        let mut reads = 0;
        for number in (0..REACH).map(|ahead| queue.oldest().wrapping_add(ahead)) {
            let request = queue
                .startable(number)
                .filter(|next| reads == 0 || !next.wqe.has(IBV_SEND_FENCE))?;
            match request.wqe.opcode {
                Opcode::Read if reads < path.max_rd_atomic.max(1) => {
                    let mut visit = self.reachable(path, request.wqe)?.enter::<false>().ok()?;
                    let nothing = Part { offset: 0, len: 0, is_last: false };
                    visit
                        .execute::<false>(request, nothing, |_| Ok(IoVec::target(&mut [])))
                        .ok()?;
                    reads += 1;
                }
                opcode
                    if reads > 0
                        && (opcode.is_write() || opcode.is_send() && opcode != Opcode::SendInv) =>
                {
                    if !self.ahead.contains(&number) {
                        self.send_out_of_turn(path, buffers, request)?;
                        self.ahead.push_back(number);
                    }
                }
                _ => return None,
            }
        }
        Some(())
    }

    /// Call it before the oldest request is tried. Says whether that has been carried out already.
    #[cold]
    pub(super) fn relax(&mut self, requester: &mut Requester) -> bool {
        if self.ahead.front() == Some(&requester.queue.oldest()) {
            return self.ahead.pop_front().is_some();
        }
        if !self.has_started() {
            self.reorder(requester);
            let Requester { queue, buffers, path } = requester;
            let placed = queue.current().and_then(|request| {
                place_end_first(self.reachable(path, request.wqe)?, buffers, request)
            });
            self.transfer = placed.unwrap_or_default();
        }
        false
    }
}
