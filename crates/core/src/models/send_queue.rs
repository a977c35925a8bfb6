//! The send queue, against a list of what is outstanding.

use super::*;
use crate::{CompletionQueue, CqSettings, Events, SqSettings, send_queue};
use proptest::prelude::*;
use rustix::fd::AsRawFd;
use softhca_abi::*;
use softhca_os::event_pipe::{self, EventPipe};
use softhca_types::{Opcode, QpType, Qpn, WorkRequest, Wqe};
use std::collections::VecDeque;

const DEPTH: u32 = 4;

fn cq(heaps: &Heaps) -> Arc<CompletionQueue> {
    let (reader, _writer) = event_pipe::create().unwrap();
    let async_events = Events::asynchronous(EventPipe::open(reader.as_raw_fd()).unwrap());
    let (channel, timestamps, ignore_overrun, allocator, object) = Default::default();
    let settings = CqSettings {
        depth: DEPTH,
        channel,
        async_events,
        timestamps,
        ignore_overrun,
        allocator,
        object,
    };
    CompletionQueue::new(
        heaps,
        Arc::new(crate::Keys::new(heaps.segment.clone()).unwrap()),
        Default::default(),
        settings,
    )
    .unwrap()
}

proptest! {
    #![proptest_config(softhca_types::seeded!())]

    #[test]
    fn requests_retire_in_any_order_and_keep_their_data(steps in prop::collection::vec((0..5u8, any::<prop::sample::Index>()), 0..200)) {
        let heaps = Heaps::new(segment(1));
        let (binding, context) = (cq(&heaps).bind(0, None), heaps.segment.qps.element(0).unwrap());
        let cap = ibv_qp_cap { max_send_wr: DEPTH, max_inline_data: 8, ..Default::default() };
        let settings = SqSettings { kind: QpType::Rc, qpn: Qpn(1), pd: 1, cap, signal_all: true, may_notify: false, writes_inline: false, allocator: None, context };
        let (mut producer, mut consumer) = send_queue(settings, &binding).unwrap();
        let (mut queued, mut deferred, mut retired) = (VecDeque::new(), Vec::new(), Vec::new());
        for (id, (step, pick)) in (0u64..).zip(steps) {
            match step {
                0 | 1 => {
                    let wqe = &Wqe { len: 8, is_inline: true, ..Wqe::new(Opcode::Send, id, 0) };
                    let has_room = queued.len() + deferred.len() + retired.len() < DEPTH as usize;
                    producer.begin();
                    let staged = producer.stage(WorkRequest { wqe, data: &id.to_ne_bytes(), address: None });
                    producer.publish();
                    prop_assert_eq!(staged.is_ok(), has_room);
                    queued.extend(has_room.then_some(id));
                }
                2 if pick.index(2) == 0 => retired.extend(consumer.retire(IBV_WC_SUCCESS).and(queued.pop_front())),
                2 => deferred.extend(consumer.defer().zip(queued.pop_front())),
                3 if !deferred.is_empty() => {
                    let (tag, id) = deferred.swap_remove(pick.index(deferred.len()));
                    prop_assert_eq!(consumer.deferred(tag).unwrap().data, id.to_ne_bytes());
                    consumer.retire_deferred(tag, IBV_WC_SUCCESS, 0);
                    retired.push(id);
                }
                _ => {
                    let mut polled = Vec::new();
                    binding.cq.poll(usize::MAX, || None::<fn()>, |_, cqe, _| polled.push(cqe.wr_id));
                    prop_assert_eq!(polled, std::mem::take(&mut retired));
                }
            }
            prop_assert_eq!(consumer.current().map(|request| request.wqe.wr_id), queued.front().copied());
        }
    }
}
