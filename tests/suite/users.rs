//! Another user can neither join a fabric nor plant its folders, unless it is root that has become
//! that user. It takes root to be two users.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::{lchown, symlink};
use std::path::{Path, PathBuf};

use crate::harness::{Cmd, Sandbox, is_root, run_pair, skip, wait_until};

const ROOT: u32 = 0;
/// The sandbox's own user is 65534.
const STRANGER: u32 = 65533;
const REFUSAL: &str = "belongs to this user";

pub fn sandbox() -> Option<Sandbox> {
    is_root().then(Sandbox::new).or_else(|| (skip("only root can act as two users"), None).1)
}

fn as_user(user: u32, command: Cmd) -> Cmd {
    let ids = [format!("--reuid={user}"), format!("--regid={user}")];
    command.keep_user().launched_by(["setpriv", "--clear-groups", &ids[0], &ids[1]])
}

/// The output of `softhca env`, and the fabric's folder.
fn variables(sandbox: &Sandbox) -> (String, PathBuf) {
    let dir = sandbox.run("printenv").arg("SOFTHCA_DIR").succeeds().stdout;
    (sandbox.command("softhca").arg("env").succeeds().stdout, dir.trim().into())
}

fn with_variables<'a>(sandbox: &'a Sandbox, variables: &str, line: &str) -> Cmd<'a> {
    sandbox.command("sh").arg("-c").arg(format!("{variables} exec {line}"))
}

/// Prints whether the socket answers a message at all.
const KNOCK: &str = "
import socket, sys
s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
try:
    s.connect(sys.argv[1])
    s.send(bytes(8))
    print('answered' if s.recv(64) else 'shut out')
except (PermissionError, ConnectionError):
    print('shut out')
";

#[test]
fn cannot_join_a_fabric() {
    let Some(sandbox) = sandbox() else { return };
    let holder = sandbox.run("ibv_asyncwatch").spawn();
    holder.wait_until("the device is open", |holder| !holder.stdout().is_empty());
    let (variables, dir) = variables(&sandbox);

    // File modes do not stop root.
    for user in [STRANGER, ROOT] {
        as_user(user, sandbox.run("true")).output().exits_with(125).stderr_has(REFUSAL);
        for line in ["ibv_devinfo", "rping -c -a 127.0.0.1"] {
            let output = as_user(user, with_variables(&sandbox, &variables, line)).output();
            assert!(!output.status.success() && output.stderr.contains(REFUSAL), "{output}");
        }
        for socket in ["socket", "cm/socket"] {
            let knock = sandbox.command("python3").args(["-c", KNOCK]).arg(dir.join(socket));
            as_user(user, knock.clone()).succeeds().stdout_has("shut out");
            knock.succeeds().stdout_has("answered");
        }
    }
    let pingpong = || sandbox.run_line("ibv_rc_pingpong -e -n 10");
    run_pair(pingpong(), pingpong());
}

fn give_away(path: &Path) {
    lchown(path, Some(STRANGER), Some(STRANGER)).unwrap();
}

#[test]
fn cannot_plant_a_folder_or_a_link() {
    let Some(sandbox) = sandbox() else { return };
    sandbox.run("true").succeeds();
    let folders = fs::read_dir(sandbox.runtime_dir()).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<_> = folders.chain([sandbox.runtime_dir()]).collect();
    assert_eq!(folders.len(), 3, "the fabric, the links, and the folder of both");

    let aside = sandbox.dir().join("aside");
    for folder in folders {
        let check = || {
            give_away(&folder);
            let output = sandbox.run("true").output();
            output.exits_with(125).stderr_has(&format!("{}: must be", folder.display()));
        };
        fs::rename(&folder, &aside).unwrap();
        // The link leads to a folder that would pass.
        symlink(&aside, &folder).unwrap();
        check();
        fs::remove_file(&folder).unwrap();
        fs::create_dir(&folder).unwrap();
        fs::set_permissions(&folder, fs::metadata(&aside).unwrap().permissions()).unwrap();
        check();
        // This fails unless it is still empty.
        fs::rename(&aside, &folder).unwrap();
    }
    sandbox.run("ibv_devinfo").succeeds();
}

/// Listens as if it were the service, and prints what the first client sends.
const IMPOSTOR: &str = "
import os, socket, sys
s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
os.umask(0)
s.bind(sys.argv[1])
s.listen()
print('listening', flush=True)
print('got', s.accept()[0].recv(64))
";

#[test]
fn cannot_pose_as_the_service() {
    let Some(sandbox) = sandbox() else { return };
    let socket = variables(&sandbox).1.join("socket");
    wait_until("the service exits", || sandbox.services().is_empty());
    let impostor = sandbox.command("python3").args(["-c", IMPOSTOR]).arg(socket);
    let impostor = as_user(ROOT, impostor).spawn();
    impostor.wait_until("it listens", |impostor| impostor.stdout().contains("listening"));
    sandbox.run("true").output().exits_with(125).stderr_has("Permission denied");
    impostor.wait().success().stdout_has("got b''");
}

#[test]
fn old_variables_load_nothing_from_a_planted_folder() {
    let Some(sandbox) = sandbox() else { return };
    let (variables, _) = variables(&sandbox);
    let list = || with_variables(&sandbox, &variables, "env LD_DEBUG=files ibv_devices").output();
    list().stdout_has("softhca0").stderr_has("libsofthca-rdmav");

    let plant = format!("chown -hR {STRANGER} run && chmod -R a+rX run");
    sandbox.command("sh").args(["-c", &plant]).keep_user().succeeds();
    let output = list().stderr_has(REFUSAL);
    assert!(!output.stderr.contains("libsofthca-rdmav"), "{output}");
}

/// `softhca run -- PROGRAM`, in a runtime folder of root's.
pub fn as_root(sandbox: &Sandbox, program: impl AsRef<OsStr>) -> Cmd<'_> {
    sandbox.run(program).keep_user().env("SOFTHCA_RUNTIME_DIR", sandbox.dir().join("root"))
}

#[test]
fn a_stopped_service_does_not_keep_a_program_from_changing_user() {
    let Some(sandbox) = sandbox() else { return };
    let script = format!(
        "softhca serve --fabric held & until softhca status --fabric held | grep -q active; do sleep 0.05; done
         softhca run --fabric held -- sh -c 'kill -STOP $0; setpriv --reuid={STRANGER} id -u' $!
         kill -KILL $!"
    );
    let output = as_root(&sandbox, "sh").args(["-c", &script]).succeeds();
    output.stdout_has(&format!("{STRANGER}\n"));
}

#[test]
fn only_roots_own_descendants_are_guests_of_its_fabric() {
    let Some(sandbox) = sandbox() else { return };
    // It outwaits an idle service, which it could not start again.
    let script = "echo changed; sleep 3; exec rping -s -C 1 -a 127.0.0.1 -p 7174";
    let ids = [format!("--reuid={STRANGER}"), format!("--regid={STRANGER}")];
    let daemon =
        as_root(&sandbox, "setpriv").args(ids).args(["--clear-groups", "sh", "-c", script]).spawn();
    let dir =
        || fs::read_dir(sandbox.dir().join("root")).unwrap().map(|entry| entry.unwrap().path());
    daemon.wait_until("it has changed", |daemon| daemon.stdout().contains("changed"));
    daemon.wait_until("it listens", |_| {
        dir().any(|dir| fs::read_dir(dir.join("cm/listeners")).is_ok_and(|it| it.count() > 0))
    });

    // The same user, with the same variables.
    let variables = as_root(&sandbox, "softhca").arg("env").succeeds().stdout;
    for line in ["ibv_devinfo", "rping -c -a 127.0.0.1", "rdma link", "ls \"$SOFTHCA_DIR\"/view"] {
        let output = as_user(STRANGER, with_variables(&sandbox, &variables, line)).output();
        let is_told = [REFUSAL, "Permission denied"].iter().any(|it| output.stderr.contains(it));
        assert!(!output.status.success() && is_told, "{output}");
    }

    as_root(&sandbox, "rping").args("-c -C 1 -V -a 127.0.0.1 -p 7174".split(' ')).succeeds();
    daemon.wait().success();
    wait_until("the service exits", || sandbox.services().is_empty());
}
