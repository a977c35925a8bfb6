//! The rules by which ordinary memory is made shareable, and memory that is shared already.

#[macro_use]
mod harness;

use harness::{Sandbox, skip};

c_cases! {
    adoption_choice;
    once:
        heap_is_adopted_and_given_back,
        partial_pages_are_left_alone,
        stack_is_left_alone,
        coroutine_stack_is_left_alone,
        locked_pages_are_left_alone,
        private_file_mapping_is_left_alone,
        shared_anonymous_memory_stays_shared,
        read_only_pages_stay_read_only,
        nothing_is_adopted_beside_aio,
        nothing_is_adopted_beside_io_uring,
        nothing_is_adopted_beside_a_real_device,
        nothing_is_adopted_without_the_preload,
        adoptions_have_a_budget,
        file_size_limit_is_respected,
        untouched_pages_cost_nothing,
        registering_per_message_ends_adoption;
    elsewhere:
        nothing_is_adopted;
}

c_cases! {
    adoption_races;
    once:
        threads_rule_adoption_out,
        thread_started_after_adoption_loses_nothing,
        signal_handler_loses_nothing,
        peer_loses_nothing,
        progress_thread_loses_nothing;
}

c_cases! {
    adoption_lifetime;
    once:
        giving_back_leaves_no_mappings,
        giving_back_leaves_no_mappings_in_unreserved_memory,
        overlapping_regions_outlive_each_other,
        next_owner_survives_deregistration,
        next_owner_survives_fork,
        next_owner_can_drop_its_pages,
        next_owner_can_register,
        partly_unmapped_region_keeps_the_rest,
        growing_does_not_reach_a_neighbour,
        moved_pages_outlive_their_region,
        dropped_pages_read_as_zero,
        forked_child_gets_a_snapshot,
        earlier_fork_handlers_can_use_the_pages,
        bare_clone_cannot_write_to_its_parent,
        own_dontfork_is_honoured,
        fork_init_is_honoured,
        own_flags_are_restored;
    elsewhere:
        jemalloc_calloc_is_zero;
}

c_cases! {
    shared_memory;
    once:
        tmpfs_file_is_mapped,
        sysv_segment_is_mapped,
        unlinked_file_carries_data,
        file_replaced_after_registration_is_not_confused,
        pages_past_the_end_of_a_file_are_refused,
        disk_file_carries_data;
}

const LEFT_ALONE: &str = "nothing_is_adopted";

#[test]
fn nothing_is_adopted_when_turned_off() {
    harness::run_case("adoption_choice", &[], LEFT_ALONE, &["--adopt=never"]);
}

#[test]
fn nothing_is_adopted_under_valgrind() {
    let sandbox = Sandbox::new();
    let probe = sandbox.command("sh").args(["-c", "command -v valgrind"]);
    if !probe.output().status.success() {
        return skip("valgrind is not installed");
    }
    sandbox
        .run("valgrind")
        .args(["--quiet", "--tool=none"])
        .arg(sandbox.compile("adoption_choice", &[]))
        .arg(LEFT_ALONE)
        .succeeds();
}

#[test]
fn nothing_is_adopted_under_address_sanitizer() {
    let sandbox = Sandbox::new();
    sandbox
        .run(sandbox.compile("adoption_choice", &["-fsanitize=address"]))
        .env("ASAN_OPTIONS", "detect_leaks=0:verify_asan_link_order=0")
        .arg(LEFT_ALONE)
        .succeeds();
}

#[test]
fn file_size_limit_from_the_start_is_respected() {
    let sandbox = Sandbox::new();
    sandbox
        .command("prlimit")
        .args(["--fsize=67108864", "softhca", "run", "--"])
        .arg(sandbox.compile("adoption_choice", &[]))
        .arg("file_size_limit_is_respected")
        .succeeds();
}

#[test]
fn jemalloc_calloc_is_zero() {
    let sandbox = Sandbox::new();
    let output = sandbox
        .run(sandbox.compile("adoption_lifetime", &[]))
        .env("LD_PRELOAD", "libjemalloc.so.2")
        .env("MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0")
        .arg("jemalloc_calloc_is_zero")
        .output();
    if output.stderr.contains("jemalloc is not installed") {
        return skip("jemalloc is not installed");
    }
    output.success();
}
