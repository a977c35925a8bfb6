//! A connection manager with listeners gets any MADs, and any of librdmacm's commands between them.

#![no_main]

use softhca_cm::{Host, Local, Manager, Port};
use softhca_control::cm::{Reply, Request, abi};
use softhca_types::{Result, gid_of};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};
use zerocopy::{FromZeros, IntoBytes};

const OURS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const THEIRS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
const CHANNEL: u64 = 1;
/// RDMA_PS_TCP and RDMA_PS_UDP.
const PORT_SPACES: [u16; 2] = [0x106, 0x111];

fn write(manager: &mut Manager, command: u32, body: &[u8]) -> Result<Reply> {
    let header = abi::Header { command, len: body.len() as u16, room: u16::MAX };
    let request = Request { action: Request::WRITE, channel: CHANNEL, operand: 0 };
    manager.execute(request, &[header.as_bytes(), body].concat())
}

fn listening(now: Instant) -> Manager {
    let mut gids = [None; _];
    gids[0] = Some(gid_of(OURS));
    let port = Port { guid: [1; 8], gids, mtu: 3, networked: true, active: true, removed: false };
    let host =
        Host { ports: vec![port], router: |_, _| Ok(OURS), ipv6_only: false, is_root: false };
    let mut manager = Manager::new(host, now);
    manager.open_channel(CHANNEL);
    for port_space in PORT_SPACES {
        let create = abi::CreateId { uid: 1, response: 1, port_space, ..FromZeros::new_zeroed() };
        let id = write(&mut manager, abi::CREATE_ID, create.as_bytes()).unwrap().description.id;
        let address = Some(SocketAddr::from((Ipv4Addr::UNSPECIFIED, 7000))).into();
        write(&mut manager, abi::BIND_IP, abi::Bind { unused: 0, address, id }.as_bytes()).unwrap();
        write(&mut manager, abi::LISTEN, abi::Simple { id, value: 8 }.as_bytes()).unwrap();
    }
    manager
}

// Each step has tenths of a second to wait, then a command's number and body, or else a MAD.
libfuzzer_sys::fuzz_target!(|steps: Vec<(u8, Option<u8>, &[u8])>| {
    let mut now = Instant::now();
    let mut manager = listening(now);
    for (wait, command, bytes) in steps {
        now += Duration::from_millis(100) * wait.into();
        manager.advance(now, |_, _| {});
        if let Some(command) = command {
            let _ = write(&mut manager, command.into(), bytes);
        } else {
            let mad = std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
            manager.receive_bytes(Local { device: 0, gid: gid_of(OURS) }, gid_of(THEIRS), &mad);
        }
    }
    manager.close_channel(CHANNEL);
});
