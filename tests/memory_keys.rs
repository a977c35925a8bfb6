//! Memory windows, the special kinds of region, and the verbs that only newer headers declare.

#[macro_use]
mod harness;

use harness::{Sandbox, skip};

c_cases! {
    memory_windows;
    each_mode:
        window_grants_its_range_and_rights,
        type_1_is_rebound_and_unbound,
        type_2_is_invalidated_before_it_is_rebound,
        type_2_can_be_zero_based,
        only_type_2_is_tied_to_its_qp,
        send_invalidates_the_window,
        invalidation_needs_no_poll,
        send_cannot_invalidate_other_keys,
        bound_window_holds_its_region;
    once:
        bad_binds_fail;
}

c_cases! {
    special_regions;
    each_mode:
        rereg_changes_rights,
        rereg_changes_memory,
        rereg_changes_domain,
        rereg_is_checked_like_registration,
        null_region_gives_zeros_and_discards,
        device_memory_carries_data,
        on_demand_region_follows_mappings,
        implicit_region_covers_everything,
        on_demand_fault_fails_the_request;
    once:
        device_memory_has_bounds,
        advice_brings_pages_in;
}

/// Runs every case of a program that is built against, and run on, the newest rdma-core.
fn run_newer_verbs(mode: &[&str]) {
    let prefix = harness::cache_dir().with_file_name("rdma-core/65");
    if !prefix.exists() {
        return skip("rdma-core 65 is missing: run scripts/get-rdma-core");
    }
    let sandbox = Sandbox::with_flags(mode);
    let include = format!("-I{}/include", prefix.display());
    let library = prefix.join("lib/libibverbs.so.1");
    let program = sandbox.compile("newer_verbs", &[&include, library.to_str().unwrap()]);
    // The program looks for libraries beside itself first.
    sandbox.stage(&library, "libibverbs.so.1");

    let cases = sandbox.command(&program).arg("--list").succeeds().stdout;
    assert!(!cases.is_empty());
    for case in cases.lines() {
        sandbox.run(&program).arg(case).succeeds();
    }
}

in_each_mode!(newer_verbs, run_newer_verbs);
