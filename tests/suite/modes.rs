//! The modes that a C case can name: see `tests/c/support/test.h`. Each takes a program and a case.

use crate::harness::{
    Family, INTERFACE, LIBRARIES, LOSS_PERCENT, MODES, Network, Sandbox, cache_dir, flags_of,
    run_apart, run_case, skip, wait_until,
};

/// With no flags.
pub fn once(program: &str, case: &str) {
    run_case(program, case, &[]);
}

macro_rules! with_flags {
    ($($mode:ident $efa_mode:ident),+) => {
        $(pub fn $mode(program: &str, case: &str) {
            if let Some(flags) = flags_of(stringify!($mode)) {
                run_case(program, case, flags);
            }
        }

        pub fn $efa_mode(program: &str, case: &str) {
            if let Some(flags) = flags_of(stringify!($mode)) {
                run_case(program, case, &[flags, &["--efa"]].concat());
            }
        })+
    };
}

with_flags!(mapped efa_mapped, copied efa_copied, packets efa_packets, udp efa_udp);

pub fn efa(program: &str, case: &str) {
    run_case(program, case, &["--efa"]);
}

/// On a host with known addresses.
pub fn lone_host(program: &str, case: &str) {
    let Some(host) = Sandbox::lone_host(&[]) else { return };
    host.configure(&format!("ip address add fe80::1/64 dev {INTERFACE} nodad"));
    host.run(host.compile(program, LIBRARIES)).arg(case).succeeds();
}

/// For `support/mock.h`. The address is in the environment, where `softhca status` finds it too.
pub fn mock_peer(program: &str, case: &str) {
    beside_a_mock(program, case, &[]);
}

pub fn efa_mock_peer(program: &str, case: &str) {
    beside_a_mock(program, case, &["--efa"]);
}

fn beside_a_mock(program: &str, case: &str, flags: &[&str]) {
    let Some(host) = Sandbox::isolated(flags) else { return };
    let program = host.compile(program, LIBRARIES);
    host.run(program).arg(case).env("SOFTHCA_ADDR", "127.0.0.2").succeeds();
}

/// Each side on a host of its own, with an address of each family.
pub fn two_hosts(program: &str, case: &str) {
    let Some(network) = Network::new() else { return };
    network.run_case(program, case);
}

pub fn efa_two_hosts(program: &str, case: &str) {
    let Some(network) = Network::new() else { return };
    let side = |index: usize| network.hosts[index].side(program, case).run_flags(&["--efa"]);
    run_apart(side(0), side(1));
}

/// Two hosts with only IPv4. Linux drops IPv6 addresses with a small MTU or a link that is down,
/// so a case that changes those would get more events with both.
pub fn ipv4(program: &str, case: &str) {
    let Some(network) = network_of(Family::Ipv4) else { return };
    network.run_case(program, case);
}

pub fn ipv6(program: &str, case: &str) {
    let Some(network) = network_of(Family::Ipv6) else { return };
    network.run_case(program, case);
}

fn network_of(family: Family) -> Option<Network> {
    Network::new().inspect(|network| network.keep_only(family))
}

/// Two hosts, over each family. Every packet must have the values that `two_hosts.c` sets.
pub fn dscp_and_hop_limit(program: &str, case: &str) {
    for network in [Family::Ipv4, Family::Ipv6].into_iter().filter_map(network_of) {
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
}

/// Two hosts, on a wire that loses packets.
pub fn lossy(program: &str, case: &str) {
    with_loss(program, case, &[]);
}

pub fn efa_lossy(program: &str, case: &str) {
    with_loss(program, case, &["--efa"]);
}

fn with_loss(program: &str, case: &str, flags: &[&str]) {
    let Some(network) = Network::new() else { return };
    network.lose(LOSS_PERCENT);
    let side = |index: usize| {
        network.hosts[index].side(program, case).run_flags(flags).env("ACK_TIMEOUT", "14")
    };
    wait_until("a run has lost packets", || {
        run_apart(side(0), side(1));
        network.lost_packets() > 0
    });
}

/// Two hosts, of which the first sends at 100 Mbit/s through a short queue.
pub fn bottleneck(program: &str, case: &str) {
    let Some(network) = Network::new() else { return };
    network.hosts[0].configure(&format!(
        "tc qdisc add dev {INTERFACE} root tbf rate 100mbit burst 70k limit 150k"
    ));
    network.run_case(program, case);
}

/// Never under a memory checker, which would replace the program's hooks.
pub fn own_libc_hooks(program: &str, case: &str) {
    let Some(sandbox) = Sandbox::isolated(&["--adopt=never", "--wire", "--addr=127.0.0.1"]) else {
        return;
    };
    sandbox.run(sandbox.compile(program, LIBRARIES)).arg(case).succeeds();
}

/// With `loading/interposer.c` preloaded after our library.
pub fn beside_other_hooks(program: &str, case: &str) {
    let sandbox = Sandbox::with_flags(&["--adopt=always"]);
    let interposer = sandbox.compile("loading/interposer", &["-shared", "-fPIC"]);
    let after_ours = r#"LD_PRELOAD="$LD_PRELOAD:$0" exec "$@""#;
    let command = sandbox.run("sh").args(["-c", after_ours]).arg(interposer);
    command.arg(sandbox.compile(program, &["-fPIC"])).arg(case).succeeds();
}

/// Root may lock any amount, which nobody else usually may.
pub fn leave_to_lock(program: &str, case: &str) {
    as_own_user(program, case, &["--adopt=always"]);
}

pub fn leave_to_lock_in_each_mode(program: &str, case: &str) {
    for flags in MODES.into_iter().filter_map(|(mode, _)| flags_of(mode)) {
        as_own_user(program, case, flags);
    }
}

fn as_own_user(program: &str, case: &str, flags: &[&str]) {
    let sandbox = Sandbox::with_flags(flags);
    let command = sandbox.run(sandbox.compile(program, &[])).arg(case).keep_user();
    command.env("SOFTHCA_RUNTIME_DIR", sandbox.dir().join("own")).output().success_or_skip();
}

/// Built against the newest rdma-core, and run on it in each way of moving data.
pub fn newest_rdma_core(program: &str, case: &str) {
    let prefix = cache_dir().with_file_name("rdma-core/65");
    if !prefix.exists() {
        return skip("rdma-core 65 is missing: run scripts/get-rdma-core");
    }
    let include = format!("-I{}/include", prefix.display());
    let library = prefix.join("lib/libibverbs.so.1");
    for flags in MODES.into_iter().filter_map(|(mode, _)| flags_of(mode)) {
        let sandbox = Sandbox::with_flags(flags);
        let program = sandbox.compile(program, &[&include, library.to_str().unwrap()]);
        // The program looks for libraries beside itself first.
        sandbox.stage(&library, "libibverbs.so.1");
        sandbox.run(program).arg(case).succeeds();
    }
}

/// In root's own fabric.
pub fn as_root(program: &str, case: &str) {
    let Some(sandbox) = crate::users::sandbox() else { return };
    crate::users::as_root(&sandbox, sandbox.compile(program, LIBRARIES)).arg(case).succeeds();
}
