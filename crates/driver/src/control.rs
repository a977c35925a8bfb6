//! The control queue. It holds one command at a time, and one NEXT_EVENT.

use crate::arena::COMMANDS;
use crate::ring::{Descriptor, NEXT, Ring, WRITABLE};
use crate::transport::Transport;
use softhca_types::{Plain, Result};
use softhca_virtio::control::{Command, Event, GOOD, NextEvent};
use softhca_virtio::{CONTROL_QUEUE, PAGE};

const PAGE_LEN: usize = PAGE as usize;
// In the first page of the commands' area. Requests take the pages after it.
const EVENT_REQUEST: usize = 0;
const EVENT_REPLY: usize = 64;
const REPLY: usize = 128;
// The heads of the two chains.
const EVENT: u16 = 0;
const COMMAND: u16 = 2;

pub struct Control {
    pub ring: Ring,
    pages: Vec<u64>,
}

pub enum Answer {
    Event(Event),
    Reply,
}

impl Control {
    pub fn new(transport: &dyn Transport) -> Result<Control> {
        let arena = transport.arena();
        let pages = transport.expose(COMMANDS..arena.0.size())?;
        Ok(Control { ring: Ring::new(arena.clone(), CONTROL_QUEUE), pages })
    }

    /// The most bytes of a request, with the command's number.
    pub fn room(&self) -> usize {
        (self.pages.len() - 1) * PAGE_LEN
    }

    fn offer(&mut self, head: u16, parts: &[(u64, usize)], (reply, len): (usize, usize)) {
        for (index, &(addr, len)) in (head..).zip(parts) {
            let descriptor = Descriptor { addr, len: len as u32, flags: NEXT, next: index + 1 };
            self.ring.describe(index, descriptor);
        }
        let (addr, len) = (self.pages[0] + reply as u64, 1 + len as u32);
        let last = Descriptor { addr, len, flags: WRITABLE, next: 0 };
        self.ring.describe(head + parts.len() as u16, last);
        self.ring.offer(head);
    }

    pub fn listen(&mut self) {
        self.ring.arena.write(COMMANDS + EVENT_REQUEST, &[NextEvent::NUMBER]);
        let request = (self.pages[0] + EVENT_REQUEST as u64, 1);
        self.offer(EVENT, &[request], (EVENT_REPLY, size_of::<Event>()));
    }

    /// `rest` follows the request, and must leave it within `room`.
    pub fn ask<C: Command>(&mut self, request: &C, rest: &[u8]) {
        let bytes = [&[C::NUMBER], request.as_bytes(), rest].concat();
        self.ring.arena.write(COMMANDS + PAGE_LEN, &bytes);
        let mut parts: Vec<(u64, usize)> = Vec::new();
        for (chunk, &page) in bytes.chunks(PAGE_LEN).zip(&self.pages[1..]) {
            match parts.last_mut() {
                Some((start, len)) if *start + *len as u64 == page => *len += chunk.len(),
                _ => parts.push((page, chunk.len())),
            }
        }
        self.offer(COMMAND, &parts, (REPLY, size_of::<C::Reply>()));
    }

    fn read<T: Plain>(&self, at: usize) -> Option<T> {
        let (mut status, mut reply) = ([0], T::new_zeroed());
        self.ring.arena.read(COMMANDS + at, &mut status);
        self.ring.arena.read(COMMANDS + at + 1, reply.as_mut_bytes());
        (status == [GOOD]).then_some(reply)
    }

    /// `None` if the command has failed.
    pub fn reply<C: Command>(&self) -> Option<C::Reply> {
        self.read(REPLY)
    }

    pub fn next_answer(&mut self) -> Option<Answer> {
        let fatal = Event { kind: softhca_abi::IBV_EVENT_DEVICE_FATAL, handle: 0 };
        Some(match self.ring.take_back()? == u32::from(EVENT) {
            true => Answer::Event(self.read(EVENT_REPLY).unwrap_or(fatal)),
            false => Answer::Reply,
        })
    }
}
