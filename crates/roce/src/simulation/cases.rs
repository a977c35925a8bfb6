//! What must hold over the simulated link.

use super::*;
use crate::Syndrome;

/// Requests that crowd onto the same few kilobytes, so that any wrong order shows.
fn requests(opcodes: &'static [Opcode]) -> impl Strategy<Value = Vec<(Wqe, Vec<u8>)>> {
    let len = prop_oneof![0..3u64, 255..258u64, 512..514u64, 0..20_000u64];
    let one = (prop::sample::select(opcodes), len, 0..64u64, any::<(u8, bool)>()).prop_map(
        |(opcode, len, word, (seed, fenced))| {
            use Opcode::*;
            let len = match opcode {
                CompareSwap | FetchAdd | AtomicWrite => 8,
                Flush => 0,
                _ => len,
            };
            let imm = if matches!(opcode, SendImm | SendInv | WriteImm | WriteNotify) {
                seed.into()
            } else {
                0
            };
            let operands =
                if opcode == Flush { [0; 2] } else { [u64::from(seed) % 2, seed.into()] };
            let wqe = Wqe {
                len,
                imm,
                operands,
                rkey: KEY,
                remote_addr: 8 * word,
                ..Wqe::new(opcode, 0, fenced.into())
            };
            (wqe, (0..len).map(|at| (at as u8).wrapping_mul(seed | 1) ^ (at >> 8) as u8).collect())
        },
    );
    prop::collection::vec(one, 1..30)
}

/// What the requests do when run one after another: the memory before each and after the last, and
/// the deliveries.
fn model(requests: &[(Wqe, Vec<u8>)]) -> (Vec<Vec<u8>>, Vec<Delivery>) {
    let (mut memories, mut deliveries) = (vec![vec![0; MEMORY]], Vec::new());
    for (wqe, data) in requests {
        use Opcode::*;
        let mut memory = memories[memories.len() - 1].clone();
        let bytes = &mut memory[wqe.remote_addr as usize..][..data.len()];
        let old = (*bytes).try_into().map_or(0, u64::from_ne_bytes);
        match wqe.opcode {
            Write | WriteImm | WriteNotify | AtomicWrite => bytes.copy_from_slice(data),
            FetchAdd => bytes.copy_from_slice(&old.wrapping_add(wqe.operands[0]).to_ne_bytes()),
            CompareSwap if old == wqe.operands[0] => {
                bytes.copy_from_slice(&wqe.operands[1].to_ne_bytes())
            }
            Send | SendImm | SendInv => deliveries.push((wqe.opcode, wqe.imm, data.clone())),
            _ => {}
        }
        deliveries.extend(
            matches!(wqe.opcode, WriteImm | WriteNotify)
                .then(|| (wqe.opcode, wqe.imm, memory.clone())),
        );
        memories.push(memory);
    }
    (memories, deliveries)
}

const ALL: &[Opcode] = {
    use Opcode::*;
    &[
        Send,
        SendImm,
        SendInv,
        Write,
        WriteImm,
        WriteNotify,
        Read,
        Read,
        CompareSwap,
        FetchAdd,
        AtomicWrite,
        Flush,
    ]
};

fn wires(percent: u32) -> impl Strategy<Value = (u32, [[u8; 32]; 2])> {
    (0..=percent, any::<[[u8; 32]; 2]>())
}

fn one_send() -> Vec<(Wqe, Vec<u8>)> {
    vec![(Wqe::new(Opcode::Send, 0, 0), Vec::new())]
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 200, ..softhca_types::seeded!() })]

    #[test]
    fn reliable_requests_happen_once_and_in_order(requests in requests(ALL), (percent, seeds) in wires(20), starved_every in 2..40usize) {
        let (memories, deliveries) = model(&requests);
        let Outcome { status, queue, target, .. } = run(Transport::Rc, RETRY, requests.clone(), starved_every, seeds.map(|seed| Wire::new(seed, percent)));
        prop_assert!(status == IBV_WC_SUCCESS || status == IBV_WC_RETRY_EXC_ERR && percent > 10, "status {status}");
        prop_assert!(deliveries.starts_with(&target.deliveries));
        if status == IBV_WC_SUCCESS {
            prop_assert!(target.deliveries == deliveries && target.memory == memories[requests.len()]);
            prop_assert_eq!(queue.done as usize, requests.len());
        }
        for (at, (wqe, found)) in queue.requests[..queue.done as usize].iter().enumerate().filter(|request| request.1.0.opcode.is_rd_atomic()) {
            // A READ sees all that came before it. It may see what follows, up to the next fence.
            let unfenced = requests[at + 1..].iter().take_while(|later| !later.0.has(IBV_SEND_FENCE)).count();
            let allowed = &memories[at..=if wqe.opcode == Opcode::Read { at + 1 + unfenced } else { at }];
            for (offset, byte) in found.iter().enumerate() {
                prop_assert!(allowed.iter().any(|memory| memory[wqe.remote_addr as usize + offset] == *byte), "request {at}");
            }
        }
    }

    #[test]
    fn a_bad_key_fails_its_own_request(mut requests in requests(&[Opcode::Write, Opcode::Read, Opcode::FetchAdd]), bad: prop::sample::Index, seeds: [[u8; 32]; 2]) {
        let bad = bad.index(requests.len());
        requests[bad].0.rkey.0 += 1;
        let expected = model(&requests).0.swap_remove(bad);
        let outcome = run(Transport::Xrc, RETRY, requests, usize::MAX, seeds.map(|seed| Wire::new(seed, 0)));
        prop_assert_eq!((outcome.status, outcome.queue.done as usize), (IBV_WC_REM_ACCESS_ERR, bad));
        prop_assert!(outcome.target.memory == expected);
    }

    #[test]
    fn unreliable_messages_arrive_whole_or_not_at_all(requests in requests(&[Opcode::Send, Opcode::SendImm]), (percent, seeds) in wires(5)) {
        let (_, sent) = model(&requests);
        let outcome = run(Transport::Uc, RETRY, requests, usize::MAX, seeds.map(|seed| Wire::new(seed, percent)));
        prop_assert_eq!((outcome.status, outcome.queue.done as usize), (IBV_WC_SUCCESS, sent.len()));
        prop_assert!(outcome.target.deliveries.iter().all(|message| sent.contains(message)));
        prop_assert!(percent > 0 || outcome.target.deliveries == sent);
    }

    /// Damages packets that are otherwise in sequence. `Target` and `Queue` panic on any access
    /// outside a buffer.
    #[test]
    fn damaged_packets_are_survived(requests in requests(ALL), seeds: [[u8; 32]; 2]) {
        let ([mut there, mut back], connection, psn) = (seeds.map(|seed| Wire::new(seed, 0)), connection(Transport::Rc), Psn::default());
        let (mut sender, mut receiver) = (lone_sender(connection, psn), Receiver::new(connection, psn));
        let (mut queue, mut target) = (Queue::new(requests, RETRY), Target { memory: vec![0; MEMORY], starved_every: 9, ..Target::default() });
        let damaged = |wire: &mut Wire| wire.arrived(u64::MAX).map(|mut packet| {
            match wire.rng.next_u32() as usize {
                dice if dice % 8 == 0 => { let at = dice / 8 % packet.len().min(40); packet[at] ^= 1 << (dice >> 29); }
                dice if dice % 32 == 1 => packet.resize(dice / 32 % 80 * 4, 0),
                _ => {}
            }
            packet
        });
        for now in (0..60).map(|round| round * Duration::from_millis(5)) {
            sender.transmit(64, &mut queue, &mut there, now);
            while let Some(packet) = damaged(&mut there) {
                target.failed = false;
                Header::decode(&packet).inspect(|(header, payload)| receiver.receive(header, payload, &mut target, &mut back));
                receiver.answer(&mut target, &mut back);
            }
            while let Some(packet) = damaged(&mut back) {
                let response = Header::decode(&packet).filter(|packet| !matches!(packet.0.kind, Kind::Request(_)));
                response.inspect(|(header, payload)| sender.receive(header, payload, &mut queue, &mut there, now));
            }
            prop_assert!(queue.done as usize <= queue.requests.len() && target.memory.len() == MEMORY);
        }
    }
}

#[test]
fn silence_ends_after_the_retries() {
    for retry_cnt in 0..8 {
        let outcome = run(
            Transport::Rc,
            RetryPolicy { retry_cnt, ..RETRY },
            one_send(),
            usize::MAX,
            [100, 100].map(|percent| Wire::new([0; 32], percent)),
        );
        assert_eq!(
            (outcome.status, outcome.elapsed / (4096 << 12)),
            (IBV_WC_RETRY_EXC_ERR, u64::from(retry_cnt) + 1)
        );
    }
}

#[test]
fn a_missing_receive_ends_after_the_rnr_retries() {
    for rnr_retry in 0..7 {
        let outcome = run(
            Transport::Rc,
            RetryPolicy { rnr_retry, ..RETRY },
            one_send(),
            1,
            [0, 0].map(|percent| Wire::new([0; 32], percent)),
        );
        assert_eq!(
            (outcome.status, outcome.target.calls),
            (IBV_WC_RNR_RETRY_EXC_ERR, usize::from(rnr_retry) + 1)
        );
    }
}

#[test]
fn repeated_requests_wait_for_the_read_before_them() {
    let connection = connection(Transport::Rc);
    let (mut receiver, mut back) =
        (Receiver::new(connection, Psn::default()), Wire::new([0; 32], 0));
    let mut target = Target { memory: vec![0; MEMORY], ..Target::default() };
    let requests = [(Opcode::Read, 0u32), (Opcode::Read, 10), (Opcode::FetchAdd, 20)];
    for capacity in [usize::MAX, 4] {
        back.capacity = capacity;
        for (opcode, psn) in requests {
            let header = connection.header(Kind::Request(opcode), Psn::new(psn));
            let header = Header { rkey: KEY, len: 10 * MTU as u32, ..header };
            receiver.receive(&header, &[], &mut target, &mut back);
        }
        let mut answered = Vec::new();
        while let Some(packet) = back.arrived(u64::MAX) {
            answered.push(Header::decode(&packet).unwrap().0.psn);
            receiver.answer(&mut target, &mut back);
        }
        assert_eq!(answered, Vec::from_iter((0..=20u32).map(Psn::new)));
    }
}

/// What a responder that can send four packets at a time answers to requests that come at once.
fn answers_to(requests: &[(Opcode, u32, Key)]) -> Vec<(u32, Syndrome)> {
    let connection = connection(Transport::Rc);
    let (mut receiver, mut back) =
        (Receiver::new(connection, Psn::default()), Wire { capacity: 4, ..Wire::new([0; 32], 0) });
    let mut target = Target { memory: vec![0; MEMORY], ..Target::default() };
    for &(opcode, psn, rkey) in requests {
        let len = if opcode == Opcode::Read { 10 * MTU as u32 } else { 0 };
        let header = connection.header(Kind::Request(opcode), Psn::new(psn));
        receiver.receive(
            &Header { rkey, len, wants_ack: true, ..header },
            &[],
            &mut target,
            &mut back,
        );
    }
    let next = || {
        let header = Header::decode(&back.arrived(u64::MAX)?)?.0;
        receiver.answer(&mut target, &mut back);
        Some((header.psn.get(), header.syndrome))
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn requests_behind_a_read_are_answered_in_order() {
    use Opcode::*;
    let mut requests = [(Read, 0, KEY), (Read, 10, KEY), (FetchAdd, 20, KEY), (Write, 21, KEY)];
    let mut answers = Vec::from_iter((0..=21).map(|psn| (psn, Syndrome::Ack)));
    assert_eq!(answers_to(&requests), answers);
    (requests[3].2, answers[21].1) = (Key(1), Syndrome::Access);
    assert_eq!(answers_to(&requests), answers);
}
