//! A connection to a fabric's service, which is started if need be.

use crate::command::{Command, Hello, MAX_MESSAGE_LEN};
use crate::{fabric, guest, socket, spawn};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::net::sockopt;
use softhca_types::VERSION;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};
use zerocopy::FromBytes;

const VISIT_TIMEOUT: Duration = Duration::from_secs(5);
const START_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Client {
    socket: OwnedFd,
}

fn no_answer(dir: &Path) -> io::Error {
    let message = format!("the service in {} does not answer", dir.display());
    io::Error::new(io::ErrorKind::TimedOut, message)
}

impl Client {
    /// Connects to the service of the fabric in `dir`, starting it with `command` if there is none.
    pub fn connect(dir: &Path, command: &Path) -> io::Result<Client> {
        if guest::entrance(dir).is_some() {
            let gone = "root's service has been killed, and this process is no longer root";
            return Client::find(dir, None)?.ok_or_else(|| io::Error::other(gone));
        }
        fabric::check_private(dir)?;
        let deadline = Instant::now() + START_TIMEOUT;
        let mut pause = Duration::ZERO;
        while Instant::now() < deadline {
            if let Some(client) = Client::find(dir, None)? {
                return Ok(client);
            }
            std::thread::sleep(pause);
            pause = (pause * 2).clamp(Duration::from_millis(2), Duration::from_millis(200));
            spawn::start_service(command, dir)?;
        }
        Err(no_answer(dir))
    }

    /// Connects only if the fabric has a service. Calls give up if that is stopped.
    pub fn visit(dir: &Path) -> io::Result<Option<Client>> {
        match fabric::check_private(dir) {
            Err(_) if guest::entrance(dir).is_some() => Client::find(dir, Some(VISIT_TIMEOUT)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            checked => checked.and_then(|()| Client::find(dir, Some(VISIT_TIMEOUT))),
        }
    }

    fn find(dir: &Path, timeout: Option<Duration>) -> io::Result<Option<Client>> {
        match Client::greet(dir, timeout) {
            Ok((client, VERSION)) => Ok(Some(client)),
            Ok((_, theirs)) => Err(io::Error::other(format!(
                "the service in {} speaks protocol {theirs} and this softhca speaks {VERSION}; \
                 let its programs end, or choose another --fabric",
                dir.display()
            ))),
            // There is no service, or it was just leaving.
            Err(Errno::NOENT | Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET) => Ok(None),
            Err(Errno::AGAIN) => Err(no_answer(dir)),
            Err(errno) => Err(errno.into()),
        }
    }

    fn greet(dir: &Path, timeout: Option<Duration>) -> Result<(Client, u32)> {
        let mut client = Client { socket: guest::connect(dir, "")? };
        sockopt::set_socket_timeout(&client, sockopt::Timeout::Recv, timeout)?;
        let version = client.call(&Hello { version: VERSION })?.version;
        Ok((client, version))
    }

    pub fn call<C: Command>(&mut self, request: &C) -> Result<C::Reply> {
        self.call_with_fds(request, &[]).map(|(reply, _)| reply)
    }

    pub fn call_with_fds<C: Command>(
        &mut self,
        request: &C,
        fds: &[BorrowedFd],
    ) -> Result<(C::Reply, Vec<OwnedFd>)> {
        call(&self.socket, request, fds)
    }

    pub fn into_socket(self) -> OwnedFd {
        self.socket
    }
}

/// Sends a command on a client's socket, which nobody else may use meanwhile.
pub fn call<C: Command>(
    socket: impl AsFd,
    request: &C,
    fds: &[BorrowedFd],
) -> Result<(C::Reply, Vec<OwnedFd>)> {
    socket::send(socket.as_fd(), C::NUMBER, request.as_bytes(), fds)?;
    let mut buffer = [0; MAX_MESSAGE_LEN];
    let reply = socket::receive(socket.as_fd(), &mut buffer)?;
    match reply.word {
        0 => Ok((C::Reply::read_from_bytes(reply.body).map_err(|_| Errno::PROTO)?, reply.fds)),
        errno @ 1..4096 => Err(Errno::from_raw_os_error(errno as i32)),
        _ => Err(Errno::PROTO),
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
