//! The protocol over a link that loses, repeats and reorders.

use super::*;
use crate::mad::{Kind, Message, reason};
use proptest::prelude::*;
use softhca_control::cm::abi::EventType::{self, *};

/// Up to 20% each of loss and of duplication, with delays that reorder.
fn fates() -> impl Strategy<Value = Vec<Vec<u32>>> {
    let copies = prop_oneof![1 => Just(0), 3 => Just(1), 1 => Just(2)];
    prop::collection::vec(copies.prop_flat_map(|n| prop::collection::vec(0..4u32, n)), 0..60)
}

struct Lossy {
    network: Network,
    fates: std::vec::IntoIter<Vec<u32>>,
}

impl Lossy {
    fn new(fates: Vec<Vec<u32>>) -> Lossy {
        Lossy { network: Network::new(), fates: fates.into_iter() }
    }

    fn side(&mut self, index: usize) -> &mut Side {
        &mut self.network.sides[index]
    }

    fn wait(&mut self, ticks: u32) {
        (0..ticks).for_each(|_| self.network.tick(|_| self.fates.next().unwrap_or(vec![0])));
    }

    #[track_caller]
    fn expect(&mut self, side: usize, kind: EventType, status: i32) -> abi::Event {
        let event =
            (0..200).find_map(|_| self.side(side).event().or_else(|| (self.wait(1), None).1));
        let event = event.unwrap_or_else(|| panic!("no {kind:?}"));
        assert_eq!((event.event, event.status), (kind as u32, status), "wanted {kind:?}");
        event
    }

    /// Returns the active id, on side 0, and the passive one.
    fn establish(&mut self, dawdle: u32) -> [u32; 2] {
        self.side(1).listen(SPACE_TCP);
        let active = self.side(0).connect(SPACE_TCP, IPS[1], 11);
        let passive = self.expect(1, ConnectRequest, 0).id;
        self.wait(dawdle);
        let theirs = self.side(1).accept(passive, parameters(22)).unwrap().description.attributes;
        self.expect(0, ConnectResponse, 0);
        self.wait(dawdle);
        let ready = self.side(0).accept(active, Parameters::new_zeroed());
        let ours = ready.unwrap().description.attributes;
        self.expect(1, Established, 0);
        assert_eq!((ours[1].dest_qpn, theirs[1].dest_qpn), (Qpn(22), Qpn(11)));
        assert_eq!((ours[1].rq_psn, ours[2].sq_psn), (theirs[2].sq_psn, theirs[1].rq_psn));
        [active, passive]
    }

    fn finish(mut self) {
        self.wait(100);
        assert!(self.network.sides.iter_mut().all(|side| side.event().is_none()));
        self.network.check_drains();
    }
}

proptest! {
    #![proptest_config(super::fuzz::seeded(300))]

    #[test]
    fn each_event_comes_once(fates in fates(), first in 0..2usize, crossing: bool) {
        let mut link = Lossy::new(fates);
        let (ids, second) = (link.establish(0), 1 - first);
        link.side(first).run(abi::DISCONNECT, ids[first]).unwrap();
        if !crossing {
            link.expect(second, Disconnected, 0);
        }
        link.side(second).run(abi::DISCONNECT, ids[second]).unwrap();
        if crossing {
            link.expect(second, Disconnected, 0);
        }
        link.expect(first, Disconnected, 0);
        link.expect(0, TimewaitExit, 0);
        link.expect(1, TimewaitExit, 0);
        link.finish();
    }

    #[test]
    fn a_destroyed_id_still_disconnects(fates in fates(), gone in 0..2usize) {
        let mut link = Lossy::new(fates);
        let ids = link.establish(0);
        link.side(gone).destroy(ids[gone]);
        link.expect(1 - gone, Disconnected, 0);
        link.finish();
    }

    #[test]
    fn a_lookup_is_answered_once(fates in fates()) {
        let mut link = Lossy::new(fates);
        link.side(1).listen(SPACE_UDP);
        link.side(0).connect(SPACE_UDP, IPS[1], 0);
        let asked = link.expect(1, ConnectRequest, 0).id;
        link.side(1).accept(asked, parameters(33)).unwrap();
        prop_assert_eq!(&link.expect(0, Established, 0).parameters[..4], 33u32.as_bytes());
        link.finish();
    }
}

#[test]
fn slow_programs_are_waited_for() {
    let mut link = Lossy::new(vec![]);
    link.establish(600);
    link.finish();
}

#[test]
fn silence_ends_in_time_outs() {
    let mut link = Lossy::new(vec![]);
    let [active, _] = link.establish(0);
    link.fates = vec![vec![]; 100].into_iter();
    link.side(0).run(abi::DISCONNECT, active).unwrap();
    link.expect(0, Disconnected, -libc::ETIMEDOUT);
    link.expect(0, TimewaitExit, 0);
    for space in [SPACE_TCP, SPACE_UDP] {
        link.side(0).connect(space, IPS[1], 1);
        link.expect(0, Unreachable, -libc::ETIMEDOUT);
    }
    link.finish();
}

#[test]
fn a_larger_mtu_is_rejected() {
    let mut link = Lossy::new(vec![]);
    link.side(0).0.host.ports[0].mtu += 1;
    link.side(1).listen(SPACE_TCP);
    link.side(0).connect(SPACE_TCP, IPS[1], 1);
    link.expect(0, Rejected, reason::INVALID_MTU.into());
    link.finish();
}

#[test]
fn a_program_that_keeps_making_ids_does_not_hide_a_rejection() {
    let mut link = Lossy::new(vec![]);
    link.side(0).connect(SPACE_TCP, IPS[1], 1);
    for _ in 0..20 {
        link.side(1).create(SPACE_TCP);
        link.wait(1);
    }
    let event = link.side(0).event().expect("an answer within two seconds");
    assert_eq!((event.event, event.status), (Rejected as u32, reason::INVALID_SERVICE_ID.into()));
    link.finish();
}

#[test]
fn an_early_request_reaches_its_listener_at_once_unless_it_is_withdrawn() {
    let mut link = Lossy::new(vec![]);
    link.side(1).create(SPACE_TCP);
    let [withdrawn, _] = [1, 2].map(|qpn| link.side(0).connect(SPACE_TCP, IPS[1], qpn));
    link.side(0).destroy(withdrawn);
    link.wait(1);
    link.side(1).listen(SPACE_TCP);
    link.wait(1);
    assert_eq!(&link.side(1).event().expect("the request").parameters[..4], 2u32.as_bytes());
    assert!(link.side(1).event().is_none());
    link.network.check_drains();
}

#[test]
fn the_network_cannot_reach_loopback() {
    let mut network = Network::new();
    network.sides[1].listen(SPACE_TCP);
    network.sides[0].connect(SPACE_TCP, IPS[1], 1);
    let (_, request) = network.sides[0].0.exchange.outbox.pop_front().unwrap();
    let (from, to) = (SocketAddr::new(IPS[0], 1), (Ipv4Addr::LOCALHOST, PORT).into());
    network.deliver(1, &request.with_addresses(SPACE_TCP, from, to).bytes);
    assert!(network.sides[1].event().is_none());
}

#[test]
fn a_flood_of_requests_stops_at_the_backlog() {
    let mut network = Network::new();
    network.sides[1].listen(SPACE_TCP);
    for qpn in 0..1000 {
        network.sides[0].connect(SPACE_TCP, IPS[1], qpn);
    }
    network.tick(|_| vec![0]);
    assert_eq!(network.sides[1].0.ids.len(), 1 + 8);
    let rejection = |(_, message): &&(_, Message)| message.kind == Kind::Rej;
    assert_eq!(network.sides[1].0.exchange.outbox.iter().filter(rejection).count(), 1000 - 8);
    network.check_drains();
}
