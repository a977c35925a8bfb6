//! Bad entries, which fail a request or a QP; bad rings, which fail the device; and what a reset or
//! a hang-up leaves.

use crate::abi::*;
use crate::driver::*;
use crate::fabric::{DEADLINE, Fabric};
use crate::verbs::*;
use rustix::io::Errno;
use softhca_abi::*;
use softhca_os::wait_until;
use std::fs;
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;

fn with_word(mut entry: Vec<u8>, at: usize, word: u32) -> Vec<u8> {
    put(&mut entry, at, &word.to_le_bytes());
    entry
}

#[test]
fn a_bad_send_fails_in_its_turn() {
    for wire in [false, true] {
        let mut fabric = Fabric::start();
        fabric.wire = wire;
        let (mut guest, all) = Guest::ready(&fabric);
        let element = (DATA, 8, all.lkey);
        for entry in [
            with_word(send(2, &[]), 8, 7),
            with_word(send(2, &[]), 8, 256 + SEND),
            with_word(send(2, &[element]), 0, 2),
            with_word(send(2, &[element]), 0, u32::MAX),
            send(2, &[element; 5]),
            send(2, &[element; 40]),
            inline_send(2, &[0; 129]),
            with_word(inline_send(2, &[0; 8]), 0, 9),
            with_word(inline_send(2, &[0; 8]), 8, READ),
        ] {
            let [a, b] = guest.pair(RC);
            guest.post_send(a, &rdma(WRITE, 1, &[element], (DATA + 8, all.rkey)));
            guest.post_send(a, &entry);
            guest.post_send(a, &send(3, &[]));
            assert_eq!(guest.completions().map(|one| one.status), [SUCCESS, LOC_QP_OP, WR_FLUSH]);
            guest.destroy(&[a, b]);
        }
        let [ud, _] = guest.pair(UD);
        assert_eq!(guest.run(ud, &datagram(1, &[element], ud.number, 5)), LOC_QP_OP);
        assert_eq!(guest.state(ud), IBV_QPS_SQE);
        let log = fabric.log();
        assert!(log.contains("there is no opcode 7") && !log.contains("--fault"), "{log}");
    }
}

#[test]
fn an_entry_that_cannot_complete_fails_its_qp() {
    let fabric = Fabric::start();
    let (mut guest, all) = Guest::ready(&fabric);
    let element = (DATA, 8, all.lkey);
    for (is_connected, queue, entry) in [
        (true, send_queue(2), send(1, &[])[..79].to_vec()),
        (true, receive_queue(2), receive(1, &[])[..15].to_vec()),
        (true, receive_queue(2), with_word(receive(1, &[element]), 4, u32::MAX)),
        (true, receive_queue(2), receive(1, &[element; 31])),
        (false, send_queue(2), send(1, &[])),
        (false, receive_queue(2), receive(1, &[])),
    ] {
        let qp = guest.qp(RC);
        if is_connected {
            guest.connect(qp, qp, TIMEOUT);
        }
        guest.listen(None);
        guest.post(queue, &entry);
        assert_eq!(guest.event(), (IBV_EVENT_QP_FATAL, qp.qpn));
        assert_eq!(guest.state(qp), IBV_QPS_ERR);
        guest.destroy(&[qp]);
    }
}

#[test]
fn an_overrun_is_an_event_of_its_cq() {
    let fabric = Fabric::start();
    let (mut guest, _) = Guest::ready(&fabric);
    guest.call(CREATE_CQ, &words(&[1]), 4);
    let reply = guest.call(CREATE_QP, &with_word(create_qp(RC), 16, 1), 8);
    let qp = Qp { qpn: u32_at(&reply, 0), number: u32_at(&reply, 4), kind: RC };
    guest.connect(qp, qp, TIMEOUT);
    (0..2).for_each(|_| guest.post_send(qp, &rdma(WRITE, 1, &[], (0, 0))));
    for event in [(IBV_EVENT_CQ_ERR, 1), (IBV_EVENT_QP_FATAL, qp.qpn)] {
        guest.listen(None);
        assert_eq!(guest.event(), event);
    }
}

/// Has `harm` fail a device that has QPs 2 and 3, and checks that a reset mends it.
fn fail_device(guest: &mut Guest, can_answer: bool, harm: impl FnOnce(&mut Guest)) {
    guest.check_that_it_works();
    guest.listen(None);
    guest.call(QUERY_PKEY, &[], 2);
    harm(guest);
    assert_eq!(guest.event(), (IBV_EVENT_DEVICE_FATAL, 0));
    assert!(wait_until(DEADLINE, || guest.error.read().is_ok()));
    if can_answer {
        assert_eq!(guest.refusal(CREATE_PD, &[]), Errno::IO);
    }
    guest.restart();
}

#[test]
fn a_bad_chain_fails_the_device_until_it_is_reset() {
    let fabric = Fabric::start();
    let mut guest = Guest::new(&fabric);
    let (reply, nowhere) = (descriptor(DATA, 64, WRITABLE, 0), DATA + DATA_LEN);
    for chain in [
        vec![descriptor(DATA, 0, NEXT, 100)],
        vec![descriptor(DATA, 1, NEXT, SIZE)],
        vec![descriptor(nowhere - 1, 2, NEXT, 101), reply.clone()],
        vec![descriptor(u64::MAX, 2, NEXT, 101), reply.clone()],
        vec![descriptor(DATA, 1, WRITABLE | NEXT, 101), descriptor(DATA, 1, 0, 0)],
        vec![descriptor(DATA, u32::MAX as usize, WRITABLE | NEXT, 101), reply],
        vec![descriptor(nowhere, 16, INDIRECT, 0)],
        vec![descriptor(DATA, 17, INDIRECT, 0)],
        vec![descriptor(DATA, 0, INDIRECT, 0)],
    ] {
        for queue in [CONTROL, send_queue(2), receive_queue(3)] {
            fail_device(&mut guest, queue != CONTROL, |guest| {
                guest.write(ring_at(queue) + 16 * 100, &chain.concat());
                guest.offer(queue, 100);
            });
        }
    }
    guest.check_that_it_works();
}

#[test]
fn an_entry_of_very_many_descriptors_fails_the_device() {
    let fabric = Fabric::start();
    fail_device(&mut Guest::new(&fabric), true, |guest| {
        let head = guest.describe(send_queue(2), &[(DATA, 1, 0); 200]);
        guest.offer(send_queue(2), head);
    });
}

#[test]
fn a_bad_index_or_buffer_fails_the_device() {
    let fabric = Fabric::start();
    let mut guest = Guest::new(&fabric);
    for queue in [CONTROL, cq_queue(0), send_queue(2), receive_queue(2)] {
        fail_device(&mut guest, queue != CONTROL, |guest| {
            guest.store(ring_at(queue) + AVAILABLE + 2, 1000);
            guest.sync();
        });
    }
    fail_device(&mut guest, true, |guest| guest.offer(send_queue(2), SIZE));
    fail_device(&mut guest, false, |guest| guest.post(CONTROL, &[CREATE_PD]));
    for (addr, len, flags) in [(DATA, 47, WRITABLE), (DATA, 48, 0), (DATA - 1, 48, WRITABLE)] {
        fail_device(&mut guest, true, |guest| {
            guest.write(ring_at(cq_queue(0)) + 16 * 2, &descriptor(addr, len, flags, 0));
            guest.post_send(Qp { qpn: 2, number: 0, kind: RC }, &rdma(WRITE, 1, &[], (0, 0)));
        });
    }
    guest.check_that_it_works();
}

#[test]
fn a_badly_placed_ring_fails_the_device_and_not_the_connection() {
    let fabric = Fabric::start();
    let mut guest = Guest::new(&fabric);
    for start in [0, DATA + 1, DATA + 8] {
        fail_device(&mut guest, true, |guest| guest.place(send_queue(2), start));
    }
    for size in [0, 3] {
        fail_device(&mut guest, true, |guest| guest.front.set_vring_num(1, size).unwrap());
    }
    guest.check_that_it_works();
}

#[test]
fn no_event_outlasts_a_reset() {
    let fabric = Fabric::start();
    let mut guest = Guest::new(&fabric);
    // Telling this listener of the reset is itself a failure.
    guest.listen(Some(0));
    guest.call(QUERY_PKEY, &[], 2);
    guest.front.reset_device().unwrap();
    guest.sync();
    guest.start();
    guest.listen(None);
    guest.check_that_it_works();
    assert_eq!(guest.try_event(), None);
}

fn leave(how: impl Fn(&mut Guest)) {
    let fabric = Fabric::start();
    let [(mut guest, all), (mut peer, theirs)] = [(); 2].map(|()| Guest::ready(&fabric));
    let pairs = [(); 3].map(|()| guest.pair_with(&mut peer, 10));
    let list = [(DATA, 64, theirs.lkey)];
    let (write, message) = (rdma(WRITE, 1, &list, (DATA, all.rkey)), send(2, &list));
    assert_eq!(peer.run(pairs[0][1], &write), SUCCESS);
    guest.post_receive(pairs[1][0], &receive(1, &[(DATA, 64, all.lkey)]));
    // This one waits for a receive.
    peer.post_send(pairs[2][1], &message);
    peer.write(DATA, &[7; 64]);
    how(&mut guest);
    let before = guest.snapshot();
    assert_eq!(peer.completion().status, RETRY_EXC);
    assert_eq!([peer.run(pairs[0][1], &write), peer.run(pairs[1][1], &message)], [RETRY_EXC; 2]);
    assert!(guest.snapshot() == before);
}

#[test]
fn peers_of_a_guest_that_resets_get_errors() {
    leave(Guest::stop);
    leave(|guest| guest.front.reset_device().map(|()| guest.sync()).unwrap());
}

#[test]
fn peers_of_a_guest_that_hangs_up_get_errors() {
    leave(Guest::hang_up);
}

#[test]
fn a_hang_up_leaves_no_descriptor_and_no_mapping() {
    let fabric = Fabric::start();
    let count = || fs::read_dir("/proc/self/fd").unwrap().count();
    let before = count();
    for _ in 0..20 {
        let mut guest = Guest::new(&fabric);
        guest.listen(None);
        guest.check_that_it_works();
    }
    assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains(FILE_NAME));
    // The service may still have been opening a few of its own.
    assert!(wait_until(DEADLINE, || count() < before + 10), "{before}, and now {}", count());
}
