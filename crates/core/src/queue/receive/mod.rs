//! The receive queue: a shared ring that its owner fills and senders take from.
//!
//! The ring holds only buffers. Each `wr_id` stays in the owner's private memory, and a completion
//! names it by a ticket. With one sender, an entry is used up when its message completes. With
//! several, each copies an entry out and then claims it with one compare-and-swap that records who
//! did; a sender that stops after that holds up only its own message.

mod owner;

pub use owner::{ReceiveQueue, refuse_receive};

use arrayvec::ArrayVec;
use rustix::io::Errno;
use softhca_os::atomic::AtomicU64;
use softhca_os::{prefetch, prefetch_for_write};
use softhca_shm::stats::POSTED;
use softhca_shm::{RingInfo, Segment, Shared};
use softhca_types::limits::MAX_SGE;
use softhca_types::{Key, Note, Result, Sge, require};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

const LINE: usize = 8;
// The words of the first line.
const HEAD: usize = 0;
/// The SRQ's limit, below a count that tells one arming from the next.
const LIMIT: usize = 1;
const OWNER: usize = 2;
/// Nonzero if a receive has been given back.
const ANY_RETURNED: usize = 3;
// An entry's first word holds its number, `POSTED`, this bit and a `Claimant`.
const CLAIMED: u64 = 1 << 33;

/// Who takes a receive.
#[derive(Clone, Copy, PartialEq)]
pub struct Claimant {
    pub sender: u8,
    /// From its `SenderState`. Only six bits are kept.
    pub generation: u8,
    /// The index of the QP that it sends to.
    pub qp: u16,
}

impl Claimant {
    /// The process that now has the id `sender`.
    pub fn current(segment: &Segment, sender: u8, qp: u16) -> Claimant {
        let generation =
            segment.header().sender_states[usize::from(sender)].generation.load(Acquire);
        Claimant { sender, generation: generation as u8 % 64, qp }
    }

    fn to_bits(self) -> u64 {
        let Claimant { sender, generation, qp } = self;
        CLAIMED | u64::from(generation) << 34 | u64::from(sender) << 40 | u64::from(qp) << 48
    }

    fn of_state(state: u64) -> Option<Claimant> {
        let (generation, sender) = ((state >> 34) as u8 % 64, (state >> 40) as u8);
        (state & CLAIMED != 0).then_some(Claimant { sender, generation, qp: (state >> 48) as u16 })
    }
}

/// Names a posted receive: its number, and its place in the owner's table.
#[derive(Clone, Copy, Default)]
pub struct Ticket(pub u64);

impl Ticket {
    #[inline]
    fn new(number: u32, place: u32) -> Ticket {
        Ticket(u64::from(place) << 32 | u64::from(number))
    }

    #[inline]
    fn number(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    fn place(self) -> usize {
        (self.0 >> 32) as usize
    }
}

/// A receive that a sender has taken.
#[derive(Default)]
pub struct Receive {
    pub ticket: Ticket,
    pub list: ArrayVec<Sge, { MAX_SGE as usize }>,
}

/// Entries are: the state, then the place and the count of elements, then two words for each.
/// After them a shared ring has a word for each place, in which its receive can be given back,
/// and then a `Note` for each.
pub struct ReceiveRing {
    words: Shared<[AtomicU64]>,
    /// Whole cache lines, so that the owner and a sender work in different ones.
    stride: usize,
    pub info: RingInfo,
}

impl ReceiveRing {
    fn stride(info: &RingInfo) -> usize {
        (2 + 2 * usize::from(info.max_sge)).next_multiple_of(LINE)
    }

    fn words(info: &RingInfo) -> usize {
        LINE + info.entries as usize
            * (ReceiveRing::stride(info) + 3 * usize::from(info.shared != 0))
    }

    pub fn open(segment: &Segment, info: RingInfo) -> Result<ReceiveRing> {
        require(
            info.entries.is_power_of_two() && u32::from(info.max_sge) <= MAX_SGE,
            Errno::INVAL,
        )?;
        Ok(ReceiveRing {
            words: segment.view(info.offset, ReceiveRing::words(&info))?,
            stride: ReceiveRing::stride(&info),
            info,
        })
    }

    #[inline(always)]
    fn entry(&self, number: u32) -> &[AtomicU64] {
        &self.words[LINE + (number & (self.info.entries - 1)) as usize * self.stride..]
            [..self.stride]
    }

    /// Copies out entry `number` if it is waiting; otherwise returns its state.
    #[inline(always)]
    fn read(&self, number: u32, receive: &mut Receive) -> std::result::Result<(), u64> {
        let entry = self.entry(number);
        // Acquire: pairs with `post`.
        let state = entry[0].load(Acquire);
        require(state == POSTED | u64::from(number), state)?;
        self.copy_out(entry, number, receive);
        Ok(())
    }

    #[inline(always)]
    fn copy_out(&self, entry: &[AtomicU64], number: u32, receive: &mut Receive) {
        let about = entry[1].load(Relaxed);
        receive.ticket = Ticket::new(number, about as u32);
        receive.list.clear();
        for words in
            entry[2..].chunks_exact(2).take(((about >> 32) as usize).min(self.info.max_sge.into()))
        {
            let rest = words[1].load(Relaxed);
            receive.list.push(Sge {
                addr: words[0].load(Relaxed),
                length: rest as u32,
                lkey: Key((rest >> 32) as u32),
            });
        }
    }

    /// Takes the oldest receive, unless there is none. `to` is our process and the index of the QP.
    #[inline(always)]
    pub fn take(&self, segment: &Segment, to: (u8, u16), receive: &mut Receive) -> bool {
        if self.info.shared == 0 {
            return self.read(self.words[HEAD].load(Relaxed) as u32, receive).is_ok();
        }
        self.take_shared(segment, to, receive)
    }

    #[inline(never)]
    fn take_shared(&self, segment: &Segment, to: (u8, u16), receive: &mut Receive) -> bool {
        let claim = Claimant::current(segment, to.0, to.1).to_bits();
        // Every turn but the last means that another sender took an entry.
        for _ in 0..1 << 16 {
            let head = self.words[HEAD].load(Acquire);
            let (number, posted) = (head as u32, POSTED | u64::from(head as u32));
            let won = match self.read(number, receive) {
                Ok(()) => {
                    // Our copy is complete before the owner may reuse the entry. And either we see
                    // a limit that it is setting, or it sees this claim afterwards.
                    let state = &self.entry(number)[0];
                    state.compare_exchange(posted, posted | claim, SeqCst, Relaxed).is_ok()
                }
                Err(state)
                    if state & POSTED == 0 || ((state as u32).wrapping_sub(number) as i32) < 0 =>
                {
                    return false;
                }
                Err(_) => false,
            };
            // Anyone may move the head past a claimed entry.
            let _ = self.words[HEAD].compare_exchange(
                head,
                number.wrapping_add(1).into(),
                Release,
                Relaxed,
            );
            if won {
                self.check_limit(segment, number);
                return true;
            }
        }
        false
    }

    /// Tells the owner when fewer receives than an armed limit follow entry `taken`.
    fn check_limit(&self, segment: &Segment, taken: u32) {
        let armed = self.words[LIMIT].load(SeqCst);
        let last = taken.wrapping_add(armed as u32);
        let state = self.entry(last)[0].load(Relaxed);
        let enough = state & POSTED != 0 && (state as u32).wrapping_sub(last) as i32 >= 0;
        if armed as u32 != 0
            && !enough
            && self.words[LIMIT].compare_exchange(armed, armed >> 32 << 32, SeqCst, Relaxed).is_ok()
        {
            segment.interrupt(self.words[OWNER].load(Relaxed) as u32);
        }
    }

    /// The words for returns, and those for notes.
    #[inline]
    fn tail(&self) -> (&[AtomicU64], &[AtomicU64]) {
        let entries = self.info.entries as usize;
        self.words[LINE + entries * self.stride..].split_at_checked(entries).unwrap_or_default()
    }

    fn returns(&self) -> &[AtomicU64] {
        self.tail().0
    }

    #[inline]
    fn note_words(&self, ticket: Ticket) -> Option<&[AtomicU64; 2]> {
        self.tail().1.as_chunks().0.get(ticket.place())
    }

    /// Relaxed: the completion follows.
    #[inline]
    pub fn annotate(&self, ticket: Ticket, note: Note) {
        let words: [u64; 2] = zerocopy::transmute!(note);
        let shared = self.note_words(ticket).into_iter().flatten();
        // It is often the same as the last, and the owner then keeps its copy of the line.
        let changed = shared.zip(words).filter(|(shared, word)| shared.load(Relaxed) != *word);
        changed.for_each(|(shared, word)| shared.store(word, Relaxed));
    }

    /// Call it before the ticket is redeemed.
    pub fn note(&self, ticket: Ticket) -> Note {
        let read = |words: &[AtomicU64; 2]| words.each_ref().map(|word| word.load(Relaxed));
        zerocopy::transmute!(self.note_words(ticket).map(read).unwrap_or_default())
    }

    /// Leaves a receive of a shared ring for its owner to post again.
    pub fn give_back(&self, ticket: Ticket) {
        if let Some(word) = self.returns().get(ticket.place()) {
            word.store(POSTED | u64::from(ticket.number()), Relaxed);
            // Release: pairs with `take_returns`.
            self.words[ANY_RETURNED].fetch_or(1, Release);
        }
    }

    /// Uses up a receive whose completion has been delivered.
    #[inline(always)]
    pub fn finish(&self, receive: &Receive) {
        let next = receive.ticket.number().wrapping_add(1);
        if self.info.shared == 0 {
            // Relaxed: only this sender reads it.
            self.words[HEAD].store(next.into(), Relaxed);
            prefetch(self.entry(next).as_ptr());
        } else {
            // Claiming it is a write.
            prefetch_for_write(self.entry(next).as_ptr());
        }
    }
}
