//! `softhca status` shows what programs have made and done, and disturbs nothing.

use crate::harness::{Process, Sandbox, is_alive, wait_until};
use serde_json::{Value, json};

/// A case of `tests/c/status.c` that has set its scene.
struct Scene<'a> {
    sandbox: &'a Sandbox,
    process: Process<'a>,
}

impl<'a> Scene<'a> {
    fn new(sandbox: &'a Sandbox, case: &str) -> Self {
        let process = sandbox.run(sandbox.compile("status", &["-lsofthca"])).arg(case).spawn();
        process.wait_until("the scene is set", |process| process.stdout().ends_with("ready\n"));
        Scene { sandbox, process }
    }

    /// The names and numbers that it has printed.
    fn numbers(&self) -> Vec<(String, u32)> {
        let parse = |(name, number): (&str, &str)| (name.into(), number.parse().unwrap());
        self.process.stdout().lines().filter_map(|line| line.rsplit_once(' ')).map(parse).collect()
    }

    fn number(&self, name: &str) -> u32 {
        self.numbers().iter().find(|found| found.0 == name).unwrap().1
    }

    /// Its first process's part of the report.
    fn own(&self) -> Value {
        find(&report(self.sandbox)["processes"], "pid", self.process.pid())
    }
}

fn text(sandbox: &Sandbox) -> String {
    sandbox.command("softhca").arg("status").succeeds().stdout
}

pub fn report(sandbox: &Sandbox) -> Value {
    report_with(sandbox, &[])
}

pub fn report_with(sandbox: &Sandbox, flags: &[&str]) -> Value {
    let output = sandbox.command("softhca").args(["status", "--json"]).args(flags).succeeds();
    serde_json::from_str(&output.stdout).unwrap()
}

#[track_caller]
fn find(list: &Value, field: &str, wanted: u32) -> Value {
    let found = list.as_array().unwrap().iter().find(|item| item[field] == wanted);
    found.unwrap_or_else(|| panic!("no {field} {wanted} in {list}")).clone()
}

pub fn signal(pid: u32, signal: i32) {
    // SAFETY: kill touches no memory.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

fn check_connection(flags: &[&str]) {
    let sandbox = Sandbox::with_flags(flags);
    let scene = Scene::new(&sandbox, "connection");
    let [qpn, peer, peer_pid] = ["qpn", "peer", "peer_pid"].map(|name| scene.number(name));
    wait_until("a SEND is refused", || report(&sandbox)["counters"]["rnr_naks"] != 0);

    // A stopped process shows as much as a running one.
    scene.process.signal(libc::SIGSTOP);
    wait_until("it has stopped", || scene.own()["state"] == "stopped");
    let qps = scene.own()["qps"].take();
    let wanted = json!({
        "qpn": qpn, "device": "softhca0", "type": "RC", "state": "RTS",
        "peer": { "qpn": peer, "pid": peer_pid, "address": null },
        "sends": { "waiting": 2, "depth": 16 }, "sends_packets": flags == ["--wire"],
        "receives": { "waiting": 4, "depth": 16 }, "srq": false, "bytes": 5100,
    });
    assert_eq!(find(&qps, "qpn", qpn), wanted);
    let shared = find(&qps, "qpn", scene.number("shared"));
    let seen = [&shared["state"], &shared["peer"], &shared["srq"], &shared["receives"]["waiting"]];
    assert_eq!(json!(seen), json!(["INIT", null, true, 1]));
    assert_eq!(qps.as_array().unwrap().len(), 2);

    let words = text(&sandbox).split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains(&format!("{qpn:#08x} softhca0 RC RTS {peer:#08x} in {peer_pid} 2/16")));
    assert!(words.contains("processes 2 "), "{words}");

    // The bytes of the dead still count.
    assert_eq!(report(&sandbox)["counters"]["bytes"], 5107);
    signal(peer_pid, libc::SIGKILL);
    wait_until("the peer has left", || text(&sandbox).contains("\nprocesses 1\n"));
    assert!(text(&sandbox).contains(&format!("{peer:#08x} (missing)")));
    assert_eq!(report(&sandbox)["counters"]["bytes"], 5107);
}

#[test]
fn shows_a_local_connection() {
    check_connection(&[]);
}

#[test]
fn shows_a_connection_by_packets() {
    check_connection(&["--wire"]);
}

#[test]
fn shows_xrc_objects() {
    let sandbox = Sandbox::new();
    let scene = Scene::new(&sandbox, "xrc");
    let qps = scene.own()["qps"].take();
    let [qp, srq] = ["qpn", "srq"].map(|name| find(&qps, "qpn", scene.number(name)));
    let seen = json!([qp["type"], qp["state"], qp["peer"]["qpn"], srq["type"], srq["receives"]]);
    let receives = json!({ "waiting": 1, "depth": 64 });
    assert_eq!(seen, json!(["XRC_RECV", "RTS", scene.number("peer"), "XRC_SRQ", receives]));
    assert_eq!(qps.as_array().unwrap().len(), 2);
}

#[test]
fn says_how_each_region_is_reached_and_why() {
    let sandbox = Sandbox::with_flags(&["--adopt=always"]);
    let scene = Scene::new(&sandbox, "regions");
    let (text, regions) = (text(&sandbox), scene.numbers());
    for (way, key) in &regions {
        let line = text.lines().find(|line| line.starts_with(&format!("  {key:#010x}")));
        assert!(line.is_some_and(|line| line.ends_with(way)), "{key:#x} is not {way}:\n{text}");
    }
    assert_eq!(scene.own()["regions"].as_array().unwrap().len(), regions.len());
}

#[test]
fn names_the_flag_that_decides_the_way() {
    for (flag, way) in [("--adopt=never", "copied"), ("--wire", "packets")] {
        let sandbox = Sandbox::with_flags(&[flag]);
        let region = Scene::new(&sandbox, "xrc").own()["regions"][0].take();
        assert_eq!(json!([region["way"], region["reason"]]), json!([way, flag]));
    }
}

#[test]
fn counts_dropped_messages() {
    for flags in [&[][..], &["--wire"]] {
        let sandbox = Sandbox::with_flags(flags);
        let _scene = Scene::new(&sandbox, "drops");
        wait_until("six are dropped", || report(&sandbox)["counters"]["dropped"] == 6);
    }
}

#[test]
fn escapes_names() {
    let sandbox = Sandbox::new();
    let (scene, escaped) = (Scene::new(&sandbox, "odd_name"), r#"a\x1b[2J\"\n\\\x9bz"#);
    assert_eq!(scene.own()["name"], escaped);
    assert!(text(&sandbox).contains(&format!("\"{escaped}\" running\n")));
}

#[test]
fn starts_no_service() {
    let sandbox = Sandbox::new();
    assert_eq!(text(&sandbox), "nothing is running in fabric default\n");
    assert_eq!(report(&sandbox)["running"], false);
    let refused = sandbox.command("softhca").args(["port", "down"]).output();
    refused.exits_with(125).stderr_has("nothing is running in fabric default");
    assert_eq!(sandbox.runtime_dir().read_dir().unwrap().count(), 0);
}

#[test]
fn points_to_the_fabrics_that_are_running() {
    let sandbox = Sandbox::with_flags(&["--fabric=other"]);
    let _scene = Scene::new(&sandbox, "odd_name");
    assert!(text(&sandbox).ends_with("\n  --fabric other\n"), "{}", text(&sandbox));
}

#[test]
fn gives_up_on_a_stopped_service() {
    let sandbox = Sandbox::new();
    let _scene = Scene::new(&sandbox, "odd_name");
    signal(sandbox.services()[0], libc::SIGSTOP);
    sandbox.command("softhca").arg("status").output().exits_with(125).stderr_has("does not answer");
}

#[test]
fn watching_follows_the_fabric_and_lets_it_end() {
    let sandbox = Sandbox::new();
    let watcher = sandbox.command("softhca").args(["status", "--watch", "--json"]).spawn();
    let has_seen = |text| watcher.wait_until(text, |watcher| watcher.stdout().contains(text));
    has_seen(r#""running":false"#);
    let scene = Scene::new(&sandbox, "odd_name");
    has_seen(r#""state":"running""#);
    let service = sandbox.services()[0];
    drop(scene);
    watcher.wait_until("the service exits", |_| !is_alive(service));
}
