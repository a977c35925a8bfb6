//! The line to the fabric's service.

use parking_lot::Mutex;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use softhca_control::client::Client;
use softhca_control::command::Command;
use softhca_os::descriptor;
use softhca_os::descriptor::Descriptor;
use softhca_types::Result;
use std::sync::atomic::AtomicBool;

pub struct Service {
    socket: Descriptor,
    /// Held from a request until its reply.
    turn: Mutex<()>,
    /// Whether it has gone, which fails the device. Relaxed: it stands alone.
    pub(crate) is_lost: AtomicBool,
}

impl Service {
    pub fn new(client: Client) -> Result<Service> {
        let (turn, is_lost) = Default::default();
        Ok(Service { socket: Descriptor::new(client.into_socket())?, turn, is_lost })
    }

    /// Gives EIO if the service is gone, as the kernel does for a device that was removed.
    pub fn call_with_fds<C: Command>(
        &self,
        request: &C,
        fds: &[BorrowedFd],
    ) -> Result<(C::Reply, Vec<OwnedFd>)> {
        let _turn = self.turn.lock();
        softhca_control::client::call(&self.socket, request, fds).map_err(|errno| match errno {
            Errno::BADF if !descriptor::is_open(self.socket()) => Errno::IO,
            Errno::PIPE | Errno::CONNRESET => Errno::IO,
            errno => errno,
        })
    }

    pub fn call<C: Command>(&self, request: &C) -> Result<C::Reply> {
        self.call_with_fds(request, &[]).map(|(reply, _)| reply)
    }

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
