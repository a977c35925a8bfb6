//! The device interoperates with Linux's Soft-RoCE, which runs in a guest under QEMU.

use crate::harness::{Guest, IPV4, check_reports, run_pair_at, with_guest};

/// Each ends with the flag that takes the GID index. With -e, the guest's one CPU is not spent
/// on polling. Without -F, perftest gives up on a clock as uneven as an emulated one.
const OVER_IPV4: [&str; 8] = [
    "ibv_rc_pingpong -c -e -n 20 -s 20001 -g",
    "ibv_uc_pingpong -c -e -n 20 -g",
    "ibv_ud_pingpong -c -e -n 20 -g",
    "ib_send_bw -F -n 20 -x",
    "ib_write_bw -F -n 20 -x",
    "ib_read_bw -F -n 20 -x",
    "ib_atomic_bw -F -n 20 -x",
    "ib_atomic_lat -F -n 20 -A CMP_AND_SWAP -x",
];
const OVER_IPV6: [&str; 2] = [OVER_IPV4[0], OVER_IPV4[2]];

/// One test, because each would have to boot a guest.
#[test]
fn stock_programs_run_with_either_side_as_the_server() {
    with_guest(|guest| {
        for (gid, lines) in [&OVER_IPV4[..], &OVER_IPV6].into_iter().enumerate() {
            for line in lines {
                let ours = guest.host.run_line(&format!("{line} {gid}"));
                let theirs = guest.run_line(&format!("{line} {}", Guest::GIDS[gid]));
                check_reports(run_pair_at(ours.clone(), theirs.clone(), IPV4[0]));
                check_reports(guest.serve(theirs, ours));
            }
        }
    });
}
