//! The calls of softhcadv.h, and the truth of the ordering that they advertise.

#[macro_use]
mod harness;

c_cases! {
    direct_verbs;
    flags: "-lsofthca";
    each_mode:
        adoption_flag_is_truthful,
        allocated_memory_is_mapped_despite_threads;
    once:
        device_describes_itself,
        other_vendors_are_refused,
        semantics_of_each_type,
        semantics_refuses_bad_arguments,
        notify_region_refuses_bad_arguments,
        notify_table_can_be_filled,
        notify_region_is_busy_while_a_cq_uses_it,
        create_cq_refuses_bad_arguments,
        alloc_and_free_refuse_bad_arguments;
}

c_cases! {
    write_notify;
    flags: "-lsofthca";
    each_mode:
        each_mode_places_the_value,
        largest_region_is_reached_to_its_end,
        no_receive_is_consumed,
        offset_outside_the_region_writes_nothing,
        plain_receive_cq_writes_nothing,
        refused_payload_is_not_notified,
        notify_comes_after_the_last_byte;
    once:
        only_rc_can_notify;
}

c_cases! {
    ordering;
    flags: "-lsofthca";
    each_mode:
        rc_keeps_its_order,
        uc_keeps_its_order,
        xrc_keeps_its_order;
    // Slow as packets, so only one kind of link carries it.
    [mapped, copied, udp]: order_holds_at_the_advertised_size;
    once:
        data_in_order_is_not_claimed;
}
