//! The two state machines over a simulated link that loses, repeats and reorders, in virtual time.

use super::packet::{Header, Kind, Transport};
use super::receiver::{Memory, Receiver};
use super::sender::{Sender, Work};
use super::{Connection, Output};
use crate::queue::wqe::{Opcode, QpType, Wqe};
use crate::requester::{Path, Stop};
use crate::responder::{Origin, Refusal, Result, apply_atomic};
use crate::shm::Qpn;
use crate::sys::require;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use softhca_abi::*;
use softhca_control::segment::Counter;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

const KEY: u32 = 0x1234;
const MEMORY: usize = 24_000;
const MTU: u64 = 256;
const LATENCY: u64 = 10_000;

/// One direction of the link. Each fault strikes `percent` of the packets.
struct Wire {
    rng: TestRng,
    percent: u32,
    now: u64,
    /// By time of arrival, then by order of sending.
    flying: BTreeMap<(u64, usize), Vec<u8>>,
    sent: usize,
}

impl Wire {
    fn new(seed: [u8; 32], percent: u32) -> Wire {
        Wire {
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed),
            percent,
            now: 0,
            flying: BTreeMap::new(),
            sent: 0,
        }
    }

    fn strikes(&mut self) -> bool {
        self.rng.next_u32() % 100 < self.percent
    }

    fn arrived(&mut self, now: u64) -> Option<Vec<u8>> {
        self.flying.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
    }
}

impl Output for Wire {
    fn has_room(&mut self, _: bool) -> bool {
        self.percent == 100 || !self.strikes()
    }

    fn send<E>(
        &mut self,
        header: &Header,
        payload: usize,
        fill: impl FnOnce(&mut [u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let (start, len) = header.encode(payload);
        let mut packet = start.to_vec();
        packet.resize(len, 0);
        fill(&mut packet[start.len()..][..payload])?;
        for _ in 0..if self.strikes() { 0 } else { 1 + usize::from(self.strikes()) } {
            let delay =
                if self.strikes() { u64::from(self.rng.next_u32()) % (20 * LATENCY) } else { 0 };
            self.flying.insert((self.now + LATENCY + delay, self.sent), packet.clone());
            self.sent += 1;
        }
        Ok(())
    }

    fn count(&mut self, _: Counter) {}
}

/// Each request has a buffer of its own.
struct Queue {
    requests: Vec<(Wqe, Vec<u8>)>,
    done: u32,
}

impl Work for Queue {
    fn oldest(&self) -> u32 {
        self.done
    }

    fn wqe(&self, number: u32) -> Option<Wqe> {
        self.requests.get(number as usize).map(|request| request.0)
    }

    fn read(&mut self, number: u32, offset: u64, data: &mut [u8]) -> std::result::Result<(), u32> {
        data.copy_from_slice(&self.requests[number as usize].1[offset as usize..][..data.len()]);
        Ok(())
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> std::result::Result<(), u32> {
        self.requests[self.done as usize].1[offset as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn retire(&mut self) {
        self.done += 1;
    }
}

/// A completed receive or notify: its opcode, its immediate, and the message or else all of memory.
type Delivery = (Opcode, u32, Vec<u8>);

#[derive(Default)]
struct Target {
    memory: Vec<u8>,
    message: Vec<u8>,
    deliveries: Vec<Delivery>,
    /// Every so many calls find no receive.
    starved_every: usize,
    calls: usize,
    failed: bool,
}

impl Target {
    fn range(request: &Header, len: u32) -> Result<Range<usize>> {
        let inside = request.addr.checked_add(len.into()).is_some_and(|end| end <= MEMORY as u64);
        require(inside && request.rkey == KEY, Refusal::AccessViolation)?;
        Ok(request.addr as usize..request.addr as usize + len as usize)
    }
}

impl Memory for Target {
    fn admit(&mut self, _: &Header) -> Result<()> {
        require(!self.failed, Refusal::Silent)
    }

    fn place(
        &mut self,
        request: &Header,
        offset: u64,
        data: &[u8],
        last: Option<&Header>,
    ) -> Result<()> {
        let Header { kind: Kind::Request(opcode), imm, .. } = *last.unwrap_or(request) else {
            unreachable!()
        };
        let is_send = matches!(opcode, Opcode::Send | Opcode::SendImm | Opcode::SendInv);
        self.calls += 1;
        let takes_receive = is_send && offset == 0 || opcode == Opcode::WriteImm;
        require(
            !takes_receive || !self.calls.is_multiple_of(self.starved_every),
            Refusal::NotReady,
        )?;
        if is_send {
            self.message.truncate(offset as usize);
            assert_eq!(self.message.len() as u64, offset);
            self.message.extend(data);
        } else {
            self.memory[Target::range(request, request.len)?][offset as usize..][..data.len()]
                .copy_from_slice(data);
        }
        if last.is_some() && opcode != Opcode::Write {
            self.deliveries.push((
                opcode,
                imm,
                if is_send { &self.message } else { &self.memory }.clone(),
            ));
        }
        Ok(())
    }

    fn read(&mut self, request: &Header, offset: u64, data: &mut [u8]) -> Result<()> {
        data.copy_from_slice(
            &self.memory[Target::range(request, request.len)?][offset as usize..][..data.len()],
        );
        Ok(())
    }

    fn operate(&mut self, opcode: Opcode, request: &Header) -> Result<u64> {
        let bytes = &mut self.memory[Target::range(request, 8)?];
        let word = AtomicU64::new(u64::from_ne_bytes((*bytes).try_into().unwrap()));
        let old =
            if opcode == Opcode::Flush { 0 } else { apply_atomic(opcode, &word, request.operands) };
        bytes.copy_from_slice(&word.into_inner().to_ne_bytes());
        Ok(old)
    }

    fn refuse(&mut self, refusal: Refusal) -> u8 {
        self.failed |= refusal != Refusal::NotReady;
        1
    }
}

fn connection(transport: Transport) -> Connection {
    Connection { transport, partner: Qpn(7), pkey: 0xffff, mtu: MTU }
}

fn path() -> Path {
    let origin = Origin { qpn: Qpn(8), kind: QpType::Rc, pkey: 0xffff };
    Path {
        kind: QpType::Rc,
        origin,
        partner: Qpn(7),
        qkey: 0,

        timeout: 12,
        retry_count: 7,
        rnr_retry: 7,
        max_fetches: 4,
        is_remote: true,
        skips_own_multicast: false,
    }
}

struct Outcome {
    status: ibv_wc_status,
    queue: Queue,
    target: Target,
    elapsed: u64,
}

fn run(
    transport: Transport,
    path: Path,
    requests: Vec<(Wqe, Vec<u8>)>,
    starved_every: usize,
    [mut there, mut back]: [Wire; 2],
) -> Outcome {
    // Sequence numbers wrap early in every run.
    let (psn, connection) = (0xff_ffe0, connection(transport));
    let (mut sender, mut receiver) =
        (Sender::new(connection, psn, 0), Receiver::new(connection, psn));
    let (mut queue, mut target) = (
        Queue { requests, done: 0 },
        Target { memory: vec![0; MEMORY], starved_every, ..Target::default() },
    );
    let (mut now, mut quiet) = (0, 0);
    loop {
        (there.now, back.now) = (now, now);
        while let Some(packet) = there.arrived(now) {
            let (header, payload) = Header::decode(&packet).unwrap();
            receiver.receive(&header, payload, &mut target, &mut back);
        }
        receiver.answer(&mut target, &mut back);
        while let Some(packet) = back.arrived(now) {
            let (header, payload) = Header::decode(&packet).unwrap();
            sender.receive(&header, payload, &path, &mut queue, &mut there, now);
        }
        let in_flight = |there: &Wire| !there.flying.is_empty() || !back.flying.is_empty();
        match sender.transmit(&path, 64, &mut queue, &mut there, now) {
            Stop::Failed(status) => return Outcome { status, queue, target, elapsed: now },
            Stop::Idle if !in_flight(&there) => {
                return Outcome { status: IBV_WC_SUCCESS, queue, target, elapsed: now };
            }
            _ => assert!(now < 1_000_000_000_000, "it hangs"),
        }
        quiet = if in_flight(&there) { 0 } else { quiet + 1 };
        now += if quiet < 8 { LATENCY / 2 } else { 100 * LATENCY };
    }
}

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
    #![proptest_config(ProptestConfig { max_shrink_iters: 200, ..crate::testing::seeded() })]

    #[test]
    fn reliable_requests_happen_once_and_in_order(requests in requests(ALL), (percent, seeds) in wires(20), starved_every in 2..40usize) {
        let (memories, deliveries) = model(&requests);
        let Outcome { status, queue, target, .. } = run(Transport::Rc, path(), requests.clone(), starved_every, seeds.map(|seed| Wire::new(seed, percent)));
        prop_assert!(status == IBV_WC_SUCCESS || status == IBV_WC_RETRY_EXC_ERR && percent > 10, "status {status}");
        prop_assert!(deliveries.starts_with(&target.deliveries));
        if status == IBV_WC_SUCCESS {
            prop_assert!(target.deliveries == deliveries && target.memory == memories[requests.len()]);
            prop_assert_eq!(queue.done as usize, requests.len());
        }
        for (at, (wqe, found)) in queue.requests[..queue.done as usize].iter().enumerate().filter(|request| request.1.0.opcode.fetches()) {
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
        requests[bad].0.rkey += 1;
        let expected = model(&requests).0.swap_remove(bad);
        let outcome = run(Transport::Xrc, path(), requests, usize::MAX, seeds.map(|seed| Wire::new(seed, 0)));
        prop_assert_eq!((outcome.status, outcome.queue.done as usize), (IBV_WC_REM_ACCESS_ERR, bad));
        prop_assert!(outcome.target.memory == expected);
    }

    #[test]
    fn unreliable_messages_arrive_whole_or_not_at_all(requests in requests(&[Opcode::Send, Opcode::SendImm]), (percent, seeds) in wires(5)) {
        let (_, sent) = model(&requests);
        let outcome = run(Transport::Uc, path(), requests, usize::MAX, seeds.map(|seed| Wire::new(seed, percent)));
        prop_assert_eq!((outcome.status, outcome.queue.done as usize), (IBV_WC_SUCCESS, sent.len()));
        prop_assert!(outcome.target.deliveries.iter().all(|message| sent.contains(message)));
        prop_assert!(percent > 0 || outcome.target.deliveries == sent);
    }

    /// Damages packets that are otherwise in sequence. `Target` and `Queue` panic on any access outside a buffer.
    #[test]
    fn damaged_packets_are_survived(requests in requests(ALL), seeds: [[u8; 32]; 2]) {
        let ([mut there, mut back], connection, path) = (seeds.map(|seed| Wire::new(seed, 0)), connection(Transport::Rc), path());
        let (mut sender, mut receiver) = (Sender::new(connection, 0, 0), Receiver::new(connection, 0));
        let (mut queue, mut target) = (Queue { requests, done: 0 }, Target { memory: vec![0; MEMORY], starved_every: 9, ..Target::default() });
        let damaged = |wire: &mut Wire| wire.arrived(u64::MAX).map(|mut packet| {
            match wire.rng.next_u32() as usize {
                dice if dice % 8 == 0 => { let at = dice / 8 % packet.len().min(40); packet[at] ^= 1 << (dice >> 29); }
                dice if dice % 32 == 1 => packet.resize(dice / 32 % 80 * 4, 0),
                _ => {}
            }
            packet
        });
        for now in (0..60).map(|round| round * 5_000_000) {
            sender.transmit(&path, 64, &mut queue, &mut there, now);
            while let Some(packet) = damaged(&mut there) {
                target.failed = false;
                Header::decode(&packet).inspect(|(header, payload)| receiver.receive(header, payload, &mut target, &mut back));
                receiver.answer(&mut target, &mut back);
            }
            while let Some(packet) = damaged(&mut back) {
                let response = Header::decode(&packet).filter(|packet| !matches!(packet.0.kind, Kind::Request(_)));
                response.inspect(|(header, payload)| sender.receive(header, payload, &path, &mut queue, &mut there, now));
            }
            prop_assert!(queue.done as usize <= queue.requests.len() && target.memory.len() == MEMORY);
        }
    }
}

#[test]
fn silence_ends_after_the_retries() {
    for retry_count in 0..8 {
        let outcome = run(
            Transport::Rc,
            Path { retry_count, ..path() },
            one_send(),
            usize::MAX,
            [100, 100].map(|percent| Wire::new([0; 32], percent)),
        );
        assert_eq!(
            (outcome.status, outcome.elapsed / (4096 << 12)),
            (IBV_WC_RETRY_EXC_ERR, u64::from(retry_count) + 1)
        );
    }
}

#[test]
fn a_missing_receive_ends_after_the_rnr_retries() {
    for rnr_retry in 0..7 {
        let outcome = run(
            Transport::Rc,
            Path { rnr_retry, ..path() },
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
