//! Breaking a cluster while its programs run.

use super::{check, counter, reports, sandbox, shell};
use crate::harness::Output;
use serde_json::json;

/// `flow N PORT` writes from node0 to node1 on their Nth devices, until that fails. Its retries
/// last about a second.
const FLOW: &str = r#"
flow() {
    line="ib_write_bw -F -d softhca$1 -p $2 -s 4096 -t 1 -u 15 -D 600"
    softhca exec node1 $line >/dev/null 2>&1 &
    await listening node1 $2
    $line node1 >/dev/null 2>flow$1.err &
    await sh -c "softhca status | grep 'softhca$1  RC .* [1-9][0-9]*$'"
}
"#;

fn run(flags: &str, script: &str) -> Option<Output> {
    Some(shell(&sandbox()?, flags, &format!("{FLOW}{script}")).succeeds())
}

#[test]
fn one_port_goes_down_and_the_other_carries_on() {
    let script = "
        softhca exec node1 stdbuf -oL ibv_asyncwatch -d softhca1 >events &
        await grep -q async events
        flow 1 7001; doomed=$!
        softhca port down --node node1 --device softhca1
        wait $doomed || cat flow1.err
        softhca status --all --json
        pair ib_write_bw -d softhca0 -n 10
        softhca port up --node ' NODE1' --device 1
        pair ib_write_bw -d softhca1 -n 10
        await grep -q PORT_ACTIVE events; cat events
        flow 1 7002; doomed=$!
        softhca port down --device Softhca1
        wait $doomed || cat flow1.err";
    let Some(output) = run("--nics 2", script) else { return };
    let nodes = reports(&output).remove(0);
    let state = |node: usize, nic: usize| &nodes[node]["status"]["devices"][nic]["state"];
    assert_eq!([state(0, 1), state(1, 0), state(1, 1)], ["active", "active", "down"]);
    assert!(counter(&nodes[1], "dropped") > 0);
    output
        .stdout_has("at 198.18.1.2 did not answer")
        .stdout_has("IBV_EVENT_PORT_ERR")
        .stdout_has("IBV_WC_RETRY_EXC_ERR: the port is down");
}

#[test]
fn a_port_that_is_down_carries_nothing_inside_its_node() {
    let script = r#"
        for ends in 0:0 0:1 1:0 1:1; do
            port=70${ends%:*}${ends#*:}
            line="ib_write_bw -F -p $port -s 4096 -t 1 -u 15 -D 600"
            $line -d softhca${ends%:*} >/dev/null 2>&1 &
            await listening node0 $port
            { $line -d softhca${ends#*:} node0 >/dev/null 2>&1 || touch failed$ends; } &
        done
        await sh -c '[ $(softhca status | grep -c " RC .* [1-9][0-9]*$") = 4 ]'
        softhca port down --device softhca1
        await ls failed0:1 failed1:0 failed1:1
        ls failed*"#;
    for flags in ["", "--wire", "--fault relaxed"] {
        let flags = format!("--nodes 1 --nics 2 {flags}");
        check(&flags, script, &["failed0:1", "failed1:0", "failed1:1"]);
    }
}

#[test]
fn a_cut_parts_two_nodes_and_no_others() {
    let script = r#"
        softhca exec node1 python3 -c 'import socket, time
s = socket.create_server(("", 7000)); time.sleep(600)' &
        await listening node1 7000
        tcp() {
            softhca exec $1 python3 -c "import socket; socket.create_connection(('node1', 7000), $2)"
        }
        flow 1 7001; doomed=$!
        softhca cut node1 node0
        wait $doomed || cat flow1.err
        tcp node0 0.3 2>/dev/null || echo TCP is cut
        tcp node2 30
        softhca status --all --json; softhca status --all
        softhca heal node0
        pair ib_write_bw -d softhca1 -n 10
        softhca cut node2; softhca status --all --json"#;
    let Some(output) = run("--nodes 3 --nics 2", script) else { return };
    let cut = |node| json!({ "node": node, "cut": true, "loss": 0.0 });
    let reports = reports(&output);
    assert_eq!(reports[0][0]["faults"], json!([cut("node1")]));
    assert_eq!(reports[0][2]["faults"], json!([]));
    assert_eq!(reports[1][2]["faults"], json!([cut("node0"), cut("node1")]));
    output
        .stdout_has("IBV_WC_RETRY_EXC_ERR")
        .stdout_has("TCP is cut")
        .stdout_has("== node1\ncut from node0\nsofthca0 active");
}

/// Datagrams are not sent again, so they show the share exactly.
#[test]
fn loss_takes_its_share_of_packets() {
    let script = "
        count() {
            softhca exec node1 ib_send_bw -F -c UD -s 64 -n 2000 -r 2000 -p $1 >/dev/null 2>&1 &
            await listening node1 $1
            ib_send_bw -F -c UD -s 64 -n 2000 -l 10 -p $1 node1 >/dev/null 2>&1 &
            await sh -c \"softhca status | grep -x 'packets_sent $2'\"
            previous=; until [ \"$previous\" = \"${now=none}\" ]; do
                previous=$now; sleep 0.2; now=$(softhca exec node1 softhca status | grep packets_rec)
            done
            softhca status --all --json
        }
        softhca loss 100% node2; count 7001 2000
        softhca loss ' 25 %' node0 node1; count 7002 4000
        softhca loss 0; count 7003 6000";
    let Some(output) = run("--nodes 3", script) else { return };
    let received: Vec<_> =
        reports(&output).iter().map(|nodes| counter(&nodes[1], "packets_received")).collect();
    assert_eq!([received[0], received[2] - received[1]], [2000, 2000], "{received:?}");
    // Seven standard deviations on each side of 1,500.
    assert!((1365..1635).contains(&(received[1] - received[0])), "{received:?}");
}

#[test]
fn reliable_traffic_outlasts_loss() {
    let script = "head -c 2000000 /dev/zero | tee here >there
                  softhca loss 0.03
                  softhca exec node1 ib_write_bw -F -s 1000000 -n 10 --mmap=there >/dev/null &
                  await listening node1 18515
                  ib_write_bw -F -s 1000000 -n 10 --mmap=here node1; wait $!
                  cmp -n 1000000 here there 0 1000000; ! cmp -s -n 1000000 here /dev/zero
                  softhca status --all --json";
    let Some(output) = run("", script) else { return };
    assert!(counter(&reports(&output)[0][0], "retransmits") > 0, "{output}");
}

#[test]
fn a_killed_node_goes_silent() {
    let script = "
        softhca exec node1 'touch ready; sleep 600' 2>&1 & session=$!
        await test -e ready
        flow 0 7001; doomed=$!
        softhca kill node1; softhca kill node1
        wait $session || echo session $?
        wait $doomed || cat flow0.err
        softhca exec node1 true 2>&1 || echo exec $?
        softhca loss 1%; softhca exec node2 true
        softhca status --all --json; softhca status --all";
    let Some(output) = run("--nodes 3", script) else { return };
    let nodes = reports(&output).remove(0);
    assert_eq!([0, 1, 2].map(|node| &nodes[node]["killed"]), [false, true, false]);
    output
        .stdout_has("softhca: node1 was killed\nsession 255")
        .stdout_has("at 198.18.0.2 did not answer")
        .stdout_has("softhca: node1 has been killed\nexec 255")
        .stdout_has("== node1 killed\n");
}

#[test]
fn killing_node0_ends_the_cluster() {
    use std::os::unix::process::ExitStatusExt;
    let Some(sandbox) = sandbox() else { return };
    let output = shell(&sandbox, "", "softhca kill node0; sleep 600").output();
    assert_eq!(output.status.signal(), Some(libc::SIGKILL), "{output}");
}

#[test]
fn mistakes_are_named() {
    check(
        "",
        r#"for line in 'cut node0 node0' 'kill node2' 'loss 5' 'port down --node node1 --device 1'; do
               softhca $line 2>&1 | head -1
           done"#,
        &[
            "softhca: name two different nodes",
            "softhca: there is no node2; the last of this cluster is node1",
            r#"error: invalid value '5' for '<SHARE>': "5" is not a share from 0 to 1, such as 0.05 or 5%"#,
            "softhca: node1: there is no softhca1; `softhca status` lists the devices",
        ],
    );
}
