//! The connection protocol: what each message does in each state, repeats, and time-outs. It has
//! no sockets and no clock, and is the same inside a fabric and between hosts.

use crate::host::Path;
use crate::mad::{Kind, Message, RECEIVER, SENDER, about, dreq, mra, reason, rej, req};
use crate::mad::{sidr, status};
use softhca_types::{Errno, Qpn, Result};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

/// Times are coded as 4.096 us * 2^n. We repeat every 0.54 s, and give up after 8.6 s.
pub const RESPONSE_TIMEOUT: u8 = 17;
pub const RETRIES: u8 = 15;
/// What we ask of a peer that repeats itself while the program has yet to answer: 69 s.
const LONGEST_TIMEOUT: u8 = 24;

fn duration(code: u64) -> Duration {
    Duration::from_nanos(4096 << code.clamp(RESPONSE_TIMEOUT.into(), LONGEST_TIMEOUT.into()))
}

/// The number by which librdmacm names an id or a multicast membership.
pub type Handle = usize;

/// Our name for a connection. It is random, so that a stranger cannot end one by guessing.
pub type Name = u32;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum State {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    LookupSent,
    LookupReceived,
    /// Kept for a while, to know repeated messages. The owner hears when that is over.
    Timewait,
    /// The same after a failure or a lookup, without telling the owner.
    Closed,
}

/// What the owner of a connection must be told.
#[derive(Clone, Copy)]
pub enum Outcome {
    /// A REP, a REJ or the answer to a lookup is at hand.
    Answered,
    Established,
    Disconnected,
    DisconnectTimedOut,
    Unreachable,
    TimewaitOver,
}

struct Connection {
    owner: Option<Handle>,
    path: Path,
    state: State,
    /// The peer's name for the connection, or 0.
    peer: u32,
    peer_qpn: Qpn,
    transaction: u64,
    /// What we sent last, to send again.
    last: Option<Message>,
    deadline: Option<Instant>,
    interval: Duration,
    retries_left: u32,
    /// How many more times the peer may ask us to wait.
    extensions_left: u8,
}

pub struct Exchange {
    pub now: Instant,
    pub outbox: VecDeque<(Path, Message)>,
    connections: HashMap<Name, Connection>,
    /// The connections that peers have opened, by their names for them.
    passive: HashMap<(Path, u32), Name>,
    timers: BTreeSet<(Instant, Name)>,
    secret: RandomState,
    draws: u64,
}

impl Exchange {
    pub fn new(now: Instant) -> Exchange {
        let (outbox, connections, passive, timers, secret) = Default::default();
        Exchange { now, outbox, connections, passive, timers, secret, draws: 0 }
    }

    pub fn random(&mut self) -> u32 {
        self.draws += 1;
        self.secret.hash_one(self.draws) as u32
    }

    /// `name` if that is still `owner`'s connection, or else a name that none has.
    pub fn current(&self, name: Name, owner: Handle) -> Name {
        let found = self.connections.get(&name);
        if found.is_some_and(|connection| connection.owner == Some(owner)) { name } else { 0 }
    }

    pub fn state(&self, name: Name) -> Option<State> {
        self.connections.get(&name).map(|connection| connection.state)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    fn add(&mut self, owner: Handle, path: Path, state: State) -> (Name, &mut Connection) {
        let mut name = 0;
        while name == 0 || self.connections.contains_key(&name) {
            name = self.random();
        }
        let connection = Connection {
            owner: Some(owner),
            path,
            state,
            peer: 0,
            peer_qpn: Qpn(0),
            transaction: name.into(),
            last: None,
            deadline: None,
            interval: duration(RESPONSE_TIMEOUT.into()),
            retries_left: 0,
            extensions_left: RETRIES,
        };
        (name, self.connections.entry(name).or_insert(connection))
    }

    fn remove(&mut self, name: Name) {
        self.set_timer(name, None);
        if let Some(gone) = self.connections.remove(&name)
            && self.passive.get(&(gone.path, gone.peer)) == Some(&name)
        {
            self.passive.remove(&(gone.path, gone.peer));
        }
    }

    fn set_timer(&mut self, name: Name, wait: Option<Duration>) {
        let Some(connection) = self.connections.get_mut(&name) else { return };
        let deadline = wait.map(|wait| self.now + wait);
        if let Some(old) = std::mem::replace(&mut connection.deadline, deadline) {
            self.timers.remove(&(old, name));
        }
        self.timers.extend(deadline.map(|deadline| (deadline, name)));
    }

    /// Moves to `state`, and sends `message` if there is one.
    fn enter(&mut self, name: Name, state: State, message: Option<Message>) {
        use State::*;
        let Some(connection) = self.connections.get_mut(&name) else { return };
        connection.state = state;
        connection.retries_left = RETRIES.into();
        connection.last = message.map(|message| {
            let message = message.with_transaction(connection.transaction);
            match message.kind {
                Kind::Req | Kind::SidrReq => message.with(SENDER, name),
                Kind::SidrRep => message.with(SENDER, connection.peer),
                _ => message.with(SENDER, name).with(RECEIVER, connection.peer),
            }
        });
        self.outbox.extend(connection.last.map(|message| (connection.path, message)));
        let wait = match state {
            RequestSent | ReplySent | DisconnectSent | LookupSent => Some(connection.interval),
            // Inside a fabric nothing is lost or late.
            Timewait | Closed if connection.owner.is_none() && !connection.path.wired => {
                return self.remove(name);
            }
            Timewait => Some(2 * connection.interval),
            // For as long as the peer may repeat its question.
            Closed => Some((u32::from(RETRIES) + 1) * connection.interval),
            _ => None,
        };
        self.set_timer(name, wait);
    }

    /// Sends a request or a lookup.
    pub fn open(&mut self, owner: Handle, path: Path, message: Message) -> Name {
        let state = if message.kind == Kind::Req { State::RequestSent } else { State::LookupSent };
        let (name, _) = self.add(owner, path, state);
        self.enter(name, state, Some(message));
        name
    }

    /// Whether a request or a lookup is not a repeat.
    pub fn is_new(&self, path: Path, message: &Message) -> bool {
        matches!(message.kind, Kind::Req | Kind::SidrReq)
            && !self.passive.contains_key(&(path, message.get(SENDER) as u32))
    }

    /// Takes on a new request or lookup.
    pub fn admit(&mut self, owner: Handle, path: Path, message: &Message) -> Name {
        let (name, connection) = self.add(owner, path, State::LookupReceived);
        let peer = message.get(SENDER) as u32;
        (connection.peer, connection.transaction) = (peer, message.transaction());
        if message.kind == Kind::Req {
            connection.state = State::RequestReceived;
            connection.peer_qpn = message.qpn(req::OFFER.qpn);
            connection.interval = duration(message.get(req::LOCAL_TIMEOUT).min(20));
        }
        self.passive.insert((path, peer), name);
        name
    }

    /// Sends the program's REP, RTU, REJ or answer to a lookup.
    pub fn answer(&mut self, name: Name, message: Message) -> Result<()> {
        use State::*;
        let (state, message) = match (self.state(name).ok_or(Errno::INVAL)?, message.kind) {
            (RequestReceived, Kind::Rep) => (ReplySent, message),
            (ReplyReceived, Kind::Rtu) => (Established, message),
            (LookupReceived, Kind::SidrRep) => (Closed, message),
            (RequestReceived, Kind::Rej) => (Closed, message.with(rej::ABOUT, about::REQUEST)),
            (ReplyReceived, Kind::Rej) => (Closed, message.with(rej::ABOUT, about::REPLY)),
            (RequestSent | ReplySent, Kind::Rej) => {
                (Closed, message.with(rej::ABOUT, about::OTHER))
            }
            _ => return Err(Errno::INVAL),
        };
        self.enter(name, state, Some(message));
        Ok(())
    }

    /// The QP has received data, so the RTU is not needed.
    pub fn establish(&mut self, name: Name) -> Result<()> {
        match self.state(name) {
            Some(State::ReplySent) => self.enter(name, State::Established, None),
            Some(State::Established) => return Err(Errno::ISCONN),
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }

    /// Asks to disconnect, or agrees to. Does nothing in any other state.
    pub fn disconnect(&mut self, name: Name) {
        let Some(connection) = self.connections.get_mut(&name) else { return };
        match connection.state {
            State::Established | State::ReplySent => {
                connection.transaction = 1 << 32 | u64::from(name);
                let message = Message::new(Kind::Dreq).with(dreq::QPN, connection.peer_qpn.0);
                self.enter(name, State::DisconnectSent, Some(message));
            }
            State::DisconnectReceived => {
                self.enter(name, State::Timewait, Some(Message::new(Kind::Drep)));
            }
            _ => {}
        }
    }

    /// The owner is gone: ends the connection in whatever way its state calls for.
    pub fn abandon(&mut self, name: Name, guid: [u8; 8]) {
        use State::*;
        let Some(connection) = self.connections.get_mut(&name) else { return };
        connection.owner = None;
        let rejection = Message::new(Kind::Rej);
        let farewell = match connection.state {
            RequestSent => (rejection.with(rej::REASON, reason::TIMEOUT))
                .with(rej::INFO_LEN, guid.len() as u8)
                .with(rej::GUID, u64::from_be_bytes(guid)),
            RequestReceived | ReplySent | ReplyReceived => {
                rejection.with(rej::REASON, reason::CONSUMER)
            }
            LookupReceived => Message::new(Kind::SidrRep).with(sidr::STATUS, status::REJECTED),
            Established | DisconnectReceived => return self.disconnect(name),
            DisconnectSent => return,
            Timewait | Closed if connection.path.wired => return,
            LookupSent | Timewait | Closed => return self.remove(name),
        };
        let _ = self.answer(name, farewell);
    }

    fn find(&self, path: Path, message: &Message) -> Option<Name> {
        let (sender, receiver) = (message.get(SENDER) as u32, message.get(RECEIVER) as u32);
        let name = match message.kind {
            Kind::SidrRep => sender,
            Kind::Req | Kind::SidrReq => *self.passive.get(&(path, sender))?,
            Kind::Rej if receiver == 0 => *self.passive.get(&(path, sender))?,
            _ => receiver,
        };
        let connection = self.connections.get(&name).filter(|found| found.path == path)?;
        let first_answer = matches!(connection.state, State::RequestSent | State::LookupSent)
            && message.kind != Kind::Dreq;
        (first_answer || connection.peer == sender).then_some(name)
    }

    /// Handles any message but a new request or lookup.
    pub fn receive(&mut self, path: Path, message: &Message) -> Option<(Handle, Outcome)> {
        use State::*;
        let Some(name) = self.find(path, message) else {
            let answer = match message.kind {
                Kind::Dreq => Message::new(Kind::Drep),
                Kind::Rep => (Message::new(Kind::Rej).with(rej::ABOUT, about::REPLY))
                    .with(rej::REASON, reason::INVALID_COMM_ID),
                _ => return None,
            };
            self.outbox.push_back((path, answer.answering(message)));
            return None;
        };
        let connection = self.connections.get_mut(&name)?;
        let (owner, last) = (connection.owner, connection.last);
        let mut reply = |answer: Message| {
            self.outbox.push_back((path, answer.answering(message).with(SENDER, name)));
            None
        };
        let wait = |about: u8| {
            Message::new(Kind::Mra).with(mra::ABOUT, about).with(mra::TIMEOUT, LONGEST_TIMEOUT)
        };
        let (state, answer, outcome) = match (connection.state, message.kind) {
            (RequestSent, Kind::Rep) => {
                connection.peer = message.get(SENDER) as u32;
                connection.peer_qpn = message.replied_qpn();
                (ReplyReceived, None, Outcome::Answered)
            }
            (ReplySent, Kind::Rtu) => (Established, None, Outcome::Established),
            (LookupSent, Kind::SidrRep)
            | (RequestSent | RequestReceived | ReplySent | ReplyReceived, Kind::Rej)
            | (Established, Kind::Rej) => (Closed, None, Outcome::Answered),
            (ReplySent | Established, Kind::Dreq) => {
                connection.transaction = message.transaction();
                (DisconnectReceived, None, Outcome::Disconnected)
            }
            (DisconnectSent, Kind::Dreq) => {
                connection.transaction = message.transaction();
                (Timewait, Some(Message::new(Kind::Drep)), Outcome::Disconnected)
            }
            (DisconnectSent, Kind::Drep | Kind::Rej) => (Timewait, None, Outcome::Disconnected),
            (RequestSent | ReplySent, Kind::Mra) => {
                // We go on repeating meanwhile, or a lost answer would cost the whole wait.
                if connection.retries_left <= RETRIES.into() && connection.extensions_left > 0 {
                    let wait = duration(message.get(mra::TIMEOUT));
                    connection.retries_left += wait.div_duration_f32(connection.interval) as u32;
                    connection.extensions_left -= 1;
                }
                return None;
            }

            // The rest are repeats.
            (RequestReceived, Kind::Req) => return reply(wait(about::REQUEST)),
            (ReplyReceived, Kind::Rep) => return reply(wait(about::REPLY)),
            (DisconnectSent, Kind::Rep) => return reply(Message::new(Kind::Rtu)),
            (Timewait | Closed, Kind::Dreq) => return reply(Message::new(Kind::Drep)),
            (ReplySent | Closed, Kind::Req)
            | (Established | Closed, Kind::Rep)
            | (Closed, Kind::SidrReq) => {
                self.outbox.extend(last.map(|last| (path, last)));
                return None;
            }
            _ => return None,
        };
        self.enter(name, state, answer);
        Some((owner?, outcome))
    }

    /// Serves timers that are due, up to the first whose owner must be told.
    pub fn expire(&mut self) -> Option<(Handle, Outcome)> {
        while let Some(&(_, name)) = self.timers.first().filter(|(due, _)| *due <= self.now) {
            let connection = self.connections.get_mut(&name)?;
            let owner = connection.owner;
            let outcome = match connection.state {
                state @ (State::Timewait | State::Closed) => {
                    self.remove(name);
                    (state == State::Timewait).then_some(Outcome::TimewaitOver)
                }
                _ if connection.retries_left > 0 => {
                    connection.retries_left -= 1;
                    self.outbox.extend(connection.last.map(|last| (connection.path, last)));
                    let interval = connection.interval;
                    self.set_timer(name, Some(interval));
                    None
                }
                State::DisconnectSent => {
                    self.enter(name, State::Timewait, None);
                    Some(Outcome::DisconnectTimedOut)
                }
                _ => {
                    self.enter(name, State::Closed, None);
                    Some(Outcome::Unreachable)
                }
            };
            if let Some(news) = owner.zip(outcome) {
                return Some(news);
            }
        }
        None
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.connections.is_empty() && self.passive.is_empty() && self.timers.is_empty()
    }
}
