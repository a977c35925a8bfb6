//! The config space, and the commands that move no data.

use crate::abi::*;
use crate::driver::*;
use crate::fabric::Fabric;
use crate::verbs::TIMEOUT;
use rustix::io::Errno;
use softhca_abi::*;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserConfigFlags;

fn config(guest: &mut Guest, at: u32, len: usize) -> Vec<u8> {
    guest.front.get_config(at, len as u32, VhostUserConfigFlags::empty(), &vec![0; len]).unwrap().1
}

#[test]
fn the_config_space_and_the_queries_agree() {
    let fabric = Fabric::start();
    let mut guest = Guest::new(&fabric);
    guest.front.set_config(0, VhostUserConfigFlags::WRITABLE, &[9; 8]).unwrap();
    let space = config(&mut guest, 0, 208);
    let expected = [(0, 1), (16, 0x2_5348), (48, 64), (52, 32_768), (64, 30), (76, 64), (92, 128)];
    for (at, value) in expected.into_iter().chain([(104, 1), (124, 65_536), (128, 1 << 21)]) {
        assert_eq!(u32_at(&space, at), value, "at {at}");
    }
    assert_eq!((u64_at(&space, 40), &space[136..140]), (PAGE, &[1, 0, 15, 1][..]));
    assert!(u64_at(&space, 8) != 0 && space[140..] == [0; 68]);
    assert_eq!(config(&mut guest, 76, 200), [&space[76..], &[0; 68]].concat());
    assert_eq!(guest.call(QUERY_CONFIG, &[], 208), space);

    let fields = [56..64, 32..48, 24..28, 52..56, 64..76, 80..96, 100..104, 124..128, 138..139];
    let device = [fields.map(|field| &space[field]).concat(), vec![0; 59]].concat();
    assert_eq!(guest.call(QUERY_DEVICE, &[], 128), device);

    let port = guest.call(QUERY_PORT, &[], 170);
    let expected = [IBV_PORT_ACTIVE, IBV_MTU_4096, 64, 1 << 31];
    assert_eq!([0, 4, 16, 24].map(|at| u32_at(&port, at)), expected);
    assert_eq!((port[36], port[41]), (1, 5));
    assert_eq!(guest.call(QUERY_PKEY, &words(&[1, 0]), 2), [0xff; 2]);
}

#[test]
fn a_refusal_has_an_errno_and_a_reason() {
    let fabric = Fabric::start();
    let (mut guest, _) = Guest::ready(&fabric);
    assert_eq!(guest.refusal(19, &[]), Errno::OPNOTSUPP);
    assert_eq!(guest.refusal(CREATE_QP, &create_qp(9)), Errno::OPNOTSUPP);
    assert_eq!(guest.refusal(CREATE_QP, &create_qp(RC)[..35]), Errno::INVAL);
    assert_eq!(guest.try_call(CREATE_PD, &[], 3), None);
    assert_eq!(guest.refusal(CREATE_CQ, &words(&[0])), Errno::INVAL);
    assert_eq!(guest.refusal(CREATE_CQ, &words(&[u32::MAX])), Errno::INVAL);
    for command in [DESTROY_CQ, DESTROY_PD, DEREG_MR, DESTROY_AH, QUERY_GID, QUERY_QP, DESTROY_QP] {
        assert_eq!(guest.refusal(command, &words(&[u32::MAX, 0])), Errno::INVAL);
    }
    assert_eq!(guest.last_refusal().1, "there is no QP with the handle 4294967295");
    guest.listen(None);
    assert_eq!(guest.refusal(NEXT_EVENT, &[]), Errno::INVAL);
}

#[test]
fn objects_are_destroyed_only_when_unused() {
    let fabric = Fabric::start();
    let (mut guest, all) = Guest::ready(&fabric);
    let (qp, ahn) = (guest.qp(RC), guest.address_handle(&address()));
    assert_eq!(guest.refusal(DESTROY_CQ, &words(&[0])), Errno::BUSY);
    for (command, handle) in [(DESTROY_QP, qp.qpn), (DESTROY_AH, ahn), (DEREG_MR, all.mrn)] {
        assert_eq!(guest.refusal(DESTROY_PD, &words(&[0])), Errno::BUSY);
        guest.call(command, &words(&[handle]), 0);
        assert_eq!(guest.refusal(command, &words(&[handle])), Errno::INVAL);
    }
    guest.call(DESTROY_CQ, &words(&[0]), 0);
    guest.call(DESTROY_PD, &words(&[0]), 0);
    guest.check_that_it_works();
}

#[test]
fn handles_end_where_the_queues_do() {
    let fabric = Fabric::start();
    let (mut guest, _) = Guest::ready(&fabric);
    for cqn in 1..64 {
        assert_eq!(guest.call(CREATE_CQ, &words(&[1]), 4), words(&[cqn]));
    }
    assert_eq!(guest.refusal(CREATE_CQ, &words(&[1])), Errno::NOMEM);
    // The example's reply has only the handle.
    for qpn in 2..64 {
        assert_eq!(guest.call(CREATE_QP, &create_qp(UC), 4), words(&[qpn]));
    }
    assert_eq!(guest.refusal(CREATE_QP, &create_qp(RC)), Errno::NOMEM);
    assert_eq!(guest.qp(GSI).qpn, 1);
    assert_eq!(guest.refusal(CREATE_QP, &create_qp(GSI)), Errno::NOMEM);
}

#[test]
fn a_qp_shows_what_it_was_given() {
    let fabric = Fabric::start();
    let (mut guest, _) = Guest::ready(&fabric);
    let (qp, gid) = (guest.qp(RC), guest.call(QUERY_GID, &words(&[0]), 16));
    let add = |gid: &[u8]| [gid, &raw![12; 4 => 40u16, 8 => 1u32]].concat();
    let address = global_address(&gid, 40);
    let [init, rtr, rts] = connect_qp(qp.qpn, RC, qp.number, TIMEOUT, &address);
    assert_eq!(guest.refusal(MODIFY_QP, &rts), Errno::INVAL);
    guest.call(MODIFY_QP, &init, 0);
    assert_eq!(guest.refusal(MODIFY_QP, &rtr), Errno::INVAL);
    assert_eq!(guest.refusal(ADD_GID, &add(&[7; 16])), Errno::ADDRNOTAVAIL);
    guest.call(ADD_GID, &add(&gid), 0);
    assert_eq!(guest.call(QUERY_GID, &words(&[40]), 16), gid);
    guest.call(MODIFY_QP, &rtr, 0);
    guest.call(MODIFY_QP, &rts, 0);

    let attributes = raw![60;
        0 => 3u8, 1 => 3u8, 3 => 4u8, 4 => 5u8, 5 => 1u8, 6 => TIMEOUT, 7 => 6u8, 8 => 7u8,
        20 => 77u32, 24 => 77u32, 28 => qp.number, 32 => ALL_RIGHTS,
        40 => 250u32, 44 => 4u32, 48 => 200u32, 52 => 3u32, 56 => 128u32];
    let reply = guest.call(QUERY_QP, &words(&[qp.qpn, 0]), 112);
    assert_eq!(reply[..96], [attributes, address.clone()].concat());

    guest.call(DEL_GID, &raw![8; 0 => 40u16, 4 => 1u32], 0);
    assert_eq!(guest.call(QUERY_GID, &words(&[40]), 16), [0; 16]);
    assert_eq!(guest.refusal(CREATE_AH, &[vec![0; 4], address].concat()), Errno::INVAL);
    assert_eq!(guest.refusal(DEL_GID, &raw![8; 0 => 64u16, 4 => 1u32]), Errno::INVAL);
}

#[test]
fn a_command_may_be_cut_up_in_an_indirect_table() {
    let fabric = Fabric::start();
    let mut guest = Guest::new(&fabric);
    let (input, output) = (DATA + SLOT_LEN - 3, DATA);
    guest.write(input, &[CREATE_CQ, 9, 0, 0, 0]);
    guest.write(output, &[0xee; 16]);
    let table = [
        descriptor(input, 1, NEXT, 2),
        descriptor(output, 1, WRITABLE | NEXT, 3),
        descriptor(input + 1, 4, NEXT, 1),
        descriptor(output + 8, 8, WRITABLE, 0),
    ];
    guest.write(SCRATCH, &table.concat());
    let head = guest.describe(CONTROL, &[(SCRATCH, 64, INDIRECT)]);
    guest.offer(CONTROL, head);
    guest.wait_for(CONTROL);
    assert_eq!(guest.read(output, 16), [&[0][..], &[0xee; 7], &[0; 4], &[0xee; 4]].concat());
    assert_eq!(guest.read(ring_at(CONTROL) + USED + 4, 8), words(&[head.into(), 5]));
    guest.sync();
    assert_eq!(guest.calls[CONTROL].read().unwrap(), 1);
}
