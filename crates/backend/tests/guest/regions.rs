//! The three kinds of region, with their data checked where it really lies.

use crate::abi::*;
use crate::driver::*;
use crate::fabric::Fabric;
use crate::verbs::*;
use rustix::io::Errno;
use vhost::vhost_user::VhostUserFrontend;

const START: u64 = 0x7f00_0000_0123;

/// What the data slots hold if only `data` has been put in a region of these pages.
fn image(pages: &[u64], data: &[u8]) -> Vec<u8> {
    let (mut image, padded) = (vec![0; DATA_LEN as usize], [&[0; 0x123], data].concat());
    for (page, part) in pages.iter().zip(padded.chunks(PAGE as usize)) {
        put(&mut image, (page - DATA) as usize, part);
    }
    image
}

/// Has a peer write, read and send to a region that `register` makes of `pages`.
fn exchange(wire: bool, pages: &[u64], register: impl Fn(&mut Guest, u64) -> Mr) {
    let mut fabric = Fabric::start();
    fabric.wire = wire;
    let [(mut owner, _), (mut peer, all)] = [(); 2].map(|()| Guest::ready(&fabric));
    let len = pages.len() * PAGE as usize - 0x123 - 77;
    let (mr, [own, qp]) = (register(&mut owner, len as u64), owner.pair_with(&mut peer, TIMEOUT));
    assert_eq!((mr.lkey >> 8, mr.rkey), (mr.mrn, mr.lkey));
    // It lies in both slots.
    let there = DATA + SLOT_LEN - 999;
    let (list, whole) = ([(there, len as u32, all.lkey)], [(START, len as u32, mr.lkey)]);

    let data = pattern(len, 251);
    peer.write(there, &data);
    assert_eq!(peer.run(qp, &rdma(WRITE, 1, &list, (START, mr.rkey))), SUCCESS);
    assert!(owner.read(DATA, DATA_LEN as usize) == image(pages, &data));
    peer.write(there, &vec![0; len]);
    assert_eq!(peer.run(qp, &rdma(READ, 2, &list, (START, mr.rkey))), SUCCESS);
    assert!(peer.read(there, len) == data);

    let data = pattern(len, 241);
    peer.write(there, &data);
    owner.post_receive(own, &receive(3, &whole));
    assert_eq!(peer.run(qp, &send(4, &list)), SUCCESS);
    assert_eq!(owner.completion().byte_len, len as u32);
    peer.write(there, &vec![0; len]);
    assert_eq!(owner.run(own, &rdma(WRITE, 5, &whole, (there, all.rkey))), SUCCESS);
    assert!(peer.read(there, len) == data);

    let beyond = (START + len as u64 - 1, mr.rkey);
    assert_eq!(peer.run(qp, &rdma(WRITE, 6, &[(DATA, 2, all.lkey)], beyond)), REM_ACCESS);
    assert!(owner.read(DATA, DATA_LEN as usize) == image(pages, &data));
}

fn exchange_with_user_region(wire: bool, pages: &[u64]) {
    exchange(wire, pages, |guest, len| {
        guest.region(REG_USER_MR, &reg_user_mr(0, START, len, pages))
    });
}

#[test]
fn a_user_region_may_have_hundreds_of_runs() {
    exchange_with_user_region(false, &scattered(400));
}

#[test]
fn packets_reach_scattered_pages() {
    exchange_with_user_region(true, &scattered(20));
}

#[test]
fn a_run_ends_with_its_slot() {
    let pages: Vec<_> = (0..8).map(|at| DATA + SLOT_LEN - 4 * PAGE + at * PAGE).collect();
    exchange_with_user_region(false, &pages);
}

fn map(guest: &mut Guest, mr: Mr, len: u64, pages: &[u64]) {
    guest.write(SCRATCH, &page_list(pages));
    let request = map_mr_sg(mr.mrn, pages.len() as u32, START, len, SCRATCH);
    assert_eq!(guest.call(MAP_MR_SG, &request, 4), words(&[pages.len() as u32]));
}

#[test]
fn an_allocated_region_has_the_pages_that_are_mapped() {
    exchange(false, &scattered(9), |guest, len| {
        let mr = guest.region(ALLOC_MR, &words(&[0, ALL_RIGHTS, 16]));
        map(guest, mr, len, &scattered(9));
        mr
    });
}

#[test]
fn a_peer_follows_a_region_that_is_mapped_again() {
    let fabric = Fabric::start();
    let [(mut owner, _), (mut peer, all)] = [(); 2].map(|()| Guest::ready(&fabric));
    let mr = owner.region(ALLOC_MR, &words(&[0, ALL_RIGHTS, 1]));
    let [_, qp] = owner.pair_with(&mut peer, TIMEOUT);
    let write = rdma(WRITE, 1, &[(DATA, 8, all.lkey)], (START, mr.rkey));
    for (page, byte) in scattered(3).into_iter().zip(1..) {
        map(&mut owner, mr, 8, &[page]);
        peer.write(DATA, &[byte; 8]);
        assert_eq!([peer.run(qp, &write), peer.run(qp, &write)], [SUCCESS; 2]);
    }
    owner.call(DEREG_MR, &words(&[mr.mrn]), 0);
    peer.write(DATA, &[9; 8]);
    assert_eq!(peer.run(qp, &write), REM_ACCESS);
    for (page, byte) in scattered(3).into_iter().zip(1..) {
        assert_eq!(owner.read(page + 0x123, 8), [byte; 8]);
    }
}

#[test]
fn no_key_reaches_what_the_guest_does_not_have() {
    for wire in [false, true] {
        let mut fabric = Fabric::start();
        fabric.wire = wire;
        let [(mut guest, all), (mut peer, theirs)] = [(); 2].map(|()| Guest::ready(&fabric));
        let empty = guest.region(ALLOC_MR, &words(&[0, ALL_RIGHTS, 1]));
        let holes = [0, RINGS - 4, RINGS + SLOT_LEN - 4, DATA - 4, DATA + DATA_LEN - 4, !0 - 3];
        let places = holes.map(|addr| (addr, 8, all.lkey)).into_iter().chain([(0, 1, empty.lkey)]);
        for (addr, len, key) in places {
            let [own, qp] = guest.pair_with(&mut peer, TIMEOUT);
            let write = rdma(WRITE, 1, &[(DATA, len, theirs.lkey)], (addr, key));
            assert_eq!(peer.run(qp, &write), REM_ACCESS, "{addr:#x}");
            let [a, b] = guest.pair(RC);
            let write = rdma(WRITE, 2, &[(addr, len, key)], (DATA, all.rkey));
            assert_eq!(guest.run(a, &write), LOC_PROT, "{addr:#x}");
            guest.destroy(&[own, a, b]);
            peer.destroy(&[qp]);
        }
        assert!(fabric.log().contains("the guest has no memory at 0x300000,"), "{}", fabric.log());
    }
}

#[test]
fn bad_page_lists_are_refused() {
    let fabric = Fabric::start();
    let (mut guest, all) = Guest::ready(&fabric);
    let mr = guest.region(ALLOC_MR, &words(&[0, 1, 2]));
    assert_eq!(mr.rkey, 0);
    for (start, len, second, errno) in [
        (0, 2 * PAGE, DATA + 8, Errno::FAULT),
        (0, 2 * PAGE, DATA + DATA_LEN, Errno::FAULT),
        (0, 2 * PAGE, 0, Errno::FAULT),
        (0, 2 * PAGE, !0 << 12, Errno::FAULT),
        (1, 2 * PAGE, DATA, Errno::INVAL),
        (0, 0, DATA, Errno::INVAL),
        (9, u64::MAX, DATA, Errno::INVAL),
        (!0 << 12, 2 * PAGE, DATA, Errno::INVAL),
    ] {
        assert_eq!(guest.refusal(REG_USER_MR, &reg_user_mr(0, start, len, &[DATA, second])), errno);
        guest.write(SCRATCH, &page_list(&[DATA, second]));
        assert_eq!(guest.refusal(MAP_MR_SG, &map_mr_sg(mr.mrn, 2, start, len, SCRATCH)), errno);
    }
    assert_eq!(guest.refusal(REG_USER_MR, &reg_user_mr(0, 0, 1, &[DATA])[..39]), Errno::INVAL);
    assert_eq!(guest.refusal(MAP_MR_SG, &map_mr_sg(mr.mrn, 3, 0, 1, SCRATCH)), Errno::INVAL);
    assert_eq!(guest.refusal(MAP_MR_SG, &map_mr_sg(all.mrn, 1, 0, 1, SCRATCH)), Errno::INVAL);
    assert_eq!(guest.refusal(MAP_MR_SG, &map_mr_sg(mr.mrn, 1, 0, 1, !0 - 3)), Errno::FAULT);
    assert_eq!(guest.refusal(GET_DMA_MR, &words(&[0, 1 << 6])), Errno::INVAL);
}

#[test]
fn a_region_keeps_a_slot_that_is_taken_away() {
    let fabric = Fabric::start();
    let (mut guest, all) = Guest::ready(&fabric);
    let ([a, _], slot) = (guest.pair(RC), guest.slot(2));
    guest.front.remove_mem_region(&slot).unwrap();
    guest.sync();
    let request = reg_user_mr(0, 0, 8, &[SLOTS[2]]);
    assert_eq!(guest.refusal(REG_USER_MR, &request), Errno::FAULT);
    guest.write(DATA, &[7; 8]);
    let write = rdma(WRITE, 1, &[(DATA, 8, all.lkey)], (SLOTS[2], all.rkey));
    assert_eq!((guest.run(a, &write), guest.read(SLOTS[2], 8)), (SUCCESS, vec![7; 8]));
    guest.front.add_mem_region(&slot).unwrap();
    guest.sync();
    guest.region(REG_USER_MR, &request);
}
