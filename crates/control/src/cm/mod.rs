//! How the preload talks to the service's connection manager.
//!
//! An event channel is a pipe, named by its inode. The program holds the reading end, and the
//! channel lives as long as that does. Events wait in the service, which keeps a byte in the pipe
//! for each, so that `poll`, O_NONBLOCK and signals work as they do on the real device.
//!
//! Commands travel on a socket of their own. A request is `VERSION`, a `Request`, and for
//! `Request::WRITE` the bytes that librdmacm wrote. A reply is an errno and, if that is 0, a
//! `Reply`.

pub mod abi;

use abi::{Event, QpAttributes, Query, Route, Written};
use rustix::io::{Errno, Result};
use softhca_types::{Qpn, plain};
use zerocopy::IntoBytes;

/// Holds the socket, inside the fabric's folder.
pub const FOLDER: &str = "cm";
pub const MAX_WRITE_LEN: usize = 1024;

plain! {
    struct Request {
        action: u64,
        channel: u64,
        /// What the command only points to: the old channel of MIGRATE_ID, or an option's value.
        operand: u64,
    }

    struct Reply {
        flags: u32,
        response_len: u32,
        response: [u8; size_of::<Event>()],
        description: Description,
    }

    /// The id that a command or an event was about. librdmacm follows most of those with several
    /// queries, which the preload can answer from this.
    struct Description {
        id: u32,
        qpn: Qpn,
        valid: u64,
        route: Route,
        /// For INIT, RTR and RTS. The mask is 0 where they are not known yet.
        attributes: [QpAttributes; 3],
    }
}

impl Request {
    /// Makes a channel of the pipe whose writing end comes with the request. The file of
    /// `--capture` may come before it.
    pub const OPEN: u64 = 0;
    /// A command. The sender of GET_EVENT has taken a byte from the pipe.
    pub const WRITE: u64 = 1;
    /// The sender has taken a byte, and wants no event.
    pub const SILENCED: u64 = 2;
}

impl Reply {
    /// The pipe of the id's (old) channel still has a byte whose event is gone.
    pub const STALE: u32 = 1;
    /// The destination is on another host, and the fabric has no network port.
    pub const NEEDS_NETWORK: u32 = 2;
}

impl Description {
    /// The response to QUERY_ROUTE or INIT_QP_ATTR.
    pub fn answer(&self, written: &Written) -> Result<&[u8]> {
        let query: Query = written.read()?;
        let found = match written.command {
            _ if self.valid == 0 || self.id != query.id => None,
            abi::QUERY_ROUTE => Some(self.route.as_bytes()),
            abi::INIT_QP_ATTR => (self.attributes.iter())
                .find(|attributes| attributes.mask != 0 && attributes.state == query.value)
                .map(IntoBytes::as_bytes),
            _ => None,
        };
        found.ok_or(Errno::INVAL)
    }
}
