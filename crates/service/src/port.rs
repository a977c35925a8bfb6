//! A device's UDP port, which the fabric's processes share.
//!
//! Each process gets its own socket in one SO_REUSEPORT group, and a filter steers each packet by
//! the top byte of its QP number. The service's own socket takes QP 1 and whatever is for nobody.
//! Where there is no such group, it takes everything, and a `Relay` does the steering.

use crate::processes::Counters;
use crate::relay::Relay;
use anyhow::bail;
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter,
};
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, recv, sockopt};
use softhca_roce::{Header, icrc, unconnected};
use softhca_types::{Counter, Envelope, Gid, Qpn, ROCE_PORT, Route};
use softhca_wire::socket::{self, Place};
use softhca_wire::udp;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Long enough for another fabric's idle service to exit and free the port.
const BIND_WAIT: Duration = Duration::from_secs(3);
/// More than a process can have waiting in the relay.
const ALL_BATCHES: usize = 1 << 16;
/// The BTH and DETH of a UD SEND from QP 1 to QP 1, with the well-known Q_Key.
const MAD_HEADERS: [u8; 20] =
    [0x64, 0x40, 0xff, 0xff, 0, 0, 0, 1, 0, 0, 0, 0, 0x80, 0x01, 0, 0, 0, 0, 0, 1];
const MAD_LEN: usize = 256;

/// A management datagram, as a whole packet.
pub struct Mad {
    pub route: Route,
    pub packet: [u8; MAD_HEADERS.len() + MAD_LEN + icrc::LEN],
}

impl Mad {
    pub fn new(source: Gid, destination: Gid, bytes: &[u8; MAD_LEN]) -> Mad {
        let route =
            Route { source, destination, source_port: ROCE_PORT, traffic_class: 0, hop_limit: 0 };
        let mut mad = Mad { route, packet: [0; _] };
        mad.packet[..MAD_HEADERS.len()].copy_from_slice(&MAD_HEADERS);
        mad.packet[MAD_HEADERS.len()..][..MAD_LEN].copy_from_slice(bytes);
        icrc::seal(&route, 0, &mut mad.packet);
        mad
    }

    pub fn bytes(&self) -> [u8; MAD_LEN] {
        std::array::from_fn(|at| self.packet[MAD_HEADERS.len() + at])
    }
}

pub struct Port {
    pub place: Place,
    /// In the group's order, with the process that has each. None is ever closed, as that would
    /// move the last into its place.
    sockets: Vec<(Rc<OwnedFd>, Option<u8>)>,
    /// XRC receive QPs that their creators have let go of, with the processes that answer for them.
    diverted: Vec<(Qpn, u8)>,
    checker: icrc::Checker,
    relay: Option<Relay>,
}

impl Port {
    /// `name` is for messages.
    pub fn open(place: Place, name: &str) -> anyhow::Result<Port> {
        let start = Instant::now();
        // Alone at first, or another of this user's services would be joined without a word.
        let first = loop {
            match socket::bind(place, false) {
                Ok(first) => break first,
                Err(Errno::ADDRINUSE) if start.elapsed() < BIND_WAIT => {
                    std::thread::sleep(Duration::from_millis(50))
                }
                Err(Errno::ADDRINUSE) => bail!(
                    "UDP port {ROCE_PORT} on {name} is in use, by another of these devices, by another softhca fabric or by Soft-RoCE (`rdma link` lists its devices)"
                ),
                Err(errno) => bail!("cannot listen on UDP port {ROCE_PORT} of {name}: {errno}"),
            }
        };
        let has_group = sockopt::set_socket_reuseport(&first, true).is_ok()
            && !matches!(socket::bind(place, true), Err(Errno::ADDRINUSE));
        let relay = (!has_group).then(Relay::new).transpose()?;
        socket::read_whole_headers(&first);
        let (diverted, checker) = Default::default();
        Ok(Port { place, sockets: vec![(Rc::new(first), None)], diverted, checker, relay })
    }

    /// When one is readable, `receive_mads` has work.
    pub fn fds(&self) -> impl Iterator<Item = &OwnedFd> {
        self.relay.iter().map(|relay| &relay.epoll).chain([self.own_socket()])
    }

    fn own_socket(&self) -> &OwnedFd {
        &self.sockets[0].0
    }

    fn steer(&self) -> Result<()> {
        // The word of the BTH that ends in the QP number, and that number's top byte.
        const QPN_WORD: u32 = 4;
        const PROCESS_BYTE: u32 = 5;
        let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
        let rule = |value, process| {
            let index = self.sockets.iter().position(|socket| socket.1 == Some(process))? as u32;
            Some([step(BPF_JMP | BPF_JEQ | BPF_K, 1, value), step(BPF_RET | BPF_K, 0, index)])
        };
        let mut program = vec![
            step(BPF_LD | BPF_W | BPF_ABS, 0, QPN_WORD),
            step(BPF_ALU | BPF_AND | BPF_K, 0, Qpn::MULTICAST.0),
        ];
        program.extend(
            self.diverted.iter().filter_map(|&(qpn, process)| rule(qpn.0, process)).flatten(),
        );
        program.push(step(BPF_LD | BPF_B | BPF_ABS, 0, PROCESS_BYTE));
        let processes = self.sockets.iter().filter_map(|socket| socket.1);
        program.extend(processes.filter_map(|process| rule(process.into(), process)).flatten());
        program.push(step(BPF_RET | BPF_K, 0, 0));
        let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        socket::set(self.own_socket(), libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &filter)
    }

    /// Steers the packets of these QPs to these processes, for as many as fit in a filter.
    pub fn divert(&mut self, qps: &BTreeMap<Qpn, u8>) {
        const MOST: usize = 512;
        self.diverted = qps.iter().map(|(&qpn, &process)| (qpn, process)).take(MOST).collect();
        let _ = self.steer();
    }

    pub fn socket_for(&mut self, process: u8) -> Result<Rc<OwnedFd>> {
        if let Some(relay) = &mut self.relay {
            return relay.add(process).map(Rc::new);
        }
        let held_by = |holder| {
            self.sockets.iter().skip(1).position(|socket| socket.1 == holder).map(|at| at + 1)
        };
        let index = held_by(Some(process)).or(held_by(None)).unwrap_or(self.sockets.len());
        if index == self.sockets.len() {
            self.sockets.push((Rc::new(socket::bind(self.place, true)?), None));
        }
        self.sockets[index].1 = Some(process);
        self.steer().map(|()| self.sockets[index].0.clone())
    }

    pub fn release(&mut self, process: u8) {
        // Its last acknowledgements must still go.
        self.send_relayed(ALL_BATCHES);
        self.relay.iter_mut().for_each(|relay| relay.remove(process));
        if let Some(index) = self.sockets.iter().position(|socket| socket.1 == Some(process)) {
            self.sockets[index].1 = None;
            let _ = self.steer();
            // The socket's next user must not get these.
            let _ = (0..1 << 16).try_for_each(|_| {
                recv(&self.sockets[index].0, &mut [0; 1], RecvFlags::DONTWAIT).map(drop)
            });
        }
    }

    fn send_relayed(&self, most: usize) {
        let Some(relay) = &self.relay else { return };
        relay.collect(most, &mut vec![0; 1 << 16], |route, packet| {
            let _ = udp::send(self.own_socket().as_fd(), &self.place, route, packet, packet.len());
        });
    }

    /// Does the work of the filter in `steer`. Says whether a process has got the packet.
    fn relay_to_owner(&self, route: &Route, packet: &[u8]) -> bool {
        let (Some(relay), Some(&[high, middle, low])) = (&self.relay, packet.get(5..8)) else {
            return false;
        };
        let qpn = Qpn(u32::from_be_bytes([0, high, middle, low]));
        let diverted = self.diverted.iter().find(|one| one.0 == qpn);
        relay.deliver(diverted.map_or(qpn.process(), |one| one.1), route, packet)
    }

    pub fn send_mad(&self, Mad { route, packet }: &Mad) {
        // A disconnection must not overtake an acknowledgement.
        self.send_relayed(ALL_BATCHES);
        // Its sender repeats one that is lost.
        let _ = udp::send(self.own_socket().as_fd(), &self.place, route, packet, packet.len());
    }

    /// Tells an unconnected sender where its QP is, or that there is none.
    fn answer_stray(
        &self,
        route: &Route,
        packet: &[u8],
        find: impl FnOnce(&Envelope) -> Option<Qpn>,
    ) -> Option<()> {
        let (header, payload) = Header::decode(packet)?;
        let (mut answer, route) =
            (unconnected::answer_stray(&header, payload, find)?, route.back());
        icrc::seal(&route, 0, &mut answer);
        udp::send(self.own_socket().as_fd(), &self.place, &route, &answer, answer.len()).ok()
    }

    /// Without `find`, nothing is answered.
    pub fn receive_mads(
        &mut self,
        counters: &mut Counters,
        find: Option<impl Fn(&Envelope) -> Option<Qpn>>,
    ) -> Vec<Mad> {
        let (mut buffer, mut mads) = (vec![0; 1 << 16], Vec::new());
        self.send_relayed(16);
        // A flood must not keep the service from its other work.
        for _ in 0..64 {
            let Ok((route, len, segment)) =
                udp::receive(self.own_socket().as_fd(), &self.place, &mut buffer)
            else {
                break;
            };
            for (index, packet) in
                buffer[..len].chunks(segment).chain((len == 0).then_some(&[][..])).enumerate()
            {
                if self.relay_to_owner(&route, packet) {
                    continue;
                }
                counters[Counter::PacketsReceived as usize] += 1;
                let matches =
                    |fields: std::ops::Range<usize>| packet[fields.clone()] == MAD_HEADERS[fields];
                let counter = match packet.try_into() {
                    _ if packet.len() < 12 + icrc::LEN => Counter::Malformed,
                    _ if !self.checker.is_valid(&route, index, packet) => Counter::BadIcrc,
                    // The opcode, the QP and the Q_Key.
                    Ok(packet) if matches(0..1) && matches(5..8) && matches(12..16) => {
                        mads.push(Mad { route, packet });
                        continue;
                    }
                    _ => {
                        find.as_ref().and_then(|find| self.answer_stray(&route, packet, find));
                        Counter::Misaddressed
                    }
                };
                counters[counter as usize] += 1;
            }
        }
        mads
    }
}
