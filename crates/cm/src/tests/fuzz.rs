//! Fuzzes the two parsers, and the state behind them, with well-formed input that is then damaged.
//! Set SOFTHCA_TEST_ROUNDS for a longer run, and SOFTHCA_TEST_SEED for another.

use super::*;
use crate::mad::Kind;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use strum::VariantArray;

pub fn seeded(cases: u32) -> Config {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    Config {
        cases: number("SOFTHCA_TEST_ROUNDS").map_or(cases, |rounds| rounds as u32),
        rng_seed: RngSeed::Fixed(number("SOFTHCA_TEST_SEED").unwrap_or(1)),
        failure_persistence: None,
        ..Config::default()
    }
}

type Damage = Vec<(Index, u8)>;

#[derive(Clone, Debug)]
enum Step {
    Command {
        number: u32,
        id: u32,
        choice: u8,
        channels: [u64; 2],
        damage: Damage,
        cut: Index,
    },
    /// Sends again a datagram that has crossed the link, perhaps as another kind.
    Replay {
        which: Index,
        kind: Option<Kind>,
        damage: Damage,
    },
    Noise(Vec<u8>),
    Connect {
        datagram: bool,
        to: usize,
    },
    Reopen(u64),
    Wait(u32),
}

fn step() -> impl Strategy<Value = (usize, Step)> {
    let damage = || prop_oneof![Just(vec![]), prop::collection::vec(any::<(Index, u8)>(), 1..6)];
    let channel = || prop_oneof![8 => Just(1u64), 2 => Just(2), 1 => 0..4u64];
    let number = prop_oneof![4 => 0..27u32, 1 => Just(abi::GET_EVENT), 1 => Just(abi::ACCEPT)];
    let command = (number, 0..6u32, any::<u8>(), [channel(), channel()], damage(), any::<Index>());
    let replay = (any::<Index>(), prop::option::of(select(Kind::VARIANTS)), damage());
    let step = prop_oneof![
        24 => command.prop_map(|(number, id, choice, channels, damage, cut)| {
            Step::Command { number, id, choice, channels, damage, cut }
        }),
        10 => replay.prop_map(|(which, kind, damage)| Step::Replay { which, kind, damage }),
        2 => prop::collection::vec(any::<u8>(), 256).prop_map(Step::Noise),
        3 => (any::<bool>(), 0..2usize).prop_map(|(datagram, to)| Step::Connect { datagram, to }),
        1 => Just(Step::Reopen(CHANNELS[1])),
        3 => (1..100u32).prop_map(Step::Wait),
    ];
    (0..2usize, step)
}

fn well_formed(number: u32, id: u32, choice: u8) -> Vec<u8> {
    let pick = |count| usize::from(choice) % count;
    let addresses = ["0.0.0.0:0", "192.0.2.1:7000", "192.0.2.2:7000", "[::1]:7000", "239.0.0.1:0"];
    let address = addresses[pick(5)].parse().ok().into();
    let (value, response, uid) = (pick(5) as u32, POINTER, POINTER);
    let parameters = Parameters { valid: choice & 1, ..parameters(5) };
    macro_rules! body {
        ($name:ident { $($fields:tt)* }) => {
            abi::$name { $($fields)*, ..FromZeros::new_zeroed() }.as_bytes().to_vec()
        };
    }
    let body = match number {
        abi::CREATE_ID => {
            body!(CreateId { uid, response, port_space: [SPACE_TCP, SPACE_UDP][pick(2)] })
        }
        abi::BIND_IP => body!(Bind { address, id }),
        abi::RESOLVE_IP => body!(Resolve { destination: address, id }),
        abi::CONNECT => body!(Connect { parameters, id }),
        abi::ACCEPT => body!(Accept { uid, parameters, id }),
        abi::REJECT => body!(Reject { id, data_len: choice }),
        abi::SET_OPTION => body!(SetOption { id, name: value, len: [1, 4][pick(2)] }),
        abi::JOIN_IP_MCAST => abi::Join { response, uid, address, id }.as_bytes().to_vec(),
        abi::WRITE_CM_EVENT => body!(WriteEvent { id, event: 16 + value }),
        abi::LISTEN | abi::RESOLVE_ROUTE | abi::DISCONNECT | abi::NOTIFY => {
            Simple { id, value }.as_bytes().to_vec()
        }
        _ => Query { response, id, value }.as_bytes().to_vec(),
    };
    written(number, &body)
}

fn spoil(bytes: &mut [u8], damage: Damage) {
    for (index, byte) in damage {
        bytes[index.index(bytes.len())] = byte;
    }
}

fn take_step(network: &mut Network, seen: &mut Vec<Bytes>, index: usize, step: Step) {
    let (side, mut ticks) = (&mut network.sides[index], 1);
    match step {
        Step::Command { number, id, choice, channels: [channel, operand], damage, cut } => {
            let mut bytes = well_formed(number, id, choice);
            spoil(&mut bytes, damage);
            if choice > 240 {
                bytes.truncate(cut.index(bytes.len()));
            }
            let _ = side.0.execute(Request { action: Request::WRITE, channel, operand }, &bytes);
        }
        Step::Replay { which, kind, damage } => {
            let mut bytes = *which.get(seen);
            bytes[17] = kind.map_or(bytes[17], |kind| kind as u8);
            spoil(&mut bytes, damage);
            network.deliver(index, &bytes);
        }
        Step::Noise(bytes) => network.deliver(index, &bytes.try_into().unwrap()),
        Step::Connect { datagram, to } => {
            side.connect(if datagram { SPACE_UDP } else { SPACE_TCP }, IPS[to], 7);
        }
        Step::Reopen(channel) => {
            side.0.close_channel(channel);
            side.0.open_channel(channel);
        }
        Step::Wait(long) => ticks = long,
    }
    for _ in 0..ticks {
        network.tick(|bytes| {
            seen.push(*bytes);
            vec![0]
        });
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn nothing_crashes_or_leaks(steps in prop::collection::vec(step(), 1..300)) {
        let (mut network, mut seen) = (Network::new(), Vec::new());
        for side in &mut network.sides {
            side.listen(SPACE_TCP);
            side.listen(SPACE_UDP);
        }
        take_step(&mut network, &mut seen, 0, Step::Connect { datagram: false, to: 1 });
        for (index, step) in steps {
            take_step(&mut network, &mut seen, index, step);
        }
        network.check_drains();
    }
}
