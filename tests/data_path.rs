//! Bytes move intact between processes, with every operation and QP type.

#[macro_use]
mod harness;

c_cases! {
    transfer;
    each_mode:
        rc_sizes_around_each_mtu,
        uc_sizes_around_each_mtu,
        every_short_length,
        several_mib,
        unaligned_region,
        region_within_one_page,
        every_advertised_gid,
        addressed_by_lid,
        empty_messages_need_no_key,
        immediate_into_receive_without_sge,
        region_with_iova,
        long_write_finishes_unattended,
        fence_waits_for_read,
        qp_connected_to_itself,
        streams_both_ways;
    [mapped, copied]: stopped_target;
}

c_cases! {
    gather;
    each_mode:
        send_gathers_and_scatters,
        inline_list_is_concatenated,
        write_gathers_and_read_scatters,
        longest_list_across_regions,
        inline_data_is_copied_when_posted;
}

c_cases! {
    atomics;
    each_mode:
        return_the_old_value,
        pipelined_in_order,
        no_update_is_lost;
}

c_cases! {
    unreliable;
    each_mode:
        ud_sizes_up_to_the_mtu,
        ud_addressed_by_lid,
        ud_reply_from_the_header,
        ud_reaches_many_processes,
        ud_without_receive_is_dropped,
        uc_without_receive_is_dropped,
        ud_to_unknown_qp_is_dropped,
        uc_write_with_bad_key_is_dropped,
        ud_above_the_mtu_fails,
        ud_receive_needs_room_for_the_header;
}

c_cases! {
    busy_qp;
    once: every_opcode_and_size_arrives, bad_requests_are_refused, bad_accesses_fail,
        nothing_passes_what_waits, an_aborted_request_does_nothing;
}
