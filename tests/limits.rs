//! The device does what it reports, up to each limit and no further.

#[macro_use]
mod harness;

c_cases! {
    capabilities;
    once:
        offers_are_advertised,
        the_rest_is_not_advertised,
        unoffered_qps_are_refused,
        unoffered_verbs_are_refused;
}

c_cases! {
    object_limits;
    once:
        protection_domains,
        regions,
        windows,
        address_handles,
        cqs,
        qps,
        srqs,
        device_memory,
        multicast_groups_and_members,
        processes;
}

c_cases! {
    size_limits;
    each_mode:
        deepest_queues,
        deepest_srq,
        widest_requests;
    once:
        limits_are_at_least_those_promised,
        one_more_is_refused,
        outstanding_reads,
        largest_queues_cost_little_until_used,
        deepest_cq;
}
