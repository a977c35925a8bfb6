//! Drops packets as they leave a port of the switch, with classic BPF, which needs no root.

use super::layout::Node;
use super::netlink::{CREATE, Netlink, attribute, nested, text};
use super::protocol::Fault;
use libc::{BPF_ABS, BPF_B, BPF_H, BPF_IMM, BPF_JA, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_LD, BPF_LDX};
use libc::{BPF_RET, BPF_W, BPF_X, TCA_KIND, TCA_OPTIONS};
use rustix::io::{Errno, Result};
use softhca_types::ROCE_PORT;
use zerocopy::{Immutable, IntoBytes};

const TC_ACT_OK: u32 = 0;
const TC_ACT_SHOT: u32 = 2;
const TC_H_CLSACT: u32 = 0xffff_fff1;
const CLSACT_HANDLE: u32 = 0xffff_0000;
const CLSACT_EGRESS: u32 = 0xffff_fff3;
const TCA_BPF_OPS_LEN: u16 = 4;
const TCA_BPF_OPS: u16 = 5;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

// Offsets in a frame. RoCE packets have no IP options.
const SOURCE_HOST_BYTE: u32 = 11;
const ETHERTYPE: u32 = 12;
const IP_PROTOCOL: u32 = 23;
const UDP_DESTINATION: u32 = 36;
const RANDOM: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_RANDOM) as u32;

/// A `sock_filter`: the opcode, the steps to skip if true and if false, and the operand.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Step(u16, u8, u8, u32);

fn step(code: u32, operand: u32) -> Step {
    Step(code as u16, 0, 0, operand)
}

fn skip_unless(value: u32, steps: u8) -> Step {
    Step((BPF_JMP | BPF_JEQ) as u16, 0, steps, value)
}

fn program(faults: &[(Node, Fault)]) -> Vec<Step> {
    let load = |width, offset| step(BPF_LD | width | BPF_ABS, offset);
    let (pass, drop) = (|| step(BPF_RET, TC_ACT_OK), || step(BPF_RET, TC_ACT_SHOT));

    // Three steps for each source. One with loss goes on to the lottery, with its odds in X.
    let mut steps = vec![load(BPF_B, SOURCE_HOST_BYTE)];
    let lottery = steps.len() + 3 * faults.len() + 1;
    for (source, fault) in faults {
        let odds = (fault.loss * f64::from(u32::MAX)) as u32;
        steps.extend([skip_unless(source.host_byte().into(), 2), step(BPF_LDX | BPF_IMM, odds)]);
        let distance = (lottery - steps.len() - 1) as u32;
        steps.push(if fault.is_cut { drop() } else { step(BPF_JMP | BPF_JA, distance) });
    }
    steps.push(pass());
    steps.extend([
        load(BPF_H, ETHERTYPE),
        skip_unless(libc::ETH_P_IP as u32, 7),
        load(BPF_B, IP_PROTOCOL),
        skip_unless(libc::IPPROTO_UDP as u32, 5),
        load(BPF_H, UDP_DESTINATION),
        skip_unless(ROCE_PORT.into(), 3),
        load(BPF_W, RANDOM),
        Step((BPF_JMP | BPF_JGT | BPF_X) as u16, 1, 0, 0),
        drop(),
        pass(),
    ]);
    steps
}

/// Replaces the filter of a port, at one stroke. `faults` are those of each source.
pub fn attach(netlink: &Netlink, port: u32, faults: &[(Node, Fault)]) -> Result<()> {
    let tcmsg = |handle, parent, info| [0, port, handle, parent, info].as_bytes().to_vec();
    let qdisc = [tcmsg(CLSACT_HANDLE, TC_H_CLSACT, 0), text(TCA_KIND, "clsact")];
    match netlink.change(libc::RTM_NEWQDISC, CREATE | libc::NLM_F_EXCL, &qdisc) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(errno) => return Err(errno),
    }
    let steps = program(faults);
    let options = [
        attribute(TCA_BPF_OPS_LEN, &(steps.len() as u16)),
        attribute(TCA_BPF_OPS, steps.as_slice()),
        attribute(TCA_BPF_FLAGS, &TCA_BPF_FLAG_ACT_DIRECT),
    ];
    let priority_and_protocol = 1 << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    let filter = [
        tcmsg(1, CLSACT_EGRESS, priority_and_protocol),
        text(TCA_KIND, "bpf"),
        nested(TCA_OPTIONS, &options),
    ];
    netlink.change(libc::RTM_NEWTFILTER, CREATE, &filter)
}
