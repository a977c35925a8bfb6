//! RoCEv2: its packets, and the state machines of connected and unconnected QPs. There is no I/O
//! and no clock.

#![forbid(unsafe_code)]

pub mod ecn;
mod flow;
pub mod icrc;
mod packet;
mod receiver;
mod sender;
#[cfg(test)]
mod simulation;
pub mod unconnected;

pub use {flow::Flow, flow::FlowShare, packet::*, receiver::*, sender::*};

use softhca_abi::*;
use softhca_types::{Counter, Opcode, Psn, QpPath, Qpn, Result, Transport, Wqe};
use std::time::Duration;

/// What both halves of a connected QP put in their packets.
#[derive(Clone, Copy)]
pub struct Connection {
    pub transport: Transport,
    pub dest_qp: Qpn,
    pub pkey: u16,
    pub mtu: u64,
}

impl Connection {
    pub fn of(&QpPath { kind, dest_qp, pkey, mtu, .. }: &QpPath) -> Connection {
        Connection { transport: kind.traits().transport, dest_qp, pkey, mtu }
    }

    /// The header of a request that is one packet.
    pub fn request(&self, wqe: &Wqe, psn: Psn) -> Header {
        let Wqe { destination: other, remote_addr: addr, rkey, qkey, operands, .. } = *wqe;
        let (len, imm) = match wqe.opcode {
            Opcode::Flush => (operands[0] as u32, wqe.imm | (operands[1] as u32) << 4),
            _ => (wqe.len as u32, wqe.imm),
        };
        let (solicited, bare) =
            (wqe.has(IBV_SEND_SOLICITED), self.header(Kind::Request(wqe.opcode), psn));
        Header { solicited, other, qkey, addr, rkey, len, imm, operands, ..bare }
    }

    /// Tells the other side that its packets have met congestion.
    pub fn cnp(&self) -> Header {
        self.header(Kind::Cnp, Psn::default())
    }

    /// How many packets a message of `len` bytes takes.
    fn packets(&self, len: u64) -> u64 {
        // An MTU is a power of two, and this is asked for each packet.
        (len.saturating_sub(1) >> self.mtu.trailing_zeros()) + 1
    }

    fn header(&self, kind: Kind, psn: Psn) -> Header {
        Header::new(self.transport, kind, self.pkey, self.dest_qp, psn)
    }
}

/// Bytes of a packet that has come in, or room in one that is going out.
pub enum Payload<'a> {
    In(&'a [u8]),
    Out(&'a mut [u8]),
}

impl Payload<'_> {
    pub fn size(&self) -> u64 {
        match self {
            Payload::In(bytes) => bytes.len() as u64,
            Payload::Out(bytes) => bytes.len() as u64,
        }
    }
}

/// Where the state machines put their packets.
pub trait Output {
    /// Whether another full packet should be sent now. Traffic that is not `acknowledged` is paced.
    fn has_room(&mut self, acknowledged: bool) -> bool;

    /// When the last packet that had to wait for the socket left. `None` while one is waiting.
    fn cleared_at(&self) -> Option<Duration> {
        Some(Duration::ZERO)
    }

    /// All that had arrived by then has been taken in, so a timer that ran out before is no fault
    /// of our own. `None` if packets never wait.
    fn drained_at(&self) -> Option<Duration> {
        None
    }

    /// Sends a packet whose payload `fill` supplies, unless that fails.
    fn send<E>(
        &mut self,
        header: &Header,
        payload: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E>;

    fn send_bare(&mut self, header: &Header) {
        let Ok(()) = self.send::<std::convert::Infallible>(header, 0, |_| Ok(()));
    }

    fn count(&mut self, counter: Counter);
}
