//! Finds out whether two processes may copy to and from each other, or must use packets.

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, PTracer};
use softhca_os::{last_errno, liveness};
use softhca_shm::{Segment, namespaces};
use std::sync::atomic::Ordering::Relaxed;

/// Whether the kernel lets us at a process's memory. A bad address is only noticed if it does.
fn may_copy(pid: i32) -> bool {
    let mut byte = 0u8;
    let local = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let remote = libc::iovec { iov_base: usize::MAX as *mut _, iov_len: 1 };
    // SAFETY: no process has memory at that address, so nothing is moved.
    [libc::process_vm_readv, libc::process_vm_writev].into_iter().all(
        |call| unsafe { call(pid, &local, 1, &remote, 1, 0) } < 0 && last_errno() == Errno::FAULT,
    )
}

/// Publishes what peers need for `probe`. Relaxed: they learn of this process only later.
pub fn describe_self(segment: &Segment, wire: bool) {
    // Under Yama, only this lets processes other than our ancestors copy to and from us.
    let _ = rustix::process::set_ptracer(PTracer::Any);
    let dumpable =
        rustix::process::dumpable_behavior().is_ok_and(|found| found == DumpableBehavior::Dumpable);
    let (process, pid) = (&segment.header().process, std::process::id());
    process.wire.store(wire.into(), Relaxed);
    // Where namespaces cannot be told apart, a peer's id might name someone else.
    let namespaces = namespaces();
    let can_copy = dumpable && namespaces != 0 && may_copy(pid as i32);
    process.denies_copies.store((!can_copy).into(), Relaxed);
    process.namespaces.store(namespaces, Relaxed);
    let name = std::fs::read("/proc/self/comm").unwrap_or_default();
    for (shared, &byte) in process.name.iter().zip(name.strip_suffix(b"\n").unwrap_or_default()) {
        shared.store(byte, Relaxed);
    }
    process.pid.store(pid, Relaxed);
}

/// The thread by which we can copy to and from `peer`, or 0; and whether to send it packets.
pub fn probe(own: &Segment, peer: &Segment) -> (i32, bool) {
    let [ours, theirs] = [own, peer].map(|segment| &segment.header().process);
    let (pid, thread) = (theirs.pid.load(Relaxed) as i32, liveness::thread_id(&theirs.liveness));
    // A process id from another namespace would name someone else.
    let reachable = ours.namespaces.load(Relaxed) == theirs.namespaces.load(Relaxed)
        && [ours, theirs].iter().all(|process| process.denies_copies.load(Relaxed) == 0)
        // SAFETY: signal 0 sends nothing. It checks that the thread belongs to the process.
        && unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, 0) } == 0
        && may_copy(thread);
    let asked_for = [ours, theirs].iter().any(|process| process.wire.load(Relaxed) != 0);
    (if reachable { thread } else { 0 }, asked_for || !reachable)
}
