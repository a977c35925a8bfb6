//! Queue pairs.

use crate::arena::{MAX_SLOT, RING_SIZE};
use crate::device::Device;
use crate::objects::{Ah, Cq, Pd, check_address};
use crate::queues::{Cookie, Outstanding, Queues, new_life};
use crate::ring::SlotRing;
use parking_lot::Mutex;
use rustix::io::Errno;
use slab::Slab;
use softhca_abi::*;
use softhca_core::{Events, MIN_INLINE, SqProducer, SqSettings, refuse_receive};
use softhca_os::lock::{Guard, Lock};
use softhca_shm::NO_QP;
use softhca_types::reason::only_bits;
use softhca_types::{QpState, QpType, Qpn, Result, Sge, demand, require};
use softhca_virtio::control::{CreateQp, DestroyQp, NewQp, QueryQp};
use softhca_virtio::work::{OPCODES, ReceiveEntry, SendEntry};
use softhca_virtio::{MAX_QP, ModifyQp, receive_queue, send_queue};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

pub struct QpAttributes<'a> {
    pub kind: QpType,
    pub pd: Arc<Pd>,
    pub send_cq: &'a Cq,
    pub receive_cq: &'a Cq,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    /// The `send_ops_flags`.
    pub builders: u64,
}

/// The device's QP, which is destroyed with this.
struct Handle(Arc<Pd>, u32);

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.0.device.call(&DestroyQp { qpn: self.1 });
    }
}

pub struct Qp {
    pub producer: Lock<SqProducer>,
    queues: Arc<Queues>,
    /// The capacities that were granted.
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    handle: Handle,
}

impl Qp {
    pub fn new(init: QpAttributes) -> Result<Qp> {
        let QpAttributes { kind, pd, send_cq, receive_cq, mut cap, signal_all, builders } = init;
        let (device, context) = (pd.device.clone(), pd.local.context.clone());
        let agree = [send_cq, receive_cq].iter().all(|cq| Arc::ptr_eq(&cq.context, &context));
        demand!(agree, Errno::INVAL, "a CQ belongs to another context than the PD")?;
        only_bits("send_ops_flags", builders, kind.opcodes() & OPCODES, Errno::OPNOTSUPP)?;
        cap.max_inline_data = cap.max_inline_data.max(MIN_INLINE);
        let NewQp { qpn, number } = device.call(&CreateQp {
            pdn: pd.handle,
            qp_type: kind.shown() as u8,
            sq_sig_all: signal_all.into(),
            padding: 0,
            max_send_wr: cap.max_send_wr,
            max_send_sge: cap.max_send_sge,
            send_cqn: send_cq.handle,
            max_recv_wr: cap.max_recv_wr,
            max_recv_sge: cap.max_recv_sge,
            recv_cqn: receive_cq.handle,
            max_inline_data: cap.max_inline_data,
        })?;
        let (handle, number) = (Handle(pd, qpn), Qpn(number));
        require(qpn < MAX_QP, Errno::PROTO)?;
        device.prepare_ring(send_queue(qpn), MAX_SLOT)?;
        device.prepare_ring(receive_queue(qpn), MAX_SLOT / 2)?;
        let [sending, receiving] =
            [send_cq, receive_cq].map(|cq| cq.local.bind(cq.local.settings.object, None));
        let settings = SqSettings {
            kind,
            qpn: number,
            pd: handle.0.local.id,
            cap,
            signal_all,
            may_notify: false,
            writes_inline: false,
            allocator: None,
            context: (&NO_QP).into(),
        };
        let (mut producer, sends) = softhca_core::send_queue(settings, &sending)?;
        producer.allow_only(OPCODES);
        let (life, receives) =
            (new_life(&device.lives), Slab::with_capacity(cap.max_recv_wr as usize));
        let queues = Arc::new(Queues {
            handle: qpn,
            number,
            state: (QpState::Reset as u8).into(),
            outstanding: Mutex::new(Outstanding {
                life,
                sends,
                next_send: 0,
                receives,
                received: 0,
            }),
            events: Events::asynchronous(context.port.async_pipe.clone()),
            sending,
            receiving,
        });
        *device.qps[qpn as usize].lock() = Some(queues.clone());
        Ok(Qp { producer: Lock::new(producer), queues, cap, signal_all, handle })
    }

    fn device(&self) -> &Device {
        &self.handle.0.device
    }

    pub fn number(&self) -> Qpn {
        self.queues.number
    }

    pub fn events(&self) -> &Events {
        &self.queues.events
    }

    /// No completion or event reaches it afterwards.
    pub fn close(&self) {
        *self.device().qps[self.queues.handle as usize].lock() = None;
    }

    pub fn modify(&self, attr: &ibv_qp_attr, attr_mask: u32) -> Result<()> {
        let (queues, state) =
            (&self.queues, (attr_mask & IBV_QP_STATE != 0).then_some(attr.qp_state));
        if attr_mask & IBV_QP_AV != 0 {
            check_address(&attr.ah_attr)?;
        }
        let producer = (state == Some(IBV_QPS_RESET)).then(|| self.producer.lock());
        self.device().call(&ModifyQp { qpn: queues.handle, attr_mask, ..(*attr).into() })?;
        if let Some(mut producer) = producer {
            let outstanding = &mut *queues.outstanding.lock();
            queues.sending.purge();
            queues.receiving.purge();
            producer.reset(&mut outstanding.sends);
            outstanding.receives.clear();
            (outstanding.life, outstanding.next_send, outstanding.received) = (
                new_life(&self.device().lives),
                outstanding.sends.oldest(),
                queues.receiving.freed(),
            );
        }
        state.inspect(|&state| queues.state.store(state as u8, Relaxed));
        Ok(())
    }

    pub fn describe(&self) -> Result<ibv_qp_attr> {
        let query = QueryQp { qpn: self.queues.handle, attr_mask: u32::MAX };
        let attr = ibv_qp_attr::from(self.device().call(&query)?);
        Ok(ibv_qp_attr { cur_qp_state: attr.qp_state, ..attr })
    }

    #[inline]
    pub fn require_state(&self, needed: QpState) -> Result<()> {
        let state = QpState::from_repr(self.queues.state.load(Relaxed)).unwrap_or(QpState::Error);
        state.require(needed, self.number())
    }

    /// Has `stage` add requests to the send queue, and gives the device those that it has added.
    pub fn post_send(&self, stage: impl FnOnce(&mut SqProducer) -> Result<()>) -> Result<()> {
        let mut producer = self.producer.lock();
        self.require_state(QpState::Rts)?;
        producer.begin();
        let outcome = stage(&mut producer);
        self.submit(producer);
        outcome
    }

    /// Waits until the device has no more than `most` of a ring's entries.
    #[inline]
    fn make_room(&self, ring: &mut SlotRing, most: u16) -> Result<()> {
        if ring.exceeds(most) {
            self.device().publish(&mut ring.ring);
            self.device().wait(|| !ring.exceeds(most))?;
        }
        Ok(())
    }

    /// Work that is posted to a failed device is flushed, whether or not the progress thread has
    /// been here.
    #[inline]
    fn flush_if_failed(&self) {
        if self.device().has_failed() {
            self.device().pump_all();
            self.queues.flush();
        }
    }

    pub fn submit(&self, mut producer: Guard<SqProducer>) {
        producer.publish();
        let ring = &mut *self.device().ring(send_queue(self.queues.handle)).lock();
        while self.make_room(ring, RING_SIZE - 1).is_ok() {
            let Outstanding { life, sends, next_send, .. } = &mut *self.queues.outstanding.lock();
            let Some(request) = sends.get(*next_send) else { break };
            let cookie = Cookie { life: *life, is_receive: false, number: *next_send }.pack();
            let entry =
                SendEntry::new(request.wqe, cookie, request.address.map_or(0, Ah::handle_in));
            ring.push(entry.as_bytes(), request.data);
            *next_send = next_send.wrapping_add(1);
            if sends.get(*next_send).is_none() {
                break;
            }
        }
        self.device().publish(&mut ring.ring);
        self.flush_if_failed();
    }

    /// Has `post_all` post receives with the function that it is given. As on a NIC they have taken
    /// effect when this returns, since the program may now tell its peer to send.
    pub fn post_receives<T>(
        &self,
        post_all: impl FnOnce(&mut dyn FnMut(u64, &[Sge]) -> Result<()>) -> T,
    ) -> T {
        let (queues, ibv_qp_cap { max_recv_wr, max_recv_sge, .. }) = (&self.queues, self.cap);
        let ring = &mut *self.device().ring(receive_queue(queues.handle)).lock();
        let outcome = post_all(&mut |wr_id, list| {
            self.require_state(QpState::Init)?;
            let has_room = self.make_room(ring, RING_SIZE - 1).is_ok();
            let Outstanding { life, receives, received, .. } = &mut *queues.outstanding.lock();
            let is_full = received.wrapping_sub(queues.receiving.freed()) >= max_recv_wr;
            if is_full || list.len() > max_recv_sge as usize {
                return Err(refuse_receive(
                    is_full.then_some(max_recv_wr),
                    list.len(),
                    max_recv_sge,
                ));
            }
            let number = receives.insert((*received, wr_id)) as u32;
            *received = received.wrapping_add(1);
            let wr_id = Cookie { life: *life, is_receive: true, number }.pack();
            let entry = ReceiveEntry { qpn: queues.handle, num_sge: list.len() as u32, wr_id };
            if has_room {
                ring.push(entry.as_bytes(), list.as_bytes());
            }
            Ok(())
        });
        let _ = self.make_room(ring, 0);
        self.flush_if_failed();
        outcome
    }
}
