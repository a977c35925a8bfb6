//! Programs that use the connection manager, and RDMA middleware, run unmodified: on the default
//! device, and between two hosts. docs/programs.md has the same command lines.

use std::fs;
use std::time::Duration;

use crate::harness::{IPV4, IPV6, Network, Output, Port, Sandbox, both_succeed, with_guest};

/// Most of these programs spin, and slow down a lot on a busy machine.
const RUN_TIME: Duration = Duration::from_secs(90);

/// The server's host and the client's, which may be the same. The server has `IPV4[0]`.
#[derive(Clone, Copy)]
struct Hosts<'a> {
    server: &'a Sandbox,
    client: &'a Sandbox,
    client_address: &'a str,
}

impl Hosts<'_> {
    /// Runs two command lines, in which HOST, HOST6 and PORT stand for the server's.
    #[track_caller]
    fn run(self, server: &str, client: &str) -> (Output, Output) {
        let port = Port::reserve();
        let fill = |line: &str| {
            let line = line.replace("PORT", &port.number.to_string());
            line.replace("HOST6", IPV6[0]).replace("HOST", IPV4[0])
        };
        let server = self.server.run_line(&fill(server)).timeout(RUN_TIME).spawn();
        server.wait_until("the server listens", |server| {
            self.server.has_cm_listener(port.number) || port.is_listening(server)
        });
        both_succeed(server, self.client.run_line(&fill(client)).timeout(RUN_TIME).spawn())
    }
}

/// Declares each test twice. A test is a function of `Hosts`, or else the arguments common to both
/// sides, those that each side adds, and what the client must print.
macro_rules! in_both_places {
    ($($name:ident $(= $common:literal, $server:literal, $client:literal => $text:literal)?;)+) => {
        $(
            $(fn $name(hosts: Hosts) {
                let (_, client) =
                    hosts.run(concat!($common, " ", $server), concat!($common, " ", $client));
                client.stdout_has($text);
            })?

            mod $name {
                use super::*;

                #[test]
                fn on_the_default_device() {
                    let Some(host) = Sandbox::lone_host(&[]) else { return };
                    $name(Hosts { server: &host, client: &host, client_address: IPV4[0] });
                }

                #[test]
                fn between_hosts() {
                    let Some(Network { hosts: [server, client] }) = &Network::new() else { return };
                    $name(Hosts { server, client, client_address: IPV4[1] });
                }
            }
        )+
    };
}

in_both_places! {
    rping = "rping -p PORT -C 10 -V -v", "-s", "-c -a HOST" => "rdma-ping-9";
    rping_ipv6 = "rping -p PORT -C 10 -V -v -a HOST6", "-s", "-c" => "rdma-ping-9";
    rping_own_qp = "rping -p PORT -C 10 -V -v -q", "-s", "-c -a HOST" => "rdma-ping-9";
    ucmatose = "ucmatose -p PORT -c 8 -m -t 32 -a 14", "", "-s HOST" => "return status 0";
    rstream = "rstream -p PORT -T v -T b -S 100000 -C 4 -I 4", "", "-s HOST" => "custom";
    send_bw = "ib_send_bw -p PORT -R -F -n 200", "", "HOST" => "65536";
    send_lat_ud = "ib_send_lat -p PORT -R -F -n 20 -c UD", "", "HOST" => "t_typical";
    write_lat = "ib_write_lat -p PORT -R -F -n 20", "", "HOST" => "t_typical";
    read_bw = "ib_read_bw -p PORT -R -F -n 200", "", "HOST" => "65536";
    libfabric_msg = "fi_pingpong -p verbs -e msg -c -I 5", "-B PORT", "-P PORT HOST" => "1m";
    libfabric_dgram = "fi_pingpong -p verbs -e dgram -c -I 5", "-B PORT", "-P PORT HOST" => "1k";
    libfabric_rxm = "env FI_OFI_RXM_CM_PROGRESS_INTERVAL=1000000 fi_pingpong -p verbs;ofi_rxm -e rdm -c -I 5", "-B PORT", "-P PORT HOST" => "1m";
    ucx_rc = "ucx_perftest -p PORT -x rc_verbs -d softhca0:1", "", "-t am_lat -n 50 -w 5 HOST" => "Final:";
    ucx_ud = "ucx_perftest -p PORT -x ud_verbs -d softhca0:1", "", "-t am_lat -n 50 -w 5 HOST" => "Final:";
    ucx_tags;
    udaddy;
    rdma_server;
    mckey;
    qperf;
    fio;
    open_mpi;
}

#[test]
fn middleware_gets_no_false_alarm() {
    let Some(host) = Sandbox::lone_host(&["--check=fatal"]) else { return };
    for test in [
        write_lat,
        read_bw,
        libfabric_msg,
        libfabric_dgram,
        libfabric_rxm,
        ucx_rc,
        ucx_ud,
        ucx_tags,
    ] {
        test(Hosts { server: &host, client: &host, client_address: IPV4[0] });
    }
}

fn ucx_tags(hosts: Hosts) {
    // rc_verbs makes its connections over ud_verbs.
    for transports in ["rc_verbs,ud_verbs", "ud_verbs"] {
        let line = format!("env UCX_TLS={transports} UCX_NET_DEVICES=softhca0:1 ucx_perftest");
        let client = format!("{line} -p PORT -t tag_bw -s 300000 -n 20 -w 2 HOST");
        hosts.run(&format!("{line} -p PORT"), &client).1.stdout_has("Final:");
    }
}

/// udaddy has no option for its port.
fn udaddy(hosts: Hosts) {
    let server = hosts.server.run_line("udaddy -c 4").spawn();
    server.wait_until("it listens", |_| hosts.server.has_cm_listener(7174));
    let client = hosts.client.run_line("udaddy -c 4 -s").arg(IPV4[0]).spawn();
    both_succeed(server, client).1.stdout_has("return status 0");
}

fn rdma_server(hosts: Hosts) {
    let (server, client) = hosts.run("rdma_server -p PORT", "rdma_client -p PORT -s HOST");
    server.stdout_has("end 0");
    client.stdout_has("end 0");
}

fn mckey(hosts: Hosts) {
    let line = "stdbuf -oL mckey -m 239.1.2.3 -b";
    let receiver = hosts.server.run_line(line).arg(IPV4[0]).spawn();
    receiver.wait_until("it has joined", |receiver| receiver.stdout().contains("joined"));
    let sender = hosts.client.run_line(line).args([hosts.client_address, "-s"]).spawn();
    both_succeed(receiver, sender).0.stdout_has("return status 0");
}

fn qperf(hosts: Hosts) {
    let mut tests = "-cm1 rc_lat".to_owned();
    // Without the connection manager, qperf knows only LIDs, which do not cross a network.
    if hosts.client_address == IPV4[0] {
        tests += " --use_cm 0 rc_bw ud_lat";
    }
    let client = format!("qperf -lp PORT HOST -t 1 -to 60 {tests} quit");
    let (_, client) = hosts.run("qperf -lp PORT", &client);
    let results = client.stdout.lines().filter(|line| line.contains(" = "));
    assert_eq!(
        results.count(),
        tests.split(' ').filter(|word| word.get(2..3) == Some("_")).count()
    );
}

fn fio(hosts: Hosts) {
    let common = "fio --name=job --ioengine=rdma --port=PORT --bs=64k --size=1m";
    // The sender does not retry, so the server posts a receive for every block at once.
    let server = format!("{common} --rw=read --iodepth=16");
    for verb in ["write", "send"] {
        let client = format!("{common} --rw=write --hostname=HOST --verb={verb}");
        hosts.run(&server, &client).1.stdout_has("err= 0").stdout_has("io=1024KiB");
    }
}

/// Stands in for ssh: leaves the command for the test to run on the other host.
const REMOTE_SHELL: &str = "shift; echo \"$*\" >draft; mv draft remote; exec sleep 90";

fn open_mpi(hosts: Hosts) {
    let flags =
        hosts.server.command("pkg-config").args(["--cflags", "--libs", "ompi-c"]).succeeds();
    let flags: Vec<_> = flags.stdout.split_whitespace().collect();
    let program = hosts.server.compile("mpi_all_reduce", &flags);
    let (shell, remote) = (hosts.server.dir().join("shell"), hosts.server.dir().join("remote"));
    fs::write(&shell, format!("#!/bin/sh\n{REMOTE_SHELL}\n")).unwrap();
    let shell = hosts.server.stage(&shell, "remote-shell");

    let apart = hosts.client_address != IPV4[0];
    let places = if apart { format!("{}:2,{}:2", IPV4[0], IPV4[1]) } else { "localhost:4".into() };
    let mpirun = (hosts.server.run_line(
        "mpirun -n 4 --bind-to none --mca mpi_yield_when_idle 1 --mca btl self --mca osc ucx \
         --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any \
         -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_NET_DEVICES=softhca0:1",
    ))
    .args(["--host", &places, "--mca", "plm_rsh_agent"])
    .args([shell, program])
    .env("HOME", hosts.server.dir())
    .env("TMPDIR", hosts.server.dir())
    .timeout(RUN_TIME)
    .spawn();
    let _daemon = apart.then(|| {
        mpirun.wait_until("it starts its daemon", |_| remote.exists());
        let daemon = hosts.client.run("sh").arg(&remote).timeout(RUN_TIME);
        daemon.env("HOME", hosts.client.dir()).env("TMPDIR", hosts.client.dir()).spawn()
    });
    let output = mpirun.wait().success();
    assert_eq!(output.stdout.matches("of 4 has the right sums").count(), 4, "{output}");
}

/// One guest serves them all, since it takes a while to boot.
#[test]
fn with_soft_roce() {
    let programs = [
        ("rping -p 7174 -C 10 -V -s", "rping -p 7174 -C 10 -V -c -a HOST"),
        ("rping -p 7174 -C 10 -V -s -a HOST6", "rping -p 7174 -C 10 -V -c -a HOST6"),
        ("udaddy", "udaddy -s HOST"),
    ];
    with_guest(|guest| {
        for (server, client) in programs {
            let at = |line: &str, i: usize| line.replace("HOST6", IPV6[i]).replace("HOST", IPV4[i]);
            // This way first: with no link-local address, the guest cannot find a new neighbour.
            let theirs = guest.run_line(&at(server, 1)).spawn();
            let listening = "until rdma res show cm_id | grep -q LISTEN; do sleep 0.05; done";
            guest.run("sh").args(["-c", listening]).succeeds();
            both_succeed(theirs, guest.host.run_line(&at(client, 1)).spawn());

            let ours = guest.host.run_line(&at(server, 0)).spawn();
            ours.wait_until("it listens", |_| guest.host.has_cm_listener(7174));
            both_succeed(ours, guest.run_line(&at(client, 0)).spawn());
        }
        let refused = guest.host.run_line("rping -c -a").arg(IPV4[1]).output();
        refused.stderr_has("RDMA_CM_EVENT_REJECTED, error 8");
        let refused = guest.run_line("rping -c -a").arg(IPV4[0]).output();
        refused.stdout_has("RDMA_CM_EVENT_REJECTED, error 8");
    });
}
