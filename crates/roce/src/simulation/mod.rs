//! The two state machines over a simulated link that loses, repeats and reorders, in virtual time.

mod cases;
mod congestion;
mod network;

use crate::{Connection, FlowShare, Header, Kind, Output, Payload, Receiver, Sender, Work};
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use softhca_abi::*;
use softhca_types::*;
use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Duration;
use zerocopy::FromZeros;

const KEY: Key = Key(0x1234);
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
    /// The sender is told to wait while this many are flying.
    capacity: usize,
}

impl Wire {
    fn new(seed: [u8; 32], percent: u32) -> Wire {
        Wire {
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed),
            percent,
            now: 0,
            flying: BTreeMap::new(),
            sent: 0,
            capacity: usize::MAX,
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
        self.flying.len() < self.capacity && (self.percent == 100 || !self.strikes())
    }

    fn send<E>(
        &mut self,
        header: &Header,
        payload: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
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

fn transfer(memory: &mut [u8], payload: Payload) {
    match payload {
        Payload::In(data) => memory[..data.len()].copy_from_slice(data),
        Payload::Out(data) => data.copy_from_slice(&memory[..data.len()]),
    }
}

/// Each request has a buffer of its own.
struct Queue {
    requests: Vec<(Wqe, Vec<u8>)>,
    done: u32,
    path: QpPath,
}

impl Work for Queue {
    fn path(&self) -> &QpPath {
        &self.path
    }

    fn oldest(&self) -> u32 {
        self.done
    }

    fn wqe(&self, number: u32) -> Option<Wqe> {
        self.requests.get(number as usize).map(|request| request.0)
    }

    fn transfer(&mut self, number: u32, offset: u64, payload: Payload) -> Result<(), Stop> {
        transfer(&mut self.requests[number as usize].1[offset as usize..], payload);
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

impl crate::Target for Target {
    fn admit(&mut self, _: &Header) -> Result<(), Nak> {
        require(!self.failed, Nak::Silent)
    }

    fn execute(&mut self, wqe: &Wqe, part: Part, payload: Payload) -> Result<(), Nak> {
        use Opcode::*;
        let (&Wqe { opcode, remote_addr, len, operands, .. }, offset) = (wqe, part.offset as usize);
        self.calls += usize::from(opcode.is_send() || opcode.is_write());
        let takes_receive = opcode.is_send() && offset == 0 || opcode == WriteImm;
        require(!takes_receive || !self.calls.is_multiple_of(self.starved_every), Nak::Rnr)?;
        let inside = remote_addr.checked_add(len).is_some_and(|end| end <= MEMORY as u64);
        require(opcode.is_send() || inside && wqe.rkey == KEY, Nak::AccessViolation)?;
        let memory = if opcode.is_send() {
            assert!(self.message.len() >= offset);
            self.message.resize(part.end() as usize, 0);
            &mut self.message[..]
        } else {
            &mut self.memory[remote_addr as usize..][..len as usize]
        };
        transfer(&mut memory[offset..], payload);
        let old = (*memory).try_into().map_or(0, u64::from_ne_bytes);
        match opcode {
            FetchAdd => memory.copy_from_slice(&old.wrapping_add(operands[0]).to_ne_bytes()),
            CompareSwap if old == operands[0] => memory.copy_from_slice(&operands[1].to_ne_bytes()),
            Send | SendImm | SendInv if part.is_last => {
                self.deliveries.push((opcode, wqe.imm, self.message.clone()))
            }
            WriteImm | WriteNotify if part.is_last => {
                self.deliveries.push((opcode, wqe.imm, self.memory.clone()))
            }
            _ => {}
        }
        Ok(())
    }

    fn refuse(&mut self, nak: Nak) -> u8 {
        self.failed |= nak != Nak::Rnr;
        1
    }
}

fn connection(transport: Transport) -> Connection {
    Connection { transport, dest_qp: Qpn(7), pkey: 0xffff, mtu: MTU }
}

fn lone_sender(connection: Connection, psn: Psn) -> Sender {
    Sender::new(connection, psn, 0, FlowShare::new(Default::default(), Waker::noop().clone()))
}

const RETRY: RetryPolicy = RetryPolicy { timeout: 12, retry_cnt: 7, rnr_retry: 7 };

impl Queue {
    fn new(requests: Vec<(Wqe, Vec<u8>)>, retry: RetryPolicy) -> Queue {
        let (qpn, dest_qp, pkey, qkey, sq_psn, rq_psn, skips_own_multicast) = Default::default();
        let (kind, address, mtu, max_rd_atomic) = (QpType::Rc, Address::new_zeroed(), MTU, 4);
        let path = QpPath {
            kind,
            qpn,
            dest_qp,
            address,
            pkey,
            qkey,
            mtu,
            retry,
            max_rd_atomic,
            sq_psn,
            rq_psn,
            skips_own_multicast,
        };
        Queue { requests, done: 0, path }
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
    retry: RetryPolicy,
    requests: Vec<(Wqe, Vec<u8>)>,
    starved_every: usize,
    [mut there, mut back]: [Wire; 2],
) -> Outcome {
    // Sequence numbers wrap early in every run.
    let (psn, connection) = (Psn::new(0xff_ffe0u32), connection(transport));
    let (mut sender, mut receiver) = (lone_sender(connection, psn), Receiver::new(connection, psn));
    let (mut queue, mut target) = (
        Queue::new(requests, retry),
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
            sender.receive(&header, payload, &mut queue, &mut there, Duration::from_nanos(now));
        }
        let in_flight = |there: &Wire| !there.flying.is_empty() || !back.flying.is_empty();
        match sender.transmit(64, &mut queue, &mut there, Duration::from_nanos(now)) {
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
