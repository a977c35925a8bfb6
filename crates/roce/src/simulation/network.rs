//! Many QPs on many hosts, which all send to one host through one bottleneck. Packets carry no data.

use super::*;
use crate::Flow;
use parking_lot::Mutex;
use std::sync::Arc;
use std::task::Wake;

pub const US: u64 = 1000;
pub const MS: u64 = 1000 * US;

/// Times are in nanoseconds.
#[derive(Clone, Copy)]
pub struct Scenario {
    pub hosts: usize,
    pub qps_each: usize,
    /// Each QP has this many requests, of so many packets.
    pub requests: u32,
    pub packets: u64,
    pub opcode: Opcode,
    pub retry: RetryPolicy,
    /// In each direction: the time for a packet with a payload, how many can wait, and the delay.
    pub packet_time: u64,
    pub queue: u64,
    pub delay: u64,
    /// Of 1,000 packets, how many are lost, and how many are passed by others.
    pub lost: u32,
    pub reordered: u32,
    /// Of 1,000 times, how often a sender is told to wait.
    pub stalled: u32,
    /// Whether the responder of a QP answers at a time.
    pub is_alive: fn(usize, u64) -> bool,
}

enum Event {
    Packet(Header, usize),
    Turn,
    Timer,
}

struct Network {
    scenario: Scenario,
    rng: TestRng,
    now: u64,
    /// The QP whose turn it is.
    qp: usize,
    /// By time, then by order of making.
    events: BTreeMap<(u64, usize), (usize, Event)>,
    made: usize,
    /// When each direction's queue will be empty.
    drained_at: [u64; 2],
    /// When the last packet in each direction arrives.
    arrivals: [u64; 2],
}

impl Network {
    fn schedule(&mut self, time: u64, qp: usize, event: Event) {
        self.made += 1;
        self.events.insert((time, self.made), (qp, event));
    }

    fn strikes(&mut self, share: u32) -> bool {
        share > 0 && self.rng.next_u32() % 1000 < share
    }
}

impl Output for Network {
    fn has_room(&mut self, _: bool) -> bool {
        !self.strikes(self.scenario.stalled)
    }

    fn send<E>(
        &mut self,
        header: &Header,
        payload: usize,
        _: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Scenario { packet_time, queue, delay, lost, reordered, .. } = self.scenario;
        let is_request = matches!(header.kind, Kind::Request(_));
        let drained_at = &mut self.drained_at[usize::from(is_request)];
        if *drained_at < self.now + queue * packet_time {
            let time = if payload > 0 { packet_time } else { packet_time / 16 };
            *drained_at = self.now.max(*drained_at) + time;
            // Without jitter, those who follow acknowledgements would get every free place.
            let jitter = u64::from(self.rng.next_u32()) % packet_time;
            let last = &mut self.arrivals[usize::from(is_request)];
            *last = (*drained_at + delay + jitter).max(*last);
            let arrival = *last;
            let extra = if self.strikes(reordered) { 3 * packet_time } else { 0 };
            if !self.strikes(lost) {
                self.schedule(arrival + extra, self.qp, Event::Packet(*header, payload));
            }
        }
        Ok(())
    }

    fn count(&mut self, _: Counter) {}
}

/// The same request many times.
struct Repeated {
    wqe: Wqe,
    count: u32,
    done: u32,
    path: QpPath,
}

impl Work for Repeated {
    fn path(&self) -> &QpPath {
        &self.path
    }

    fn oldest(&self) -> u32 {
        self.done
    }

    fn wqe(&self, number: u32) -> Option<Wqe> {
        (number < self.count).then_some(self.wqe)
    }

    fn transfer(&mut self, _: u32, _: u64, _: Payload) -> Result<(), Stop> {
        Ok(())
    }

    fn retire(&mut self) {
        self.done += 1;
    }
}

struct Sink;

impl crate::Target for Sink {
    fn admit(&mut self, _: &Header) -> Result<(), Nak> {
        Ok(())
    }

    fn execute(&mut self, _: &Wqe, _: Part, _: Payload) -> Result<(), Nak> {
        Ok(())
    }

    fn refuse(&mut self, nak: Nak) -> u8 {
        panic!("a request was refused with {nak:?}")
    }
}

struct Woken(usize, Arc<Mutex<Vec<usize>>>);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.1.lock().push(self.0);
    }
}

struct Qp {
    /// Until it ends.
    sender: Option<Sender>,
    work: Repeated,
    receiver: Receiver,
    timer: Option<u64>,
}

pub struct Report {
    /// How each QP ended, and when. One that would wait for ever has `None`.
    pub ends: Vec<Option<(ibv_wc_status, u64)>>,
    /// How often a sender was called on.
    pub turns: usize,
}

impl Scenario {
    fn qp(&self, index: usize, flow: &Arc<Flow>, woken: &Arc<Mutex<Vec<usize>>>) -> Qp {
        let connection = Connection { dest_qp: Qpn(index as u32), ..connection(Transport::Rc) };
        let psn = Psn::default();
        let share = FlowShare::new(flow.clone(), Arc::new(Woken(index, woken.clone())).into());
        let wqe = Wqe { len: self.packets * MTU, ..Wqe::new(self.opcode, 0, 0) };
        let path = Queue::new(Vec::new(), self.retry).path;
        Qp {
            sender: Some(Sender::new(connection, psn, 0, share)),
            work: Repeated { wqe, count: self.requests, done: 0, path },
            receiver: Receiver::new(connection, psn),
            timer: None,
        }
    }

    /// A sender gets a turn only for a response, its waker or its timer, as in the device.
    pub fn run(self) -> Report {
        let flows = Vec::from_iter((0..self.hosts).map(|_| Arc::default()));
        let (count, woken) = (self.hosts * self.qps_each, Arc::default());
        let mut qps =
            Vec::from_iter((0..count).map(|at| self.qp(at, &flows[at / self.qps_each], &woken)));
        let rng = TestRng::from_seed(RngAlgorithm::XorShift, &[7; 16]);
        let (now, qp, events, made, drained_at, arrivals) = Default::default();
        let mut network =
            Network { scenario: self, rng, now, qp, events, made, drained_at, arrivals };
        (0..count).for_each(|at| network.schedule(0, at, Event::Turn));
        let mut report = Report { ends: vec![None; count], turns: 0 };
        while let Some(((time, _), (at, event))) = network.events.pop_first() {
            assert!(time < 100_000 * MS, "it hangs");
            (network.now, network.qp) = (time, at);
            let (qp, now) = (&mut qps[at], Duration::from_nanos(time));
            match (event, &mut qp.sender) {
                (Event::Packet(header @ Header { kind: Kind::Request(_), .. }, len), _) => {
                    if (self.is_alive)(at, time) {
                        let payload = &[0; MTU as usize][..len];
                        qp.receiver.receive(&header, payload, &mut Sink, &mut network);
                        qp.receiver.answer(&mut Sink, &mut network);
                    }
                    continue;
                }
                (Event::Packet(header, len), Some(sender)) => sender.receive(
                    &header,
                    &[0; MTU as usize][..len],
                    &mut qp.work,
                    &mut network,
                    now,
                ),
                (Event::Timer, _) if qp.timer.take_if(|due| *due <= time).is_none() => continue,
                _ => {}
            }
            let Some(sender) = &mut qp.sender else { continue };
            report.turns += 1;
            match sender.transmit(700, &mut qp.work, &mut network, now) {
                Stop::Idle => report.ends[at] = Some((IBV_WC_SUCCESS, time)),
                Stop::Failed(status) => report.ends[at] = Some((status, time)),
                Stop::AwaitAck => {}
                _ => network.schedule(time + US, at, Event::Turn),
            }
            let due = sender.due().map(|due| due.as_nanos() as u64);
            if let Some(due) = due.filter(|&due| qp.timer.is_none_or(|timer| due < timer)) {
                // No real timer is exact.
                let lateness = u64::from(network.rng.next_u32()) % (200 * US);
                network.schedule(*qp.timer.insert(due.max(time)) + lateness, at, Event::Timer);
            }
            qp.sender.take_if(|_| report.ends[at].is_some());
            woken.lock().drain(..).for_each(|at| network.schedule(time, at, Event::Turn));
        }
        report
    }
}
