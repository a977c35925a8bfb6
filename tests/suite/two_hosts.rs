//! RoCEv2 between two hosts, over IPv4 and IPv6, on a clean wire and on one that loses packets.

use crate::harness::{LOSS_PERCENT, Network, Sandbox, check_reports, run_pair};

/// Declares one test for each command line.
macro_rules! command_lines {
    ($check:ident: $($name:ident = $line:literal,)+) => {
        $(#[test]
        fn $name() {
            $check($line)
        })+
    };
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
        assert!(network.lost_packets() > 0);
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
