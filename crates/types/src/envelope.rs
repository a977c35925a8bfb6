//! What an unconnected request says of its two ends, and what the receiver is told of that.

use crate::ids::{Gid, JobId, Qpn};
use crate::plain;

/// The QP numbers are *names*: those that programs use.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub sgid: Gid,
    pub from: Qpn,
    pub to: Qpn,
    pub job: JobId,
    pub src_id: u32,
}

plain! {
    /// What a receive's completion has no room for. On EFA it holds the sender's GID instead.
    #[derive(Default)]
    struct Note {
        /// The first half of 64 bits of immediate data, in network order.
        imm_high: u32,
        src_id: u32,
        job: JobId,
        padding: u32,
    }
}
