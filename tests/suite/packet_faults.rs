//! `--fault` strikes packets, on a Unix socket and over UDP.

use crate::harness::{Cmd, Sandbox};

fn case<'a>(sandbox: &'a Sandbox, spec: &str, name: &str) -> Cmd<'a> {
    sandbox.run(sandbox.compile("faulty_link", &[])).arg(name).run_flags(&["--fault", spec])
}

macro_rules! survived {
    ($($name:ident: $spec:literal => $symptom:literal,)+) => {
        $(in_each_mode!([packets, udp] $name, |mode| {
            let sandbox = Sandbox::with_flags(mode);
            case(&sandbox, $spec, "reliable_work_happens_once").env("SYMPTOM", $symptom).succeeds();
        });)+
    };
}

survived! {
    drop: "drop=0.02" => "retransmits",
    duplicate: "duplicate=0.2" => "duplicates",
    reorder: "reorder=0.03" => "out_of_sequence",
    corrupt: "corrupt=0.02" => "bad_icrc",
    delay: "delay=0.03:2ms" => "out_of_sequence",
    all_at_once: "drop=1%,duplicate=5%,reorder=1%,corrupt=1%,delay=1%,seed=3" => "retransmits",
}

/// Which of the datagrams 0 to 99 arrive. No `--wire` is given.
fn arrivals(spec: &str) -> Vec<u32> {
    let sandbox = Sandbox::new();
    let output = case(&sandbox, spec, "print_the_datagrams_that_arrive").succeeds();
    output.stdout.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_seed_strikes_the_same_packets_again() {
    let [first, again, other] =
        [1, 1, 2].map(|seed| arrivals(&format!("drop=0.2,duplicate=0.1,corrupt=0.1,seed={seed}")));
    assert_eq!(first, again);
    assert_ne!(first, other);
    assert!((60..95).contains(&first.len()) && first.is_sorted(), "{first:?}");
    assert!(first.windows(2).any(|pair| pair[0] == pair[1]), "{first:?}");
}

#[test]
fn closing_the_device_sends_what_was_held() {
    assert_eq!(arrivals("delay=60s"), Vec::from_iter(0..100));
}

#[test]
fn delay_holds_both_directions() {
    case(&Sandbox::new(), "delay=30ms", "round_trip_is_delayed_twice").succeeds();
}

#[test]
fn total_loss_fails_the_request() {
    case(&Sandbox::new(), "drop=1", "total_loss_exceeds_the_retries").succeeds();
}
