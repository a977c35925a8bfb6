//! The connection manager, through stock librdmacm.

#[macro_use]
mod harness;

use harness::{INTERFACE, Sandbox, run_case};

const FLAGS: &[&str] = &["-lrdmacm"];

c_cases! {
    cm_connections;
    flags: "-lrdmacm";
    each_mode:
        parameters_and_options_reach_both_qps,
        a_lookup_finds_a_datagram_service;
    once:
        only_a_specific_address_has_a_device,
        both_ends_hear_of_a_disconnection,
        an_id_without_a_qp_establishes_by_hand,
        a_request_waits_for_a_port_that_is_about_to_listen;
    elsewhere:
        a_message_that_arrived_is_not_flushed_by_the_disconnection,
        every_local_address_works,
        multicast_reaches_members;
}

c_cases! {
    cm_last_message;
    flags: "-lrdmacm";
    once:
        a_send_completes_before_the_disconnection_though_its_thread_is_slow;
    elsewhere:
        a_send_completes_before_the_disconnection_though_its_ack_is_unread,
        a_message_is_acknowledged_before_its_receiver_disconnects;
}

c_cases! {
    cm_failures;
    flags: "-lrdmacm";
    once:
        no_listener_rejects,
        a_rejection_carries_its_reason_and_data,
        requests_that_nobody_will_answer_are_rejected,
        a_withdrawn_request_cannot_be_accepted,
        a_used_port_is_refused,
        a_killed_peer_disconnects,
        calls_out_of_turn_are_refused,
        malformed_commands_get_errors;
    elsewhere:
        addresses_clash_as_in_linux,
        ipv6_keeps_to_itself_with_bindv6only,
        foreign_addresses_are_refused;
}

c_cases! {
    cm_channels;
    flags: "-lrdmacm";
    once:
        readable_exactly_while_events_wait,
        each_event_is_an_edge_and_a_channel_is_never_writable,
        more_events_than_a_pipe_holds_all_arrive_or_go,
        a_waiter_that_leaves_as_it_wakes_silences_no_later_event,
        a_withdrawn_event_is_not_readable_without_vmsplice,
        events_migrate_with_their_id,
        synchronous_ids_wait_in_each_call,
        a_wait_obeys_signals_and_cancellation,
        each_event_wakes_one_waiter,
        a_signal_handler_can_make_calls,
        cancellation_waits_for_a_call_to_end,
        fork_does_not_wait_for_the_service,
        hooks_leave_dlerror_alone,
        fork_is_safe_while_another_thread_is_in_a_call,
        closing_every_descriptor_is_survived,
        a_dead_service_fails_old_channels_only,
        one_listener_holds_ten_thousand_connections,
        ten_thousand_cycles_leak_nothing;
    elsewhere:
        a_child_uses_a_channel;
}

/// Runs a case on a host with known addresses, and returns what it wrote to stderr.
fn run_on_a_host(program: &str, case: &str, run_flags: &[&str]) -> Option<String> {
    let host = Sandbox::lone_host(run_flags)?;
    host.configure(&format!("ip address add fe80::1/64 dev {INTERFACE} nodad"));
    Some(host.run(host.compile(program, FLAGS)).arg(case).succeeds().stderr)
}

#[test]
fn every_local_address_works() {
    run_on_a_host("cm_connections", "every_local_address_works", &[]);
}

#[test]
fn a_message_that_arrived_is_not_flushed_by_the_disconnection() {
    let case = "a_message_that_arrived_is_not_flushed_by_the_disconnection";
    run_case("cm_connections", FLAGS, case, &["--wire"]);
}

#[test]
fn a_send_completes_before_the_disconnection_though_its_ack_is_unread() {
    let case = "a_send_completes_before_the_disconnection_though_its_ack_is_unread";
    run_case("cm_last_message", FLAGS, case, &["--wire"]);
}

#[test]
fn a_message_is_acknowledged_before_its_receiver_disconnects() {
    let case = "a_message_is_acknowledged_before_its_receiver_disconnects";
    run_case("cm_last_message", FLAGS, case, &["--wire"]);
}

#[test]
fn addresses_clash_as_in_linux() {
    run_on_a_host("cm_failures", "addresses_clash_as_in_linux", &[]);
}

#[test]
fn ipv6_keeps_to_itself_with_bindv6only() {
    let Some(host) = Sandbox::isolated(&[]) else { return };
    host.configure("echo 1 > /proc/sys/net/ipv6/bindv6only");
    let program = host.run(host.compile("cm_failures", FLAGS));
    program.arg("ipv6_keeps_to_itself_with_bindv6only").succeeds();
}

#[test]
fn check_reports_an_inherited_channel() {
    let sandbox = Sandbox::new();
    let right = sandbox.run(sandbox.compile("cm_channels", FLAGS)).arg("a_child_uses_a_channel");
    let wrong = right.clone().env("BUG", "1");
    assert_eq!(right.run_flags(&["--check=fatal"]).succeeds().stderr, "");
    assert_eq!(wrong.clone().succeeds().stderr, "");
    let warned = wrong.clone().run_flags(&["--check"]).succeeds();
    assert_eq!(warned.stderr_has("check: ").stderr_has("EACCES").stderr.lines().count(), 1);
    assert!(!wrong.run_flags(&["--check=fatal"]).output().stderr_has("EACCES").status.success());
}

#[test]
fn multicast_reaches_members() {
    run_on_a_host("cm_connections", "multicast_reaches_members", &[]);
}

#[test]
fn an_address_on_another_host_asks_for_netdev() {
    if let Some(stderr) = run_on_a_host("cm_failures", "foreign_addresses_are_refused", &[]) {
        assert!(stderr.starts_with("softhca: 198.51.100.1 is on another host"), "{stderr}");
        assert!(stderr.contains("--netdev") && stderr.lines().count() == 1, "{stderr}");
    }
}

mod between_hosts {
    use super::harness::{INTERFACE, IPV4, Network, Process, Sandbox, both_succeed};

    /// Starts `program` on the first host, and waits until it listens.
    fn serve<'a>(host: &'a Sandbox, program: &str) -> Process<'a> {
        let server = host.run_line(program).args(["-p", "7000"]).spawn();
        server.wait_until("it listens", |_| host.has_cm_listener(7000));
        server
    }

    #[test]
    fn failures_arrive_as_events() {
        let Some(Network { hosts: [server, client] }) = &Network::new() else { return };
        let connect = |address| client.run_line("rping -c -a").arg(address).output();
        connect("198.51.100.1").stderr_has("RDMA_CM_EVENT_ADDR_ERROR, error -101");
        connect(IPV4[0]).stderr_has("RDMA_CM_EVENT_UNREACHABLE, error -110");
        let _other_port = serve(server, "rping -s");
        connect(IPV4[0]).stderr_has("RDMA_CM_EVENT_REJECTED, error 8");
    }

    #[test]
    fn a_killed_peer_disconnects() {
        let Some(Network { hosts: [server, client] }) = &Network::new() else { return };
        let server = serve(server, "stdbuf -oL rping -s -d");
        let client = client.run_line("rping -c -p 7000 -a").arg(IPV4[0]).spawn();
        server.wait_until("they ping", |server| server.stdout().contains("server posted go ahead"));
        client.signal(libc::SIGKILL);
        server.wait_until("it hears", |server| server.stdout().contains("EVENT_DISCONNECTED"));
    }

    #[test]
    fn connections_survive_loss() {
        let Some(network) = Network::new() else { return };
        network.lose(10);
        let server = serve(&network.hosts[0], "ucmatose -c 20 -C 0");
        let client = network.hosts[1].run_line("ucmatose -c 20 -C 0 -p 7000 -s").arg(IPV4[0]);
        both_succeed(server, client.spawn());
        assert!(network.hosts.iter().any(|host| host.filter_counts()[0] > 0));
    }

    #[test]
    fn loopback_works_on_a_networked_device() {
        let Some(host) = Sandbox::lone_host(&["--netdev", INTERFACE]) else { return };
        let server = serve(&host, "rdma_server");
        both_succeed(server, host.run_line("rdma_client -p 7000 -s 127.0.0.1").spawn());
    }

    #[test]
    fn two_fabrics_on_loopback_are_two_hosts() {
        let Some(host) = Sandbox::isolated(&[]) else { return };
        let at = |address, line| host.run_line(line).run_flags(&["--addr", address]).spawn();
        let server = at("127.0.0.2", "rdma_server -p 7000");
        server.wait_until("it listens", |_| host.has_cm_listener(7000));
        both_succeed(server, at("127.0.0.3", "rdma_client -p 7000 -s 127.0.0.2"));
    }

    #[test]
    fn removing_the_interface_removes_the_device() {
        let Some(host) = Sandbox::lone_host(&["--netdev", INTERFACE]) else { return };
        let server = serve(&host, &format!("stdbuf -oL rping -s -d -a {}", IPV4[0]));
        host.configure(&format!("ip link delete {INTERFACE}"));
        server.wait().stdout_has("RDMA_CM_EVENT_DEVICE_REMOVAL");
    }
}
