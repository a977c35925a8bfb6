//! Domains, the capacity of CQs, paused send queues, asynchronous events, the port's tables, and
//! peers that come and go.

#[macro_use]
mod harness;

c_cases! {
    domains;
    each_mode:
        single_threaded_objects_carry_data;
    once:
        allocator_is_used_and_paid_back,
        allocator_can_fail,
        region_in_a_parent_domain_serves_its_base,
        parent_domain_holds_its_parts;
}

c_cases! {
    cq_capacity;
    each_mode:
        resizing_keeps_entries_in_order,
        resizing_under_traffic_loses_nothing,
        receives_overrun_the_cq,
        destroying_a_qp_purges_its_completions;
    once:
        sends_overrun_the_cq,
        overrun_can_be_ignored,
        resetting_a_qp_purges_its_completions;
}

c_cases! {
    send_queue_states;
    each_mode:
        sqd_holds_sends_until_rts,
        sqd_finishes_what_has_started,
        sqd_is_silent_unless_asked_and_takes_changes,
        sqe_flushes_sends_until_rts;
}

c_cases! {
    async_events;
    each_mode:
        responder_hears_of_bad_requests,
        first_message_in_rtr_establishes;
    once:
        descriptor_can_be_non_blocking,
        destroy_waits_for_the_ack,
        destroy_purges_unread_events,
        destroy_cq_waits_for_completion_event_acks;
}

c_cases! {
    port_tables;
    each_mode:
        two_limited_members_cannot_talk,
        wrong_qkey_is_dropped_and_counted;
    once:
        gid_queries_agree,
        gid_table_holds_each_local_address,
        pkey_table_has_both_memberships;
}

c_cases! {
    peer_lifetimes;
    each_mode: ud_server_forgets_its_clients;
    once: process_outlives_its_main_thread;
}
