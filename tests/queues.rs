//! The rules of work queues, CQs, completion channels and QP states.

#[macro_use]
mod harness;

c_cases! {
    posting;
    each_mode:
        inline_above_the_limit_is_refused,
        too_many_sges_are_refused,
        send_list_stops_at_the_first_refusal,
        unsignaled_sends_fill_the_queue,
        polling_frees_the_unsignaled_slots_before,
        signal_all_overrides_the_flag,
        aborted_batch_is_rolled_back,
        failed_batch_is_rolled_back,
        both_apis_share_one_queue;
    once:
        opcode_must_suit_the_qp_type,
        receive_list_stops_at_the_first_refusal,
        unsupported_builders_are_refused;
}

c_cases! {
    polling;
    each_mode:
        no_phantom_entry,
        a_batch_takes_only_what_it_visited,
        one_cq_for_many_qps,
        timestamps_tell_when_work_completed;
    once:
        bad_attributes_are_refused,
        entries_of_an_ended_qp_vanish_and_free_their_room,
        clock_runs_at_the_advertised_rate;
}

c_cases! {
    channels;
    each_mode:
        one_event_per_arm,
        solicited_only,
        arming_for_all_outranks_solicited,
        no_wakeup_is_lost,
        destroying_a_cq_drops_only_its_events,
        too_many_acks_do_not_block_destroy;
    once:
        descriptors_can_be_nonblocking,
        descriptors_are_never_writable_and_each_event_is_an_edge,
        a_channel_is_quiet_without_a_cq_and_leaves_nothing_behind,
        a_signal_interrupts_the_wait;
}

c_cases! {
    qp_states;
    each_mode:
        receiving_needs_rtr,
        error_state_flushes_once_in_order,
        reset_discards_work_and_the_qp_works_again;
    once:
        every_pair_of_states,
        every_attribute_of_every_move,
        values_out_of_range,
        empty_gid_index_is_refused,
        query_returns_what_was_set,
        sending_needs_rts;
}
