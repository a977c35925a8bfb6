//! Requests to rtnetlink, so that a cluster needs neither `ip` nor `tc`.

use rustix::fd::OwnedFd;
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{Immutable, IntoBytes};

const HEADER_LEN: usize = size_of::<libc::nlmsghdr>();
pub const CREATE: i32 = libc::NLM_F_CREATE;

pub fn attribute(kind: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Vec<u8> {
    let value = value.as_bytes();
    let mut bytes = [[4 + value.len() as u16, kind].as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, format!("{value}\0").as_bytes())
}

pub fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind, parts.concat().as_slice())
}

/// Acts on the network namespace in which it was opened.
pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> Result<Netlink> {
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)
            .map(Netlink)
    }

    /// Returns the start of the answer's body.
    fn exchange(&self, kind: u16, flags: i32, parts: &[Vec<u8>]) -> Result<[u8; 16]> {
        let body = parts.concat();
        let len = (HEADER_LEN + body.len()) as u32;
        let words = [kind, (flags | libc::NLM_F_REQUEST) as u16];
        let request = [len.as_bytes(), words.as_bytes(), &[0; 8], &body].concat();
        retry_on_intr(|| net::send(&self.0, &request, SendFlags::empty()))?;

        let mut answer = [0; HEADER_LEN + 16];
        retry_on_intr(|| net::recv(&self.0, &mut answer, RecvFlags::empty()))?;
        let is_status = answer[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes();
        match i32::from_ne_bytes(std::array::from_fn(|at| answer[HEADER_LEN + at])) {
            status @ ..0 if is_status => Err(Errno::from_raw_os_error(-status)),
            _ => Ok(std::array::from_fn(|at| answer[HEADER_LEN + at])),
        }
    }

    pub fn change(&self, kind: u16, flags: i32, parts: &[Vec<u8>]) -> Result<()> {
        self.exchange(kind, flags | libc::NLM_F_ACK, parts).map(drop)
    }

    pub fn set_link(&self, index: u32, attribute: Vec<u8>) -> Result<()> {
        self.change(libc::RTM_NEWLINK, 0, &[link(index, None), attribute])
    }

    pub fn switch_link(&self, index: u32, up: bool) -> Result<()> {
        self.change(libc::RTM_NEWLINK, 0, &[link(index, Some(up))])
    }

    pub fn is_running(&self, index: u32) -> Result<bool> {
        let found = self.exchange(libc::RTM_GETLINK, 0, &[link(index, None)])?;
        Ok(i32::from_ne_bytes(std::array::from_fn(|at| found[8 + at])) & libc::IFF_RUNNING != 0)
    }
}

/// An `ifinfomsg`, which may bring the link up or down.
pub fn link(index: u32, up: Option<bool>) -> Vec<u8> {
    let flag = |is_set| if is_set { libc::IFF_UP as u32 } else { 0 };
    [0, index, flag(up == Some(true)), flag(up.is_some())].as_bytes().to_vec()
}
