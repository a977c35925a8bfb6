//! What a program lives through: a dead service, shortages, lost descriptors and damaged memory.
//! The C cases take their length and seed from SOFTHCA_TEST_ROUNDS and SOFTHCA_TEST_SEED.

#[macro_use]
mod harness;

use harness::{INTERFACE, Sandbox, skip, wait_until};

c_cases! {
    service_death;
    each_mode: programs_hear_of_it_and_new_ones_start;
    once: opening_the_device_meanwhile_works_or_fails_cleanly;
}

c_cases! {
    exhaustion;
    flags: "-lrdmacm";
    [mapped, udp]: descriptors;
    [mapped, udp]: the_services_descriptors;
    [mapped, packets]: memory;
    once: mappings;
}

c_cases! {
    closed_descriptors;
    each_mode: reused_numbers_are_left_alone;
    [mapped, udp]: the_connections_of_such_a_program_fail;
    [udp]: closing_only_the_port_is_noticed;
    [mapped, udp]: closed_standard_descriptors_stay_free;
    once:
        a_copy_that_is_under_way_is_still_waited_for,
        the_device_closes_although_the_service_is_dead_too,
        a_forked_child_can_close_them_all,
        a_peer_that_execs_has_left;
}

cases_run_by! {
    with_its_own_libc_hooks:
    descriptor_races:
        a_child_keeps_none_of_them_whatever_another_thread_was_doing,
        a_child_can_use_the_reserve_whatever_another_thread_was_doing,
        the_fork_handlers_do_not_allocate,
        a_socket_is_not_trusted_while_it_is_being_checked,
        a_poller_that_fills_a_neighbours_receive_is_still_waited_for,
        a_wait_for_an_event_leaves_a_reused_number_alone,
        withdrawing_an_event_leaves_a_reused_number_alone;
}

/// A memory checker would replace the hooks.
fn with_its_own_libc_hooks(program: &str, case: &str) {
    let Some(sandbox) = Sandbox::isolated(&["--adopt=never", "--wire", "--addr=127.0.0.1"]) else {
        return;
    };
    sandbox.run(sandbox.compile(program, &["-lrdmacm"])).arg(case).succeeds();
}

c_cases! {
    libc_calls;
    once: realpath_allocates, both_generations_of_stat_work;
}

c_cases! {
    last_thread;
    once:
        the_main_thread_is_last,
        a_thread_that_never_used_the_device_is_last,
        the_device_is_opened_after_the_main_thread_has_ended,
        nothing_polls_while_the_main_thread_lives,
        the_device_has_been_lost_and_opened_again;
}

cases_run_by! {
    with_leave_to_lock:
    locked_memory: locking_first_costs_little, locking_last_costs_little;
}

/// Root may lock any amount, which nobody else usually may.
fn with_leave_to_lock(program: &str, case: &str) {
    let sandbox = Sandbox::new();
    let command = sandbox.run(sandbox.compile(program, &[])).arg(case).keep_user();
    command.env("SOFTHCA_RUNTIME_DIR", sandbox.dir().join("own")).output().success_or_skip();
}

in_each_mode!(the_device_works_under_the_usual_memlock_limit, |flags| {
    let sandbox = Sandbox::with_flags(flags);
    let command = sandbox.run(sandbox.compile("locked_memory", &[]));
    command.arg("the_device_works_under_the_usual_limit").succeeds();
});

c_cases! {
    scribbling;
    [mapped, copied, packets]: a_healthy_process_survives;
}

cases_run_by! {
    beside_other_hooks:
    other_hooks:
        every_call_reaches_the_next_hook,
        a_hook_on_madvise_can_deregister,
        a_hook_inside_any_allocation_can_deregister;
}

fn beside_other_hooks(program: &str, case: &str) {
    let sandbox = Sandbox::new();
    let interposer = sandbox.compile("loading/interposer", &["-shared", "-fPIC"]);
    let after_ours = r#"LD_PRELOAD="$LD_PRELOAD:$0" exec "$@""#;
    let command = sandbox.run("sh").args(["-c", after_ours]).arg(interposer);
    command.arg(sandbox.compile(program, &["-fPIC"])).arg(case).succeeds();
}

/// UCX replaces malloc by patching the first relocation of each symbol, and misses any other.
#[test]
fn each_imported_function_has_one_relocation() {
    let sandbox = Sandbox::new();
    for library in ["libsofthca.so", "libsofthca_preload.so"] {
        let listing = sandbox.command("readelf").arg("-rW").arg(sandbox.bin_dir().join(library));
        let listing = listing.succeeds().stdout_has("free@").stdout;
        let mut seen = std::collections::HashSet::new();
        // The compiler's start files name this one twice.
        let imports = listing
            .split(' ')
            .filter(|word| word.contains('@') && !word.starts_with("__cxa_finalize"));
        assert_eq!(imports.filter(|&name| !seen.insert(name)).collect::<Vec<_>>(), [""; 0]);
    }
}

#[test]
fn libibverbs_can_be_unloaded() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("loading/dlopened", &[]);
    sandbox.run(program).arg("reload").succeeds();
}

#[test]
fn the_service_catches_up_with_an_address_that_it_had_no_descriptors_for() {
    let Some(host) = Sandbox::lone_host(&[]) else { return };
    let holder = host.run("ibv_asyncwatch").spawn();
    holder.wait_until("the device is open", |holder| !holder.stdout().is_empty());
    let limit = |soft: u32| {
        let flags = [format!("--pid={}", host.services()[0]), format!("--nofile={soft}:")];
        host.command("prlimit").args(flags).succeeds();
    };
    let has_gid = || host.run_line("ibv_devinfo -v").succeeds().stdout.contains("192.0.2.77");
    limit(3);
    host.configure(&format!("ip address add 192.0.2.77/24 dev {INTERFACE}"));
    limit(1024);
    wait_until("the address has a GID", has_gid);
}

/// `fill` uses up the runtime folder's blocks or inodes, leaving $1 of them.
const FULL_FOLDER: &str = r#"
    cd "$SOFTHCA_RUNTIME_DIR"
    works() { softhca run -- ibv_devinfo | grep -q PORT_ACTIVE; }
    stop_service() { kill -KILL $(cat */lock); flock */lock true; }
    fill() {
        mkdir filler
        for i in $(seq $1); do echo >filler/spare$i; done
        i=0; while echo 2>/dev/null >filler/$i; do i=$((i + 1)); done 2>/dev/null
        rm -f filler/spare*
    }
    for left in 0 3 60 150; do
        fill $left
        if softhca run -- true 2>../errors; then echo "started with $left left"; exit 1; fi
        grep 'No space left' ../errors
        rm -r filler
        works
        fill 0
        works
        stop_service
        rm -r ./*
    done
    # The service starts again without new space, although it cannot note its process id.
    works
    stop_service
    : >$(echo */lock)
    fill 0
    [ $1 = nr_inodes=600 ] || works
"#;

#[test]
fn a_full_runtime_folder_is_reported_and_outlived() {
    let sandbox = Sandbox::new();
    let with_own_mounts = |script: &str| {
        let unshare = sandbox.command("unshare");
        unshare.args([
            "--map-root-user",
            "--mount",
            "--pid",
            "--fork",
            "--mount-proc",
            "sh",
            "-ec",
            script,
        ])
    };
    if !with_own_mounts("true").output().status.success() {
        return skip("user namespaces are not available");
    }
    let script =
        format!("mount -t tmpfs -o mode=700,$1 none \"$SOFTHCA_RUNTIME_DIR\"{FULL_FOLDER}");
    for limit in ["nr_blocks=400", "nr_inodes=600"] {
        with_own_mounts(&script).args(["sh", limit]).succeeds();
    }
}
