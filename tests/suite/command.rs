//! `softhca run` and `softhca env`: exit status, signals, environment and usage.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;

use crate::harness::{Cmd, Network, Sandbox, skip};

const USAGE_ERROR: i32 = 2;
const OWN_FAILURE: i32 = 125;

fn shell<'a>(sandbox: &'a Sandbox, script: &str) -> Cmd<'a> {
    sandbox.command("sh").args(["-c", script])
}

#[test]
fn help_and_version() {
    let sandbox = Sandbox::new();
    let softhca = |args: &[&str]| sandbox.command("softhca").args(args).succeeds();
    softhca(&["--help"]).stdout_has("run").stdout_has("env");
    softhca(&["run", "--help"]).stdout_has("--fabric").stdout_has("--adopt");
    softhca(&["--version"]).stdout_has(env!("CARGO_PKG_VERSION"));
    assert_eq!(sandbox.services(), [0u32; 0]);
}

#[test]
fn bad_usage_names_the_mistake() {
    let sandbox = Sandbox::new();
    for (line, word) in [
        ("", "Usage"),
        ("walk", "walk"),
        ("run", "COMMAND"),
        ("run --frobnicate -- true", "--frobnicate"),
        ("run --adopt=often -- true", "never"),
        ("run --fabric=../up -- true", "../up"),
        ("run --fabric= -- true", "--fabric"),
        ("env extra", "extra"),
    ] {
        let softhca = sandbox.command("softhca").args(line.split_whitespace());
        let output = softhca.output().exits_with(USAGE_ERROR).stderr_has(word);
        assert!(output.stdout.is_empty(), "{output}");
    }
    let softhca = sandbox.run("true").env("SOFTHCA_ADOPT", "maybe");
    softhca.output().exits_with(USAGE_ERROR).stderr_has("maybe");
    assert_eq!(sandbox.services(), [0u32; 0]);
}

#[test]
fn exit_status_is_the_commands() {
    let sandbox = Sandbox::new();
    for code in [0, 1, 42, 255] {
        let exit = sandbox.run("sh").args(["-c", &format!("exit {code}")]);
        let output = exit.output().exits_with(code);
        assert_eq!(output.stdout + &output.stderr, "");
    }
}

#[test]
fn command_that_cannot_run_fails_as_in_a_shell() {
    let sandbox = Sandbox::new();
    for (program, code) in [("no-such-program", 127), ("/etc/passwd", 126)] {
        let output = sandbox.run(program).output();
        output.exits_with(code).stderr_has(program);
    }
}

#[test]
fn command_replaces_softhca_and_gets_its_signals() {
    let sandbox = Sandbox::new();
    let script = "echo $$; exec sleep 100";
    let sleeper = sandbox.run("sh").args(["-c", script]).spawn();
    sleeper.wait_until("it starts", |sleeper| sleeper.stdout().ends_with('\n'));
    assert_eq!(sleeper.stdout().trim(), sleeper.pid().to_string());
    sleeper.signal(libc::SIGTERM);
    assert_eq!(sleeper.wait().status.signal(), Some(libc::SIGTERM));
}

#[test]
fn command_inherits_what_it_would_without_softhca() {
    let sandbox = Sandbox::new();
    for set_up in [":", "trap '' PIPE HUP; umask 027; exec 7</dev/null"] {
        for probe in [
            "grep -E '^(Sig(Blk|Ign)|Umask)' /proc/self/status",
            "ls /proc/self/fd",
            "cat /proc/self/limits",
            "pwd",
        ] {
            let [plain, wrapped] = ["env", "softhca run --"]
                .map(|prefix| shell(&sandbox, &format!("{set_up}; {prefix} {probe}")).succeeds());
            assert_eq!(wrapped.stdout, plain.stdout, "{wrapped}");
        }
    }
}

#[test]
fn arguments_and_input_pass_through() {
    let sandbox = Sandbox::new();
    let printf = sandbox.run("printf").args(["[%s]", "", "a b", "--help", "--"]);
    assert_eq!(printf.succeeds().stdout, "[][a b][--help][--]");
    let cat = shell(&sandbox, "echo text | softhca run cat -n");
    cat.succeeds().stdout_has("1\ttext");
}

#[test]
fn callers_preloads_are_kept_and_nesting_adds_nothing() {
    let sandbox = Sandbox::new();
    let [once, twice] = ["softhca run --", "softhca run -- softhca run --"].map(|prefix| {
        let script = format!("LD_PRELOAD=libm.so.6 {prefix} printenv LD_PRELOAD RDMAV_DRIVERS");
        shell(&sandbox, &script).succeeds().stdout_has("libm.so.6:")
    });
    assert_eq!(once.stdout, twice.stdout);
}

#[test]
fn flags_outrank_variables() {
    let sandbox = Sandbox::new();
    let print = (sandbox.run("printenv"))
        .args(["SOFTHCA_FABRIC", "SOFTHCA_ADOPT"])
        .env("SOFTHCA_FABRIC", "red")
        .env("SOFTHCA_ADOPT", "never");
    assert_eq!(print.clone().succeeds().stdout, "red\nnever\n");
    let print = print.run_flags(&["--fabric", "blue", "--adopt=auto"]);
    assert_eq!(print.succeeds().stdout, "blue\nauto\n");
}

#[test]
fn env_output_works_in_a_shell() {
    let sandbox = Sandbox::new();
    shell(&sandbox, r#"eval "$(softhca env)" && ibv_devinfo"#)
        .env("SOFTHCA_RUNTIME_DIR", sandbox.dir().join("it's$odd"))
        .succeeds()
        .stdout_has("PORT_ACTIVE");
}

#[test]
fn runtime_folder_is_private_and_follows_xdg() {
    let sandbox = Sandbox::new();
    let xdg = sandbox.runtime_dir();
    (sandbox.run("ibv_devinfo"))
        .env_remove("SOFTHCA_RUNTIME_DIR")
        .env("XDG_RUNTIME_DIR", &xdg)
        .succeeds();
    let mode = fs::metadata(xdg.join("softhca")).unwrap().permissions();
    assert_eq!(mode.mode() & 0o777, 0o700);
}

/// The sandbox is mounted over /tmp, to keep clear of the user's real fabrics.
#[test]
fn works_with_an_empty_environment() {
    let sandbox = Sandbox::new();
    let with_own_tmp = |line: &str| {
        let script = format!("mount --bind . /tmp && {line}");
        let unshare = sandbox.command("unshare");
        unshare.args(["--map-root-user", "--mount", "sh", "-c", &script])
    };
    if !with_own_tmp("true").output().status.success() {
        return skip("user namespaces are not available");
    }
    with_own_tmp("env -i /tmp/bin/softhca run -- ibv_devinfo").succeeds().stdout_has("PORT_ACTIVE");
    // Not root's name, which is taken on a machine where root has run softhca.
    let user = fs::metadata(sandbox.dir()).unwrap().uid();
    assert!(sandbox.dir().join(format!("softhca-{user}")).is_dir());
    with_own_tmp("env -i unshare --map-root-user /tmp/bin/softhca run -- ibv_devinfo").succeeds();
    assert!(sandbox.dir().join("softhca-nested-0").is_dir());
    assert!(!sandbox.dir().join("softhca-0").exists());
}

#[test]
fn unusable_runtime_folder_is_named() {
    let sandbox = Sandbox::new();
    let open_to_all = sandbox.make_dir("open");
    fs::set_permissions(&open_to_all, Permissions::from_mode(0o777)).unwrap();
    let file = sandbox.dir().join("file");
    fs::write(&file, "").unwrap();

    for dir in [open_to_all, file] {
        let output = sandbox.run("true").env("SOFTHCA_RUNTIME_DIR", &dir).output();
        output.exits_with(OWN_FAILURE).stderr_has(dir.to_str().unwrap());
    }
}

/// Saves the variables of a run on the first host, for [`forwarded`] to set on the second.
fn two_hosts_and_a_launcher() -> Option<Network> {
    let network = Network::new()?;
    let [first, second] = &network.hosts;
    let run = shell(first, "softhca run --fabric=first --log=info --addr=127.0.0.2 -- env");
    let variables = run.succeeds().stdout;
    fs::write(second.dir().join("forwarded"), variables).unwrap();
    Some(network)
}

/// A command that runs its arguments with those of the first host's variables that match.
fn forwarded(names: &str) -> String {
    format!("env $(grep -E '^({names})=' forwarded | grep -v ^PATH=)")
}

#[test]
fn a_hosts_own_choices_outrank_those_that_a_launcher_forwards() {
    let Some(network) = two_hosts_and_a_launcher() else { return };
    let print = |line: String| {
        let shell = network.hosts[1].run("bash").run_flags(&["--wire"]);
        shell.args(["-c", &line]).succeeds().stdout
    };
    let paths = "SOFTHCA_DIR SYSFS_PATH RDMAV_DRIVERS";
    let probe = format!("bash -c 'printenv {paths} SOFTHCA_WIRE; ibv_devinfo -v'");
    let own = print(probe.clone());
    for names in paths.split(' ').chain([".*", "SOFTHCA_.*", &paths.replace(' ', "|")]) {
        assert_eq!(print(format!("{} {probe}", forwarded(names))), own, "{names}");
    }
    let all = forwarded(".*");
    assert_eq!(print(format!("{all} softhca run -- {probe}")), own);
    let command = "printenv SOFTHCA_COMMAND";
    assert_eq!(print(format!("SOFTHCA_COMMAND=/elsewhere {command}")), print(command.into()));

    // What is set on purpose stands, even if the first host happened to choose the same.
    for (line, level) in [
        ("", "error\n"),
        ("SOFTHCA_LOG=debug", "debug\n"),
        ("env SOFTHCA_LOG=info", "info\n"),
        ("softhca run --log=info --", "info\n"),
    ] {
        assert_eq!(print(format!("{all} {line} printenv SOFTHCA_LOG")), level, "{line}");
    }
}

#[test]
fn device_flags_replace_the_devices_of_another_host() {
    let Some(network) = two_hosts_and_a_launcher() else { return };
    let all = forwarded(".*");
    let line = format!("{all} softhca run --netdev=lo -- printenv SOFTHCA_NETDEV SOFTHCA_ADDR");
    assert_eq!(shell(&network.hosts[1], &line).succeeds().stdout, "lo\n\n");
}

#[test]
fn another_fabric_of_the_same_host_can_be_chosen_by_hand() {
    let sandbox = Sandbox::new();
    let other = sandbox.run("printenv").arg("SOFTHCA_DIR").run_flags(&["--fabric=other"]);
    let dir = other.succeeds().stdout;
    let setting = format!("SOFTHCA_DIR={}", dir.trim());
    let print = sandbox.run("env").args([&setting, "printenv", "SOFTHCA_DIR"]);
    assert_eq!(print.succeeds().stdout, dir);
}

/// The values of the variables, as `softhca LINE -- printenv` shows them.
fn chosen(sandbox: &Sandbox, line: &str, variables: &str) -> String {
    let output = shell(sandbox, &format!("{line} printenv {variables}")).succeeds();
    assert_eq!(output.stderr, "", "{line}");
    output.stdout.trim_end().replace('\n', " ")
}

#[test]
fn an_empty_variable_is_an_unset_one() {
    let sandbox = Sandbox::new();
    let names = "FABRIC ADOPT NETDEV ADDR WIRE LOG LOG_FILE CHECK FAULT CAPTURE COMMAND";
    let expected = shell(&sandbox, "softhca env").succeeds().stdout;
    for blank in ["", "' '"] {
        let all: String = names.split(' ').map(|name| format!("SOFTHCA_{name}={blank} ")).collect();
        assert_eq!(shell(&sandbox, &format!("{all} softhca env")).succeeds().stdout, expected);
        for line in ["softhca status", "softhca port up", "ibv_devinfo"] {
            let output = shell(&sandbox, &format!("softhca run -- env {all} {line}")).succeeds();
            assert_eq!(output.stderr, "");
        }
    }
    // The preload then stands aside.
    let [unset, empty] = ["-u SOFTHCA_DIR", "SOFTHCA_DIR="].map(|setting| {
        let test = format!("softhca run -- env {setting} test -e /dev/infiniband/rdma_cm");
        shell(&sandbox, &test).output().status
    });
    assert_eq!(unset, empty);
}

#[test]
fn letter_case_spaces_and_repeats_do_no_harm() {
    let Some(sandbox) = Sandbox::isolated(&[]) else { return };
    for (typed, clean) in [
        ("softhca run --adopt=Never", "--adopt=never"),
        ("SOFTHCA_ADOPT='NEVER ' softhca run", "--adopt=never"),
        ("SOFTHCA_FABRIC=' red' softhca run", "--fabric=red"),
        ("SOFTHCA_LOG='Info ' SOFTHCA_CHECK=' WARN' softhca run", ""),
        ("softhca run --fault 'Delay = 5 % : 2MS, wr=1:Ibv_Wc_Fatal_Err'", "--wire"),
        ("softhca run --addr '127.0.0.2, 127.0.0.3 ,'", "--addr 127.0.0.2 --addr 127.0.0.3"),
        ("softhca run --addr 127.0.0.2,127.0.0.2 --addr ::FFFF:127.0.0.2", "--addr 127.0.0.2"),
        ("SOFTHCA_NETDEV='lo, lo' softhca run", "--netdev lo"),
    ] {
        let names = "SOFTHCA_DIR SOFTHCA_ADOPT SOFTHCA_WIRE SOFTHCA_ADDR SOFTHCA_NETDEV";
        let [typed, clean] = [format!("{typed} --"), format!("softhca run {clean} --")]
            .map(|line| chosen(&sandbox, &line, names));
        assert_eq!(typed, clean);
    }
    let settings = ["SOFTHCA_ADOPT=Never ", "SOFTHCA_LOG= Error", "SOFTHCA_CHECK=On"];
    sandbox.run("env").args(settings).arg("ibv_devinfo").succeeds();
    let two_lines = sandbox.run("true").run_flags(&["--netdev", "lo\naddr 127.0.0.2"]);
    two_lines.output().exits_with(USAGE_ERROR).stderr_has("commas");
}

#[test]
fn an_optional_value_may_follow_a_space() {
    let sandbox = Sandbox::new();
    for (line, expected) in [
        ("softhca run --check fatal --", "fatal"),
        ("softhca run --check Fatal --log info", "Fatal"),
        ("softhca run --check fatal --wire always", "fatal 1"),
        ("softhca run --wire false -- ", "off"),
        ("softhca run --check", "warn"),
        ("eval \"$(softhca env --check fatal)\";", "fatal"),
    ] {
        assert_eq!(chosen(&sandbox, line, "SOFTHCA_CHECK SOFTHCA_WIRE"), expected, "{line}");
    }
    // Programs and their arguments stay what they are.
    shell(&sandbox, "softhca run --wire false").output().exits_with(1);
    for line in ["softhca run echo --check fatal", "softhca run --check -- echo --check fatal"] {
        assert_eq!(shell(&sandbox, line).succeeds().stdout, "--check fatal\n");
    }
    let misspelt = shell(&sandbox, "softhca run --check fatl -- true").output();
    misspelt.exits_with(USAGE_ERROR).stderr_has("off, warn, fatal");
}

#[test]
fn the_wire_is_off_by_any_word_for_that() {
    let sandbox = Sandbox::new();
    for (words, expected) in [("never Never 0 no OFF false none", ""), ("1 Yes on always", "1")] {
        for word in words.split(' ') {
            let line = format!("SOFTHCA_WIRE={word} softhca run --");
            assert_eq!(chosen(&sandbox, &line, "SOFTHCA_WIRE"), expected, "{word}");
        }
    }
    assert_eq!(chosen(&sandbox, "SOFTHCA_WIRE=1 softhca run --wire=never", "SOFTHCA_WIRE"), "");
    let unknown = sandbox.run("printenv").arg("SOFTHCA_WIRE").env("SOFTHCA_WIRE", "nevr");
    assert_eq!(unknown.succeeds().stderr_has("nevr").stdout, "1\n");
}

#[test]
fn variables_that_are_set_after_env_work() {
    let Some(sandbox) = Sandbox::isolated(&[]) else { return };
    for (setting, uses_packets) in [
        ("WIRE=never", false),
        ("WIRE=Yes", true),
        ("FAULT=duplicate=1", true),
        ("CAPTURE=late.pcapng", true),
    ] {
        let script = format!(
            r#"eval "$(softhca env --fabric {})"; export SOFTHCA_{setting}
            ibv_rc_pingpong -g 0 -n 10 >&2 &
            until ibv_rc_pingpong -g 0 -n 10 127.0.0.1 >&2; do sleep 0.05; done
            wait $! && softhca status --json"#,
            setting.replace('=', "-")
        );
        let output = shell(&sandbox, &script).succeeds();
        let counts: Vec<_> = output.stdout.split(r#""packets_received":"#).skip(1).collect();
        assert!(!counts.is_empty(), "{output}");
        assert_eq!(counts.iter().any(|count| !count.starts_with('0')), uses_packets, "{output}");
        assert!(!output.stderr.contains("softhca:"), "{output}");
    }
    let capture = fs::read(sandbox.dir().join("late.pcapng")).unwrap();
    assert!(capture.starts_with(b"\n\r\r\n") && capture.len() > 20 * 4096);
}

#[test]
fn variables_that_are_set_too_late_say_so() {
    let sandbox = Sandbox::new();
    for setting in ["FABRIC=red", "NETDEV=lo", "ADDR=127.0.0.2", "RUNTIME_DIR=elsewhere"] {
        let script = format!(r#"eval "$(softhca env)"; SOFTHCA_{setting} ibv_devinfo"#);
        shell(&sandbox, &script).succeeds().stderr_has(setting).stderr_has("softhca env");
    }
}

#[test]
fn a_long_runtime_folder_gives_a_device_or_an_error() {
    let sandbox = Sandbox::new();
    let works = |len: usize| {
        let name = "g".repeat(len - sandbox.dir().as_os_str().len() - 1);
        let devinfo = sandbox.run("ibv_devinfo");
        let output = devinfo.env("SOFTHCA_RUNTIME_DIR", sandbox.dir().join(name)).output();
        let works = output.status.success();
        if !works {
            output.exits_with(OWN_FAILURE).stderr_has("too long").stderr_has("SOFTHCA_RUNTIME_DIR");
        }
        works
    };
    // The search tries both sides of the limit.
    let lengths: Vec<_> = (150..250).collect();
    assert!((40..60).contains(&lengths.partition_point(|&len| works(len))));
}
