//! `softhca vhost-user`, with the provider as its front end and as a guest's driver.

use crate::harness::{
    FRONT_END, Guest, INTERFACE, IPV4, LIBRARIES, Port, Process, Sandbox, check_reports, is_alive,
    run_pair, run_pair_at, wait_until, with_virtio_guest,
};
use crate::status::{report, report_with, signal};
use std::fs;
use std::time::Duration;

/// With the bytes that each moves at least.
const PROGRAMS: [(&str, u64); 7] = [
    ("ib_write_bw -F -n 300", 300 << 16),
    ("ib_read_lat -F -n 50 -s 1000", 50_000),
    ("ib_send_bw -F -e -n 600 -s 4096", 600 << 12),
    ("ib_atomic_bw -F -n 300", 300 * 8),
    ("ibv_ud_pingpong -c -g 0 -n 50", 100 << 10),
    ("ibv_uc_pingpong -c -g 0 -n 50", 100 << 12),
    ("ibv_rc_pingpong -c -e -N -g 0 -n 50 -s 20001", 100 * 20_001),
];

fn counter(sandbox: &Sandbox, name: &str) -> u64 {
    report(sandbox)["counters"][name].as_u64().unwrap()
}

/// The process that serves the one front end.
fn server_of(sandbox: &Sandbox) -> u32 {
    report(sandbox)["processes"][0]["pid"].as_u64().unwrap() as u32
}

fn front_end<'a>(sandbox: &'a Sandbox, case: &str) -> Process<'a> {
    let command = sandbox.run(sandbox.compile("virtio", LIBRARIES)).run_flags(FRONT_END);
    let process = command.arg(case).spawn();
    process.wait_until("it is ready", |process| process.stdout() == "ready\n");
    process
}

#[test]
fn stock_programs_run_against_an_ordinary_peer() {
    let sandbox = Sandbox::new();
    let _back_end = sandbox.back_end(&[]);
    for (line, bytes) in PROGRAMS {
        let (ordinary, front) =
            (sandbox.run_line(line), sandbox.run_line(line).run_flags(FRONT_END));
        for (server, client) in [(ordinary.clone(), front.clone()), (front, ordinary)] {
            let before = counter(&sandbox, "bytes");
            check_reports(run_pair(server, client));
            assert!(counter(&sandbox, "bytes") >= before + bytes, "{line}");
        }
    }
    assert_eq!(counter(&sandbox, "packets_sent"), 0);
    wait_until("the guests have left", || report(&sandbox)["processes"][0].is_null());
}

#[test]
fn a_guest_reaches_the_wire_with_the_back_ends_address_and_faults() {
    let Some(sandbox) = Sandbox::isolated(&[]) else { return };
    let _back_end = sandbox.back_end(&["--addr=127.0.0.2", "--fault=drop=0.05"]);
    let line = "ibv_rc_pingpong -c -g 0 -n 100 -s 9000";
    let remote = sandbox.run_line(line).run_flags(&["--addr=127.0.0.3"]);
    let (server, client) = run_pair(remote, sandbox.run_line(line).run_flags(FRONT_END));
    let own = client.stdout.lines().find(|line| line.contains("local address"));
    assert!(own.unwrap().ends_with("::ffff:127.0.0.2"), "{client}");
    check_reports((server, client));
    let status = sandbox.command("softhca").args(["status", "--addr=127.0.0.2"]).succeeds();
    assert!(!status.stdout.contains("retransmits 0\n"), "{status}");
}

#[test]
fn the_back_end_explains_failed_work_and_the_program_refused_calls() {
    let sandbox = Sandbox::new();
    let back_end = sandbox.back_end(&["--fault=wr=3:REM_ACCESS_ERR"]);
    let line = "ibv_rc_pingpong -g 0 -n 3";
    let front = || sandbox.run_line(line).run_flags(FRONT_END);
    let port = Port::reserve();
    let server = sandbox.run_line(line).args(["-p", &port.number.to_string()]).spawn();
    server.wait_until("it listens", |server| port.is_listening(server));
    let client = front().args(["-p", &port.number.to_string(), "127.0.0.1"]).output();
    client.exits_with(1).stderr_has("remote access error");
    assert!(back_end.stderr().contains("IBV_WC_REM_ACCESS_ERR"), "{}", back_end.stderr());

    let refused = front().run_flags(&["--log=info"]).args(["-r", "1000000"]).output();
    refused.stderr_has("ibv_create_cq failed with EINVAL: cqe is 1000001, and must be 1 to");
}

#[test]
fn an_idle_back_end_sleeps_and_a_killed_guest_leaves_nothing() {
    let sandbox = Sandbox::new();
    let _back_end = sandbox.back_end(&[]);
    let guest = front_end(&sandbox, "idles_until_it_is_killed");
    let server = server_of(&sandbox);
    let regions = report(&sandbox)["processes"][0]["regions"].to_string();
    assert!(regions.contains("a guest's memory") && regions.contains("mapped"), "{regions}");

    let activity = || -> Vec<_> {
        let tasks = fs::read_dir(format!("/proc/{server}/task")).unwrap().flatten();
        let lines = |status: String| -> String {
            status
                .lines()
                .filter(|line| line.contains("ctxt_sw") || line.contains("State"))
                .collect()
        };
        tasks.map(|task| lines(fs::read_to_string(task.path().join("status")).unwrap())).collect()
    };
    wait_until("no thread of it runs or wakes", || {
        let before = activity();
        std::thread::sleep(Duration::from_millis(500));
        before == activity() && before.iter().all(|thread| thread.contains("sleeping"))
    });

    guest.signal(libc::SIGKILL);
    wait_until("its back end has gone", || !is_alive(server));
    wait_until("it has left the fabric", || report(&sandbox)["processes"][0].is_null());
}

#[test]
fn a_front_end_hears_of_its_back_ends_death() {
    let sandbox = Sandbox::new();
    let _back_end = sandbox.back_end(&[]);
    let guest = front_end(&sandbox, "fails_with_its_back_end");
    signal(server_of(&sandbox), libc::SIGKILL);
    guest.wait().success().stderr_has("its back end has gone");
}

#[test]
fn the_listener_takes_its_socket_and_its_back_ends_with_it() {
    let sandbox = Sandbox::new();
    let (back_end, socket) = (sandbox.back_end(&[]), sandbox.dir().join("rdma.sock"));
    let another = || sandbox.command("softhca").args(["vhost-user", "--socket=rdma.sock"]);
    another().output().exits_with(125).stderr_has("another program is listening");
    let _guest = front_end(&sandbox, "idles_until_it_is_killed");
    let server = server_of(&sandbox);
    back_end.signal(libc::SIGTERM);
    back_end.wait().success();
    assert!(!socket.exists());
    wait_until("its back end has gone", || !is_alive(server));

    // A socket that is left over is replaced, and any other file is kept.
    let killed = sandbox.back_end(&[]);
    killed.signal(libc::SIGKILL);
    killed.wait();
    let orphan = sandbox.run("ibv_devinfo").run_flags(FRONT_END).output();
    orphan.stderr_has("cannot use the virtio device at").stderr_has("Connection refused");
    drop(sandbox.back_end(&[]));
    let _ = fs::remove_file(&socket);
    fs::write(&socket, "kept").unwrap();
    another().output().exits_with(125).stderr_has("it exists, and is not a socket");
}

#[test]
fn flags_in_the_wrong_place_are_refused() {
    let sandbox = Sandbox::new();
    let refuses = |flags: &[&str], why: &str| {
        sandbox.run("true").run_flags(flags).output().exits_with(125).stderr_has(why);
    };
    refuses(FRONT_END, "rdma.sock is no socket; start `softhca vhost-user");
    refuses(&["--pci= FF:1F.7 "], "PCI function 0000:ff:1f.7: there is no such function");
    let _back_end = sandbox.back_end(&[]);
    for flag in ["--wire", "--addr=127.0.0.2", "--fault=drop=0.1", "--efa"] {
        refuses(&[FRONT_END[0], flag], "the back end carries the traffic");
    }
    let late = sandbox.run_line("env SOFTHCA_VHOST_USER=rdma.sock ibv_devinfo").output();
    late.stderr_has("it must be chosen before `softhca run`");
    refuses(&[FRONT_END[0], "--expect-traffic"], "the back end has the counters");
}

/// One test, because each would have to boot a guest.
#[test]
fn a_guest_under_qemu_reaches_the_host_and_the_wire() {
    with_virtio_guest(|guest| {
        let prefix = "/mnt/bin/softhca run --pci 00:05.0 --";
        let inside = |line: &str| guest.run_line(&format!("{prefix} {line} -d softhca0"));
        let status = || report_with(guest.host, &["--netdev", INTERFACE]);
        let packets = || status()["counters"]["packets_sent"].as_u64().unwrap();
        let on_host = |line: &str| guest.host.run_line(line);
        for line in [PROGRAMS[6].0, PROGRAMS[4].0, "ib_atomic_bw -F -n 20"] {
            check_reports(run_pair_at(on_host(line), inside(line), IPV4[0]));
        }

        // perftest checks nothing, but can keep its buffer in a file. A READ takes the server's
        // second half into the client's first, and a WRITE does the reverse.
        let sum = |half: usize, file: &str| {
            format!("tail -c +{} {file} | head -c 1M | md5sum", 1 + (half << 20))
        };
        let fill = |file: &str| format!("head -c 2M /dev/urandom >{file}");
        let shells = |theirs: String, ours: String| {
            let theirs = guest.run("sh").args(["-c", &theirs]).succeeds().stdout;
            (theirs, guest.host.command("sh").args(["-c", &ours]).succeeds().stdout)
        };
        for program in ["ib_write_bw", "ib_read_bw"] {
            shells(fill("/tmp/buffer"), fill("buffer"));
            let line = |file| format!("{program} -F -n 5 -s 1048576 --mmap={file}");
            check_reports(run_pair_at(
                on_host(&line("buffer")),
                inside(&line("/tmp/buffer")),
                IPV4[0],
            ));
            let (theirs, ours) = shells(sum(0, "/tmp/buffer"), sum(1, "buffer"));
            assert_eq!(theirs, ours, "{program}");
        }
        assert_eq!(packets(), 0);

        // A process that is killed resets the device, and the next can have it.
        let members = || status()["processes"].to_string();
        let holder = format!("{prefix} ibv_rc_pingpong -d softhca0 >/dev/null 2>&1 & echo $!");
        let holder = guest.run("sh").args(["-c", &holder]).succeeds().stdout;
        wait_until("it has a region", || members().contains("a guest's memory"));
        inside("ibv_devinfo").output().stdout_has("another process is using it");
        guest.run("sh").args(["-c", &format!("kill -9 {}", holder.trim())]).succeeds();
        wait_until("its region has gone", || !members().contains("a guest's memory"));

        // Through the back end and the host's interface, to the guest's own Soft-RoCE.
        let line = "ibv_rc_pingpong -c -e -n 10 -g";
        let soft_roce = guest.run_line(&format!("{line} {} -d rxe0", Guest::GIDS[0]));
        check_reports(guest.serve(soft_roce, inside(&format!("{line} 0"))));
        assert!(packets() > 0);
    });
}
