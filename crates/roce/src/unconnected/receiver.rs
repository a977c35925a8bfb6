//! Carries out the requests of any number of channels, each at most once.

use super::{Request, TIMEOUT, Verdict, WINDOW, packets, part, send};
use crate::{Header, Output, Payload};
use softhca_types::{Counter, Envelope, Gid, Nak, Opcode, Part, Result, Wqe};
use std::collections::HashMap;
use std::time::Duration;
use zerocopy::IntoBytes;

/// Silence is counted in sweeps, which a process that is stopped does not make.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// By then the sender has given up, and a message that is half there gives its receive back.
const ABANDON_AFTER: u16 = 2 * TIMEOUT.as_secs() as u16;
/// A channel on which nothing has succeeded is forgotten in a quarter of the time.
const FORGET_AFTER: u16 = 120;
/// Further channels get no answer.
const MAX_CHANNELS: usize = 1 << 16;

/// A QP's memory and receives.
pub trait Memory {
    /// What a message keeps from one packet to the next. Dropping it abandons the message.
    type Hold: Default;

    fn execute(
        &mut self,
        hold: &mut Self::Hold,
        request: (&Envelope, &Wqe),
        part: Part,
        payload: Payload,
    ) -> Result<(), Nak>;
}

/// A request of which more must be remembered than that it has succeeded.
enum Record<H> {
    Open { placed: u32, has_complained: bool, hold: H },
    Refused(Nak),
}

type Records<H> = Vec<(u32, Record<H>)>;

struct Channel<H> {
    /// The sender has done with the requests before this one.
    floor: u32,
    silent_sweeps: u16,
    has_succeeded: bool,
    /// A bit for each from there on that has succeeded.
    done: u64,
    /// Most channels have none.
    records: Option<Box<Records<H>>>,
}

impl<H> Channel<H> {
    fn raise_floor(&mut self, floor: u32) {
        let rise = floor.wrapping_sub(self.floor);
        if (rise as i32) > 0 {
            (self.floor, self.done) = (floor, self.done.checked_shr(rise).unwrap_or(0));
            let is_kept = |record: &(u32, _)| record.0.wrapping_sub(floor) < WINDOW;
            self.records.iter_mut().for_each(|records| records.retain(is_kept));
            self.records.take_if(|records| records.is_empty());
        }
    }

    fn abandon(&mut self) {
        for (_, record) in self.records.iter_mut().flat_map(|records| records.iter_mut()) {
            if matches!(record, Record::Open { .. }) {
                *record = Record::Refused(Nak::ReceiveFault);
            }
        }
    }

    fn is_open(&self) -> bool {
        let mut records = self.records.iter().flat_map(|records| records.iter());
        records.any(|record| matches!(record.1, Record::Open { .. }))
    }

    fn take_record(&mut self, number: u32) -> Option<Record<H>> {
        let records = self.records.as_mut()?;
        let at = records.iter().position(|record| record.0 == number)?;
        Some(records.swap_remove(at).1)
    }
}

pub struct Receiver<H> {
    channels: HashMap<(Gid, u64), Channel<H>>,
    next_sweep: Duration,
    /// Whether any message may be half there.
    has_open: bool,
}

impl<H> Default for Receiver<H> {
    fn default() -> Self {
        Receiver { channels: HashMap::new(), next_sweep: Duration::ZERO, has_open: false }
    }
}

/// A packet of a request, and how it came.
pub struct Incoming<'a> {
    pub header: &'a Header,
    pub payload: &'a [u8],
    pub sgid: Gid,
    pub is_marked: bool,
}

impl<H: Default> Receiver<H> {
    pub fn receive(
        &mut self,
        Incoming { header, payload, sgid, is_marked }: Incoming,
        memory: &mut impl Memory<Hold = H>,
        output: &mut impl Output,
    ) {
        let Some((request, wqe, data)) = Request::parse(header, payload) else {
            return output.count(Counter::Malformed);
        };
        let (envelope, key) = (request.envelope(sgid), (sgid, request.channel.get()));
        let (number, index) = (request.number.get(), request.index.get());
        if self.channels.len() >= MAX_CHANNELS && !self.channels.contains_key(&key) {
            return output.count(Counter::Dropped);
        }
        let floor = number.wrapping_sub(request.behind.into());
        let new = Channel { floor, silent_sweeps: 0, has_succeeded: false, done: 0, records: None };
        let channel = self.channels.entry(key).or_insert(new);
        channel.raise_floor(floor);
        channel.silent_sweeps = 0;
        let Some(bit) = 1u64.checked_shl(number.wrapping_sub(channel.floor)) else {
            return output.count(Counter::Duplicates);
        };
        if wqe.opcode == Opcode::Read {
            return read(&request, (&envelope, &wqe), is_marked, memory, output);
        }
        if channel.done & bit != 0 {
            output.count(Counter::Duplicates);
            return request.reply(Verdict::Done, is_marked, output);
        }
        let fresh = || Record::Open { placed: 0, has_complained: false, hold: H::default() };
        let mut record = channel.take_record(number).unwrap_or_else(fresh);
        let verdict = match &mut record {
            Record::Refused(nak) => header.wants_ack.then_some(Verdict::Refused(*nak)),
            Record::Open { placed, .. } if index < *placed => {
                output.count(Counter::Duplicates);
                header.wants_ack.then_some(Verdict::Placed(*placed))
            }
            Record::Open { placed, has_complained, .. } if index > *placed => {
                output.count(Counter::OutOfSequence);
                (!std::mem::replace(has_complained, true)).then_some(Verdict::Gap(*placed))
            }
            Record::Open { placed, has_complained, hold } => {
                let part = part(wqe.len, request.stride(), index);
                let outcome = memory.execute(hold, (&envelope, &wqe), part, Payload::In(data));
                (*placed, *has_complained) = (index + u32::from(outcome.is_ok()), outcome.is_err());
                match outcome {
                    Ok(()) if part.is_last => Some(Verdict::Done),
                    Ok(()) => header.wants_ack.then_some(Verdict::Placed(*placed)),
                    Err(Nak::Busy) => Some(Verdict::Busy(index)),
                    Err(nak) => Some(Verdict::Refused(nak)),
                }
            }
        };
        match verdict {
            Some(Verdict::Done) => {
                (channel.done, channel.has_succeeded) = (channel.done | bit, true)
            }
            Some(Verdict::Refused(nak)) => {
                channel.records.get_or_insert_default().push((number, Record::Refused(nak)))
            }
            _ => {
                self.has_open = true;
                channel.records.get_or_insert_default().push((number, record))
            }
        }
        verdict.into_iter().for_each(|verdict| request.reply(verdict, is_marked, output));
    }

    /// When `sweep` must be called, though nothing has arrived.
    pub fn due(&self) -> Option<Duration> {
        self.has_open.then_some(self.next_sweep)
    }

    /// Refuses the rest of every message that is half there.
    pub fn abandon_all(&mut self) {
        self.channels.values_mut().for_each(Channel::abandon);
    }

    /// Lets go of what silent senders have left.
    pub fn sweep(&mut self, now: Duration) {
        if now < self.next_sweep {
            return;
        }
        (self.next_sweep, self.has_open) = (now + SWEEP_EVERY, false);
        self.channels.retain(|_, channel| {
            channel.silent_sweeps += 1;
            if channel.silent_sweeps > ABANDON_AFTER {
                channel.abandon();
            }
            self.has_open |= channel.is_open();
            channel.silent_sweeps
                <= if channel.has_succeeded { FORGET_AFTER } else { FORGET_AFTER / 4 }
        });
    }
}

/// Sends the packets that a READ asks for. Doing that twice is harmless.
fn read<M: Memory>(
    request: &Request,
    (envelope, wqe): (&Envelope, &Wqe),
    is_marked: bool,
    memory: &mut M,
    output: &mut impl Output,
) {
    let (first, stride) = (request.index.get(), request.stride());
    for index in (first..packets(wqe.len, stride)).take(request.count.get().into()) {
        let Some((header, answer)) = request.answer(Verdict::Data(index), is_marked) else {
            return;
        };
        let (part, hold) = (part(wqe.len, stride, index), &mut M::Hold::default());
        let fill =
            |data: &mut [u8]| memory.execute(hold, (envelope, wqe), part, Payload::Out(data));
        if let Err(nak) = send(output, &header, answer.as_bytes(), part.len, fill) {
            let verdict =
                if nak == Nak::Busy { Verdict::Busy(index) } else { Verdict::Refused(nak) };
            return request.reply(verdict, is_marked, output);
        }
    }
}
