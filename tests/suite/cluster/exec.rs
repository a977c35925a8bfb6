//! `softhca exec`, and the `ssh` of a cluster.

use super::{check, cluster, sandbox, shell};
use crate::harness::Sandbox;
use std::os::unix::process::ExitStatusExt;

#[test]
fn streams_and_status_come_through() {
    check(
        "",
        "head -c 3000000 /dev/urandom >sent; cat sent | softhca exec node1 cat | cmp - sent
         softhca exec node1 'echo out; echo err >&2' 2>&1 >/dev/null
         softhca exec node1 exit 7 || echo $?
         softhca exec node1 no-such program 2>err || echo $? $(grep -c no-such err)
         softhca exec node1 / / 2>&1 || echo $?
         echo hostname | softhca exec node1
         softhca exec node1 softhca exec node0 hostname",
        &[
            "err",
            "7",
            "127 1",
            "softhca: cannot run /: Permission denied (os error 13)",
            "126",
            "node1",
            "node0",
        ],
    );
}

#[test]
fn several_words_stay_as_they_are_and_one_is_for_the_shell() {
    check(
        "",
        r#"softhca exec node1 printf '[%s]' 'a b' '' '$HOME;' -- --help; echo
           softhca exec node1 -- printf '%s\n' "$(printf '\377')" | od -An -tx1
           softhca exec node1 'echo $SOFTHCA_NODE | tr a-z A-Z'
           long=$(head -c 100000 /dev/zero | tr '\0' x)
           softhca exec node1 printf %s $long $long $long | wc -c
           mkdir sub; cd sub; softhca exec node1 'basename "$(pwd -P)"'"#,
        &["[a b][][$HOME;][--][--help]", " ff 0a", "NODE1", "300000", "sub"],
    );
}

#[test]
fn signals_go_both_ways() {
    check(
        "",
        r#"try() {
               rm -f ready
               softhca exec node1 "trap 'echo $2; touch done; exit 3' $2; sleep 600 & touch ready; wait" &
               await test -e ready; kill -$1 $!
               status=0; wait $! || status=$?
               await rm done; echo $status
           }
           try TERM TERM; try USR1 USR1; try KILL HUP
           await sh -c '! softhca exec node1 "grep -qx sleep /proc/*/comm"'"#,
        &["TERM", "3", "USR1", "3", "HUP", "137"],
    );
    let Some(sandbox) = sandbox() else { return };
    let output = cluster(&sandbox, "").args(["softhca", "exec", "node1", "kill -TERM $$"]).output();
    assert_eq!(output.status.signal(), Some(libc::SIGTERM), "{output}");
}

#[test]
fn a_command_starts_afresh() {
    let Some(sandbox) = sandbox() else { return };
    // Of the first 28 signals. libc keeps some later ones for itself.
    let script = "trap '' INT; exec 7</dev/null
                  look() { softhca cluster softhca exec node1 \"$@\"; }
                  look ls /proc/self/fd; look grep -c '^Sig[BI].*0000000$' /proc/self/status";
    assert_eq!(sandbox.command("sh").args(["-ec", script]).succeeds().stdout, "0\n1\n2\n3\n2\n");
}

#[test]
fn a_node_is_named_as_people_type_it() {
    check(
        "",
        "for name in ' Node1 ' NODE1-eth0 198.18.0.2; do softhca exec \"$name\" hostname; done
         for name in node2 elsewhere ''; do softhca exec \"$name\" true 2>&1 || echo $?; done",
        &[
            "node1",
            "node1",
            "node1",
            "softhca: there is no node2; the last of this cluster is node1",
            "255",
            r#"softhca: "elsewhere": name a node of the cluster, such as node1"#,
            "255",
            r#"softhca: "": name a node of the cluster, such as node1"#,
            "255",
        ],
    );
}

#[test]
fn ssh_takes_what_launchers_give_it() {
    check(
        "",
        r#"ssh -x -o BatchMode=yes -p22 -ql me me@node1 -T echo '$SOFTHCA_NODE' '"a  b"'
           ssh -- node1 ssh localhost hostname
           echo unread | ssh -n node1 wc -c
           ssh node1 exit 5 || echo $?
           ssh -L 1:node1:1 node1 2>&1 || true"#,
        &["node1 a  b", "node1", "0", "5", "softhca: a cluster's ssh has no -L"],
    );
}

#[test]
fn another_protocol_is_refused() {
    let Some(sandbox) = sandbox() else { return };
    let impostor = "
import os, socket, struct
path = '/dev/shm/.softhca-cluster/node1.socket'
os.remove(path)
s = socket.socket(socket.AF_UNIX)
s.bind(path); s.listen(); open('ready', 'w')
s.accept()[0].send(struct.pack('II', 999, 0))";
    let script = r#"python3 -c "$IMPOSTOR" & await test -e ready; softhca exec node1 true"#;
    let output = shell(&sandbox, "", script).env("IMPOSTOR", impostor).output();
    output.exits_with(255).stderr_has("the cluster speaks protocol 999");
}

#[test]
fn a_folder_that_others_can_write_to_is_no_cluster() {
    let Some(sandbox) = sandbox() else { return };
    let script = "chmod 777 /dev/shm/.softhca-cluster; softhca exec node1 true";
    shell(&sandbox, "", script).output().exits_with(255).stderr_has("only inside");
}

#[test]
fn outside_a_cluster_the_commands_say_so() {
    let sandbox = Sandbox::new();
    for (line, code) in [
        ("exec node1 true", 255),
        ("cut node0 node1", 125),
        ("kill node1", 125),
        ("status --all", 125),
        ("port down --node node1", 125),
    ] {
        let output = sandbox.command("softhca").args(line.split(' ')).output();
        output.exits_with(code).stderr_has("only inside `softhca cluster`");
    }
}
