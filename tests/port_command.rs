//! `softhca port` takes a running fabric's port down and up, and changes its MTU.

#[macro_use]
mod harness;

use harness::{Network, Sandbox};

c_cases! {
    port_command;
    each_mode:
        request_outlasts_a_short_outage,
        long_outage_exceeds_the_retries,
        xrc_request_exceeds_the_retries,
        uc_message_is_lost,
        datagram_is_lost,
        mtu_limits_datagrams_and_new_paths;
    once: each_change_raises_one_event;
    elsewhere: other_host_is_not_reached, other_host_gets_no_answer;
}

#[test]
fn a_port_that_is_down_cuts_off_other_hosts() {
    let Some(network) = Network::new() else { return };
    network.run_case("port_command", "other_host_is_not_reached");
    let Some(network) = Network::new() else { return };
    network.run_case("port_command", "other_host_gets_no_answer");
}

#[test]
fn a_wrong_mtu_is_refused_with_the_right_ones() {
    let output = Sandbox::new().command("softhca").args(["port", "mtu", "1500"]).output();
    output.exits_with(2).stderr_has("1500").stderr_has("256, 512, 1024, 2048, 4096");
}
