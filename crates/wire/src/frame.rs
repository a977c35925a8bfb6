//! Batches of packets on a Unix socket, where a frame stands for the IP and UDP headers.

use rustix::fd::BorrowedFd;
use rustix::io::{IoSlice, IoSliceMut, Result};
use rustix::net::{RecvFlags, SendFlags, recvmsg, sendmsg};
use softhca_types::{Route, plain};
use zerocopy::{FromZeros, IntoBytes};

plain! {
    struct Frame { route: Route, segment: u32 }
}

/// Sends packets of `segment` bytes each, whose ICRCs are filled in.
pub fn send(socket: BorrowedFd, route: &Route, packets: &[u8], segment: usize) -> Result<()> {
    let frame = Frame { route: *route, segment: segment as u32 };
    let parts = [IoSlice::new(frame.as_bytes()), IoSlice::new(packets)];
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    sendmsg(socket, &parts, &mut Default::default(), flags).map(drop)
}

/// Receives one batch. Returns its route, its length and the length of its packets.
pub fn receive(socket: BorrowedFd, buffer: &mut [u8]) -> Result<(Route, usize, usize)> {
    let mut frame = Frame::new_zeroed();
    let mut parts = [IoSliceMut::new(frame.as_mut_bytes()), IoSliceMut::new(buffer)];
    let got = recvmsg(socket, &mut parts, &mut Default::default(), RecvFlags::DONTWAIT)?;
    Ok((frame.route, got.bytes.saturating_sub(size_of::<Frame>()), frame.segment.max(1) as usize))
}
