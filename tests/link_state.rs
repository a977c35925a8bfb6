//! The port follows its interface's MTU, carrier and addresses, under traffic.

#[macro_use]
mod harness;

use harness::{Family, Network};

fn run(program: &str, case: &str) {
    let Some(network) = Network::new() else { return };
    // Linux drops IPv6 addresses with a small MTU or a link that is down, which is an event too.
    if case != "gids_follow_the_addresses" {
        network.keep_only(Family::Ipv4);
    }
    network.run_case(program, case);
}

cases_run_by! {
    run:
    link_state:
        mtu_follows_the_interface,
        port_is_down_below_the_least_mtu,
        only_new_paths_are_held_to_a_smaller_mtu,
        request_that_no_longer_fits_fails,
        response_that_no_longer_fits_fails,
        datagram_that_no_longer_fits_fails,
        traffic_outlasts_a_short_outage,
        lost_carrier_exceeds_the_retries,
        gids_follow_the_addresses,
        new_address_carries_traffic,
        removal_is_fatal_to_the_device;
}
