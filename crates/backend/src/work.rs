//! The send, receive and completion queues.

use crate::guest::{Guest, GuestCq, GuestQp, missing};
use crate::map::Map;
use crate::ring::{Broken, Chain, Ring};
use arrayvec::ArrayVec;
use rustix::io::Errno;
use slab::Slab;
use softhca_abi::*;
use softhca_device::{Ah, Qp};
use softhca_os::lock::AtHome;
use softhca_os::log::Log;
use softhca_types::QpState::{Init, Reset};
use softhca_types::limits::PORT;
use softhca_types::{
    Addressing, Opcode, Result, Sge, WorkRequest, Wqe, because, move_attributes, reason,
};
use softhca_virtio::work::{Completion, MAX_ENTRY, ReceiveEntry, SendEntry};
use softhca_virtio::{completion_queue, receive_queue, send_queue};
use std::sync::Arc;
use zerocopy::{FromBytes, IntoBytes};

/// How many entries or completions are moved together, so that their cache misses overlap.
pub const BATCH: usize = 32;
/// How many sends one round takes from a queue. Each may copy a megabyte, while all else waits.
const SENDS: u16 = 64;

pub struct Queues<'a> {
    pub rings: &'a mut [Ring],
    pub memory: Map<'a>,
    pub chains: &'a mut [Chain; BATCH],
}

#[cold]
fn too_short() -> Errno {
    because!(Errno::INVAL, "the entry is shorter than it says, or longer than any can be")
}

fn elements(bytes: &[u8], count: u32) -> Result<&[Sge]> {
    Ok(<[Sge]>::ref_from_prefix_with_elems(bytes, count as usize).map_err(|_| too_short())?.0)
}

fn post_receive(qp: &Arc<Qp>, bytes: &[u8]) -> Result<()> {
    let (entry, rest) = ReceiveEntry::read_from_prefix(bytes).map_err(|_| too_short())?;
    qp.post_receive(entry.wr_id, elements(rest, entry.num_sge)?)
}

fn post_send(qp: &Arc<Qp>, ahs: &Slab<Ah>, entry: &SendEntry, rest: &[u8]) -> Result<()> {
    let (mut wqe, ahn) = (entry.read(qp.init.kind.traits().addressing))
        .ok_or_else(|| because!(Errno::INVAL, "there is no opcode {}", entry.opcode))?;
    let data = match entry.inline_len() {
        Some(len) => {
            (wqe.len, wqe.is_inline) = (len as u64, true);
            rest.get(..len).ok_or_else(too_short)?
        }
        None => wqe.set_list(elements(rest, entry.count)?, qp.init.cap.max_send_sge).as_bytes(),
    };
    let (request, mut address) = (WorkRequest { wqe: &wqe, data, address: None }, None);
    if wqe.addressing == Addressing::Datagram {
        address =
            Some(&ahs.get(ahn as usize).ok_or_else(|| missing("address handle", ahn))?.address);
    } else if wqe.len > 0
        && wqe.sges <= 1
        && !wqe.opcode.is_atomic()
        && let Some(mut producer) = qp.producer.lock_at_home()
        && qp.post_fast(&mut producer, request).is_some()
    {
        return Ok(());
    }
    qp.post_send(|producer| producer.stage(WorkRequest { address, ..request }))
}

/// A driver should have refused the entry. A send fails in its turn if it can, and anything else
/// fails the QP at once.
#[cold]
fn refuse(log: &Log, qp: &Arc<Qp>, send: Option<u64>, errno: Errno) {
    let (why, is_alive) = (reason::take(errno), qp.describe().qp_state != IBV_QPS_ERR);
    if is_alive {
        let why = why.unwrap_or_else(|| errno.to_string());
        log.error(format_args!("{}: the guest has posted a bad entry: {why}", qp.name));
    }
    let post = |wr_id| {
        let (addressing, fault) = (qp.init.kind.traits().addressing, IBV_WC_LOC_QP_OP_ERR as u8);
        let wqe = &Wqe { addressing, fault, ..Wqe::new(Opcode::Send, wr_id, 0) };
        let address = Some(&zerocopy::FromZeros::new_zeroed());
        qp.post_send(|producer| producer.stage(WorkRequest { wqe, data: &[], address }))
    };
    if send.map(post) != Some(Ok(())) && is_alive {
        fail(qp);
    }
}

fn fail(qp: &Arc<Qp>) {
    let to = |qp_state| ibv_qp_attr { qp_state, port_num: PORT, ..Default::default() };
    if qp.modify(&to(IBV_QPS_ERR), IBV_QP_STATE).is_err() {
        // From RESET, the way leads through INIT.
        let needed = move_attributes(qp.init.kind, Reset, Init).unwrap_or_default().0;
        let _ = (qp.modify(&to(IBV_QPS_INIT), IBV_QP_STATE | needed))
            .and_then(|()| qp.modify(&to(IBV_QPS_ERR), IBV_QP_STATE));
    }
    qp.events.raise(IBV_EVENT_QP_FATAL);
}

/// How many more rounds will take the sends that the last one has left.
pub fn rounds_behind(guest: &Guest) -> u16 {
    guest.qps.iter().map(|qp| qp.due.saturating_sub(1) / SENDS).max().unwrap_or(0)
}

impl Queues<'_> {
    /// Has `post` carry out `count` entries of a queue. Each is given back afterwards, which tells
    /// the driver that it has taken effect.
    #[inline]
    fn drain(&mut self, queue: usize, count: u16, post: impl Fn(&[u8])) -> Result<bool, Broken> {
        let ring = &mut self.rings[queue];
        for left in (1..=usize::from(count)).rev().step_by(BATCH) {
            let chains = &mut self.chains[..left.min(BATCH)];
            ring.take(&self.memory, chains, MAX_ENTRY)?;
            chains.iter().for_each(|chain| post(&chain.input));
            chains.iter().try_for_each(|chain| ring.finish(&self.memory, chain, &[]))?;
        }
        Ok(count > 0)
    }

    /// One round: takes what has been posted, and delivers what has completed. Says whether there
    /// was any.
    pub fn work(&mut self, guest: &mut Guest) -> Result<bool, Broken> {
        // A send may tell a peer of a receive, so no send is taken that is newer than a receive left.
        for GuestQp { handle, due, .. } in &mut guest.qps {
            *due = self.rings[send_queue(*handle)].pending(&self.memory)?;
        }
        let (log, mut has_worked) = (guest.host.log(), false);
        for GuestQp { handle, qp, .. } in &guest.qps {
            let queue = receive_queue(*handle);
            let post = |bytes: &[u8]| {
                post_receive(qp, bytes).unwrap_or_else(|errno| refuse(log, qp, None, errno))
            };
            if self.drain(queue, self.rings[queue].pending(&self.memory)?, post)? {
                has_worked = true;
                self.rings[queue].interrupt(&self.memory)?;
            }
        }
        for GuestQp { handle, qp, due, .. } in &guest.qps {
            let post = |bytes: &[u8]| match SendEntry::read_from_prefix(bytes) {
                Ok((entry, rest)) => post_send(qp, &guest.ahs, &entry, rest)
                    .unwrap_or_else(|errno| refuse(log, qp, Some(entry.wr_id), errno)),
                Err(_) => refuse(log, qp, None, too_short()),
            };
            has_worked |= self.drain(send_queue(*handle), SENDS.min(*due), post)?;
        }
        has_worked |= self.deliver(guest)?;
        for GuestQp { handle, .. } in guest.qps.iter().filter(|qp| qp.due > 0) {
            self.rings[send_queue(*handle)].interrupt(&self.memory)?;
        }
        Ok(has_worked)
    }

    /// Moves completions into the buffers that the guest has posted, and says whether there were any.
    pub fn deliver(&mut self, Guest { cqs, qps, .. }: &mut Guest) -> Result<bool, Broken> {
        cqs.iter_mut().try_fold(false, |before, cq| Ok(self.deliver_from(cq, qps)? || before))
    }

    fn deliver_from(&mut self, cq: &mut GuestCq, qps: &[GuestQp]) -> Result<bool, Broken> {
        let ring = &mut self.rings[completion_queue(cq.handle)];
        let buffers = usize::from(ring.pending(&self.memory)?);
        let (mut room, mut fires) = (buffers, false);
        while room > 0 {
            let mut batch = ArrayVec::<_, BATCH>::new();
            cq.cq.poll(room.min(BATCH), |_, cqe, _| batch.push(*cqe));
            if batch.is_empty() {
                break;
            }
            ring.take(&self.memory, &mut self.chains[..batch.len()], 0)?;
            for (cqe, chain) in batch.iter().zip(&*self.chains) {
                let handle = qps.iter().find(|qp| qp.qp.name == cqe.qpn).map_or(0, |qp| qp.handle);
                if chain.room() < size_of::<Completion>() {
                    return Err(Broken("a buffer has no room for a completion".into()));
                }
                ring.finish(&self.memory, chain, Completion::new(cqe, handle).as_bytes())?;
                fires |= cq.armed.take_if(|solicited| !*solicited || cqe.is_solicited()).is_some();
            }
            room -= batch.len();
            if !batch.is_full() {
                break;
            }
        }
        // Without buffers, the completion that the driver is waiting for could never reach it.
        cq.is_starved = room == 0;
        cq.most_buffers = cq.most_buffers.max(buffers);
        // The ring hides an overrun from us, so the driver must look for it.
        let is_overfull = cq.most_buffers - room > cq.cq.queue.settings.depth as usize;
        if fires || room < buffers && (cq.is_starved || is_overfull) {
            ring.interrupt(&self.memory)?;
        }
        Ok(room < buffers)
    }

    /// Says which queues the driver must kick: with `wanted`, all that a sleeper could miss.
    pub fn want_kicks(&mut self, guest: &Guest, wanted: bool) -> Result<(), Broken> {
        for queue in
            guest.qps.iter().flat_map(|qp| [send_queue(qp.handle), receive_queue(qp.handle)])
        {
            self.rings[queue].want_kicks(&self.memory, wanted)?;
        }
        guest.cqs.iter().try_for_each(|cq| {
            self.rings[completion_queue(cq.handle)]
                .want_kicks(&self.memory, wanted && cq.is_starved)
        })
    }
}
