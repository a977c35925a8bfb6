//! Explanations, `--check`, and the faults that are not about packets.

use std::fs;

use crate::harness::{Output, Sandbox, run_pair};

/// Whether `line` has the pieces of `pattern`, which `*` separates, in order.
fn matches(line: &str, pattern: &str) -> bool {
    pattern.split('*').try_fold(line, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}

/// There must be one line for each pattern, in any order, and no other.
#[track_caller]
fn expect_lines(text: &str, patterns: &[&str]) {
    let mut lines: Vec<_> = text.lines().collect();
    for pattern in patterns {
        let found =
            lines.iter().position(|line| line.starts_with("softhca: ") && matches(line, pattern));
        lines.remove(found.unwrap_or_else(|| panic!("no line like {pattern:?} in:\n{text}")));
    }
    assert!(lines.is_empty(), "lines that were not expected: {lines:#?}");
}

fn run(program: &str, case: &str, flags: &[&str], bug: bool) -> Output {
    let sandbox = Sandbox::with_flags(flags);
    let command = sandbox.run(sandbox.compile(program, &[])).arg(case);
    if bug { command.env("BUG", "1") } else { command }.output()
}

/// The buggy program gets these lines, and its twin none.
#[track_caller]
fn explains(case: &str, flags: &[&str], lines: &[&str]) {
    expect_lines(&run("explained_failures", case, flags, true).success().stderr, lines);
    expect_lines(&run("explained_failures", case, flags, false).success().stderr, &[]);
}

macro_rules! tests {
    ($($name:ident: $body:expr;)+) => {
        $(#[test]
        fn $name() {
            $body(stringify!($name))
        })+
    };
}

/// The same words with either engine.
fn alike(lines: &[&str]) -> impl Fn(&str) {
    move |case| [&[][..], &["--wire"]].iter().for_each(|flags| explains(case, flags, lines))
}

/// The sender says why, unless a wire lies between: then only the far end can.
fn refused(request: &str, why: &str) -> impl Fn(&str) {
    move |case| {
        explains(case, &["--adopt=never"], &[&format!("{request}: *{why}")]);
        let theirs = format!(
            "refused a request of QP 0x*{}: *{}",
            request.rsplit(' ').next().unwrap(),
            why.split("*;").next().unwrap()
        );
        explains(case, &["--wire"], &[&format!("{request}: QP*refused it"), &theirs]);
    }
}

/// Both sides get an error completion.
fn bad_receive(send: &str, receive: &str, why: &str) -> impl Fn(&str) {
    move |case| {
        let theirs = format!("a receive (wr_id 0x1) failed with {receive}: {why}");
        explains(case, &[], &[&format!("{send}: {why}"), &theirs]);
        explains(case, &["--wire"], &[&format!("{send}: QP*refused it"), &theirs]);
    }
}

fn with_info(line: &str) -> impl Fn(&str) {
    move |case| {
        explains(case, &["--log=info"], &[line]);
        explains(case, &[], &[]);
    }
}

const WRITE_REFUSED: &str =
    "RDMA_WRITE (wr_id 0x7, 8 bytes at 0x*) failed with IBV_WC_REM_ACCESS_ERR";
const READ_REFUSED: &str = "RDMA_READ (*) failed with IBV_WC_REM_ACCESS_ERR";
const INVALID: &str = "failed with IBV_WC_REM_INV_REQ_ERR";

mod explanations {
    use super::*;

    tests! {
        write_past_the_end: refused(WRITE_REFUSED, "the write ends 1 byte past region 0x*+1048576");
        read_before_the_start: refused(READ_REFUSED, "the read starts 16 bytes before region");
        deregistered_rkey: refused(WRITE_REFUSED, "rkey 0x* was deregistered");
        rkey_of_another_domain: refused(WRITE_REFUSED, "belongs to another protection domain");
        region_without_the_right: refused(READ_REFUSED, "+65536 lacks IBV_ACCESS_REMOTE_READ");
        own_key_as_rkey: refused(WRITE_REFUSED, "no region has rkey*; the rkey is that of this process's");
        qp_without_the_right: refused(INVALID, "qp_access_flags of QP*lack IBV_ACCESS_REMOTE_WRITE");
        misaligned_atomic: refused(INVALID, "004 is not aligned to 8 bytes");
        second_element_too_long: alike(&["LOC_PROT_ERR: sg_list[1] ends 3 bytes past region"]);
        missing_lkey: alike(&["LOC_PROT_ERR: no region has lkey 0x0"]);
        window_beyond_its_region: alike(&["BIND_MW*MW_BIND_ERR: the window ends 1 byte past region"]);
        no_receive: alike(&["RNR_RETRY_EXC_ERR: the peer had no receive posted after 3 retries"]);
        short_receive: bad_receive(INVALID, "IBV_WC_LOC_LEN_ERR", "the receive holds 7 bytes, and the message needs at least 8");
        short_receive_of_a_quiet_sender: alike(&["LOC_LEN_ERR: the receive holds 7 bytes"]);
        read_only_receive: bad_receive("REM_OP_ERR", "IBV_WC_LOC_PROT_ERR", "*lacks IBV_ACCESS_LOCAL_WRITE");
        no_room_for_the_grh: alike(&["LOC_LEN_ERR: the receive holds 8 bytes*48, 40 of them for its GRH"]);
        datagram_above_the_mtu: alike(&["4097 bytes*LOC_LEN_ERR: *MTU of 4096 bytes"]);
        flushed_by_the_peers_bug: |case| {
            explains(case, &[], &[WRITE_REFUSED, "its work is flushed, as it refused*8 bytes past"]);
            explains(case, &["--wire"], &[WRITE_REFUSED, "refused a request*8 bytes past"]);
        };
        peer_exited: alike(&["RETRY_EXC_ERR: the peer's process (*) exited"]);
        peer_in_init: alike(&["RETRY_EXC_ERR: the peer QP 0x* is still in INIT"]);
        peer_destroyed: alike(&["RETRY_EXC_ERR: the peer QP 0x* was destroyed"]);
        peer_connected_elsewhere: |case| explains(case, &[], &["the peer QP 0x* is connected to QP"]);
        two_limited_members: alike(&["RETRY_EXC_ERR: both ends have P_Key 0x7fff, and limited members"]);
        wrong_psn: |case| explains(case, &["--wire"], &["RETRY_EXC_ERR: sq_psn is 0x*, but the peer's rq_psn"]);
        cq_overrun: alike(&["its CQ of 2 entries overran"]);

        missing_attribute: with_info("ibv_modify_qp failed with EINVAL: *INIT to RTR also needs IBV_QP_MIN_RNR_TIMER");
        limit_passed: with_info("ibv_create_qp failed with EINVAL: max_send_sge is 31, and must be 0 to 30");
        send_queue_full: with_info("ibv_post_send failed with ENOMEM: all 2 places");
        unmapped_memory: with_info("ibv_reg_mr failed with EFAULT: the page at 0x* is not mapped for writing");
        cq_in_use: with_info("ibv_destroy_cq failed with EBUSY: it is still in use by 1 queue");
        datagram_for_the_dead: with_info("a message for QP 0x* was dropped");
        datagram_between_limited_members: with_info("was dropped: both ends have P_Key 0x7fff");
        corrupt_address_handle: |case| {
            explains(case, &["--log=info"], &["EINVAL: 0x* is no address handle: it is corrupt"; 2]);
        };
        opening_a_qp_that_is_not_there: |case| {
            let missing = "ibv_open_qp failed with EINVAL: no XRC receive QP has the number 0x";
            let foreign = "EINVAL: QP 0x* belongs to another XRC domain";
            explains(case, &["--log=info"], &[missing, missing, missing, foreign]);
        };
        wrong_qkey: with_info("was dropped: its Q_Key is 0x11223345, not 0x11223344");
    }
}

mod log {
    use super::*;

    #[test]
    fn off_says_nothing() {
        explains("short_receive", &["--log=off"], &[]);
    }

    #[test]
    fn debug_follows_the_objects() {
        let output = run("explained_failures", "missing_attribute", &["--log=debug"], false);
        let lines = [
            "created, of type RC",
            "+65536: registered*copied: it has not been",
            "RESET to INIT",
            "INIT to RTR",
        ];
        expect_lines(&output.success().stderr, &lines);
    }

    #[test]
    fn a_file_takes_the_lines_of_every_process_wherever_they_are() {
        let sandbox = Sandbox::with_flags(&["--log-file", "log"]);
        let program = sandbox.compile("explained_failures", &[]);
        fs::write(
            sandbox.dir().join("script"),
            format!("cd /; {} short_receive", program.display()),
        )
        .unwrap();
        expect_lines(&sandbox.run_line("sh script").env("BUG", "1").succeeds().stderr, &[]);
        let log = fs::read_to_string(sandbox.dir().join("log")).unwrap();
        expect_lines(&log, &[INVALID, "IBV_WC_LOC_LEN_ERR"]);
    }

    #[test]
    fn a_closed_stderr_raises_no_signal() {
        let sandbox = Sandbox::new();
        let program = sandbox.compile("explained_failures", &[]);
        let script = "mkfifo pipe; exec 3<>pipe 2>pipe 3<&-; exec \"$0\" missing_lkey";
        sandbox.run("sh").args(["-c", script]).arg(program).env("BUG", "1").succeeds();
    }

    #[test]
    fn wrong_options_are_refused_with_the_valid_ones() {
        let sandbox = Sandbox::new();
        for (flag, variable, value, valid) in [
            ("--log", "SOFTHCA_LOG", "loud", "off, error, info, debug"),
            ("--check", "SOFTHCA_CHECK", "hard", "off, warn, fatal"),
            ("--fault", "SOFTHCA_FAULT", "dorp=1", "drop, duplicate"),
        ] {
            let by_flag = sandbox.run("true").run_flags(&[&format!("{flag}={value}")]).output();
            by_flag.exits_with(2).stderr_has(value).stderr_has(valid);
            let by_variable =
                sandbox.run_line(&format!("env {variable}={value} ibv_devinfo")).output();
            assert!(!by_variable.stderr_has(variable).stderr_has(valid).status.success());
        }
        let unwritable = sandbox.run("true").run_flags(&["--log-file=/missing/log"]).output();
        unwritable.exits_with(125).stderr_has("/missing/log");
    }
}

mod checks {
    use super::*;

    fn reports(line: &str) -> impl Fn(&str) {
        move |case| {
            let sandbox = Sandbox::with_flags(&["--log-file=log"]);
            let (program, log) = (sandbox.compile("hazards", &[]), sandbox.dir().join("log"));
            let twin = sandbox.run(&program).arg(case);
            twin.clone().run_flags(&["--check=fatal"]).succeeds();
            // This one would hang, as it does on hardware.
            if case != "unacknowledged_event" {
                twin.clone().env("BUG", "1").succeeds();
            }
            expect_lines(&fs::read_to_string(&log).unwrap(), &[]);
            twin.env("BUG", "1").run_flags(&["--check"]).succeeds();
            expect_lines(&fs::read_to_string(&log).unwrap(), &[&format!("check: *{line}")]);
        }
    }

    tests! {
        no_grh: reports("an address has no GRH");
        psn_mismatch: reports("the PSNs differ");
        mtu_mismatch: reports("the path MTU is 4096, but the peer's is 1024");
        too_many_reads: reports("3 READs or atomics are outstanding*max_dest_rd_atomic is 2");
        queue_deeper_than_its_cq: reports("a CQ of 15 entries is too small*max_send_wr is 16");
        queues_share_a_small_cq: reports("a CQ of 16 entries is too small for its queues");
        buffer_changed: reports("changed before the completion of RDMA_WRITE (wr_id 0x1");
        unsignalled_buffer_changed: reports("changed before the completion of RDMA_WRITE (wr_id 0x1");
        buffer_changed_rightly: reports("changed before the completion of RDMA_WRITE (wr_id 0x1");
        buffer_changed_before_the_answer: reports("changed before the completion of SEND (wr_id 0x3");
        deregistered_under_a_send: reports("is deregistered while RDMA_WRITE*is outstanding");
        deregistered_under_a_receive: reports("is deregistered while a receive (wr_id 0x1)");
        unacknowledged_event: reports("ibv_destroy_cq is waiting for 1 unacknowledged event");
        leaked_objects: reports("leaked: 2 CQs, 1 PD, 1 QP, 1 region");
    }

    #[test]
    fn failed_completions_keep_only_what_is_promised() {
        let case = "failed_completion_is_trusted";
        run("hazards", case, &[], true).success();
        run("hazards", case, &["--check=fatal"], false).success();
    }

    #[test]
    fn fatal_ends_the_program_whatever_the_level() {
        run("hazards", "no_grh", &["--check=fatal", "--log=off"], true)
            .exits_with(70)
            .stderr_has("no GRH");
    }

    #[test]
    fn real_programs_get_no_false_alarm() {
        let sandbox = Sandbox::with_flags(&["--check=fatal"]);
        // Without -b, the client of ib_send_bw 4.5 does leak its receive CQ.
        for line in [
            "ib_send_lat -F -n 20 -s 4096",
            "ib_send_lat -F -n 20 -c UD",
            "ib_send_bw -F -n 600 -s 4096 -b -q 2",
            "ib_send_bw -F -n 600 -s 4096 -b --use-srq",
            "ib_write_lat -F -n 20 -s 4096",
            "ib_write_bw -F -n 600 -s 4096 -b -q 4 -l 8",
            "ib_read_lat -F -n 20 -e",
            "ib_read_bw -F -n 600 -s 4096",
            "ib_atomic_bw -F -n 600",
            "ibv_rc_pingpong -g 0 -n 20 -c -e",
            "ibv_srq_pingpong -g 0 -n 20 -c",
        ] {
            let (server, client) = run_pair(sandbox.run_line(line), sandbox.run_line(line));
            assert!(!(server.stderr + &client.stderr).contains("softhca:"), "{line}");
        }
    }
}

mod faults {
    use super::*;

    fn injects(spec: &str, lines: &[&str]) -> impl Fn(&str) {
        move |case| {
            for wire in [&[][..], &["--wire"]] {
                let output =
                    run("injected_failures", case, &[&["--fault", spec], wire].concat(), false);
                // Once for each API.
                expect_lines(&output.success().stderr, &lines.repeat(2));
            }
        }
    }

    const THIRD: &str = "SEND (wr_id 0x3*RETRY_EXC_ERR: --fault asked for it";
    const CALLS: &str = "call=ibv_reg_mr:2,call=create_comp_channel:1:EMFILE,call=destroy_qp:1:EIO,\
                         call=ibv_post_send:1:EAGAIN,call=ibv_wr_complete:1:EAGAIN";

    tests! {
        third_rc_request_fails: injects("wr=3:RETRY_EXC_ERR", &[THIRD]);
        third_datagram_fails: injects("wr=3:RETRY_EXC_ERR", &[THIRD]);
        chosen_calls_fail: injects(CALLS, &["call 2 of ibv_reg_mr", "of ibv_create_comp_channel", "of ibv_destroy_qp", "call 1 of"]);
    }

    #[test]
    fn relaxed_keeps_what_is_promised() {
        for case in ["rc_keeps_its_order", "uc_keeps_its_order", "xrc_keeps_its_order"] {
            crate::harness::run_case("ordering", case, &["--fault=relaxed"]);
        }
    }

    fn needs_relaxed(case: &str) {
        run("unpromised_order", case, &[], true).success();
        for adopt in ["--adopt=always", "--adopt=never"] {
            let flags = ["--fault=relaxed", adopt];
            run("unpromised_order", case, &flags, false).success();
            run("unpromised_order", case, &flags, true)
                .exits_with(1)
                .stderr_has("unpromised_order.c");
        }
    }

    tests! {
        write_passes_a_read: needs_relaxed;

        send_passes_a_read: needs_relaxed;
        datagrams_change_places: needs_relaxed;
        end_of_a_write_lands_first: needs_relaxed;
        buffer_is_read_late: needs_relaxed;
    }
}
