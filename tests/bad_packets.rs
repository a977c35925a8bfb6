//! A mock peer sends the device what no correct peer would.

#[macro_use]
mod harness;

use harness::Sandbox;

/// The address is in the environment, where the case's own `softhca status` finds it too.
fn run(program: &str, case: &str) {
    let Some(host) = Sandbox::isolated(&[]) else { return };
    host.run(host.compile(program, &[])).arg(case).env("SOFTHCA_ADDR", "127.0.0.2").succeeds();
}

cases_run_by! {
    run:
    bad_packets:
        good_packets_are_counted,
        truncated_headers_are_dropped,
        unknown_version_is_dropped,
        packet_above_any_mtu_is_refused,
        corrupt_packets_are_dropped,
        packets_for_no_qp_are_dropped,
        packets_of_another_connection_are_dropped,
        packet_of_another_partition_is_dropped,
        gap_gets_one_nak,
        duplicate_write_and_send_are_only_acknowledged,
        duplicate_read_is_answered_and_checked_again,
        duplicate_atomics_do_not_run_again,
        write_with_the_wrong_length_is_refused,
        write_cannot_run_past_its_length,
        write_stops_when_its_region_goes,
        message_cannot_start_in_the_middle,
        range_outside_the_region_is_refused,
        send_without_a_receive_is_put_off,
        answers_outside_the_window_are_ignored,
        each_rnr_nak_costs_one_retry,
        response_that_was_not_asked_for_writes_nothing,
        silence_gets_seven_retries;
    between_packets:
        stray_packet_for_another_srq,
        modifying_a_drained_qp,
        full_lane_before_a_send_with_invalidate,
        slow_polling_delays_no_time_out;
}
