//! Receives that serve many senders, and sends that reach many receivers: SRQs, XRC and multicast.

#[macro_use]
mod harness;

c_cases! {
    shared_receive;
    each_mode:
        receives_are_taken_in_order,
        racing_senders_never_share_a_receive,
        empty_queue_is_not_ready,
        limit_event_comes_once_per_arming,
        qp_in_error_leaves_the_receives,
        overlong_message_costs_one_receive,
        destroyed_qp_frees_its_slots;
    once:
        misuse_is_refused;
}

c_cases! {
    xrc;
    each_mode:
        every_operation_works,
        one_qp_feeds_two_processes,
        srq_of_another_domain_is_out_of_reach,
        keys_belong_to_the_srqs_protection_domain,
        opened_qp_outlives_its_creators_handle,
        opened_qp_outlives_a_creator_that_leaves,
        opened_qp_outlives_a_creator_that_is_killed;
    once:
        receiving_qp_keeps_what_it_was_created_with,
        domain_is_opened_like_a_file,
        misuse_is_refused;
}

c_cases! {
    multicast;
    each_mode:
        each_member_gets_one_copy,
        membership_changes_take_effect_at_once,
        sender_hears_itself_and_survives_a_dead_member;
    [udp]: member_hears_while_busy_with_other_traffic;
    once:
        misuse_is_refused;
}
