//! Drives a sender and a receiver over a faulty link, in virtual time.

use super::*;
use crate::{Flow, FlowShare, Payload};
use proptest::prelude::*;
use softhca_abi::*;
use softhca_types::{Counter, Stop};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

const STRIDE: u64 = 216;
const TICK: Duration = Duration::from_micros(50);

#[derive(Default)]
struct Outbox(Vec<Vec<u8>>);

impl Output for Outbox {
    fn has_room(&mut self, _: bool) -> bool {
        true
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
        fill(&mut packet[start.len()..][..payload]).map(|()| self.0.push(packet))
    }

    fn count(&mut self, _: Counter) {}
}

fn byte(id: u64, offset: u64) -> u8 {
    (id * 31 + offset * 7 + offset / 251) as u8
}

/// Fills or checks the bytes of request `id`.
fn exchange(id: u64, offset: u64, payload: Payload) {
    match payload {
        Payload::In(data) => assert!((offset..).zip(data).all(|(at, &got)| got == byte(id, at))),
        Payload::Out(data) => (offset..).zip(data).for_each(|(at, to)| *to = byte(id, at)),
    }
}

/// A request's id is its address. Every seventh is refused, and some steps are busy.
#[derive(Default)]
struct Target {
    steps: u32,
    delivered: Vec<u64>,
}

impl Memory for Target {
    type Hold = u64;

    fn execute(
        &mut self,
        placed: &mut u64,
        (_, wqe): (&Envelope, &Wqe),
        part: Part,
        payload: Payload,
    ) -> Result<(), Nak> {
        self.steps += 1;
        if wqe.remote_addr % 7 == 6 {
            return Err(Nak::Rnr);
        } else if self.steps.is_multiple_of(53) {
            return Err(Nak::Busy);
        }
        exchange(wqe.remote_addr, part.offset, payload);
        if wqe.opcode != Opcode::Read {
            assert_eq!(std::mem::replace(placed, part.end()), part.offset);
            self.delivered.extend(part.is_last.then_some(wqe.remote_addr));
        }
        Ok(())
    }
}

#[derive(Default)]
struct Queue {
    read: BTreeMap<u64, u64>,
    ended: BTreeMap<u64, Ending>,
}

impl Requests<u64> for Queue {
    fn transfer(&mut self, &id: &u64, offset: u64, payload: Payload) -> Result<(), Stop> {
        if let Payload::In(data) = payload {
            assert_eq!(self.read.insert(id, offset + data.len() as u64).unwrap_or(0), offset);
        }
        exchange(id, offset, payload);
        Ok(())
    }

    fn end(&mut self, id: u64, ending: Ending) {
        assert!(self.ended.insert(id, ending).is_none());
    }
}

fn sender() -> Sender<u64> {
    let share = FlowShare::new(Arc::new(Flow::default()), Waker::noop().clone());
    // The numbers wrap.
    let channel = Channel { id: 1, next: u32::MAX - 20, has_answered: false };
    Sender::new(channel, Qpn(2), u16::MAX, STRIDE, share, Duration::ZERO)
}

fn request(id: u64, is_read: bool, len: u64) -> Request {
    let opcode = if is_read { Opcode::Read } else { Opcode::Send };
    let envelope = Envelope { sgid: [0; 16], from: Qpn(1), to: Qpn(2), job: JobId(1), src_id: 0 };
    Request::new(
        QpType::Ru,
        Qpn(1),
        &envelope,
        &Wqe { len, remote_addr: id, ..Wqe::new(opcode, 0, 0) },
    )
}

fn deliver(packet: &[u8], receiver: &mut Receiver<u64>, target: &mut Target, outbox: &mut Outbox) {
    let (header, payload) = Header::decode(packet).unwrap();
    let incoming = Incoming { header: &header, payload, sgid: [0; 16], is_marked: false };
    receiver.receive(incoming, target, outbox);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, ..softhca_types::seeded!() })]

    #[test]
    fn each_request_happens_once_whatever_the_link_does(
        work in prop::collection::vec((any::<bool>(), prop_oneof![0..500u64, 0..20_000u64]), 1..120),
        faults in 0..12u64,
        mut seed: u64,
    ) {
        let (mut sender, mut receiver) = (sender(), Receiver::default());
        let (mut queue, mut target, mut outbox) = (Queue::default(), Target::default(), Outbox::default());
        let (mut link, mut now, mut started) = (BTreeMap::new(), Duration::from_secs(100), 0);
        let mut roll = || {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) % 100
        };
        let mut serial = 0;
        while queue.ended.len() < work.len() || !link.is_empty() {
            while started < work.len() && sender.has_room() {
                let (id, (is_read, len)) = (started as u64, work[started]);
                sender.start(id, request(id, is_read, len), false, now);
                started += 1;
            }
            sender.transmit(256, &mut queue, &mut outbox, now);
            for packet in std::mem::take(&mut outbox.0) {
                let copies = if roll() < faults { 0 } else { 1 + u32::from(roll() < faults) };
                for _ in 0..copies {
                    serial += 1;
                    let delay = if roll() < faults { 1 + roll() as u32 } else { 1 };
                    link.insert((now + TICK * delay, serial), packet.clone());
                }
            }
            let arrival = link.keys().next().map(|key| key.0);
            now = now.max(arrival.into_iter().chain(sender.due()).min().unwrap_or(now));
            while let Some(entry) = link.first_entry().filter(|entry| entry.key().0 <= now) {
                let packet = entry.remove();
                match Header::decode(&packet).unwrap() {
                    (Header { kind: Kind::Answer, .. }, payload) => {
                        sender.receive(Answer::parse(payload).unwrap(), &mut queue, now)
                    }
                    _ => deliver(&packet, &mut receiver, &mut target, &mut outbox),
                }
            }
        }
        target.delivered.sort_unstable();
        let accepted = || (0..).zip(&work).filter(|(id, _)| id % 7 != 6);
        let sends = accepted().filter(|(_, (is_read, _))| !is_read).map(|(id, _)| id);
        prop_assert_eq!(target.delivered, Vec::from_iter(sends));
        let reads = accepted().filter(|(_, (is_read, _))| *is_read).map(|(id, &(_, len))| (id, len));
        prop_assert_eq!(queue.read, BTreeMap::from_iter(reads));
        for (id, ending) in queue.ended {
            let expected = if id % 7 == 6 { Ending::Stopped(Nak::Rnr.into()) } else { Ending::Done };
            prop_assert_eq!(ending, expected);
        }
    }
}

#[test]
fn silence_fails_every_request_after_one_time_out() {
    let (mut sender, mut queue, start) = (sender(), Queue::default(), Duration::from_secs(100));
    let mut now = start;
    for id in 0..1000 {
        while !sender.has_room() {
            sender.transmit(256, &mut queue, &mut Outbox::default(), now);
            now = sender.due().filter(|_| !sender.has_room()).unwrap_or(now);
        }
        sender.start(id, request(id, false, 5000), false, start);
    }
    sender.transmit(256, &mut queue, &mut Outbox::default(), now);
    let timed_out = Ending::Stopped(IBV_WC_RESP_TIMEOUT_ERR.into());
    assert_eq!(Vec::from_iter(queue.ended.into_values()), [timed_out; 1000]);
    assert_eq!(now - start, TIMEOUT);
}

#[test]
fn half_a_message_is_abandoned_and_stays_so() {
    let (mut sender, mut receiver, mut target) = (sender(), Receiver::default(), Target::default());
    let (mut sent, mut answers, mut now) = (Outbox::default(), Outbox::default(), TICK);
    sender.start(0, request(0, false, 2 * STRIDE), false, now);
    sender.transmit(256, &mut Queue::default(), &mut sent, now);
    deliver(&sent.0[0], &mut receiver, &mut target, &mut answers);
    while now < 2 * TIMEOUT {
        now = now.max(receiver.due().unwrap());
        receiver.sweep(now);
    }
    sent.0.iter().for_each(|packet| deliver(packet, &mut receiver, &mut target, &mut answers));
    let verdict = Answer::parse(Header::decode(&answers.0[0]).unwrap().1).unwrap().1;
    assert_eq!((verdict, target.delivered), (Verdict::Refused(Nak::ReceiveFault), vec![]));
}
