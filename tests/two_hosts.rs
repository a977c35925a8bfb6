//! RoCEv2 between two hosts, over IPv4 and IPv6, on a clean wire and on one that loses packets.

#[macro_use]
mod harness;

use harness::{Family, Network, Sandbox, check_reports, run_pair};

const LOSS_PERCENT: u32 = 2;

/// Declares one test for each command line.
macro_rules! command_lines {
    ($check:ident: $($name:ident = $line:literal,)+) => {
        $(#[test]
        fn $name() {
            $check($line)
        })+
    };
}

fn lost_packets(network: &Network) -> u64 {
    network.hosts.iter().flat_map(Sandbox::filter_counts).sum()
}

mod programs {
    use super::*;

    /// GIDs 0 and 1 are the IPv4 and the IPv6 address.
    fn run_over_both_families(network: &Network, line: &str) {
        let gid_flag = if line.contains("pingpong") { "-g" } else { "-F -x" };
        for gid in 0..2 {
            check_reports(network.run_both_sides(&format!("{line} {gid_flag} {gid}")));
        }
    }

    fn clean(line: &str) {
        let Some(network) = Network::new() else { return };
        run_over_both_families(&network, line);
    }

    fn lossy(line: &str) {
        let Some(network) = Network::new() else { return };
        if line.contains("pingpong") {
            // These exit without a word to each other, so the loss of the last ACK would be fatal.
            network
                .hosts
                .iter()
                .for_each(|host| host.filter("udp dport 4791 @th,64,8 0x11 accept"));
        }
        network.lose(LOSS_PERCENT);
        run_over_both_families(&network, line);
        assert!(lost_packets(&network) > 0);
    }

    command_lines! {
        clean:
        rc_pingpong = "ibv_rc_pingpong -c -n 40 -m 4096 -s 100000",
        uc_pingpong = "ibv_uc_pingpong -c -n 40",
        ud_pingpong = "ibv_ud_pingpong -c -n 40",
        send_lat = "ib_send_lat -n 20",
        write_lat = "ib_write_lat -n 20",
        read_lat = "ib_read_lat -n 20",
        atomic_lat = "ib_atomic_lat -n 20",
        send_bw_xrc = "ib_send_bw -n 200 -c XRC",
        write_bw = "ib_write_bw -n 200 -b -q 4",
    }

    command_lines! {
        lossy:
        lossy_rc_pingpong = "ibv_rc_pingpong -c -e -n 100",
        lossy_srq_pingpong = "ibv_srq_pingpong -c -e -n 100",
        lossy_send_bw = "ib_send_bw -n 100",
        lossy_write_bw = "ib_write_bw -n 100",
        lossy_read_bw = "ib_read_bw -n 100",
        lossy_atomic_bw = "ib_atomic_bw -n 1000",
    }

    #[test]
    fn many_pairs_share_the_port() {
        let Some(network) = Network::new() else { return };
        let pair = || check_reports(network.run_both_sides("ibv_rc_pingpong -c -e -n 500 -g 0"));
        std::thread::scope(|scope| {
            for _ in 0..12 {
                scope.spawn(pair);
            }
        });
    }

    #[test]
    fn two_loopback_addresses_are_two_hosts() {
        let Some(host) = Sandbox::isolated(&[]) else { return };
        host.filter("udp dport 4791 ip saddr 127.0.0.2 ip daddr 127.9.8.7 counter");
        host.filter("udp dport 4791 ip saddr 127.9.8.7 ip daddr 127.0.0.2 counter");
        for line in ["ibv_rc_pingpong -c -n 40 -g 0", "ib_write_bw -F -n 200"] {
            let at = |address| host.run_line(line).run_flags(&["--addr", address]);
            check_reports(run_pair(at("127.0.0.2"), at("127.9.8.7")));
        }
        assert!(!host.filter_counts().contains(&0));
    }
}

/// Declares the same cases for each address family.
macro_rules! over_each_family {
    ($run:ident: $($cases:tt)+) => {
        over_each_family!(@family ipv4, Ipv4, $run, $($cases)+);
        over_each_family!(@family ipv6, Ipv6, $run, $($cases)+);
    };
    (@family $name:ident, $family:ident, $run:ident, $($cases:tt)+) => {
        mod $name {
            fn run(program: &str, case: &str) {
                let Some(network) = crate::Network::new() else { return };
                network.keep_only(crate::Family::$family);
                super::$run(&network, program, case);
            }

            cases_run_by!(run: $($cases)+);
        }
    };
}

mod clean {
    fn run(network: &crate::Network, program: &str, case: &str) {
        network.run_case(program, case);
    }

    over_each_family! {
        run:
        two_hosts:
            ud_receiver_sees_the_ip_header,
            each_member_of_a_group_gets_one_copy,
            interface_local_group_crosses_the_link,
            packets_find_their_process_as_others_come_and_go;
        transfer: rc_sizes_around_each_mtu, uc_sizes_around_each_mtu;
        unreliable: ud_sizes_up_to_the_mtu;
        xrc: every_operation_works, opened_qp_outlives_a_creator_that_is_killed;
        write_notify: each_mode_places_the_value;
    }
}

mod marked {
    fn run(network: &crate::Network, program: &str, case: &str) {
        for host in &network.hosts {
            host.filter("udp dport 4791 counter");
            host.filter("udp dport 4791 ip dscp 0x1a ip ttl 9 counter");
            host.filter("udp dport 4791 ip6 dscp 0x1a ip6 hoplimit 9 counter");
        }
        network.run_case(program, case);
        for host in &network.hosts {
            let counts = host.filter_counts();
            assert!(counts[0] > 0 && counts[0] == counts[1] + counts[2], "{counts:?}");
        }
    }

    over_each_family!(run: two_hosts: rc_packets_are_marked;);
}

mod lossy {
    fn run(program: &str, case: &str) {
        let Some(network) = crate::Network::new() else { return };
        network.lose(crate::LOSS_PERCENT);
        let side = |index: usize| network.hosts[index].side(program, case).env("ACK_TIMEOUT", "14");
        crate::harness::wait_until("a run has lost packets", || {
            crate::harness::run_apart(side(0), side(1));
            crate::lost_packets(&network) > 0
        });
    }

    cases_run_by! {
        run:
        transfer: several_mib, streams_both_ways;
        atomics: pipelined_in_order;
    }
}
