//! The device is a good guest in the process that opens it.

#[macro_use]
mod harness;

c_cases! {
    footprint;
    each_mode:
        idle_device_sleeps_and_is_small,
        ten_thousand_connections_leak_nothing,
        closing_the_device_releases_everything,
        signals_are_left_alone,
        forked_children_do_not_disturb_the_parent,
        descriptors_close_on_exec,
        memlock_limit_does_not_matter;
    once:
        cancellation_waits_for_a_verb_to_end,
        no_child_process_appears;
}
