//! Fuzzes the rings: valid commands and work, some of which are damaged before or while the back
//! end reads them. Set SOFTHCA_TEST_ROUNDS for a longer run, and SOFTHCA_TEST_SEED for another.

use crate::abi::*;
use crate::driver::*;
use crate::fabric::Fabric;
use crate::verbs::*;
use softhca_abi::*;
use softhca_control::debug::Check;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

const STEPS: usize = 150;
/// Of one fabric.
const ROUNDS: u64 = 10;
const START: u64 = 0x5000_0120;
const PAGES: u64 = 12;
const LEN: u64 = PAGES * PAGE - 0x200;
/// The peer has only this in a region.
const WINDOW: u64 = DATA + 8 * PAGE + START % PAGE;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, end: u64) -> u64 {
        self.next() % end
    }

    fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == 0
    }

    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.below(from.len() as u64) as usize]
    }

    /// Mostly one at the edge of something.
    fn number(&mut self, old: u64) -> u64 {
        let near = match self.below(7) {
            0 => return self.next(),
            1 => return old ^ 1 << self.below(32),
            2 => old,
            3 => 1 << self.below(64),
            4 => self.pick(&SLOTS) + self.pick(&[0, SLOT_LEN]),
            5 => self.pick(&[START, START + LEN, PAGE]),
            _ => 0,
        };
        near.wrapping_add_signed(self.pick(&[0, 0, 1, -1, 2, 7, -8, 4096, -4096]))
    }

    fn damage(&mut self, bytes: &mut [u8]) {
        let width = self.pick(&[1, 2, 4, 4, 8, 8]);
        if bytes.len() >= width {
            let field = &mut bytes.chunks_exact_mut(width);
            let field = field.nth(self.below(field.len() as u64) as usize).unwrap();
            let old = u64_at(&[field, &[0; 8][..]].concat(), 0);
            field.copy_from_slice(&self.number(old).to_le_bytes()[..width]);
        }
    }

    fn maybe_damaged(&mut self, mut bytes: Vec<u8>, rarity: u64) -> Vec<u8> {
        if self.one_in(rarity) {
            (0..=self.below(3)).for_each(|_| self.damage(&mut bytes));
            if self.one_in(10) {
                bytes.resize(1 + self.below(2 * bytes.len() as u64 + 1) as usize, 0xff);
            }
        }
        bytes
    }

    /// Damages 16 bytes of a ring's descriptors, indexes or buffers.
    fn scribble(&mut self, memory: &GuestMemoryMmap, parts: &[(u64, u64)]) {
        let (part, len) = self.pick(parts);
        let at = GuestAddress(ring_at(self.pick(&QUEUES)) + part + 16 * self.below(len / 16));
        let mut bytes = [0; 16];
        memory.read_slice(&mut bytes, at).unwrap();
        self.damage(&mut bytes);
        memory.write_slice(&bytes, at).unwrap();
    }
}

/// Each is how many failed, and how many succeeded.
#[derive(Default, Debug)]
struct Reached {
    commands: [u64; 2],
    completions: [u64; 2],
    devices: [u64; 2],
}

struct Round<'a> {
    random: Random,
    guest: &'a mut Guest,
    peer: &'a mut Guest,
    reached: &'a mut Reached,
    /// Each QP of the guest's, and where it sends to. The last one's is the peer's.
    qps: [(Qp, Qp); 4],
    /// With their first addresses. The last is from ALLOC_MR.
    regions: [(Mr, u64); 3],
    window: Mr,
    gid: Vec<u8>,
}

impl<'a> Round<'a> {
    fn new(seed: u64, [guest, peer]: &'a mut [Guest; 2], reached: &'a mut Reached) -> Round<'a> {
        let (mut random, all, theirs) = (Random(seed), guest.set_up(), peer.set_up());
        peer.call(DEREG_MR, &words(&[theirs.mrn]), 0);
        let pages: Vec<_> = (0..PAGES).map(|at| WINDOW / PAGE * PAGE + at * PAGE).collect();
        let window = peer.region(REG_USER_MR, &reg_user_mr(0, START, LEN, &pages));
        let user = guest.region(REG_USER_MR, &reg_user_mr(0, START, LEN, &scattered(PAGES)));
        let mapped = guest.region(ALLOC_MR, &words(&[0, ALL_RIGHTS, 64]));
        guest.write(SCRATCH, &page_list(&scattered(PAGES)));
        guest.call(MAP_MR_SG, &map_mr_sg(mapped.mrn, PAGES as u32, START, LEN, SCRATCH), 4);
        let ([a, b], ud) = (guest.pair(random.pick(&[RC, RC, UC])), guest.qp(UD));
        guest.connect(ud, ud, 0);
        guest.address_handle(&address());
        let [own, far] = guest.pair_with(peer, TIMEOUT);
        let gid = guest.call(QUERY_GID, &words(&[0]), 16);
        guest.listen(None);
        let regions = [(all, DATA + SLOT_LEN - LEN / 2), (user, START), (mapped, START)];
        let qps = [(a, b), (b, a), (ud, ud), (own, far)];
        Round { random, guest, peer, reached, qps, regions, window, gid }
    }

    /// Offers a chain, which is now and then damaged, or moved to an indirect table.
    fn offer(&mut self, queue: usize, input: &[&[u8]], room: usize) {
        let mut head = self.guest.chain(queue, input, room);
        let at = ring_at(queue) + 16 * u64::from(head);
        let mut first = self.guest.read(at, 16);
        if queue != CONTROL && self.random.one_in(8) {
            let table = self.guest.buffer(queue, &self.random.maybe_damaged(first, 100));
            first = descriptor(table, 16, INDIRECT, 0);
        }
        self.guest.write(at, &self.random.maybe_damaged(first, 800));
        if self.random.one_in(2000) {
            head = self.random.number(head.into()) as u16;
        }
        self.guest.offer(queue, head);
    }

    /// The rings may be in any state, so only the front end's messages must be answered.
    fn call(&mut self, command: u8, request: &[u8], room: usize) {
        self.offer(CONTROL, &[&[command], request], room);
        self.guest.sync();
        if let Some(reply) = self.guest.take_back(CONTROL) {
            self.reached.commands[usize::from(reply.first() == Some(&0))] += 1;
        }
    }

    fn address(&mut self) -> Vec<u8> {
        if self.random.one_in(2) { address() } else { global_address(&self.gid, 0) }
    }

    fn command(&mut self) {
        let (address, random) = (self.address(), &mut self.random);
        let ((qp, _), (mr, _)) = (random.pick(&self.qps), random.pick(&self.regions));
        let (pages, small) = (scattered(PAGES + random.below(20)), random.below(3) as u32);
        let command = random.below(25) as u8;
        let command = if command > REQ_NOTIFY_CQ { command + 45 } else { command };
        let request = match command {
            CREATE_CQ => words(&[64]),
            GET_DMA_MR | ALLOC_MR => words(&[0, ALL_RIGHTS, 8]),
            MAP_MR_SG => {
                self.guest.write(SCRATCH, &random.maybe_damaged(page_list(&pages), 3));
                map_mr_sg(self.regions[2].0.mrn, pages.len() as u32, START, LEN, SCRATCH)
            }
            REG_USER_MR => reg_user_mr(0, START, LEN, &pages),
            DEREG_MR => words(&[mr.mrn]),
            CREATE_QP => create_qp(random.pick(&[GSI, RC, UC, UD])),
            MODIFY_QP => move_qp(qp.qpn, random.below(7) as u32),
            QUERY_QP | DESTROY_QP => words(&[qp.qpn, 0]),
            ADD_GID => [self.gid.clone(), words(&[0, small, 1])].concat(),
            DEL_GID | REQ_NOTIFY_CQ => words(&[small, 1]),
            CREATE_AH => [vec![0; 4], address].concat(),
            _ => words(&[small]),
        };
        let (request, room) = (random.maybe_damaged(request, 2), random.pick(&[257, 257, 257, 5]));
        self.call(command, &request, room);
    }

    fn reconnect(&mut self, (qp, to): (Qp, Qp)) {
        self.call(MODIFY_QP, &move_qp(qp.qpn, IBV_QPS_RESET), 1);
        let timeout = self.random.pick(&[1, 8, TIMEOUT]);
        for request in connect_qp(qp.qpn, qp.kind, to.number, timeout, &self.address()) {
            let request = self.random.maybe_damaged(request, 6);
            self.call(MODIFY_QP, &request, 1);
        }
    }

    fn mend(&mut self) {
        match self.random.below(4) {
            0 => self.reconnect(self.qps[2]),
            1 => {
                let (own, far) = self.qps[3];
                self.peer.call(MODIFY_QP, &move_qp(far.qpn, IBV_QPS_RESET), 0);
                self.peer.connect(far, own, TIMEOUT);
                self.reconnect((own, far));
            }
            _ => (0..2).for_each(|at| self.reconnect(self.qps[at])),
        }
    }

    fn element(&mut self, len: u32) -> Element {
        let (mr, start) = self.random.pick(&self.regions);
        (start + 8 * self.random.below((LEN - u64::from(len)) / 8), len, mr.lkey)
    }

    fn work(&mut self) {
        let (qp, to) = self.random.pick(&self.qps);
        let opcode = self.random.below([0, 0, 7, 4, 7][usize::from(qp.kind)]) as u32;
        let (len, count) = match opcode {
            COMPARE_SWAP | FETCH_ADD => (8, 1),
            _ if qp.kind == UD => (self.random.pick(&[1, 64, 500]), self.random.below(3)),
            _ => (self.random.pick(&[1, 8, 64, 3000]), self.random.below(5)),
        };
        let list: Vec<_> = (0..count).map(|_| self.element(len)).collect();
        let (is_far, mut target) = (to.number == self.qps[3].1.number, self.element(12_000));
        if is_far {
            target = (START + 8 * self.random.below(4000), 12_000, self.window.lkey);
            self.peer.post_receive(to, &receive(1, &[target]));
        } else {
            let entry = self.random.maybe_damaged(receive(1, &[target]), 12);
            self.offer(receive_queue(to.qpn), &[&entry], 0);
        }
        let entry = match qp.kind {
            UD => datagram(2, &list, to.number, 0),
            _ if self.random.one_in(8) => inline_send(2, &[7; 100]),
            _ => rdma(opcode, 2, &list, (target.0, target.2)),
        };
        let entry = self.random.maybe_damaged(entry, 5);
        self.offer(send_queue(qp.qpn), &[&entry], 0);
    }

    /// The peer is honest, but what it is told may be stale.
    fn work_of_peer(&mut self) {
        let ((own, far), target) = (self.qps[3], self.element(9000));
        let entry = self.random.maybe_damaged(receive(1, &[target]), 4);
        self.offer(receive_queue(own.qpn), &[&entry], 0);
        let list = [(START, self.random.pick(&[8, 40, 9000]), self.window.lkey)];
        let entry = rdma(self.random.below(5) as u32, 2, &list, (target.0, target.2));
        self.peer.post_send(far, &entry);
    }

    fn collect(&mut self) {
        for _ in 0..32 {
            let Some(bytes) = self.guest.take_back(cq_queue(0)) else { break };
            self.reached.completions[usize::from(bytes.get(8) == Some(&SUCCESS))] += 1;
            self.offer(cq_queue(0), &[], 48);
        }
        if self.guest.try_event().is_some() {
            self.guest.listen(None);
        }
    }

    fn run(&mut self) {
        let mut has_failed = false;
        for _ in 0..STEPS {
            match self.random.below(100) {
                0 => self
                    .random
                    .scribble(&self.guest.memory, &[(0, 512), (AVAILABLE, 64), (USED, 64)]),
                1..20 => self.command(),
                20..30 => self.mend(),
                30..40 => self.work_of_peer(),
                40..50 => self.guest.sync(),
                _ => self.work(),
            }
            self.collect();
            has_failed |= self.guest.error.read().is_ok();
            if has_failed && self.random.one_in(5) {
                break;
            }
        }
        self.reached.devices[usize::from(!has_failed)] += 1;
    }

    /// Runs while another thread damages what has been offered.
    fn race(&mut self) {
        let (memory, is_over) = (self.guest.memory.clone(), &AtomicBool::new(false));
        let mut random = Random(self.random.next());
        thread::scope(|scope| {
            // It ends by itself if the round panics.
            scope.spawn(move || {
                for _ in (0..10_000).take_while(|_| !is_over.load(Relaxed)) {
                    let parts = [(0, 1024), (BUFFERS, 4096), (BUFFERS, 4096), (BUFFERS, 16_384)];
                    (0..30).for_each(|_| random.scribble(&memory, &parts));
                    thread::sleep(Duration::from_micros(50));
                }
            });
            self.run();
            is_over.store(true, Relaxed);
        });
    }
}

#[test]
fn no_damage_to_the_rings_harms_the_back_end() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let rounds = number("SOFTHCA_TEST_ROUNDS").unwrap_or(4 * ROUNDS);
    let (mut seeds, mut reached) =
        (Random(number("SOFTHCA_TEST_SEED").unwrap_or(1)), Reached::default());
    for batch in 0..rounds.div_ceil(ROUNDS) {
        let mut fabric = Fabric::start();
        fabric.wire = batch % 2 == 1;
        fabric.check = if batch % 5 == 2 { Check::Warn } else { Check::Off };
        let mut guests = [(); 2].map(|()| Guest::new(&fabric));
        for _ in 0..ROUNDS {
            let mut round = Round::new(seeds.next(), &mut guests, &mut reached);
            if round.random.one_in(3) {
                round.race()
            } else {
                round.run()
            }
            guests.iter_mut().for_each(Guest::restart);
            guests.iter().for_each(Guest::check_canaries);
        }
        let [guest, peer] = &mut guests;
        peer.write(WINDOW, &[0; LEN as usize]);
        assert!(peer.read(DATA, DATA_LEN as usize) == vec![0; DATA_LEN as usize]);
        guest.check_that_it_works();
    }
    println!("{reached:?}");
    let Reached { commands, completions, devices } = reached;
    assert!(commands.iter().chain(&completions).all(|&count| count >= 2 * rounds));
    assert!(rounds < 4 * ROUNDS || devices.iter().all(|&count| count > 0));
}
