//! Any bytes may arrive on the UDP port. What decodes must encode to the same packet.

#![no_main]

use softhca_roce::{Header, icrc, unconnected};
use softhca_types::Route;
use zerocopy::FromBytes;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok((route, packet)) = Route::read_from_prefix(input) else { return };
    icrc::Checker::default().is_valid(&route, 0, packet);
    let Some((header, payload)) = Header::decode(packet) else { return };
    header.wqe();
    unconnected::Answer::parse(payload);
    if let Some(answer) = unconnected::answer_stray(&header, payload, |to| Some(to.to)) {
        assert!(answer.len() < packet.len());
        assert!(Header::decode(&answer).and_then(|it| unconnected::Answer::parse(it.1)).is_some());
    }

    let (start, len) = header.encode(payload.len());
    let mut again = [&start, payload].concat();
    again.resize(len, 0);
    icrc::seal(&route, 0, &mut again);
    assert_eq!((len, again[0]), (packet.len(), packet[0]));
    assert_eq!(Header::decode(&again), Some((header, payload)));
    assert!(icrc::Checker::default().is_valid(&route, 0, &again));
});
