//! Runs the server and the client of a program that meets its peer on a TCP port.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::sandbox::next_id;
use super::{Cmd, Output, Process, holds_within};

/// Below the range from which the kernel numbers outgoing connections.
const PORTS: std::ops::Range<u32> = 20_000..32_000;

/// The state column of /proc/net/tcp.
const LISTENING: &str = "0A";

/// A free TCP port that no other test gets while this lives.
pub struct Port {
    pub number: u32,
    _claim: UnixDatagram,
}

impl Port {
    pub fn reserve() -> Self {
        let first = (std::process::id() + next_id()) as usize % PORTS.len();
        let mut numbers = PORTS.cycle().skip(first).take(PORTS.len());
        numbers.find_map(Self::claim).expect("a free TCP port")
    }

    /// An abstract socket is a lock that works between processes and leaves no file.
    fn claim(number: u32) -> Option<Self> {
        let name = SocketAddr::from_abstract_name(format!("softhca-test-port-{number}")).ok()?;
        let _claim = UnixDatagram::bind_addr(&name).ok()?;
        let port = Self { number, _claim };
        port.socket_states(std::process::id()).is_empty().then_some(port)
    }

    /// Asks the kernel, since these servers would take a trial connection for their client.
    pub fn is_listening(&self, server: &Process) -> bool {
        self.socket_states(server.pid()).iter().any(|state| state == LISTENING)
    }

    /// In the network namespace of process `pid`.
    fn socket_states(&self, pid: u32) -> Vec<String> {
        let suffix = format!(":{:04X}", self.number);
        let tables = ["tcp", "tcp6"]
            .map(|table| fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default())
            .concat();
        tables
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>())
            .filter(|columns| columns[1].ends_with(&suffix))
            .map(|columns| columns[3].to_owned())
            .collect()
    }
}

/// Runs `server -p PORT`, then `client -p PORT 127.0.0.1`, as perftest and the pingpongs expect.
/// Both must succeed. Returns the server's output and the client's.
#[track_caller]
pub fn run_pair(server: Cmd, client: Cmd) -> (Output, Output) {
    run_pair_at(server, client, "127.0.0.1")
}

/// The same for a server at another address.
#[track_caller]
pub fn run_pair_at(server: Cmd, client: Cmd, address: &str) -> (Output, Output) {
    let port = Port::reserve();
    let port_flag = ["-p".to_owned(), port.number.to_string()];

    let server = server.args(&port_flag).spawn();
    server.wait_until("the server listens", |server| port.is_listening(server));
    let client = client.args(&port_flag).arg(address).spawn();
    both_succeed(server, client)
}

/// Waits for two commands that depend on each other.
#[track_caller]
pub fn both_succeed(server: Process, client: Process) -> (Output, Output) {
    // Judge first the side that ends first: if it failed, the other may wait for ever.
    holds_within(client.time_left(), || !server.is_running() || !client.is_running());
    if server.is_running() {
        let client = client.wait().success();
        (server.wait().success(), client)
    } else {
        (server.wait().success(), client.wait().success())
    }
}
