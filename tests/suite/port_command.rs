//! `softhca port` takes a running fabric's port down and up, and changes its MTU.

use crate::harness::Sandbox;

#[test]
fn a_wrong_mtu_is_refused_with_the_right_ones() {
    let output = Sandbox::new().command("softhca").args(["port", "mtu", "1500"]).output();
    output.exits_with(2).stderr_has("1500").stderr_has("256, 512, 1024, 2048, 4096");
}
