//! What must hold at scale, under congestion and under loss.

#![cfg(not(miri))]

use super::network::{MS, Scenario, US};
use super::*;

const TIMEOUT: u64 = 4096 << 14;

/// About 1 GB/s, with the buffer that a socket has by default.
const FAST: Scenario = Scenario {
    hosts: 1,
    qps_each: 1,
    requests: 1,
    packets: 16,
    opcode: Opcode::Write,
    retry: RetryPolicy { timeout: 14, ..RETRY },
    packet_time: 4 * US,
    queue: 50,
    delay: 10 * US,
    lost: 0,
    reordered: 0,
    stalled: 0,
    is_alive: |_, _| true,
};

/// 100 Mbit/s.
const SLOW: Scenario = Scenario { packet_time: 330 * US, queue: 36, ..FAST };

/// Every QP must succeed, and useful packets must take at least `percent` of the link's time.
/// Returns the times at which the first and the last ended.
#[track_caller]
fn fills(percent: u64, scenario: Scenario) -> (u64, u64) {
    let Scenario { requests, packets, packet_time, .. } = scenario;
    let ends = scenario.run().ends;
    let mut times = Vec::from_iter(
        ends.iter().flatten().filter(|end| end.0 == IBV_WC_SUCCESS).map(|end| end.1),
    );
    assert_eq!(times.len(), ends.len(), "QPs that succeeded");
    times.sort();
    let (first, last) = (times[0], times[times.len() - 1]);
    let filled = 100 * ends.len() as u64 * u64::from(requests) * packets * packet_time / last;
    println!("{filled}% of the link, from {} to {} ms", first / MS, last / MS);
    assert!(filled >= percent, "{filled}% of the link");
    (first, last)
}

#[test]
fn qps_share_a_bottleneck_fairly() {
    for opcode in [Opcode::Write, Opcode::Read] {
        let (first, last) = fills(80, Scenario { qps_each: 64, requests: 16, opcode, ..SLOW });
        assert!(first > last * 2 / 3);
    }
}

#[test]
fn one_qp_fills_a_bottleneck() {
    for link in [FAST, SLOW, Scenario { delay: 200 * US, queue: 100, ..FAST }] {
        fills(80, Scenario { requests: 1000, ..link });
    }
}

#[test]
fn waiting_for_the_window_costs_no_retry() {
    let retry = RetryPolicy { retry_cnt: 0, ..FAST.retry };
    fills(95, Scenario { qps_each: 10_000, packets: 1, retry, queue: 1000, ..SLOW });
}

#[test]
fn a_deep_queue_is_kept_short() {
    let retry = RetryPolicy { retry_cnt: 0, ..FAST.retry };
    fills(90, Scenario { qps_each: 100, requests: 8, retry, queue: 100_000, ..SLOW });
}

#[test]
fn turns_grow_with_the_qps() {
    let [few, many] = [1000, 10_000].map(|qps_each| {
        Scenario { qps_each, packets: 1, queue: 1000, ..FAST }.run().turns as f64 / qps_each as f64
    });
    assert!(many < 1.1 * few, "{few} and {many} turns for each QP");
}

#[test]
fn a_thousand_senders_share_one_receiver() {
    for (queue, lost, reordered) in [(50, 0, 0), (1000, 0, 0), (200, 10, 10)] {
        fills(50, Scenario { hosts: 1000, requests: 12, queue, lost, reordered, ..FAST });
    }
}

#[test]
fn sixty_senders_share_a_slow_link() {
    fills(50, Scenario { hosts: 60, qps_each: 4, requests: 4, ..SLOW });
}

#[test]
fn loss_does_not_wait_for_the_timeout() {
    let retry = RetryPolicy { timeout: 18, retry_cnt: 0, ..RETRY };
    let lossy = Scenario { requests: 100, packets: 256, retry, queue: 1000, lost: 10, ..FAST };
    fills(50, lossy);
    fills(30, Scenario { opcode: Opcode::Read, ..lossy });
    fills(40, Scenario { reordered: 10, ..lossy });
}

/// With no time-out, nothing would draw an acknowledgement that no packet has asked for.
#[test]
fn a_sender_that_is_held_up_still_asks_for_acknowledgements() {
    let retry = RetryPolicy { timeout: 0, ..RETRY };
    for (packets, requests, stalled) in [(1, 200, 500), (100, 2, 500), (7, 30, 990), (40, 5, 100)] {
        let held_up = Scenario { packets, requests, stalled, retry, queue: 100_000, ..SLOW };
        fills(50, Scenario { qps_each: 20, ..held_up });
    }
}

#[test]
fn a_pause_is_survived() {
    let is_alive = |_, time| !(MS..4 * TIMEOUT).contains(&time);
    fills(1, Scenario { qps_each: 3000, packets: 2, is_alive, ..FAST });
}

#[test]
fn a_dead_peer_fails_every_qp_in_time() {
    for (retry_cnt, attempts) in [(0, 1..=2), (1, 2..=2), (7, 8..=8)] {
        let retry = RetryPolicy { retry_cnt, ..FAST.retry };
        for end in (Scenario { qps_each: 1000, retry, is_alive: |_, _| false, ..FAST }).run().ends {
            let (status, time) = end.unwrap();
            assert!(
                status == IBV_WC_RETRY_EXC_ERR && attempts.contains(&(time / TIMEOUT)),
                "{end:?}"
            );
        }
    }
}

#[test]
fn dead_qps_fail_no_others() {
    for timeout in [14, 0] {
        let (retry, is_alive) = (RetryPolicy { timeout, ..RETRY }, |qp, _| qp >= 50);
        let ends = Scenario { qps_each: 100, retry, is_alive, queue: 1000, ..FAST }.run().ends;
        for (qp, end) in ends.into_iter().enumerate() {
            let dead = (timeout != 0).then_some(IBV_WC_RETRY_EXC_ERR);
            assert_eq!(end.map(|end| end.0), if qp < 50 { dead } else { Some(IBV_WC_SUCCESS) });
        }
    }
}
