//! The connection manager, through stock librdmacm.

use crate::harness::{LIBRARIES, Sandbox};

#[test]
fn ipv6_keeps_to_itself_with_bindv6only() {
    let Some(host) = Sandbox::isolated(&[]) else { return };
    host.configure("echo 1 > /proc/sys/net/ipv6/bindv6only");
    let program = host.run(host.compile("cm_failures", LIBRARIES));
    program.arg("ipv6_keeps_to_itself_with_bindv6only").succeeds();
}

#[test]
fn check_reports_an_inherited_channel() {
    let sandbox = Sandbox::new();
    let right =
        sandbox.run(sandbox.compile("cm_channels", LIBRARIES)).arg("a_child_uses_a_channel");
    let wrong = right.clone().env("BUG", "1");
    assert_eq!(right.run_flags(&["--check=fatal"]).succeeds().stderr, "");
    assert_eq!(wrong.clone().succeeds().stderr, "");
    let warned = wrong.clone().run_flags(&["--check"]).succeeds();
    assert_eq!(warned.stderr_has("check: ").stderr_has("EACCES").stderr.lines().count(), 1);
    assert!(!wrong.run_flags(&["--check=fatal"]).output().stderr_has("EACCES").status.success());
}

#[test]
fn an_address_on_another_host_asks_for_netdev() {
    let Some(host) = Sandbox::lone_host(&[]) else { return };
    let program = host.run(host.compile("cm_failures", LIBRARIES));
    let stderr = program.arg("foreign_addresses_are_refused").succeeds().stderr;
    assert!(stderr.starts_with("softhca: 198.51.100.1 is on another host"), "{stderr}");
    assert!(stderr.contains("--netdev") && stderr.lines().count() == 1, "{stderr}");
}

mod between_hosts {
    use crate::harness::{INTERFACE, IPV4, Network, Process, Sandbox, both_succeed};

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
