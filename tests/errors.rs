//! Bad requests, lost peers and revoked memory end as they do on hardware.

#[macro_use]
mod harness;

c_cases! {
    access_errors;
    each_mode:
        bad_remote_region,
        operation_not_enabled_in_the_qp,
        misaligned_atomic,
        bad_local_region,
        atomic_with_a_bad_local_region_still_happens,
        bad_key_without_a_receive_is_not_ready,
        bad_receive_region,
        receive_one_byte_short,
        message_above_the_maximum,
        work_before_a_failure_succeeds;
}

c_cases! {
    retries;
    each_mode:
        rnr_retry_7_waits_for_the_receive,
        rnr_retry_below_7_runs_out,
        silent_peer_exceeds_the_retries,
        destroyed_peer_exceeds_the_retries,
        killed_peer_exceeds_the_retries,
        killed_peer_ends_an_rnr_wait,
        messages_outlive_their_sender;
}

c_cases! {
    objects;
    each_mode:
        objects_in_use_are_busy,
        registration_needs_accessible_memory,
        read_only_memory_can_be_sent_and_read;
    once:
        each_kind_of_object_holds_its_pd,
        registration_checks_its_arguments,
        bad_qp_attributes_are_refused,
        address_without_grh_needs_the_lid,
        there_is_one_port;
}

c_cases! {
    revocation;
    each_mode:
        after_dereg_mr,
        after_destroy_qp,
        after_error_state,
        after_reset,
        unpolled_message_does_not_outlive_its_region;
}
