//! What a cluster's processes say to each other, over Unix sockets that no fault touches.
//!
//! A message is the protocol's version and a length, with any descriptors, and then JSON.

use super::layout::{self, Node, Shape};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use softhca_control::socket;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

const VERSION: u32 = 1;

/// A result, with its error in words.
pub type Outcome<T> = Result<T, String>;

pub fn outcome<T>(result: Result<T>) -> Outcome<T> {
    result.map_err(|error| format!("{error:#}"))
}

/// Opens a session, and carries the three streams. Signal numbers follow it, and the answer is the
/// command's wait status.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub words: Vec<OsString>,
    pub dir: Option<OsString>,
}

/// Some of the paths between nodes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Paths {
    All,
    Of(Node),
    Between(Node, Node),
}

/// For the switch. Each is answered with an `Outcome` of a [`State`].
#[derive(Serialize, Deserialize)]
pub enum Request {
    Describe,
    /// Brings `State::bytes` up to date.
    Count,
    Cut(Paths),
    Lose(Paths, f64),
    Heal(Paths),
    Kill(Node),
}

/// What is wrong with the path between two nodes, in both directions.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub is_cut: bool,
    /// The share of RoCE packets.
    pub loss: f64,
}

#[derive(Serialize, Deserialize)]
pub struct State {
    pub shape: Shape,
    pub killed: Vec<Node>,
    /// With the lower node first.
    pub faults: Vec<(Node, Node, Fault)>,
    /// What the devices of all nodes have moved.
    pub bytes: u64,
}

pub fn check_inside() -> Result<()> {
    ensure!(layout::is_inside(), "this works only inside `softhca cluster`");
    Ok(())
}

pub fn ask_switch(request: &Request) -> Result<State> {
    check_inside()?;
    let socket = UnixStream::connect(layout::switch_socket()).context("cannot reach the switch")?;
    let switch = Channel(socket);
    switch.send(request)?;
    switch.receive::<Outcome<State>>()?.map_err(|problem| anyhow!(problem))
}

pub struct Channel(pub UnixStream);

impl Channel {
    pub fn pair() -> io::Result<(Channel, Channel)> {
        UnixStream::pair().map(|(near, far)| (Channel(near), Channel(far)))
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        self.send_with_fds(message, &[])
    }

    pub fn send_with_fds(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> Result<()> {
        let body = serde_json::to_vec(message)?;
        socket::send(self.as_fd(), VERSION, &(body.len() as u32).to_ne_bytes(), fds)?;
        Ok((&self.0).write_all(&body)?)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        self.receive_with_fds().map(|(message, _)| message)
    }

    pub fn receive_with_fds<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let mut buffer = [0; 8];
        let header = socket::receive(self.as_fd(), &mut buffer)?;
        if header.word != VERSION {
            // The other end learns of it from this header.
            let _ = self.send(&());
            return Err(Mismatch(header.word).into());
        }
        let mut body = Vec::new();
        let len = u32::from_ne_bytes(header.body.try_into()?);
        (&self.0).take(len.into()).read_to_end(&mut body)?;
        Ok((serde_json::from_slice(&body)?, header.fds))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The other end's version.
#[derive(Debug)]
pub struct Mismatch(u32);

impl std::error::Error for Mismatch {}

impl std::fmt::Display for Mismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let theirs = self.0;
        write!(f, "the cluster speaks protocol {theirs} and this softhca speaks {VERSION}; ")?;
        write!(f, "use the one that made the cluster")
    }
}
