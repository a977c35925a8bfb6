//! What carries packets: a device's UDP port, or a Unix socket to a process on this host.

use super::faults::DelayLine;
use super::tap::{Exit, Tap};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use rustix::net::{AddressFamily, getsockname, sockopt};
use softhca_os::descriptor::Descriptor;
use softhca_os::lock::Lock;
use softhca_roce::{Flow, icrc};
use softhca_shm::Segment;
use softhca_types::{Gid, Qpn, Result, Route};
use softhca_wire::socket::{self, Place};
use softhca_wire::{MAX_BATCH_BYTES, frame, udp};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

/// Unreliable traffic may fill a receiver's socket in no less than this.
const FILL_TIME: Duration = Duration::from_millis(8);
/// How long a CNP holds back datagrams.
const CNP_PAUSE: Duration = Duration::from_micros(100);

enum Carrier {
    Udp {
        socket: Descriptor,
        place: Place,
    },
    /// Our own process's end, which only receives; or a port that the service relays.
    Inbox(Descriptor),
    /// The way into a process's inbox. It pushes back instead of dropping.
    ToProcess(Arc<Segment>),
}

/// Relaxed: every atomic here is a hint.
pub struct Link {
    carrier: Carrier,
    /// The device whose port it is.
    pub device: Option<u32>,
    /// Whether packets have passed lately, so that polling threads should look here.
    pub in_use: AtomicBool,
    /// Whether the progress thread would be woken by its packets.
    pub is_watched: AtomicBool,
    /// By the destination's address and process.
    flows: Mutex<FxHashMap<(Gid, u8), Weak<Flow>>>,
    batches_work: AtomicBool,
    /// What the other side's socket is taken to hold: as much as ours.
    capacity: u64,
    /// When the unreliable packets sent so far will have drained.
    drained_at: Mutex<Duration>,
    /// Where batches are put together.
    pub buffer: Lock<Vec<u8>>,
    /// With the packets that it is holding back.
    tap: Option<(Arc<Tap>, Mutex<DelayLine>)>,
}

/// What a packet of `len` bytes takes of a socket's buffer, at worst.
fn footprint(len: u64) -> u64 {
    (len + 512).next_power_of_two() + 256
}

impl Link {
    fn new(carrier: Carrier, device: Option<u32>, tap: Option<Arc<Tap>>) -> Arc<Link> {
        let capacity = match &carrier {
            Carrier::ToProcess(segment) => sockopt::socket_send_buffer_size(segment.packet_fd()),
            Carrier::Udp { socket, .. } | Carrier::Inbox(socket) => {
                sockopt::socket_recv_buffer_size(socket)
            }
        };
        Arc::new(Link {
            carrier,
            device,
            in_use: AtomicBool::new(false),
            is_watched: AtomicBool::new(false),
            flows: Mutex::default(),
            batches_work: AtomicBool::new(true),
            capacity: capacity.unwrap_or(0).max(64 << 10) as u64,
            drained_at: Mutex::default(),
            buffer: Lock::new(vec![0; MAX_BATCH_BYTES]),
            tap: tap.map(|tap| (tap, Mutex::default())),
        })
    }

    pub fn udp(
        socket: OwnedFd,
        device: u32,
        interface: u32,
        tap: Option<Arc<Tap>>,
    ) -> Result<Arc<Link>> {
        if getsockname(&socket)?.address_family() == AddressFamily::UNIX {
            return Ok(Link::new(Carrier::Inbox(Descriptor::new(socket)?), Some(device), tap));
        }
        let place = Place::of(&socket, interface)?;
        let socket = Descriptor::new(socket)?;
        Ok(Link::new(Carrier::Udp { socket, place }, Some(device), tap))
    }

    pub fn inbox(socket: OwnedFd) -> Result<Arc<Link>> {
        Ok(Link::new(Carrier::Inbox(Descriptor::new(socket)?), None, None))
    }

    pub fn to_process(segment: Arc<Segment>, tap: Option<Arc<Tap>>) -> Arc<Link> {
        Link::new(Carrier::ToProcess(segment), None, tap)
    }

    /// A new link that receives a multicast group on this one's interface.
    pub fn joined_to(&self, group: Gid) -> Result<Arc<Link>> {
        let (&Carrier::Udp { place: Place { interface, .. }, .. }, Some(device)) =
            (&self.carrier, self.device)
        else {
            return Err(Errno::OPNOTSUPP);
        };
        Link::udp(
            socket::join(softhca_wire::group_on_the_wire(group), interface)?,
            device,
            interface,
            None,
        )
    }

    /// Has packets come with their hop limit, which takes time.
    pub fn read_whole_headers(&self) {
        if let Carrier::Udp { socket, .. } = &self.carrier {
            socket::read_whole_headers(socket.as_fd());
        }
    }

    /// Whether the program has closed its socket.
    pub fn is_lost(&self) -> bool {
        matches!(&self.carrier, Carrier::Udp { socket, .. } | Carrier::Inbox(socket) if socket.is_lost())
    }

    /// Whether it leads to a process that has exited.
    pub fn is_dead(&self) -> bool {
        matches!(&self.carrier, Carrier::ToProcess(segment) if !segment.is_alive())
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        match &self.carrier {
            Carrier::Udp { socket, .. } | Carrier::Inbox(socket) => socket.as_fd(),
            Carrier::ToProcess(segment) => segment.packet_fd(),
        }
    }

    /// The flow that leads to a QP. Each process of a host has its own socket, and so its own flow.
    pub fn flow_to(&self, host: Gid, qpn: Qpn) -> Arc<Flow> {
        let flows = &mut *self.flows.lock();
        if flows.len() == flows.capacity() {
            flows.retain(|_, flow| flow.strong_count() > 0);
        }
        let key = self.device.map(|_| (host, qpn.process())).unwrap_or_default();
        let known = flows.entry(key).or_default();
        let flow = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&flow);
        flow
    }

    /// How many packets a flow may have in flight, so that they fit the other socket.
    pub fn window(&self, mtu: u64) -> u64 {
        self.capacity * 3 / 4 / footprint(mtu)
    }

    /// Holds back the traffic that nothing acknowledges, for a moment.
    pub fn pause(&self, now: Duration) {
        let mut drained_at = self.drained_at.lock();
        *drained_at = drained_at.max(now + FILL_TIME / 2 + CNP_PAUSE);
    }

    /// Paces traffic that nothing acknowledges: says whether a packet may go now.
    pub fn admits(&self, mtu: u64, now: Duration) -> bool {
        let mut drained_at = self.drained_at.lock();
        let admitted = self.device.is_none() || *drained_at < now + FILL_TIME / 2;
        if admitted {
            *drained_at =
                drained_at.max(now) + FILL_TIME * footprint(mtu) as u32 / self.capacity as u32;
        }
        admitted
    }

    /// Sends packets of `segment` bytes each, and fills in their ICRCs. After an error, `packets`
    /// is those that have not gone.
    pub fn send(&self, route: &Route, packets: &mut &mut [u8], segment: usize) -> Result<()> {
        if let Some((tap, line)) = &self.tap {
            return tap.send((self, &mut line.lock()), route, packets, segment);
        }
        if packets.len() > segment && self.batches_work.load(Relaxed) {
            match self.send_batch(route, packets, segment) {
                // Either the packets are too long, or this path cannot take batches.
                Err(Errno::IO | Errno::INVAL | Errno::MSGSIZE) => {}
                outcome => return outcome,
            }
        }
        while packets.len() > segment {
            self.send_batch(route, &mut packets[..segment], segment)?;
            self.batches_work.store(false, Relaxed);
            *packets = &mut std::mem::take(packets)[segment..];
        }
        self.send_batch(route, packets, segment)
    }

    /// Sends what faults have held back until `time` or earlier.
    pub fn release(&self, time: Duration) {
        if let Some((tap, line)) = &self.tap {
            let _ = tap.release(self, &mut line.lock(), time);
        }
    }

    fn send_batch(&self, route: &Route, packets: &mut [u8], segment: usize) -> Result<()> {
        for (index, packet) in packets.chunks_mut(segment).enumerate() {
            icrc::seal(route, index, packet);
        }
        self.send_sealed(route, packets, segment)
    }

    fn send_sealed(&self, route: &Route, packets: &[u8], segment: usize) -> Result<()> {
        if let Carrier::Udp { socket, place } = &self.carrier {
            return udp::send(socket.for_packets(), place, route, packets, segment);
        }
        frame::send(self.socket(), route, packets, segment)
    }

    /// Receives one batch. Returns its route, its length and the length of its packets.
    pub fn receive(&self, buffer: &mut [u8]) -> Result<(Route, usize, usize)> {
        if let Carrier::Udp { socket, place } = &self.carrier {
            return udp::receive(socket.for_packets(), place, buffer);
        }
        frame::receive(self.socket(), buffer)
    }
}

impl Exit for Link {
    fn socket(&self) -> BorrowedFd<'_> {
        self.socket()
    }

    fn send_one(&self, route: &Route, packet: &[u8]) -> Result<()> {
        self.send_sealed(route, packet, packet.len())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.release(Duration::MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::net::{SocketFlags, SocketType, socketpair};
    use zerocopy::FromZeros;

    #[test]
    fn a_full_socket_splits_a_batch_and_repeats_nothing() {
        const SEGMENT: usize = 1000;
        let (near, far) =
            socketpair(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None).unwrap();
        sockopt::set_socket_send_buffer_size(&near, 4 * SEGMENT).unwrap();
        let (near, far) = (Link::inbox(near).unwrap(), Link::inbox(far).unwrap());
        near.batches_work.store(false, Relaxed);
        let mut batch: Vec<u8> = (0..40).flat_map(|number| [number; SEGMENT]).collect();
        let (mut rest, mut arrived, mut buffer) = (&mut batch[..], Vec::new(), [0; SEGMENT]);
        let finished_at = (0..40).find(|_| {
            let outcome = near.send(&Route::new_zeroed(), &mut rest, SEGMENT);
            while far.receive(&mut buffer).is_ok() {
                arrived.push(buffer[0]);
            }
            outcome.is_ok()
        });
        assert!(finished_at > Some(0));
        assert_eq!(arrived, Vec::from_iter(0..40));
    }
}
