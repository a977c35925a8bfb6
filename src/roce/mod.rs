//! The RoCE engine: requests travel as RoCEv2 packets, over UDP or a Unix socket.

mod backend;
pub mod engine;
mod faults;
pub mod link;
mod outbox;
pub mod packet;
mod receiver;
mod sender;
#[cfg(test)]
mod simulation;
pub mod tap;

pub use sender::MIN_ACK_TIMEOUT;

use crate::shm::Qpn;
use packet::{Header, Kind, Psn, Transport};
use softhca_control::segment::Counter;

/// What both halves of a connected QP put in their packets.
#[derive(Clone, Copy)]
pub struct Connection {
    pub transport: Transport,
    pub partner: Qpn,
    pub pkey: u16,
    pub mtu: u64,
}

impl Connection {
    /// How many packets a message of `len` bytes takes.
    fn packets(&self, len: u64) -> u64 {
        len.div_ceil(self.mtu).max(1)
    }

    fn header(&self, kind: Kind, psn: Psn) -> Header {
        Header::new(self.transport, kind, self.pkey, self.partner, psn)
    }
}

/// Where the state machines put their packets.
pub trait Output {
    /// Whether another full packet should be sent now. Traffic that is not `acknowledged` is paced.
    fn has_room(&mut self, acknowledged: bool) -> bool;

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
