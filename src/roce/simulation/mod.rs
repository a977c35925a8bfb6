//! The two state machines over a simulated link that loses, repeats and reorders, in virtual time.

mod cases;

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
