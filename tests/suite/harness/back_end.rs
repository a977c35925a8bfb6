//! A vhost-user back end in a sandbox's fabric.

use super::{Process, Sandbox};

/// The flag that makes a program its front end.
pub const FRONT_END: &[&str] = &["--vhost-user=rdma.sock"];

impl Sandbox {
    /// It listens on `rdma.sock` until the result is dropped.
    pub fn back_end(&self, flags: &[&str]) -> Process<'_> {
        let command = self.command("softhca").args(["vhost-user", "--socket=rdma.sock"]);
        let back_end = command.args(flags).timeout(super::TIMEOUT * 10).spawn();
        back_end.wait_until("it listens", |it| it.stderr().contains("serving guests"));
        back_end
    }
}
