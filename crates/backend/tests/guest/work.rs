//! Sends, receives, completions and interrupts.

use crate::abi::*;
use crate::driver::*;
use crate::fabric::{DEADLINE, Fabric};
use crate::verbs::*;
use softhca_abi::*;
use softhca_os::wait_until;
use std::time::Duration;

#[test]
fn completions_describe_their_requests() {
    let fabric = Fabric::start();
    let (mut guest, Mr { lkey, rkey, .. }) = Guest::ready(&fabric);
    let ([a, b], data) = (guest.pair(RC), pattern(300, 251));
    guest.write(DATA, &data);
    let list = [(DATA, 100, lkey), (DATA + 100, 200, lkey)];
    for (opcode, opcodes, target) in
        [(SEND_IMM, (3, 0), DATA + 1000), (WRITE_IMM, (4, 1), DATA + 2000)]
    {
        guest.post_receive(b, &receive(1, &[(DATA + 1000, 7, lkey), (DATA + 1007, 400, lkey)]));
        let mut entry = rdma(opcode, 1 << 63, &list, (target, rkey));
        put(&mut entry, 24, &words(&[0xabcd; 2]));
        guest.post_send(a, &entry);
        let [got, sent] = guest.completions();
        assert_eq!((got.wr_id, got.status, got.qp_num), (1, SUCCESS, b.qpn));
        assert_eq!((sent.wr_id, sent.status, sent.qp_num), (1 << 63, SUCCESS, a.qpn));
        assert_eq!((got.opcode, sent.opcode), opcodes);
        assert_eq!((got.byte_len, got.imm_data, got.flags), (300, 0xabcd, 2));
        assert_eq!(guest.read(target, 300), data);
    }
    guest.post_receive(b, &receive(1, &[(DATA + 3000, 128, lkey)]));
    guest.post_send(a, &inline_send(2, &data[..128]));
    assert_eq!(guest.completions::<2>()[0].byte_len, 128);
    assert_eq!(guest.read(DATA + 3000, 128), data[..128]);

    let (word, old) = (DATA + PAGE, DATA + PAGE + 8);
    for (opcode, first, code, after) in
        [(FETCH_ADD, 5u64, 6, [5, 0]), (COMPARE_SWAP, 5, 5, [9, 5]), (READ, 0, 2, [9, 9])]
    {
        let mut entry = rdma(opcode, 3, &[(old, 8, lkey)], (word, rkey));
        if opcode != READ {
            put(&mut entry, 40, &page_list(&[first, 9]));
        }
        guest.post_send(a, &entry);
        assert_eq!((guest.completion().opcode, guest.read(word, 16)), (code, page_list(&after)));
    }
}

#[test]
fn the_gsi_qp_and_a_ud_qp_exchange_datagrams() {
    let fabric = Fabric::start();
    let (mut guest, Mr { lkey, .. }) = Guest::ready(&fabric);
    let (gsi, ud, gid) = (guest.qp(GSI), guest.qp(UD), guest.call(QUERY_GID, &words(&[0]), 16));
    guest.connect(gsi, ud, 0);
    guest.connect(ud, gsi, 0);
    for (from, to, address, flags) in
        [(gsi, ud, global_address(&gid, 0), 1), (ud, gsi, address(), 0)]
    {
        let (ahn, data) = (guest.address_handle(&address), pattern(256, 200 + from.kind));
        guest.write(DATA, &data);
        guest.post_receive(to, &receive(1, &[(DATA + PAGE, 296, lkey)]));
        guest.post_send(from, &datagram(2, &[(DATA, 256, lkey)], to.number, ahn));
        let [got, _] = guest.completions();
        assert_eq!((got.status, got.byte_len, got.flags), (SUCCESS, 296, flags));
        assert_eq!((got.qp_num, got.src_qp), (to.qpn, from.number));
        assert_eq!(guest.read(DATA + PAGE + 40, 256), data);
    }
}

#[test]
fn an_entry_may_be_in_an_indirect_table() {
    let fabric = Fabric::start();
    let (mut guest, all) = Guest::ready(&fabric);
    let [a, _] = guest.pair(UC);
    guest.write(DATA, &[7; 8]);
    guest.write(DATA + 100, &rdma(WRITE, 1, &[(DATA, 8, all.lkey)], (DATA + 8, all.rkey)));
    let table = [descriptor(DATA + 100, 80, NEXT, 1), descriptor(DATA + 180, 16, 0, 0)];
    guest.write(SCRATCH, &table.concat());
    let head = guest.describe(send_queue(a.qpn), &[(SCRATCH, 32, INDIRECT)]);
    guest.offer(send_queue(a.qpn), head);
    assert_eq!((guest.completion().status, guest.read(DATA, 16)), (SUCCESS, vec![7; 16]));
}

#[test]
fn an_armed_cq_interrupts_once() {
    let fabric = Fabric::start();
    let [(mut guest, _), (mut peer, _)] = [(); 2].map(|()| Guest::ready(&fabric));
    let [own, qp] = guest.pair_with(&mut peer, TIMEOUT);
    for (arming, flags, count) in
        [(0, SOLICITED, 0), (4, 0, 1), (0, 0, 0), (2, 0, 1), (1, 0, 0), (0, SOLICITED, 1)]
    {
        if arming != 0 {
            guest.call(REQ_NOTIFY_CQ, &words(&[0, arming]), 0);
        }
        guest.post_receive(own, &receive(1, &[]));
        let mut entry = send(2, &[]);
        entry[4] |= flags;
        assert_eq!((peer.run(qp, &entry), guest.completion().status), (SUCCESS, SUCCESS));
        guest.sync();
        assert_eq!(guest.calls[cq_queue(0)].read().unwrap_or(0), count, "{arming}, {flags}");
    }
    assert_eq!(guest.try_call(REQ_NOTIFY_CQ, &words(&[0, 0]), 0), None);
}

#[test]
fn completions_wait_for_buffers() {
    let fabric = Fabric::start();
    let (mut guest, _) = Guest::ready(&fabric);
    let [a, _] = guest.pair(RC);
    (0..40).for_each(|wr_id| guest.post_send(a, &rdma(WRITE, wr_id, &[], (0, 0))));
    // The back end says that it has run out, and asks to be told of more.
    assert!(wait_until(DEADLINE, || guest.calls[cq_queue(0)].read().is_ok()));
    assert!(wait_until(DEADLINE, || guest.load(ring_at(cq_queue(0)) + USED) == 0));
    (0..40).for_each(|wr_id| assert_eq!(guest.completion().wr_id, wr_id));
}

#[test]
fn no_wake_up_is_lost() {
    for wire in [false, true] {
        let mut fabric = Fabric::start();
        fabric.wire = wire;
        let [(mut a, all), (mut b, _)] = [(); 2].map(|()| Guest::ready(&fabric));
        let [own, qp] = a.pair_with(&mut b, TIMEOUT);
        // The pauses are around the time for which a back end polls.
        for round in 0..200 {
            let post = |a: &mut Guest| a.post_receive(own, &receive(1, &[(DATA, 1, all.lkey)]));
            if round % 8 != 0 {
                post(&mut a);
            }
            std::thread::sleep(Duration::from_micros(round));
            b.post_send(qp, &inline_send(2, &[round as u8]));
            if round % 8 == 0 {
                post(&mut a);
            }
            assert_eq!((a.completion().status, b.completion().status), (SUCCESS, SUCCESS));
            assert_eq!(a.read(DATA, 1), [round as u8]);
        }
    }
}

/// Publishes WRITEs together, without a kick.
fn publish_writes(guest: &mut Guest, qp: Qp, count: u64) {
    for wr_id in 0..count {
        let head = guest.chain(send_queue(qp.qpn), &[&rdma(WRITE, wr_id, &[], (0, 0))], 0);
        guest.stage(send_queue(qp.qpn), head);
    }
    guest.publish(send_queue(qp.qpn));
}

#[test]
fn a_long_queue_does_not_hold_up_the_others() {
    let fabric = Fabric::start();
    let (mut guest, _) = Guest::ready(&fabric);
    let [a, b] = guest.pair(RC);
    assert!(wait_until(DEADLINE, || guest.load(ring_at(CONTROL) + USED) == 0));
    std::thread::sleep(Duration::from_millis(10));
    publish_writes(&mut guest, b, 1);
    publish_writes(&mut guest, a, 240);
    guest.kick(send_queue(a.qpn));
    assert!((0..100).any(|_| guest.completion().qp_num == b.qpn));
}

#[test]
fn a_command_follows_all_that_was_posted_before_it() {
    let fabric = Fabric::start();
    let (mut guest, _) = Guest::ready(&fabric);
    let [a, _] = guest.pair(RC);
    publish_writes(&mut guest, a, 240);
    guest.call(MODIFY_QP, &move_qp(a.qpn, IBV_QPS_ERR), 0);
    for wr_id in 0..240 {
        let completion = guest.completion();
        assert_eq!((completion.wr_id, completion.status), (wr_id, SUCCESS));
    }
}
