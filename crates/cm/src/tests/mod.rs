//! Two connection managers on a simulated link, in virtual time.

mod fuzz;
mod link;

use crate::host::{Host, Local, Port};
use crate::mad::Bytes;
use crate::manager::Manager;
use crate::ports::{SPACE_TCP, SPACE_UDP};
use softhca_control::cm::abi::{self, Header, Parameters, Query, Simple};
use softhca_control::cm::{Reply, Request};
use softhca_types::{Plain, Qpn, Result, gid_of};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const IPS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2))];
const PORT: u16 = 7000;
const CHANNELS: [u64; 2] = [1, 2];
/// Stands for any pointer of the program's.
const POINTER: u64 = 0x1000;
const TICK: Duration = Duration::from_millis(100);

fn written(command: u32, body: &[u8]) -> Vec<u8> {
    [Header { command, len: body.len() as u16, room: u16::MAX }.as_bytes(), body].concat()
}

fn parameters(qpn: u32) -> Parameters {
    Parameters { qpn: Qpn(qpn), valid: 1, ..Parameters::new_zeroed() }
}

/// One host, driven as librdmacm would.
struct Side(Manager);

impl Side {
    fn new(index: usize, now: Instant) -> Side {
        let mut gids = [None; _];
        gids[0] = Some(gid_of(IPS[index]));
        let guid = [index as u8 + 1; 8];
        let port = Port { guid, gids, mtu: 3, networked: true, active: true, removed: false };
        let router = |_, _| Ok(Ipv4Addr::UNSPECIFIED.into());
        let mut manager =
            Manager::new(Host { ports: vec![port], router, ipv6_only: false, is_root: false }, now);
        CHANNELS.into_iter().for_each(|channel| manager.channels.open(channel));
        Side(manager)
    }

    fn run(&mut self, command: u32, body: impl Plain) -> Result<Reply> {
        let request = Request { action: Request::WRITE, channel: CHANNELS[0], operand: 0 };
        self.0.execute(request, &written(command, body.as_bytes()))
    }

    fn create(&mut self, port_space: u16) -> u32 {
        let create = abi::CreateId {
            uid: POINTER,
            response: POINTER,
            port_space,
            ..FromZeros::new_zeroed()
        };
        self.run(abi::CREATE_ID, create).unwrap().description.id
    }

    fn listen(&mut self, space: u16) -> u32 {
        let (id, any) = (self.create(space), SocketAddr::from((Ipv4Addr::UNSPECIFIED, PORT)));
        self.run(abi::BIND_IP, abi::Bind { unused: 0, address: Some(any).into(), id }).unwrap();
        self.run(abi::LISTEN, Simple { id, value: 8 }).unwrap();
        id
    }

    fn connect(&mut self, space: u16, ip: IpAddr, qpn: u32) -> u32 {
        let (id, destination) = (self.create(space), Some(SocketAddr::new(ip, PORT)).into());
        let resolve = abi::Resolve { source: None.into(), destination, id, timeout_ms: 0 };
        self.run(abi::RESOLVE_IP, resolve).unwrap();
        self.run(abi::RESOLVE_ROUTE, Simple { id, value: 0 }).unwrap();
        let connect = abi::Connect { parameters: parameters(qpn), id, reserved: 0 };
        self.run(abi::CONNECT, connect).unwrap();
        id
    }

    fn accept(&mut self, id: u32, parameters: Parameters) -> Result<Reply> {
        self.run(abi::ACCEPT, abi::Accept { uid: POINTER, parameters, id, reserved: 0 })
    }

    fn destroy(&mut self, id: u32) {
        self.run(abi::DESTROY_ID, Query { response: POINTER, id, value: 0 }).unwrap();
    }

    /// The next event that is not about resolving.
    fn event(&mut self) -> Option<abi::Event> {
        std::iter::from_fn(|| self.run(abi::GET_EVENT, POINTER).ok())
            .map(|reply| abi::Event::read_from_bytes(&reply.response).unwrap())
            .find(|event| event.event >= abi::EventType::ConnectRequest as u32)
    }
}

struct Network {
    sides: [Side; 2],
    now: Instant,
    /// When each datagram arrives, and at which side.
    flying: Vec<(Instant, usize, Bytes)>,
}

impl Network {
    fn new() -> Network {
        let now = Instant::now();
        Network { sides: [0, 1].map(|index| Side::new(index, now)), now, flying: Vec::new() }
    }

    fn deliver(&mut self, to: usize, bytes: &Bytes) {
        let local = Local { device: 0, gid: gid_of(IPS[to]) };
        self.sides[to].0.receive_bytes(local, gid_of(IPS[1 - to]), bytes);
    }

    /// Lets a moment pass. `fate` gives, for each datagram, the delays of its copies in ticks.
    fn tick(&mut self, mut fate: impl FnMut(&Bytes) -> Vec<u32>) {
        self.now += TICK;
        let now = self.now;
        for (from, side) in self.sides.iter_mut().enumerate() {
            side.0.advance(now, |path, bytes| {
                let copies = if path.wired { fate(bytes) } else { Vec::new() }.into_iter();
                self.flying.extend(copies.map(|delay| (now + TICK * delay, 1 - from, *bytes)));
            });
        }
        let arrived: Vec<_> = self.flying.extract_if(.., |(due, ..)| *due <= now).collect();
        arrived.iter().for_each(|(_, to, bytes)| self.deliver(*to, bytes));
    }

    /// Ends the programs, waits, and checks that nothing is left.
    fn check_drains(mut self) {
        for side in &mut self.sides {
            CHANNELS.into_iter().for_each(|channel| side.0.close_channel(channel));
        }
        for _ in 0..200 {
            self.now += 50 * TICK;
            self.tick(|_| vec![]);
        }
        for Side(manager) in &self.sides {
            assert!(manager.ids.is_empty() && manager.groups.is_empty());
            assert!(manager.unused.is_empty() && manager.unbound.is_empty());
            assert!(manager.held.is_empty());
            assert!(manager.ports.is_empty() && manager.exchange.is_empty());
        }
    }
}
